"""Letting a call return while the GPU still works. Both steps are for a lowered graph that runs on a single stream."""

from typing import Any

import dace
from dace import data, nodes
from dace.sdfg.scope import is_devicelevel_gpu

from sdfg_mma.codegen.environments import MmaHost
from sdfg_mma.codegen.memory import BORROWED_KEY
from sdfg_mma.graph.scopes import copy_ends, enclosing_maps
from sdfg_mma.nodes import Block

Lifetime, Schedule, Storage = dace.AllocationLifetime, dace.ScheduleType, dace.StorageType
_SEEN_BY_GPU = Storage.GPU_Global, Storage.CPU_Pinned
_PARALLEL_ON_HOST = [one for one in dace.dtypes.CPU_SCHEDULES if one != Schedule.Sequential]


def borrow_temporaries(sdfg: dace.SDFG) -> None:
    """DaCe would allocate and free them in every call, and freeing waits for the GPU."""
    users: dict[tuple[dace.SDFG, str], bool] = {}
    for node, state in sdfg.all_nodes_recursive():
        if isinstance(node, nodes.AccessNode) and _is_temporary(state.sdfg.arrays.get(node.data)):
            # Only the calling thread may borrow.
            is_serial = all(entry.map.schedule == Schedule.Sequential for entry in enclosing_maps(state, node))
            users[state.sdfg, node.data] = users.get((state.sdfg, node.data), True) and is_serial
    for (owner, name), is_serial in users.items():
        if is_serial:
            owner.arrays[name].location = owner.arrays[name].location | {BORROWED_KEY: "1"}


def drop_host_waits(sdfg: dace.SDFG) -> None:
    """Drops DaCe's wait at the end of each state that copies nothing to or from the host.

    All stay if the host runs code that might look at what the GPU made, such as a callback.
    """
    states = [state for graph in sdfg.all_sdfgs_recursive() for state in graph.states()]
    host_states = [state for state in states if not is_devicelevel_gpu(state.sdfg, state, None)]
    waiting = [
        (state, node) for state in host_states for node in _host_nodes(state, None) if why_host_waits(state, node)
    ]
    is_pinned = any(desc.storage == Storage.CPU_Pinned for _, _, desc in sdfg.arrays_recursive())
    if not is_pinned and all(isinstance(node, nodes.AccessNode) for _, node in waiting):
        for state in set(host_states) - {state for state, _ in waiting}:
            state.nosync = True


def _is_temporary(desc: Any) -> bool:
    return (
        type(desc) in (data.Array, data.Scalar)
        and desc.transient
        and desc.storage == Storage.GPU_Global
        and desc.lifetime in (Lifetime.Scope, Lifetime.State, Lifetime.SDFG, Lifetime.Global)
        and not (getattr(desc, "pool", False) or desc.start_offset)
    )


def _host_nodes(state: dace.SDFGState, scope: nodes.EntryNode | None) -> list[nodes.Node]:
    own = state.scope_children()[scope]
    loops = [node for node in own if isinstance(node, nodes.MapEntry) and node.map.schedule == Schedule.Sequential]
    return [*own, *(node for loop in loops for node in _host_nodes(state, loop))]


def why_host_waits(state: dace.SDFGState, node: nodes.Node) -> str:
    """For a node that the host runs; empty if it only queues work."""
    sdfg, everywhere = state.sdfg, "so the host waits after every state"
    for source, target in copy_ends(state, node):
        # A copy from the host too must end within the call, while its source lives.
        on_gpu = [end.desc(sdfg).storage == Storage.GPU_Global for end in (source, target)]
        if on_gpu[0] != on_gpu[1]:
            return f"{source.data} is copied {'to' if on_gpu[0] else 'from'} the host"
    if isinstance(node, nodes.Tasklet) and MmaHost.full_class_path() not in node.environments:  # ours read no element
        touched = [sdfg.arrays[edge.data.data] for edge in state.all_edges(node) if edge.data.data]
        if node.has_side_effects(sdfg) or any(one.storage in _SEEN_BY_GPU for one in touched):
            return f"{node.label} runs on the host, {everywhere}"
    if isinstance(node, nodes.MapEntry) and node.map.schedule in _PARALLEL_ON_HOST:
        return f"the map {node.map.label} runs on the host, {everywhere}"
    if isinstance(node, nodes.AccessNode) and node.desc(sdfg).storage == Storage.CPU_Pinned:
        return f"kernels may use {node.data} in the host's memory, {everywhere}"
    if isinstance(node, nodes.LibraryNode) and not isinstance(node, Block):
        return f"{node.label} may call a library, {everywhere}"
    return ""
