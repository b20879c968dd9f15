"""Calls back into Python, such as of `print`. DaCe's GPU transformation moves them into kernels, where none can run."""

import dace
from dace import nodes

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.scopes import enclosing_maps

Storage = dace.StorageType
_INTERPRETER = "__pystate"  # the container by which DaCe keeps callbacks in order


def keep_callbacks_on_host(sdfg: dace.SDFG) -> None:
    """After the transformation. Each works on copies of what lies on the GPU."""
    for node, state in list(sdfg.all_nodes_recursive()):
        if isinstance(node, nodes.Tasklet) and any(edge.data.data == _INTERPRETER for edge in state.all_edges(node)):
            state.sdfg.arrays[_INTERPRETER].storage = Storage.Register
            kernels = [one for one in enclosing_maps(state, node) if one.map.schedule == dace.ScheduleType.GPU_Device]
            if kernels and (kernels != [state.entry_node(node)] or kernels[0].map.range.num_elements() != 1):
                raise MmaError(f"{node.label} calls Python inside a map: move it out, or make the map a loop.")
            for entry in kernels:
                _unwrap(state, entry)
                _copy_around(state, node)


def _unwrap(state: dace.SDFGState, entry: nodes.MapEntry) -> None:
    (tasklet,), leaving = {edge.dst for edge in state.out_edges(entry)}, state.exit_node(entry)
    for edge in state.in_edges(tasklet):
        if edge.data.data:
            state.add_edge(state.memlet_path(edge)[0].src, None, tasklet, edge.dst_conn, edge.data)
    for edge in state.out_edges(tasklet):
        if edge.data.data:
            state.add_edge(tasklet, edge.src_conn, state.memlet_path(edge)[-1].dst, None, edge.data)
    state.remove_nodes_from([entry, leaving])


def _copy_around(state: dace.SDFGState, tasklet: nodes.Tasklet) -> None:
    sdfg, twins = state.sdfg, dict[str, str]()
    for edge in list(state.all_edges(tasklet)):
        if (desc := sdfg.arrays[name := edge.data.data]).storage != Storage.GPU_Global:
            continue
        if name not in twins:
            twin = desc.as_array() if isinstance(desc, dace.data.View) else desc.clone()
            twin.transient, twin.storage = (
                True,
                Storage.CPU_Heap if isinstance(desc, dace.data.Array) else Storage.Register,
            )
            twins[name] = sdfg.add_datadesc(f"host_{name}", twin, find_new_name=True)
        access, edge.data.data = state.add_access(twins[name]), twins[name]
        state.remove_edge(edge)
        if edge.dst is tasklet:
            state.add_nedge(edge.src, access, sdfg.make_array_memlet(name))
            state.add_edge(access, None, tasklet, edge.dst_conn, edge.data)
        else:
            state.add_edge(tasklet, edge.src_conn, access, None, edge.data)
            state.add_nedge(access, edge.dst, sdfg.make_array_memlet(name))
