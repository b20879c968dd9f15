"""Joining states that DaCe keeps apart, so that a product and its consumers meet in one.

DaCe's own state fusion gives up where a later state overwrites what an earlier one reads. Empty edges keep that order.
"""

import collections
from collections.abc import Callable
from typing import Any

import dace
import networkx as nx
from dace import data, nodes

from sdfg_mma.codegen.guards import has_side_effects
from sdfg_mma.graph.scopes import past_views, root_of_access
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.fused import FusedNode
from sdfg_mma.product.reading import is_product


def join_readers(sdfg: dace.SDFG, uses: Uses) -> None:
    """Each state with a product takes in those that follow it, as long as they read what it has written."""
    for state in list(sdfg.states()):
        if any(map(is_product, state.nodes())):
            _join(state, uses, _is_plain, only_readers=True)


def join_all(state: dace.SDFGState, uses: Uses, is_wanted: Callable[[dace.SDFGState], bool] = lambda _: True) -> bool:
    """The state takes in all that follow it, as far as it can. Returns whether there were any."""
    return _join(state, uses, lambda one: _is_plain(one) and is_wanted(one), only_readers=False)


def _join(state: dace.SDFGState, uses: Uses, may_join: Callable[[dace.SDFGState], bool], *, only_readers: bool) -> bool:
    if (first := next_state(state)) is None or not may_join(state):
        return False
    joined = _Joined(state)
    while (later := next_state(state)) is not None and may_join(later) and joined.take(later, only_readers):
        for access in later.data_nodes():
            uses.forget(access)
        uses.note(state, [access for access in later.data_nodes() if access in state.nx])
        later.remove_nodes_from(later.nodes())
        replace_block(later, state)
    return later is not first


def replace_block(old: Any, new: dace.SDFGState) -> None:
    """The new state leads on to whatever the old block did."""
    region = old.parent_graph
    start = new if region.start_block is old else region.start_block
    for edge in region.out_edges(old):
        region.add_edge(new, edge.dst, edge.data)
    region.remove_node(old)
    region.start_block = region.node_id(start)


def next_state(state: dace.SDFGState) -> Any:
    """The state that always follows, and follows nothing else; None if there is none."""
    region = state.parent_graph
    edge, *others = region.out_edges(state) or [None]
    if others or edge is None or edge.data.assignments or not edge.data.is_unconditional():
        return None
    is_only_way_in = region.in_degree(edge.dst) == 1 and edge.dst is not region.start_block
    return edge.dst if isinstance(edge.dst, dace.SDFGState) and is_only_way_in else None


def _is_plain(state: dace.SDFGState) -> bool:
    """Whether memlets tell all that its nodes do."""
    for node in state.nodes():
        if isinstance(node, nodes.AccessNode):
            desc = state.sdfg.arrays.get(node.data)
            is_array = type(desc) in (data.Array, data.Scalar, data.ArrayView)
            if not is_array or node.setzero or getattr(desc, "may_alias", False) or _is_hidden(state, node):
                return False
        elif isinstance(node, nodes.NestedSDFG | nodes.ConsumeEntry) or (
            isinstance(node, nodes.CodeNode) and has_side_effects(state.sdfg, node)
        ):
            return False
    return state.instrument == dace.InstrumentationType.No_Instrumentation


def _is_hidden(state: dace.SDFGState, access: nodes.AccessNode) -> bool:
    """Whether it is a view that is both written and read, which hides from its container's node who uses that."""
    return (
        isinstance(access.desc(state.sdfg), data.View)
        and state.degree(access) > 2
        and any(state.out_edges_by_connector(access, "views"))
    )


