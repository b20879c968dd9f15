"""Copies that DaCe's simplify() has turned into views, although they broadcast, convert or have other strides."""

import math
from typing import Any

import dace
import sympy
from dace import data, nodes
from dace.libraries.standard import Reduce
from dace.sdfg import utils

from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.graph.scopes import is_view, subset_in
from sdfg_mma.passes.copies import add_assignment, has_shape_of, lined_up
from sdfg_mma.product.fused import FusedNode
from sdfg_mma.product.reading import is_product, result_type
from sdfg_mma.product.tensor import Tensor


def repair_views(sdfg: dace.SDFG) -> None:
    for view, state in list(sdfg.all_nodes_recursive()):
        if isinstance(view, nodes.AccessNode) and isinstance(state.sdfg.arrays.get(view.data), data.ArrayView):
            link, writes = utils.get_view_edge(state, view), state.in_edges(view)
            if link is not None and link.src is view and len(writes) == state.out_degree(view) == 1:
                _make_temporary(state, writes[0], link)
            if link is not None and is_view(state, view):
                _correct_strides(state, view, link)


def _correct_strides(state: dace.SDFGState, view: nodes.AccessNode, link: Any) -> None:
    """Such a view keeps the strides of the temporary that it was, or takes its array's without the slice's steps."""
    viewed, desc = utils.get_view_node(state, view), view.desc(state.sdfg)
    if viewed is None or "." in viewed.data or viewed.desc(state.sdfg).dtype != desc.dtype:
        return
    whole = viewed.desc(state.sdfg)
    own, part = Tensor.of(view.data, desc, ()), Tensor.of(viewed.data, whole, (), subset_in(viewed, link))
    if desc.shape == whole.shape and not any(isinstance(node, Reduce) for node in state.predecessors(view)):
        return  # the user's own, which reads the same memory in another order
    if not has_shape_of(own, part) or not (places := lined_up(own, part)):
        return
    axes = {axis: place for axis, place in enumerate(places) if place is not None}
    wanted = {axis: whole.strides[place] * part.ranges[place][2] for axis, place in axes.items()}
    packed = {axis: math.prod(desc.shape[axis + 1 :]) for axis in axes}
    stepless = {axis: whole.strides[place] for axis, place in axes.items()}

    def has(strides: dict[int, Any]) -> bool:
        return all(provably_equal(desc.strides[axis], stride) for axis, stride in strides.items())

    if not has(wanted) and (has(packed) or has(stepless)):
        desc.strides = [wanted.get(axis, stride) for axis, stride in enumerate(desc.strides)]
        desc.total_size = 1 + sum((desc.shape[axis] - 1) * stride for axis, stride in wanted.items())


def _make_temporary(state: dace.SDFGState, write: Any, link: Any) -> None:
    sdfg, view, viewed = state.sdfg, link.src, state.memlet_path(link)[-1].dst
    if not isinstance(viewed, nodes.AccessNode) or write.data.data != view.data or "." in viewed.data:
        return
    desc, covered = view.desc(sdfg), subset_in(viewed, link)
    source, target = Tensor.of(view.data, desc, ()), Tensor.of(viewed.data, viewed.desc(sdfg), (), covered)
    # A stock product writes a converting view itself, and rounds only once.
    is_stock = is_product(write.src) and not isinstance(write.src, FusedNode)
    converts = result_type(state, write) != desc.dtype and not is_stock
    broadcasts = not provably_equal(sympy.Mul(*source.lengths), sympy.Mul(*target.lengths))
    if not ((converts or broadcasts or link.data.wcr) and lined_up(source, target)):
        return
    sdfg.arrays[view.data] = data.Array(desc.dtype, desc.shape, transient=True, storage=viewed.desc(sdfg).storage)
    add_assignment(state, source, target, (view, None), (link.dst, link.dst_conn), link.data.wcr)
    state.remove_edge(link)
    view.remove_out_connector("views")
