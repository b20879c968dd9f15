"""Building and inspecting small graphs."""

import json

import dace
from dace.libraries.blas.nodes.matmul import MatMul

from sdfg_mma import TensorLayout
from sdfg_mma.nodes import Block

M, N, K = (dace.symbol(name) for name in "MNK")
GPU = dace.StorageType.GPU_Global


def nodes_of(sdfg, kind=Block):
    return [node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, kind)]


def snapshot(sdfg):
    return json.loads(dace.serialize.dumps(sdfg.to_json()))


def product_graph(
    node=None, *, shapes=((M, K), (K, N), (M, N)), types=("float16", "float16", "float32"), storage=GPU, wcr=None
):
    """C = A @ B as one node. Returns the graph and the node."""
    sdfg, node = dace.SDFG("product"), node or MatMul("matmul")
    state = sdfg.add_state()
    for name, shape, dtype in zip("ABC", shapes, types, strict=True):
        sdfg.add_array(name, shape, getattr(dace, dtype), storage=storage)
    for name in "AB":
        state.add_edge(state.add_read(name), None, node, f"_{name.lower()}", sdfg.make_array_memlet(name))
    if "_c" in node.in_connectors:
        state.add_edge(state.add_read("C"), None, node, "_c", sdfg.make_array_memlet("C"))
    state.add_edge(node, "_c", state.add_write("C"), None, dace.Memlet.from_array("C", sdfg.arrays["C"], wcr))
    sdfg.arg_names = list("ABC")
    return sdfg, node


def graph_of(arrays, steps, storage=GPU):
    """`arrays` gives each name a shape, a type and perhaps strides. Each step is a node, its inputs and its outputs."""
    sdfg = dace.SDFG("products")
    for name, (shape, dtype, *strides) in arrays.items():
        layout = {"strides": strides[0], "total_size": TensorLayout(shape, strides[0]).span} if strides else {}
        sdfg.add_array(name, shape, getattr(dace, dtype), storage=storage, **layout)
    state = sdfg.add_state()
    for node, inputs, outputs in steps:
        state = sdfg.add_state_after(state)
        for connector, memlet in _memlets(sdfg, inputs):
            node.add_in_connector(connector, force=True)
            state.add_edge(state.add_read(memlet.data), None, node, connector, memlet)
        for connector, memlet in _memlets(sdfg, outputs):
            node.add_out_connector(connector, force=True)
            state.add_edge(node, connector, state.add_write(memlet.data), None, memlet)
    return sdfg


def _memlets(sdfg, texts):
    return [(name, dace.Memlet(text) if "[" in text else sdfg.make_array_memlet(text)) for name, text in texts.items()]
