"""Putting products and fused maps that follow each other in the place of a loop, a map or a node."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import dace
import networkx as nx
from dace import nodes
from dace.sdfg.state import AbstractControlFlowRegion, LoopRegion

from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.fusion.polynomials import is_temporary
from sdfg_mma.fusion.scope import Scope
from sdfg_mma.fusion.states import replace_block
from sdfg_mma.graph.edits import run_in_turn
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.contraction import Contraction, is_result
from sdfg_mma.product.fused import FusedMap, FusedProduct
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor

Work = Nest | Contraction
MASKING = "triangle"  # the label of the step that keeps what lies outside one
Accesses = dict[str, nodes.AccessNode]


def tensors_of(work: Work) -> dict[str, Tensor]:
    return work.program.operands if isinstance(work, Nest) else work.tensors


def replace_loop(loop: LoopRegion, uses: Uses, works: Sequence[Work]) -> list[nodes.Node]:
    with replace_loop_by_state(loop, uses, "map") as state:
        return _add(state, uses, works, {}, {})


def replace_node(scope: Scope, first: nodes.Node, works: Sequence[Work]) -> list[nodes.Node]:
    """`first` is a map's entry, or a node by itself."""
    state, old = scope.state, scope.contents(first)
    last = scope.exit_of(first) if isinstance(first, nodes.EntryNode) else first
    for sink in list(state.successors(last)):
        _add_in_turns(state, scope.uses, sink)
    sources, sinks = (
        {one.data: one for one in side if isinstance(one, nodes.AccessNode)}
        for side in (state.predecessors(first), state.successors(last))
    )
    added = _add(state, scope.uses, works, sources, sinks)
    replace_map(scope, old, added[0], added[-1])
    return added


def adds_with_others(state: dace.SDFGState, access: Any) -> bool:
    """Whether several maps add into this node at once, and nothing else writes it."""
    edges = state.in_edges(access) if isinstance(access, nodes.AccessNode) else []
    return bool(edges[1:]) and all(edge.data.wcr and isinstance(edge.src, nodes.MapExit) for edge in edges)


def _add_in_turns(state: dace.SDFGState, uses: Uses, access: Any) -> None:
    """Our kernels add without atomics."""
    if not adds_with_others(state, access):
        return
    order = list(nx.topological_sort(state.nx))
    edges = sorted(state.in_edges(access), key=lambda edge: order.index(edge.src))
    for edge, following in itertools.pairwise(edges):
        if edge.src is not following.src:
            (between := state.add_access(access.data)).setzero = access.setzero
            state.remove_edge(edge)
            state.add_edge(edge.src, edge.src_conn, between, None, edge.data)
            state.add_nedge(between, state.entry_node(following.src), dace.Memlet())
            uses.note(state, [between])


def _add(
    state: dace.SDFGState, uses: Uses, works: Sequence[Work], latest: Accesses, sinks: Accesses
) -> list[nodes.Node]:
    added, stored = list[nodes.Node](), _containers(state.sdfg, works)

    def new_access(name: str) -> nodes.AccessNode:
        (access := nodes.AccessNode(name)).setzero = name in sinks and sinks[name].setzero
        return access

    for work in works:
        tensors = {role: stored(tensor) for role, tensor in tensors_of(work).items()}
        written = {
            one.name: (work is works[-1] and sinks.get(one.name)) or new_access(one.name)
            for role, one in tensors.items()
            if is_result(role)
        }
        for role, tensor in tensors.items():
            access = (
                written[tensor.name] if is_result(role) else latest.setdefault(tensor.name, new_access(tensor.name))
            )
            tensors[role] = dataclasses.replace(tensor, access=access)
        if _fills_a_triangle(work):  # kernels within one load the other too
            for access in (one for one in (*written.values(), *latest.values()) if one.data in written):
                access.setzero |= access.desc(state.sdfg).transient
        if isinstance(work, Nest):
            added.append(FusedMap.add(state, work.with_program(work.program.with_operands(tensors))))
        else:
            added.append(FusedProduct.add(state, work.with_tensors(tensors)))
        uses.note(state, [tensor.access for tensor in tensors.values()])
        latest |= written
    run_in_turn(state, added)
    return added


