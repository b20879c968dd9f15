"""Building the host's code into a shared library, for any processor of this machine's family."""

import contextlib
import importlib
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dace

from sdfg_mma import toolchain
from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.building import headers
from sdfg_mma.building.device_compiler import NO_CONTRACTION
from sdfg_mma.building.fingerprint import PACKAGE, digest_of_files, is_foreign
from sdfg_mma.building.lowering import PROGRAM, HostCode, changed_settings, configured
from sdfg_mma.cache import Cache, key_of
from sdfg_mma.errors import ToolFailure

_FLAGS = ("-std=c++20", "-fPIC", "-w", "-DNDEBUG", "-DSDFG_MMA_LINKS_RUNTIME", f"-I{headers.OURS}", f"-I{headers.DACE}")
_ONLY_LAUNCHES = ("-O1", f"-I{headers.HOST_EXCERPT}")
_COMPUTES = ("-O3", "-fopenmp", "-fno-math-errno", "-ffp-contract=off")
_RUNTIME = "#include <sdfg_mma/kept.cpp>\n#include <sdfg_mma/modules.cpp>\n"


def build_library(host: HostCode, arch: GpuArch, cache: Cache) -> bytes:
    if host.needs_cmake:
        key = key_of("so", host, arch.compute_capability, changed_settings(), _digest_for_cmake(host))
        return cache.get_or_make(key, lambda: _with_cmake(host, arch))
    key = key_of("so", host.files, _FLAGS[:5], _COMPUTES, headers.host_digest())
    return cache.get_or_make(key, lambda: _directly(host, cache))


def embedded_ptx(library: bytes, cache: Cache) -> str:
    """That of the kernels that CMake has linked in."""

    def dump() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "library.so")).write_bytes(library)
            return toolchain.run_tool("cuobjdump", "-all", "-ptx", file).encode()

    return cache.get_or_make(key_of("ptx", library), dump).decode() if b".nv_fatbin" in library else ""


def _directly(host: HostCode, cache: Cache) -> bytes:
    """With the excerpt of DaCe's runtime, unless the code needs more."""
    (file,), runtime = host.files, toolchain.runtime_library()
    flags = [*_FLAGS, "-DWITH_CUDA", f"-I{toolchain.toolkit_root() / 'include'}"]
    with tempfile.TemporaryDirectory() as folder:
        key = key_of("o", headers.host_digest(), runtime.name)
        (support := Path(folder, "runtime.o")).write_bytes(
            cache.get_or_make(key, lambda: _gcc(_RUNTIME, [*flags, "-O1", "-c"]))
        )
        linked: list[str | Path] = ["-shared", support, runtime, "-Xlinker", f"-rpath={runtime.parent}"]
        if "#pragma omp" not in file.code:
            with contextlib.suppress(ToolFailure):
                return _gcc(file.code, [*_ONLY_LAUNCHES, *flags, *linked])
        return _gcc(file.code, [*_COMPUTES, *flags, *linked])


def _gcc(code: str, arguments: list[str | Path]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, f"{PROGRAM}.cpp")).write_text(code)
        # Or the library would hold this folder's name, in its error messages.
        anonymous = f"-fmacro-prefix-map={folder}/="
        toolchain.run_tool("g++", source, anonymous, *arguments, "-o", output := Path(folder, "output"))
        return output.read_bytes()


def _digest_for_cmake(host: HostCode) -> list[object]:
    from dace.codegen import compiler

    environments = [dace.library.get_environment(name) for name in host.environments if is_foreign(name)]
    folders = [Path(folder) for one in environments for folder in _evaluated(one.cmake_includes)]
    included = headers.users_headers((file.code for file in host.files), folders)
    scripts = list((PACKAGE / "codegen").glob("*.cmake"))
    flags = [sorted(part) for part in compiler.get_environment_flags(environments)] if environments else []
    return [flags, digest_of_files(included + scripts), headers.host_digest(), headers.device_digest()]


def _evaluated(setting: Any) -> list[str]:
    return list(setting() if callable(setting) else setting)


def _with_cmake(host: HostCode, arch: GpuArch) -> bytes:
    """DaCe's own build, for programs that need libraries, options or code of their own."""
    from dace.codegen import codeobject, compiler, exceptions, target, targets  # noqa: F401  (registers them)

    for tool in ("cmake", "g++"):
        toolchain.find_tool(tool)
    for name in host.environments:
        if not is_foreign(name):
            importlib.import_module(name.rpartition(".")[0])
    generators = {details["name"]: one for one, details in target.TargetCodeGenerator.extensions().items()}
    objects = [
        codeobject.CodeObject(
            *(file.name, file.code, file.language, generators[file.generator], file.name, file.folder),
            linkable=file.linkable,
            environments=set(host.environments),
        )
        for file in host.files
    ]
    with tempfile.TemporaryDirectory() as folder, configured(_cmake_settings(arch)), _cmake_environment():
        try:
            compiler.generate_program_folder(None, objects, folder, folder_mode="production")
            return Path(compiler.configure_and_compile(folder, PROGRAM, folder_mode="production")).read_bytes()
        except (exceptions.CompilationError, exceptions.CompilerConfigurationError) as error:
            raise ToolFailure(str(error)) from error


def _cmake_settings(arch: GpuArch) -> dict[str, str]:
    portable = dace.Config.get_default("compiler", "cpu", "args").replace("-march=native", "")
    return {
        "compiler.cpu.args": changed_settings().get("cpu.args", portable),
        "compiler.cuda.backend": "cuda",
        "compiler.cuda.cuda_arch": str(arch.compute_capability),
        "compiler.cuda.args": f"{dace.Config.get('compiler', 'cuda', 'args')} {NO_CONTRACTION}",
        "compiler.cuda.path": str(toolchain.toolkit_for_cmake()),
    }


@contextlib.contextmanager
def _cmake_environment() -> Iterator[None]:
    """DaCe's CMake wheel must come first even in an environment that is not activated, and its precompiled header
    builds only with CUDA's headers on CPATH."""
    root = toolchain.toolkit_for_cmake()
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
