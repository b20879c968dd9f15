"""Letting temporaries share memory where one is dead before the other is written."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import dace
import networkx as nx
from dace import data, nodes, subsets

from sdfg_mma.codegen.memory import SLOT_KEY
from sdfg_mma.graph.extents import canonical
from sdfg_mma.graph.scopes import loops_around, past_views, states_in_order
from sdfg_mma.graph.uses import Uses


@dataclass
class _Lifetime:
    """From one state to another, by their numbers. A fraction lies just before a loop, or just after it."""

    name: str
    first: float
    last: float
    writers: list[nodes.Node] = field(default_factory=list)  # where it starts in its first state
    users: list[nodes.Node] = field(default_factory=list)  # where it ends in its last


def share_temporaries(sdfg: dace.SDFG) -> None:
    """Gives each a numbered slot. All kernels run on one stream, so the graph's order is theirs."""
    for desc in sdfg.arrays.values():
        desc.location.pop(SLOT_KEY, None)
    if not all(
        nx.is_directed_acyclic_graph(region.nx) for region in sdfg.all_control_flow_regions() if hasattr(region, "nx")
    ):
        return
    order, uses = _Order(sdfg), Uses(sdfg)
    constant = sdfg.free_symbols | sdfg.constants.keys()
    names = (name for name, desc in sdfg.arrays.items() if set(map(str, desc.free_symbols)) <= constant)
    lifetimes = [order.lifetime(name, uses.accesses[name]) for name in names if _may_share(uses, name, order)]
    slots: list[list[_Lifetime]] = []
    for lifetime in sorted(lifetimes, key=order.rank):
        size = _bytes(sdfg, lifetime.name)
        free = [slot for slot in slots if order.ends_before(slot[-1], lifetime)]
        if free:
            min(free, key=lambda slot: _bytes(sdfg, slot[-1].name) != size).append(lifetime)
        else:
            slots.append([lifetime])
    for number, slot in enumerate(slot for slot in slots if slot[1:]):
        for desc in (sdfg.arrays[lifetime.name] for lifetime in slot):
            desc.location, desc.lifetime = desc.location | {SLOT_KEY: str(number)}, dace.AllocationLifetime.SDFG


def _bytes(sdfg: dace.SDFG, name: str) -> Any:
    return canonical(sdfg.arrays[name].total_size) * sdfg.arrays[name].dtype.bytes


def _may_share(uses: Uses, name: str, order: "_Order") -> bool:
    desc, accesses = uses.sdfg.arrays[name], uses.accesses[name]
    if type(desc) is not data.Array or desc.storage != dace.StorageType.GPU_Global or desc.pool or desc.start_offset:
        return False
    return (
        bool(accesses)
        and uses.is_temporary(name)
        and all(
            state in order.numbers
            and not (access.setzero or state.entry_node(access))
            and not any(
                edge.dst_conn == "set"
                for view in (access, *nx.descendants_at_distance(state.nx, access, 1))
                for edge in state.out_edges(view)
            )
            for access, state in accesses.items()
        )
    )


class _Order:
    def __init__(self, sdfg: dace.SDFG) -> None:
        self.states = states_in_order(sdfg)
        self.numbers = {state: number for number, state in enumerate(self.states)}
        self._ancestry = functools.cache(_ancestry)

    def lifetime(self, name: str, accesses: dict[nodes.AccessNode, dace.SDFGState]) -> _Lifetime:
        places: list[float] = [self.numbers[state] for state in accesses.values()]
        if not _is_filled_anew(accesses):  # it may carry values from one pass of a loop to the next
            for loop in (loop for state in accesses.values() for loop in loops_around(state)):
                inside = [self.numbers[state] for state in loop.states() if state in self.numbers]
                places += min(inside) - 0.25, max(inside) + 0.25
        lifetime = _Lifetime(name, min(places), max(places))
        for access, state in accesses.items():
            if self.numbers[state] == lifetime.first:
                writers = list(past_views(state, access, state.predecessors)) or [access]
                lifetime.writers += [state.entry_node(node) or node for node in writers]
            if self.numbers[state] == lifetime.last:
                readers = past_views(state, access, state.successors)
                lifetime.users += [
                    access,
                    *(state.exit_node(n) if isinstance(n, nodes.EntryNode) else n for n in readers),
                ]
        return lifetime

    def rank(self, lifetime: _Lifetime) -> tuple[float, int]:
        bits = self._ancestry(self.states[int(lifetime.first)]) if lifetime.writers else {}
        return lifetime.first, min((bits[node][0] for node in lifetime.writers), default=0)

    def ends_before(self, one: _Lifetime, other: _Lifetime) -> bool:
        if one.last != other.first or not (one.users and other.writers):
            return one.last < other.first
        bits = self._ancestry(self.states[int(one.last)])
        return all(bits[writer][1] >> bits[user][0] & 1 for user, writer in itertools.product(one.users, other.writers))


def _ancestry(state: dace.SDFGState) -> dict[nodes.Node, tuple[int, int]]:
    """Each node's number, and a bit for the number of each that leads to it."""
    found: dict[nodes.Node, tuple[int, int]] = {}
    for number, node in enumerate(nx.topological_sort(state.nx)):
        before = (found[earlier][1] | 1 << found[earlier][0] for earlier in state.predecessors(node))
        found[node] = number, functools.reduce(int.__or__, before, 0)
    return found


def _is_filled_anew(accesses: dict[nodes.AccessNode, dace.SDFGState]) -> bool:
    """Whether its one node is written whole whenever its state runs."""
    (access, state), *others = accesses.items()
    whole = subsets.Range.from_array(access.desc(state.sdfg))
    writes = [edge for edge in state.in_edges(access) if edge.data.data]
    is_whole = (
        isinstance(edge.src, nodes.NestedSDFG) and edge.src.no_inline and edge.data.subset == whole for edge in writes
    )
    return not others and any(is_whole) and not any(edge.data.dynamic or edge.data.wcr for edge in writes)
