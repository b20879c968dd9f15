"""Building a graph into a shared library, once: builds are cached, safely under concurrent processes."""

import contextlib
import copy
import functools
import hashlib
import json
import os
import re
import shutil
import sysconfig
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dace
from dace.codegen import codegen, compiler
from dace.codegen.exceptions import CodegenError, CompilationError, CompilerConfigurationError
from dace.sdfg.validation import InvalidSDFGError
from filelock import FileLock

from sdfg_mma import toolchain
from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.codegen.internals import on_current_gpu
from sdfg_mma.codegen.launch import KERNEL_MARK
from sdfg_mma.errors import MmaError
from sdfg_mma.passes.grids import fit_grids
from sdfg_mma.passes.streams import borrow_temporaries, drop_host_waits

_MANIFEST = "manifest.json"
_PROVENANCE = {"guid", "hash", "debuginfo", "orig_sdfg", "transformation_hist", "source_code"}
_LOWERING_PACKAGES = ("arch", "codegen", "nodes", "passes", "product", "runtime")
_one_build_at_a_time = threading.Lock()  # a build changes DaCe's configuration and the environment


@dataclass(frozen=True)
class Build:
    """A finished build. The parameters are those of DaCe's two entry points, in order."""

    folder: Path
    name: str
    init_parameters: list[str]
    call_parameters: list[str]
    sources: dict[str, str]  # of our kernels by name, and of DaCe's as "CUDA"

    @property
    def library(self) -> Path:
        return self.folder / f"lib{self.name}.so"

    @functools.cached_property
    def ptx(self) -> str:
        return toolchain.run_tool("cuobjdump", "-all", "-ptx", self.library)


def build(sdfg: dace.SDFG, arch: GpuArch) -> Build:
    with _one_build_at_a_time, _configured_for(arch):
        folder = toolchain.cache_dir() / "builds" / _key(sdfg)
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"):
            return _finished_build(folder) or _build_into(folder, sdfg)


def _finished_build(folder: Path) -> Build | None:
    """None for what is missing, interrupted or damaged."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        digest = manifest.pop("digest")
        found = Build(folder, **manifest)
        return found if _digest(found.library) == digest else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _build_into(folder: Path, sdfg: dace.SDFG) -> Build:
    for tool in ("cmake", "g++"):
        toolchain.find_tool(tool)
    shutil.rmtree(folder, ignore_errors=True)
    lowered = copy.deepcopy(sdfg)
    lowered.build_folder = str(folder)
    lowered.fill_scope_connectors()
    try:
        lowered.validate()
        fit_grids(lowered)
        borrow_temporaries(lowered)
        drop_host_waits(lowered)
        objects = codegen.generate_code(lowered, validate=False)
        for code in objects:
            code.code = on_current_gpu(code.code)
        # Given the graph, DaCe would spend a second on saving it, for the sake of this one line.
        compiler.generate_program_folder(None, objects, str(folder), folder_mode="production")
        (folder / "include" / "hash.h").write_text(f'#define __HASH_{sdfg.name} "{folder.name}"\n')
        with _build_environment():
            compiler.configure_and_compile(str(folder), sdfg.name, folder_mode="production")
    except (InvalidSDFGError, CodegenError, CompilationError, CompilerConfigurationError, TypeError) as error:
        errors = [line for line in str(error).splitlines() if re.search(r"\berror\b", line)]  # amid pages of warnings
        raise MmaError("\n".join([f"DaCe could not build {sdfg.name}:", *(errors or [str(error)])])) from error

    (header,) = (code.clean_code for code in objects if code.title == "CallHeader")
    manifest: dict[str, Any] = {
        "name": sdfg.name,
        "init_parameters": _parameters(header, f"__dace_init_{sdfg.name}"),
        "call_parameters": _parameters(header, f"__program_{sdfg.name}")[1:],
        "sources": dict(part for code in objects if code.language == "cu" for part in _sources(code)),
    }
    finished = Build(folder, **manifest)
    (folder / _MANIFEST).write_text(json.dumps(manifest | {"digest": _digest(finished.library)}))
    return finished


def _sources(code: Any) -> list[tuple[str, str]]:
    """Each of our kernels with its file's prelude; DaCe's own file whole."""
    prelude, *kernels = code.clean_code.split(KERNEL_MARK)
    return [(kernel.split()[0], prelude + KERNEL_MARK + kernel) for kernel in kernels] or [(code.title, prelude)]


def _parameters(header: str, function: str) -> list[str]:
    (declared,) = re.findall(rf"{function}\((.*)\);", header)
    return re.findall(r"(\w+)\s*(?:,|$)", declared)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _key(sdfg: dace.SDFG) -> str:
    """Covers the graph, our lowering, the compilers, and the processor that `-march=native` means."""
    graph = json.loads(dace.serialize.dumps(sdfg.to_json()), object_hook=_without_provenance)
    settings = {name: value for name, value in os.environ.items() if name.startswith("DACE_")}
    parts = graph, dace.Config.get("compiler"), settings, _installation(toolchain.find_tool("nvcc"))
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _without_provenance(entry: dict[str, Any]) -> dict[str, Any]:
    """Drops what differs between equal graphs; a container or symbol may have such a name too, though."""
    if not isinstance(entry.get("attributes"), dict):
        return entry
    attributes = {key: value for key, value in entry["attributes"].items() if key not in _PROVENANCE}
    return entry | {"attributes": attributes}


@functools.cache
def _installation(nvcc: Path) -> list[str]:
    package = Path(toolchain.__file__).parent
    files = sorted(
        file for name in _LOWERING_PACKAGES for file in (package / name).rglob("*.*") if file.suffix != ".pyc"
    )
    tools = [str(nvcc), toolchain.run_tool("nvcc", "--version"), dace.__version__, compiler.host_isa_id()]
    return tools + [_digest(file) for file in files]


@contextlib.contextmanager
def _configured_for(arch: GpuArch) -> Iterator[None]:
    settings = {
        "compiler.cuda.backend": "cuda",
        "compiler.cuda.cuda_arch": str(arch.compute_capability),
        # Ours never contract a multiply-add. If DaCe's own kernels did, fusing a tasklet would change its bits.
        "compiler.cuda.args": f"{dace.Config.get('compiler', 'cuda', 'args')} -fmad=false",
        "compiler.cuda.path": str(toolchain.toolkit_root()),
        "compiler.cuda.max_concurrent_streams": 0,  # with a limit, DaCe indexes past its array of streams
        "compiler.unique_functions": "none",  # this and the next would each go through the whole graph once more
        "store_history": False,
    }
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(dace.config.set_temporary(*name.split("."), value=value))
        yield


@contextlib.contextmanager
def _build_environment() -> Iterator[None]:
    """DaCe's CMake wheel must come first even in an environment that is not activated, and its precompiled header
    builds only with CUDA's headers on CPATH."""
    root = toolchain.toolkit_root()
    prefixes = {"PATH": [Path(sysconfig.get_path("scripts"))], "CPATH": [root / "include", root / "include" / "cccl"]}
    changes = {
        name: os.pathsep.join(map(str, filter(None, [*front, os.environ.get(name)])))
        for name, front in prefixes.items()
    }
    changes["CUDACXX"] = str(root / "bin" / "nvcc")
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
