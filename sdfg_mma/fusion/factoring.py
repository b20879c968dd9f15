"""From assignments to the products and the fused maps that compute them."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.arch.types import common_type, is_integer
from sdfg_mma.codegen.guards import is_straight
from sdfg_mma.fusion.assignments import Assignment, Bound
from sdfg_mma.fusion.insertion import MASKING, Work
from sdfg_mma.fusion.monomials import ArgumentFor, Monomial
from sdfg_mma.fusion.polynomials import Polynomials, temporary
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import Step, position
from sdfg_mma.product.forms import OTHER_SQUARE, SQUARE, Triangle
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.notation import pairwise_order
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.writer import ProgramWriter

_SHORTEST_VECTOR = 32  # below which a thread for each sum is faster than the vector loop


@dataclass(frozen=True)
class Factoring:
    argument_for: ArgumentFor
    names: Iterator[str]
    takes_any_vector: bool = False

    def products(self, assignment: Assignment) -> list[Work]:
        """One for each term, after the maps that compute its operands. Raises Unfusable unless all are products."""
        polynomials = Polynomials(assignment.nest, self.argument_for, self.names)
        terms = [term for term in polynomials[assignment.value] if term.tensors or term.factor != 0]
        if not terms or not assignment.summed:
            raise Unfusable("it is no matrix product")
        if terms[1:] and any(may_overlap(source, assignment.result) for source in assignment.sources):
            raise Unfusable(f"it reads {assignment.result.name} while it adds to that")
        works: list[Work] = []
        computed = {one.name: one for term in terms for one in term.tensors if one.name in polynomials.computed}
        for name, tensor in computed.items():
            if len(tensor.own_indices) == len(assignment.extents):
                raise Unfusable(polynomials.refusals.get(polynomials.computed[name], "it is no plain product"))
            works.append(polynomials.nest_for(tensor))
        for number, term in enumerate(terms):
            self._check_indices(assignment, term.tensors)
            _check_types(term, assignment.result)
            works += self.in_pairs(dataclasses.replace(assignment, adds=assignment.adds or number > 0), term)
        return works

    def _check_indices(self, assignment: Assignment, tensors: Sequence[Tensor]) -> None:
        result, summed = assignment.result, assignment.summed
        holders = {index: sum(index in tensor.own_indices for tensor in tensors) for index in assignment.extents}
        is_product = all(holders[index] >= (2 if index in summed else 1) for index in holders)
        is_diagonal = any(len(result.axes(index)) > 1 for index in result.own_indices)
        if not is_product or is_diagonal or not all(tensor.own_indices for tensor in tensors):
            raise Unfusable("it is no matrix product")
        sides = sum(any(holders[index] == 1 for index in tensor.own_indices) for tensor in tensors)
        # A batch of dot products would give a thread block to each, however short.
        if not sides and (result.own_indices or not self.takes_any_vector):
            raise Unfusable("it is no matrix product, but a batch of dot products")
        depth = sympy.Mul(*(assignment.extents[index] for index in summed))
        is_short = (
            depth.is_number and depth < _SHORTEST_VECTOR and not (self.takes_any_vector or assignment.was_product)
        )
        if sides == 1 and not tensors[2:] and (is_short or any(tensor.affine for tensor in tensors)):
            raise Unfusable(
                "it is a short weighted sum, or a filter with one output, which tensor cores do not speed up"
            )

    def in_pairs(self, assignment: Assignment, term: Monomial) -> Iterator[Contraction]:
        if term.tensors[2:] and assignment.bound:
            raise Unfusable("its triangle has three or more operands")
        sums = common_type(*(tensor.dtype for tensor in term.tensors), assignment.result.dtype)
        pending = list(zip(term.tensors, term.conjugated, strict=True))
        words = [tensor.own_indices for tensor in term.tensors]
        for pair in pairwise_order(words, assignment.result.own_indices, assignment.extents):
            (b, right), (a, left) = (pending.pop(place) for place in sorted(pair, reverse=True))
            work = Contraction(
                assignment.label,
                a,
                b,
                assignment.result,
                None,
                sympy.S.One,
                sympy.S.Zero,
                sums,
                assignment.debuginfo,
                {},
            )
            work = dataclasses.replace(work, conjugated=(left, right)).noting("contraction", remark=REORDERS)
            if not pending:
                yield _finished(work, assignment, term.factor)
                return
            needed = {index for one in (assignment.result, *(one for one, _ in pending)) for index in one.own_indices}
            own = [index for index in a.own_indices + b.own_indices if index in needed]
            batch = [index for index in assignment.result.own_indices[:-2] if index in own]
            kept = {index: assignment.extents[index] for index in batch + own}
            pending.append((link := temporary(f"link_{next(self.names)}", sums, kept), False))
            yield dataclasses.replace(work, y=link)


def _finished(work: Contraction, assignment: Assignment, factor: sympy.Expr) -> Contraction:
    if len(work.y.own_indices) > 1 and work.y.by_stride[-1].index not in work.b.own_indices:
        work = work.commuted()  # so that the result is row-major
    if assignment.adds:
        work = dataclasses.replace(work, addend=work.y, beta=sympy.S.One)
    if assignment.bound:
        work = _within(work, assignment.bound)
    # A kernel scales an operand before it conjugates it, and a triangle's zeros not at all.
    free = [side for side in (0, 1) if not (work.conjugated[side] or work.triangles[side])]
    if not free:
        return dataclasses.replace(work, alpha=factor)
    return dataclasses.replace(work, scales=(factor, sympy.S.One)[:: -1 if free[0] else 1])


def _within(work: Contraction, bound: Bound) -> Contraction:
    """The two indices are those of the result's sides, or those of one factor."""
    a, b, y = (set(tensor.own_indices) for tensor in (work.a, work.b, work.y))
    rows, columns, summed = (a - b) & y, (b - a) & y, (a & b) - y

    def among(first: set[str], second: set[str]) -> tuple[str, str] | None:
        return next((pair for pair in (bound, bound[::-1]) if pair[0] in first and pair[1] in second), None)

    def renamed(names: dict[str, str]) -> Contraction:
        return work.mapped(lambda tensor: tensor.renamed(names))

    if pair := among(rows, columns):
        work = renamed({pair[0]: SQUARE, pair[1]: OTHER_SQUARE})
        return dataclasses.replace(work, half=Triangle(lower=pair[0] == bound.larger))
    for side, pair in enumerate((among(rows, summed), among(summed, columns))):
        if pair and len(summed) == 1 and not (work.a, work.b)[side].affine:
            triangle, work = Triangle(lower=pair[0] == bound.larger), renamed({pair[side]: SQUARE})
            return dataclasses.replace(work, triangles=(None, triangle) if side else (triangle, None))
    raise Unfusable("its triangle is neither that of its result nor that of a factor")


