"""cp.async.bulk.tensor: TMA copies a box of a tensor, in the async proxy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import tensor_map
from ..fault import Fault
from ..gpu import round_up
from ..lanes import members_of
from ..memory import RANK_SHIFT, UNCOUNTED
from ..ptx.syntax import Address, Operand
from ..tensor_map import TensorMap
from ..warp import Warp
from . import mbarrier, swizzle
from .decoder import Decoder, Run, address, elements, immediate, instruction, source
from .spaces import OWN_SHARED
from .swizzle import CHUNK

_READS, _WRITES = "a bulk store's reading", "a bulk store"
_BOX_ALIGNMENT = 128


class Rows(NamedTuple):
    """The global side of a copy: of each row of `width` bytes, `sizes` bytes after the first `skip` exist."""

    addresses: np.ndarray
    sizes: np.ndarray
    width: int
    skip: int
    swizzle_bytes: int
    rounds_to_tf32: bool

    def chunks(self, start: int) -> np.ndarray:
        """Where the rows' chunks lie in shared memory. A row narrower than the swizzle is padded to its width."""
        if start % _BOX_ALIGNMENT:
            raise Fault(f"misaligned shared address {start:#x}, which must be a multiple of {_BOX_ALIGNMENT}")
        rows = start + np.arange(len(self.addresses), dtype=np.uint64) * max(self.width, self.swizzle_bytes)
        chunks = rows[:, None] + np.arange(0, self.width, CHUNK, dtype=np.uint64)
        return swizzle.swizzled(chunks.ravel(), self.swizzle_bytes)


