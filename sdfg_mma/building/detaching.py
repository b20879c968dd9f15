"""Cutting our kernels out of a graph. Each gets a graph of its own, which is equal in all programs that use it."""

import copy
import re
from typing import Any, NamedTuple

import dace
from dace import data, nodes

from sdfg_mma.codegen.environments import DEVICE_ENVIRONMENTS
from sdfg_mma.codegen.kernel_code import DetachedBody
from sdfg_mma.codegen.launch import Launch, kernel_entry
from sdfg_mma.graph.edits import as_argument
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.nodes import Block

KERNEL_GRAPH = "mma"  # its kernel is named after it


class Detached(NamedTuple):
    graph: dace.SDFG  # the same for all targets
    target: str
    arguments: tuple[str, ...]  # what its launch passes


def detach_kernels(sdfg: dace.SDFG) -> list[Detached]:
    """Leaves the host's part. Returns the kernels by slot."""
    kernels: list[Detached] = []
    for launch, state in list(sdfg.all_nodes_recursive()):
        is_launch = isinstance(launch, nodes.MapEntry) and launch.map.schedule == Launch
        if is_launch and (body := _plain_body(state, launch)):
            arguments, constants = _arguments(state, launch, body)
            graph = _kernel_graph(state, launch, body, arguments, constants)
            kernels.append(Detached(graph, launch.map.schedule.target, tuple(arguments)))
            _replace_body(state, body, len(kernels) - 1, arguments)
            body.sdfg.parent, body.sdfg.parent_sdfg, body.sdfg.parent_nsdfg_node = graph.start_block, graph, body
    for graph in (sdfg, *(kernel.graph for kernel in kernels)):
        graph.reset_cfg_list()
    return kernels


def _plain_body(state: dace.SDFGState, launch: nodes.MapEntry) -> nodes.NestedSDFG | None:
    """The nested graph that is all of a kernel, as we build it. What a user has made of one otherwise stays."""
    kernel_entry(state, launch)
    scope = state.scope_subgraph(launch).nodes()
    maps = [node for node in scope if isinstance(node, nodes.MapEntry)]
    body, *others = [node for node in scope if not isinstance(node, nodes.MapEntry | nodes.MapExit)] or [None]
    if others or len(maps) != 3 or not isinstance(body, nodes.NestedSDFG):
        return None
    if any(not name.startswith("IN_") for entry in maps for name in entry.in_connectors):
        return None
    graphs = list(body.sdfg.all_sdfgs_recursive())
    descs = [desc for graph in graphs for desc in graph.arrays.values() if desc.transient]
    needs_host = (
        any(map(_needs_host, [*scope, *(node for node, _ in body.sdfg.all_nodes_recursive())]))
        or any(code.as_string for graph in graphs for code in graph.global_code.values())
        or any(not isinstance(desc, data.View) and _is_allocated_by_host(desc) for desc in descs)
    )
    return None if needs_host else body


def _needs_host(node: Any) -> bool:
    """Whether it may ask for libraries, or report to the host."""
    if isinstance(node, nodes.LibraryNode) and not isinstance(node, Block):
        return True
    if isinstance(node, nodes.CodeNode) and node.environments - DEVICE_ENVIRONMENTS:
        return True
    return hasattr(node, "instrument") and node.instrument.name != "No_Instrumentation"


def _is_allocated_by_host(desc: data.Data) -> bool:
    return bool(desc.storage == dace.StorageType.GPU_Global or symbols_of([desc.total_size]))


def _arguments(
    state: dace.SDFGState, launch: nodes.MapEntry, body: nodes.NestedSDFG
) -> tuple[dict[str, data.Data], dict[str, Any]]:
    """The containers and symbols that the kernel may use, and the constants."""
    sdfg, scope = state.sdfg, state.scope_subgraph(launch)
    memlets = [edge.data for edge in state.all_edges(body) if edge.data.data]
    containers = {name: as_argument(sdfg.arrays[name]) for name in sorted({memlet.data for memlet in memlets})}
    maps = [node.map for node in scope.nodes() if isinstance(node, nodes.MapEntry)]
    users = [body, *memlets, *containers.values(), *(one.range for one in maps)]
    used = {str(symbol) for user in users for symbol in user.free_symbols} - {p for one in maps for p in one.params}
    tasklets = (node for node, _ in body.sdfg.all_nodes_recursive() if isinstance(node, nodes.Tasklet))
    words = {word for tasklet in tasklets for word in re.findall(r"\w+", tasklet.code.as_string)}
    constants = {name: value for name, value in _constants(sdfg).items() if name in used | words}
    types = state.symbols_defined_at(launch)
    symbols = {name: data.Scalar(types[name]) for name in sorted(used - constants.keys() - containers.keys())}
    return containers | symbols, constants


def _constants(sdfg: dace.SDFG) -> dict[str, Any]:
    """With their descriptors, and with those of the graphs around it."""
    return (_constants(sdfg.parent_sdfg) if sdfg.parent_sdfg else {}) | dict(sdfg.constants_prop)


def _kernel_graph(
    state: dace.SDFGState,
    launch: nodes.MapEntry,
    body: nodes.NestedSDFG,
    arguments: dict[str, data.Data],
    constants: dict[str, Any],
) -> dace.SDFG:
    """Takes the body, and copies the maps around it."""
    graph = dace.SDFG(KERNEL_GRAPH)
    for name, (desc, value) in constants.items():
        graph.add_constant(name, value, desc)
    for name, desc in arguments.items():
        if name not in state.sdfg.arrays:
            graph.add_symbol(name, desc.dtype)
    for name, desc in arguments.items():
        if name in state.sdfg.arrays:
            graph.add_datadesc(name, desc.clone())
    own, scope = graph.add_state("launch"), state.scope_subgraph(launch)
    memo: dict[int, Any] = {}  # an entry and its exit share their map
    twins = {node: node if node is body else copy.deepcopy(node, memo) for node in scope.nodes()}
    twins[launch].map.schedule = Launch(cluster=launch.map.schedule.cluster)
    own.add_nodes_from(twins.values())
    for edge in dict.fromkeys(edge for node in scope.nodes() for edge in state.all_edges(node)):
        if edge.data.data or {edge.src, edge.dst} <= twins.keys():
            source = (twins[edge.src], edge.src_conn) if edge.src in twins else (own.add_read(edge.data.data), None)
            target = (twins[edge.dst], edge.dst_conn) if edge.dst in twins else (own.add_write(edge.data.data), None)
            own.add_edge(*source, *target, copy.deepcopy(edge.data))
    for _, _, desc in graph.arrays_recursive():
        if isinstance(desc, data.Array):
            desc.optional = None  # simplifying sets it, and no kernel asks
    return graph


def _replace_body(state: dace.SDFGState, body: nodes.NestedSDFG, slot: int, arguments: dict[str, data.Data]) -> None:
    entering, leaving = state.in_edges(body), state.out_edges(body)
    inputs, outputs = (
        {edge: edge.data.data and f"__{side}_{place}" for place, edge in enumerate(edges)}
        for side, edges in (("in", entering), ("out", leaving))
    )
    symbols = [name for name in arguments if name not in state.sdfg.arrays]
    connectors = (dict.fromkeys(filter(None, names.values())) for names in (inputs, outputs))
    state.add_node(stub := DetachedBody(slot, arguments, symbols, *connectors))
    for edge, connector in inputs.items():
        state.add_edge(edge.src, edge.src_conn, stub, connector, edge.data)
    for edge, connector in outputs.items():
        state.add_edge(stub, connector, edge.dst, edge.dst_conn, edge.data)
    state.remove_node(body)
