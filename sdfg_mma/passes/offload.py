"""Moving a graph to the GPU, with DaCe's own transformations."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import dace
from dace import data, nodes

from sdfg_mma.codegen.environments import MmaDevice
from sdfg_mma.errors import MmaError, UnsupportedInKernel
from sdfg_mma.graph.scopes import enclosing_maps, enclosing_nodes, root_container
from sdfg_mma.nodes import Block
from sdfg_mma.passes.callbacks import keep_callbacks_on_host
from sdfg_mma.passes.decisions import decide, product_nodes
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.ranges import name_tangled_bounds
from sdfg_mma.passes.replacing import keep_implicit_addend
from sdfg_mma.product.fused import FusedMap, FusedNode

Schedule, Storage = dace.ScheduleType, dace.StorageType
_COMMUNICATION = "dace.libraries.comm.", "dace.libraries.pblas."


def needs_offload(sdfg: dace.SDFG) -> bool:
    """A graph that holds our blocks is never moved: DaCe would turn their thread-block maps into loops."""
    if any(_is_block(node) for node, _ in sdfg.all_nodes_recursive()) or communicates_on_host(sdfg):
        return False
    maps = [(state, node) for node, state in sdfg.all_nodes_recursive() if isinstance(node, FusedMap)]
    if ours := product_nodes(sdfg) + maps:
        return not all(is_on_gpu(state, node) for state, node in ours)
    return not any(desc.storage == Storage.GPU_Global for desc in sdfg.arrays.values())


def communicates_on_host(sdfg: dace.SDFG) -> bool:
    """Such a graph stays where it is, since MPI may be unable to read GPU memory. Products copy their operands."""
    return any(
        _communicates(node)
        and all(
            state.sdfg.arrays[e.data.data].storage != Storage.GPU_Global for e in state.all_edges(node) if e.data.data
        )
        for node, state in sdfg.all_nodes_recursive()
    )


def _communicates(node: Any) -> bool:
    """Lowered or not."""
    return any(name.startswith(_COMMUNICATION) for name in (type(node).__module__, *getattr(node, "environments", ())))


def offload(sdfg: dace.SDFG, options: Options) -> None:
    """Host arguments stay where they are, and are copied in and out.

    A map becomes a kernel, unless a product in it could not be expanded there: then it becomes a loop on the host.
    """
    name_tangled_bounds(sdfg)
    while (stuck := _stuck_in_kernel(sdfg, options)) is not None:
        _outermost_map_to_loop(*stuck)
    _apply_gpu_transformations(sdfg)
    keep_callbacks_on_host(sdfg)


def _stuck_in_kernel(sdfg: dace.SDFG, options: Options) -> tuple[dace.SDFGState, nodes.LibraryNode] | None:
    mapped = [(state, node) for state, node in product_nodes(sdfg) if enclosing_maps(state, node)]
    if not mapped:
        return None
    twins: dict[int, Any] = {}
    _apply_gpu_transformations(rehearsal := copy.deepcopy(sdfg, twins))
    states = {node: state for state, node in product_nodes(rehearsal)}
    for state, node in mapped:
        try:
            decide(states[twins[id(node)]], twins[id(node)], options)
        except UnsupportedInKernel:
            return state, node
        except MmaError:
            continue
    return None


def _outermost_map_to_loop(state: dace.SDFGState, node: nodes.Node) -> None:
    from dace.transformation.dataflow import MapExpansion, MapToForLoop  # slow to import

    state, entry = [(at, outer) for at, outer in enclosing_nodes(state, node) if isinstance(outer, nodes.MapEntry)][-1]
    if len(entry.map.params) > 1:
        entry = MapExpansion.apply_to(state.sdfg, map_entry=entry, save=False)[0]
    MapToForLoop.apply_to(state.sdfg, map_entry=entry, save=False, verify=False)


def _apply_gpu_transformations(sdfg: dace.SDFG) -> None:
    from sdfg_mma.passes.gpu_transform import OffloadUnsimplified  # slow to import

    for state, node in product_nodes(sdfg):
        keep_implicit_addend(state, node)
    maps = (node.map for node, _ in sdfg.all_nodes_recursive() if isinstance(node, nodes.MapEntry))
    thread_maps = [one for one in maps if one.schedule == Schedule.GPU_ThreadBlock]
    with dace.config.set_temporary("store_history", value=False), _without_orders(sdfg):
        sdfg.apply_transformations(OffloadUnsimplified, validate=False)
    sdfg.validate()
    for thread_map in thread_maps:
        thread_map.schedule = Schedule.GPU_ThreadBlock


@contextlib.contextmanager
def _without_orders(sdfg: dace.SDFG) -> Iterator[None]:
    """DaCe would take an empty edge for data that flows, and fails on one at a tasklet."""
    orders = [(state, edge) for state in sdfg.states() for edge in state.edges() if _only_orders(state, edge)]
    for state, edge in orders:
        state.remove_edge(edge)
    yield
    for state, edge in orders:  # a tasklet may have got a map around it
        first, second = (
            state.entry_node(end) if isinstance(end, nodes.Tasklet) else None for end in (edge.src, edge.dst)
        )
        state.add_nedge(state.exit_node(first) if first else edge.src, second or edge.dst, dace.Memlet())


def _only_orders(state: dace.SDFGState, edge: Any) -> bool:
    is_outermost = edge.data.is_empty() and not isinstance(edge.dst, nodes.ExitNode) and not state.entry_node(edge.dst)
    return is_outermost and all(
        any(one.data.data for one in state.all_edges(end)) or not isinstance(end, nodes.AccessNode)
        for end in (edge.src, edge.dst)
    )


def move_arguments_to_gpu(sdfg: dace.SDFG) -> None:
    """Makes device arrays of the arguments that have no storage of their own and that the host does not touch."""
    everything_moves = needs_offload(sdfg)
    for name, desc in sdfg.arrays.items():
        is_open = isinstance(desc, data.Array) and not desc.transient and desc.storage == Storage.Default
        if is_open and (everything_moves or _is_only_copied(sdfg, name)):
            desc.storage = Storage.GPU_Global


def _is_block(node: Any) -> bool:
    """Lowered or not."""
    return isinstance(node, Block) or MmaDevice.full_class_path() in getattr(node, "environments", ())


def _is_only_copied(sdfg: dace.SDFG, name: str) -> bool:
    for state in sdfg.states():
        for access in (access for access in state.data_nodes() if access.data == name):
            for other in state.neighbors(access), state.predecessors(access):
                if not all(
                    isinstance(n, nodes.AccessNode) and n.desc(sdfg).storage == Storage.GPU_Global for n in other
                ):
                    return False
    blocks = sdfg.all_control_flow_blocks()
    in_conditions = {
        symbol
        for block in blocks
        for symbol in block.used_symbols(True, with_contents=False)
        if not isinstance(block, dace.SDFGState)
    }
    return name not in in_conditions and all(name not in edge.data.free_symbols for edge in sdfg.all_interstate_edges())


def is_on_gpu(state: dace.SDFGState, node: nodes.LibraryNode) -> bool:
    schedules = {entry.map.schedule for entry in enclosing_maps(state, node)}
    roots = [root_container(state, edge) for edge in state.all_edges(node) if edge.data.data]
    descs = [owner.arrays[name] for owner, name in roots]
    if isinstance(node, FusedNode):  # it takes the host's scalars by value
        written = {edge.data.data for edge in state.out_edges(node)}
        descs = [
            desc
            for desc, (_, name) in zip(descs, roots, strict=True)
            if name in written or not isinstance(desc, data.Scalar)
        ]
    if Schedule.GPU_Device in schedules:
        return all(desc.storage == Storage.GPU_Global or desc.transient for desc in descs)
    return schedules <= {Schedule.Sequential} and all(desc.storage == Storage.GPU_Global for desc in descs)
