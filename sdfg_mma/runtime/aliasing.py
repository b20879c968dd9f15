"""Arguments that share memory. Copying the one that is read gives NumPy's result if all its reads come first."""

import dace
import networkx as nx
from dace import nodes
from dace.transformation.passes.analysis import ControlFlowBlockReachability

from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.product.scopes import past_views, root_container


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
        nx.has_path(state.nx, reader, target) and (reader not in writers or _is_one_statement(state, reader, source))
        for reader in past_views(state, source, state.successors)
    )


def _is_one_statement(state: dace.SDFGState, node: nodes.Node, source: nodes.AccessNode) -> bool:
    if isinstance(node, nodes.NestedSDFG):
        checks = [inner for inner, _ in node.sdfg.all_nodes_recursive() if isinstance(inner, ProductCheck)]
        late = {name for check in checks for name in check.late_reads.split()}
        edges = (edge for edge in state.in_edges(node) if edge.dst_conn in late)
        is_late = any(root_container(state, edge)[1] == source.data for edge in edges)
        return node.no_inline and {as_identifier(check.subject) for check in checks} == {node.label} and not is_late
    if isinstance(node, nodes.MapEntry):
        inside = state.scope_subgraph(node, False, False).nodes()
        return node.map.schedule != dace.ScheduleType.Sequential and [type(one) for one in inside] == [nodes.Tasklet]
    return True
