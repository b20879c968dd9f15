"""Every kind of product node, with its options, on the GPU and on the host."""

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels
from dace.libraries import blas
from dace.libraries.blas.nodes.matmul import MatMul
from dace.libraries.linalg import TensorDot
from dace.transformation.auto.auto_optimize import auto_optimize

import sdfg_mma
from cases.graphs import GPU, K, M, N, graph_of, nodes_of, product_graph, snapshot
from cases.oracle import arguments_for, array_for, check_call, plain_function
from sdfg_mma import MmaError, MmaTiling, get_arch
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.product.reading import PRODUCT_NODES

P = dace.symbol("P")
SIZES = {"M": 19, "N": 10, "K": 13, "P": 3}
SHAPES = {"mk": (M, K), "kn": (K, N), "nk": (N, K), "km": (K, M), "mn": (M, N), "pmk": (P, M, K), "pkm": (P, K, M)}
SHAPES |= {"pnk": (P, N, K), "mpk": (M, P, K), "kpn": (K, P, N), "kk": (K, K), "k": (K,), "n": (N,), "m1": (M, 1)}
AB = {"_a": "mk", "_b": "kn"}
ONE_WARP = {"tiling": MmaTiling(instruction=get_arch("sm_80").instruction("float16"))}


def with_properties(node, **properties):
    for name, value in properties.items():
        setattr(node, name, value)
    return node


def einsum(text, **properties):
    words, output = text.split("->")
    node = with_properties(blas.Einsum("einsum"), einsum_str=text, **properties)
    shape = [dace.symbol(index.upper()) for index in output] or [1]
    alpha, beta = properties.get("alpha", 1), properties.get("beta", 0)

    def oracle(y, given):
        return alpha * np.einsum(text, *(given[word] for word in words.split(","))) + beta * y

    return node, {f"_{number}": word for number, word in enumerate(words.split(","))}, "_out", shape, oracle


def nodes_and_oracles():
    """For each: the node, its inputs, its output connector, the result's shape, and the result given its old value."""
    batched = with_properties(blas.BatchedMatMul("batched"), transA=True, transB=True, alpha=2)
    return {
        "gemm_transposed": (
            blas.Gemm("gemm", transA=True, transB=True),
            {"_a": "km", "_b": "nk"},
            "_c",
            (M, N),
            lambda y, x: x["km"].T @ x["nk"].T,
        ),
        "gemm_row": (
            blas.Gemm("gemm", beta=2),
            AB | {"_c": "n"},
            "_c",
            (M, N),
            lambda y, x: x["mk"] @ x["kn"] + 2 * x["n"],
        ),
        "gemm_column": (
            blas.Gemm("gemm", beta=1),
            AB | {"_c": "m1"},
            "_c",
            (M, N),
            lambda y, x: x["mk"] @ x["kn"] + x["m1"],
        ),
        "gemm_run_time": (
            blas.Gemm("gemm", alpha="alpha", beta=dace.symbol("beta")),
            AB | {"_c": "mn"},
            "_c",
            (M, N),
            lambda y, x: x["alpha"] * x["mk"] @ x["kn"] + x["beta"] * x["mn"],
        ),
        "batched": (batched, {"_a": "pkm", "_b": "pnk"}, "_c", (P, M, N), lambda y, x: 2 * x["pkm"].mT @ x["pnk"].mT),
        "indexed": (
            MatMul("matmul"),
            {"_a": "mpk[0:M, 1, 0:K]", "_b": "kpn[0:K, 0:P, 2]"},
            "_c",
            (M, P),
            lambda y, x: x["mpk"][:, 1] @ x["kpn"][..., 2],
        ),
        "gemv": (
            blas.Gemv("gemv", alpha=2, beta=3),
            {"_A": "mk", "_x": "k", "_y": "m1[0:M, 0]"},
            "_y",
            (M,),
            lambda y, x: 2 * x["mk"] @ x["k"] + 3 * x["m1"][:, 0],
        ),
        "gemv_transposed": (
            blas.Gemv("gemv", transA=True),
            {"_A": "kn", "_x": "kk[0:K, 1]"},
            "_y",
            (N,),
            lambda y, x: x["kk"][:, 1] @ x["kn"],
        ),
        "dot": (
            blas.Dot("dot", n=K - 2),
            {"_x": "k", "_y": "mk[2, 0:K]"},
            "_result",
            (1,),
            lambda y, x: x["k"][:-2] @ x["mk"][2, :-2],
        ),
        "tensordot": (
            TensorDot("tensordot", [2], [0], [3, 0, 2, 1]),
            {"_left_tensor": "mpk", "_right_tensor": "kpn"},
            "_out_tensor",
            (N, M, P, P),
            lambda y, x: np.tensordot(x["mpk"], x["kpn"], 1).transpose(3, 0, 2, 1),
        ),
        "einsum_heads": einsum("mpk,kpn->pnm", alpha=2, beta=1),
        "einsum_outer": einsum("k,n->kn"),
        "einsum_diagonal": einsum("kk,kn->n"),
        "einsum_lone_sum": einsum("mk,n->mn"),
        "einsum_scattered_k": einsum("pmk,kpn->mn"),
        "einsum_chain": einsum("km,mn,nk,k->k"),
    }


