"""An einsum of three or more operands becomes a sequence of products."""

import copy
from dataclasses import dataclass
from typing import Any

import dace
from dace import nodes
from dace.libraries import blas

from sdfg_mma.arch.types import common_type, is_element_type
from sdfg_mma.errors import UnsupportedInKernel, UnsupportedProduct
from sdfg_mma.graph.edits import as_argument
from sdfg_mma.graph.extents import range_length
from sdfg_mma.graph.scopes import in_kernel, root_container
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.products import ProductExpansion
from sdfg_mma.passes.replacing import ExpansionContext, blamed_on, keep_implicit_addend, replace_by_graph
from sdfg_mma.product.notation import einsum_words, pairwise_order


@dataclass(frozen=True)
class EinsumExpansion:
    state: dace.SDFGState
    node: blas.Einsum
    options: Options

    @classmethod
    def decide(cls, state: dace.SDFGState, node: blas.Einsum, options: Options) -> "EinsumExpansion":
        with blamed_on(node):
            if in_kernel(state, node):
                raise UnsupportedInKernel("inside a kernel an einsum takes two operands; split it")
            pairs, _ = _in_pairs(state, node)
        _decide_links(pairs, options)
        return cls(state, node, options)

    def apply(self, context: ExpansionContext) -> nodes.NestedSDFG:
        keep_implicit_addend(self.state, self.node)
        pairs, connectors = _in_pairs(self.state, self.node)
        nested = replace_by_graph(self.state, self.node, pairs, connectors, {})
        for link in _decide_links(pairs, self.options):
            context.notes[link.node] = context.notes.get(self.node, [])
            link.apply(context)
        return nested


def _decide_links(pairs: dace.SDFG, options: Options) -> list[ProductExpansion]:
    links = [(state, node) for node, state in pairs.all_nodes_recursive() if isinstance(node, blas.Einsum)]
    return [ProductExpansion.decide(state, node, options) for state, node in links]


def _in_pairs(state: dace.SDFGState, node: blas.Einsum) -> tuple[dace.SDFG, dict[Any, str]]:
    """The graph, and its container for each of the node's edges."""
    words, output = einsum_words(node.einsum_str)
    inputs = sorted((edge for edge in state.in_edges(node) if edge.data.data), key=lambda edge: edge.dst_conn)
    edges = [*inputs, *(edge for edge in state.out_edges(node) if edge.data.data)]
    if len(inputs) != len(words) or len(edges) != len(words) + 1:
        raise UnsupportedProduct("it needs one edge for each operand and the result; connect them")
    sdfg, connectors = dace.SDFG("mma_einsum"), {edge: f"_operand_{number}" for number, edge in enumerate(edges)}
    for name, dtype in (state.symbols_defined_at(node) | state.sdfg.symbols).items():
        sdfg.add_symbol(name, dtype)
    memlets, extents = [], dict[str, Any]()
    for (edge, name), word in zip(connectors.items(), [*words, output], strict=True):
        desc, (owner, root) = as_argument(state.sdfg.arrays[edge.data.data]), root_container(state, edge)
        lengths = [range_length(*bounds) for bounds in edge.data.subset.ndrange()]
        while len(lengths) > len(word) and 1 in lengths:
            lengths.remove(1)
        if len(lengths) != len(word) or not is_element_type(desc.dtype):
            raise UnsupportedProduct(f"{edge.data} is no array of numbers with the indices {word!r}; pass one")
        extents |= {index: n for index, n in zip(word, lengths, strict=True) if extents.get(index, 1) == 1}
        desc.storage = owner.arrays[root].storage
        memlets.append(
            dace.Memlet(data=sdfg.add_datadesc(name, desc), subset=copy.deepcopy(edge.data.subset), wcr=edge.data.wcr)
        )

    sums, step = common_type(*(sdfg.arrays[memlet.data].dtype for memlet in memlets[:-1])), sdfg.add_state("begin")
    pending = list(zip(words, memlets, strict=False))
    for pair in pairwise_order(words, output, extents):
        (left, a), (right, b) = (pending.pop(position) for position in sorted(pair, reverse=True))
        link = blas.Einsum(node.label)
        if pending:
            needed = output + "".join(word for word, _ in pending)
            word = "".join(index for index in dict.fromkeys(right + left) if index in needed)
            shape = [extents[index] for index in word] or [1]
            result = dace.Memlet.from_array(
                *sdfg.add_transient("link", shape, sums, dace.StorageType.GPU_Global, find_new_name=True)
            )
            pending.append((word, result))
        else:
            word, result, link.alpha, link.beta = output, memlets[-1], node.alpha, node.beta
        link.einsum_str, link.debuginfo = f"{right},{left}->{word}", node.debuginfo
        step = sdfg.add_state_after(step, "link")
        for connector, memlet in (("_0", b), ("_1", a)):
            link.add_in_connector(connector)
            step.add_edge(step.add_read(memlet.data), None, link, connector, copy.deepcopy(memlet))
        link.add_out_connector("_result")
        step.add_edge(link, "_result", step.add_write(result.data), None, result)
    return sdfg, connectors
