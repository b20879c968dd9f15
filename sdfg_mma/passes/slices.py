"""Connecting a product straight to the containers that its operands are slices of.

DaCe computes a view's offset in 32 bits, where our blocks use 64, and a view hides which part of a container it is.
"""

from typing import Any

import dace
from dace import data, nodes, subsets
from dace.sdfg import utils

from sdfg_mma.graph.extents import exact, provably_equal, range_length
from sdfg_mma.graph.scopes import is_view, subset_in
from sdfg_mma.product.reading import OperandEdges, result_type


def bypass_slices(state: dace.SDFGState, node: nodes.LibraryNode) -> None:
    result = OperandEdges.of(state, node).y
    state.sdfg.arrays[result.data.data].dtype = result_type(state, result)
    while any(_bypass(state, node, edge) for edge in state.all_edges(node) if edge.data.data):
        pass


def _bypass(state: dace.SDFGState, node: nodes.LibraryNode, edge: Any) -> bool:
    reads = edge.dst is node
    view = edge.src if reads else edge.dst
    if not is_view(state, view):
        return False
    beyond = state.in_edges(view) if reads else state.out_edges(view)
    if beyond != [utils.get_view_edge(state, view)] or (not reads and state.in_degree(view) > 1):
        return False
    (link,), viewed = beyond, utils.get_view_node(state, view)
    if viewed is None or link.data.wcr is not None or "." in viewed.data:
        return False
    covered = subset_in(viewed, link)
    whole = viewed.desc(state.sdfg)
    subset = _in_viewed(edge.data.subset, view.desc(state.sdfg), covered or subsets.Range.from_array(whole), whole)
    if subset is None:
        return False

    memlet = dace.Memlet(data=viewed.data, subset=subset, wcr=edge.data.wcr, dynamic=edge.data.dynamic)
    state.remove_edge(edge)
    if reads:
        state.add_edge(link.src, link.src_conn, node, edge.dst_conn, memlet)
    else:
        state.add_edge(node, edge.src_conn, link.dst, link.dst_conn, memlet)
    if state.degree(view) == 1:
        state.remove_node(view)
        if not any(access.data == view.data for other in state.sdfg.states() for access in other.data_nodes()):
            state.sdfg.remove_data(view.data, validate=False)
    return True


def _in_viewed(part: subsets.Range, view: data.Data, covered: subsets.Range, whole: data.Data) -> subsets.Range | None:
    """A part of a matrix view in the viewed container's indices; None unless the view is a plain slice."""
    ranges = [tuple(map(exact, bounds)) for bounds in covered.ndrange()]
    axes = [0, 1] if len(ranges) == 2 else [axis for axis, bounds in enumerate(ranges) if range_length(*bounds) != 1]
    if len(view.shape) != 2 or len(axes) != 2 or view.dtype != whole.dtype or any(view.offset):
        return None
    for axis, extent, stride, bounds in zip(axes, view.shape, view.strides, part.ndrange(), strict=True):
        start, _, step = ranges[axis]
        if not (
            provably_equal(extent, range_length(*ranges[axis])) and provably_equal(stride, whole.strides[axis] * step)
        ):
            return None
        first, last, inner_step = map(exact, bounds)
        ranges[axis] = start + step * first, start + step * last, step * inner_step
    # Only the last two dimensions may be a matrix's if it has an extent of 1, or if it could be taken for a batch.
    return subsets.Range(ranges) if axes == [len(ranges) - 2, len(ranges) - 1] else None
