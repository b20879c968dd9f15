"""The kernels that serve one attention, and their tiles."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import dace

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.arch.gpus import SETMAXNREG, TMA, GpuArch
from sdfg_mma.arch.instructions import WARP, MmaInstruction, with_a_in_registers
from sdfg_mma.arch.integers import round_down, round_up
from sdfg_mma.arch.loops import DIRECT, PIPELINED, WARP_SPECIALIZED
from sdfg_mma.arch.swizzle import TILE_ALIGNMENT
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import HALVES, is_complex, is_real_float
from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.planning.alignment import TMA_BATCH_AXES, Aligned, alignment, gather_sizes
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.bands import Band, band_of
from sdfg_mma.planning.online import Online, derive
from sdfg_mma.product.attention import Attention, Axes, mixing_of, program_of, values_of
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import PRODUCT
from sdfg_mma.product.views import Views

LARGEST_HEAD = 256
STAGES = 2
_HEADS = 64, 128, LARGEST_HEAD  # that serve a symbolic size
_HEAD_GRANULE = 32
_KEYS = 128, 80, 64, 32, 16  # of a block, the best first
_OTHER_REGISTERS = 32  # beside the tiles
_BARRIER_BYTES = 256


@dataclass(frozen=True)
class Tiles:
    """Of one kernel. Each wave has rows of its own, and meets all of a block's keys."""

    scores: MmaTiling
    mixing: MmaTiling | None  # None if the values are a vector

    @property
    def queries(self) -> int:
        return self.scores.block_shape[0]

    @property
    def keys(self) -> int:
        return self.scores.block_shape[1]

    @property
    def depth(self) -> int:
        return self.scores.k_depth

    @property
    def columns(self) -> int:
        return self.mixing.block_shape[1] if self.mixing else 1

    @property
    def shared_bytes(self) -> int:
        elements = self.queries * self.depth + STAGES * self.keys * (self.depth + self.columns)
        return int(elements * self.scores.instruction.input_type.bytes) + TILE_ALIGNMENT + _BARRIER_BYTES

    @property
    def producer_registers(self) -> int:
        return 32 if self.scores.waves > 2 else 40

    def register_budget(self, arch: GpuArch) -> int:
        tiling = self.scores
        if not tiling.loop.producer_threads:
            return tiling.launch_registers(arch)
        given_up = (tiling.launch_registers(arch) - self.producer_registers) // tiling.waves
        return round_down(tiling.launch_registers(arch) + given_up, 8)


@dataclass(frozen=True)
class AttentionPlan:
    arch: GpuArch
    attention: Attention
    online: Online  # with the attention's program
    band: Band
    staged: tuple[Tiles, ...]  # the first that holds a call's heads runs, if the factors are aligned
    direct: Tiles

    @property
    def variants(self) -> tuple[Tiles, ...]:
        return *self.staged, self.direct


def plan_attention(arch: GpuArch, work: Contraction, precision: str, views: Views) -> AttentionPlan:
    """Raises UnsupportedProduct, with the reason, unless the work can be one kernel."""
    axes, program = Axes.of(work), program_of(work)
    step = mixing_of(program)
    scores = Arithmetic(work.a.dtype, work.b.dtype, program.types[PRODUCT])
    mixing = Arithmetic(program.types[step.source], values_of(program).dtype, program.types[step.target])
    if not all(is_real_float(one) and one.bytes > 1 for own in (scores, mixing) for one in vars(own).values()):
        raise UnsupportedProduct("its factors are not all float16, bfloat16, float32 or float64")
    if any(map(is_complex, program.types)):
        raise UnsupportedProduct("it computes with complex numbers")
    if any(work.symbol_types.get(name, own) in (dace.uint32, dace.uint64) for name, own in work.symbols.items()):
        raise UnsupportedProduct("one of its symbols is unsigned")  # what is left of a size past a tile may be negative
    online = derive(program, axes)
    band, attention = band_of(online, axes), Attention.of(work, axes, online.program, views)
    chooser = _Chooser(arch, attention, scores, mixing if axes.column else None, _words_per_score(online, axes))
    staged = tuple(chooser.staged(has_band=bool(band))) if has_staged_types(work) and axes.column else ()
    online = dataclasses.replace(online, program=attention.program)
    return AttentionPlan(arch, attention, online, band, staged, chooser.direct(precision))


def has_staged_types(work: Contraction) -> bool:
    program = program_of(work)
    step = mixing_of(program)
    types = {work.a.dtype, work.b.dtype, program.types[step.source], values_of(program).dtype}
    return (
        len(types) == 1
        and work.a.dtype in HALVES
        and program.types[PRODUCT] == program.types[step.target] == dace.float32
    )


