"""What must hold of a graph with our kernels before code is generated for it."""

from typing import Any

import dace
from dace import data, dtypes, nodes
from dace.sdfg import utils
from dace.sdfg.scope import is_in_scope

from sdfg_mma.arch.swizzle import TILE_ALIGNMENT
from sdfg_mma.codegen.environments import MmaDevice
from sdfg_mma.errors import MmaError


def check_thread_blocks(sdfg: dace.SDFG) -> None:
    """DaCe's GPU transformations turn a thread-block map into a serial loop, which would be silently wrong."""
    for node, state in sdfg.all_nodes_recursive():
        is_ours = isinstance(node, nodes.Tasklet) and MmaDevice.full_class_path() in node.environments
        if (
            is_ours
            and node.out_connectors
            and not is_in_scope(state.sdfg, state, node, [dtypes.ScheduleType.GPU_ThreadBlock])
        ):
            raise MmaError(f"{node} has lost its GPU_ThreadBlock map: move the graph to the GPU before expanding.")


def put_tiles_first(root: dace.SDFG) -> None:
    """DaCe packs a graph's shared containers in the order of their names, and ignores their alignment."""
    from dace.transformation.passes.gpu_shared_memory import is_shared_container  # slow to import

    for sdfg in root.all_sdfgs_recursive():
        shared = {name: desc for name, desc in sdfg.arrays.items() if is_shared_container(desc)}
        tiles = {name for name, desc in shared.items() if desc.alignment == TILE_ALIGNMENT}
        last = max(tiles, default="")
        for name in sorted(name for name in shared.keys() - tiles if name < last):
            sdfg.replace(name, dace.utils.find_new_name(f"{last}_{name}", {*sdfg.arrays, *sdfg.symbols}))


def check_tile_alignment(kernel: Any) -> None:
    for node, state in kernel.all_nodes_recursive():
        desc = node.desc(state.sdfg) if isinstance(node, nodes.AccessNode) else None
        if isinstance(desc, data.View) and desc.alignment == TILE_ALIGNMENT:
            offset = utils.get_view_edge(state, node).data.subset.min_element()[0]
            if offset % TILE_ALIGNMENT:
                raise MmaError(
                    f"{node.data} would start at byte {offset} of shared memory, no multiple of {TILE_ALIGNMENT}: "
                    "move it to the kernel's outermost graph, or pad the shared containers of the graphs around it."
                )
