"""Reading the nodes of one scope as statements."""

import dataclasses
from typing import Any

from dace import data, nodes
from dace.libraries.linalg import TensorTranspose, Transpose
from dace.libraries.standard import Broadcast, MergeLibraryNode, Reduce
from dace.sdfg import utils

from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.maps import read_map, read_tasklet
from sdfg_mma.fusion.placement import Placement
from sdfg_mma.fusion.reductions import as_reduction, read_reduce, with_sums_spelled_out
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import (
    MapStatement,
    ProductStatement,
    Statement,
    check_nest,
    read_broadcasting,
    read_copy,
    read_transpose,
)
from sdfg_mma.graph.extents import typical
from sdfg_mma.graph.scopes import is_view
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.fused import IMPLEMENTATION, FusedAttention, FusedMap, FusedNode, GroupedProduct
from sdfg_mma.product.reading import is_ours, is_product, read_contraction, read_nest
from sdfg_mma.product.temporaries import Widening, widening_of
from sdfg_mma.product.tensor import Tensor


class Reading:
    def __init__(self, scope: Scope, placement: Placement | None, *, only_reductions: bool) -> None:
        self._scope, self._state, self._placement = scope, scope.state, placement
        self._only_reductions = only_reductions
        self.statements: list[Statement] = []
        self.on_gpu: dict[MapStatement, None] = {}  # those that may become kernels of ours
        self.unread: dict[nodes.Node, str] = {}  # why the others may not
        self.unread_copies: list[Any] = []
        self.widenings: list[Widening] = []
        for node in scope.children:
            if is_product(node) and is_ours(node) and not isinstance(node, GroupedProduct | FusedAttention):
                self._add_product(node)
        if self.statements or placement:
            self._add_others()

    def _add_product(self, node: nodes.LibraryNode) -> None:
        scope = self._scope
        try:
            work = without_unit_indices(read_contraction(self._state, node, scope.declared))
            # Neighbours would run over the other triangle too, or belong to one of several results.
            if work.keeps_other_half or (work.related and not work.related.has_one_result):
                return
            if self._only_reductions and self._as_reduction(node, work) is None:
                return
            widening = work.addend is None and widening_of(self._state, node, Arithmetic.of(work).sums, scope.uses)
            if widening:
                scope.widened |= dict.fromkeys(widening.carriers, widening.wide)
                self.widenings.append(widening)
            work = work.mapped(lambda tensor: self._past_views(scope.checked(tensor)))
            if isinstance(work.y.desc, data.View) and work.y.dtype != scope.dtype(work.y.name):
                raise Unfusable("its result is converted through a view")
            if work.addend and work.addend.access is work.y.access:
                if scope.is_body:
                    raise Unfusable("iterations may add to its result concurrently")
                work = dataclasses.replace(work, addend=scope.read_again(work.addend))
        except MmaError:
            return
        if (reduction := self._as_reduction(node, work)) is not None:
            self._add_map(reduction)
        else:
            work = work.noting(remark=widening.remark) if widening else work
            self.statements.append(ProductStatement(label=node.label, nodes=[node], work=work, changed=bool(widening)))

    def _past_views(self, tensor: Tensor) -> Tensor:
        """Past a reshape only to a whole temporary, which may vanish; a view of anything else serves as well."""
        plain = self._scope.past_views(tensor)
        if plain.affine or not isinstance(plain.desc, data.View):
            return plain
        reshaped = self._scope.past_views(plain, reshapes=True)
        is_whole = (
            reshaped.start == 0 and not reshaped.has_gaps and all(typical(one.stride) > 0 for one in reshaped.by_stride)
        )
        return reshaped if is_whole and self._scope.uses.is_temporary(reshaped.name) else plain

    def _as_reduction(self, node: nodes.LibraryNode, work: Contraction) -> MapStatement | None:
        """A dot product is a reduction where that lets it share a kernel with maps."""
        if self._placement is None or isinstance(node, FusedNode) or node.implementation == IMPLEMENTATION:
            return None
        reduction = as_reduction(node, work, Arithmetic.of(work).sums)
        if reduction is None or not self._placement.runs_on_gpu(reduction):
            return None
        accesses = [
            item for name in (work.a.root[1], work.b.root[1]) for item in self._scope.uses.accesses[name].items()
        ]
        writers = (writer for access, state in accesses if access in state.nx for writer in state.predecessors(access))
        follows_map = any(isinstance(writer, nodes.MapExit | FusedMap) for writer in writers)
        return reduction if follows_map or self._leads_to_map(node) else None

    def _leads_to_map(self, node: nodes.Node) -> bool:
        """Through nothing but scalar steps."""
        later = list(self._state.successors(node))
        scalars = (
            one for one in later if isinstance(one, nodes.AccessNode) and one.desc(self._state.sdfg).total_size == 1
        )
        steps = [*scalars, *(one for one in later if isinstance(one, nodes.Tasklet))]
        return any(isinstance(one, nodes.MapEntry | FusedMap) for one in later) or any(map(self._leads_to_map, steps))

    def _add_others(self) -> None:
        scope = self._scope
        for node in (one for one in scope.children if isinstance(one, Reduce) or not self._only_reductions):
            try:
                if statement := self._read(node):
                    self._add_map(statement)
            except MmaError as refusal:
                self.unread[node] = str(refusal)
        edges = {edge: None for node in scope.children for edge in self._state.all_edges(node)}
        for edge in (edge for edge in edges if not self._only_reductions and is_copy(scope, edge)):
            try:
                self._add_map(read_copy(scope, edge))
            except MmaError:
                self.unread_copies.append(edge)

    def _read(self, node: nodes.Node) -> MapStatement | None:
        scope = self._scope
        if isinstance(node, nodes.MapEntry):
            return with_sums_spelled_out(read_map(scope, node), scope)
        if isinstance(node, Transpose | TensorTranspose):
            return read_transpose(scope, node)
        if isinstance(node, MergeLibraryNode | Broadcast):
            return read_broadcasting(scope, node)
        if isinstance(node, Reduce) and scope.is_general:
            return read_reduce(scope, node)
        if isinstance(node, FusedMap) and scope.is_general:
            return MapStatement.of(node, read_nest(self._state, node))
        if isinstance(node, nodes.Tasklet) and self._placement:
            statement = with_sums_spelled_out(read_tasklet(scope, node), scope)
            return statement if self._placement.runs_on_gpu(statement) else None
        return None

    def _add_map(self, statement: MapStatement) -> None:
        self.statements.append(statement)
        try:
            if self._placement:
                if not self._placement.runs_on_gpu(statement):
                    raise Unfusable("it has a schedule or instrumentation of its own, or operands on the host")
                check_nest(statement.nest)
                self.on_gpu[statement] = None
        except Unfusable as refusal:
            self.unread |= dict.fromkeys(statement.nodes[:1], str(refusal))


def is_copy(scope: Scope, edge: Any) -> bool:
    borders, state = scope.entries[-1:] + scope.exits[-1:], scope.state
    ends = [end for end in (edge.src, edge.dst) if end not in borders]
    if edge.data.is_empty() or not all(isinstance(end, nodes.AccessNode) for end in ends):
        return False
    return not any(is_view(state, end) and utils.get_view_edge(state, end) is edge for end in ends)


def without_unit_indices(work: Contraction) -> Contraction:
    """Every index that is left has a counterpart in a map over the result."""
    tensors = work.tensors.values()
    units = {index for tensor in tensors for index in tensor.own_indices if tensor.extent(index) == 1}
    if any(tensor.extent(index) != 1 for tensor in tensors for index in units & set(tensor.own_indices)):
        raise Unfusable("its extents may differ")
    return work.mapped(lambda tensor: tensor.without(units))
