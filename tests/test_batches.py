"""Random types, layouts, batches and sizes; narrow products; and very many products in one launch."""

import copy

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels
from dace.libraries.blas.nodes.matmul import MatMul

import sdfg_mma
from cases.graphs import K, M, N, graph_of, nodes_of, product_graph
from cases.oracle import array_for, check_call
from sdfg_mma import MmaTiling, get_arch
from sdfg_mma.passes.grids import fit_grids

TYPES = [
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "float32", "float32"),
    ("float64", "float64", "float64"),
    ("int8", "uint8", "int32"),
    ("float16", "float32", "float64"),
    ("float8_e5m2", "int8", "float32"),
    ("int16", "int16", "int16"),
    ("bool", "bool", "bool"),
    ("float16", "float16", "float32"),
]


def random_operand(name, shape, dtype, rng):
    """An array in a random order in memory, and a part of it of this shape, as a memlet and as slices."""
    starts, steps = rng.choice([0, 0, 0, 1, 8], len(shape)), rng.choice([1, 1, 1, 1, 2], len(shape))
    starts[:-2] %= 8
    extents = [int(start) + int(step) * extent for start, step, extent in zip(starts, steps, shape, strict=True)]
    strides, size = [0] * len(shape), 1
    for axis in rng.permutation(len(shape)) if rng.integers(3) == 0 else reversed(range(len(shape))):
        strides[axis], size = size, size * extents[axis]
    ranges = [
        f"{start}:{start + step * (extent - 1) + 1}:{step}"
        for start, step, extent in zip(starts, steps, shape, strict=True)
    ]
    slices = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return (extents, dtype, strides), f"{name}[{', '.join(ranges)}]", slices


