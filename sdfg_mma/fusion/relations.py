"""Uniting products: those that are added, those that meet in an epilogue, and those that share an operand."""

import collections
import dataclasses
import itertools
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.arch.types import is_integer
from sdfg_mma.fusion.alignment import common_parts, new_indices
from sdfg_mma.fusion.epilogues import with_addend_in_epilogue
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.polynomials import Polynomials, temporary
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.sequences import check_length, in_sequence, writes_argument
from sdfg_mma.fusion.statements import ProductStatement
from sdfg_mma.fusion.target import Target
from sdfg_mma.planning.related import why_not_one_kernel
from sdfg_mma.product.contraction import Contraction, factor_of
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Step
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.related import Related, Relation
from sdfg_mma.product.symmetry import with_symmetry


@dataclass(frozen=True)
class Uniting:
    target: Target

    def check(self, work: Contraction) -> Contraction:
        if clash := clash_in(work):
            raise Unfusable(f"one would overwrite {clash.name} while the other still needs that")
        if reason := why_not_one_kernel(self.target.arch, self.target.native_product(work), self.target.constraints):
            raise Unfusable(reason)
        return work

    def fuse_results(self, flow: Flow) -> bool:
        """Two of which one's epilogue reads the other's result. Returns whether any did unite."""
        for second in flow.products:
            loads = [source for role, source in second.work.lead.sources.items() if not factor_of(role)]
            for first in dict.fromkeys(
                one for source in loads for one in flow.graph.pred[source.access] if one in flow.products
            ):
                try:
                    work = self.check(_with_one_result(flow, first, second))
                except Unfusable as refusal:
                    second.refusals[first] = f"it stays apart from {first.label}, since {refusal}"
                else:
                    second.work = _read_late(work, first)
                    flow.unite([first, second], second)
                    return True
        return False

    def fuse_launches(self, flow: Flow) -> None:
        """Those that share a factor, and need nothing of each other."""
        sharers = collections.defaultdict(list)
        for product in (one for one in flow.products if _is_plain(one.work) and not one.work.related):
            for factor in (product.work.a, product.work.b):
                sharers[factor.name, factor.canonical_ranges].append(product)
        for group in sharers.values():
            for first, second in itertools.combinations(dict.fromkeys(group), 2):
                is_free = first in flow.products and second in flow.products and not second.work.related
                if is_free and not (flow.is_before(first, second) or flow.is_before(second, first)):
                    self._try_one_launch(flow, first, second)

    def _try_one_launch(self, flow: Flow, first: ProductStatement, second: ProductStatement) -> None:
        try:
            work = self.check(_crossed(first.work, second.work) or _beside(first.work, second.work))
        except Unfusable as refusal:
            second.refusals[first] = f"it shares no launch with {first.label}, since {refusal}"
        else:
            first.work = _read_late(work, first, second)
            flow.unite([first, second], first)


def _is_plain(work: Contraction) -> bool:
    return not (any(work.prologues + work.triangles) or with_symmetry(work).half)


def _read_late(work: Contraction, *earlier: ProductStatement) -> Contraction:
    if not any(map(writes_argument, earlier)):
        return work
    return work.with_tensors(
        work.tensors | {role: dataclasses.replace(one, late=True) for role, one in work.sources.items()}
    )


# ---- results of their own


def _beside(first: Contraction, second: Contraction) -> Contraction:
    if first.related and first.related.relation is not Relation.BESIDE:
        raise Unfusable("that one has a partner already")
    return dataclasses.replace(first, related=Related(Relation.BESIDE, (*first.members[1:], second)))


def _crossed(*works: Contraction) -> Contraction | None:
    """A @ x and y @ A. The one that sums along the matrix's lines comes first."""
    one, other = works = tuple(work if len(work.a.own_indices) == 2 else work.commuted() for work in works)
    is_vector = all([len(own.own_indices) for own in (work.a, work.b, work.y)] == [2, 1, 1] for work in works)
    if one.related or not is_vector or one.a.affine or not one.a.covers_the_same(other.a):
        return None
    if any(sorted(work.b.own_indices + work.y.own_indices) != sorted(work.a.own_indices) for work in works):
        return None
    if one.a.axes(*one.b.own_indices) == other.a.axes(*other.b.own_indices):
        return None
    first, second = works if one.a.by_stride[-1].index in one.b.own_indices else works[::-1]
    return dataclasses.replace(first, related=Related(Relation.CROSSED, (second,)))


# ---- one result


def _with_one_result(flow: Flow, first: ProductStatement, second: ProductStatement) -> Contraction:
    own = {result.access for result in first.results}
    if not flow.may_unite([first, second]) or any(
        factor_of(role) and one.access in own for role, one in second.work.sources.items()
    ):
        raise Unfusable("it also needs something else that is computed from that")
    earlier, later = (with_addend_in_epilogue(one.work) for one in (first, second))
    works = earlier, later
    if not all(
        _is_plain(one) and one.alpha == 1 and not one.addend and not any(own.reductions for own in one.programs)
        for one in works
    ):
        raise Unfusable("one has a form, a prologue, a reduction or factors of its own")
    if any(one.related and not one.related.has_one_result for one in works):
        raise Unfusable("one shares its launch")
    earlier = _aligned(earlier, later)
    before, after = (one.epilogue or Elementwise.storing(one.y) for one in (earlier, later))
    check_length(before, after)
    program = in_sequence(flow, first, before, second, after)
    if earlier.scales != later.scales:
        raise Unfusable("their operands have different factors")
    value = len(before.types) + PRODUCT  # the later one's sums
    return _summed(earlier, later, program, value) or _joint(earlier, later, program, value)


