"""Putting one block into a state, with an edge for each connector."""

from collections.abc import Sequence
from typing import TypeVar

import dace
from dace import nodes

from sdfg_mma.nodes import Block
from sdfg_mma.nodes.fragments import REGISTERS

Scopes = Sequence[nodes.MapEntry]
BlockT = TypeVar("BlockT", bound=Block)


def place(state: dace.SDFGState, node: BlockT, inside: Scopes = (), **memlets: dace.Memlet) -> BlockT:
    """Adds a block with an edge for each connector, reading what the state has last written."""
    latest = {access.data: access for access in state.data_nodes() if state.in_degree(access)}
    state.add_node(node)
    for connector in node.in_connectors:
        memlet = dace.Memlet.from_memlet(memlets[connector])
        source = latest.get(memlet.data) or nodes.AccessNode(memlet.data, node.debuginfo)
        entries = () if state.sdfg.arrays[memlet.data].storage == REGISTERS else inside
        state.add_memlet_path(source, *entries, node, dst_conn=connector, memlet=memlet, propagate=bool(entries))
    if inside and not node.in_connectors:
        state.add_memlet_path(*inside, node, memlet=dace.Memlet())
    for connector in node.out_connectors:
        memlet = dace.Memlet.from_memlet(memlets[connector])
        exits = [] if state.sdfg.arrays[memlet.data].storage == REGISTERS else _exits(state, inside)
        target = nodes.AccessNode(memlet.data, node.debuginfo)
        ends = {"src_conn": connector, "dst_conn": "set" if node.sets_reference else None}
        if node.sets_reference:
            target.add_in_connector("set")
        state.add_memlet_path(node, *exits, target, memlet=memlet, propagate=bool(exits), **ends)
    return node


def _exits(state: dace.SDFGState, entries: Scopes) -> list[nodes.MapExit]:
    # `state.exit_node` needs scopes that are already closed.
    exits = {node.map: node for node in state.nodes() if isinstance(node, nodes.MapExit)}
    return [exits[entry.map] for entry in reversed(entries)]
