"""Graphs as C++: a kernel's, and the host's."""

import contextlib
import dataclasses
import re
import threading
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dace
from dace.codegen.exceptions import CodegenError
from dace.libraries.standard import environments as standard
from dace.sdfg.validation import InvalidSDFGError

from sdfg_mma.building.cuda_file import split_cuda_file
from sdfg_mma.codegen.environments import DEVICE_ENVIRONMENTS, MmaHost, MmaModules
from sdfg_mma.codegen.internals import on_current_gpu, without_wait_at_exit
from sdfg_mma.codegen.kernel_code import KernelCode, KernelFile
from sdfg_mma.errors import MmaError
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase
from sdfg_mma.passes.wide import with_wide_counters

PROGRAM = "program"  # the name of every host graph, so that equal ones give equal code
_NEED_NO_CMAKE = DEVICE_ENVIRONMENTS | {
    one.full_class_path() for one in (MmaHost, MmaModules, standard.CPU, standard.CUDA)
}
_CMAKE_SETTINGS = (
    *("cpu.executable", "cpu.args", "cpu.libs", "cuda.args", "cuda.libs", "linker.executable", "linker.args"),
    *("build_type", "cpp_standard", "extra_cmake_args"),
)
_BINDING = f"""
DACE_EXPORTED void sdfg_mma_bind({PROGRAM}_state_t *__state, void *modules, int **fault_flag) {{
  __state->mma_modules = modules;
  sdfg_mma::report_faults_to(sdfg_mma_kept_by(__state), fault_flag);
}}
DACE_EXPORTED void sdfg_mma_free_fault_flag(int *flag) {{ sdfg_mma::free_fault_flag(flag); }}
DACE_EXPORTED void sdfg_mma_use_pool(void *pool) {{ sdfg_mma::use_pool(static_cast<sdfg_mma::Pool *>(pool)); }}
DACE_EXPORTED const char *sdfg_mma_take_complaint() {{
  const char *complaint = sdfg_mma_complaint;
  return sdfg_mma_complaint = nullptr, complaint;
}}
DACE_EXPORTED int sdfg_mma_exchange_capture_mode(int mode) {{ return sdfg_mma::exchange_capture_mode(mode); }}
"""
_COPY = re.compile(r"^ *(?=(?:DACE_GPU_CHECK\()?cudaMem(?:cpy|set).*(?:__dace_current_stream|__state))", re.MULTILINE)
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class SourceFile:
    name: str
    code: str
    language: str = "cpp"
    generator: str = "cpu"
    folder: str = ""
    linkable: bool = True


@dataclass(frozen=True, kw_only=True)
class HostCode:
    """The parameters are those of DaCe's two entry points, in order."""

    init_parameters: list[str]
    call_parameters: list[str]
    files: list[SourceFile]
    environments: list[str]
    needs_cmake: bool  # if not, it is one file of plain C++
    uses_gpu: bool
    linked_kernels: list[KernelCode]  # those of ours that could not be detached


@contextlib.contextmanager
def configured(settings: dict[str, Any]) -> Iterator[None]:
    """Changes DaCe's settings, which all threads share, for a while."""
    with _one_at_a_time, contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(dace.config.set_temporary(*name.split("."), value=value))
        yield


def changed_settings() -> dict[str, str]:
    """What the user has told DaCe about its compilers."""
    paths = {name: ("compiler", *name.split(".")) for name in _CMAKE_SETTINGS}
    values = {name: dace.Config.get(*path) for name, path in paths.items()}
    return {name: value for name, value in values.items() if value != dace.Config.get_default(*paths[name])}


def check(sdfg: dace.SDFG) -> None:
    with _generating(sdfg.name):
        sdfg.fill_scope_connectors()
        sdfg.validate()


def lower_kernel(graph: dace.SDFG, program: str) -> KernelCode:
    """The number in its name is a checksum of its code, so that the name is the same in every program."""
    with _generating(program), configured({"optimizer.detect_control_flow": False}):  # it is made of regions already
        ((code,),) = (file.kernels for file in _generate(graph) if isinstance(file, KernelFile))
    name = f"{code.name.rpartition('_')[0]}_{zlib.crc32(code.source.encode())}"
    definition = re.sub(rf"\b{code.name}\b", name, code.definition)
    return dataclasses.replace(code, name=name, definition=definition, shared_bytes=int(code.shared_bytes))


