"""What fusion knows of a node, and reading that off copies and DaCe's elementwise library nodes."""

import dataclasses
import itertools
import string
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy
from dace import data, nodes
from dace.libraries.linalg import TensorTranspose, Transpose
from dace.libraries.standard import Broadcast, MergeLibraryNode

from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import Elementwise, Step
from sdfg_mma.product.tensor import Tensor


@dataclass(eq=False, kw_only=True)
class Statement:
    label: str
    nodes: list[nodes.Node]  # those that it stands for
    copies: list[Any] = field(default_factory=list)  # and the edges, where a copy has no node


@dataclass(eq=False, kw_only=True)
class ProductStatement(Statement):
    work: Contraction
    changed: bool = False
    refusals: dict[Any, str] = field(default_factory=dict)  # why a neighbour stays out

    @property
    def sources(self) -> list[Tensor]:
        return list(self.work.sources.values())

    @property
    def results(self) -> list[Tensor]:
        return self.work.results


@dataclass(eq=False, kw_only=True)
class MapStatement(Statement):
    """A program that runs once for each value of its indices, none of which has an extent of 1."""

    program: Elementwise
    extents: dict[str, sympy.Expr]
    sums: frozenset[int] = frozenset()  # the places of the stores that add to what is there

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.loads]

    @property
    def results(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.stores]


def read_copy(scope: Scope, edge: Any) -> MapStatement:
    """An edge between two access nodes, or from the scope's entry or to its exit."""
    path = scope.state.memlet_path(edge)
    regions = edge.data.get_src_subset(edge, scope.state), edge.data.get_dst_subset(edge, scope.state)
    source, target = (
        scope.tensor(end, region) for end, region in zip((path[0].src, path[-1].dst), regions, strict=True)
    )
    # A temporary without a storage of its own may vanish.
    is_open = source.desc.transient and source.desc.storage == dace.StorageType.Default
    is_scalar = isinstance(target.desc, data.Scalar) and target.desc.transient and scope.is_body
    if edge.data.wcr or not (source.desc.storage == target.desc.storage or is_open or is_scalar):
        raise Unfusable("it adds, or moves data between memories")
    return _moving(scope, Statement(label="copy", nodes=[], copies=[edge]), source, target, _long_axes(source))


def read_transpose(scope: Scope, node: Transpose | TensorTranspose) -> MapStatement:
    edges = [edge for edge in (*scope.state.in_edges(node), *scope.state.out_edges(node)) if edge.data.data]
    if len(edges) != 2 or edges[1].data.wcr or getattr(node, "alpha", 1) != 1 or getattr(node, "beta", 0) != 0:
        raise Unfusable("it scales or adds as it transposes")
    source, target = map(scope.tensor_on, edges)
    order = _long_axes(source)[::-1]
    if isinstance(node, TensorTranspose):
        order = [axis for axis in node.axes if axis in order] if len(node.axes) == len(source.ranges) else []
    return _moving(scope, Statement(label="transpose", nodes=[node]), source, target, order)


def read_broadcasting(scope: Scope, node: MergeLibraryNode | Broadcast) -> MapStatement:
    """np.where of three arrays, and np.broadcast_to."""
    inputs, (output,) = (
        [edge for edge in side if edge.data.data] for side in (scope.state.in_edges(node), scope.state.out_edges(node))
    )
    if output.data.wcr or getattr(node, "dim", None) is not None:
        raise Unfusable("it adds, or spreads as Fortran does")
    result = scope.tensor_on(output)
    letters = tuple(
        None if n == 1 else letter for n, letter in zip(result.lengths, string.ascii_lowercase, strict=False)
    )
    result, loads = dataclasses.replace(result, indices=letters), []
    for source in map(scope.tensor_on, inputs):
        from_right = itertools.zip_longest(source.lengths[::-1], letters[::-1][: len(source.ranges)])
        source = dataclasses.replace(
            source, indices=tuple(None if n == 1 else letter for n, letter in from_right)[::-1]
        )
        if not all(
            n == 1 or (i and provably_equal(n, result.extent(i)))
            for n, i in zip(source.lengths, source.indices, strict=True)
        ):
            raise Unfusable("its extents may differ")
        loads.append(scope.past_views(source))
    code = "_to = _src" if isinstance(node, Broadcast) else "_to = _mrg_t if _mrg_mask else _mrg_f"
    step = Step(node.label, code, {edge.dst_conn: number for number, edge in enumerate(inputs)}, {"_to": len(loads)})
    types = tuple(tensor.dtype for tensor in (*loads, result))
    program = Elementwise(types, tuple(enumerate(loads)), (step,), ((len(loads), scope.past_views(result)),))
    extents = {index: result.extent(index) for index in result.own_indices}
    return MapStatement(label=node.label.strip("_"), nodes=[node], program=program, extents=extents)


def conversion(source: int, target: int) -> Step:
    return Step("convert", "_to = _from", {"_from": source}, {"_to": target})


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, length in enumerate(tensor.lengths) if length != 1]


def _moving(scope: Scope, origin: Statement, source: Tensor, target: Tensor, order: list[int]) -> MapStatement:
    """The target's long dimensions are the source's in this order."""
    pairs = list(zip(order, _long_axes(target), strict=False))
    alike = all(provably_equal(source.lengths[own], target.lengths[other]) for own, other in pairs)
    if not alike or len({len(order), len(_long_axes(source)), len(_long_axes(target))}) > 1:
        raise Unfusable("it reshapes")
    ends = []
    for side, tensor in enumerate((source, target)):
        names = {pair[side]: letter for pair, letter in zip(pairs, string.ascii_lowercase, strict=False)}
        ends.append(
            scope.past_views(dataclasses.replace(tensor, indices=tuple(map(names.get, range(len(tensor.ranges))))))
        )
    steps = () if source.dtype == target.dtype else (conversion(0, 1),)
    program = Elementwise((source.dtype, target.dtype), ((0, ends[0]),), steps, ((len(steps), ends[1]),))
    return MapStatement(**vars(origin), program=program, extents={i: ends[1].extent(i) for i in ends[1].own_indices})
