"""The launch scope: a one-trip map around a GPU_Device map. We write signature and launch, DaCe writes the body.

DaCe's CUDA generator has no clusters, no `__grid_constant__` and no 1024-byte shared alignment.
"""

import dataclasses
import math
import re
from typing import Any

import dace
from dace import data, dtypes, nodes, registry
from dace.codegen.codeobject import CodeObject
from dace.codegen.dispatcher import DefinedType
from dace.codegen.prettycode import CodeIOStream
from dace.codegen.target import TargetCodeGenerator
from dace.sdfg import utils
from dace.sdfg.scope import is_devicelevel_gpu, is_in_scope

from sdfg_mma import toolchain
from sdfg_mma.arch.swizzle import TILE_ALIGNMENT
from sdfg_mma.codegen import internals, memory  # noqa: F401  (registers its target, after CUDA's)
from sdfg_mma.codegen.environments import HERE, MmaDevice, MmaHost
from sdfg_mma.errors import MmaError

TENSOR_MAP = dace.opaque("CUtensorMap")
DEPENDENCY_WAIT = "griddepcontrol.wait"  # a kernel that holds this may be launched early


@dataclasses.dataclass(frozen=True)
class LaunchConfig:
    target: str = "80"
    cluster: int = 1


Launch = dtypes.ScheduleType.register_template("MMA_Launch", LaunchConfig)

_IN_EXCERPT = {"DACE_ALIGN", "Max", "Min", "bitwise_and", "bitwise_xor", "int_ceil", "int_floor", "max", "min"}
_IN_EXCERPT |= {
    "asm",
    "double",
    "for",
    "if",
    "int",
    "int64_t",
    "uint16_t",
    "volatile",
}  # C++ that only looks like a call

KERNEL_MARK = "// Kernel "
_KERNELS_PER_FILE = 8  # headers cost more than a kernel does, but files build in parallel
_PRELUDE = """\
#include <{runtime}>
#include <sdfg_mma/kernel.cuh>

extern __shared__ __align__({alignment}) uint8_t {shared_memory}[];
"""
_KERNEL = """
{mark}{name}
{functions}
extern "C" __global__ void __launch_bounds__({threads}, 1) {name}({parameters}) {{
{body}
{launcher} {{
return sdfg_mma::launch<{name}>({grid}, {threads}, {cluster}, {early}, {shared_bytes}, __stream, {arguments});
}}
"""


@registry.autoregister_params(name="mma")
class KernelTarget(TargetCodeGenerator):
    """Writes each launch scope into a .cu file of ours."""

    target_name = "mma"
    title = "MMA"

    def __init__(self, frame: Any, sdfg: dace.SDFG) -> None:
        self.frame, self.dispatcher, self.root = frame, frame.dispatcher, sdfg
        self.kernels: dict[tuple[str, str], list[str]] = {}  # by target and prelude
        self.dispatcher.register_map_dispatcher(Launch, self)
        _check_thread_blocks(sdfg)

    @staticmethod
    def cmake_files() -> list[str]:
        return [str(HERE / "kernels.cmake")]

    @staticmethod
    def cmake_options() -> list[str]:
        """Shows CMake the wheels' nvcc, unless the user has named a toolkit."""
        if dace.Config.get("compiler", "cuda", "path"):
            return []
        root = toolchain.toolkit_root()
        return [f'-DCUDA_TOOLKIT_ROOT_DIR="{root}"', f'-DCMAKE_CUDA_COMPILER="{root / "bin" / "nvcc"}"']

    def get_generated_codeobjects(self) -> list[CodeObject]:
        files: list[CodeObject] = []
        for (target, prelude), kernels in self.kernels.items():
            for first in range(0, len(kernels), _KERNELS_PER_FILE):
                name, code = f"kernels{len(files)}", "".join([prelude, *kernels[first : first + _KERNELS_PER_FILE]])
                files.append(CodeObject(name, code, "cu", KernelTarget, name, target_type=f"sm_{target}"))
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
        entry = _kernel_entry(state, launch)
        kernel, config = state.scope_subgraph(entry), launch.map.schedule
        _check_tile_alignment(kernel)
        name = f"{self.root.name}_{entry.map.label}_{sum(map(len, self.kernels.values()))}"
        grid, block, has_thread_map, has_dynamic_map, _ = cuda.get_kernel_dimensions(kernel)

        arguments = kernel.arglist(state.symbols_defined_at(entry), sdfg.shared_transients())
        actual = [cuda.ptr(argument, desc, sdfg) for argument, desc in arguments.items()]
        formal = [internals.name_in_kernel(self.frame, sdfg, argument) for argument in arguments]
        written = {edge.data.data for edge in state.out_edges(state.exit_node(entry))}
        self.dispatcher.defined_vars.enter_scope(entry)
        on_device, on_host = zip(
            *(
                self._declare(parameter, desc, argument in written)
                for parameter, (argument, desc) in zip(formal, arguments.items(), strict=True)
            ),
            strict=True,
        )
        device_functions, body = CodeIOStream(), CodeIOStream()
        with dace.config.set_temporary("compiler", "unique_functions", value="none"):  # each kernel stands alone
            dimensions = grid, block, has_thread_map, has_dynamic_map
            cuda.generate_kernel_scope(
                sdfg, cfg, kernel, state_id, entry.map, name, *dimensions, on_device, device_functions, body
            )
        self.dispatcher.defined_vars.exit_scope(entry)

        # C linkage, since DaCe's half types have other names on the host.
        launcher = f'extern "C" cudaError_t launch_{name}({", ".join(["cudaStream_t __stream", *on_host])})'
        device_code = device_functions.getvalue() + body.getvalue()
        runtime = _runtime_header(kernel, " ".join([*on_device, device_code, cpp.sym2cpp(grid[0])]))
        prelude = _PRELUDE.format(
            runtime=runtime, alignment=TILE_ALIGNMENT, shared_memory=internals.DYNAMIC_SHARED_MEMORY
        )
        self.frame.generate_constants(self.root, constants := CodeIOStream())
        code = _KERNEL.format(
            mark=KERNEL_MARK,
            functions=device_functions.getvalue(),
            threads=math.prod(block),
            name=name,
            parameters=", ".join(on_device),
            body=body.getvalue(),
            launcher=launcher,
            grid=cpp.sym2cpp(grid[0]),
            cluster=config.cluster,
            early=str(DEPENDENCY_WAIT in device_code).lower(),
            shared_bytes=cpp.sym2cpp(internals.dynamic_shared_bytes(entry)),
            arguments=", ".join(formal),
        )
        self.kernels.setdefault((config.target, prelude + constants.getvalue()), []).append(code)
        functions.write(f"{launcher};", cfg, state_id, launch)
        call = f"launch_{name}({', '.join([internals.stream_of(entry), *actual])})"
        callsite.write(f"if (!__state->gpu_context->lasterror) DACE_GPU_CHECK({call});", cfg, state_id, launch)
        cpp.synchronize_streams(sdfg, cfg, state, state_id, entry, state.exit_node(launch), callsite, cuda)

    def _declare(self, name: str, desc: data.Data, written: bool) -> tuple[str, str]:
        """A parameter as the kernel and as its launcher spell it."""
        if desc.dtype == TENSOR_MAP:
            return f"const __grid_constant__ CUtensorMap {name}", f"const CUtensorMap &{name}"
        const = "" if written else "const "
        if isinstance(desc, data.Array):
            pointer = f"{const}{desc.dtype.ctype} *"
            self.dispatcher.defined_vars.add(name, DefinedType.Pointer, pointer, allow_shadowing=True)
        return (const + desc.as_arg(name=name),) * 2


