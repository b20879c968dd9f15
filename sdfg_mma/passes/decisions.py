"""Deciding how each kind of product node is expanded. Nothing here changes the graph."""

import dace
from dace import nodes
from dace.libraries import blas

from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.graph.scopes import in_program_order
from sdfg_mma.nodes import FusedAttention, FusedMap, ProductChain
from sdfg_mma.passes.attention import AttentionExpansion
from sdfg_mma.passes.chains import ChainExpansion
from sdfg_mma.passes.einsums import EinsumExpansion
from sdfg_mma.passes.nests import NestExpansion
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.products import ProductExpansion
from sdfg_mma.product.fused import IMPLEMENTATION
from sdfg_mma.product.reading import is_ours, is_product

Decision = ProductExpansion | EinsumExpansion | ChainExpansion | AttentionExpansion | NestExpansion


def product_nodes(sdfg: dace.SDFG) -> list[tuple[dace.SDFGState, nodes.LibraryNode]]:
    return [(state, node) for state, node in in_program_order(sdfg) if is_product(node)]


def decide(state: dace.SDFGState, node: nodes.LibraryNode, options: Options) -> Decision:
    """Raises UnsupportedProduct for what we cannot do, and MmaError for what nobody could."""
    if isinstance(node, FusedMap):
        return NestExpansion.decide(state, node, options)
    if isinstance(node, FusedAttention):
        return AttentionExpansion.decide(state, node, options)
    if isinstance(node, ProductChain):
        return ChainExpansion.decide(state, node, options)
    if isinstance(node, blas.Einsum) and node.einsum_str.count(",") >= 2:
        return EinsumExpansion.decide(state, node, options)
    return ProductExpansion.decide(state, node, options)


def decide_all(sdfg: dace.SDFG, options: Options) -> tuple[list[Decision], dict[nodes.Node, str]]:
    """Also returns why each of the other products is left alone."""
    decisions, refusals = [], {}
    for state, node in in_program_order(sdfg):
        if not (is_product(node) or isinstance(node, FusedMap)):
            continue
        try:
            if not is_ours(node):
                raise UnsupportedProduct(f"{node.label}: its implementation is {node.implementation!r}; unset that.")
            decisions.append(decide(state, node, options))
        except UnsupportedProduct as refusal:
            if options.strict or node.implementation == IMPLEMENTATION:
                raise
            refusals[node] = str(refusal).removeprefix(f"{node.label}: ")
    return decisions, refusals
