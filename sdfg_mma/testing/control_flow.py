"""The lines of graphs, loops, branches and the edges between states."""

import itertools
from collections import Counter
from typing import Any

import dace
import networkx as nx
import sympy
from dace import nodes, symbolic
from dace.sdfg.state import AbstractControlFlowRegion, ConditionalBlock, ControlFlowBlock, LoopRegion

from sdfg_mma.errors import MmaError
from sdfg_mma.testing.attributes import constant_text, declaration, descriptor, details_of, unloaded
from sdfg_mma.testing.dataflow import Dataflow
from sdfg_mma.testing.expressions import assigned_value, code_text, formula, mentioned_names, type_text
from sdfg_mma.testing.outline import Line, Name, Phrase, Text, identity, in_any_order
from sdfg_mma.testing.scopes import GraphScope, Scope

_ANALYSES = {"executions", "dynamic_executions", "ranges", "arguments"}
_GRAPH_RECORDS = {"orig_sdfg", "transformation_hist", "logical_groups", "build_folder", "using_explicit_control_flow"}
_GRAPH_DECLARATIONS = {"_arrays", "symbols", "constants_prop", "arg_names"}
_LOOP_HEAD = {"init_statement", "loop_condition", "update_statement", "loop_variable"}


def outline_of(sdfg: dace.SDFG) -> Line:
    if not isinstance(sdfg, dace.SDFG):
        raise MmaError(f"Graphs are compared as SDFGs, not as a {type(sdfg).__name__}: pass .to_sdfg() or .sdfg of it.")
    return _graph_line(f"graph ({', '.join(sdfg.arg_names)})", GraphScope(sdfg))


# ---- graphs


def _graph_line(head: str, graph: GraphScope) -> Line:
    sdfg, scope = graph.sdfg, Scope(graph, {})
    details = details_of(sdfg, scope, _ANALYSES | _GRAPH_RECORDS | _GRAPH_DECLARATIONS)
    line = Line(head, details, _region_body(sdfg, scope), label=sdfg.name)
    for name, desc in sdfg.arrays.items():
        described = descriptor(desc, scope)
        if desc.transient or not _is_declared_outside(graph, name, described):
            line.declarations.append(declaration("transient" if desc.transient else "argument", scope[name], described))
    for name, (desc, value) in sdfg.constants_prop.items():
        described = [*descriptor(desc, scope), "=", constant_text(desc, value, scope)]
        line.declarations.append(declaration("constant", scope[name], described))
    for name in (graph.used.keys() | set(sdfg.arg_names if graph.outer is None else ())) & sdfg.symbols.keys():
        if not _has_outer_type(graph, name):
            line.declarations.append(declaration("symbol", scope[name], [type_text(sdfg.symbols[name])]))
    graph.merge_escaping_loop_variables()
    return line


def _is_declared_outside(graph: GraphScope, name: str, described: list[Text]) -> bool:
    if graph.outer is None or name not in graph.passed:
        return False
    outer = graph.outer.graph
    desc = outer.sdfg.arrays.get(graph.passed[name])
    return desc is not None and identity(Phrase(*descriptor(desc, Scope(outer, {})))) == identity(Phrase(*described))


def _has_outer_type(graph: GraphScope, name: str) -> bool:
    if graph.outer is None or name not in graph.passed or graph.passed[name] in graph.outer.bound:
        return False
    return type_text(graph.outer.graph.sdfg.symbols.get(graph.passed[name])) == type_text(graph.sdfg.symbols[name])


def _nested_line(node: nodes.NestedSDFG, state: dace.SDFGState, outer: Scope) -> tuple[Line, Scope]:
    if not isinstance(node.sdfg, dace.SDFG):
        raise MmaError(f"The nested graph {node.label} is not loaded: call its load_external first.")
    graph = GraphScope(node.sdfg, outer, _passed_on(node, state), node.symbol_mapping)
    inner = _graph_line("graph", graph)
    values = [
        Line(Phrase(graph.used[name], " = ", formula(value, outer)))
        for name, value in node.symbol_mapping.items()
        if name in graph.used and name not in graph.passed
    ]
    details = details_of(node, outer, {"sdfg", "ext_sdfg_path", "symbol_mapping", "unique_name"})
    return Line("nested", details, [in_any_order(values), inner]), Scope(graph, {})


def _passed_on(node: nodes.NestedSDFG, state: dace.SDFGState) -> dict[str, str]:
    """The inner names that stand for one outer name each, and for which no other inner name stands."""
    pairs = {(edge.dst_conn, edge.data.data) for edge in state.in_edges(node)}
    pairs |= {(edge.src_conn, edge.data.data) for edge in state.out_edges(node)}
    values = {name: symbolic.pystr_to_symbolic(value) for name, value in node.symbol_mapping.items()}
    pairs |= {(name, value.name) for name, value in values.items() if isinstance(value, sympy.Symbol)}
    pairs = {(inner, outer) for inner, outer in pairs if inner and outer and "." not in outer}
    inners, outers = Counter(inner for inner, _ in pairs), Counter(outer for _, outer in pairs)
    return {inner: outer for inner, outer in pairs if inners[inner] == outers[outer] == 1}


