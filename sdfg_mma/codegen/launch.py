"""The launch scope: a one-trip map around a GPU_Device map. We write signature and launch, DaCe writes the body.

DaCe's CUDA generator has no clusters, no `__grid_constant__` and no 1024-byte shared alignment.
"""

import collections
import dataclasses
import math
from typing import Any

import dace
from dace import data, dtypes, nodes, registry
from dace.codegen.codeobject import CodeObject
from dace.codegen.dispatcher import DefinedType
from dace.codegen.prettycode import CodeIOStream
from dace.codegen.target import TargetCodeGenerator
from dace.sdfg.scope import is_devicelevel_gpu

from sdfg_mma import toolchain
from sdfg_mma.arch.swizzle import TILE_ALIGNMENT
from sdfg_mma.codegen import internals, memory  # noqa: F401  (registers its target, after CUDA's)
from sdfg_mma.codegen.checks import check_thread_blocks, check_tile_alignment, put_tiles_first
from sdfg_mma.codegen.environments import (
    DEVICE_ENVIRONMENTS,
    HERE,
    MmaEarlyLaunch,
    MmaHost,
    MmaModules,
    MmaPersistentGrid,
    MmaTwoResident,
)
from sdfg_mma.codegen.excerpt import runtime_header
from sdfg_mma.codegen.kernel_code import DetachedBody, KernelCode, KernelFile, without_origins
from sdfg_mma.errors import MmaError

TENSOR_MAP = dace.opaque("CUtensorMap")


@dataclasses.dataclass(frozen=True)
class LaunchConfig:
    target: str = "80"
    cluster: int = 1


Launch = dtypes.ScheduleType.register_template("MMA_Launch", LaunchConfig)

_KERNELS_PER_FILE = 8  # headers cost more than a kernel does, but files build in parallel
_PRELUDE = """\
#include <{runtime}>
#include <sdfg_mma/module.cuh>

extern __shared__ __align__({alignment}) uint8_t {shared_memory}[];
"""
_KERNEL = """
{functions}
extern "C" __global__ void __launch_bounds__({threads}, {resident}) {name}({parameters}) {{
{body}
"""
_LAUNCHER = """
{declaration} {{
return sdfg_mma::launch<{name}>({grid}, {threads}, {cluster}, {early}, {persistent}, {shared_bytes}, __stream,
{arguments});
}}
"""
_MODULE_LAUNCHER = """
static cudaError_t {name}({parameters}) {{
const void *__arguments[] = {{{addresses}}};
return sdfg_mma::launch_blocks(__modules, {slot}, {grid}, {threads}, {cluster}, __arguments, __stream);
}}
"""