def _kernel_entry(state: dace.SDFGState, launch: nodes.MapEntry) -> nodes.MapEntry:
    entry, *others = {edge.dst for edge in state.out_edges(launch)}
    is_kernel = isinstance(entry, nodes.MapEntry) and entry.map.schedule == dtypes.ScheduleType.GPU_Device
    if others or not is_kernel or len(entry.map.params) != 1:
        raise MmaError(
            f"{launch}: a launch scope holds one GPU_Device map of one dimension; transform before expanding."
        )
    return entry


def _runtime_header(kernel: Any, code: str) -> str:
    """DaCe's whole runtime only where our excerpt, which builds three times faster, may not do."""
    tasklets = (node for node, _ in kernel.all_nodes_recursive() if isinstance(node, nodes.Tasklet))
    only_blocks = all(MmaDevice.full_class_path() in tasklet.environments for tasklet in tasklets)
    statements = re.sub(r'"[^"\n]*"|//.*', "", code)
    calls = set(re.findall(r"(?<![\w:])((?!sdfg_mma::|__)[A-Za-z_][\w:]*) *\(", statements))
    calls -= set(re.findall(r"DACE_DFI void (\w+)", statements))
    has_other_types = re.search(r"dace::(?!b?float\d|uint\b)", statements)
    return (
        "sdfg_mma/dace_excerpt.cuh" if only_blocks and calls <= _IN_EXCERPT and not has_other_types else "dace/dace.h"
    )


def _check_thread_blocks(sdfg: dace.SDFG) -> None:
    """DaCe's GPU transformations turn a thread-block map into a serial loop, which would be silently wrong."""
    for node, state in sdfg.all_nodes_recursive():
        is_ours = isinstance(node, nodes.Tasklet) and MmaDevice.full_class_path() in node.environments
        if (
            is_ours
            and node.out_connectors
            and not is_in_scope(state.sdfg, state, node, [dtypes.ScheduleType.GPU_ThreadBlock])
        ):
            raise MmaError(f"{node} has lost its GPU_ThreadBlock map: move the graph to the GPU before expanding.")


def _check_tile_alignment(kernel: Any) -> None:
    """DaCe packs shared containers in the order of their names and ignores their alignment."""
    for node, state in kernel.all_nodes_recursive():
        desc = node.desc(state.sdfg) if isinstance(node, nodes.AccessNode) else None
        if isinstance(desc, data.View) and desc.alignment == TILE_ALIGNMENT:
            offset = utils.get_view_edge(state, node).data.subset.min_element()[0]
            if offset % TILE_ALIGNMENT:
                raise MmaError(
                    f"{node.data} would start at byte {offset} of shared memory, no multiple of {TILE_ALIGNMENT}: "
                    "give other shared containers names that sort after it."
                )


def _has_other_device_code(sdfg: dace.SDFG) -> bool:
    ours = {MmaDevice.full_class_path(), MmaHost.full_class_path()}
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
