"""Surrounding a product's graph with the copies and views that turn a node's operands into its matrices."""

import itertools
from collections.abc import Sequence

import dace
import sympy
from dace import subsets

from sdfg_mma.expansions.builder.graph import Argument, GraphBuilder
from sdfg_mma.graph.edits import CopyEnd, add_copy_map
from sdfg_mma.graph.extents import symbols_of, unravel
from sdfg_mma.product.attention import Attention
from sdfg_mma.product.flattening import HOST_STORAGES, Flattened
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product
from sdfg_mma.product.tensor import Tensor


def adapted(flat: Flattened, body: dace.SDFG, product: Product | Attention) -> dace.SDFG:
    """A graph on the contraction's own tensors; `body` itself if those are the matrices."""
    if not (flat.views.viewed or flat.copies_before or flat.copies_after):
        return body
    tensors, copies = flat.contraction.tensors.values(), flat.copies_before + flat.copies_after
    sizes = symbols_of(size for tensor in tensors for size in tensor.sizes)
    symbols = {name: product.symbol_types.get(name, own) for name, own in sizes.items()}
    passed = {name: body.symbols[name] for name in body.free_symbols}
    g = GraphBuilder("mma_operands", product.debuginfo, passed | symbols)
    g.receive(tensors)
    owners: list[Matrix | Tensor] = [*product.inputs, *product.outputs, *itertools.chain(*copies)]
    for own in owners:
        if own.name not in g.sdfg.arrays:
            g.names.add(g.sdfg.add_datadesc(own.name, own.desc.clone()))

    for copy in flat.copies_before:
        _add_copy(g, *copy)
    add_nested(g.state("product"), body, product.inputs, product.outputs, flat.views.viewed, product.debuginfo)
    for copy in flat.copies_after:
        _add_copy(g, *copy)
    return g.finish()


def add_nested(
    state: dace.SDFGState,
    body: dace.SDFG,
    sources: Sequence[Argument],
    results: Sequence[Argument],
    views: dict[str, Tensor],
    debuginfo: dace.DebugInfo | None,
) -> None:
    """`views` says what those operands that are views look at."""
    inputs, outputs = ({operand.name: operand for operand in side} for side in (sources, results))
    node = state.add_nested_sdfg(body, dict.fromkeys(inputs), dict.fromkeys(outputs), debuginfo=debuginfo)
    node.no_inline = True

    for name, matrix in inputs.items():
        access = state.add_access(name)
        if viewed := views.get(name):
            state.add_edge(state.add_access(viewed.name), None, access, "views", viewed.memlet)
        state.add_edge(access, None, node, name, matrix.memlet)
    for name, matrix in outputs.items():
        access = state.add_access(name)
        if viewed := views.get(name):
            state.add_edge(access, "views", state.add_access(viewed.name), None, viewed.memlet)
        state.add_edge(node, name, access, None, matrix.memlet)


def _add_copy(g: GraphBuilder, source: Tensor, target: Tensor) -> None:
    on_host = [tensor.desc.storage in HOST_STORAGES for tensor in (source, target)]
    if on_host[0] != on_host[1]:  # two containers of one form
        state = g.state("transfer")
        state.add_nedge(state.add_read(source.name), state.add_write(target.name), source.memlet)
        return
    # One dimension, since a grid's others end at 65535.
    element = dace.symbol(g.index("element").name, dace.int64)
    extents = [target.extent(one) for one in target.own_indices]
    values = dict(zip(target.own_indices, unravel(element, [sympy.Max(1, one) for one in extents]), strict=True))
    schedule = dace.ScheduleType.CPU_Multicore if on_host[0] else dace.ScheduleType.GPU_Device
    everything = subsets.Range([(0, g.evaluate("elements", sympy.Mul(*extents), dace.int64) - 1, 1)])
    state = g.state("copy")
    read, written = (CopyEnd(state.add_access(t.name), None, t.memlet, t.element(values)) for t in (source, target))
    entry = add_copy_map(state, {element.name: everything}, read, written, schedule)
    entry.map.gpu_block_size = None if on_host[0] else [256, 1, 1]
