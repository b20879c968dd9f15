"""The assignments of one pass of a loop become those of all passes, each running to its end before the next starts."""

import dataclasses
import itertools
from collections.abc import Iterator

import dace
import sympy
from dace import data

from sdfg_mma.fusion.assignments import Assignment, Bound, accumulating, without_dead
from sdfg_mma.fusion.polynomials import is_temporary
from sdfg_mma.fusion.scope import Axis, Unfusable, hull, never_meet, swept
from sdfg_mma.graph.extents import canonical, exact, provably_equal, substitute, symbols_of
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Mode, Tensor


def over_all_passes(body: list[Assignment], name: str, axis: Axis, names: Iterator[str]) -> list[Assignment]:
    """Each temporary is one that every pass fills anew."""
    if axis.count.is_number and axis.count < 1:
        raise Unfusable("it never runs")
    if axis.count == 1:
        return [substituted(one, {name: axis.start}) for one in body]
    if axis.step != 1:  # its passes are counted from 0
        body = [substituted(one, {name: axis.start + axis.step * dace.symbol(name, axis.dtype)}) for one in body]
        axis = dataclasses.replace(axis, start=sympy.S.Zero, last=axis.count - 1, step=sympy.S.One)
    passes: list[Assignment] = []
    for one in body:
        is_shared = not is_temporary(one.result) and name not in symbols_of(one.result.sizes)
        passes.append(dataclasses.replace(accumulating(one, passes, names), is_found=True) if is_shared else one)
    passes = without_dead(passes)
    _check_order(passes, name, axis)
    passes = [one.with_program(one.program.mapped(lambda tensor: _expanded(tensor, name, axis))) for one in passes]
    return [whole for one in passes for whole in _swept(one, name, axis, next(names))]


def substituted(assignment: Assignment, values: dict[str, sympy.Expr]) -> Assignment:
    program = assignment.program.mapped(lambda tensor: tensor.substituted(values)).substituted(values)
    extents = {index: substitute(extent, values) for index, extent in assignment.extents.items()}
    return dataclasses.replace(assignment, program=program, extents=extents)


def _check_order(passes: list[Assignment], name: str, axis: Axis) -> None:
    for (place, writer), (other_place, other) in itertools.product(enumerate(passes), repeat=2):
        result = writer.result
        for tensor in () if is_temporary(result) else (*other.sources, other.result):
            both_add = tensor is other.result and writer.adds and other.adds
            if both_add and (other is not writer or name not in symbols_of(result.sizes)):  # in any order
                continue
            if result.name != tensor.name:
                is_safe = not may_overlap(result, tensor)
            else:
                is_ahead = tensor is not other.result and other_place <= place and _is_ahead(tensor, result, name, axis)
                is_safe = (
                    is_ahead or never_meet(result, tensor, name, {name: axis}) or _are_apart(result, tensor, name, axis)
                )
            if not is_safe:
                raise Unfusable(f"the order of its passes matters, as they may meet in {result.name}")


def _are_apart(one: Tensor, other: Tensor, name: str, axis: Axis) -> bool:
    """Whether along some dimension, all that the passes take of one lies before all that they take of the other."""
    for windows in zip(one.ranges, other.ranges, strict=True):
        own, others = (hull(bounds, {name: axis}) for bounds in windows)
        if own and others and (_is_positive(own[0] - others[1]) or _is_positive(others[0] - own[1])):
            return True
    return False


def _is_ahead(source: Tensor, result: Tensor, name: str, axis: Axis) -> bool:
    """Whether it lies beyond all that the earlier passes have written."""
    earlier = {name: dace.symbol(name) + (1 if axis.is_backwards else -1)}
    for read, written in zip(source.ranges, result.ranges, strict=True):
        first, last = (substitute(end, earlier) for end in written[:2])
        if _is_positive(written[1] - last) and _is_positive(read[0] - last):
            return True
        if _is_positive(first - written[0]) and _is_positive(first - read[1]):
            return True
    return False


def _is_positive(gap: sympy.Expr) -> bool:
    return bool((number := canonical(gap)).is_number and number > 0)


def _expanded(tensor: Tensor, name: str, axis: Axis) -> Tensor:
    """A temporary gets room for every pass."""
    if not is_temporary(tensor):
        return tensor
    shape, ranges, place = list(map(exact, tensor.desc.shape)), list(tensor.ranges), dace.symbol(name) - axis.start
    for dimension, extent in [item for item in enumerate(shape) if name in symbols_of(item[1:])]:
        if tensor.affine or (slope := _slope(extent, name)) not in (1, -1):
            raise Unfusable(f"it keeps {tensor.name.rpartition('_')[0]} for passes that differ in size")
        shape[dimension] = substitute(extent, {name: axis.last if slope == 1 else axis.start})
        shift = 0 if slope == 1 else shape[dimension] - extent  # so that its end stays where it is
        first, last, step = ranges[dimension]
        ranges[dimension] = sympy.expand(first + shift), sympy.expand(last + shift), step
    desc = data.Array(tensor.dtype, [axis.count, *shape], transient=True)
    return dataclasses.replace(
        tensor, desc=desc, ranges=((place, place, sympy.S.One), *ranges), indices=(None, *tensor.indices)
    )


