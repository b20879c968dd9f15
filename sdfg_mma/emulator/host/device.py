"""The emulated GPU for the length of one call."""

import ctypes
import itertools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..allocation import Allocation
from ..counters import Counters
from ..fault import Fault
from ..launch import Launch
from ..memory import MAY_BE_UNDEFINED, READ, RELEASE, UNCOUNTED, WRITE, Region, Space, address_of, words
from ..ptx.program import Program
from ..races import Access, History, Operation, Stamp
from ..shape import Entry, LaunchShape
from .streams import Streams

_PARAMETER_ALIGNMENT = 256


@dataclass
class Context:
    """What outlives a call. Like a CUDA context, it belongs to the process."""

    programs: dict[int, Program] = field(default_factory=dict)
    allocations: dict[int, Allocation] = field(default_factory=dict)
    pinned: dict[int, Allocation] = field(default_factory=dict)
    handles: dict[int, str] = field(default_factory=dict)
    non_blocking_streams: set[int] = field(default_factory=set)
    gpu_count: int = 1  # they share their memory, but not their kernels' attributes
    current_gpu: int = 0
    stream_ids: dict[int, int] = field(default_factory=dict)  # where one differs from the handle
    captures: dict[int, int] = field(default_factory=dict)  # their ids, by stream; the work still runs at once
    capture_mode: int = 0
    free_bytes: int | None = None  # if set, a larger allocation fails as on a GPU, and is no fault
    last_error: int = 0

    def count_as_free(self, size: int) -> None:
        if self.free_bytes is not None:
            self.free_bytes += size


class Device:
    def __init__(self, context: Context, arrays: list[np.ndarray], sm_count: int, max_steps: int, seed: int) -> None:
        self.sm_count, self.max_steps, self.random = sm_count, max_steps, random.Random(seed)
        self.counters, self.history = Counters(), History()
        self.streams = Streams(context.non_blocking_streams)
        self.error: BaseException | None = None
        """The first fault. Later launches and copies are skipped, while the host code runs to its end."""
        self._context, self._arrays = context, arrays  # Held so that their memory stays alive.
        self._array_regions = _spans(arrays)
        self._mapped: list[Allocation] = []
        self._freed: list[Allocation] = []

    @cached_property
    def memory(self) -> Space:
        return Space("global", self.history)

    def launch(self, entry: Entry, shape: LaunchShape, arguments: int, stream: int, starts_early: bool) -> None:
        if self.error:
            return
        shape, kernel = entry.checked(shape), entry.kernel
        warps = math.prod(shape.grid) * shape.warps_per_block
        if warps > self.max_steps:
            raise Fault(f"{warps} warps are more than {self.max_steps}; allow more with Emulator(max_work=...)")
        padded = np.zeros(kernel.parameter_bytes + _PARAMETER_ALIGNMENT, np.uint8)
        parameters = padded[-address_of(padded) % _PARAMETER_ALIGNMENT :][: kernel.parameter_bytes]
        start = address_of(parameters)
        for index, (offset, size) in enumerate(kernel.parameters):
            ctypes.memmove(start + offset, ctypes.c_void_p.from_address(arguments + 8 * index), size)
        self._map_memory(Region(start, start + len(parameters), start, writable=False))
        operation = self._enqueue(f"kernel {kernel.name}", stream)
        self.memory.contested = starts_early
        counters, tally = self.counters, self.memory.tally
        counters.launches += 1
        counters.kernels.append(kernel.name)
        counters.streams.append(stream)
        Launch(self, entry, shape, operation, parameters).run()
        counters.global_bytes_read, counters.global_bytes_written = tally.read, tally.written
        counters.global_sectors = tally.sectors

    def copy(self, name: str, into: np.ndarray, origin: np.ndarray, width: int, kind: int, stream: int) -> bool:
        """Copies `width` bytes between each pair of addresses. Returns whether the destination is on the host."""
        if self.error or not width or not len(into):
            return False
        self._map_memory()
        operation = self._enqueue(name, stream)
        to_device, from_device = self._is_device(into.item(0)), self._is_device(origin.item(0))
        # cudaMemcpyKind: host to host, host to device, device to host, device to device, or inferred.
        if kind > 4 or (kind in (1, 3) and not to_device) or (kind in (2, 3) and not from_device):
            raise Fault(f"a copy of kind {kind} is given a pointer that is not device memory")
        rows = np.empty((len(into), width), np.uint8)
        if from_device:
            self._transfer(READ | MAY_BE_UNDEFINED, origin, width, rows, operation)
        else:
            for row, address in zip(rows, origin.tolist(), strict=True):
                ctypes.memmove(address_of(row), _not_null(address), width)
        if to_device:
            self._transfer(WRITE, into, width, rows, operation)
        else:
            for row, address in zip(rows, into.tolist(), strict=True):
                ctypes.memmove(_not_null(address), address_of(row), width)
        return not to_device

    def fill(self, name: str, into: np.ndarray, width: int, value: int, stream: int) -> None:
        if not self.error and width and len(into):
            self._map_memory()
            if not self._is_device(into.item(0)) or not self._is_device(into.item(-1) + width - 1):
                raise Fault(f"out-of-bounds fill of {len(into)} x {width} bytes at {into.item(0):#x}")
            rows = np.full((len(into), width), value & 0xFF, np.uint8)
            self._transfer(WRITE, into, width, rows, self._enqueue(name, stream))

    def free(self, allocation: Allocation, stream: int) -> None:
        """Freeing counts as a write, so it must be ordered after every use."""
        self._freed.append(allocation)
        if not self.error:
            self._map_memory(allocation.region)
            access = self._access(self._enqueue("a free", stream), writes=True)
            start, size = words(allocation.address), words(allocation.size)
            self.memory.transfer(WRITE | RELEASE | UNCOUNTED, start, size, None, 0, 1, access)
        allocation.discard()

    def _enqueue(self, name: str, stream: int) -> Operation:
        if self.streams.idle:
            self.memory.forget_accesses()
            self.history.clear()
        return self.streams.enqueue(name, stream)

    def _access(self, operation: Operation, writes: bool) -> Access:
        return Access(self.history.record(Stamp(self.history.next_number(), operation, writes)))

    def _transfer(self, how: int, addresses: np.ndarray, width: int, rows: np.ndarray, operation: Operation) -> None:
        access, sizes = self._access(operation, bool(how & WRITE)), np.full_like(addresses, width)
        self.memory.transfer(how | UNCOUNTED, addresses, sizes, address_of(rows), width, 1, access)

    def _map_memory(self, *extra: Region) -> None:
        context = self._context
        variables = (variable for program in context.programs.values() for variable in program.variables.values())
        # Holding the allocations keeps them alive if the garbage collector frees a program in mid-launch.
        self._mapped = [*context.allocations.values(), *context.pinned.values(), *variables]
        self.memory.map([*self._array_regions, *(allocation.region for allocation in self._mapped), *extra])

    def _is_device(self, address: int) -> bool:
        return any(region.start <= address < region.end for region in self.memory.regions)


def _not_null(address: int) -> int:
    if not address:
        raise Fault("a copy is given a null pointer")
    return address


def _spans(arrays: Iterable[np.ndarray]) -> list[Region]:
    """Disjoint regions that cover the arrays. A byte is writable if any array that spans it is."""
    spans = [(*byte_bounds(array), array.flags.writeable) for array in arrays if array.size]
    regions = []
    for start, end in itertools.pairwise(sorted({edge for span in spans for edge in span[:2]})):
        if covering := [writable for low, high, writable in spans if low <= start and end <= high]:
            regions.append(Region(start, end, start, writable=any(covering)))
    return regions