class _Joined:
    def __init__(self, state: dace.SDFGState) -> None:
        self.state = state
        self._written: dict[Any, list[nodes.AccessNode]] = {}  # by memory: the last writes
        self._readers: dict[Any, list[nodes.Node]] = collections.defaultdict(list)  # where the reads since then end
        self._note(state, _accesses(state))

    def take(self, later: dace.SDFGState, only_readers: bool) -> bool:
        """Copies a state's nodes and edges in, unless they cannot be ordered."""
        accesses, same, order = _accesses(later), {}, list[tuple[nodes.Node, nodes.Node]]()
        for access, root in accesses.items():
            written = self._written.get(root, [])
            if not later.in_degree(access):
                if len(written) == 1 and written[0].data == access.data:
                    same[access] = written[0]
                else:
                    order += [(one, access) for one in written]
        for access, root in accesses.items():
            for writer in past_views(later, access, later.predecessors) if _is_written(later, access) else ():
                for earlier in (*self._written.get(root, []), *self._readers[root]):
                    if (waiting := self._waiting_for(earlier, later, later.entry_node(writer) or writer, same)) is None:
                        return False
                    order += [(earlier, one) for one in waiting]
        if self.state.sdfg.parent is not None and any(isinstance(end, nodes.Tasklet) for ends in order for end in ends):
            return False  # only in the outermost graph does `offload` keep such edges from DaCe
        if only_readers and not same:
            return False
        self.state.add_nodes_from([node for node in later.nodes() if node not in same])
        for edge in later.edges():
            self.state.add_edge(same.get(edge.src, edge.src), edge.src_conn, edge.dst, edge.dst_conn, edge.data)
        for ends in order:
            if not self.state.nx.has_edge(*ends):
                self.state.add_nedge(*ends, dace.Memlet())
        self._note(later, accesses)
        return True

    def _waiting_for(
        self, earlier: nodes.Node, later: dace.SDFGState, writer: nodes.Node, same: dict[Any, Any]
    ) -> list[nodes.Node] | None:
        """Which nodes must wait, so that a writer does; None if none can.

        A copy has no node to wait with, and library nodes count their edges, so what they depend on stands in.
        """
        if isinstance(writer, nodes.MapEntry | nodes.Tasklet | FusedNode):
            return [writer]
        before, graph = [node for _, node in nx.bfs_edges(later.nx, writer, reverse=True)], self.state.nx
        sources = [same[node] for node in (writer, *before) if node in same]
        if any(nx.has_path(graph, earlier, source) for source in sources):
            return []
        for node in (node for node in before if isinstance(node, nodes.MapExit | nodes.Tasklet)):
            return [later.entry_node(node) or node]
        exits = (node for source in sources for node in graph.pred[source] if isinstance(node, nodes.MapExit))
        for entry in (entry for entry in map(self.state.entry_node, exits) if not nx.has_path(graph, entry, earlier)):
            self.state.add_nedge(earlier, entry, dace.Memlet())  # at once, since the next answer depends on it
            return []
        return None

    def _note(self, state: dace.SDFGState, accesses: dict[nodes.AccessNode, Any]) -> None:
        writes = collections.defaultdict(list)
        for access, root in accesses.items():
            if _is_written(state, access):
                writes[root].append(access)
        self._written |= writes
        for root in writes:
            self._readers[root] = []
        for access, root in accesses.items():
            for reader in past_views(state, access, state.successors):
                if isinstance(reader, nodes.LibraryNode):
                    self._readers[root] += past_views(state, reader, state.successors)
                else:
                    self._readers[root].append(
                        state.exit_node(reader) if isinstance(reader, nodes.MapEntry) else reader
                    )


def _accesses(state: dace.SDFGState) -> dict[nodes.AccessNode, Any]:
    """Those at the top that are no views, each with its memory."""
    top = (node for node in state.scope_children()[None] if isinstance(node, nodes.AccessNode))
    return {node: root_of_access(state, node) for node in top if not isinstance(node.desc(state.sdfg), data.View)}


def _is_written(state: dace.SDFGState, access: nodes.AccessNode) -> bool:
    return any(not edge.data.is_empty() for edge in state.in_edges(access))
