"""What the stand-in's functions share. They take pointers and handles as ints."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NewType, TypeVar

from ..fault import Fault
from ..gpu import Gpu
from ..ptx.program import Program
from ..shape import Entry
from .device import Context, Device

Int32 = NewType("Int32", int)
"""An argument of which only the low half is defined."""
Function = TypeVar("Function", bound=Callable)

ENTRIES: dict[str, Callable[..., int | None]] = {}
_BUILT_IN_STREAMS = (0, 1, 2)
_handles = itertools.count(0x100, 0x10)


def entry(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ENTRIES.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass
class Runtime:
    """One stand-in library's view of the process."""

    gpu: Gpu
    context: Context
    current_device: Callable[[], Device | None]
    program_at: Callable[[int], Program]
    address_of_entry: Callable[[str], int]
    kernels: dict[int, tuple[Program, str]] = field(default_factory=dict)
    entries: dict[int, dict[int, Entry]] = field(default_factory=dict)  # by function, then by GPU
    modules: dict[int, tuple[Program, int]] = field(default_factory=dict)  # with the GPU that each was loaded on
    loaded_on: dict[int, int] = field(default_factory=dict)  # the same for their functions
    configurations: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def device(self) -> Device:
        if device := self.current_device():
            return device
        raise Fault("device work was asked for outside Emulator.call")

    def entry_of(self, function: int) -> Entry:
        if function not in self.kernels:
            raise Fault(f"{function:#x} is not a kernel")
        by_gpu, gpu = self.entries.setdefault(function, {}), self.context.current_gpu
        if self.loaded_on.get(function, gpu) != gpu:
            raise Fault(f"the kernel was loaded on GPU {self.loaded_on[function]}, but GPU {gpu} is current")
        if gpu not in by_gpu:
            program, name = self.kernels[function]
            by_gpu[gpu] = Entry(program.kernel(name), self.gpu)
        return by_gpu[gpu]

    def create(self, kind: str, into: int) -> int:
        handle = next(_handles)
        self.context.handles[handle] = kind
        put(into, "Q", handle)
        return handle

    def checked(self, kind: str, handle: int) -> int:
        if self.context.handles.get(handle) != kind and not (kind == "stream" and handle in _BUILT_IN_STREAMS):
            raise Fault(f"{handle:#x} is not a living {kind} of the emulated device")
        return handle


def put(address: int, layout: str, *values: int | float) -> None:
    if not address:
        raise Fault("a result pointer is null")
    data = struct.pack(f"<{layout}", *values)
    ctypes.memmove(address, data, len(data))


def get(address: int, layout: str) -> tuple[int, ...]:
    size = struct.calcsize(f"<{layout}")
    if size and not address:
        raise Fault("an argument pointer is null")
    return struct.unpack(f"<{layout}", ctypes.string_at(address, size))
