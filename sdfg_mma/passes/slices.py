"""Connecting a product straight to the containers that its operands are slices of.

DaCe computes a view's offset in 32 bits, where our blocks use 64, and a view hides which part of a container it is.
"""

from typing import Any

import dace
from dace import data, nodes, subsets
from dace.sdfg import utils

from sdfg_mma.graph.scopes import is_view, subset_in
from sdfg_mma.product.reading import OperandEdges, result_type
from sdfg_mma.product.tensor import Tensor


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
    outer = Tensor.of("", whole, (), covered)
    if len(view.shape) != 2 or any(view.offset) or (axes := outer.axes_of_slice(view)) is None:
        return None
    # Only the last two dimensions may be a matrix's if it has an extent of 1, or if it could be taken for a batch.
    own = [None if extent == 1 and len(axes) == 2 else axis for axis, extent in enumerate(view.shape)]
    return Tensor.of("", view, (None, None), part).within(outer, axes).memlet.subset if axes[-2:] == own else None