@registry.autoregister_params(name="mma")
class KernelTarget(TargetCodeGenerator):
    """Writes each launch scope into a .cu file of ours."""

    target_name = "mma"
    title = "MMA"

    def __init__(self, frame: Any, sdfg: dace.SDFG) -> None:
        self.frame, self.dispatcher, self.root = frame, frame.dispatcher, sdfg
        self.kernels: list[tuple[KernelCode, str]] = []  # with its launcher
        self.dispatcher.register_map_dispatcher(Launch, self)
        check_thread_blocks(sdfg)
        put_tiles_first(sdfg)

    @staticmethod
    def cmake_files() -> list[str]:
        return [str(HERE / "kernels.cmake")]

    @staticmethod
    def cmake_options() -> list[str]:
        """Shows CMake the wheels' nvcc, unless the user has named a toolkit."""
        if dace.Config.get("compiler", "cuda", "path"):
            return []
        root = toolchain.toolkit_for_cmake()
        return [f'-DCUDA_TOOLKIT_ROOT_DIR="{root}"', f'-DCMAKE_CUDA_COMPILER="{root / "bin" / "nvcc"}"']

    def get_generated_codeobjects(self) -> list[CodeObject]:
        alike = collections.defaultdict(list)
        for kernel, launcher in self.kernels:
            alike[kernel.target, kernel.prelude].append((kernel, launcher))
        files: list[CodeObject] = []
        for kernels in alike.values():
            for first in range(0, len(kernels), _KERNELS_PER_FILE):
                files.append(
                    KernelFile(f"kernels{len(files)}", kernels[first : first + _KERNELS_PER_FILE], KernelTarget)
                )
        # In a file name, because DaCe keys its cache of compiler commands on those.
        if files and not _has_other_device_code(self.root):
            files[0].name += "_alone"
        return files

    def generate_scope(
        self, sdfg: dace.SDFG, cfg: Any, scope: Any, state_id: int, functions: CodeIOStream, callsite: CodeIOStream
    ) -> None:
        from dace.codegen.targets import cpp  # slow to import

        state, launch = cfg.state(state_id), scope.source_nodes()[0]
        cuda = self.dispatcher.get_scope_dispatcher(dtypes.ScheduleType.GPU_Device)
        self.dispatcher.used_targets.add(cuda)
        entry = kernel_entry(state, launch)
        body = next((node for node in scope.nodes() if isinstance(node, DetachedBody)), None)
        definition, call = (
            self._module_launch(cuda, state, entry, body) if body else self._kernel_launch(cuda, cfg, state, entry)
        )
        functions.write(definition, cfg, state_id, launch)
        callsite.write(f"if (!__state->gpu_context->lasterror) DACE_GPU_CHECK({call});", cfg, state_id, launch)
        cpp.synchronize_streams(sdfg, cfg, state, state_id, entry, state.exit_node(launch), callsite, cuda)

    def _module_launch(
        self, cuda: Any, state: dace.SDFGState, entry: nodes.MapEntry, body: DetachedBody
    ) -> tuple[str, str]:
        """A launcher for a kernel that is built elsewhere, and its call."""
        from dace.codegen.targets import cpp

        self.dispatcher.used_environments.add(MmaModules.full_class_path())
        grid, block, *_ = cuda.get_kernel_dimensions(state.scope_subgraph(entry))
        name, arguments = f"launch_{entry.map.label}_{body.slot}", body.arguments
        parameters = [_on_host(argument, desc, written=False) for argument, desc in arguments.items()]
        definition = _MODULE_LAUNCHER.format(
            name=name,
            parameters=", ".join(["void *__modules", "cudaStream_t __stream", *parameters]),
            addresses=", ".join(f"&{argument}" for argument in arguments),
            slot=body.slot,
            grid=cpp.sym2cpp(grid[0]),
            threads=math.prod(block),
            cluster=state.entry_node(entry).map.schedule.cluster,
        )
        actual = [
            cuda.ptr(argument, state.sdfg.arrays.get(argument, desc), state.sdfg)
            for argument, desc in arguments.items()
        ]
        return definition, f"{name}({', '.join(['__state->mma_modules', internals.stream_of(entry), *actual])})"

    def _kernel_launch(self, cuda: Any, cfg: Any, state: dace.SDFGState, entry: nodes.MapEntry) -> tuple[str, str]:
        """Generates a kernel and its launcher. Returns the launcher's declaration, and its call."""
        from dace.codegen.targets import cpp

        sdfg, kernel, config = state.sdfg, state.scope_subgraph(entry), state.entry_node(entry).map.schedule
        check_tile_alignment(kernel)
        name = f"{self.root.name}_{entry.map.label}_{len(self.kernels)}"
        grid, block, has_thread_map, has_dynamic_map, _ = cuda.get_kernel_dimensions(kernel)

        arguments = kernel.arglist(state.symbols_defined_at(entry), sdfg.shared_transients())
        written = {edge.data.data for edge in state.out_edges(state.exit_node(entry))}
        formal = {
            internals.name_in_kernel(self.frame, sdfg, argument): (desc, argument in written)
            for argument, desc in arguments.items()
        }
        self.dispatcher.defined_vars.enter_scope(entry)
        on_device = [self._declare(parameter, *details) for parameter, details in formal.items()]
        device_functions, body = CodeIOStream(), CodeIOStream()
        with dace.config.set_temporary("compiler", "unique_functions", value="none"):  # each kernel stands alone
            dimensions = grid, block, has_thread_map, has_dynamic_map
            cuda.generate_kernel_scope(
                sdfg, cfg, kernel, state.block_id, entry.map, name, *dimensions, on_device, device_functions, body
            )
        self.dispatcher.defined_vars.exit_scope(entry)

        device_code = device_functions.getvalue() + body.getvalue()
        runtime = runtime_header(kernel, " ".join([*on_device, device_code, cpp.sym2cpp(grid[0])]))
        prelude = _PRELUDE.format(
            runtime=runtime, alignment=TILE_ALIGNMENT, shared_memory=internals.DYNAMIC_SHARED_MEMORY
        )
        self.frame.generate_constants(self.root, constants := CodeIOStream())
        definition = _KERNEL.format(
            functions=device_functions.getvalue(),
            threads=math.prod(block),
            resident=2 if _asks_for(kernel, MmaTwoResident) else 1,
            name=name,
            parameters=", ".join(on_device),
            body=body.getvalue(),
        )
        code = KernelCode(
            name=name,
            target=config.target,
            prelude=without_origins(prelude + constants.getvalue()),
            definition=without_origins(definition),
            parameters=tuple(arguments),
            shared_bytes=internals.dynamic_shared_bytes(entry),
            starts_early=_asks_for(kernel, MmaEarlyLaunch),
            is_persistent=_asks_for(kernel, MmaPersistentGrid),
        )
        # C linkage, since DaCe's half types have other names on the host.
        on_host = [_on_host(parameter, *details) for parameter, details in formal.items()]
        declaration = f'extern "C" cudaError_t launch_{name}({", ".join(["cudaStream_t __stream", *on_host])})'
        launcher = _LAUNCHER.format(
            declaration=declaration,
            name=name,
            grid=cpp.sym2cpp(grid[0]),
            threads=math.prod(block),
            cluster=config.cluster,
            early=str(code.starts_early).lower(),
            persistent=str(code.is_persistent).lower(),
            shared_bytes=cpp.sym2cpp(code.shared_bytes),
            arguments=", ".join(formal),
        )
        self.kernels.append((code, launcher))
        actual = [cuda.ptr(argument, desc, sdfg) for argument, desc in arguments.items()]
        return f"{declaration};", f"launch_{name}({', '.join([internals.stream_of(entry), *actual])})"

    def _declare(self, name: str, desc: data.Data, written: bool) -> str:
        """A parameter of a kernel."""
        if desc.dtype == TENSOR_MAP:
            return f"const __grid_constant__ CUtensorMap {name}"
        if isinstance(desc, data.Array):
            pointer = f"{'' if written else 'const '}{desc.dtype.ctype} *"
            self.dispatcher.defined_vars.add(name, DefinedType.Pointer, pointer, allow_shadowing=True)
        return _on_host(name, desc, written)


