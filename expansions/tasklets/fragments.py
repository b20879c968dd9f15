"""Tasklets on fragments: a fused epilogue on those of the result, or a prologue on those of an operand."""

from collections.abc import Mapping

import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.codegen.guards import is_straight
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.tasklets.steps import Place, append_steps
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.elementwise import Elementwise, position
from sdfg_mma.product.matrix import Mask, Pair


def run_steps(
    g: DeviceBuilder,
    label: str,
    program: Elementwise,
    held: Mapping[int, Fragments],
    results: Mapping[int, Fragments],
    origin: Pair,
    limits: Pair | None,
    *,
    mask: Mask | None = None,
) -> None:
    """Fragments are given by the number of their value. They start at `origin` in a matrix that ends at `limits`.

    Beyond that edge they hold zeros or another group's values, and the steps are skipped if they might mind.
    Fragments of a single column hold a value for each row.
    """
    like = next(iter(results.values()))
    layout, across = like.instruction.layout(like.role), like.grid[1]
    limits = None if all(map(is_straight, program.steps)) else limits
    of_rows = {value: one for value, one in held.items() if one.shape[1] == 1 < like.shape[1]}

    def place_of(number: Extent) -> Place:
        fragment = int_floor(number, layout.values)
        index = int_floor(fragment, across), CMod(fragment, across), CMod(number, layout.values)
        own = layout.repeated(*like.grid).position(CMod(g.thread, layout.threads), number)
        row, column = origin[0] + own[0], origin[1] + own[1]
        is_inside = sympy.And(row < limits[0], column < limits[1]) if limits else sympy.true
        is_inside &= mask.keeps(row, column) if limits and mask else sympy.true
        positions = {position("row").name: row, position("column").name: column}
        indices = dict.fromkeys((*held, *results), index)
        for value, rows in of_rows.items():  # neighbouring values of accumulators share their row
            own_row, each = int_floor(layout.values * index[0] + index[2], 2), rows.desc.shape[-1]
            indices[value] = int_floor(own_row, each), 0, CMod(own_row, each)
        return Place(indices, positions, is_inside)

    others = {value: operand for value, operand in program.loads if value not in held}
    append_steps(g, label, program.steps, program.types, ({**held, **others}, results), like.values, place_of)
