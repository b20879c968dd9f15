"""A real GPU as the place where a built program runs."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import dace
import numpy as np

from sdfg_mma import toolchain
from sdfg_mma.arch.gpus import KNOWN_ARCHS, GpuArch, present_compute_capability, runs_machine_code_of, runs_on
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.building.build import Build
from sdfg_mma.cache import private_copy
from sdfg_mma.codegen.kernel_code import KernelCode
from sdfg_mma.errors import MissingTool, MmaError
from sdfg_mma.passes.solvers import solver_nodes
from sdfg_mma.runtime import pools
from sdfg_mma.runtime.arrays import ArrayRef
from sdfg_mma.runtime.library import Library
from sdfg_mma.runtime.signature import Arguments

_SHARED_BYTES_PER_BLOCK = 97  # cudaDevAttrMaxSharedMemoryPerBlockOptin


class Gpu:
    """Device arrays are used in place and host arrays are copied, all on the caller's current stream."""

    name = "gpu"
    counters = None

    def __init__(self, number: int | None = None) -> None:
        """By default, the current one."""
        if present_compute_capability() is None:
            raise MmaError(
                'No GPU was found: install CuPy (the extra "cuda13") and a driver, or pass device="emulator".'
            )
        self._cuda = sys.modules["cupy"].cuda
        self.number = self._cuda.runtime.getDevice() if number is None else number
        if self.number >= (count := self._cuda.runtime.getDeviceCount()):
            raise MmaError(f"There is no GPU {number}: this process sees {count}, numbered from 0.")
        self._capability = present_compute_capability(self.number) or 0
        self.card = str(self._cuda.runtime.getDeviceProperties(self.number)["name"].decode())

    @classmethod
    def all(cls) -> list["Gpu"]:
        return [cls(number) for number in range(cls()._cuda.runtime.getDeviceCount())]

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Makes it the thread's current GPU for a while. Selecting the earlier one again would give that a context."""
        earlier = self._cuda.driver.ctxGetCurrent()
        self._cuda.runtime.setDevice(self.number)
        try:
            yield
        finally:
            self._cuda.driver.ctxSetCurrent(earlier)

    def arch_for(self, wanted: GpuArch | None) -> GpuArch:
        fitting = [arch for arch in KNOWN_ARCHS if runs_on(arch, self._capability)]
        arch = wanted or (fitting or KNOWN_ARCHS[:1])[-1]
        if not runs_on(arch, self._capability):
            raise MmaError(
                f'Code for {arch} cannot run on this sm_{self._capability} GPU: pass its arch, or device="emulator".'
            )
        return arch

    def shared_bytes(self, arch: GpuArch) -> int:
        return int(self._cuda.runtime.deviceGetAttribute(_SHARED_BYTES_PER_BLOCK, self.number))

    def check_libraries(self, sdfg: dace.SDFG) -> None:
        for node, _ in solver_nodes(sdfg):
            if not any(any(folder.glob("libcusolver.so*")) for folder in toolchain.library_folders()):
                raise MissingTool(
                    f'{node.label} needs cuSOLVER: run `pip install "cuda-toolkit[cublas,cusolver]==13.0.*"`, '
                    "or put the nvcc of a whole CUDA toolkit on PATH."
                )

    def library_file(self, build: Build) -> Path:
        for runtime in toolchain.runtimes_in_wheels():  # the machine that built the library may have it elsewhere
            ctypes.CDLL(str(runtime))
        return private_copy("program.so", build.library)

    def image(self, build: Build, code: KernelCode) -> bytes:
        """Machine code. PTX for the driver on a later GPU, or if that is all that a machine without a toolkit has."""
        ptx = build.ptx(code)
        if not runs_machine_code_of(code.target, self._capability):
            return ptx.encode()
        try:
            return build.assemble(ptx, code.name).cubin
        except MissingTool:
            return ptx.encode()

    def context(self, arch: GpuArch) -> Hashable:
        return self.name, self.number

    def prepare(self, library: Library, arguments: Arguments) -> Callable[[], Any]:
        for name, ref in arguments.arrays.items():
            if ref.device not in (None, self.number):
                raise MmaError(
                    f"Argument {name} is on GPU {ref.device}, but this program runs on GPU {self.number}: "
                    f'move it, or compile with device="gpu:{ref.device}".'
                )
        copied = {name for name in arguments.on_device if arguments.arrays[name].device is None}
        with self.selected():
            copies = {name: _DeviceCopy(self._cuda, arguments.arrays[name]) for name in copied | arguments.overwritten}
        pointers = {name: copies.get(name, ref).pointer for name, ref in arguments.arrays.items()}
        converted, current_stream = library.convert(pointers, arguments.scalars), self._stream_getter(arguments)
        results = [copy for name, copy in copies.items() if name in arguments.written]
        libraries = {ref.library for ref in arguments.arrays.values() if ref.device is not None}
        pool = pools.of_torch(self.number) if "torch" in libraries else pools.of_cupy
        is_mixed = "torch" in libraries and bool(copies or "cupy" in libraries)  # copies come from CuPy's pool

        def launch() -> Any:
            stream = current_stream()
            if is_mixed:
                self._order(self._cuda.get_current_stream().ptr, stream)
            for copy in copies.values():
                copy.upload(stream)
            library.call(converted, stream, pool)
            for copy in results:
                copy.download(stream)
            if copies:
                self._cuda.runtime.streamSynchronize(stream)
                library.raise_fault()
            elif is_mixed:
                self._order(stream, self._cuda.get_current_stream().ptr)
            return arguments.result

        def call() -> Any:
            if self._cuda.runtime.getDevice() == self.number:  # spares the usual case a microsecond
                return launch()
            with self.selected():
                return launch()

        return call

    def wait(self) -> None:
        with self.selected():
            self._cuda.runtime.deviceSynchronize()

    def _order(self, first: int, then: int) -> None:
        """One stream waits for what the other holds now. A capture may not wait for anything outside it."""
        runtime = self._cuda.runtime
        if first != then and not any(stream and runtime.streamIsCapturing(stream) for stream in (first, then)):
            event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            runtime.eventRecord(event, first)
            runtime.streamWaitEvent(then, event)
            runtime.eventDestroy(event)

    def _stream_getter(self, arguments: Arguments) -> Callable[[], int]:
        if any(ref.library == "torch" and ref.device is not None for ref in arguments.arrays.values()):
            torch = sys.modules["torch"]
            if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # builds no Stream object
                return functools.partial(raw_stream, self.number)
            return lambda: torch.cuda.current_stream(self.number).cuda_stream
        cupy_stream = self._cuda.get_current_stream
        return lambda: cupy_stream().ptr


