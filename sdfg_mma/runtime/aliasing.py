"""Arguments that share memory. Copying the one that is read gives NumPy's result if all its reads come first."""

import itertools
from typing import Any

import dace
import networkx as nx
from dace import nodes
from dace.transformation.passes.analysis import ControlFlowBlockReachability

from sdfg_mma.graph.scopes import past_views, root_container
from sdfg_mma.nodes.headings import Heading


def reads_come_first(sdfg: dace.SDFG, read: str, written: str) -> bool:
    """Whether no statement reads one container after another statement has written the other."""
    reachable = ControlFlowBlockReachability().apply_pass(sdfg, {})
    accesses = [(state, access) for state in sdfg.states() for access in state.data_nodes()]
    reads = [(state, access) for state, access in accesses if access.data == read]
    writes = [(state, access) for state, access in accesses if access.data == written and state.in_degree(access)]
    return not any(
        other in reachable[state.parent_graph.cfg_id][state]
        or (other is state and not _precedes(state, source, target))
        for state, target in writes
        for other, source in reads
    )


def _precedes(state: dace.SDFGState, source: nodes.AccessNode, target: nodes.AccessNode) -> bool:
    if state.entry_node(source) or state.entry_node(target):
        return False
    writers = {state.entry_node(node) or node for node in past_views(state, target, state.predecessors)}
    return all(
        nx.has_path(state.nx, reader, target)
        and (reader not in writers or _reads_first(state, reader, source.data, target.data))
        for reader in past_views(state, source, state.successors)
    )


def _reads_first(state: dace.SDFGState, node: nodes.Node, read: str, written: str) -> bool:
    """For a node that does both."""
    if isinstance(node, nodes.NestedSDFG):
        sources = {edge.dst_conn for edge in state.in_edges(node) if _leads_to(state, edge, read)}
        targets = {edge.src_conn for edge in state.out_edges(node) if _leads_to(state, edge, written)}
        checks = {one: at.sdfg for one, at in node.sdfg.all_nodes_recursive() if isinstance(one, Heading)}
        if node.no_inline and list(checks.values()) == [node.sdfg]:  # a product is one statement
            return sources.isdisjoint(name for check in checks for name in check.late_reads.split())
        return all(reads_come_first(node.sdfg, *pair) for pair in itertools.product(sources, targets))
    if isinstance(node, nodes.MapEntry):
        inside = state.scope_subgraph(node, False, False).nodes()
        return node.map.schedule != dace.ScheduleType.Sequential and [type(one) for one in inside] == [nodes.Tasklet]
    return True


def _leads_to(state: dace.SDFGState, edge: Any, name: str) -> bool:
    return not edge.data.is_empty() and root_container(state, edge)[1] == name
