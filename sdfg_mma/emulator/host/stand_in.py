"""Builds and loads the stand-in for libcudart, and routes its calls to the device of the current call."""

import atexit
import ctypes
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sdfg_mma.errors import MmaError

from .. import native
from ..fault import Fault
from ..gpu import Gpu
from . import launches, modules, resources  # noqa: F401  (they register the entries)
from .device import Context, Device
from .relink import stand_in_symbol
from .runtime import ENTRIES, Int32, Runtime

_NAMES = sorted(ENTRIES)
_RESULT, _ANSWERED = 12, 13
_NO_DEVICE_ERROR = 100
_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_ARGUMENT_MASKS = {
    name: [
        2**32 - 1 if parameter.annotation is Int32 else 2**64 - 1
        for parameter in list(inspect.signature(function).parameters.values())[1:]
    ]
    for name, function in ENTRIES.items()
}


class StandIns:
    """The stand-ins of this process: one for each pair of runtime version and GPU."""

    def __init__(self) -> None:
        self.context = Context()
        self._libraries: dict[str, tuple[ctypes.CDLL, object]] = {}
        self._device: Device | None = None
        self._one_call, self._one_request = threading.RLock(), threading.RLock()
        self._serving = False

    def load(self, name: str, gpu: Gpu, cache: Path) -> None:
        """Once the stand-in is in the process, the dynamic linker finds it by its name alone."""
        with self._one_request:
            if name in self._libraries:
                return
            library = ctypes.CDLL(str(_build(name, cache)))
            library.stand_in_tag_at.argtypes, library.stand_in_tag_at.restype = [ctypes.c_void_p], ctypes.c_uint64
            runtime = Runtime(
                gpu,
                self.context,
                current_device=lambda: self._device,
                program_at=lambda address: self.context.programs[library.stand_in_tag_at(address)],
                address_of_entry=lambda entry: ctypes.cast(library[stand_in_symbol(entry)], ctypes.c_void_p).value or 0,
            )
            handler = _HANDLER(lambda entry, request: self._serve(runtime, _NAMES[entry], request))
            slot = ctypes.c_void_p.in_dll(library, "stand_in_handler")
            slot.value = ctypes.cast(handler, ctypes.c_void_p).value
            # Libraries unregister their kernels after the interpreter has gone.
            atexit.register(setattr, slot, "value", None)
            self._libraries[name] = library, handler

    @contextmanager
    def attached(self, device: Device) -> Iterator[None]:
        """Sends all device work to `device`, and raises its first fault on the way out."""
        with self._one_call:
            if self._device is not None:
                raise MmaError("Emulator.call is already running in this thread. Leave that block first.")
            self._take_interrupt()
            self._device = device
            try:
                yield
            finally:
                self._device = None
                # Whatever else the block raised is most likely a consequence.
                if self._take_interrupt():
                    raise KeyboardInterrupt
                if device.error:
                    raise device.error

    def _take_interrupt(self) -> bool:
        flags = [ctypes.c_int.in_dll(library, "stand_in_interrupted") for library, _ in self._libraries.values()]
        interrupted = any(flag.value for flag in flags)
        for flag in flags:
            flag.value = 0
        return interrupted

    def _serve(self, runtime: Runtime, name: str, request: "ctypes._Pointer[ctypes.c_uint64]") -> None:
        with self._one_request:
            device, nested = self._device, self._serving
            try:
                # The garbage collector may close a library in the middle of another's launch.
                self._device, self._serving = None if nested else device, True
                arguments = [request[index] & mask for index, mask in enumerate(_ARGUMENT_MASKS[name])]
                request[_RESULT] = ENTRIES[name](runtime, *arguments) or 0
            except BaseException as error:
                if device is None or nested:
                    request[_RESULT] = _NO_DEVICE_ERROR
                elif device.error is None or isinstance(error, KeyboardInterrupt):
                    device.error = MmaError(f"{name}: {error}.") if isinstance(error, Fault) else error
            finally:
                self._device, self._serving = device, nested
        request[_ANSWERED] = 1


def _build(name: str, cache: Path) -> Path:
    files = {
        "stand_in.c": native.source("stand_in.c"),
        "entries.h": "".join(f"FORWARD({index}, {stand_in_symbol(entry)})\n" for index, entry in enumerate(_NAMES)),
        "versions": f"{name} {{ global: *; }};\n",
    }
    return native.build(cache, name, files, ["-O1", f"-Wl,-soname,{name}", "-Wl,--version-script=versions", "-ldl"])


STAND_INS = StandIns()
