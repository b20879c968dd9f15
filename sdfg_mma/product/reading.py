"""Reading a Contraction off a DaCe library node."""

import dataclasses
from typing import Any

import dace
import sympy
from dace import data, nodes, subsets
from dace.frontend.operations import detect_reduction_type
from dace.libraries import blas
from dace.libraries.blas.nodes.matmul import MatMul
from dace.libraries.linalg import TensorDot
from dace.sdfg import utils

from sdfg_mma.arch.types import is_element_type
from sdfg_mma.errors import MmaError, UnsupportedProduct
from sdfg_mma.graph.extents import exact, provably_equal, range_length
from sdfg_mma.graph.scopes import access_of, in_kernel, root_of_access, subset_in
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.forms import OTHER_SQUARE, SQUARE
from sdfg_mma.product.fused import (
    IMPLEMENTATION,
    Connected,
    FusedAttention,
    FusedMap,
    FusedProduct,
    GroupedProduct,
    ProductChain,
)
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.notation import indices_of
from sdfg_mma.product.structured import StructuredProduct, Symm, Symv, Syrk, Trmm
from sdfg_mma.product.tensor import Tensor

_FACTOR_CONNECTORS = {
    MatMul: ("_a", "_b"),
    blas.Gemm: ("_a", "_b"),
    blas.BatchedMatMul: ("_a", "_b"),
    blas.Gemv: ("_A", "_x"),
    blas.Dot: ("_x", "_y"),
    TensorDot: ("_left_tensor", "_right_tensor"),
}
_FUSED_NODES = FusedProduct, GroupedProduct, FusedAttention, ProductChain
PRODUCT_NODES = (*_FACTOR_CONNECTORS, blas.Einsum, Trmm, Symm, Symv, Syrk, *_FUSED_NODES)


def is_product(node: Any) -> bool:
    """An einsum of one operand only transposes or sums it."""
    return isinstance(node, PRODUCT_NODES) and (not isinstance(node, blas.Einsum) or "," in node.einsum_str)


def is_ours(node: nodes.LibraryNode) -> bool:
    """Whether the user has chosen no other implementation."""
    return node.implementation in (None, "specialize", IMPLEMENTATION)


@dataclasses.dataclass(frozen=True)
class OperandEdges:
    a: Any
    b: Any
    addend: Any | None
    y: Any

    @classmethod
    def of(cls, state: dace.SDFGState, node: nodes.LibraryNode) -> "OperandEdges":
        inputs = {edge.dst_conn: edge for edge in state.in_edges(node) if edge.dst_conn}
        outputs = [edge for edge in state.out_edges(node) if edge.src_conn]
        names = next((names for kind, names in _FACTOR_CONNECTORS.items() if isinstance(node, kind)), sorted(inputs))
        names = node.factors if isinstance(node, StructuredProduct) else names
        if len(names) != 2 or not set(names) <= inputs.keys() or len(inputs) > 3 or len(outputs) != 1:
            raise UnsupportedProduct(f"it needs one edge for each of {', '.join(names)} and the result; connect them")
        if not all(edge.data.data for edge in (*inputs.values(), *outputs)):
            raise UnsupportedProduct("one of its connectors has an empty memlet; give it the operand's")
        return cls(inputs.pop(names[0]), inputs.pop(names[1]), next(iter(inputs.values()), None), outputs[0])


def edges_by_role(state: dace.SDFGState, node: nodes.LibraryNode) -> dict[str, Any]:
    if isinstance(node, FusedProduct):
        return {connector[1:]: edge for connector, edge in edges_by_connector(state, node).items()}
    return {role: edge for role, edge in vars(OperandEdges.of(state, node)).items() if edge is not None}


def edges_by_connector(state: dace.SDFGState, node: nodes.LibraryNode) -> dict[str, Any]:
    inputs = {edge.dst_conn: edge for edge in state.in_edges(node) if edge.dst_conn}
    return inputs | {edge.src_conn: edge for edge in state.out_edges(node) if edge.src_conn}


def declared_types(state: dace.SDFGState, node: nodes.Node | None = None) -> dict[str, dace.typeclass]:
    """Of the symbols and containers that a node, or all of a state, can name."""
    symbols = state.symbols_defined_at_state() if node is None else state.symbols_defined_at(node)
    # Loading a graph retypes its sizes by the graph's own symbols, whatever a loop makes of them.
    return {name: desc.dtype for name, desc in state.sdfg.arrays.items()} | dict(symbols) | state.sdfg.symbols


def read_chain(state: dace.SDFGState, node: ProductChain) -> Chain:
    return node.chain(_connected(state, node), declared_types(state, node))


def read_nest(state: dace.SDFGState, node: FusedMap) -> Nest:
    return node.nest(_connected(state, node))