def graph_and_check(names, storage=GPU):
    """One graph for several nodes, since building takes longest."""
    chosen = {name: nodes_and_oracles()[name] for name in names}
    arrays = {name: (shape, "float16") for name, shape in SHAPES.items()}
    arrays |= {name: (shape, "float32") for name, (*_, shape, _) in chosen.items()}
    sdfg = graph_of(arrays, [(node, inputs, {out: name}) for name, (node, inputs, out, *_) in chosen.items()], storage)
    for name in ("alpha", "beta"):
        sdfg.add_scalar(name, dace.float32)

    def oracle(**given):
        for name, (*_, result) in chosen.items():
            given[name][...] = result(given[name], given)

    def check(run):
        rng = np.random.default_rng(0)
        arguments = {name: array_for(sdfg.arrays[name], SIZES, rng) for name in arrays}
        check_call(run, oracle, arguments | {"alpha": 3.0, "beta": -2.0})
        assert not nodes_of(run.sdfg, PRODUCT_NODES) and len(set(run.counters.kernels)) >= len(run.report) >= len(names)

    return sdfg, check


def test_each_kind_of_node_on_tensor_cores():
    sdfg, check = graph_and_check([name for name in nodes_and_oracles() if name != "einsum_chain"])
    check(run := sdfg_mma.compile(sdfg, "sm_80", "emulator", **ONE_WARP))
    assert our_kernels(run) == ["direct"] * len(run.report)


def test_narrow_products_get_the_vector_loop_and_an_einsum_becomes_a_chain():
    sdfg, check = graph_and_check(["gemv", "gemv_transposed", "dot", "einsum_diagonal", "einsum_chain"])
    check(run := sdfg_mma.compile(sdfg, "sm_80", "emulator"))
    assert our_kernels(run)[:4] == ["vector"] * 4 and len(run.report) == 4 + 3


def test_batch_dimensions_in_another_order_than_the_results():
    node, *_ = einsum("bhik,hbkj->bhij")
    arrays = {"A": ((2, 3, 24, 32), "float16"), "B": ((3, 2, 32, 16), "float16"), "C": ((2, 3, 24, 16), "float32")}
    sdfg = graph_of(arrays, [(node, {"_0": "A", "_1": "B"}, {"_out": "C"})])
    run, rng = sdfg_mma.compile(sdfg, "sm_90", "emulator"), np.random.default_rng(0)
    arguments = {name: array_for(sdfg.arrays[name], {}, rng) for name in arrays}
    check_call(run, lambda A, B, C: np.copyto(C, A @ B.swapaxes(0, 1)), arguments)
    assert our_kernels(run) == ["warp_specialized"]


def test_operands_on_the_host_under_the_implementation_name():
    sdfg, check = graph_and_check(["gemm_row", "indexed", "dot", "einsum_heads"], dace.StorageType.CPU_Heap)
    for node in nodes_of(sdfg, PRODUCT_NODES):
        node.implementation = "MMA"
    with dace.config.set_temporary("compiler", "cuda", "cuda_arch", value="80"):
        sdfg.expand_library_nodes(recursive=False)
    assert all("on the host" in node.remark for node in nodes_of(sdfg, ProductCheck))
    check(sdfg_mma.compile(sdfg, device="emulator"))


@dace.program
def everything(
    A: dace.float16[2, M, K], B: dace.float16[K, N], x: dace.float32[K], C: dace.float32[2, M, N], y: dace.float32[N]
):
    C[:] = A @ B
    y[:] = x @ B


def run_everything(sdfg):
    run = sdfg_mma.compile(sdfg, arch="sm_80", device="emulator")
    check_call(run, plain_function(everything, SIZES), arguments_for(everything, SIZES))
    assert sorted(our_kernels(run)) == ["direct", "vector"]


def test_the_librarys_default_implementation(monkeypatch):
    monkeypatch.setattr(blas, "default_implementation", "MMA")
    sdfg = everything.to_sdfg()
    with dace.config.set_temporary("compiler", "cuda", "cuda_arch", value="80"):
        sdfg.expand_library_nodes()
    run_everything(sdfg)