class _DeviceCopy:
    """An array's twin, with its strides and its alignment: the GPU then takes the path that the emulator would."""

    def __init__(self, cuda: Any, host: ArrayRef) -> None:
        self._runtime, self._host = cuda.runtime, host
        try:
            self._memory = cuda.alloc(host.span_bytes + VECTOR_BYTES)
        except MemoryError as error:
            raise MmaError(f"The GPU has no memory for a copy of {host.span_bytes} bytes: free some.") from error
        self.pointer = self._memory.ptr + host.pointer % VECTOR_BYTES

    def upload(self, stream: int) -> None:
        host, runtime = self._host, self._runtime
        runtime.memcpyAsync(self.pointer, host.pointer, host.span_bytes, runtime.memcpyDefault, stream)

    def download(self, stream: int) -> None:
        """Leaves the gaps of a strided array alone: they may belong to another."""
        host, runtime = self._host, self._runtime
        landing = None if host.is_dense else np.empty(host.span_bytes, np.uint8)
        pointer = host.pointer if landing is None else landing.ctypes.data
        runtime.memcpyAsync(pointer, self.pointer, host.span_bytes, runtime.memcpyDeviceToHost, stream)
        if landing is not None:
            runtime.streamSynchronize(stream)
            host.owner[...] = np.ndarray(host.shape, host.dtype, landing, strides=host.owner.strides)
