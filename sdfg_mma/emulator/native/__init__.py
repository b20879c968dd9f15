"""Builds the emulator's C sources, and binds the inner loops that would be too slow in NumPy."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from sdfg_mma.cache import Cache, key_of, private_copy
from sdfg_mma.errors import MmaError

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "space_create": (c_void_p, []),
    "space_forget": (None, [c_void_p]),
    "space_destroy": (None, [c_void_p]),
    "space_map": (None, [c_void_p, c_void_p, c_uint64]),
    "space_transfer": (c_int64, [c_void_p, c_int, *[c_void_p] * 3, *[c_uint64] * 3, c_uint32, c_uint32]),
    "accumulate_aligned": (None, [*[c_void_p] * 4, *[c_int] * 7]),
    "accumulate_double": (None, [*[c_void_p] * 4, *[c_int] * 3]),
    "rounded_float": (None, [c_int, c_int, *[c_void_p] * 4]),
    "rounded_double": (None, [c_int, c_int, *[c_void_p] * 4]),
}

functions: dict[str, Callable] = {}
"""The functions of memory.c, tensor_core.c and rounding.c, once `load` has run."""


def load(cache: Path) -> None:
    if functions:
        return
    sources = {name: source(name) for name in ("memory.c", "tensor_core.c", "rounding.c")}
    flags = ["-O3", "-frounding-math", "-fno-trapping-math", "-ffp-contract=off", "-lm"]
    # PyDLL keeps the interpreter lock, which is cheaper for calls this short.
    library = ctypes.PyDLL(str(build(cache, "libloops.so", sources, flags)))
    for name, (result, arguments) in _SIGNATURES.items():
        library_function = getattr(library, name)
        library_function.restype, library_function.argtypes = result, arguments
    functions.update({name: getattr(library, name) for name in _SIGNATURES})


def output(size: int) -> Any:
    """A zeroed buffer for C to fill and NumPy to view. Passing one is much cheaper than taking an array's address."""
    return (ctypes.c_char * size)()


def source(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def build(cache: Path, name: str, files: Mapping[str, str], flags: Sequence[str]) -> Path:
    """Compiles the C files among `files` into the shared library `name`, unless the cache holds it."""
    key = key_of("so", name, files, flags, platform.machine())
    return private_copy(name, Cache(cache).get_or_make(key, lambda: _compile(name, files, flags)))


def _compile(name: str, files: Mapping[str, str], flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for file, text in files.items():
            Path(folder, file).write_text(text)
        units = [file for file in files if file.endswith(".c")]
        command = [*_compiler(), "-shared", "-fPIC", "-o", name, *units, *flags]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise MmaError(f"The emulator could not build {name}:\n{result.stderr}")
        return Path(folder, name).read_bytes()


def _compiler() -> list[str]:
    for candidate in (os.environ.get("CC", ""), "cc", "gcc", "clang"):
        command = shlex.split(candidate)
        if command and shutil.which(command[0]):
            return command
    raise MmaError("The emulator needs a C compiler and found none. Install gcc, or name one in CC.")