def test_a_blas_node_that_is_no_product_goes_its_usual_way(monkeypatch):
    monkeypatch.setattr(blas, "default_implementation", "MMA")
    vectors = dict.fromkeys("xyz", ((5,), "float64"))
    sdfg = graph_of(
        vectors, [(blas.Axpy("axpy", a=2, n=5), {"_x": "x", "_y": "y"}, {"_res": "z"})], dace.StorageType.Default
    )
    x, y, z = np.arange(5.0), np.ones(5), np.zeros(5)
    sdfg(x=x, y=y, z=z)
    np.testing.assert_array_equal(z, 2 * x + y)


def test_auto_optimize():
    with dace.config.set_temporary("compiler", "cuda", "cuda_arch", value="80"):
        sdfg = auto_optimize(everything.to_sdfg(), dace.DeviceType.GPU, find_fast_library_fn=lambda device: ["MMA"])
    run_everything(sdfg)


def test_a_view_of_a_view():
    @dace.program
    def nested_views(A: dace.float16[2 * M + 1, 3 * K], B: dace.float16[K, N], C: dace.float32[M + 1, 2 * N]):
        lower, wide = A[1:], C[1:]
        wide[:, ::2] = lower[::2, 1::3] @ B

    run = sdfg_mma.compile(nested_views, "sm_80", "emulator", **ONE_WARP)
    check_call(run, plain_function(nested_views, SIZES), arguments_for(nested_views, SIZES))
    assert loop_that_ran(run) == "direct"


@pytest.mark.parametrize("reinterprets", [False, True])
def test_a_result_seen_as_another_type_of_the_same_size(reinterprets):
    @dace.program
    def other_bits(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.int16[M, N]):
        bits = C.view(dace.float16)
        bits[:] = A @ B

    @dace.program
    def converted(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.int16[2, M, N]):
        C[1] = A @ B

    program = other_bits if reinterprets else converted
    arguments = arguments_for(program, SIZES)
    sdfg_mma.compile(program, "sm_80", "emulator", **ONE_WARP)(**arguments)
    a, b, c = arguments.values()
    np.testing.assert_array_equal(c.view(np.float16) if reinterprets else c[1], a @ b)


def test_vector_products_inside_a_users_kernel():
    @dace.program
    def in_kernel(A: dace.float32[P, 5, K], x: dace.float32[K], y: dace.float32[P, 5], z: dace.float32[P]):
        for p in dace.map[0:P]:
            y[p] = A[p] @ x
            z[p] = A[p, 0] @ x + 1

    run = sdfg_mma.compile(in_kernel, "sm_80", "emulator")
    check_call(run, plain_function(in_kernel, SIZES), arguments_for(in_kernel, SIZES))
    assert run.counters.launches == 1 and executed(run, "mma.sync")


def test_a_structures_member_is_left_alone():
    sdfg, node = product_graph()
    sdfg.add_datadesc("S", dace.data.Structure({"values": dace.float16[M, K]}, "Sparse", storage=GPU))
    edge = next(sdfg.start_state.in_edges_by_connector(node, "_a"))
    edge.src.data, edge.data = "S", dace.Memlet("S.values[0:M, 0:K]")
    before = snapshot(sdfg)
    (entry,) = sdfg_mma.optimize(sdfg)
    assert not entry.expanded and "not a plain array" in entry.reason and snapshot(sdfg) == before
    node.implementation = "MMA"
    with pytest.raises(MmaError, match="not a plain array"):
        sdfg_mma.optimize(sdfg)


def test_batches_that_disagree():
    with pytest.raises(MmaError, match="extents differ"):
        sdfg_mma.optimize(product_graph(shapes=((3, M, K), (2, K, N), (3, M, N)))[0])


def test_the_librarys_default_keeps_a_batched_transpose(monkeypatch):
    (node := MatMul("batched")).transA = True
    sdfg, _ = product_graph(node, shapes=((2, 4, 4),) * 3, types=("float64",) * 3)
    monkeypatch.setattr(blas, "default_implementation", "MMA")
    sdfg.expand_library_nodes()
    a, b, c = np.random.default_rng(0).integers(-3, 4, (3, 2, 4, 4)).astype(float)
    sdfg_mma.compile(sdfg, device="emulator")(a, b, c)
    np.testing.assert_array_equal(c, a.transpose(0, 2, 1) @ b)


def test_a_compute_type_is_honoured_and_a_partial_gemv_refused():
    (gemm := blas.Gemm("gemm")).compute_type = "CUBLAS_COMPUTE_64F"
    (entry,) = sdfg_mma.optimize(product_graph(gemm, shapes=((16, 16),) * 3, types=("float32",) * 3)[0], "sm_80")
    assert entry.instruction.accumulator_type == dace.float64
    (gemv := blas.Gemv("gemv")).m = 4
    arrays = {"A": ((8, 6), "float64"), "x": ((6,), "float64"), "y": ((8,), "float64")}
    (entry,) = sdfg_mma.optimize(graph_of(arrays, [(gemv, {"_A": "A", "_x": "x"}, {"_y": "y"})]))
    assert "its m is 4" in entry.reason
