"""Keeping DaCe's own kernels within CUDA's grid, whose second and third dimensions end at 65535."""

import dace
import sympy
from dace import nodes, subsets
from dace.sdfg import infer_types
from dace.sdfg.scope import is_devicelevel_gpu

from sdfg_mma.graph.edits import enclose
from sdfg_mma.graph.extents import exact, range_length
from sdfg_mma.passes.ranges import name_tangled_bounds

_LONGEST_SIDE = 65535


def fit_grids(sdfg: dace.SDFG) -> None:
    """Lowers all library nodes, and lets the threads of each plain GPU map stride over its outer dimensions."""
    infer_types.infer_connector_types(sdfg)
    infer_types.set_default_schedule_and_storage_types(sdfg, None)
    sdfg.expand_library_nodes()
    name_tangled_bounds(sdfg)
    infer_types.set_default_schedule_and_storage_types(sdfg, None)
    for entry, state in list(sdfg.all_nodes_recursive()):
        if isinstance(entry, nodes.MapEntry) and _is_plain_kernel(state, entry):
            _stride_outer_dimensions(state, entry)


def _is_plain_kernel(state: dace.SDFGState, entry: nodes.MapEntry) -> bool:
    """One whose threads nobody has arranged."""
    if entry.map.schedule != dace.ScheduleType.GPU_Device or is_devicelevel_gpu(state.sdfg, state, entry):
        return False
    inside = (node for node, _ in state.scope_subgraph(entry, False, False).all_nodes_recursive())
    has_threads = any(isinstance(n, nodes.MapEntry) and n.map.schedule != dace.ScheduleType.Sequential for n in inside)
    has_dynamic_range = any(not name.startswith("IN_") for name in entry.in_connectors)
    return entry.map.gpu_block_size is None and not has_threads and not has_dynamic_range


def _stride_outer_dimensions(state: dace.SDFGState, entry: nodes.MapEntry) -> None:
    own, ranges = entry.map, list(entry.map.range.ndrange())
    if len(ranges) == 1:
        own.gpu_block_size = [256, 1, 1]
        return
    in_z = max(1, len(ranges) - 2)  # DaCe folds all but the last two into z
    limits = [int(_LONGEST_SIDE ** (1 / in_z))] * (len(ranges) - 2) + [_LONGEST_SIDE, None]
    outer, inner = {}, []
    for name, (start, end, step), limit in zip(own.params, ranges, limits, strict=True):
        count, first = range_length(start, end, step), dace.symbol(state.sdfg.find_new_symbol(f"{name}_first"))
        outer[first.name] = (0, (count if limit is None else sympy.Min(count, limit)) - 1, 1)
        at = exact(start) + exact(step) * first
        inner.append((at, at, 1) if limit is None else (at, end, exact(step) * limit))
    kernel, _ = enclose(state, entry, state.exit_node(entry), own.label, outer, dace.ScheduleType.GPU_Device)
    kernel.map.gpu_block_size, own.range, own.schedule = [32, 8, 1], subsets.Range(inner), dace.ScheduleType.Sequential