@instruction("cp.async.bulk.tensor")
def bulk_copy(decoder: Decoder) -> Run:
    operands = decoder.operands[:-1] if decoder.take("L2::cache_hint") else decoder.operands
    loads = decoder.need("global", "shared::cluster", *OWN_SHARED) != "global"
    decoder.need(*(("global",) if loads else OWN_SHARED))
    decoder.need("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    in_shared, in_global = operands[:2] if loads else operands[1::-1]
    locate, starts = _box(decoder, in_global, loads), address(in_shared)
    load_one = _load(decoder, *operands[2:]) if loads else None

    def run(warp: Warp) -> None:
        stored = set()
        for lane in members_of(warp.active):
            rows, start = locate(warp, lane), starts(warp).item(lane)
            # CUTLASS has every lane of a warp issue the same store, which changes nothing.
            request = start, rows.addresses.tobytes(), rows.sizes.tobytes()
            if load_one:
                load_one(warp, lane, rows, start)
            elif request not in stored:
                stored.add(request)
                _store(warp, rows, start)

    return run


def _box(decoder: Decoder, operand: Operand, loads: bool) -> Callable[[Warp, int], Rows]:
    decoder.ignore("tile")
    rank = int(decoder.need("1d", "2d", "3d", "4d", "5d")[0])
    assert isinstance(operand, Address)
    maps, coordinates = address(operand), [source(part, "s32") for part in elements(operand.coordinates)]

    def locate(warp: Warp, lane: int) -> Rows:
        location = maps(warp).item(lane)
        encoded = warp.launch.memory.read_at(location, tensor_map.SIZE, tensor_map.ALIGNMENT, None, UNCOUNTED)
        tensor = tensor_map.decode(encoded)
        if len(tensor.extents) != rank:
            raise Fault(f"the tensor map has {len(tensor.extents)} dimensions and the instruction {rank}")
        if tensor.fills_nan:
            raise Fault("the emulator lacks the NaN fill of tensor maps")
        direction = "load" if loads else "store"
        modes = warp.launch.counters.modes
        modes.add(f"TMA {direction}, {tensor.element_bytes}-byte elements, {swizzle.describe(tensor.swizzle_bytes)}")
        modes.add(f"TMA {direction}, {rank}d")
        if tensor.rounds_to_tf32:
            modes.add(f"TMA {direction}, rounding to TF32")
        rows = _rows_of_box(tensor, [read(warp).item(lane) for read in coordinates], loads)
        if rows.sizes.min() < rows.width:
            modes.add(f"TMA {direction}, clipped")
        return rows

    return locate


def _rows_of_box(tensor: TensorMap, corner: list[int], loads: bool) -> Rows:
    element, first = tensor.element_bytes, corner[0]
    if first * element % CHUNK:
        raise Fault(f"misaligned box: it starts at byte {first * element} of a row, not at a multiple of {CHUNK}")
    if not loads and min(corner) < 0:
        raise Fault(f"out-of-bounds store: the box starts at the negative coordinates {tuple(corner)}")
    low, high = max(first, 0), min(first + tensor.box[0], tensor.extents[0])
    size = max(high - low, 0) * element
    if not loads:
        # A store is reported to write the whole last chunk of a ragged row, beyond the tensor's extent.
        size = round_up(size, CHUNK)
    offsets, inside = np.zeros(1, np.int64), np.ones(1, bool)
    for axis in range(1, len(corner)):
        indices = corner[axis] + np.arange(0, tensor.box[axis], tensor.steps[axis])
        offsets = np.add.outer(indices * tensor.strides[axis - 1], offsets).ravel()
        inside = np.logical_and.outer((indices >= 0) & (indices < tensor.extents[axis]), inside).ravel()
    addresses = (tensor.address + low * element + offsets).astype(np.uint64)
    width, skip = tensor.box[0] * element, (low - first) * element
    return Rows(addresses, inside * np.uint64(size), width, skip, tensor.swizzle_bytes, tensor.rounds_to_tf32)


def _load(decoder: Decoder, signal: Operand, multicast: Operand = None) -> Callable[[Warp, int, Rows, int], None]:
    signals, this = address(signal), decoder.instruction
    masks = source(multicast, "u16") if decoder.take("multicast::cluster") else None
    if masks:
        decoder.mode("TMA load, multicast")

    def copy(warp: Warp, lane: int, rows: Rows, start: int) -> None:
        location = signals(warp).item(lane)
        if not masks and location >> RANK_SHIFT != start >> RANK_SHIFT:
            raise Fault("the mbarrier and the destination lie in different blocks")
        # Every block of a multicast receives the data, and the signal, at the same offsets.
        ranks = members_of(masks(warp).item(lane)) if masks else (start >> RANK_SHIFT,)
        for rank in ranks:
            base, offset_bits = rank << RANK_SHIFT, (1 << RANK_SHIFT) - 1
            barrier = mbarrier.find(warp, base | location & offset_bits)
            reading, writing = (
                warp.observer.async_access(this, writes, barrier.agent, barrier.epoch, async_proxy=True)
                for writes in (False, True)
            )
            barrier.block.must_outlive(writing.stamp)
            how = UNCOUNTED * (rank != ranks[0])
            data = warp.launch.memory.read(rows.addresses, rows.sizes, rows.width, 1, reading, how)
            data = np.roll(data, rows.skip, axis=1)
            data = _rounded_to_tf32(data) if rows.rounds_to_tf32 else data
            chunks = rows.chunks(base | start & offset_bits)
            # The zeros that stand for elements beyond the tensor count as bytes too.
            barrier.complete_bytes(warp, data.size)
            barrier.block.shared.write(chunks, np.full_like(chunks, CHUNK), data, CHUNK, writing)

    return copy


def _rounded_to_tf32(data: np.ndarray) -> np.ndarray:
    """To nearest, ties to even. Inf and NaN stay as they are."""
    bits = data.view(np.uint32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(bits.view(np.float32)), rounded, bits).view(np.uint8)


def _store(warp: Warp, rows: Rows, start: int) -> None:
    observer, queues = warp.observer, warp.bulk_copies
    reading, writing = (
        observer.async_access(warp.instruction, writes, observer.queue_agent(name), queue.issue(warp.active), True)
        for writes, name, queue in ((False, _READS, queues.reads), (True, _WRITES, queues.writes))
    )
    warp.block.must_outlive(reading.stamp)
    needed = np.arange(0, rows.width, CHUNK) < rows.sizes[:, None]
    data = warp.block.shared.read(rows.chunks(start), needed.ravel() * np.uint64(CHUNK), CHUNK, CHUNK, reading)
    warp.launch.memory.write(rows.addresses, rows.sizes, data, 1, writing)


@instruction("cp.async.bulk.commit_group")
def commit(decoder: Decoder) -> Run:
    def run(warp: Warp) -> None:
        warp.bulk_copies.reads.commit(warp.active)
        warp.bulk_copies.writes.commit(warp.active)

    return run


@instruction("cp.async.bulk.wait_group")
def wait(decoder: Decoder) -> Run:
    may_remain, reads_only = immediate(decoder.operands[0]), decoder.take("read")
    decoder.mode("bulk store wait")

    def run(warp: Warp) -> None:
        observer, queues = warp.observer, warp.bulk_copies
        observer.learn(observer.queue_agent(_READS), queues.reads.wait(warp.active, may_remain))
        if not reads_only:
            observer.learn(observer.queue_agent(_WRITES), queues.writes.wait(warp.active, may_remain))

    return run
