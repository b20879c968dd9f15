"""Finding whatever adds up products of two arrays' elements, so that the report can say why it is no product."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dace
from dace import nodes

from sdfg_mma.graph.scopes import enclosing_nodes, loops_around
from sdfg_mma.product.elementwise import Step
from sdfg_mma.product.nest import Nest


@dataclass(frozen=True)
class Lookalike:
    """A multiplication, and the loops and maps around it whose variables it uses, the outermost first."""

    state: dace.SDFGState
    tasklet: nodes.Tasklet
    scopes: tuple[Any, ...]


def name_of(debuginfo: dace.DebugInfo | None) -> str:
    return f"sum in line {debuginfo.start_line}" if debuginfo and debuginfo.start_line else "sum"


def _is_contraction(factors: list[set[str]], summed: set[str]) -> bool:
    """Two share an index that is summed over, and are not simply dotted."""
    return any(one & other & summed and one != other for one in factors for other in factors)


def _has(code: str, operator: Any) -> bool:
    return any(isinstance(node, operator) for node in ast.walk(ast.parse(code)))


def looks_like_contraction(nest: Nest) -> bool:
    def multiplies(step: Step) -> bool:
        factors = [set(nest.varying[value]) for value in step.inputs.values()]
        return step.language == "Python" and _is_contraction(factors, set(nest.reduced)) and _has(step.code, ast.Mult)

    summed = nest.program.needed_for(step.source for step in nest.program.reductions if step.code == "sum")
    return any(multiplies(step) for step in nest.program.steps if summed & set(step.outputs.values()))


def lookalikes(sdfg: dace.SDFG) -> Iterator[Lookalike]:
    """In loops and maps, outside any graph that stands for a library node."""
    for state in sdfg.states():
        for node in state.nodes():
            if isinstance(node, nodes.NestedSDFG) and not node.no_inline:
                yield from lookalikes(node.sdfg)
            elif _computes(node, ast.Mult) and (found := _lookalike(state, node)):
                yield found


def _computes(node: Any, operator: Any) -> bool:
    is_python = isinstance(node, nodes.Tasklet) and node.language == dace.Language.Python
    return is_python and any(isinstance(one, operator) for code in node.code.code for one in ast.walk(code))


def _lookalike(state: dace.SDFGState, tasklet: nodes.Tasklet) -> Lookalike | None:
    scopes = _scopes_around(state, tasklet)
    variables = [name for names in scopes.values() for name in names]
    if len(variables) < 2:
        return None
    factors = [_indices_read(state, edge) for edge in state.in_edges(tasklet) if edge.data.data]
    # DaCe makes symbols of integers.
    factors += [_resolved(state.sdfg, {name}) for name in tasklet.free_symbols - set(variables)]
    factors = [factor & set(variables) for factor in factors]
    for memlet, is_direct in _sums_of(state, tasklet):
        kept = _resolved(state.sdfg, memlet.subset.free_symbols)
        if not is_direct and (entry := state.entry_node(tasklet)):
            kept |= set(entry.map.params)
        is_scalar = state.sdfg.arrays[memlet.data].total_size == 1
        if _is_contraction(factors, set(list(scopes.values())[-1] if is_scalar else variables) - kept):
            used = set().union(*factors)
            return Lookalike(state, tasklet, tuple(scope for scope, names in scopes.items() if used & set(names)))
    return None


def _scopes_around(state: dace.SDFGState, node: nodes.Node) -> dict[Any, list[str]]:
    """With their variables, the outermost first."""
    found, inner = list[Any](), state
    for outer, scope in enclosing_nodes(state, node):
        found += loops_around(inner)[::-1] if outer is not inner else []
        found, inner = [*found, *([scope] if isinstance(scope, nodes.MapEntry) else [])], outer
    found += loops_around(inner)[::-1]
    return {one: one.map.params if isinstance(one, nodes.MapEntry) else [one.loop_variable] for one in found[::-1]}


def _resolved(sdfg: dace.SDFG, symbols: set[str]) -> set[str]:
    """With those that they are computed from, as through an index array."""
    found = set(map(str, symbols))
    for edge in reversed(list(sdfg.all_interstate_edges())):
        for name in found & edge.data.assignments.keys():
            found |= dace.InterstateEdge(assignments={name: edge.data.assignments[name]}).read_symbols()
    return found


def _indices_read(state: dace.SDFGState, edge: Any) -> set[str]:
    """Back through scalars and tasklets."""
    own = _resolved(state.sdfg, edge.src.free_symbols) if isinstance(edge.src, nodes.Tasklet) else set()
    if not own and (isinstance(edge.src, nodes.EntryNode) or not state.in_degree(edge.src)):
        return _resolved(state.sdfg, edge.data.subset.free_symbols)
    if isinstance(edge.src, nodes.AccessNode) and edge.src.desc(state.sdfg).total_size != 1:
        return _resolved(state.sdfg, edge.data.free_symbols)
    return own.union(*(_indices_read(state, one) for one in state.in_edges(edge.src) if one.data.data))


def _sums_of(state: dace.SDFGState, tasklet: nodes.Tasklet) -> Iterator[tuple[dace.Memlet, bool]]:
    """The writes that add its value to what was there, each with whether no array lies in between."""
    pending, seen = [(tasklet, True, set[str]())], {tasklet}
    while pending:
        node, is_direct, addends = pending.pop()
        if _computes(node, ast.Add | ast.Sub):
            addends = addends | {access.data for edge in state.in_edges(node) for access in _origins(state, edge)}
            addends |= _resolved(state.sdfg, node.free_symbols)
        for edge in (edge for edge in state.out_edges(node) if edge.data.data):
            target = state.memlet_path(edge)[-1].dst
            if edge.data.wcr or edge.data.data in addends:
                yield edge.data, is_direct
            elif isinstance(target, nodes.AccessNode) and target.desc(state.sdfg).transient:
                leaves = (leaf.dst for one in state.out_edges(target) for leaf in state.memlet_tree(one).leaves())
                later = [one for one in leaves if isinstance(one, nodes.Tasklet) and one not in seen]
                seen.update(later)
                pending += [(one, is_direct and target.desc(state.sdfg).total_size == 1, addends) for one in later]


def _origins(state: dace.SDFGState, edge: Any) -> Iterator[nodes.AccessNode]:
    """The nodes that an edge's value comes from, back through scalars and tasklets."""
    source = state.memlet_path(edge)[0].src if edge.data.data else None
    if isinstance(source, nodes.AccessNode):
        yield source
    is_scalar = isinstance(source, nodes.AccessNode) and source.desc(state.sdfg).total_size == 1
    for earlier in state.in_edges(source) if is_scalar or isinstance(source, nodes.Tasklet) else ():
        yield from _origins(state, earlier)