def _fills_a_triangle(work: Work) -> bool:
    return (
        any(step.label == MASKING for step in work.program.steps) if isinstance(work, Nest) else work.keeps_other_half
    )


def _containers(sdfg: dace.SDFG, works: Sequence[Work]) -> Any:
    """Gives each temporary one. Returns the function that puts a tensor into its own."""
    tensors = [tensor for work in works for tensor in tensors_of(work).values()]
    on_gpu = any(tensor.desc.storage == dace.StorageType.GPU_Global for tensor in tensors)
    names: dict[str, str] = {}
    for tensor in (one for one in tensors if is_temporary(one) and one.name not in names):
        desc = tensor.desc.clone()
        desc.storage = dace.StorageType.GPU_Global if on_gpu else dace.StorageType.Default
        names[tensor.name] = sdfg.add_datadesc(tensor.name.rpartition("_")[0], desc, find_new_name=True)
    return lambda one: dataclasses.replace(one, name=names.get(one.name, one.name))


def replace_map(scope: Scope, old: list[nodes.Node], first: nodes.Node, last: nodes.Node) -> None:
    """Removes a map's nodes. What came before it still precedes `first`, and what came after it follows `last`."""
    state, end = scope.state, scope.exit_of(old[0]) if old[1:] else old[0]
    before, after = list(state.predecessors(old[0])), list(state.successors(end))
    scope.uses.remove(state, old)
    for node, is_before in [*((node, True) for node in before), *((node, False) for node in after)]:
        ends = (node, first) if is_before else (last, node)
        if node not in state.nx or state.nx.has_edge(*ends):
            continue
        is_view = isinstance(node, nodes.AccessNode) and isinstance(node.desc(state.sdfg), dace.data.View)
        if is_view and state.degree(node) == 1:  # the new nodes see past it
            _remove_view(scope, node, first if is_before else last, is_before)
        elif state.degree(node):
            state.add_nedge(*ends, dace.Memlet())
        else:
            scope.uses.remove(state, [node])


def _remove_view(scope: Scope, view: nodes.AccessNode, end: nodes.Node, is_before: bool) -> None:
    state = scope.state
    (viewed,) = state.predecessors(view) if is_before else state.successors(view)
    scope.uses.remove(state, [view])
    if isinstance(viewed.desc(state.sdfg), dace.data.View) and state.degree(viewed) == 1:
        _remove_view(scope, viewed, end, is_before)
    elif not state.degree(viewed):
        scope.uses.remove(state, [viewed])
    elif not state.nx.has_edge(*(ends := (viewed, end) if is_before else (end, viewed))):
        state.add_nedge(*ends, dace.Memlet())


@contextlib.contextmanager
def replace_loop_by_state(loop: LoopRegion, uses: Uses, suffix: str) -> Iterator[dace.SDFGState]:
    """What only the loop has named goes once the state has been filled."""
    region, sdfg = loop.parent_graph, loop.sdfg
    state = region.add_state(as_identifier(f"{loop.label}_{suffix}"), is_start_block=region.start_block is loop)
    for edge in region.in_edges(loop):
        region.add_edge(edge.src, state, edge.data)
    replace_block(loop, state)
    yield state
    uses.release([access for inner in loop.states() for access in inner.data_nodes()])
    for name in symbols_set_in(loop) & sdfg.symbols.keys() - symbols_set_in(sdfg):
        sdfg.remove_symbol(name)


def symbols_set_in(region: AbstractControlFlowRegion) -> set[str]:
    loops = (one for one in region.all_control_flow_regions() if isinstance(one, LoopRegion))
    return {loop.loop_variable for loop in loops} | {
        n for e in region.all_interstate_edges() for n in e.data.assignments
    }
