"""The emulator as the place where a built program runs."""

import contextlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import dace
import numpy as np

from sdfg_mma.arch.gpus import GpuArch, get_arch
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.building.build import Build
from sdfg_mma.cache import cache_dir, private_copy
from sdfg_mma.codegen.kernel_code import KernelCode
from sdfg_mma.emulator import Counters, Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.passes.solvers import solver_nodes
from sdfg_mma.runtime.arrays import ArrayRef
from sdfg_mma.runtime.library import Library
from sdfg_mma.runtime.signature import Arguments


class EmulatedDevice:
    """Host arrays serve as device memory where they lie."""

    name = card = "emulator"

    def __init__(self, emulator: Emulator) -> None:
        self._emulator = emulator
        self.counters: Counters | None = None

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def arch_for(self, wanted: GpuArch | None) -> GpuArch:
        return get_arch(wanted)

    def shared_bytes(self, arch: GpuArch) -> int:
        return arch.shared_bytes

    def check_libraries(self, sdfg: dace.SDFG) -> None:
        for node, _ in solver_nodes(sdfg):
            raise MmaError(
                f"{node.label} needs cuSOLVER, which the emulator lacks: run {sdfg.name} on a GPU, with a CUDA toolkit "
                "that holds cuSOLVER and cuBLAS, or compute it with NumPy outside the program and pass the result."
            )

    def library_file(self, build: Build) -> Path:
        library = private_copy("program.so", build.library)
        return self._emulator.load(library, build.embedded_ptx, build.arch.compute_capability, cache_dir())

    def image(self, build: Build, code: KernelCode) -> bytes:
        return build.ptx(code).encode()

    def context(self, arch: GpuArch) -> Hashable:
        return self.name, arch.compute_capability

    def wait(self) -> None:
        """A call has ended when it returns."""

    def prepare(self, library: Library, arguments: Arguments) -> Callable[[], Any]:
        for name, ref in arguments.arrays.items():
            if ref.device is not None:
                raise MmaError(f"Argument {name} is on a GPU, but this runs on the emulator: pass a NumPy array.")
        copies = {name: _HostCopy(arguments.arrays[name]) for name in arguments.overwritten}
        arrays = {name: copies.get(name, ref) for name, ref in arguments.arrays.items()}
        converted = library.convert({name: array.pointer for name, array in arrays.items()}, arguments.scalars)
        mapped = [arrays[name].owner for name in arguments.on_device if arguments.arrays[name].size]

        def call() -> Any:
            for copy in copies.values():
                copy.refresh()
            with self._emulator.call(mapped, arguments.work) as self.counters:
                library.call(converted, 0)
            return arguments.result

        return call


class _HostCopy:
    """An array's twin, with its strides and its alignment."""

    def __init__(self, source: ArrayRef) -> None:
        self._source, memory = source.owner, np.empty(source.span_bytes + VECTOR_BYTES, np.uint8)
        start = (source.pointer - memory.ctypes.data) % VECTOR_BYTES
        self.owner = np.ndarray(source.shape, source.dtype, memory, start, source.owner.strides)
        self.pointer = memory.ctypes.data + start

    def refresh(self) -> None:
        self.owner[...] = self._source
