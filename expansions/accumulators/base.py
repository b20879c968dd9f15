"""What all accumulators share: a wave's part of the tile, and the runs in which split values are summed."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.terms import Flags, Term
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Pair


class WaveTile(NamedTuple):
    """Values of the result that a wave holds, and where they start in the block's tile."""

    fragments: Fragments
    offset: Pair = (0, 0)
    others: tuple[Fragments, ...] = ()  # the sums of further right factors

    @property
    def all_sums(self) -> list[Fragments]:
        return [self.fragments, *self.others]

    @property
    def shape(self) -> tuple[int, int]:
        return self.fragments.shape

    def part(self, first: Pair, grid: tuple[int, int]) -> "WaveTile":
        """Counted in fragments."""
        rows, columns = self.fragments.instruction.y.shape
        offset = self.offset[0] + rows * first[0], self.offset[1] + columns * first[1]
        return WaveTile(self.fragments.part(first, grid), offset, tuple(one.part(first, grid) for one in self.others))


class Accumulator:
    def __init__(self, g: DeviceBuilder, tiling: MmaTiling, offset: Pair, conjugated: Flags) -> None:
        """`offset` is where the wave's part of the block's tile starts."""
        self.g, self.tiling, self.offset, self.conjugated = g, tiling, offset, conjugated
        self.by_factor = {
            name: g.fragments("accumulators", tiling.instruction, "Y", tiling.fragment_grid("Y"))
            for name in tiling.right_factors
        }

    def clear(self) -> None:
        for sums in self.by_factor.values():
            self.g.zero(sums)

    def multiply(self, stage: Any) -> None:
        """Adds the product of the stage's A and B, and releases the stage."""
        raise NotImplementedError

    def result(self) -> WaveTile:
        first, *others = self.by_factor.values()
        return WaveTile(first, self.offset, tuple(others))

    def step_offset(self, role: str, k_step: Extent) -> Pair:
        """Where a wave's operand for one instruction's depth starts in a stage."""
        depth = self.tiling.instruction.k * k_step
        return (self.offset[0], depth) if role == "A" else (depth, self.offset[1])

    def operand_registers(self, role: str, *outer: int) -> Fragments:
        """With a dimension for the planes, after the `outer` ones."""
        tiling = self.tiling
        planes, grid = tiling.planes["AB".index(role)], tiling.fragment_grid(role)
        return self.g.fragments(f"{role.lower()}_fragments", tiling.instruction, role, grid, *outer, planes)


def wave_offset(g: DeviceBuilder, tiling: MmaTiling, wave: Extent) -> Pair:
    down, across = tiling.warps
    rows, columns = tiling.wave_shape
    row = g.let("wave_row", rows * int_floor(wave, across) if down > 1 else 0)
    column = g.let("wave_column", columns * CMod(wave, across) if across > 1 else 0)
    return row, column


def planes_of(registers: Fragments, *outer: Extent) -> list[Fragments]:
    return [registers.at(*outer, plane) for plane in range(registers.desc.shape[len(outer)])]


def add_in_runs(
    g: DeviceBuilder,
    tiling: MmaTiling,
    sums: Fragments,
    run_sums: Fragments,
    sum_run: Callable[[list[Term]], None],
    *,
    leading_apart: bool = False,
) -> None:
    """Tensor cores truncate as they add, so `sum_run` sums a few terms into `run_sums`, and plain additions go on.

    Real and imaginary parts take turns, which halves the registers. The leading term may have a run to itself.
    """
    for component in range(tiling.instruction.components):
        terms = [term for term in tiling.terms if term.component == component]
        for _, run in itertools.groupby(terms, key=lambda term: leading_apart and term.order == 0):
            sum_run(list(run))
            g.add_into(sums, run_sums, component)