# ---- blocks


def _block_line(block: ControlFlowBlock, scope: Scope) -> Line:
    if not isinstance(block, ControlFlowBlock):
        raise unloaded(getattr(block, "typename", "state"))
    if isinstance(block, dace.SDFGState):
        line = Line("state", body=[Dataflow(block, scope, _nested_line).body])
    elif isinstance(block, LoopRegion):
        line = _loop_line(block, scope)
    elif isinstance(block, ConditionalBlock):
        line = Line("branch", body=[_case_line(condition, body, scope) for condition, body in block.branches])
    elif isinstance(block, AbstractControlFlowRegion):
        line = Line("region", body=_region_body(block, scope))
    else:
        line = Line(type(block).__name__.removesuffix("Block").lower())
    line.details += details_of(block, scope, _ANALYSES | _LOOP_HEAD)
    line.label = block.label
    return line


def _case_line(condition: Any, region: Any, scope: Scope) -> Line:
    head = "else" if condition is None else Phrase("if ", code_text(condition, scope))
    if isinstance(region, LoopRegion):
        return Line(head, body=[_block_line(region, scope)])
    return Line(head, details_of(region, scope, _ANALYSES), _region_body(region, scope), label=region.label)


def _loop_line(loop: LoopRegion, scope: Scope) -> Line:
    variable, details = loop.loop_variable, list[Text]()
    target, _, start = (loop.init_statement.as_string if loop.init_statement else "").partition("=")
    if variable and target.strip() == variable and variable not in mentioned_names(start):
        scope = scope.with_loop_variable(variable)
    elif variable:  # it goes on from an earlier value
        details.append(Phrase("variable=", scope[variable]))
    if variable in scope.graph.sdfg.symbols:
        details.append(f"type={type_text(scope.graph.sdfg.symbols[variable])}")
    parts = (code_text(code, scope) for code in (loop.init_statement, loop.loop_condition, loop.update_statement))
    return Line(Phrase("for ", Phrase(*parts, separator="; ")), details, _region_body(loop, scope))


# ---- edges


def _region_body(region: Any, scope: Scope) -> list[Line]:
    """A sequence of blocks reads from top to bottom. Anything else gets labels and gotos."""
    lines = {block: _block_line(block, scope) for block in region.nodes()}
    if not lines:
        return []
    depths = nx.single_source_shortest_path_length(region.nx, region.start_block)
    edges = region.edges()
    is_sequence = sorted(depths.values()) == list(range(len(lines))) and len(edges) == len(lines) - 1
    if is_sequence and all(edge.data.is_unconditional() for edge in edges):
        body = []
        for block in depths:
            body += [lines[block], *(_assignments(edge.data, scope) for edge in region.out_edges(block))]
        return body
    names = {block: Name("b", block.label) for block in lines}
    for block, line in lines.items():
        line.head = Phrase(names[block], " = ", line.head)
        line.body.append(_gotos(region.out_edges(block), names, scope))
        earlier = (one for one in region.predecessors(block) if depths.get(one, len(lines)) < depths.get(block, 0))
        line.after = [lines[one] for one in earlier]
    return [Line(Phrase("goto ", names[region.start_block])), in_any_order(lines.values())]


def _gotos(edges: list[Any], names: dict[Any, Name], scope: Scope) -> Line:
    """DaCe takes the first edge whose condition holds, and one without a condition last."""
    tested, others = Line(), Line()
    for edge in edges:
        goto = Line(Phrase("goto ", names[edge.dst]), body=[_assignments(edge.data, scope)])
        if not edge.data.is_unconditional():
            goto.head = Phrase(goto.head, " if ", code_text(edge.data.condition, scope))
        (others if edge.data.is_unconditional() else tested).body.append(goto)
    conditions = [edge.data.condition.as_string for edge in edges if not edge.data.is_unconditional()]
    tested.unordered = all(itertools.starmap(_exclude_each_other, itertools.combinations(conditions, 2)))
    return Line(body=[tested, others])


def _exclude_each_other(*conditions: str) -> bool:
    try:
        one, other = map(symbolic.pystr_to_symbolic, conditions)
        return one == sympy.Not(other) or other == sympy.Not(one) or sympy.simplify(one & other) is sympy.false
    except (TypeError, ValueError, AttributeError):  # SymPy does not take every condition for a truth value
        return False


def _assignments(edge: dace.InterstateEdge, scope: Scope) -> Line:
    values = edge.assignments
    lines = [Line(Phrase("let ", scope[name], " = ", assigned_value(value, scope))) for name, value in values.items()]
    depend = any(mentioned_names(value) & (values.keys() - {name}) for name, value in values.items())
    return Line(body=lines, unordered=not depend)
