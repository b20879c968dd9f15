"""The sizes of one call: inferring its symbols, and checking what the graph requires of them."""

from collections.abc import Iterator
from typing import Any

import dace
import sympy
from dace import nodes
from dace.sdfg.state import ConditionalBlock

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import exact, range_length, substitute
from sdfg_mma.graph.scopes import enclosing_nodes, in_outermost_symbols
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.nodes.headings import LARGEST_EXTENT, TOO_LARGE

Values = dict[str, Any]
Equation = tuple[Any, int]


def infer_symbols(equations: list[Equation], known: Values) -> Values:
    """Solves `expression == value` for one unknown at a time, earlier equations first. Contradictions are ignored."""
    values, pending = dict(known), [(exact(expression), value) for expression, value in equations]
    while solved := next(_solutions(pending, values), None):
        values[solved[0]] = solved[1]
    return values


def _solutions(equations: list[tuple[sympy.Expr, int]], values: Values) -> Iterator[tuple[str, int]]:
    for expression, value in equations:
        unknowns = {symbol.name for symbol in expression.free_symbols} - values.keys()
        if len(unknowns) == 1:
            (name,), unknown = unknowns, sympy.Dummy(integer=True)
            line = substitute(expression, values | {name: unknown}).as_poly(unknown)
            if line is not None and line.degree() == 1:
                slope, intercept = line.all_coeffs()
                yield name, int((value - intercept) // slope)


def evaluate(expression: Any, values: Values) -> int | None:
    """None if it depends on a symbol without a value."""
    result = substitute(expression, values)
    return int(result) if result.is_number else None


class ProductSizes:
    """What can be known of a graph's expanded products before a call starts."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        checks = [(state, node) for node, state in sdfg.all_nodes_recursive() if isinstance(node, ProductCheck)]
        self._work = [_total_work(state, node) for state, node in checks]
        gains = (
            in_outermost_symbols(state.sdfg, node.residue_gain) for state, node in checks if node.residue_gain != -1
        )
        self._gains = [gain for gain in gains if gain is not None]
        certain = [(state, node) for state, node in checks if not _in_branch(state)]
        self._requirements = [
            (node.subject, need, [in_outermost_symbols(state.sdfg, side) for side in (need.left, need.right)])
            for state, node in certain
            for need in node.requirements
        ]
        self._extents = [
            (node.subject, in_outermost_symbols(state.sdfg, extent))
            for state, node in certain
            for extent in node.extents
        ]

    def check(self, values: Values) -> None:
        """Raises for a broken requirement. One that depends on the run is left to the graph's own check."""
        for subject, need, sides in self._requirements:
            left, right = (None if side is None else evaluate(side, values) for side in sides)
            if left is not None and right is not None and left != right:
                raise need.failure(subject, left, right)
        for subject, extent in self._extents:
            if extent is not None and (evaluate(extent, values) or 0) > LARGEST_EXTENT:
                raise MmaError(f"{subject}: {TOO_LARGE}.")

    @property
    def may_want_residues(self) -> bool:
        return bool(self._gains)

    def want_residues(self, values: Values) -> bool:
        gains = (evaluate(gain, values) for gain in self._gains)
        return any(gain is not None and gain >= 0 for gain in gains)

    def work(self, values: Values) -> int:
        """Multiply-adds, taking every iteration of a map to be like its first and every loop to run once."""
        return sum(max(0, evaluate(work, values) or 0) for work in self._work)


def _total_work(state: dace.SDFGState, check: ProductCheck) -> sympy.Expr:
    work = sympy.Mul(*map(exact, (*check.extents, check.count)))
    for _, outer in enclosing_nodes(state, check):
        if isinstance(outer, nodes.NestedSDFG):
            work = substitute(work, outer.symbol_mapping)
        elif isinstance(outer, nodes.MapEntry) and outer.map.schedule != dace.ScheduleType.GPU_ThreadBlock:
            work = substitute(work, {name: bounds[0] for name, bounds in zip(outer.params, outer.range, strict=True)})
            work *= sympy.Mul(*(range_length(*bounds) for bounds in outer.range))
    return work


def _in_branch(block: Any) -> bool:
    while block is not None and not isinstance(block, ConditionalBlock):
        block = block.parent if isinstance(block, dace.SDFG) else block.parent_graph
    return block is not None
