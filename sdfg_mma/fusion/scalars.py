"""Symbols that DaCe has made of scalars become scalars again, where only tasklets use them.

The host would wait for the GPU to evaluate each.
"""

import ast
from typing import Any

import dace
import networkx as nx
from dace import data, nodes
from dace.properties import CodeBlock

from sdfg_mma.arch.types import is_element_type
from sdfg_mma.graph.scopes import enclosing_nodes


def demote_symbols(sdfg: dace.SDFG) -> None:
    if not (symbols := _computed_from_data(sdfg)):
        return
    taken = {*sdfg.arrays, *sdfg.symbols}
    scalars = {name: dace.utils.find_new_name(f"{name}_value", taken) for name in sorted(symbols)}
    for name, scalar in scalars.items():
        sdfg.add_scalar(scalar, sdfg.symbols.pop(name), transient=True)
    for state in sdfg.states():
        for tasklet in [node for node in state.nodes() if isinstance(node, nodes.Tasklet)]:
            if not symbols.isdisjoint(tasklet.free_symbols):
                _read_through_connectors(state, tasklet, scalars)
    for region in list(sdfg.all_control_flow_regions()):
        for edge in [edge for edge in region.edges() if not symbols.isdisjoint(edge.data.assignments)]:
            _assign_in_a_state(region, edge, scalars)


def _computed_from_data(sdfg: dace.SDFG) -> set[str]:
    """Those that follow from what the program has computed or was given in arrays, and that the host never needs."""
    reads = nx.DiGraph()
    for edge in sdfg.all_interstate_edges():
        for name, text in edge.data.assignments.items():
            reads.add_edges_from((read, name) for read in dace.InterstateEdge(assignments={name: text}).read_symbols())
    stored = [
        name for name in reads if (desc := sdfg.arrays.get(name)) and (desc.transient or type(desc) is not data.Scalar)
    ]
    if not (found := {name for source in stored for name in nx.descendants(reads, source)}):
        return set()
    needed = _needed_as_symbols(sdfg) | {name for name in found if not is_element_type(sdfg.symbols.get(name))}
    return found - needed - {name for user in needed & found for name in nx.ancestors(reads, user)}


def _needed_as_symbols(sdfg: dace.SDFG) -> set[str]:
    needed = sdfg.free_symbols | {str(symbol) for desc in sdfg.arrays.values() for symbol in desc.free_symbols}
    for edge in sdfg.all_interstate_edges():
        needed |= edge.data.condition.get_free_symbols()
        for name, text in edge.data.assignments.items():
            indices = [node.slice for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Subscript)]
            named = {node.id for index in indices for node in ast.walk(index) if isinstance(node, ast.Name)}
            needed |= named | ({name} if named & sdfg.arrays.keys() else set())  # a memlet holds no other's element
    for block in (block for block in sdfg.all_control_flow_blocks() if hasattr(block, "get_meta_codeblocks")):
        needed |= {name for code in block.get_meta_codeblocks() for name in code.get_free_symbols()}
        needed.add(getattr(block, "loop_variable", None))
    for state in sdfg.states():
        needed |= {str(name) for edge in state.edges() for name in edge.data.free_symbols}
        for node in state.nodes():
            is_plain = isinstance(node, nodes.Tasklet) and node.language == dace.Language.Python
            if not is_plain or node.has_side_effects(sdfg):
                needed |= set(map(str, node.free_symbols))
    return needed


def _assign_in_a_state(region: Any, edge: Any, scalars: dict[str, str]) -> None:
    """One for each, since none of an edge's assignments reads another's result."""
    last, crossing = edge.src, dace.InterstateEdge(edge.data.condition)
    region.remove_edge(edge)
    for name in [name for name in edge.data.assignments if name in scalars]:
        region.add_edge(last, last := region.add_state(f"assign_{name}"), crossing)
        tasklet = last.add_tasklet("assign", {}, {"_result": None}, f"_result = {edge.data.assignments.pop(name)}")
        last.add_edge(tasklet, "_result", last.add_write(scalars[name]), None, dace.Memlet(f"{scalars[name]}[0]"))
        _read_through_connectors(last, tasklet, scalars | {own: own for own in region.sdfg.arrays})
        crossing = dace.InterstateEdge()
    region.add_edge(last, edge.dst, dace.InterstateEdge(assignments=edge.data.assignments))


def _read_through_connectors(state: dace.SDFGState, tasklet: nodes.Tasklet, containers: dict[str, str]) -> None:
    """`containers` says which one each name in its code stands for."""
    own = {*tasklet.in_connectors, *tasklet.out_connectors}
    reader = _Reader({name: container for name, container in containers.items() if name not in own})
    tasklet.code = CodeBlock(ast.unparse(reader.visit(ast.parse(tasklet.code.as_string))))
    entries = [entry for at, entry in enclosing_nodes(state, tasklet) if at is state][::-1]
    for element, connector in reader.connectors.items():
        tasklet.add_in_connector(connector)
        memlet = dace.Memlet(element)
        state.add_memlet_path(state.add_read(memlet.data), *entries, tasklet, dst_conn=connector, memlet=memlet)


class _Reader(ast.NodeTransformer):
    def __init__(self, containers: dict[str, str]) -> None:
        self._containers = containers
        self.connectors: dict[str, str] = {}  # by the element that each gives

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._connector(f"{self._containers[node.id]}[0]") if node.id in self._containers else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id in self._containers:
            return self._connector(ast.unparse(node))
        return self.generic_visit(node)

    def _connector(self, element: str) -> ast.Name:
        return ast.Name(self.connectors.setdefault(element, f"_scalar_{len(self.connectors)}"), ast.Load())
