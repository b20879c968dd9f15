"""Choosing where a built program runs."""

import functools
import re
import warnings

from sdfg_mma.arch.gpus import present_compute_capability
from sdfg_mma.emulator import Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.runtime.emulated_device import EmulatedDevice
from sdfg_mma.runtime.gpu_device import Gpu

Device = EmulatedDevice | Gpu


def choose_device(device: str | Emulator) -> Device:
    if isinstance(device, Emulator):
        return EmulatedDevice(device)
    if isinstance(device, str) and (gpu := re.fullmatch(r"gpu(?::(\d+))?", device)):
        return Gpu(int(gpu[1]) if gpu[1] else None)
    if device not in ("auto", "emulator"):
        raise MmaError(f'device is {device!r}: use "auto", "gpu", a numbered "gpu:1", "emulator" or an Emulator.')
    if device == "auto":
        if present_compute_capability() is not None:
            return Gpu()
        _announce_emulator()
    return EmulatedDevice(Emulator())


@functools.cache
def _announce_emulator() -> None:
    notice = 'No GPU was found, so sdfg_mma runs on its PTX emulator: right, but slow. device="emulator" silences this.'
    warnings.warn(notice, stacklevel=4)
