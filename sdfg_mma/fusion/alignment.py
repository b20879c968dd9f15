"""Giving two statements the same names for the indices that run over the same elements."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

import sympy

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import canonical, exact, provably_equal, substitute
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Mode, Parts, Tensor


def new_indices(taken: Collection[str]) -> Iterator[str]:
    return (name for number in itertools.count() if (name := f"i{number}") not in taken)


def common_parts(ours: Tensor, theirs: Tensor, names: Iterator[str]) -> tuple[Parts, Parts] | None:
    """How to split the indices of each, so that both step through memory alike. Ours keep their names if they can."""
    if ours.name != theirs.name or ours.is_table or theirs.is_table or not provably_equal(ours.start, theirs.start):
        return None
    if not (ours.affine or theirs.affine):  # its strides may be symbols, which have no order
        if not ours.covers_the_same(theirs):
            return None
        pairs = {(other, own) for own, other in zip(ours.indices, theirs.indices, strict=True) if own and other}
        is_one_to_one = len(pairs) == len(ours.own_indices) == len(theirs.own_indices)
        return ({}, {other: [(own, ours.extent(own))] for other, own in pairs}) if is_one_to_one else None
    pending = ours.by_stride, theirs.by_stride
    parts: tuple[Parts, Parts] = {}, {}
    while all(pending):
        modes = [side.pop() for side in pending]
        quotients = [_quotient(mode.extent, other.extent) for mode, other in (modes, modes[::-1])]
        if not provably_equal(modes[0].stride, modes[1].stride) or quotients == [None, None]:
            return None
        is_whole = quotients[0] in (1, None) and modes[0].index not in parts[0]
        part = modes[0].index if is_whole else next(names), modes[quotients[0] is not None].extent
        for side, own, mode, rest in zip(pending, parts, modes, quotients, strict=True):
            own.setdefault(mode.index, []).insert(0, part)
            if rest not in (None, 1):
                side.append(Mode(mode.index, rest, mode.stride * part[1]))
    return None if any(pending) else parts


def _quotient(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    """None unless it is an integer for all values of the symbols."""
    if provably_equal(whole, part):
        return sympy.S.One
    quotient = sympy.cancel(canonical(whole) / canonical(part)) if part != 0 else sympy.nan
    typed = {symbol.name: symbol for symbol in exact(whole).free_symbols}
    return substitute(quotient, typed) if quotient.is_integer and quotient.is_polynomial() and quotient != 0 else None


def aligned(first: Nest, second: Nest) -> tuple[Nest, Nest]:
    """By the tensors that both use, what the first writes before all else; then by their extents."""
    names = new_indices({*first.extents, *second.extents})
    second = second.split({index: [(next(names), extent)] for index, extent in second.extents.items()})
    operands = first.program.operands, second.program.operands
    links = [
        (own, other) for own in operands[0] for other in operands[1] if operands[0][own].name == operands[1][other].name
    ]
    links.sort(key=lambda link: (link[0].startswith("in_"), -len(operands[0][link[0]].own_indices)))
    for own, other in links:
        if first.extents.keys() <= second.extents.keys() or second.extents.keys() <= first.extents.keys():
            break
        with contextlib.suppress(MmaError):  # a container without a contiguous dimension has no other shapes
            first, second = _aligned_at(first, own, second, other, names)
    spare = [index for index in first.extents if index not in second.extents]
    for index, extent in [item for item in second.extents.items() if item[0] not in first.extents]:
        if (twin := next((own for own in spare if provably_equal(first.extents[own], extent)), None)) is not None:
            spare.remove(twin)
            second = second.split({index: [(twin, extent)]})
    return first, second


def _aligned_at(first: Nest, own: str, second: Nest, other: str, names: Iterator[str]) -> tuple[Nest, Nest]:
    """A reshape from (2, 3) to (3, 2) has no common parts, until one side has joined its indices."""
    shared = first.extents.keys() & second.extents.keys()
    for nests in _ways_to_join(first, own, second, other, shared, names):
        parts = common_parts(nests[0].program.operands[own], nests[1].program.operands[other], names)
        if parts is None:
            continue
        changes = [(index, [name for name, _ in new]) for side in parts for index, new in side.items()]
        if any(shared & {index, *new} and new != [index] for index, new in changes):
            continue
        if all(len(new) == 1 for _, new in changes) or not any(nest.has_tables for nest in nests):
            return nests[0].split(parts[0]), nests[1].split(parts[1])
    return first, second


def _ways_to_join(
    first: Nest, own: str, second: Nest, other: str, shared: set[str], names: Iterator[str]
) -> Iterator[tuple[Nest, Nest]]:
    yield first, second
    if not shared:
        yield (flat := flattened(first, own, names)), second
        yield first, (other_flat := flattened(second, other, names))
        yield flat, other_flat


def flattened(nest: Nest, role: str, names: Iterator[str]) -> Nest:
    """With as few indices in one operand as all of them allow."""
    indices = [mode.index for mode in nest.program.operands[role].by_stride]
    for place in reversed(range(len(indices) - 1)):
        if nest.can_join(pair := indices[place : place + 2]):
            indices[place] = next(names)
            nest = nest.joined(pair, indices[place])
    return nest
