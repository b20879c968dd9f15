"""Just enough of CuPy for `compile(..., device="gpu")`, with two emulated GPUs behind it."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np

from sdfg_mma import get_arch
from sdfg_mma.emulator.host.stand_in import STAND_INS


def _attributes(compute_capability):
    return {75: compute_capability // 10, 76: compute_capability % 10, 97: get_arch(compute_capability).shared_bytes}


class _Stream:
    def __init__(self, ptr):
        self.ptr = ptr


class _Block:
    def __init__(self, ptr, device):
        self.ptr, self.device = ptr, device


class PretendedCupy:
    """`memory` is that of both GPUs. `events` notes which GPU was current at each step, and `blocks` what is held."""

    __version__ = "pretended"

    def __init__(self, compute_capabilities):
        self.memory, self.events, self._used = np.zeros(2**22, np.uint8), [], 0
        self.stream, self.copied_on, self.ordered = _Stream(0), [], []
        self.blocks, self.is_exhausted = weakref.WeakSet(), False
        context, cupy = STAND_INS.context, self

        class Device:
            def __init__(self, number=None):
                self.id = context.current_gpu if number is None else number

            def __enter__(self):
                self._before, context.current_gpu = context.current_gpu, self.id

            def __exit__(self, *_):
                context.current_gpu = self._before

        class Array:
            def __init__(self, shape, dtype, data, strides):
                self.data, self.device = data, data.device
                self.host = np.ndarray(shape, dtype, cupy.memory, data.ptr - cupy.memory.ctypes.data, strides)

            def __getattr__(self, name):
                return getattr(self.host, name)

        runtime = SimpleNamespace(
            getDevice=lambda: context.current_gpu,
            getDeviceCount=lambda: len(compute_capabilities),
            getDeviceProperties=lambda number: {"name": f"card {number}".encode()},
            setDevice=lambda number: setattr(context, "current_gpu", number),
            deviceGetAttribute=lambda attribute, number: _attributes(compute_capabilities[number])[attribute],
            memcpyAsync=self._copy,
            streamSynchronize=lambda stream: self._note("wait"),
            streamIsCapturing=lambda stream: stream in context.captures,
            eventCreateWithFlags=lambda flags: [],
            eventRecord=lambda event, stream: event.append(stream),
            streamWaitEvent=lambda stream, event: self.ordered.append((*event, stream)),
            eventDestroy=lambda event: None,
            eventDisableTiming=2,
            memcpyDefault=4,
            memcpyDeviceToHost=2,
        )
        self.ndarray = Array
        self.cuda = SimpleNamespace(
            Device=Device,
            runtime=runtime,
            driver=SimpleNamespace(ctxGetCurrent=runtime.getDevice, ctxSetCurrent=runtime.setDevice),
            is_available=lambda: True,
            alloc=self._allocate,
            get_current_stream=lambda: self._note("stream") or self.stream,
        )

    def asarray(self, values):
        array = self.ndarray(values.shape, values.dtype, self._allocate(values.nbytes), values.strides)
        array.host[...] = values
        return array

    def new_stream(self):
        """One that the emulator knows, and that does not wait for the default stream. It becomes the current one."""
        self.stream = _Stream(handle := 2**20 + len(STAND_INS.context.non_blocking_streams) * 2**20)
        STAND_INS.context.handles[handle] = "stream"
        STAND_INS.context.non_blocking_streams.add(handle)
        return handle

    def _copy(self, into, origin, size, kind, stream):
        self.copied_on.append(stream)
        ctypes.memmove(into, origin, size)

    def _allocate(self, size):
        if self.is_exhausted:
            raise MemoryError
        self._note("allocate")
        start = self._used + -(self.memory.ctypes.data + self._used) % 256
        self._used = start + size
        self.blocks.add(block := _Block(self.memory.ctypes.data + start, self.cuda.Device()))
        return block

    def _note(self, step):
        self.events.append((step, STAND_INS.context.current_gpu))