def _check_types(term: Monomial, result: Tensor) -> None:
    types, wide = [tensor.dtype for tensor in term.tensors], result.dtype
    if any(map(is_integer, (*types, wide))):
        wraps_alike = all(is_integer(one) and one.bytes >= wide.bytes for one in term.roundings | {wide})
        wraps_alike = wraps_alike and all(is_integer(one) and (wide.bytes <= 4 or one.bytes == 8) for one in types)
        if not (wraps_alike and term.factor.is_Integer) or wide == dace.bool_:
            raise Unfusable("its products are rounded or wrap before they are added")


def as_nest(assignment: Assignment) -> Nest:
    """For one that is no product. Outside its triangle, it stores what was there."""
    if assignment.was_product or (assignment.bound and assignment.summed):
        raise Unfusable("one of its sums is no matrix product")
    writer, result, value = ProgramWriter(assignment.program), assignment.result, assignment.value
    largest = max(assignment.sources, key=lambda one: len(one.own_indices), default=result)
    in_memory = [mode.index for mode in largest.by_stride]
    order = [index for index in assignment.extents if index not in in_memory] + in_memory
    value = writer.reduce("sum", value, result.dtype, order, result.own_indices)
    if assignment.adds or assignment.bound:
        old = next((own for own, one in writer.loads if one.is_same(result)), None)
        old = writer.load(result) if old is None else old
        value = writer.combine("sum", old, value, result.dtype) if assignment.adds else value
        if assignment.bound:
            _check_harmless(assignment)
            gap = {"_gap": (dace.int32, position(assignment.bound.larger) - position(assignment.bound.smaller))}
            inputs, outputs = {"_new": value, "_old": old}, {"_to": (value := writer.new(result.dtype))}
            writer.steps.append(Step(MASKING, "_to = _new if _gap >= 0 else _old", inputs, outputs, symbols=gap))
    writer.stores = [(writer.as_type(value, result.dtype), result)]
    return assignment.nest.with_program(writer.program)


def _check_harmless(assignment: Assignment) -> None:
    """Its steps run outside the triangle too."""
    if not all(map(is_straight, assignment.program.steps)):
        raise Unfusable("it gathers or loops within a triangle")
