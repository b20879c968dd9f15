"""Just enough of CuPy for `compile(..., device="gpu")`, with two emulated GPUs behind it."""

import ctypes
from types import SimpleNamespace

import numpy as np

from sdfg_mma import get_arch
from sdfg_mma.emulator.host.stand_in import STAND_INS


def _attributes(compute_capability):
    return {75: compute_capability // 10, 76: compute_capability % 10, 97: get_arch(compute_capability).shared_bytes}


class PretendedCupy:
    """`memory` is that of both GPUs. `events` notes which GPU was current at each step."""

    __version__ = "pretended"

    def __init__(self, compute_capabilities):
        self.memory, self.events, self._used = np.zeros(2**22, np.uint8), [], 0
        self.stream, self.copied_on = 0, []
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
            get_current_stream=lambda: self._note("stream") or SimpleNamespace(ptr=self.stream),
        )

    def asarray(self, values):
        array = self.ndarray(values.shape, values.dtype, self._allocate(values.nbytes), values.strides)
        array.host[...] = values
        return array

    def new_stream(self):
        """One that the emulator knows, and that does not wait for the default stream. It becomes the current one."""
        self.stream = 2**20 + len(STAND_INS.context.non_blocking_streams) * 2**20
        STAND_INS.context.handles[self.stream] = "stream"
        STAND_INS.context.non_blocking_streams.add(self.stream)
        return self.stream

    def _copy(self, into, origin, size, kind, stream):
        self.copied_on.append(stream)
        ctypes.memmove(into, origin, size)

    def _allocate(self, size):
        self._note("allocate")
        start = self._used + -(self.memory.ctypes.data + self._used) % 256
        self._used = start + size
        return SimpleNamespace(ptr=self.memory.ctypes.data + start, device=self.cuda.Device())

    def _note(self, step):
        self.events.append((step, STAND_INS.context.current_gpu))