def _aligned(earlier: Contraction, later: Contraction) -> Contraction:
    """In the later one's indices for the result, with its M on the same side."""
    names = new_indices({*earlier.extents, *later.extents})
    earlier = earlier.split({index: [(next(names), extent)] for index, extent in earlier.extents.items()})
    pairs = (
        (source, result)
        for source in later.sources.values()
        for result in earlier.results
        if source.access is result.access
    )
    parts = next(filter(None, (common_parts(source, result, names) for source, result in pairs)), None)
    if parts is None or any(own[1:] for side in parts for own in side.values()):
        raise Unfusable("it reads that in part, or in another shape")
    earlier = earlier.split(parts[1])
    for work in (earlier, *([] if earlier.relation is Relation.JOINT else [earlier.commuted()])):
        if _sides(work) == _sides(later) and set(work.y.own_indices) == set(later.y.own_indices):
            return work
    raise Unfusable("their rows and columns are different indices")


def _sides(work: Contraction) -> list[set[str]]:
    return [set(factor.own_indices) & set(work.y.own_indices) for factor in (work.a, work.b)]


def _summed(earlier: Contraction, later: Contraction, program: Elementwise, value: int) -> Contraction | None:
    """None unless the program only ever uses a sum of multiples of the two."""
    if Relation.JOINT in (earlier.relation, later.relation) or not (found := _coefficients(program, value, later)):
        return None
    works, values = [earlier, later], [PRODUCT, value]
    if abs(found[0]) < abs(found[1]):  # then no partial sum is larger than the program's
        works, values, found = works[::-1], values[::-1], found[::-1]
    if abs(found[0]) < 1 or (is_integer(program.types[value]) and abs(found[1]) != abs(found[0])):
        return None

    def number(own: int) -> int:
        return {values[0]: PRODUCT, values[1]: value}.get(own, own)

    steps = Step("zero", "_to = 0", {}, {"_to": value}), *(step.renumbered(number) for step in program.steps)
    stores = tuple((number(own), result) for own, result in program.stores)
    work = works[0].with_epilogue(dataclasses.replace(program, steps=steps, stores=stores))
    return added_up(work, works[1], found[1] / found[0]).noting(*works[1].fused, remark=REORDERS)


def added_up(work: Contraction, other: Contraction, coefficient: sympy.Expr) -> Contraction:
    """The other's terms join the first one's, and get its result."""
    terms = [dataclasses.replace(one, alpha=coefficient * one.alpha) for one in other.members]
    others = (_bare(one, work) for one in (*work.members[1:], *terms))
    return dataclasses.replace(work, related=Related(Relation.SUM, tuple(others)))


def _bare(member: Contraction, first: Contraction) -> Contraction:
    return dataclasses.replace(member, y=first.y, addend=None, beta=sympy.S.Zero, epilogue=None, fused=())


def _coefficients(program: Elementwise, value: int, work: Contraction) -> list[sympy.Expr]:
    """Of the two products, in the first value through which alone they reach the results. Empty if there is none."""
    dtype, extents = program.types[value], {index: work.extents[index] for index in work.y.own_indices}
    loads = [(own, temporary(f"sums_{own}", dtype, extents)) for own in (PRODUCT, value)]
    nest = Nest(dataclasses.replace(program, loads=(*program.loads, *loads)), extents, ())
    polynomials = Polynomials(nest, lambda _: None, new_indices(()))
    for step in program.steps if dtype == program.types[PRODUCT] != dace.bool_ else ():
        without = dataclasses.replace(program, steps=tuple(one for one in program.steps if one is not step))
        if without.needed_for(own for own, _ in program.stores).isdisjoint((PRODUCT, value)):
            (total, *others), found = step.outputs.values(), []
            for own, tensor in loads:
                terms = [term for term in polynomials[total] if polynomials.uses(term, own)]
                if len(terms) == 1 and terms[0].conjugated == (False,) and terms[0].tensors[0] is tensor:
                    found.append(terms[0].factor)
            is_plain = len(found) == 2 and all(one.is_number and one.is_real and one != 0 for one in found)
            return found if is_plain and not others and program.types[total] == dtype else []
    return []


def _joint(earlier: Contraction, later: Contraction, program: Elementwise, value: int) -> Contraction:
    if Relation.SUM in (earlier.relation, later.relation):
        raise Unfusable("one is a sum of products, and they are not simply added")
    ways = [(earlier, later), *([] if earlier.related or later.related else [(earlier.commuted(), later.commuted())])]
    for first, second in ways:
        parts = common_parts(first.a, second.a, new_indices({*first.extents, *second.extents}))
        renames = parts and not any(own[1:] for side in parts for own in side.values())
        if (
            parts
            and renames
            and all(own[0][0] == index for index, own in parts[1].items() if index in second.y.own_indices)
        ):
            work, second = first.with_epilogue(program), second.split(parts[1])
            own, others = (one.related.values if one.related else () for one in (first, second))
            values = (*own, value, *(value + other for other in others))
            members = tuple(_bare(one, work) for one in (*first.members[1:], *second.members))
            work = dataclasses.replace(work, epilogue=program, related=Related(Relation.JOINT, members, values))
            return work.noting(*second.fused)
    raise Unfusable("they share no factor, and are not simply added")