def _connected(state: dace.SDFGState, node: nodes.LibraryNode) -> Connected:
    edges = edges_by_connector(state, node)

    def tensor(connector: str) -> Tensor:
        if connector not in edges or edges[connector].data.is_empty() or edges[connector].data.wcr:
            raise UnsupportedProduct(f"it needs a plain memlet at {connector}; connect one")
        found = _tensor(state, edges[connector], connector)
        if edges[connector].src is node and result_type(state, edges[connector]) != found.dtype:
            raise UnsupportedProduct(f"simplify() has turned a conversion of {found.name} into a view; use optimize")
        return found

    return tensor


def read_contraction(state: dace.SDFGState, node: nodes.LibraryNode, declared: Any = None) -> Contraction:
    """Raises UnsupportedProduct, with the cause and a remedy, for a node that is no product of plain arrays."""
    if not is_product(node) or isinstance(node, ProductChain):
        raise UnsupportedProduct(f"this {type(node).__name__} is no product; choose another implementation")
    declared = declared_types(state, node) if declared is None else declared
    if isinstance(node, FusedProduct):
        return node.contraction(_connected(state, node), declared)
    edges = OperandEdges.of(state, node)
    tensors = [_tensor(state, edges.a, "A"), _tensor(state, edges.b, "B"), _tensor(state, edges.y, "the result")]
    tensors[2].desc.dtype = result_type(state, edges.y)
    if isinstance(tensors[2].desc, data.View) and any(link.data.wcr for link in state.out_edges(tensors[2].access)):
        raise UnsupportedProduct(f"simplify() has turned a sum into the view {tensors[2].name}; use optimize")
    indices = indices_of(node, [tensor.lengths for tensor in tensors])
    a, b, y = (dataclasses.replace(tensor, indices=own) for tensor, own in zip(tensors, indices, strict=True))
    if isinstance(node, blas.Dot):
        a, b = _dot_operands(node, a, b)
    alpha, beta = _factor(state, node, "alpha", 1), _factor(state, node, "beta", 0)
    if edges.y.data.wcr is not None:
        _check_sum(state, node, edges, beta)
        beta = sympy.S.One
    addend = None if beta == 0 else y if edges.addend is None else _addend(state, edges.addend, y)
    if isinstance(node, blas.Gemv):
        _check_gemv_sizes(node, a)
    # Any other compute type is at most as precise as our sums.
    sums = dace.float64 if "64F" in str(getattr(node, "compute_type", "")) else getattr(node, "accumulator_type", None)
    work = Contraction(node.label, a, b, y, addend, alpha, beta, sums, node.debuginfo, declared)
    if isinstance(node, StructuredProduct):
        return _with_triangle(work, node)
    return dataclasses.replace(work, conjugated=(isinstance(node, blas.Dot) and node.conjugate, False))


def _check_gemv_sizes(node: blas.Gemv, matrix: Tensor) -> None:
    """DaCe's own expansions disagree on whether they count."""
    lengths = [length for index, length in zip(matrix.indices, matrix.lengths, strict=True) if index]
    for name, size in (("m", node.m), ("n", node.n)):
        if size is not None and not any(provably_equal(size, length) for length in lengths):
            raise UnsupportedProduct(f"its {name} is {size}, but its matrix is {matrix.memlet}; slice the memlets")
    if None not in (node.m, node.n) and not provably_equal(exact(node.m) * exact(node.n), sympy.Mul(*lengths)):
        raise UnsupportedProduct(f"its m and n cover a part of {matrix.memlet}; slice the memlets")


def _with_triangle(work: Contraction, node: StructuredProduct) -> Contraction:
    if isinstance(node, Syrk):
        work = work.mapped(lambda tensor: tensor.renamed({"m": SQUARE, "n": OTHER_SQUARE}))
        return dataclasses.replace(work, half=node.triangle, conjugated=node.conjugated)
    order, side = (1, "m") if node.is_left else (-1, "n")
    forms: dict[str, Any] = {
        "triangles": (node.triangle, None)[::order],
        "conjugated": (node.conjugates, False)[::order],
    }
    return dataclasses.replace(work.mapped(lambda tensor: tensor.renamed({side: SQUARE})), **forms)


def result_type(state: dace.SDFGState, edge: Any) -> dace.typeclass:
    """DaCe simplifies a converting assignment to a slice into a view of the wrong type. The slice's type is meant."""
    desc, target = state.sdfg.arrays[edge.data.data], state.memlet_path(edge)[-1].dst
    if isinstance(desc, data.View) and (link := utils.get_view_edge(state, target)) is not None:
        viewed = utils.get_view_node(state, target)
        covered = subset_in(viewed, link)
        sizes = [range_length(*bounds) for bounds in covered.ndrange()] if covered else viewed.desc(state.sdfg).shape
        whole = viewed.desc(state.sdfg)
        if whole.dtype.bytes == desc.dtype.bytes and tuple(whole.shape) == tuple(desc.shape):
            return desc.dtype  # no slice, but the same bits seen as another type
        if provably_equal(sympy.Mul(*map(exact, sizes)), sympy.Mul(*map(exact, desc.shape))):
            return viewed.desc(state.sdfg).dtype
    return desc.dtype