@pytest.mark.parametrize("seed", range(len(TYPES)))
def test_random_types_layouts_batches_and_sizes(seed):
    rng = np.random.default_rng(seed)
    batch = [2, 2, 1, 2][: int(rng.integers(1, 4))] if seed else [2, 2, 2, 2]
    broadcast = [
        [1 if seed and rng.integers(3) == 0 else n for n in batch[int(rng.integers(2)) * bool(seed) :]] for _ in "AB"
    ]
    batch = list(np.broadcast_shapes(*broadcast))
    shapes = (*broadcast[0], M, K), (*broadcast[1], K, N), (*batch, M, N)
    arrays, memlets, slices = zip(
        *(random_operand(*parts, rng) for parts in zip("ABC", shapes, TYPES[seed], strict=True)), strict=True
    )
    steps = [(MatMul("matmul"), {"_a": memlets[0], "_b": memlets[1]}, {"_c": memlets[2]})]
    sdfg, arch = graph_of(dict(zip("ABC", arrays, strict=True)), steps), "sm_80" if seed % 4 == 1 else "sm_90"
    run, loops = sdfg_mma.compile(sdfg, arch, "emulator"), set()

    def oracle(A, B, C):
        C[slices[2]] = A[slices[0]] @ B[slices[1]]

    depth = 16 * -(-(2**21) // (48 * 64 * 16 * int(np.prod(batch))))
    for sizes in (rng.integers(5, 40, 3), (5, 6, 0), (3, 20, 33), (48, 64, depth), (49, 67, depth + 1)):
        values = dict(zip("MNK", map(int, sizes), strict=True))
        check_call(run, oracle, {name: array_for(sdfg.arrays[name], values, rng) for name in "ABC"})
        (loop,) = (kernel for kernel in our_kernels(run) if kernel not in ("pack", "split_k_reduce"))
        loops.add(loop)
    gathers = any(one.gathers for one in run.report[0].variants)  # that loop takes the direct one's place
    assert loops == {"pipelined" if gathers else "direct", "vector", run.report[0].tiling.main_loop}
    assert loop_that_ran(run) and run.report[0].tensor_cores == (TYPES[seed][0] != "int16")


def test_more_than_65535_products_in_one_launch():
    count, rng = 65540, np.random.default_rng(0)
    sdfg, _ = product_graph(shapes=((count, 1, 1), (count, 1, 1), (count, 1, 1)), types=("float64",) * 3)
    run = sdfg_mma.compile(
        sdfg, "sm_80", "emulator", tiling=MmaTiling(instruction=get_arch("sm_80").instruction("float64"))
    )
    a, b, c = rng.integers(1, 99, (3, count, 1, 1)).astype(float)
    run(a, b, c)
    np.testing.assert_array_equal(c, a * b)
    assert (run.counters.launches, executed(run, "mma.sync")) == (1, count)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shapes", [((M, K), (K,), (M,)), ((K,), (K, N), (N,)), ((3, K), (K, N), (3, N))], ids=str)
def test_a_narrow_product_reads_its_matrix_once_in_vectors(shapes, dtype):
    sdfg, rng = product_graph(shapes=shapes, types=(dtype, dtype, "float32"))[0], np.random.default_rng(0)
    run = sdfg_mma.compile(sdfg, "sm_90", "emulator")
    for length, depth in ((1, 1), (37, 301), (5, 0), (64, 2048)):
        arguments = {name: array_for(sdfg.arrays[name], {"M": length, "N": length, "K": depth}, rng) for name in "ABC"}
        check_call(run, lambda A, B, C: np.copyto(C, A @ B), arguments)
        assert our_kernels(run) == ["vector"]
    matrix, vectors = max(arguments.values(), key=np.size), executed(run, r"ld\.global.*v4")
    assert matrix.nbytes // 512 <= vectors <= 2 * matrix.nbytes // 512
    assert not run.report[0].tensor_cores and "bandwidth" in run.report[0].reason


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_symbolic_product_that_turns_out_narrow_takes_the_vector_loop(dtype):
    sdfg, rng = product_graph(types=(dtype, dtype, "float32"))[0], np.random.default_rng(0)
    run = sdfg_mma.compile(sdfg, "sm_90", "emulator")
    for m, n in ((1, 64), (3, 45), (4, 64), (64, 1), (45, 3), (64, 4), (1, 1), (5, 5)):
        arguments = {name: array_for(sdfg.arrays[name], {"M": m, "N": n, "K": 520}, rng) for name in "ABC"}
        check_call(run, lambda A, B, C: np.copyto(C, A @ B), arguments)
        assert our_kernels(run) == ["vector" if min(m, n) <= 4 else "direct"]
        assert executed(run, r"ld\.global.*v4") or 64 not in (m, n)


def test_a_map_beside_a_product_may_have_more_than_65535_rows():
    @dace.program
    def tall(A: dace.float16[8, 8], C: dace.float16[8, 8], D: dace.int32[M, N, K, 2]):
        C[:] = A @ A
        D += 1

    run = sdfg_mma.compile(tall, "sm_80", "emulator", fuse=False)
    fit_grids(lowered := copy.deepcopy(run.sdfg))
    (kernel,) = (n.map for n in nodes_of(lowered, dace.nodes.MapEntry) if n.map.gpu_block_size == [32, 8, 1])
    *z, y, _ = (dace.symbolic.evaluate(size, dict.fromkeys("MNK", 10**6)) for size in kernel.range.size())
    assert max(np.prod(z), y) <= 65535
    for shape in ((258, 2, 3, 2), (2, 300, 1, 2)):  # past the share of z that each of the two has
        d = np.zeros(shape, np.int32)
        run(*np.ones((2, 8, 8), np.float16), d)
        assert (d == 1).all()


def test_under_strict_a_narrow_product_gets_tensor_cores():
    (entry,) = sdfg_mma.optimize(product_graph(shapes=((M, K), (K,), (M,)))[0], "sm_90", strict=True)
    assert entry.tensor_cores


def test_a_batch_that_steps_like_more_rows_is_one_product():
    (entry,) = sdfg_mma.optimize(product_graph(shapes=((dace.symbol("P"), M, K), (K, N), (dace.symbol("P"), M, N)))[0])
    assert (str(entry.extents[0]), entry.count) == ("M*P", 1)
