"""Copies of a map's or a loop's body in which all symbols are set first, and the rest is one state if it can be.

DaCe cuts a body wherever it reads an index from an array, though no tasklet depends on when that happens.
"""

import copy
from collections.abc import Collection
from typing import Any

import dace
import networkx as nx
from dace import nodes
from dace.sdfg.state import ControlFlowRegion, LoopRegion

from sdfg_mma.codegen.guards import is_guard_of
from sdfg_mma.fusion.states import join_all
from sdfg_mma.graph.uses import Uses

Assignments = dict[str, str]


def straightened_graph(node: nodes.NestedSDFG) -> dace.SDFG:
    sdfg = _copy(node.sdfg, {})
    if node.symbol_mapping.keys().isdisjoint(_assigned_in(sdfg)):
        _straighten(sdfg)
    return sdfg


def straightened_loop(loop: LoopRegion) -> LoopRegion:
    """The loop itself unless it reads an index from an array; else its twin, in a copy of its graph."""
    if all(loop.sdfg.arrays.keys().isdisjoint(edge.data.read_symbols()) for edge in loop.edges()):
        return loop
    return straightened_region(loop)


def straightened_region(region: ControlFlowRegion, checked: Collection[str] = ()) -> Any:
    """Its twin, in a copy of its graph. The guards of the `checked` symbols go too."""
    twins: dict[int, Any] = {}
    _copy(region.sdfg, twins)
    _straighten(twins[id(region)], checked)
    return twins[id(region)]


def _copy(sdfg: dace.SDFG, twins: dict[int, Any]) -> dace.SDFG:
    twin = copy.deepcopy(sdfg, twins)
    twin.parent, twin.parent_sdfg, twin.parent_nsdfg_node = sdfg.parent, sdfg.parent_sdfg, sdfg.parent_nsdfg_node
    return twin


def _assigned_in(region: ControlFlowRegion) -> set[str]:
    return {name for edge in region.edges() for name in edge.data.assignments}


def _straighten(region: ControlFlowRegion, checked: Collection[str] = ()) -> None:
    is_line = all(isinstance(block, dace.SDFGState) and region.out_degree(block) <= 1 for block in region.nodes())
    if not is_line or not nx.is_directed_acyclic_graph(region.nx):
        return
    sdfg, states = region.sdfg, list(nx.topological_sort(region.nx))
    if _carries_over(region, states):
        return
    uses, assignments = Uses(sdfg), []
    for state in states:
        for edge in region.out_edges(state):
            assignments.append({name: _past_copy(state, text, uses) for name, text in edge.data.assignments.items()})
            edge.data.assignments = {}
    assignments, aliases = _without_aliases(assignments)
    for own in filter(None, reversed(assignments)):
        region.add_state_before(region.start_block, "assign", is_start_block=True, assignments=own)
    if aliases:
        sdfg.replace_dict(aliases, replace_keys=False)
    picks = {name for own in assignments for name, text in own.items() if "[" in text} | {*checked}
    for state in states:  # our kernels check what they pick
        state.remove_nodes_from([one for one in state.nodes() if is_guard_of(one, picks)])
    join_all(states[0], uses)


def _carries_over(region: ControlFlowRegion, states: list[dace.SDFGState]) -> bool:
    """Whether a symbol is used before the body has set it."""
    unset = _assigned_in(region)
    for state in states:
        edges = [edge.data for edge in region.out_edges(state)]
        if unset & {*state.free_symbols, *(name for edge in edges for name in edge.read_symbols())}:
            return True
        unset -= {name for edge in edges for name in edge.assignments}
    return False


def _without_aliases(assignments: list[Assignments]) -> tuple[list[Assignments], Assignments]:
    """DaCe reads an index anew for each slice, and passes it through further symbols. Also returns what those mean."""
    first_reader: dict[str, str] = {}  # of each element
    meanings: dict[str, set[str | None]] = {}
    for name, text in (entry for own in assignments for entry in own.items()):
        if "[" in text:
            meaning: str | None = first_reader.setdefault(text, name)
        else:
            meaning, *_ = meanings.get(text, {None})
        meanings.setdefault(name, set()).add(meaning)
    if any(len(own) > 1 for own in meanings.values()):
        return assignments, {}
    aliases = {name: meaning for name, (meaning,) in meanings.items() if meaning not in (None, name)}
    kept, seen = [], set[tuple[str, str]]()
    for own in assignments:
        kept.append({name: text for name, text in own.items() if name not in aliases and (name, text) not in seen})
        seen |= {entry for entry in own.items() if "[" in entry[1]}
    return kept, {name: str(meaning) for name, meaning in aliases.items()}


def _past_copy(state: dace.SDFGState, text: str, uses: Uses) -> str:
    """An index on the GPU is first copied into a scalar. Removes that copy, and returns what it reads."""
    if len(uses.accesses[text]) != 1:
        return text
    (access,) = uses.accesses[text]
    if access not in state.nx or not state.in_degree(access) == state.degree(access) == 1:
        return text
    (edge,) = state.in_edges(access)
    if not isinstance(edge.src, nodes.AccessNode) or state.in_degree(edge.src) or edge.data.data != edge.src.data:
        return text
    if not access.desc(state.sdfg).transient or access.desc(state.sdfg).dtype != edge.src.desc(state.sdfg).dtype:
        return text
    state.remove_nodes_from([access, *([edge.src] if state.degree(edge.src) == 1 else [])])
    return f"{edge.src.data}[{edge.data.subset}]"
