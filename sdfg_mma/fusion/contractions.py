"""Recognizing the products in a nest of loops and maps, in a fused map, or in an einsum of many operands."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import dace
import sympy
from dace import data, nodes
from dace.libraries import blas
from dace.sdfg.state import LoopRegion
from dace.symbolic import equal_valued

from sdfg_mma.arch.types import common_type
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.assignments import Assignment, without_reduction
from sdfg_mma.fusion.factoring import Factoring, as_nest
from sdfg_mma.fusion.insertion import Work, adds_with_others, replace_loop, replace_node, tensors_of
from sdfg_mma.fusion.loop_nests import NestReader, is_flat
from sdfg_mma.fusion.maps import read_map
from sdfg_mma.fusion.monomials import Monomial, is_zeroing
from sdfg_mma.fusion.placement import Placement
from sdfg_mma.fusion.polynomials import is_temporary
from sdfg_mma.fusion.relations import Uniting, added_up
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import check_nest
from sdfg_mma.fusion.states import next_state
from sdfg_mma.fusion.sweeps import never_negative
from sdfg_mma.graph.extents import exact
from sdfg_mma.graph.scopes import loops_around, root_of_access
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import Elementwise
from sdfg_mma.product.flattening import matrix_indices
from sdfg_mma.product.fused import FusedMap
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.notation import einsum_words
from sdfg_mma.product.reading import is_ours, read_nest
from sdfg_mma.product.tensor import Tensor

_FEW_PASSES = 8  # for each of which a temporary may get room


@dataclasses.dataclass(frozen=True)
class Recognition:
    """A decision to replace something by products, and by fused maps for the rest. Deciding raises an MmaError."""

    works: list[Work]

    @classmethod
    def of_loop(cls, loop: LoopRegion, uses: Uses, placement: Placement) -> "Recognition":
        reader, scope = NestReader(placement.is_ours), Scope(next(iter(loop.states())), uses)
        works = _works(reader, reader.loop(loop, uses), scope, placement)
        # Passes that step through the vectors are better dealt out to threads than launched one by one.
        is_within = any(outer.loop_variable in loop.free_symbols for outer in loops_around(loop))
        if is_within and not any(all(matrix_indices(one)) for one in works if isinstance(one, Contraction)):
            raise Unfusable("it is one of many products with a vector")
        return cls(works)

    @classmethod
    def of_map(cls, scope: Scope, entry: nodes.MapEntry, placement: Placement | None = None) -> "Recognition":
        state, is_plain = scope.state, is_flat(scope.inside(entry))
        sums = [edge.dst for edge in state.out_edges(scope.exit_of(entry)) if edge.data.wcr]
        if is_plain and not sums:
            raise Unfusable("it adds to nothing")
        for access in sums:
            if not isinstance(access, nodes.AccessNode) or (
                state.in_degree(access) > 1 and not adds_with_others(state, access)
            ):
                raise Unfusable(f"it adds to {access.label}, which has other writers")
        reader = NestReader(placement.is_ours) if placement and not is_plain else NestReader()
        return cls(_works(reader, reader.map(scope.general(), entry), scope, placement, takes_any_vector=is_plain))

    @classmethod
    def of_fused_map(cls, scope: Scope, node: FusedMap) -> "Recognition":
        rest, works, names = read_nest(scope.state, node), list[Work](), _names()
        refusal, is_alone = Unfusable("it is no matrix product"), _is_lone_sum(rest)
        for step in [one for one in rest.program.reductions if one.code == "sum" and not rest.stages[one.source]]:
            total, others = without_reduction(rest, step.target, names)
            try:
                found = Factoring(scope.argument_for, names).products(
                    dataclasses.replace(total, debuginfo=rest.debuginfo)
                )
                if not (is_alone or all(all(matrix_indices(one)) for one in found if isinstance(one, Contraction))):
                    raise Unfusable("it reads its matrix once, beside other work")
            except Unfusable as reason:
                refusal = reason
            else:
                works, rest = works + found, others
        if not works:
            raise refusal
        fused = tuple(name for name in rest.fused if name != "sum") if not rest.program.reductions else rest.fused
        return cls([*works, dataclasses.replace(rest, fused=fused[-1:] if rest.program.steps else ("copy",))])

    @classmethod
    def of_einsum(cls, scope: Scope, node: blas.Einsum) -> "Recognition":
        state, (words, output) = scope.state, einsum_words(node.einsum_str)
        edges = [*sorted(state.in_edges(node), key=lambda edge: edge.dst_conn or ""), *state.out_edges(node)]
        is_plain = (
            is_ours(node)
            and equal_valued(node.alpha, 1)
            and equal_valued(node.beta, 0)
            and len(edges) == len(words) + 1
        )
        if not is_plain or any(edge.data.wcr or edge.data.is_empty() for edge in edges):
            raise Unfusable("it scales or adds, or has an implementation of its own")
        tensors, extents = list[Tensor](), dict[str, sympy.Expr]()
        for tensor, word in zip(map(scope.tensor_on, edges), [*words, output], strict=True):
            lengths = zip(word, tensor.lengths, strict=False)
            if len(word) != len(tensor.ranges) or any(n == 1 or extents.setdefault(i, n) != n for i, n in lengths):
                raise Unfusable("it broadcasts, or its extents may differ")
            tensors.append(scope.past_views(dataclasses.replace(tensor, indices=tuple(word))))
        *operands, result = tensors
        if any(isinstance(one.desc, data.View) for one in tensors) or result.dtype != common_type(
            *(one.dtype for one in tensors)
        ):
            raise Unfusable("it goes through a view, or rounds")
        assignment = Assignment(node.label, Elementwise.storing(result), extents, debuginfo=node.debuginfo)
        term = Monomial(tensors=tuple(operands), conjugated=(False,) * len(operands))
        return cls(list(Factoring(scope.argument_for, _names()).in_pairs(assignment, term)))

    def summing(self, uniting: Uniting | None) -> "Recognition":
        """Products that add into one triangle become one here, since later steps leave such products alone."""
        works = self.works[:1]
        for work in self.works[1:]:
            works.append(work)
            if uniting and isinstance(first := works[-2], Contraction) and isinstance(work, Contraction):
                is_alike = first.half and (first.half, first.scales, first.alpha) == (work.half, work.scales, 1)
                if is_alike and work.addend and work.y.is_same(first.y) and work.alpha == 1:
                    with contextlib.suppress(MmaError):
                        works[-2:] = [uniting.check(added_up(first, work, sympy.S.One))]
        return Recognition(works)

    def replace_loop(self, loop: LoopRegion, uses: Uses) -> list[nodes.Node]:
        return replace_loop(loop, uses, self.works)

    def replace_node(self, scope: Scope, first: nodes.Node) -> nodes.Node:
        """Returns the last of the new nodes."""
        *works, last = self.works
        is_only_use = isinstance(last, Contraction) and not any(
            one.name == last.y.name for work in works for one in tensors_of(work).values()
        )
        if (
            isinstance(last, Contraction)
            and is_only_use
            and last.addend
            and not last.half
            and _remove_zeroing(scope, last.y)
        ):
            last = dataclasses.replace(last, addend=None, beta=sympy.S.Zero)
        return replace_node(scope, first, [*works, last])[-1]


def _names() -> Iterator[str]:
    return (f"n{number}" for number in itertools.count())


def _is_lone_sum(nest: Nest) -> bool:
    """Whether it only multiplies two arrays and sums."""
    arrays = [source for source in nest.sources if set(source.own_indices) & nest.reduced]
    is_plain = len(nest.program.reductions) == 1 and all(set(one.own_indices) <= nest.kept for one in nest.results)
    return is_plain and len(arrays) == 2


def _works(
    reader: NestReader,
    assignments: list[Assignment],
    scope: Scope,
    placement: Placement | None,
    *,
    takes_any_vector: bool = False,
) -> list[Work]:
    reader.check_types(assignments)
    sizes = [exact(n) for desc in scope.state.sdfg.arrays.values() if not desc.transient for n in desc.shape]
    factoring, works = Factoring(scope.argument_for, reader.names, takes_any_vector), list[Work]()
    refusal, is_found = Unfusable("it is no matrix product"), False
    for assignment in (never_negative(one, sizes) for one in assignments):
        try:
            works += factoring.products(assignment)
            is_found |= assignment.is_found
        except Unfusable as reason:
            if assignment.summed and (assignment.was_product or assignment.bound or assignment.result.affine):
                raise
            refusal = reason if assignment.summed else refusal
            works.append(as_nest(assignment))
    if not is_found:
        raise refusal
    _check_temporaries(assignments)
    for work in (one for one in works if isinstance(one, Nest)):
        check_nest(work)
        arrays = (one for one in work.program.operands.values() if not (one.is_by_value or is_temporary(one)))
        if (
            placement
            and not placement.everything_moves
            and any(one.desc.storage != dace.StorageType.GPU_Global for one in arrays)
        ):
            raise Unfusable("its operands are on the host")
    return works


def _check_temporaries(assignments: list[Assignment]) -> None:
    """None may have more long dimensions than an array of the nest."""

    def rank(tensor: Tensor) -> int:
        return sum(not extent.is_number or int(extent) > _FEW_PASSES for extent in tensor.lengths)

    tensors = [tensor for one in assignments for tensor in one.program.operands.values()]
    most = max(rank(one) for one in tensors if not is_temporary(one))
    if large := next((one for one in tensors if rank(one) > most), None):
        raise Unfusable(f"{large.name.rpartition('_')[0]} would need room for every pass")


def _remove_zeroing(within: Scope, result: Tensor) -> bool:
    """Removes the map that fills the result with zeros in the state before, if nothing else sees those."""
    state, uses = within.state, within.uses
    states = [one for one in state.parent_graph.predecessors(state) if isinstance(one, dace.SDFGState)]
    if not states or next_state(earlier := states[0]) is not state:
        return False
    before, own = (
        [one for one in at.data_nodes() if root_of_access(at, one) == result.root] for at in (earlier, state)
    )
    if len(before) != 1 or len(own) != 1 or earlier.out_degree(before[0]) or earlier.in_degree(before[0]) != 1:
        return False
    (exit_,) = earlier.predecessors(before[0])
    if not isinstance(exit_, nodes.MapExit) or earlier.out_degree(exit_) > 1:
        return False
    scope, entry = Scope(earlier, uses), earlier.entry_node(exit_)
    try:
        fill = read_map(scope, entry)
    except MmaError:
        return False
    if (
        not is_zeroing(fill.program)
        or fill.sums
        or result.has_gaps
        or earlier.in_degree(entry)
        or not fill.results[0].covers_the_same(result)
    ):
        return False
    uses.remove(earlier, [*fill.nodes, *before])
    return True