def _on_host(name: str, desc: data.Data, written: bool) -> str:
    """A parameter of a launcher."""
    if desc.dtype == TENSOR_MAP:
        return f"const CUtensorMap &{name}"
    return ("" if written else "const ") + str(desc.as_arg(name=name))


def kernel_entry(state: dace.SDFGState, launch: nodes.MapEntry) -> nodes.MapEntry:
    entry, *others = {edge.dst for edge in state.out_edges(launch)}
    is_kernel = isinstance(entry, nodes.MapEntry) and entry.map.schedule == dtypes.ScheduleType.GPU_Device
    if others or not is_kernel or len(entry.map.params) != 1:
        raise MmaError(
            f"{launch}: a launch scope holds one GPU_Device map of one dimension; transform before expanding."
        )
    return entry


def _asks_for(kernel: Any, environment: Any) -> bool:
    codes = (node for node, _ in kernel.all_nodes_recursive() if isinstance(node, nodes.CodeNode))
    return any(environment.full_class_path() in node.environments for node in codes)


def _has_other_device_code(sdfg: dace.SDFG) -> bool:
    ours = DEVICE_ENVIRONMENTS | {MmaHost.full_class_path(), MmaModules.full_class_path()}
    for node, state in sdfg.all_nodes_recursive():
        if isinstance(node, nodes.CodeNode) and node.environments - ours:
            return True
        is_kernel = isinstance(node, nodes.MapEntry) and node.map.schedule in dtypes.GPU_KERNEL_SCHEDULES
        if is_kernel and not is_devicelevel_gpu(state.sdfg, state, node):
            outer = state.entry_node(node)
            if outer is None or outer.map.schedule != Launch:
                return True
    codes = (graph.global_code.get(file) for graph in sdfg.all_sdfgs_recursive() for file in ("cuda", None))
    return any(code is not None and code.as_string for code in codes)