def lower_host(sdfg: dace.SDFG, options: Options, first_slot: int) -> tuple[HostCode, list[KernelCode]]:
    """Uses the graph up. Also returns DaCe's own kernels, which take the slots from `first_slot` on."""
    check(sdfg)
    with _generating(sdfg.name):
        sdfg.name = PROGRAM
        Job(sdfg, options, for_call=True).run(Phase.HOST, Phase.HOST)
        _require(sdfg, MmaModules)
        objects = _generate(sdfg)
    (header,) = (code.clean_code for code in objects if code.title == "CallHeader")
    environments = sorted({name for code in objects for name in code.environments})
    codes = {code.title: code.clean_code for code in objects if code.linkable}
    if options.wide:
        codes = {title: with_wide_counters(code) for title, code in codes.items()}
    codes["Frame"] = (
        codes["Frame"].replace('#include "../../include/hash.h"', f'#define __HASH_{PROGRAM} ""') + _BINDING
    )
    # After an error, such as a lack of memory, a copy's pointers may be null.
    codes["Frame"] = _COPY.sub(r"\g<0>if (!__state->gpu_context->lasterror) ", codes["Frame"])
    # All are the caller's one stream, and DaCe may number more of them than it has room for.
    codes = {title: re.sub(r"(gpu_context->streams)\[\d+\]", r"\1[0]", code) for title, code in codes.items()}
    needs_cmake = not (codes.keys() <= {"Frame", "CUDA"} and _NEED_NO_CMAKE.issuperset(environments))
    needs_cmake |= bool(changed_settings()) or _adds_code(sdfg, "frame")
    kernels: list[KernelCode] = []
    if "CUDA" in codes:
        codes["CUDA"] = without_wait_at_exit(on_current_gpu(codes["CUDA"]))
        is_separable = not _adds_code(sdfg, "cuda") and not any(map(_has_device_headers, environments))
        if is_separable and (parts := split_cuda_file(codes["CUDA"], options.arch.target, first_slot)):
            # An empty file stays, for which CMake sets CUDA up.
            codes["Frame"], codes["CUDA"], kernels = codes["Frame"] + parts[0], "", parts[1]
        else:
            needs_cmake = True
    wanted = [code for code in objects if needs_cmake or code.title == "Frame"]
    host = HostCode(
        init_parameters=_parameters(header, f"__dace_init_{PROGRAM}"),
        call_parameters=_parameters(header, f"__program_{PROGRAM}")[1:],
        files=[_source_file(code, codes.get(code.title, code.clean_code)) for code in wanted],
        environments=environments,
        needs_cmake=needs_cmake,
        uses_gpu="CUDA" in codes,
        linked_kernels=[kernel for file in objects if isinstance(file, KernelFile) for kernel in file.kernels],
    )
    return host, kernels


@contextlib.contextmanager
def _generating(program: str) -> Iterator[None]:
    settings = {
        "compiler.cuda.backend": "cuda",
        "compiler.cuda.max_concurrent_streams": 0,  # with a limit, DaCe indexes past its array of streams
        "compiler.unique_functions": "none",  # this and the next would each go through the whole graph once more
        "store_history": False,
    }
    try:
        with configured(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", 'No `gpu_block_size` property specified on map "copy_')  # DaCe's own
            yield
    except (InvalidSDFGError, CodegenError, TypeError) as error:
        raise MmaError(f"DaCe could not build {program}:\n{error}") from error


def _generate(sdfg: dace.SDFG) -> list[Any]:
    from dace.codegen import codegen  # slow to import, and a cached build does without

    return list(codegen.generate_code(sdfg, validate=False))


def _require(sdfg: dace.SDFG, environment: Any) -> None:
    """Only a node can ask for an environment."""
    state = sdfg.add_state_before(sdfg.start_block, "environment", is_start_block=True)
    state.add_tasklet("environment", {}, {}, "", side_effects=True).environments = {environment.full_class_path()}


def _adds_code(sdfg: dace.SDFG, file: str) -> bool:
    """Whether the user has, outside all functions, or by instrumenting."""
    codes = [graph.global_code.get(name) for graph in sdfg.all_sdfgs_recursive() for name in (file, None)]
    codes += [node.code_global for node, _ in sdfg.all_nodes_recursive() if isinstance(node, dace.nodes.Tasklet)]
    return any(code is not None and code.as_string for code in codes) or bool(sdfg.is_instrumented())


def _has_device_headers(environment: str) -> bool:
    headers = dace.library.get_environment(environment).headers
    return environment not in _NEED_NO_CMAKE and isinstance(headers, dict) and "cuda" in headers


def _source_file(code: Any, text: str) -> SourceFile:
    return SourceFile(code.name, text, code.language, code.target.target_name, code.target_type, code.linkable)


def _parameters(header: str, function: str) -> list[str]:
    (declared,) = re.findall(rf"{function}\((.*)\);", header)
    return re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"\(\*(\w+)\)\([^)]*\)", r" \1", declared))  # callbacks too
