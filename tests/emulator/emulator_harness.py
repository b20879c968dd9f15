"""Builds CUDA sources for the emulator's tests, through a cache, and launches their kernels."""

import ctypes
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from sdfg_mma.cache import cache_dir
from sdfg_mma.emulator import Counters, Emulator
from sdfg_mma.toolchain import run_tool, toolkit_for_cmake

HERE = Path(__file__).parent
_TENSOR_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType's unsigned types, by size


def cached(name: str, key: object, make: Callable[[Path], object]) -> Path:
    """The file `name`, which `make` writes unless it exists for this key."""
    folder = cache_dir() / "emulator-tests" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            make(folder / f"partial-{name}")
            (folder / f"partial-{name}").replace(folder / name)
    return folder / name


@functools.cache
def _nvcc_version() -> str:
    return run_tool("nvcc", "--version")


def _nvcc(name: str, source: str, *flags: str) -> Path:
    def make(output: Path) -> None:
        (output.parent / source_name).write_text(text)
        run_tool("nvcc", "-std=c++17", f"-I{HERE / 'kernels'}", *flags, "-o", output, output.parent / source_name)

    path = HERE / source
    source_name, text = path.name, path.read_text()
    headers = [header.read_text() for header in sorted(HERE.glob("kernels/*.cuh")) if header.name in text]
    return cached(name, (text, headers, flags, _nvcc_version()), make)


def compile_ptx(source: str, arch: str = "90a", *flags: str) -> str:
    return _nvcc("kernels.ptx", source, "-ptx", f"-arch=compute_{arch}", *flags).read_text()


def compile_library(source: str, arch: str = "90a", *flags: str) -> Path:
    linking = ("-shared", "-Xcompiler=-fPIC", "-cudart=shared", f"-L{toolkit_for_cmake() / 'lib'}")
    # Only PTX is embedded, which spares the time of ptxas.
    return _nvcc("library.so", source, *linking, f"-gencode=arch=compute_{arch},code=compute_{arch}", *flags)


def ptx_of(library: Path) -> str:
    key = hashlib.sha256(library.read_bytes()).hexdigest()
    return cached(
        "dump.ptx", key, lambda path: path.write_text(run_tool("cuobjdump", "-all", "-ptx", library))
    ).read_text()


def load_library(library: Path, compute_capability: int = 90, ptx: str | None = None) -> ctypes.CDLL:
    ptx = ptx_of(library) if ptx is None else ptx
    return ctypes.CDLL(str(Emulator().load(library, ptx, compute_capability, cache_dir())))


def enumerators(source: str, name: str) -> list[str]:
    (body,) = re.findall(rf"enum {name} {{(.*?)}}", (HERE / "kernels" / source).read_text(), re.S)
    return re.findall(r"\w+", body)


def pointer(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def aligned(array: np.ndarray, alignment: int = 256) -> np.ndarray:
    """A row-major copy, aligned as cudaMalloc would align it."""
    raw = np.empty(array.nbytes + alignment, np.uint8)
    copy = raw[-raw.ctypes.data % alignment :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class TensorMap:
    """A kernel argument: the map of a row-major array. `overrides` replace what the array implies."""

    def __init__(self, array: np.ndarray, box: Sequence[int], swizzle_bytes: int = 0, **overrides) -> None:
        self.array = array
        self.fields = {
            "data_type": _TENSOR_TYPES[array.itemsize],
            "rank": array.ndim,
            "address": array.ctypes.data,
            "extents": array.shape[::-1],
            "strides": array.strides[-2::-1],
            "box": box[::-1],
            "steps": (1,) * array.ndim,
            "swizzle": (0, 32, 64, 128).index(swizzle_bytes),
            "l2_promotion": 0,
            "fill": 0,
            "interleave": 0,
            "map_offset": 0,
        } | overrides

    def encode(self, launcher: ctypes.CDLL) -> np.ndarray:
        fields = self.fields
        encoded = aligned(np.zeros(256, np.uint8))[fields["map_offset"] :]
        arrays = [np.array([*fields[name], 0], np.uint64) for name in ("extents", "strides")]
        arrays += [np.array(fields[name], np.uint32) for name in ("box", "steps")]
        options = np.array(
            [fields[name] for name in ("data_type", "rank", "swizzle", "l2_promotion", "fill", "interleave")], np.int32
        )
        launcher.encode(pointer(encoded), ctypes.c_void_p(fields["address"]), *map(pointer, arrays), pointer(options))
        return encoded


class Kernels:
    """The kernels of some PTX. An array is passed as a pointer, an int as 32 bits, a NumPy scalar as itself."""

    def __init__(self, ptx: str, compute_capability: int = 90) -> None:
        self._launcher = load_library(compile_library("launcher.cpp"), compute_capability, ptx)

    def launch(
        self,
        name: str,
        *arguments: object,
        grid: int | Sequence[int] = 1,
        block: int | Sequence[int] = 32,
        cluster: int | Sequence[int] = 1,
        shared: int = 0,
        ask_for_shared: bool = True,
        emulator: Emulator | None = None,
    ) -> Counters:
        extents = [extent for shape in (grid, block, cluster) for extent in (*np.atleast_1d(shape), 1, 1)[:3]]
        shape = np.array([*extents, shared, ask_for_shared], np.uint32)
        arrays = [argument.array if isinstance(argument, TensorMap) else argument for argument in arguments]
        with (emulator or Emulator()).call(array for array in arrays if isinstance(array, np.ndarray)) as counters:
            values = [self._value(argument) for argument in arguments]
            addresses = np.array([value.ctypes.data for value in values], np.uint64)
            self._launcher.launch(name.encode(), pointer(shape), pointer(addresses))
        return counters

    def _value(self, argument: object) -> np.ndarray:
        if isinstance(argument, TensorMap):
            return argument.encode(self._launcher)
        if isinstance(argument, np.ndarray):
            return np.array(argument.ctypes.data, np.uint64)
        return np.array(argument, np.int32 if type(argument) is int else None)


@functools.cache
def kernels_of(source: str, arch: str = "90a", *flags: str) -> Kernels:
    return Kernels(compile_ptx(f"kernels/{source}", arch, *flags), int(arch.rstrip("a")))
