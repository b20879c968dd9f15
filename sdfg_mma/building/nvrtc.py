"""CUDA's compiler as a library. It reads the headers once in a process, where nvcc takes a second for each file."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Sequence
from pathlib import Path

from sdfg_mma import toolchain
from sdfg_mma.cache import scratch_dir

_STANDARD = Path(__file__).parent / "include" / "nvrtc_standard.cuh"
_MISSING_HEADERS = (
    *("bit", "cfloat", "cmath", "complex", "cstdint", "cstring", "limits", "numeric", "type_traits"),
    *("cub/cub.cuh", "thrust/complex.h", "thrust/iterator/counting_iterator.h", "thrust/iterator/transform_iterator.h"),
)
_one_at_a_time = threading.Lock()  # so that each kernel finds the headers that the last has read


def translate(source: str, options: Sequence[str]) -> str | None:
    """The PTX, or None if this needs nvcc."""
    if (library := _library(release := toolchain.cuda_release())) is None:
        return None
    options = [*options, "-default-device", "-w", f"-I{toolchain.toolkit_root() / 'include'}"]
    if release >= (12, 8):
        options += ["-pch", f"--pch-dir={scratch_dir()}"]
    if release >= (12, 9):
        options.append("--no-cache")  # that one is the driver's, and would start it
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    headers = _strings([f'#include "{_STANDARD}"\n'] * len(_MISSING_HEADERS)), _strings(_MISSING_HEADERS)
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(_MISSING_HEADERS), *headers)
    try:
        with _one_at_a_time:
            if library.nvrtcCompileProgram(program, len(options), _strings(options)):
                return None
        library.nvrtcGetPTXSize(program, ctypes.byref(size))
        library.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value))
        return ptx.value.decode()
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _library(release: tuple[int, int]) -> ctypes.CDLL | None:
    """One of the toolkit's own release, whose headers it reads and whose ptxas reads its PTX."""
    for folder in toolchain.library_folders():
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(str(folder / f"libnvrtc.so.{release[0]}"))
            ctypes.CDLL(str(folder / "libnvrtc-builtins.so.{}.{}".format(*release)))  # it looks for this by name alone
            return library
    return None


def _strings(texts: Sequence[str]) -> ctypes.Array:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