def _slope(extent: sympy.Expr, name: str) -> sympy.Expr:
    return canonical(substitute(extent, {name: dace.symbol(name) + 1}) - extent)


def _swept(assignment: Assignment, name: str, axis: Axis, index: str) -> Iterator[Assignment]:
    sloped = [own for own, extent in assignment.extents.items() if name in symbols_of([extent])]
    if sloped:
        longest, inner, grows = _longest_pass(assignment, sloped, name, axis)
        if not assignment.adds and sloped[0] in assignment.summed and inner != axis:  # one sum is empty
            yield from _swept(assignment.zeroing(), name, axis, index)
            assignment = dataclasses.replace(assignment, adds=True)
        program = assignment.program.mapped(lambda tensor: _lengthened(tensor, sloped[0], name, inner, grows))
        bound = Bound(index, sloped[0]) if grows else Bound(sloped[0], index)
        extents, axis = assignment.extents | {sloped[0]: longest}, inner
        assignment = dataclasses.replace(assignment, program=program, extents=extents, bound=bound, is_found=True)
    # Other passes have written before.
    program = assignment.program.mapped(
        lambda one: dataclasses.replace(swept(one, {name: axis}, {name: index}), late=True)
    )
    program = program.substituted({name: axis.start + position(index)})
    yield dataclasses.replace(assignment, program=program, extents={index: axis.count} | assignment.extents)


def _longest_pass(assignment: Assignment, sloped: list[str], name: str, axis: Axis) -> tuple[sympy.Expr, Axis, bool]:
    """Its extent, the passes that are not empty, and whether they grow."""
    refusal = Unfusable("its bounds make no triangle")
    extent = assignment.extents[sloped[0]]
    slope = _slope(extent, name)
    if sloped[1:] or assignment.bound or slope not in (1, -1):
        raise refusal
    shortest = canonical(substitute(extent, {name: axis.start if slope == 1 else axis.last}))
    if shortest not in (0, 1) or sloped[0] in assignment.program.counted_indices:
        raise refusal
    ends = {"start": axis.start + 1 - shortest} if slope == 1 else {"last": axis.last - 1 + shortest}
    inner = dataclasses.replace(axis, **ends)
    if inner.count.is_number and inner.count < 2:
        raise refusal
    return inner.count, inner, slope == 1


def _lengthened(tensor: Tensor, index: str, name: str, axis: Axis, grows: bool) -> Tensor:
    """Along an index, as in the longest pass. The other end must stay where it is."""
    if index not in tensor.own_indices:
        return tensor
    ranges = list(tensor.ranges)
    for place in tensor.axes(index):
        if name in symbols_of([sympy.expand(ranges[place][0 if grows else 1])]):
            raise Unfusable(f"its triangle slides through {tensor.name}")
        first, last, step = (substitute(end, {name: axis.last if grows else axis.start}) for end in ranges[place])
        ranges[place] = first, last, step
    if tensor.affine:
        raise Unfusable(f"its triangle slides through {tensor.name.rstrip('.')}")
    return dataclasses.replace(tensor, ranges=tuple(ranges))


def never_negative(assignment: Assignment, sizes: list[sympy.Expr]) -> Assignment:
    """A loop that ends before it starts is empty. Of `sizes` none is negative."""

    def clamped(extent: sympy.Expr) -> sympy.Expr:
        is_safe = extent.is_number or any(_is_positive(extent - size + 1) for size in sizes)
        return extent if is_safe else sympy.Max(0, extent)

    def cut(tensor: Tensor) -> Tensor:
        if is_temporary(tensor):
            shape = [clamped(exact(extent)) for extent in tensor.desc.shape]
            desc = data.Array(tensor.dtype, tensor.desc.shape, transient=True, total_size=sympy.Mul(*shape))
            tensor = dataclasses.replace(tensor, desc=desc)
        if tensor.affine:
            return tensor.with_modes(Mode(own, extents[own], stride) for own, _, stride in tensor.affine.modes)
        along = zip(tensor.ranges, tensor.indices, tensor.lengths, strict=True)
        ranges = (
            (first, last if not own or provably_equal(n, extents[own]) else first + step * (extents[own] - 1), step)
            for (first, last, step), own, n in along
        )
        return dataclasses.replace(tensor, ranges=tuple(ranges))

    extents = {index: clamped(extent) for index, extent in assignment.extents.items()}
    return dataclasses.replace(assignment, program=assignment.program.mapped(cut), extents=extents)
