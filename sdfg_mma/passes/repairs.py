"""Assignments that DaCe's simplify() has turned into views, although they broadcast or convert."""

from typing import Any

import dace
import sympy
from dace import data, nodes, subsets
from dace.sdfg import utils

from sdfg_mma.product.extents import provably_equal
from sdfg_mma.product.fused import FusedNode
from sdfg_mma.product.graph_edits import CopyEnd, add_copy_map, point
from sdfg_mma.product.reading import is_product, result_type
from sdfg_mma.product.scopes import subset_in
from sdfg_mma.product.tensor import Tensor


def repair_views(sdfg: dace.SDFG) -> None:
    """Each becomes a temporary and a map again."""
    for view, state in list(sdfg.all_nodes_recursive()):
        if isinstance(view, nodes.AccessNode) and isinstance(state.sdfg.arrays.get(view.data), data.ArrayView):
            link, writes = utils.get_view_edge(state, view), state.in_edges(view)
            if link is not None and link.src is view and len(writes) == state.out_degree(view) == 1:
                _repair(state, writes[0], link)


def _repair(state: dace.SDFGState, write: Any, link: Any) -> None:
    sdfg, view, viewed = state.sdfg, link.src, state.memlet_path(link)[-1].dst
    if not isinstance(viewed, nodes.AccessNode) or write.data.data != view.data or "." in viewed.data:
        return
    desc, covered = view.desc(sdfg), subset_in(viewed, link)
    source, target = Tensor.of(view.data, desc, ()), Tensor.of(viewed.data, viewed.desc(sdfg), (), covered)
    # A stock product writes a converting view itself, and rounds only once.
    is_stock = is_product(write.src) and not isinstance(write.src, FusedNode)
    converts = result_type(state, write) != desc.dtype and not is_stock
    broadcasts = not provably_equal(sympy.Mul(*source.lengths), sympy.Mul(*target.lengths))
    if not ((converts or broadcasts or link.data.wcr) and (places := _lined_up(source, target))):
        return
    sdfg.arrays[view.data] = data.Array(desc.dtype, desc.shape, transient=True, storage=viewed.desc(sdfg).storage)
    indices = [dace.symbol(sdfg.find_new_symbol(f"mma_index_{axis}")) for axis in range(len(target.ranges))]
    ranges = {index.name: subsets.Range([(0, n - 1, 1)]) for index, n in zip(indices, target.lengths, strict=True)}
    on_gpu = target.desc.storage == dace.StorageType.GPU_Global and state.entry_node(view) is None
    read = dace.Memlet(data=view.data, subset=point(0 if axis is None else indices[axis] for axis in places))
    written = point(start + step * index for (start, _, step), index in zip(target.ranges, indices, strict=True))
    writes = [dace.Memlet(data=viewed.data, subset=part, wcr=link.data.wcr) for part in (target.memlet.subset, written)]
    ends = CopyEnd(view, None, sdfg.make_array_memlet(view.data), read), CopyEnd(link.dst, link.dst_conn, *writes)
    add_copy_map(state, ranges, *ends, dace.ScheduleType.GPU_Device if on_gpu else dace.ScheduleType.Default)
    state.remove_edge(link)
    view.remove_out_connector("views")


def _lined_up(source: Tensor, target: Tensor) -> list[int | None] | None:
    """The target's dimension for each of the source's, from the right; None unless one broadcasts to the other."""
    left, places = list(range(len(target.ranges))), list[int | None]()
    for length in reversed(source.lengths):
        while length != 1 and left and target.lengths[left[-1]] == 1:
            left.pop()
        axis = left.pop() if left else None
        if length != 1 and (axis is None or not provably_equal(length, target.lengths[axis])):
            return None
        places.append(None if length == 1 else axis)
    return places[::-1]