def _words_per_score(online: Online, axes: Axes) -> int:
    """The registers that each takes at once."""
    program = online.program
    loaded = [one for _, one in program.loads if axes.key in one.own_indices and axes.column not in one.own_indices]
    held = {*online.scores, *(one.term for one in online.sums if one.magnitude)}
    words = [max(1, program.types[value].bytes // REGISTER_BYTES) for value in held]
    return sum(max(1, one.dtype.bytes // REGISTER_BYTES) for one in loaded) + sum(words)


@dataclass(frozen=True)
class _Chooser:
    arch: GpuArch
    attention: Attention
    scores: Arithmetic
    mixing: Arithmetic | None
    words: int

    def staged(self, *, has_band: bool) -> Iterator[Tiles]:
        factors, heads = self.attention.factors, (self.attention.depth, self.attention.columns)
        if any(gather_sizes(one) is None or any(one.folds) for one in factors):
            return
        by_tma = {TMA, SETMAXNREG} <= set(self.arch.features)
        by_tma &= all(alignment(one) != Aligned.NEVER and len(one.batch_axes) <= TMA_BATCH_AXES for one in factors)
        padded = (tuple(round_up(int(n), _HEAD_GRANULE) if n.is_number else most for n in heads) for most in _HEADS)
        for depth, columns in dict.fromkeys(padded):
            by_wgmma = self._warpgroup_tiles(depth, columns, has_band) if by_tma else ()
            yield from itertools.islice(
                filter(self._fits, itertools.chain(by_wgmma, self._warp_tiles(depth, columns))), 1
            )

    def direct(self, precision: str) -> Tiles:
        first = self._of_one_warp(self.scores, precision)
        second = self._of_one_warp(self.mixing, precision) if self.mixing else None
        is_light = all(
            one.sums == dace.float32 and one.a in HALVES and one.b in HALVES
            for one in filter(None, (self.scores, self.mixing))
        )
        most, known = 128 if is_light else 64, self.attention.columns
        columns = min(most, round_up(max(1, int(known)), 8)) if known.is_number else most
        rows, keys = (
            32 if self.mixing is None and self.words < 3 and self.scores.sums == dace.float32 else 16,
            64 if is_light and self.words < 3 and columns <= 64 else 32,
        )
        tiles = _tiles(first, second, (4, rows), keys, (first.k, columns), DIRECT.name)
        return Tiles(
            self.scores.fitted(tiles.scores), self.mixing.fitted(tiles.mixing) if self.mixing and tiles.mixing else None
        )

    def _of_one_warp(self, arithmetic: Arithmetic, precision: str) -> MmaInstruction:
        return next(one for one in arithmetic.instructions(self.arch, precision) if one.threads == WARP)

    def _warpgroup_tiles(self, depth: int, columns: int, has_band: bool) -> Iterator[Tiles]:
        """Three consumers hide more of the softmax, but would waste more along a diagonal."""
        by_width = {
            one.n: one for one in self.arch.instructions if one.is_asynchronous and one.input_type == self.scores.a
        }
        for keys, waves in itertools.product(_KEYS if by_width else (), (2,) if has_band else (3, 2)):
            records = by_width[keys], with_a_in_registers(by_width[columns])
            yield _tiles(*records, (waves, records[0].m), keys, (depth, columns), WARP_SPECIALIZED.name)

    def _warp_tiles(self, depth: int, columns: int) -> Iterator[Tiles]:
        record = self._of_one_warp(self.scores, "full")
        for keys, waves in (
            itertools.product((64, 32, 16), ((4, 32), (8, 16), (4, 16))) if record.input_type == self.scores.a else ()
        ):
            yield _tiles(record, record, waves, keys, (depth, columns), PIPELINED.name)

    def _fits(self, tiles: Tiles) -> bool:
        """mma.sync holds its operands too, and wgmma the descriptors of a deep head."""
        tiling = tiles.scores
        each = tiling.wave_shape[0] / tiling.instruction.threads
        operands = tiles.depth // 128 * 8 if tiling.instruction.is_asynchronous else 2 * _OTHER_REGISTERS
        registers = each * (tiles.columns + tiles.keys * (self.words + 0.5)) + _OTHER_REGISTERS + operands
        return registers <= tiles.register_budget(self.arch) and tiles.shared_bytes <= self.arch.shared_bytes


def _tiles(
    first: MmaInstruction,
    second: MmaInstruction | None,
    waves: tuple[int, int],
    keys: int,
    heads: tuple[int, int],
    loop: str,
) -> Tiles:
    """`waves` is their number, and the rows of each."""

    def tiling(record: MmaInstruction, columns: int, depth: int) -> MmaTiling:
        wave_tile, stages = (waves[1] // record.m, columns // record.n), 1 if loop == DIRECT.name else STAGES
        return MmaTiling(
            instruction=record, wave_tile=wave_tile, warps=(waves[0], 1), k_depth=depth, stages=stages, main_loop=loop
        )

    return Tiles(tiling(first, keys, heads[0]), tiling(second, heads[1], keys) if second else None)
