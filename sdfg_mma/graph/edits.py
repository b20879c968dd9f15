"""Small changes to a state that several passes make."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import dace
from dace import data, nodes, subsets

from sdfg_mma.graph.scopes import is_view


class CopyEnd(NamedTuple):
    node: nodes.Node
    connector: str | None
    whole: dace.Memlet
    element: dace.Memlet


def point(indices: Any) -> subsets.Range:
    return subsets.Range([(index, index, 1) for index in indices])


def add_order(state: dace.SDFGState, first: nodes.Node, second: nodes.Node) -> None:
    """A result stands in for a code node, since DaCe orders streams only through access nodes."""
    if isinstance(first, nodes.CodeNode | nodes.MapExit):
        written = (edge.dst for edge in state.out_edges(first) if edge.data.data)
        results = (one for one in written if isinstance(one, nodes.AccessNode) and not is_view(state, one))
        first = next((one for one in results if not state.nx.has_edge(second, one)), first)
    if not state.nx.has_edge(first, second):
        state.add_nedge(first, second, dace.Memlet())


def run_in_turn(state: dace.SDFGState, steps: Iterable[nodes.Node]) -> None:
    """Each node waits for all results of the one before it."""
    for before, after in itertools.pairwise(steps):
        for access in (one for one in state.successors(before) if not state.nx.has_edge(one, after)):
            state.add_nedge(access, after, dace.Memlet())


def add_copy_map(
    state: dace.SDFGState,
    ranges: dict[str, subsets.Range],
    source: CopyEnd,
    target: CopyEnd,
    schedule: dace.ScheduleType = dace.ScheduleType.Default,
) -> nodes.MapEntry:
    entry, exit_ = state.add_map("copy", ranges, schedule)
    tasklet = state.add_tasklet("copy", {"_from": None}, {"_to": None}, "_to = _from")
    entry.add_scope_connectors("source")
    exit_.add_scope_connectors("target")
    state.add_edge(source.node, source.connector, entry, "IN_source", source.whole)
    state.add_edge(entry, "OUT_source", tasklet, "_from", source.element)
    state.add_edge(tasklet, "_to", exit_, "IN_target", target.element)
    state.add_edge(exit_, "OUT_target", target.node, target.connector, target.whole)
    return entry


def enclose(
    state: dace.SDFGState, first: Any, last: Any, label: str, ranges: dict[str, Any], schedule: dace.ScheduleType
) -> tuple[nodes.MapEntry, nodes.MapExit]:
    """Puts a new map around the nodes from `first` to `last`."""
    entry, exit_ = state.add_map(label, {name: subsets.Range([bounds]) for name, bounds in ranges.items()}, schedule)
    for gate, edges in ((entry, state.in_edges(first)), (exit_, state.out_edges(last))):
        for number, edge in enumerate(edges):
            into, out_of = (None, None) if edge.data.is_empty() else (f"IN_{number}", f"OUT_{number}")
            if into:
                gate.add_scope_connectors(str(number))
            state.add_edge(edge.src, edge.src_conn, gate, into, edge.data)
            state.add_edge(gate, out_of, edge.dst, edge.dst_conn, copy.deepcopy(edge.data))
            state.remove_edge(edge)
    for source, target in ((entry, first), (last, exit_)):
        if not state.nx.has_edge(source, target):
            state.add_nedge(source, target, dace.Memlet())
    return entry, exit_


def as_argument(desc: data.Data) -> data.Data:
    """A container as a nested graph sees it."""
    inner = desc.as_array() if isinstance(desc, data.View | data.Reference) else desc.clone()
    inner.transient, inner.lifetime = False, dace.AllocationLifetime.Scope
    return inner
