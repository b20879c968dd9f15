"""The two places where a built program can run."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sdfg_mma import toolchain
from sdfg_mma.arch.gpus import GpuArch, present_compute_capability, runs_on
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.emulator import Counters, Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.runtime.arrays import ArrayRef
from sdfg_mma.runtime.build import Build
from sdfg_mma.runtime.library import Library
from sdfg_mma.runtime.signature import Arguments


class EmulatedDevice:
    """Host arrays serve as device memory where they lie."""

    name = card = "emulator"

    def __init__(self, emulator: Emulator, arch: GpuArch) -> None:
        self._emulator, self._arch = emulator, arch
        self.counters: Counters | None = None

    def library_file(self, build: Build) -> Path:
        return self._emulator.load(build.library, build.ptx, self._arch.compute_capability, toolchain.cache_dir())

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


class Gpu:
    """Device arrays are used in place and host arrays are copied, all on the caller's current stream."""

    name = "gpu"
    counters = None

    def __init__(self, arch: GpuArch) -> None:
        if (present := present_compute_capability()) is None:
            raise MmaError(
                'No GPU was found: install CuPy (the extra "cuda13") and a driver, or pass device="emulator".'
            )
        if not runs_on(arch, present):
            raise MmaError(f'Code for {arch} cannot run on this sm_{present} GPU: pass its arch, or device="emulator".')
        self._cuda = sys.modules["cupy"].cuda
        self.card = str(self._cuda.runtime.getDeviceProperties(0)["name"].decode())

    def library_file(self, build: Build) -> Path:
        return build.library

    def prepare(self, library: Library, arguments: Arguments) -> Callable[[], Any]:
        devices = {f"Argument {name}": ref.device for name, ref in arguments.arrays.items()}
        for subject, device in (devices | {"The current device": self._cuda.runtime.getDevice()}).items():
            if device:
                raise MmaError(f"{subject} is on GPU {device}, but DaCe runs on GPU 0: set CUDA_VISIBLE_DEVICES.")
        copied = [name for name in arguments.on_device if arguments.arrays[name].device is None]
        copies = {name: _DeviceCopy(self._cuda, arguments.arrays[name]) for name in {*copied, *arguments.overwritten}}
        pointers = {name: copies.get(name, ref).pointer for name, ref in arguments.arrays.items()}
        converted, current_stream = library.convert(pointers, arguments.scalars), self._stream_getter(arguments)
        results = [copy for name, copy in copies.items() if name in arguments.written]

        def call() -> Any:
            stream = current_stream()
            for copy in copies.values():
                copy.upload(stream)
            library.call(converted, stream)
            for copy in results:
                copy.download(stream)
            if copies:
                self._cuda.runtime.streamSynchronize(stream)
            return arguments.result

        return call

    def _stream_getter(self, arguments: Arguments) -> Callable[[], int]:
        if any(ref.library == "torch" and ref.device is not None for ref in arguments.arrays.values()):
            torch = sys.modules["torch"]
            raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # builds no Stream object
            return functools.partial(raw_stream, 0) if raw_stream else lambda: torch.cuda.current_stream().cuda_stream
        cupy_stream = self._cuda.get_current_stream
        return lambda: cupy_stream().ptr


class _DeviceCopy:
    """An array's twin, with its strides and its alignment: the GPU then takes the path that the emulator would."""

    def __init__(self, cuda: Any, host: ArrayRef) -> None:
        self._runtime, self._host = cuda.runtime, host
        self._memory = cuda.alloc(host.span_bytes + VECTOR_BYTES)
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


Device = EmulatedDevice | Gpu


def choose_device(device: str | Emulator, arch: GpuArch) -> Device:
    if isinstance(device, Emulator):
        return EmulatedDevice(device, arch)
    if device not in ("auto", "gpu", "emulator"):
        raise MmaError(f'device is {device!r}: use "auto", "gpu", "emulator" or an Emulator.')
    if device == "gpu" or (device == "auto" and present_compute_capability() is not None):
        return Gpu(arch)
    if device == "auto":
        _announce_emulator()
    return EmulatedDevice(Emulator(), arch)


@functools.cache
def _announce_emulator() -> None:
    notice = 'No GPU was found, so sdfg_mma runs on its PTX emulator: right, but slow. device="emulator" silences this.'
    warnings.warn(notice, stacklevel=4)
