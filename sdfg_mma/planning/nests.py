"""How a nest's elements are dealt out to threads, and the order in which a reduction adds them up.

The indices are flattened into rows and columns. A thread holds a tile of them, and neighbouring threads hold
neighbouring columns. A reduction runs over all rows or over all columns. Its element i goes to accumulator i mod
`lanes`, and those are added up as a tree; so its order follows from the sizes, whatever was fused, on every GPU.
"""

import collections
import dataclasses
import enum
from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import int_ceil, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS, ROWS
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.graph.extents import Extent, at_least, at_most, bit_length, power_of_two, typical
from sdfg_mma.product.elementwise import Reduction, conversion
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor

THREADS = 256
_WIDEST_TILE, _SQUARE_TILE = 8, 4
_ACROSS_SQUARES = 8  # threads side by side, so that a warp uses whole sectors along both axes
_TRIPS, _FEWEST_ROW_LANES, _FEWEST_COLUMN_LANES = 8, 32, 8
_BUSY_LANES = 2**20  # that fill a large GPU
_LONGEST_UNSPLIT, _SHORTEST_SLICE = 16, 4  # in trips


class Level(enum.IntEnum):
    """How often a value is computed."""

    SCALAR = 0  # once in each thread
    KEPT = 1  # once for each result of the reductions
    ELEMENT = 2


@dataclass(frozen=True)
class NestPlan:
    nest: Nest
    groups: tuple[list[str], list[str]]  # the indices of the rows and of the columns, the slowest first
    tile: tuple[int, int]
    reduced_axis: int | None
    levels: dict[int, Level]

    def size(self, axis: int) -> sympy.Expr:
        return sympy.Mul(*(at_least(0, self.nest.extents[index]) for index in self.groups[axis]))

    @property
    def threads_across(self) -> int:
        """Of a block, without reductions."""
        return _ACROSS_SQUARES if self.groups[ROWS] else THREADS

    @property
    def stages(self) -> dict[int, int]:
        return self.nest.stages

    @property
    def passes(self) -> int:
        """Over the elements, that reduce them."""
        return max(self.stages.values())

    @property
    def storing_pass(self) -> int | None:
        """That which stores elements: the last that reduces, unless they need its results."""
        stages = [self.stages[value] for value, _ in self.stores_at(Level.ELEMENT)]
        return max(self.passes - 1, *stages) if stages else None

    def reductions_of(self, number: int) -> list[Reduction]:
        return [step for step in self.nest.program.reductions if self.stages[step.source] == number]

    def stores_at(self, level: Level) -> list[tuple[int, Tensor]]:
        return [(value, tensor) for value, tensor in self.nest.program.stores if self.levels[value] == level]

    @property
    def overwrites_kept(self) -> bool:
        """Whether one thread stores a value that the others of its team have loaded."""
        return any(one.is_same(other) for _, one in self.stores_at(Level.KEPT) for other in self.nest.sources)

    def shape(self, level: Level) -> tuple[int, int]:
        """Of a thread's values."""
        if level == Level.ELEMENT:
            return self.tile
        return (1, self.tile[COLUMNS]) if level == Level.KEPT and self.reduced_axis == ROWS else (1, 1)

    def lanes(self, kept: Extent, reduced: Extent) -> sympy.Expr:
        """The accumulators that share one result, in each slice."""
        wanted = _power_above(int_ceil(reduced, _TRIPS))
        if self.reduced_axis == COLUMNS:
            most = THREADS * _narrowest_tile(self.nest)
            return at_most(_power_above(reduced), at_most(most, at_least(_FEWEST_ROW_LANES, wanted)))
        spare = int_floor(THREADS, _power_above(int_ceil(kept, _SQUARE_TILE)))
        return at_most(wanted, at_least(_FEWEST_COLUMN_LANES, spare))

    def slices(self, kept: Extent, reduced: Extent, lanes: Extent) -> sympy.Expr:
        """The teams that share one result. Each reads all the others' parts, so there are about sqrt(n) at most."""
        trips = int_floor(reduced, lanes)
        wanted = at_most(int_floor(_BUSY_LANES, at_least(1, kept * lanes)), int_floor(trips, _SHORTEST_SLICE))
        wanted = at_most(wanted, power_of_two(int_floor(bit_length(reduced), 2)))
        return at_least(1, wanted * at_most(1, int_floor(trips, _LONGEST_UNSPLIT + 1)))


