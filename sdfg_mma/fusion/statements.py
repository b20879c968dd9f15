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
from sdfg_mma.product.elementwise import Elementwise, Step, conversion
from sdfg_mma.product.fused import FusedMap, FusedProduct
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor


@dataclass(eq=False, kw_only=True)
class Statement:
    label: str
    nodes: list[nodes.Node]  # those that it stands for
    copies: list[Any] = field(default_factory=list)  # and the edges, where a copy has no node
    changed: bool = False
    refusals: dict[Any, str] = field(default_factory=dict)  # why a neighbour stays out

    @property
    def subject(self) -> str:
        """What its neighbours' reasons call it."""
        return self.label

    @property
    def sources(self) -> list[Tensor]:
        raise NotImplementedError

    @property
    def results(self) -> list[Tensor]:
        raise NotImplementedError

    def add_to(self, state: dace.SDFGState) -> dace.nodes.Node:
        """A new node that does its work."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class ProductStatement(Statement):
    work: Contraction

    @property
    def subject(self) -> str:
        return "the product"

    @property
    def sources(self) -> list[Tensor]:
        return list(self.work.sources.values())

    @property
    def results(self) -> list[Tensor]:
        return self.work.results

    def add_to(self, state: dace.SDFGState) -> nodes.Node:
        node = FusedProduct.add(state, self.work)
        node.instrument = self.nodes[0].instrument
        return node


@dataclass(eq=False, kw_only=True)
class MapStatement(Statement):
    """A program that runs once for each value of its indices, none of which has an extent of 1."""

    program: Elementwise
    extents: dict[str, sympy.Expr]
    sums: dict[int, str] = field(default_factory=dict)  # by their place: how some stores combine with what is there
    fused: tuple[str, ...] = ()  # the statements that it is made of, if several

    @classmethod
    def of(cls, node: FusedMap, nest: Nest) -> "MapStatement":
        return cls(label=node.label, nodes=[node], program=nest.program, extents=nest.extents, fused=nest.fused)

    @property
    def nest(self) -> Nest:
        debuginfo = next((node.debuginfo for node in self.nodes if hasattr(node, "debuginfo")), None)
        return Nest(self.program, self.extents, self.fused or (self.label,), debuginfo)

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.loads]

    @property
    def results(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.stores]

    def add_to(self, state: dace.SDFGState) -> nodes.Node:
        return FusedMap.add(state, self.nest)


def is_memcpy(statement: MapStatement) -> bool:
    """Whether it is a copy of one span of an array, which needs no kernel."""
    tensors = statement.program.operands.values()
    if not statement.copies or statement.program.steps or not all(isinstance(one.desc, data.Array) for one in tensors):
        return False
    indices = [mode.index for mode in statement.results[0].by_stride]
    return all(
        one.runs_as_one(indices, statement.extents) and (not indices or one.stride(indices[-1]) == 1) for one in tensors
    )


def check_nest(nest: Nest) -> None:
    """Raises Unfusable unless it can be one kernel, whose threads run in any order."""
    if len({(step.over, step.is_innermost) for step in nest.program.reductions}) > 1:
        raise Unfusable("the reductions run along different axes")
    if len({dtype.bytes for dtype in nest.rounding_types}) > 1:
        raise Unfusable("sums of two widths would share one order")
    for value, result in nest.program.stores:
        own = frozenset(result.own_indices)
        if own not in (nest.extents.keys(), nest.kept, frozenset()) or not nest.varying[value] <= own:
            raise Unfusable(f"{result.name} would be written over and over")
        for source in (one for one in nest.sources if may_overlap(one, result)):
            # Every thread reads a scalar, and one writes it.
            if not source.is_same(result) or (nest.kept and not own):
                raise Unfusable(f"some threads would overwrite {result.name} while others still read it")
    for one, other in itertools.combinations(nest.results, 2):
        if may_overlap(one, other):
            raise Unfusable(f"{one.name} would be written twice")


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
        loads.append(scope.past_views(source, reshapes=True))
    code = "_to = _src" if isinstance(node, Broadcast) else "_to = _mrg_t if _mrg_mask else _mrg_f"
    step = Step(node.label, code, {edge.dst_conn: number for number, edge in enumerate(inputs)}, {"_to": len(loads)})
    types = tuple(tensor.dtype for tensor in (*loads, result))
    program = Elementwise(
        types, tuple(enumerate(loads)), (step,), ((len(loads), scope.past_views(result, reshapes=True)),)
    )
    extents = {index: result.extent(index) for index in result.own_indices}
    return MapStatement(label=node.label.strip("_"), nodes=[node], program=program, extents=extents)


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, length in enumerate(tensor.lengths) if length != 1]


def _moving(scope: Scope, origin: Statement, source: Tensor, target: Tensor, order: list[int]) -> MapStatement:
    """The target's long dimensions are the source's in this order."""
    pairs = list(zip(order, _long_axes(target), strict=False))
    alike = all(provably_equal(source.lengths[own], target.lengths[other]) for own, other in pairs)
    if len(order) != len(_long_axes(source)):
        raise Unfusable("it reshapes")
    ends = [_named(source, order), _named(target, _long_axes(target))]
    if not alike or len(order) != len(_long_axes(target)):
        ends = _reshaping(*ends) if scope.is_general and origin.copies else []
    if not ends:
        raise Unfusable("it reshapes")
    ends = [scope.past_views(tensor, reshapes=True) for tensor in ends]
    steps = () if source.dtype == target.dtype else (conversion(0, 1),)
    program = Elementwise((source.dtype, target.dtype), ((0, ends[0]),), steps, ((len(steps), ends[1]),))
    return MapStatement(**vars(origin), program=program, extents={i: ends[1].extent(i) for i in ends[1].own_indices})


def _named(tensor: Tensor, axes: list[int]) -> Tensor:
    names = dict(zip(axes, string.ascii_lowercase, strict=False))
    return dataclasses.replace(tensor, indices=tuple(map(names.get, range(len(tensor.ranges)))))


def _reshaping(source: Tensor, target: Tensor) -> list[Tensor]:
    """The two ends of a copy in row-major order, of which a contiguous one takes the other's shape."""
    if provably_equal(sympy.Mul(*source.lengths), sympy.Mul(*target.lengths)):
        for order in (1, -1):
            flat, other = (source, target)[::order]
            own = flat.own_indices
            if own and flat.stride(own[-1]) == 1 and flat.runs_as_one(own, {i: flat.extent(i) for i in own}):
                parts = [(index, other.extent(index)) for index in other.own_indices]
                return [flat.joined(own, "all").split({"all": parts}), other][::order]
    return []
