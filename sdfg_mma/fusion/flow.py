"""The statements of one scope and their order. Fusion works on this, and the graph changes only when it is done."""

import collections
import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import dace
import networkx as nx
from dace import data, nodes
from dace.libraries.linalg import TensorTranspose, Transpose
from dace.libraries.standard import Broadcast, MergeLibraryNode
from dace.sdfg import utils

from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.maps import read_map
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import (
    MapStatement,
    ProductStatement,
    Statement,
    read_broadcasting,
    read_copy,
    read_transpose,
)
from sdfg_mma.graph.scopes import is_view, root_of_access
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.fused import FusedProduct, GroupedProduct
from sdfg_mma.product.reading import is_ours, is_product, read_contraction
from sdfg_mma.product.temporaries import Widening, widening_of
from sdfg_mma.product.tensor import Tensor


class Flow:
    """`graph` holds statements, access nodes and the nodes that are neither. A map counts as its entry."""

    def __init__(self, scope: Scope, varying: Collection[str] = ()) -> None:
        self.varying = set(varying)  # the symbols that differ between the iterations of a body
        self.scope, self.state, self.uses, self.graph = scope, scope.state, scope.uses, nx.DiGraph()
        self.unread: dict[nodes.Node, str] = {}  # maps that are no statements, and why
        self.unread_copies: list[Any] = []
        self.dropped: dict[nodes.AccessNode, ProductStatement] = {}  # with the product that they vanished into
        self.removed: list[Statement] = []
        self._widenings: list[Widening] = []
        self._heads: dict[Any, Any] = {}
        products = [product for node in scope.children if (product := self._read_product(node))]
        for statement in (*products, *(self._read_others() if products else ())):
            self._heads |= dict.fromkeys((*statement.nodes, *statement.copies), statement)
            self.connect(statement)
        if products:
            self._add_other_edges()
        self._depth: dict[Any, int] = {}
        for node in nx.topological_sort(self.graph):
            self._depth[node] = 1 + max((self._depth[before] for before in self.graph.pred[node]), default=0)
        self.products = sorted(products, key=self._depth.__getitem__)

    # ---- reading

    def _read_product(self, node: nodes.Node) -> ProductStatement | None:
        if not (is_product(node) and is_ours(node)) or isinstance(node, GroupedProduct):
            return None
        try:
            work = _without_unit_indices(read_contraction(self.state, node, self.scope.declared))
            widening = work.addend is None and widening_of(self.state, node, Arithmetic.of(work).sums, self.uses)
            if widening:
                self.scope.widened |= dict.fromkeys(widening.carriers, widening.wide)
                self._widenings.append(widening)
            work = work.mapped(lambda tensor: self.scope.past_views(self.scope.checked(tensor)))
            if isinstance(work.y.desc, data.View) and work.y.dtype != self.scope.dtype(work.y.name):
                raise Unfusable("its result is converted through a view")
            if work.addend and work.addend.access is work.y.access:
                if self.scope.is_body:
                    raise Unfusable("iterations may add to its result concurrently")
                work = dataclasses.replace(work, addend=self.scope.read_again(work.addend))
        except MmaError:
            return None
        work = work.noting(remark=widening.remark) if widening else work
        return ProductStatement(label=node.label, nodes=[node], work=work, changed=bool(widening))

    def _read_others(self) -> list[MapStatement]:
        found, scope, state = [], self.scope, self.state
        for node in scope.children:
            try:
                if isinstance(node, nodes.MapEntry):
                    found.append(read_map(scope, node))
                elif isinstance(node, Transpose | TensorTranspose):
                    found.append(read_transpose(scope, node))
                elif isinstance(node, MergeLibraryNode | Broadcast):
                    found.append(read_broadcasting(scope, node))
            except MmaError as refusal:
                self.unread[node] = str(refusal)
        for edge in filter(self._is_copy, {e: None for node in scope.children for e in state.all_edges(node)}):
            try:
                found.append(read_copy(scope, edge))
            except MmaError:
                self.unread_copies.append(edge)
        return found

    def _is_copy(self, edge: Any) -> bool:
        borders = self.scope.entries[-1:] + self.scope.exits[-1:]
        ends = [end for end in (edge.src, edge.dst) if end not in borders]
        if edge.data.is_empty() or not all(isinstance(end, nodes.AccessNode) for end in ends):
            return False
        return not any(is_view(self.state, end) and utils.get_view_edge(self.state, end) is edge for end in ends)

    def _add_other_edges(self) -> None:
        children = self.scope.children
        for node in children:
            head = self._heads.get(node, node)
            self.graph.add_node(head)
            for edge in self.state.out_edges(self.scope.exit_of(node) if isinstance(node, nodes.EntryNode) else node):
                after = self._heads.get(edge.dst, edge.dst)
                is_read = edge in self._heads or isinstance(head, Statement) or isinstance(after, Statement)
                if edge.dst in children and (edge.data.is_empty() or not is_read):
                    self.graph.add_edge(head, after, orders=edge.data.is_empty())
        # Statements see past the views that they can.
        views = [node for node in children if is_view(self.state, node)]
        while idle := [view for view in views if view in self.graph and self._leads_nowhere(view)]:
            self.graph.remove_nodes_from(idle)

    def _leads_nowhere(self, view: nodes.AccessNode) -> bool:
        link = utils.get_view_edge(self.state, view)
        return link is not None and not (self.graph.succ if link.dst is view else self.graph.pred)[view]

    # ---- questions

    def is_before(self, first: Any, second: Any) -> bool:
        """Whether a path leads from one to the other. Depths bound the search."""
        pending, seen = [second], {second}
        while pending:
            node = pending.pop()
            if node is first:
                return True
            earlier = [
                one for one in self.graph.pred[node] if one not in seen and self._depth[one] >= self._depth[first]
            ]
            seen.update(earlier)
            pending += earlier
        return False

    @functools.cached_property
    def _written(self) -> dict[Any, list[nodes.AccessNode]]:
        """By the container that owns their memory."""
        found = collections.defaultdict(list)
        for access in (node for node in self.graph if isinstance(node, nodes.AccessNode) and node in self.state.nx):
            is_read_view = is_view(self.state, access) and any(self.state.in_edges_by_connector(access, "views"))
            if self.graph.pred[access] and not is_read_view:
                found[root_of_access(self.state, access)].append(access)
        return found

    def is_private(self, access: nodes.AccessNode) -> bool:
        """Whether no other node can see its values."""
        others = (one for one in self.uses.accesses[access.data] if one is not access and one not in self.dropped)
        return self.uses.is_temporary(access.data) and next(others, None) is None

    def producer_of(self, tensor: Tensor, reader: Statement) -> MapStatement | None:
        """The statement whose only job is to fill this temporary."""
        before = list(self.graph.pred[tensor.access])
        if len(before) != 1 or not isinstance(producer := before[0], MapStatement):
            return None
        # An order that only ties it to the reader holds once the two are one.
        ordered = {one for one in self.graph.succ[producer] if one not in (tensor.access, reader)}
        is_simple = len(producer.results) == 1 and not (producer.sums or ordered)
        waits = any(orders for _, _, orders in self.graph.in_edges(producer, "orders"))
        is_simple = is_simple and (not waits or len(self.graph.succ[tensor.access]) == 1)
        is_simple = is_simple and sorted(filter(None, producer.results[0].indices)) == sorted(producer.extents)
        return producer if is_simple and self.is_private(tensor.access) else None

    def check_unchanged(self, source: Tensor, until: Statement) -> None:
        """Raises Unfusable unless a later statement would find the same values."""
        root = source.root[0].arrays[source.root[1]]
        if isinstance(root, data.Reference) or getattr(root, "may_alias", False):
            raise Unfusable(f"{source.name} may share its memory")
        for written in (access for access in self._written[source.root] if access in self.graph):
            if not (self.is_before(written, source.access) or self.is_before(until, written)):
                raise Unfusable(f"{source.name} may change before the product reads it")

    # ---- changes

    def connect(self, statement: Any) -> None:
        self.graph.add_edges_from((source.access, statement) for source in statement.sources)
        self.graph.add_edges_from((statement, result.access) for result in statement.results)

    def update(self, product: ProductStatement, work: Contraction, absorbed: MapStatement | None = None) -> None:
        """Gives a product new work. Where nothing else reads them, the results that it no longer has vanish."""
        graph, before = self.graph, {tensor.access for tensor in product.work.tensors.values()}
        product.work, product.changed = work, True
        if absorbed:
            for earlier, _, kind in graph.in_edges(absorbed, data=True):
                if earlier is not product and earlier not in graph.succ[product]:
                    graph.add_edge(earlier, product, **kind)
            graph.add_edges_from((product, later, kind) for _, later, kind in graph.out_edges(absorbed, data=True))
            before |= {tensor.access for tensor in (*absorbed.sources, *absorbed.results)}
            self.remove(absorbed, product)
        self.connect(product)
        for access in before - {tensor.access for tensor in work.tensors.values()}:
            if graph.has_edge(product, access):
                self.drop(access, product)
            elif graph.has_edge(access, product) and not graph.edges[access, product].get("orders"):
                graph.remove_edge(access, product)
        self._deepen(product)

    def remove(self, statement: Statement, into: ProductStatement) -> None:
        for earlier, _, orders in self.graph.in_edges(statement, "orders"):
            if orders and earlier is not into and earlier not in self.graph.succ[into]:
                self.graph.add_edge(earlier, into, orders=True)
        self.graph.remove_node(statement)
        self.removed.append(statement)
        self._heads |= dict.fromkeys(statement.nodes, into)

    def drop(self, access: nodes.AccessNode, into: ProductStatement) -> None:
        self.graph.remove_node(access)
        self.dropped[access] = into

    def _deepen(self, start: Any) -> None:
        pending = [start]
        while pending:
            node = pending.pop()
            depth = 1 + max((self._depth.setdefault(before, 0) for before in self.graph.pred[node]), default=0)
            if depth > self._depth.get(node, 0) or node is start:
                self._depth[node] = max(depth, self._depth.get(node, 0))
                pending += self.graph.succ[node]

    def commit(self) -> dict[ProductStatement, nodes.Node]:
        """Makes the graph say what the statements do. Returns each product's node."""
        state, changed = self.state, [product for product in self.products if product.changed]
        for widening in self._widenings:
            widening.apply(self.uses)
        old = {node: None for statement in (*changed, *self.removed) for node in statement.nodes}
        edges = {edge: None for node in (*old, *self.dropped) if node in state.nx for edge in state.all_edges(node)}
        copies = [edge for statement in self.removed for edge in statement.copies]
        new: dict[Any, nodes.Node] = {product: FusedProduct.add(state, product.work) for product in changed}
        for product, node in new.items():
            node.instrument = product.nodes[0].instrument
            self.uses.note(state, [tensor.access for tensor in product.work.tensors.values()])
        for edge in (edge for edge in edges if edge.data.is_empty()):
            ends = [new.get(self.dropped.get(end) or self._heads.get(end), end) for end in (edge.src, edge.dst)]
            if ends[0] is not ends[1] and not state.edges_between(*ends) and not state.edges_between(*ends[::-1]):
                state.add_nedge(*ends, dace.Memlet())
        for edge in copies:
            state.remove_edge(edge)
        self.uses.remove(state, [*old, *self.dropped])
        self._remove_idle([end for edge in (*edges, *copies) for end in (edge.src, edge.dst)])
        return {product: new.get(product, product.nodes[0]) for product in self.products}

    def _remove_idle(self, candidates: list[nodes.Node]) -> None:
        state = self.state
        while candidates:
            if isinstance(node := candidates.pop(), nodes.AccessNode) and node in state.nx:
                is_idle_view = is_view(self.state, node) and node not in self.graph
                if is_idle_view or not state.degree(node):
                    candidates += [*state.predecessors(node), *state.successors(node)]
                    self.uses.remove(state, [node])


def _without_unit_indices(work: Contraction) -> Contraction:
    """Every index that is left has a counterpart in a map over the result."""
    tensors = work.tensors.values()
    units = {index for tensor in tensors for index in tensor.own_indices if tensor.extent(index) == 1}
    if any(tensor.extent(index) != 1 for tensor in tensors for index in units & set(tensor.own_indices)):
        raise Unfusable("its extents may differ")
    return work.mapped(lambda tensor: tensor.without(units))