def plan_nest(nest: Nest) -> NestPlan:
    nest, levels = _with_levels(nest)
    in_memory = [
        (value, one)
        for value, one in (*nest.program.stores, *nest.program.loads)
        if one.own_indices and not one.is_table
    ]
    full = [one for _, one in in_memory if len(one.own_indices) == len(nest.extents)] or [one for _, one in in_memory]
    order = _memory_order(nest, full)
    width = min(_WIDEST_TILE, max(1, VECTOR_BYTES // max((one.dtype.bytes for one in full), default=VECTOR_BYTES)))
    if nest.reduced:
        first = nest.program.reductions[0]
        kept, reduced = [index for index in order if index in nest.kept], list(first.over)
        if first.is_innermost:
            return NestPlan(nest, (kept, reduced), (1, max(width, _narrowest_tile(nest))), COLUMNS, levels)
        return NestPlan(nest, (reduced, kept), (1, width), ROWS, levels)
    crossing = (one.by_stride[-1] for one in full)
    across = next((mode.index for mode in crossing if mode.index != order[-1] and mode.stride == 1), None)
    if across is None:
        return NestPlan(nest, ([], order), (1, width), None, levels)
    side, cut = min(width, _SQUARE_TILE), order.index(across) + 1
    return NestPlan(nest, (order[:cut], order[cut:]), (side, side), None, levels)


def _power_above(value: Extent) -> sympy.Expr:
    return power_of_two(bit_length(value - 1))


def _narrowest_tile(nest: Nest) -> int:
    """Only sums and products of floats depend on the order, so only their types have a say in it."""
    types = nest.rounding_types or [nest.program.types[step.target] for step in nest.program.reductions]
    return int(VECTOR_BYTES // max(dtype.bytes for dtype in types))


def _memory_order(nest: Nest, tensors: list[Tensor]) -> list[str]:
    """The indices, the slowest first, as most of the bytes lie."""
    weights = collections.Counter[tuple[str, ...]]()
    for tensor in tensors:
        weights[tuple(mode.index for mode in tensor.by_stride)] += tensor.dtype.bytes * len(tensor.own_indices)
    own = max(weights, key=weights.__getitem__, default=())
    others = sorted((index for index in nest.extents if index not in own), key=lambda i: typical(nest.extents[i]))
    return [*others, *own]


def _with_levels(nest: Nest) -> tuple[Nest, dict[int, Level]]:
    """What is stored or reduced gets a copy of its own, unless it already fills the registers that this takes."""

    def level_of(indices: frozenset[str]) -> Level:
        if nest.kept and not indices:
            return Level.SCALAR
        return Level.KEPT if nest.reduced and not indices & nest.reduced else Level.ELEMENT

    program = nest.program
    levels = {value: level_of(indices) for value, indices in nest.varying.items()}
    types: list[dace.typeclass] = list(program.types)
    by_value, steps = {value for value, tensor in program.loads if tensor.is_by_value}, []

    def raised(value: int, level: Level) -> int:
        if levels[value] == level and value not in by_value:
            return value
        steps.append(conversion(value, copy := len(types)))
        types.append(types[value])
        levels[copy] = level
        return copy

    for step in program.steps:
        if isinstance(step, Reduction):
            step = dataclasses.replace(step, inputs={"_from": raised(step.source, Level.ELEMENT)})
        steps.append(step)
    stores = tuple((raised(value, level_of(frozenset(one.own_indices))), one) for value, one in program.stores)
    return nest.with_program(
        dataclasses.replace(program, types=tuple(types), steps=tuple(steps), stores=stores)
    ), levels
