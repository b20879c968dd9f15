"""Walking outwards from a node, through maps and nested graphs."""

from collections.abc import Callable, Iterator
from typing import Any

import dace
import networkx as nx
import sympy
from dace import nodes, subsets
from dace.sdfg import utils
from dace.sdfg.analysis.cfg import blockorder_topological_sort
from dace.sdfg.state import LoopRegion

from sdfg_mma.graph.extents import exact, substitute


def enclosing_nodes(state: dace.SDFGState, node: nodes.Node) -> Iterator[tuple[dace.SDFGState, nodes.Node]]:
    """The scope entries and nested-SDFG nodes around a node, innermost first, each with its state."""
    while True:
        if (entry := state.entry_node(node)) is not None:
            node = entry
        elif state.sdfg.parent is not None:
            state, node = state.sdfg.parent, state.sdfg.parent_nsdfg_node
        else:
            return
        yield state, node


def enclosing_maps(state: dace.SDFGState, node: nodes.Node) -> list[nodes.MapEntry]:
    return [outer for _, outer in enclosing_nodes(state, node) if isinstance(outer, nodes.MapEntry)]


def enclosing_map(state: dace.SDFGState, node: nodes.Node, schedule: dace.ScheduleType) -> nodes.MapEntry | None:
    return next((entry for entry in enclosing_maps(state, node) if entry.map.schedule == schedule), None)


def in_kernel(state: dace.SDFGState, node: nodes.Node) -> bool:
    return enclosing_map(state, node, dace.ScheduleType.GPU_Device) is not None


def loops_around(block: Any) -> list[LoopRegion]:
    """Within its own graph, the outermost first."""
    if (outer := block.parent_graph) is None or isinstance(outer, dace.SDFG):
        return []
    return [*loops_around(outer), *([outer] if isinstance(outer, LoopRegion) else [])]


def states_in_order(sdfg: dace.SDFG) -> list[dace.SDFGState]:
    """As the program's text has them, less those that nothing leads to."""
    blocks = blockorder_topological_sort(sdfg) if sdfg.nodes() else ()
    return [block for block in blocks if isinstance(block, dace.SDFGState)]


def nodes_in_order(state: dace.SDFGState) -> Iterator[nodes.Node]:
    """By their data flow and their source lines."""

    def line(node: nodes.Node) -> int:
        return int(node.debuginfo.start_line or 0) if isinstance(node, nodes.CodeNode) and node.debuginfo else -1

    return iter(nx.lexicographical_topological_sort(state.nx, key=line))


def in_program_order(sdfg: dace.SDFG) -> Iterator[tuple[dace.SDFGState, nodes.CodeNode]]:
    """All library nodes and tasklets."""
    for state in sdfg.states():
        for node in nodes_in_order(state):
            if isinstance(node, nodes.NestedSDFG):
                yield from in_program_order(node.sdfg)
            elif isinstance(node, nodes.CodeNode):
                yield state, node


def copy_ends(state: dace.SDFGState, node: nodes.Node) -> list[tuple[nodes.AccessNode, nodes.AccessNode]]:
    """Of each copy into this node."""
    edges = state.in_edges(node) if isinstance(node, nodes.AccessNode) else []
    paths = (state.memlet_path(edge) for edge in edges if edge.data.data and edge.dst_conn not in ("views", "set"))
    return [
        (path[0].src, node)
        for path in paths
        if isinstance(path[0].src, nodes.AccessNode) and path[0].src_conn != "views"
    ]


def in_outermost_symbols(sdfg: dace.SDFG, value: Any) -> sympy.Expr | None:
    """A nested graph's expression in the symbols that the whole program is called with, if it depends on no others."""
    expression = exact(value)
    while {symbol.name for symbol in expression.free_symbols} <= sdfg.free_symbols | sdfg.constants.keys():
        expression = substitute(expression, sdfg.constants)
        if sdfg.parent_nsdfg_node is None:
            return expression
        expression, sdfg = substitute(expression, sdfg.parent_nsdfg_node.symbol_mapping), sdfg.parent_sdfg
    return None


def is_view(state: dace.SDFGState, node: Any) -> bool:
    return isinstance(node, nodes.AccessNode) and isinstance(state.sdfg.arrays.get(node.data), dace.data.View)


def subset_in(access: nodes.AccessNode, edge: Any) -> subsets.Range | None:
    """What an edge covers of the container at one of its ends; None may stand for all of it."""
    return edge.data.subset if edge.data.data == access.data else edge.data.other_subset


def past_views(state: dace.SDFGState, node: nodes.Node, neighbours: Callable[[Any], Any]) -> Iterator[nodes.Node]:
    for other in neighbours(node):
        yield from past_views(state, other, neighbours) if is_view(state, other) else [other]


def root_container(state: dace.SDFGState, edge: Any) -> tuple[dace.SDFG, str]:
    """The container that owns the memory behind an edge, through views and the connectors of nested graphs."""
    return root_of_access(state, access_of(state, edge))


def access_of(state: dace.SDFGState, edge: Any) -> nodes.AccessNode:
    """The node of the container that an edge's memlet names."""
    path = state.memlet_path(edge)
    ends = [end for end in (path[0].src, path[-1].dst) if isinstance(end, nodes.AccessNode)]
    return next(end for end in ends if end.data.split(".")[0] == edge.data.data.split(".")[0])


def root_of_access(state: dace.SDFGState, access: nodes.AccessNode) -> tuple[dace.SDFG, str]:
    if isinstance(access.desc(state.sdfg), dace.data.View):
        access = utils.get_last_view_node(state, access) or access
    sdfg = state.sdfg
    if sdfg.parent is None or access.desc(sdfg).transient:
        return sdfg, access.data
    return root_container(sdfg.parent, next(iter(sdfg.parent.edges_by_connector(sdfg.parent_nsdfg_node, access.data))))