def _tensor(state: dace.SDFGState, edge: Any, role: str) -> Tensor:
    return tensor_at(state, access_of(state, edge), edge.data.subset, role, edge.data.data)


def tensor_at(
    state: dace.SDFGState, access: nodes.AccessNode, subset: subsets.Range | None, role: str, name: str = ""
) -> Tensor:
    """A part of what an access node stands for, as yet without indices."""
    name = name or access.data
    desc = state.sdfg.arrays[name]
    if "." in name or not isinstance(desc, data.Array | data.Scalar) or not is_element_type(desc.dtype):
        raise UnsupportedProduct(f"{role} ({name}) is not a plain array of numbers; copy it into one")
    # Views and connectors may not know yet where their memory lies.
    root = owner, root_name = root_of_access(state, access)
    located = desc.clone()
    located.storage = owner.arrays[root_name].storage
    tensor = Tensor.of(name, located, (), subset)
    if any(step.is_negative for _, _, step in tensor.ranges) or any(getattr(desc, "offset", ())):
        raise UnsupportedProduct(f"{role} ({tensor.memlet}) has a negative step or an index offset; copy it first")
    return dataclasses.replace(tensor, access=access, root=root)


def _addend(state: dace.SDFGState, edge: Any, y: Tensor) -> Tensor:
    """Its dimensions line up with the result's from the right, and those of extent 1 are broadcast."""
    addend, wanted = _tensor(state, edge, "the added matrix"), y.own_indices
    lengths, axes = addend.lengths, list(range(len(addend.ranges)))
    while len(axes) > len(wanted):
        if (idle := next((axis for axis in axes if lengths[axis] == 1), None)) is None:
            raise MmaError(f"the added matrix {edge.data} has more dimensions than the result; drop them")
        axes.remove(idle)
    pairs = zip(reversed(axes), reversed(wanted), strict=False)
    named = {axis: index for axis, index in pairs if lengths[axis] != 1 or y.extent(index) == 1}
    return dataclasses.replace(addend, indices=tuple(map(named.get, range(len(lengths)))))


def _dot_operands(node: blas.Dot, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    def first_n(vector: Tensor) -> Tensor:
        along = zip(vector.ranges, vector.indices, strict=True)
        ranges = ((i, i + (exact(node.n) - 1) * step if index else end, step) for (i, end, step), index in along)
        return dataclasses.replace(vector, ranges=tuple(ranges))

    return (a, b) if node.n is None else (first_n(a), first_n(b))


def _factor(state: dace.SDFGState, node: nodes.LibraryNode, name: str, default: int) -> sympy.Expr:
    given = getattr(node, name, default)
    value = sympy.sympify(given) if isinstance(given, complex) else exact(given)
    value = value.xreplace({part: sympy.Float(float(part), 17) for part in value.atoms(sympy.Float)})  # as saved
    if value.is_number:
        if not value.is_finite:
            raise UnsupportedProduct(f"its {name} is {value}; use a finite number")
        return sympy.Integer(int(value)) if value.is_real and float(value).is_integer() else value
    for symbol in value.free_symbols:
        if symbol.name in state.sdfg.arrays:
            known = may_be_factor(state.sdfg, symbol.name) and not in_kernel(state, node)
        else:
            known = symbol.name in state.symbols_defined_at(node)
        if not known:
            raise UnsupportedProduct(
                f"its {name} uses {symbol}; make that a symbol or a scalar argument of the program"
            )
    return value


def may_be_factor(sdfg: dace.SDFG, name: str) -> bool:
    """Whether alpha or beta may name this container as they would a symbol."""
    desc = sdfg.arrays[name]
    on_host = desc.storage != dace.StorageType.GPU_Global
    return isinstance(desc, data.Scalar) and not desc.transient and on_host and sdfg.parent is None


def _check_sum(state: dace.SDFGState, node: nodes.LibraryNode, edges: OperandEdges, beta: sympy.Expr) -> None:
    """DaCe's own specialization restates a sum as beta = 1, and leaves it on the edge."""
    wcr = edges.y.data.wcr
    if detect_reduction_type(wcr) != dace.ReductionType.Sum or (beta != 0 and (beta != 1 or edges.addend)):
        raise UnsupportedProduct(f"its result is combined by `{wcr}`; write it to a temporary first")
    if in_kernel(state, node):
        raise UnsupportedProduct("a map's iterations add to its result concurrently; write it to a temporary first")
