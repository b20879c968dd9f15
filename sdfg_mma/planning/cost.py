"""The cost model: how long a tiling takes, from the bytes that its tiles move and from how well they fill the GPU.

Its rates are round figures for an H100, and serve only to rank. The same functions give numbers when a graph is
expanded, and the code by which a graph of symbolic size chooses in each call.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import WARP, Place
from sdfg_mma.arch.swizzle import SECTOR_BYTES
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.planning.formulas import Number, least, most, rounded_up
from sdfg_mma.planning.tile_space import makes_squares, tiles_in_half

MOST_SLICES = 256
# Bytes that one SM moves in a cycle.
_SHARED_RATE, _LOAD_RATE, _STORE_RATE, _CLUSTER_RATE, _DRAM_RATE = 128, 48, 64, 32, 12
_DATA_CENTRE_RATE = 1024  # float16 multiply-adds, of an A100
# Cycles.
_LOAD_LATENCY, _DRAIN = 800, 300
_START, _CLUSTER_START, _CLUSTER_BARRIER, _SECOND_KERNEL = 100, 400, 300, 4000
_WARPS_THAT_HIDE_STALLS = 8  # of plain multiply-adds: two for each scheduler
_SHORTEST_SLICE = 4  # K blocks
_SUMS_PER_ROUND = 1024  # elements that an SM adds the slices of at once

Let = Callable[[str, Number], Number]  # names a value that is used again


@dataclass(frozen=True)
class Size:
    """One call of a product."""

    m: Number
    n: Number
    k: Number
    count: Number
    input_bytes: Number  # of A and B, over the whole batch
    sms: Number
    result_element_bytes: int
    groups: Number = 0  # that the rows fall into, each with tiles of its own
    is_half: bool = False  # whether only one triangle of the result is computed
    # For each element of A and of B, where gathering and packing compete.
    fetch_steps: tuple[int, int] = (0, 0)
    packing_bytes: tuple[int, int] = (0, 0)

    @property
    def room(self) -> Number:
        """The bytes that partial sums may take."""
        return self.input_bytes // 2


@dataclass(frozen=True)
class Estimate:
    """What the model expects of one tiling."""

    tiling: MmaTiling
    slices: Number
    blocks: Number  # tiles of one thread block each, over all slices of K
    rounds: Number  # tiles that the busiest SM gets
    wave_slots: Number  # blocks that those rounds have room for
    loaded_bytes: Number  # from L2, by all blocks
    cycles: Number

    @property
    def wave_efficiency(self) -> float:
        return float(self.blocks / self.wave_slots) if self.wave_slots else 1.0


def as_is(name: str, value: Number) -> Number:
    return value


def slices_that_fill(tiling: MmaTiling, size: Size) -> Number:
    """As many slices of K as there are idle SMs for."""
    idle = _slots(tiling, size) // most(1, _tiles(tiling, size))
    return slices_that_fit(tiling, size, least(idle, size.k // (_SHORTEST_SLICE * tiling.cluster_k * tiling.k_depth)))


def slices_that_fit(tiling: MmaTiling, size: Size, wanted: Number) -> Number:
    padding = SECTOR_BYTES // tiling.instruction.accumulator_type.bytes  # of each line of the partial sums, at most
    one_slice = tiling.factors * size.count * (size.m * size.n + padding * most(size.m, size.n)) * _sum_bytes(tiling)
    return most(1, least(wanted, tiling.k_parts, size.k // tiling.k_depth, size.room // most(1, one_slice)))


def estimate(arch: GpuArch, tiling: MmaTiling, size: Size, slices: Number = 1, let: Let = as_is) -> Estimate:
    slots, tiles = _slots(tiling, size), _tiles(tiling, size) * slices
    rounds = let("rounds", rounded_up(tiles, slots))
    k_blocks = rounded_up(rounded_up(size.k, tiling.k_depth), slices * tiling.cluster_k)
    loaded = let("loaded", _loaded_bytes(tiling, size))
    loads = let("loads", most(loaded // _load_rate(arch), _LOAD_LATENCY // max(1, tiling.stages - 1)))
    loop = let("loop", k_blocks * _side_by_side(_issue_cycles(arch, tiling) + _fetch_cycles(tiling, size), loads))

    store = _store_cycles(tiling, size)
    start = _CLUSTER_START if tiling.cluster_size > 1 else _START
    if tiling.cluster_k > 1:  # each tile has a cluster of its own
        on_sms = rounds * (loop + store + start + _LOAD_LATENCY) + -(start + _LOAD_LATENCY)
    elif _stores_overlap(arch, tiling):
        on_sms = rounds * most(loop, store) + store
    else:
        on_sms = rounds * (loop + store)
    result = size.count * size.m * size.n
    in_memory = let("in_memory", (size.input_bytes + result * size.result_element_bytes) // (_DRAM_RATE * size.sms))
    cycles = _side_by_side(let("on_sms", most(0, on_sms)), in_memory) + start
    if slices != 1:
        traffic = 2 * slices * result * _sum_bytes(tiling) // (_LOAD_RATE * size.sms)
        cycles += _SECOND_KERNEL + traffic + result // (_SUMS_PER_ROUND * size.sms) * _LOAD_LATENCY
    if any(size.packing_bytes) and not tiling.gathers:
        moved = size.count * size.k * (size.m * size.packing_bytes[0] + size.n * size.packing_bytes[1])
        cycles += _SECOND_KERNEL + moved // (_DRAM_RATE * size.sms)
    blocks, wave_slots = tiles * tiling.cluster_size, rounds * slots * tiling.cluster_size
    return Estimate(tiling, slices, blocks, rounds, wave_slots, blocks * k_blocks * loaded, cycles)


def best_estimate(arch: GpuArch, tiling: MmaTiling, size: Size) -> Estimate:
    """With K whole, or in slices if the tiling allows that and it is faster."""
    options = (estimate(arch, tiling, size, slices) for slices in sorted({1, slices_that_fill(tiling, size)}))
    return min(options, key=lambda one: one.cycles)


def _side_by_side(one: Number, other: Number) -> Number:
    """Two things that overlap, though never perfectly."""
    return most(one, other) + least(one, other) // 8


def _load_rate(arch: GpuArch) -> int:
    """A card with slower tensor cores has a slower L2 too."""
    return _LOAD_RATE if arch.half_rate >= _DATA_CENTRE_RATE else _LOAD_RATE // 2


def _tiles(tiling: MmaTiling, size: Size) -> Number:
    rows, columns = tiling.result_tile
    if size.is_half and makes_squares((rows, columns)):
        return size.count * tiles_in_half(rounded_up(size.m, max(rows, columns)), (rows, columns))
    padded = size.m + size.groups * (rows // 2) if size.groups else size.m  # a group's last tile is half full
    return size.count * rounded_up(padded, rows) * rounded_up(size.n, columns)


def _slots(tiling: MmaTiling, size: Size) -> Number:
    """Clusters that run at full speed together."""
    if tiling.loop.is_streaming:
        return 2 * size.sms  # it needs two blocks to keep an SM's loads under way
    return most(1, size.sms // tiling.cluster_size)


def _loaded_bytes(tiling: MmaTiling, size: Size) -> Number:
    """By one block for one K block. The overhang of a tile is not read, and a cluster shares its loads."""
    rows, columns = tiling.block_shape
    down, across = tiling.cluster
    m, n = (size.n, size.m) if tiling.swapped else (size.m, size.n)
    lines = least(rows // across, m) * tiling.planes[0] + least(columns // down, n) * (
        tiling.planes[1] * tiling.factors
    )
    return lines * tiling.line_bytes


def _issue_cycles(arch: GpuArch, tiling: MmaTiling) -> int:
    """For one K block: the multiply-adds, or their reads of shared memory if those take longer."""
    instruction, (rows, columns), rate = tiling.instruction, tiling.wave_shape, arch.rate(tiling.instruction)
    if tiling.gathers and any(
        one.is_asynchronous and one.input_type == instruction.input_type for one in arch.instructions
    ):
        rate *= 5 / 8  # all that mma.sync reaches of wgmma's
    multiplying = int(math.prod(tiling.block_shape) * tiling.k_depth * len(tiling.terms) / rate)
    if instruction.place("B") == Place.SHARED_MEMORY:  # each instruction reads its own operands
        lines = math.prod(tiling.wave_tile) * (instruction.m + instruction.n) * len(tiling.terms)
    else:
        lines = (rows * tiling.planes[0] + columns * tiling.planes[1]) * tiling.is_staged
    reading = tiling.tile_waves * lines * tiling.line_bytes // _SHARED_RATE
    if not instruction.tensor_cores:  # a load serves a quarter of the lines, and takes a multiply-add's turn
        multiplying, reading = multiplying + reading, 4 * reading
        if tiling.tile_waves < _WARPS_THAT_HIDE_STALLS and not _stores_overlap(arch, tiling):
            multiplying += multiplying // 4
    return tiling.factors * max(multiplying, reading)


def _fetch_cycles(tiling: MmaTiling, size: Size) -> int:
    steps = sum(lines * own for lines, own in zip(tiling.block_shape, size.fetch_steps, strict=True))
    return tiling.gathers * steps * tiling.k_depth // (WARP * 4)


def _store_cycles(tiling: MmaTiling, size: Size) -> int:
    """From one tile's last multiply-add to the next one's first. Only a producer loads ahead meanwhile."""
    rate = min(_STORE_RATE, tiling.tile_waves * tiling.instruction.threads // 4)
    elements = math.prod(tiling.block_shape)
    if not tiling.swapped and tiling.wave_shape[1] // tiling.cluster_k * size.result_element_bytes % SECTOR_BYTES:
        rate //= 2
    refill = 0 if tiling.loop.producer_threads else _LOAD_LATENCY
    exchange = _CLUSTER_BARRIER + elements * _sum_bytes(tiling) // _CLUSTER_RATE if tiling.cluster_k > 1 else 0
    return elements // tiling.cluster_k * size.result_element_bytes // rate + exchange + _DRAIN + refill


def _stores_overlap(arch: GpuArch, tiling: MmaTiling) -> bool:
    """Whether another tile has the tensor cores while one is stored."""
    if tiling.loop.producer_threads or not tiling.is_staged:
        return tiling.ping_pong
    registers = tiling.threads * tiling.registers
    return 2 * tiling.shared_bytes <= arch.shared_bytes and 2 * registers <= arch.registers  # a second block is there


def _sum_bytes(tiling: MmaTiling) -> int:
    return int(tiling.instruction.accumulator_type.bytes)
