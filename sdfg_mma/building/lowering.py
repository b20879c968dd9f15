"""Graphs as C++: a kernel's, and the host's."""

import contextlib
import dataclasses
import re
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dace
from dace.codegen.exceptions import CodegenError
from dace.libraries.standard import environments as standard
from dace.sdfg.validation import InvalidSDFGError

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.building.cuda_file import split_cuda_file
from sdfg_mma.codegen.environments import MmaDevice, MmaHost, MmaModules
from sdfg_mma.codegen.internals import on_current_gpu
from sdfg_mma.codegen.kernel_code import KernelCode, KernelFile
from sdfg_mma.errors import MmaError
from sdfg_mma.passes.grids import fit_grids
from sdfg_mma.passes.streams import borrow_temporaries, drop_host_waits

PROGRAM = "program"  # the name of every host graph, so that equal ones give equal code
_NEED_NO_CMAKE = {one.full_class_path() for one in (MmaDevice, MmaHost, MmaModules, standard.CPU, standard.CUDA)}
_CMAKE_SETTINGS = (
    *("cpu.executable", "cpu.args", "cpu.libs", "cuda.args", "cuda.libs", "linker.executable", "linker.args"),
    *("build_type", "cpp_standard", "extra_cmake_args"),
)
_BINDING = f"""
DACE_EXPORTED void sdfg_mma_bind({PROGRAM}_state_t *__state, void *modules) {{ __state->mma_modules = modules; }}
"""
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


def lower_host(sdfg: dace.SDFG, arch: GpuArch, first_slot: int) -> tuple[HostCode, list[KernelCode]]:
    """Uses the graph up. Also returns DaCe's own kernels, which take the slots from `first_slot` on."""
    check(sdfg)
    with _generating(sdfg.name):
        sdfg.name = PROGRAM
        fit_grids(sdfg)
        borrow_temporaries(sdfg)
        drop_host_waits(sdfg)
        _require(sdfg, MmaModules)
        objects = _generate(sdfg)
    by_title = {code.title: code for code in objects}
    header = by_title["CallHeader"].clean_code
    frame = by_title["Frame"].clean_code.replace('#include "../../include/hash.h"', f'#define __HASH_{PROGRAM} ""')
    by_title["Frame"].code = frame = frame + _BINDING
    environments = sorted({name for code in objects for name in code.environments})
    compiled = {code.title for code in objects if code.linkable}
    is_plain = compiled <= {"Frame", "CUDA"} and _NEED_NO_CMAKE.issuperset(environments) and not _is_customized(sdfg)
    cuda = on_current_gpu(by_title["CUDA"].clean_code) if "CUDA" in by_title else ""
    if is_plain and (parts := split_cuda_file(cuda, arch.target, first_slot)):
        files, kernels = [SourceFile(PROGRAM, frame + parts[0])], parts[1]
    else:
        is_plain, kernels = False, []
        files = [_source_file(code, cuda if code.title == "CUDA" else code.clean_code) for code in objects]
    host = HostCode(
        init_parameters=_parameters(header, f"__dace_init_{PROGRAM}"),
        call_parameters=_parameters(header, f"__program_{PROGRAM}")[1:],
        files=files,
        environments=environments,
        needs_cmake=not is_plain,
        uses_gpu=bool(cuda),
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
        with configured(settings):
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


def _is_customized(sdfg: dace.SDFG) -> bool:
    codes = [code for graph in sdfg.all_sdfgs_recursive() for code in graph.global_code.values()]
    codes += [node.code_global for node, _ in sdfg.all_nodes_recursive() if isinstance(node, dace.nodes.Tasklet)]
    return any(code.as_string for code in codes) or sdfg.is_instrumented() or bool(changed_settings())


def _source_file(code: Any, text: str) -> SourceFile:
    return SourceFile(code.name, text, code.language, code.target.target_name, code.target_type, code.linkable)


def _parameters(header: str, function: str) -> list[str]:
    (declared,) = re.findall(rf"{function}\((.*)\);", header)
    return re.findall(r"(\w+)\s*(?:,|$)", declared)
