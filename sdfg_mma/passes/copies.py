"""Data that DaCe would move wrongly. Its copies move bytes, and its library nodes ignore steps and target types."""

from typing import Any

import dace
from dace import data, nodes, subsets
from dace.libraries import blas, linalg
from dace.libraries.standard import Reduce
from dace.sdfg import utils

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.edits import CopyEnd, add_copy_map, point
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.graph.scopes import in_kernel, is_view, subset_in
from sdfg_mma.product.reading import is_product
from sdfg_mma.product.tensor import Tensor

_COMPUTING = tuple(f"dace.libraries.{name}." for name in ("blas", "fft", "linalg", "standard"))


def repair_copies(sdfg: dace.SDFG) -> None:
    for node, state in list(sdfg.all_nodes_recursive()):
        if isinstance(node, nodes.AccessNode):
            for edge in (edge for edge in state.out_edges(node) if _converts(state, edge)):
                _convert(state, edge)
        elif type(node).__module__.startswith(_COMPUTING) and not is_product(node):
            for edge in (edge for edge in state.all_edges(node) if edge.data.data):
                _pack(state, node, edge)


def has_shape_of(one: Tensor, other: Tensor) -> bool:
    """Apart from axes of length one."""
    sides = [[length for length in tensor.lengths if length != 1] for tensor in (one, other)]
    return len(sides[0]) == len(sides[1]) and all(map(provably_equal, *sides))


def lined_up(source: Tensor, target: Tensor) -> list[int | None] | None:
    """The target's dimension for each of the source's, from the right; None unless one broadcasts to the other."""
    if has_shape_of(source, target):
        axes = (axis for axis, length in enumerate(target.lengths) if length != 1)
        return [None if length == 1 else next(axes) for length in source.lengths]
    left, places = list(range(len(target.ranges))), list[int | None]()
    for length in reversed(source.lengths):
        while length != 1 and left and target.lengths[left[-1]] == 1:
            left.pop()
        axis = left.pop() if left else None
        if length != 1 and (axis is None or not provably_equal(length, target.lengths[axis])):
            return None
        places.append(None if length == 1 else axis)
    return places[::-1]


def add_assignment(
    state: dace.SDFGState, source: Tensor, target: Tensor, start: tuple[Any, Any], end: tuple[Any, Any], wcr: Any = None
) -> None:
    """A map for `target[...] = source`. `start` and `end` are the node and the connector on either side."""
    indices = [dace.symbol(state.sdfg.find_new_symbol(f"mma_index_{axis}")) for axis in range(len(target.ranges))]
    ranges = {index.name: subsets.Range([(0, n - 1, 1)]) for index, n in zip(indices, target.lengths, strict=True)}
    along = [0 if axis is None else indices[axis] for axis in lined_up(source, target) or ()]
    read, written = (
        point(first + step * index for (first, _, step), index in zip(one.ranges, at, strict=True))
        for one, at in ((source, along), (target, indices))
    )
    writes = [dace.Memlet(data=target.name, subset=part, wcr=wcr) for part in (target.memlet.subset, written)]
    ends = CopyEnd(*start, source.memlet, dace.Memlet(data=source.name, subset=read)), CopyEnd(*end, *writes)
    entry = add_copy_map(state, ranges, *ends)
    if in_kernel(state, entry):
        entry.map.schedule = dace.ScheduleType.Sequential
    elif target.desc.storage == dace.StorageType.GPU_Global:
        entry.map.schedule = dace.ScheduleType.GPU_Device


def _converts(state: dace.SDFGState, edge: Any) -> bool:
    if not isinstance(edge.dst, nodes.AccessNode) or edge.data.is_empty():
        return False
    if any(is_view(state, end) and utils.get_view_edge(state, end) is edge for end in (edge.src, edge.dst)):
        return False
    descs = [end.desc(state.sdfg) for end in (edge.src, edge.dst)]
    is_plain = edge.dst_conn != "set" and all(isinstance(desc, data.Array | data.Scalar) for desc in descs)
    return is_plain and descs[0].dtype != descs[1].dtype and {type(desc.dtype) for desc in descs} == {dace.typeclass}


def _convert(state: dace.SDFGState, edge: Any) -> None:
    source, target = (
        Tensor.of(end.data, end.desc(state.sdfg), (), subset_in(end, edge)) for end in (edge.src, edge.dst)
    )
    state.remove_edge(edge)
    if has_shape_of(source, target) and _is_on_gpu(source) == _is_on_gpu(target):
        add_assignment(state, source, target, (edge.src, None), (edge.dst, None), edge.data.wcr)
        return
    converted, access = _temporary(state, edge.src, source, target.dtype)
    add_assignment(state, source, converted, (edge.src, None), (access, None))
    rest = converted.memlet
    rest.other_subset, rest.wcr = subset_in(edge.dst, edge), edge.data.wcr
    state.add_nedge(access, edge.dst, rest)


def _pack(state: dace.SDFGState, node: nodes.LibraryNode, edge: Any) -> None:
    """Puts a packed temporary between the node and an operand that it would misread or miswrite."""
    name, reads = edge.data.data, edge.dst is node
    outer = Tensor.of(name, state.sdfg.arrays[name], (), edge.data.subset)
    dtype = outer.dtype if reads else _written_type(state, node) or outer.dtype
    is_dense = all(step == 1 or length == 1 for (_, _, step), length in zip(outer.ranges, outer.lengths, strict=True))
    if isinstance(node, linalg.Transpose):
        node.dtype = dtype
    if is_dense and dtype == outer.dtype:
        return
    if not reads and isinstance(node, Reduce) and node.identity is None:
        raise MmaError(f"{node.label} reduces into a stepped slice of {name}: give it an identity.")
    packed, access = _temporary(state, node, outer, dtype)
    state.remove_edge(edge)
    if reads:
        state.add_edge(access, None, node, edge.dst_conn, packed.memlet)
        add_assignment(state, outer, packed, (edge.src, edge.src_conn), (access, None))
    else:
        node.out_connectors[edge.src_conn] = dace.typeclass(None)  # inferred anew
        state.add_edge(node, edge.src_conn, access, None, packed.memlet)
        add_assignment(state, packed, outer, (access, None), (edge.dst, edge.dst_conn), edge.data.wcr)


def _written_type(state: dace.SDFGState, node: nodes.LibraryNode) -> dace.typeclass | None:
    """Of a node that writes what it reads, whatever its target holds."""
    types = {state.sdfg.arrays[edge.data.data].dtype for edge in state.in_edges(node) if edge.data.data}
    keeps_type = type(node).__module__.startswith("dace.libraries.linalg.") or isinstance(node, blas.Dot)
    return types.pop() if keeps_type and len(types) == 1 else None


def _temporary(
    state: dace.SDFGState, beside: nodes.Node, like: Tensor, dtype: dace.typeclass
) -> tuple[Tensor, nodes.AccessNode]:
    storage = dace.StorageType.Default if in_kernel(state, beside) or not _is_on_gpu(like) else like.desc.storage
    name, desc = state.sdfg.add_transient("mma_packed", like.lengths, dtype, storage, find_new_name=True)
    return Tensor.of(name, desc, ()), state.add_access(name)


def _is_on_gpu(tensor: Tensor) -> bool:
    return bool(tensor.desc.storage == dace.StorageType.GPU_Global)
