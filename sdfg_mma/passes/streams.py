"""Letting a call return while the GPU still works. Both steps are for a lowered graph that runs on a single stream."""

from typing import Any

import dace
from dace import data, nodes
from dace.sdfg.scope import is_devicelevel_gpu

from sdfg_mma.codegen.environments import MmaHost
from sdfg_mma.codegen.memory import BORROWED_KEY
from sdfg_mma.graph.scopes import enclosing_maps

Lifetime, Schedule, Storage = dace.AllocationLifetime, dace.ScheduleType, dace.StorageType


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
    """Drops DaCe's wait at the end of each state, unless the host ever looks at what the GPU made."""
    states = [state for graph in sdfg.all_sdfgs_recursive() for state in graph.states()]
    host_states = [state for state in states if not is_devicelevel_gpu(state.sdfg, state, None)]
    if all(_only_queues_work(state, node) for state in host_states for node in _host_nodes(state, None)):
        for state in host_states:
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


def _only_queues_work(state: dace.SDFGState, node: nodes.Node) -> bool:
    if isinstance(node, nodes.AccessNode):
        sources = [state.memlet_path(edge)[0].src for edge in state.in_edges(node) if not edge.data.is_empty()]
        copied = [source.desc(state.sdfg) for source in sources if isinstance(source, nodes.AccessNode)]
        desc = node.desc(state.sdfg)
        on_gpu = desc.storage == Storage.GPU_Global
        # A copy from the host too must end within the call, while its source lives.
        crosses = any((one.storage == Storage.GPU_Global) != on_gpu for one in copied)
        return (on_gpu or isinstance(desc, data.Scalar)) and not crosses
    if isinstance(node, nodes.Tasklet):  # ours only look at addresses
        touched = [state.sdfg.arrays[edge.data.data] for edge in state.all_edges(node) if edge.data.data]
        is_arithmetic = not node.has_side_effects(state.sdfg) and all(
            one.storage != Storage.GPU_Global for one in touched
        )
        return is_arithmetic or MmaHost.full_class_path() in node.environments
    if isinstance(node, nodes.MapEntry):
        return (
            node.map.schedule not in (*dace.dtypes.CPU_SCHEDULES, Schedule.Default)
            or node.map.schedule == Schedule.Sequential
        )
    return isinstance(node, nodes.NestedSDFG | nodes.MapExit)
