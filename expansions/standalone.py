"""A product as a complete SDFG, with no DaCe program around it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import dace
import sympy

from sdfg_mma.arch.gpus import ArchLike, get_arch
from sdfg_mma.arch.integers import positive_integer
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.errors import MmaError
from sdfg_mma.expansions.host.check import Provenance
from sdfg_mma.expansions.host.dispatch import host_graph
from sdfg_mma.expansions.layouts import add_product, check_layouts
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.planning.dispatch import plan_dispatch
from sdfg_mma.planning.ranking import direct_tiling
from sdfg_mma.planning.tilings import fitted_tiling, remark_on
from sdfg_mma.planning.variants import Variants
from sdfg_mma.product.layout import TensorLayout
from sdfg_mma.product.matrix import Matrix


def expand_mma_standalone(
    arch: ArchLike,
    tiling: MmaTiling | None,
    layout_a: TensorLayout,
    layout_b: TensorLayout,
    layout_y: TensorLayout,
    input_type: Any,
    output_type: Any,
    *,
    include_c_add: bool = False,
    names: Sequence[str] = ("Y", "A", "B"),
    args_order: Sequence[int] = (0, 1, 2),
    ragged: bool | None = None,
    k_block_multiple: int = 1,
) -> dace.SDFG:
    """The SDFG for Y = A @ B on GPU arrays, its blocks still library nodes.

    tiling: None gives one direct loop, the same whatever the sizes.
    layout_a, layout_b, layout_y: an operand with an offset is passed as its flat buffer, any other as the matrix.
    include_c_add: Y += A @ B instead.
    input_type: that of A and B, or a pair. "int4" and "uint4" lie in uint8 arrays, two in each byte.
    names: the containers of y, a and b.
    args_order: the positions of y, a and b among the arguments.
    ragged: None clips unless the tiling provably covers the extents, True always clips, and False promises that
        M, N and K are multiples of the block tile, which every call checks.
    k_block_multiple: pads the K-block loop to a multiple of this; the padding adds zeros.
    """
    gpu = get_arch(arch)
    check_layouts(layout_a, layout_b, layout_y)
    layouts = layout_y, layout_a, layout_b
    symbols = symbols_of(size for layout in layouts for size in (*layout.shape, *layout.strides, layout.offset))
    _check_arguments(names, args_order, ragged, symbols)

    sdfg = dace.SDFG("mma_standalone")
    for name, dtype in symbols.items():
        sdfg.add_symbol(name, dtype)
    sdfg.arg_names = [names[list(args_order).index(position)] for position in range(3)]
    product = add_product(sdfg, names, layouts, input_type, output_type)
    y, a, b = product.y, product.a, product.b
    if include_c_add:
        product = dataclasses.replace(product, label=product.label.replace("=", "+="), addend=y, beta=sympy.S.One)
    tiling = direct_tiling(gpu, product, strict=True) if tiling is None else fitted_tiling(gpu, product, tiling)
    multiple = positive_integer("k_block_multiple", k_block_multiple)
    dispatch = plan_dispatch(gpu, product, Variants((tiling,)), ragged=ragged, k_block_multiple=multiple)
    body = host_graph(dispatch, [Provenance(subject=product.label, remarks=[remark_on(gpu, product, tiling)])])

    state, buffers = sdfg.add_state("product"), dict(zip((y.name, a.name, b.name), names, strict=True))
    node = state.add_nested_sdfg(body, {matrix.name: None for matrix in product.inputs}, {y.name: None})
    node.no_inline = True
    for matrix in (one.stored for one in (a, b, *filter(None, [product.addend]))):
        access = state.add_access(matrix.name)
        state.add_edge(access, None, node, matrix.name, matrix.memlet)
        if (buffer := buffers[matrix.name]) != matrix.name:
            state.add_edge(state.add_access(buffer), None, access, "views", _viewed(sdfg, buffer, matrix))
    access = state.add_access(y.name)
    state.add_edge(node, y.name, access, None, y.memlet)
    if names[0] != y.name:
        state.add_edge(access, "views", state.add_access(names[0]), None, _viewed(sdfg, names[0], y))
    sdfg.reset_cfg_list()
    return sdfg


def _viewed(sdfg: dace.SDFG, buffer: str, matrix: Matrix) -> dace.Memlet:
    size = sdfg.arrays[buffer].shape[0]
    offset = sympy.expand(size - matrix.layout.span)
    return dace.Memlet(data=buffer, subset=dace.subsets.Range([(offset, size - 1, 1)]))


def _check_arguments(names: Any, args_order: Any, ragged: Any, symbols: dict[str, dace.typeclass]) -> None:
    is_triple = isinstance(names, tuple | list) and len(names) == 3 and all(isinstance(name, str) for name in names)
    if (
        not is_triple
        or len(set(names)) != 3
        or any(as_identifier(name) != name for name in names)
        or symbols.keys() & set(names)
    ):
        raise MmaError(f"names is {names!r}: pass three different identifiers that no symbol of the layouts has.")
    if not isinstance(args_order, tuple | list) or len(args_order) != 3 or set(args_order) != {0, 1, 2}:
        raise MmaError(f"args_order is {args_order!r}: pass 0, 1 and 2 in any order.")
    if ragged is not None and not isinstance(ragged, bool):
        raise MmaError(f"ragged is {ragged!r}: pass None, True or False.")
