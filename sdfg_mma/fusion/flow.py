"""The statements of one scope and their order. Fusion works on this, and the graph changes only when it is done."""

import collections
import functools
from collections.abc import Collection
from typing import Any

import networkx as nx
from dace import data, nodes
from dace.sdfg import utils

from sdfg_mma.fusion.placement import Placement
from sdfg_mma.fusion.reading import Reading
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import MapStatement, ProductStatement, Statement
from sdfg_mma.graph.edits import add_order
from sdfg_mma.graph.scopes import is_view, root_of_access
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor


class Flow:
    """`graph` holds statements, access nodes and the nodes that are neither. A map counts as its entry."""

    def __init__(
        self,
        scope: Scope,
        varying: Collection[str] = (),
        placement: Placement | None = None,
        *,
        only_reductions: bool = False,
    ) -> None:
        """Without a placement, maps only ever move into products."""
        self.varying = set(varying)  # the symbols that differ between the iterations of a body
        self.scope, self.state, self.uses, self.graph = scope, scope.state, scope.uses, nx.DiGraph()
        self.dropped: dict[nodes.AccessNode, Statement] = {}  # with the statement that they vanished into
        self.removed: dict[Statement, Statement] = {}  # likewise
        reading = Reading(scope, placement, only_reductions=only_reductions)
        self.unread, self.unread_copies, self._widenings = reading.unread, reading.unread_copies, reading.widenings
        self._on_gpu, self._heads = reading.on_gpu, dict[Any, Any]()
        for statement in reading.statements:
            self._heads |= dict.fromkeys((*statement.nodes, *statement.copies), statement)
            self.connect(statement)
        sources = (source for statement in reading.statements for source in statement.sources)
        self._read_again = {source.name for source in sources if source.access not in self.state.nx}
        if reading.statements or placement:
            self._add_other_edges()
        self._depth: dict[Any, int] = {}
        for node in nx.topological_sort(self.graph):
            self._depth[node] = 1 + max((self._depth[before] for before in self.graph.pred[node]), default=0)
        self.products = sorted((one for one in reading.statements if isinstance(one, ProductStatement)), key=self.depth)

    def _add_other_edges(self) -> None:
        children = self.scope.children
        for node in children:
            head = self._heads.get(node, node)
            self.graph.add_node(head)
            for edge in self.state.out_edges(self.scope.exit_of(node) if isinstance(node, nodes.EntryNode) else node):
                after = self._heads.get(edge.dst, edge.dst)
                is_read = edge in self._heads or isinstance(head, Statement) or isinstance(after, Statement)
                if edge.dst in children and (edge.data.is_empty() or not is_read):
                    earlier = self._stood_in_for(head) if edge.data.is_empty() else head
                    self.graph.add_edge(earlier, after, orders=edge.data.is_empty())
        # Statements see past the views that they can.
        views = [node for node in children if is_view(self.state, node)]
        while idle := [view for view in views if view in self.graph and self._leads_nowhere(view)]:
            self.graph.remove_nodes_from(idle)

    def _stood_in_for(self, node: Any) -> Any:
        """What waits for a result waits for the statement that writes it, and is no reason to write it."""
        is_result = isinstance(node, nodes.AccessNode) and self.state.in_degree(node) == 1
        writers = list(self.graph.pred[node]) if is_result else []
        return writers[0] if len(writers) == 1 and isinstance(writers[0], Statement) else node

    def _leads_nowhere(self, view: nodes.AccessNode) -> bool:
        link = utils.get_view_edge(self.state, view)
        return link is not None and not (self.graph.succ if link.dst is view else self.graph.pred)[view]

    # ---- questions

    @property
    def maps(self) -> list[MapStatement]:
        """Those that may become kernels of ours, in an order in which they can run."""
        return sorted((one for one in self._on_gpu if one in self.graph), key=self.depth)

    def may_merge(self, node: Any) -> bool:
        return node in self._on_gpu

    def depth(self, node: Any) -> int:
        return self._depth[node]

    def is_same_version(self, one: Tensor, other: Tensor) -> bool:
        """Whether nothing is written between two loads."""
        return one.access is other.access or not any(self.graph.pred.get(own.access) for own in (one, other))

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
        return (
            self.uses.is_temporary(access.data) and access.data not in self._read_again and next(others, None) is None
        )

    def producer_of(self, tensor: Tensor, reader: Statement) -> MapStatement | None:
        """The statement whose only job is to fill this temporary."""
        before = list(self.graph.pred[tensor.access])
        if len(before) != 1 or not isinstance(producer := before[0], MapStatement):
            return None
        is_needed_first = any(self.is_before(later, reader) for later in self.waiting_for(producer, reader))
        is_simple = len(producer.results) == 1 and not (is_needed_first or producer.program.reductions)
        waits = any(orders for _, _, orders in self.graph.in_edges(producer, "orders"))
        is_simple = is_simple and (not waits or len(self.graph.succ[tensor.access]) == 1)
        is_simple = is_simple and sorted(producer.results[0].own_indices) == sorted(producer.extents)
        return producer if is_simple and self.is_private(tensor.access) else None

    def waiting_for(self, statement: Statement, other: Statement) -> list[Any]:
        """An order that only ties it to the other holds once the two are one."""
        return [
            later for _, later, orders in self.graph.out_edges(statement, "orders") if orders and later is not other
        ]

    def check_unchanged(
        self, source: Tensor, until: Statement, vanishing: Statement | None, overlooking: Any = None
    ) -> None:
        """Raises Unfusable unless a later statement would find the same values, once another has vanished into it."""
        later = [until, *(self.waiting_for(vanishing, until) if vanishing else ())]
        root = source.root[0].arrays[source.root[1]]
        if isinstance(root, data.Reference) or getattr(root, "may_alias", False):
            raise Unfusable(f"{source.name} may share its memory")
        for written in (access for access in self._written[source.root] if access in self.graph):
            if written is not overlooking and not (
                self.is_before(written, source.access) or any(self.is_before(one, written) for one in later)
            ):
                raise Unfusable(f"{source.name} may change before the product reads it")

    def may_unite(self, members: Collection[Statement], *, only_writers: bool = True) -> bool:
        """Whether nothing else has to run between any two. `only_writers`: or write a part of a last result."""
        own = {result.access for member in members for result in member.results}
        read = (
            own if only_writers else {access for access in own if not set(members).isdisjoint(self.graph.succ[access])}
        )
        if any(set(self.graph.pred[access]) - set(members) for access in read):
            return False
        outside = {earlier for member in members for earlier in self.graph.pred[member]} - own - set(members)
        return not any(self.is_before(member, earlier) for member in members for earlier in outside)

    # ---- changes

    def unite(self, members: Collection[Statement], whole: Statement) -> None:
        """One statement, which may be among them, takes their place. The results that it does not have vanish."""
        graph, own = (
            self.graph,
            {
                result
                for member in members
                for result in self.graph.succ[member]
                if not self.graph.edges[member, result].get("orders")
            },
        )
        inside = {*members, *own}
        earlier = {one for member in members for one, _, orders in graph.in_edges(member, "orders") if orders} - inside
        later = {one for member in members for one in self.waiting_for(member, whole)} - inside
        graph.remove_nodes_from(members)
        self.removed |= {member: whole for member in members if member is not whole}
        self.products = [one for one in self.products if one not in self.removed]
        for access in own - {result.access for result in whole.results}:
            later |= set(graph.succ[access])
            self.drop(access, whole)
        graph.add_edges_from([*((one, whole) for one in earlier), *((whole, one) for one in later)], orders=True)
        whole.changed = True
        self.connect(whole)
        self._deepen(whole)

    def connect(self, statement: Statement) -> None:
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
        self._settle(product, before)

    def merge(self, first: MapStatement, second: MapStatement, nest: Nest) -> None:
        """The second takes in the first, and gets this work."""
        graph, own = self.graph, {result.access for result in first.results}
        before = own | {source.access for source in (*first.sources, *second.sources)}
        graph.remove_edges_from([(access, second) for access in own])
        graph.add_edges_from([(earlier, second, kind) for earlier, _, kind in graph.in_edges(first, data=True)])
        graph.add_edges_from(
            [(second, later, kind) for _, later, kind in graph.out_edges(first, data=True) if later is not second]
        )
        self.remove(first, second)
        self._rewrite(second, nest, before)

    def divide(self, product: ProductStatement, work: Contraction, consumer: MapStatement, rest: Nest) -> None:
        """A product takes over the first part of a consumer's work."""
        before = {source.access for source in consumer.sources}
        self.graph.remove_edges_from([(result.access, consumer) for result in product.results])
        self.update(product, work)
        self._rewrite(consumer, rest, before & self.graph.nodes.keys())

    def _rewrite(self, statement: MapStatement, nest: Nest, before: set[nodes.AccessNode]) -> None:
        statement.program, statement.extents, statement.fused = nest.program, nest.extents, nest.fused
        statement.label, statement.changed = nest.label, True
        self._settle(statement, before)

    def _settle(self, statement: Statement, before: set[nodes.AccessNode]) -> None:
        """Connects it anew. Of the access nodes that it no longer uses, those that it wrote vanish."""
        graph = self.graph
        self.connect(statement)
        for access in before - {tensor.access for tensor in (*statement.sources, *statement.results)}:
            if graph.has_edge(statement, access):
                self.drop(access, statement)
            elif graph.has_edge(access, statement) and not graph.edges[access, statement].get("orders"):
                graph.remove_edge(access, statement)
        self._deepen(statement)

    def remove(self, statement: Statement, into: Statement) -> None:
        for earlier, _, orders in self.graph.in_edges(statement, "orders"):
            if orders and earlier is not into and earlier not in self.graph.succ[into]:
                self.graph.add_edge(earlier, into, orders=True)
        self.graph.add_edges_from([(into, later) for later in self.waiting_for(statement, into)], orders=True)
        self.graph.remove_node(statement)
        self.removed[statement] = into

    def drop(self, access: nodes.AccessNode, into: Statement) -> None:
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

    def commit(self) -> dict[Statement, Any]:
        """Makes the graph say what the statements do. Returns the node of each; of a copy, the edge."""
        state = self.state
        statements = sorted((one for one in self.graph if isinstance(one, Statement)), key=self.depth)
        changed = [statement for statement in statements if statement.changed]
        for widening in self._widenings:
            widening.apply(self.uses)
        old = {node: None for statement in (*changed, *self.removed) for node in statement.nodes}
        edges = {edge: None for node in (*old, *self.dropped) if node in state.nx for edge in state.all_edges(node)}
        copies = [edge for statement in (*changed, *self.removed) for edge in statement.copies]
        new: dict[Any, nodes.Node] = {statement: statement.add_to(state) for statement in changed}
        for statement in changed:
            self.uses.note(state, [tensor.access for tensor in (*statement.sources, *statement.results)])
        heirs = self._heirs()
        for edge in (edge for edge in edges if edge.data.is_empty()):
            owners = (self.dropped.get(end) or self._heads.get(end) for end in (edge.src, edge.dst))
            first, second = (
                new.get(heirs.get(owner, owner), end) for owner, end in zip(owners, (edge.src, edge.dst), strict=True)
            )
            if first is not second and not state.nx.has_edge(first, second) and not state.nx.has_edge(second, first):
                add_order(state, first, second)
        for edge in copies:
            state.remove_edge(edge)
        self.uses.remove(state, [*old, *self.dropped])
        self._remove_idle([end for edge in (*edges, *copies) for end in (edge.src, edge.dst)])
        return {one: new.get(one) or (one.nodes or one.copies)[0] for one in statements}

    def _heirs(self) -> dict[Any, Statement]:
        """Where each removed statement has ended up."""
        heirs: dict[Any, Statement] = {}
        for statement, into in reversed(self.removed.items()):
            heirs[statement] = heirs.get(into, into)
        return heirs

    def _remove_idle(self, candidates: list[nodes.Node]) -> None:
        state = self.state
        while candidates:
            if isinstance(node := candidates.pop(), nodes.AccessNode) and node in state.nx:
                is_idle_view = is_view(self.state, node) and node not in self.graph
                if is_idle_view or not state.degree(node):
                    candidates += [*state.predecessors(node), *state.successors(node)]
                    self.uses.remove(state, [node])
