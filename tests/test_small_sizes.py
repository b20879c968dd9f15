"""Small and mid sizes: tiles that fit, swapped operands, split-K within a cluster, and grids that are resident."""

import dataclasses
import functools
import re

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels

import sdfg_mma
from cases.configurations import CONFIGURATIONS, Operands
from cases.fused_programs import FUSED, check_fused
from cases.graphs import K, M, N, product_graph
from cases.oracle import check_like_numpy, plain_function
from cases.structured import TRMMS, check_calls, graph_for
from sdfg_mma import Emulator, MmaTiling, TensorLayout, get_arch
from sdfg_mma.planning.cost import Size
from sdfg_mma.planning.ranking import Ranking

SM_90 = get_arch("sm_90")
TARGETS = [(16, 8192, 8192), (128, 128, 65536), (128, 256, 8192), (512,) * 3, (1024,) * 3, (1536,) * 3]


def wgmma(n, dtype="float16", **fields):
    return MmaTiling(instruction=SM_90.instruction(dtype, (64, n, 16)), **fields)


def layouts(m, n, k):
    return [TensorLayout(shape) for shape in ((m, k), (k, n), (m, n))]


@functools.cache
def symbolic_variants():
    sdfg, _ = product_graph(shapes=((M, K), (K, N), (M, N)), types=["bfloat16"] * 3)
    return [one for one in sdfg_mma.optimize(sdfg, "sm_90")[0].variants if one.is_staged]


@functools.cache
def built(tiling):
    sdfg = sdfg_mma.expand_mma_standalone("sm_90", tiling, *layouts(M, N, K), "bfloat16", "bfloat16")
    return sdfg_mma.compile(sdfg, device="emulator")


@pytest.mark.parametrize("is_constant", [True, False], ids=["constant", "symbolic"])
@pytest.mark.parametrize("sizes", TARGETS, ids=str)
def test_a_target_shape_keeps_the_sms_busy_with_a_kernel_that_neither_spills_nor_conflicts(sizes, is_constant):
    m, n, k = sizes
    ranking = sdfg_mma.rank_tilings("sm_90", *layouts(*sizes), "bfloat16", "bfloat16")
    if not is_constant:
        ranking = Ranking(SM_90, symbolic_variants(), Size(m, n, k, 1, 2 * (m + n) * k, 132, 2))
    tiling = ranking.tilings[0]
    rows, columns = tiling.result_tile
    assert 112 <= -(-m // rows) * -(-n // columns) * tiling.cluster_size * tiling.k_parts <= 132

    run, dtype = built(dataclasses.replace(tiling, k_parts=min(2, tiling.k_parts))), dace.bfloat16.as_numpy_dtype()
    a, b, y = np.ones((rows, 1024), dtype), np.ones((1024, columns), dtype), np.zeros((rows, columns), dtype)
    run(A=a, B=b, Y=y)
    assert (y == 1024).all() and loop_that_ran(run) == "warp_specialized" and run.counters.bank_conflicts == 0
    for kernel in (one for one in run.kernels if one.name in run.counters.kernels):
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0) and "C75" not in kernel.compiler_messages
        if tiling.cluster_size > 2 and "warp_specialized" in kernel.name:  # two blocks fit an SM
            assert 2 * kernel.registers * tiling.threads <= 65536 and 2 * (kernel.shared_bytes + 1024) <= 228 * 1024


def test_the_planner_fits_widths_swaps_few_rows_and_fills_shared_memory():
    def chosen(m, n, k, b_strides=None):
        a, b, y = layouts(m, n, k)
        return sdfg_mma.choose_tiling("sm_90", a, TensorLayout(b.shape, b_strides), y, "bfloat16", "bfloat16")

    assert chosen(1536, 1536, 1536).block_shape[1] not in (64, 128, 256)
    assert chosen(16384, 72, 4096, b_strides=(1, 4096)).block_shape[1] == 72
    few_rows = chosen(24, 8192, 8192)
    assert few_rows.swapped and few_rows.result_tile[0] == 24
    assert chosen(128, 256, 8192).cluster_k > 1 == chosen(128, 256, 8192).k_parts
    for sizes in ((1024,) * 3, (1536,) * 3, (4096,) * 3):
        tiling = chosen(*sizes)
        assert not dataclasses.replace(tiling, stages=tiling.stages + 1).fits(SM_90)


@pytest.mark.parametrize("major", ["R", "C"])
def test_every_width_in_steps_of_eight_is_legal_and_the_odd_ones_are_exact(major):
    for n in range(8, 257, 8):
        wgmma(n).check("sm_90")
    for n in (8, 56, 176, 248):  # between them, with no swizzle and with the narrowest
        a, b, y = layouts(70, n + 16, 72)
        b = TensorLayout(b.shape, None if major == "R" else (1, 72))
        run = sdfg_mma.compile(
            sdfg_mma.expand_mma_standalone("sm_90", wgmma(n), a, b, y, "f16", "f16"), device="emulator"
        )
        rng = np.random.default_rng(n)
        a, b = (rng.integers(-2, 3, shape).astype("e") for shape in (a.shape, b.shape))
        run(A=a, B=np.asarray(b, order="C" if major == "R" else "F"), Y=(y := np.zeros(y.shape, "e")))
        assert (y == a.astype(float) @ b).all() and executed(run, f"wgmma.*m64n{n}k16")


@pytest.mark.parametrize("name", ["cluster_split", "cluster_split_by_warps", "tma_geforce"])
def test_a_cluster_adds_in_one_order_in_one_launch_without_workspace(name):
    configuration, rng, results = CONFIGURATIONS[name], np.random.default_rng(0), set()
    operands = Operands(configuration, (72, 72, 800), rng, values=lambda shape: 9 * rng.standard_normal(shape))
    before, sdfg = operands.matrices["Y"].copy(), configuration.expand()
    for seed, sm_count in enumerate((2, 132, 132)):
        operands.matrices["Y"][...] = before
        run = sdfg_mma.compile(sdfg, device=Emulator(sm_count=sm_count, seed=seed))
        run(**operands.arguments)
        results.add(operands.matrices["Y"].tobytes())
        assert run.counters.launches == 1 and executed(run, "mapa.u64")
        assert run.counters.allocated_bytes <= 1  # DaCe starts CUDA by allocating a byte
        assert run.counters.global_bytes_written == operands.matrices["Y"].nbytes
    assert len(results) == 1


@pytest.mark.parametrize("tiling", [wgmma(32, cluster_k=8), wgmma(16, swapped=True, cluster_k=2)], ids=str)
def test_the_epilogue_is_fused_after_the_cluster_has_added(tiling):
    run = sdfg_mma.compile(FUSED["layer"], "sm_90", "emulator", tiling=tiling)
    check_fused(run, FUSED["layer"], {"M": 37, "N": 72, "K": 600})
    assert our_kernels(run) == ["warp_specialized"] and run.counters.launches == 1 and run.report[0].fused


@dace.program
def by_position(A: dace.float16[M, K], B: dace.float16[K, N], row: dace.float32[M], C: dace.float32[M, N]):
    T = A @ B
    for i, j in dace.map[0:M, 0:N]:
        C[i, j] += T[i, j] * row[i] + (3 * i - j)


def test_a_swapped_epilogue_knows_its_rows_from_its_columns():
    run, rng = (
        sdfg_mma.compile(by_position, "sm_90", "emulator", tiling=wgmma(16, swapped=True)),
        np.random.default_rng(0),
    )
    shapes = ((20, 24), "e"), ((24, 72), "e"), (20, "f"), ((20, 72), "f")
    arguments = [rng.integers(-2, 3, shape).astype(dtype) for shape, dtype in shapes]
    check_like_numpy(run, plain_function(by_position, {"M": 20, "N": 72}), *arguments)
    assert run.counters.launches == 1 and loop_that_ran(run) == "warp_specialized"


@pytest.mark.parametrize(("dtype", "call"), [("float32", 9), ("complex64", 22)])
def test_a_swapped_and_split_triangle(dtype, call):
    tiling = wgmma(32, "bfloat16", k_depth=16, swapped=True, cluster_k=2)
    run = sdfg_mma.compile(graph_for([TRMMS[call]], dtype, M, N), "sm_90", "emulator", tiling=tiling)
    check_calls(run, run.sdfg, [TRMMS[call]], 136, 130)
    assert our_kernels(run) == ["pack", "warp_specialized"]


@pytest.mark.parametrize(("cluster", "resident"), [((2, 1), 66), ((2, 2), 29), ((4, 2), 14)])
def test_a_persistent_grid_has_only_the_clusters_that_are_resident(cluster, resident):
    """The emulator's 132 SMs lie in seven GPCs of 18 and one of 6."""
    tiling = wgmma(64, cluster=cluster, stages=13)
    _, columns = tiling.cluster_shape
    sdfg = sdfg_mma.expand_mma_standalone("sm_90", tiling, *layouts(8, (resident + 3) * columns, 8), "f16", "f16")
    run = sdfg_mma.compile(sdfg, device=Emulator(sm_count=132))
    a, b, y = (np.ones(run.sdfg.arrays[name].shape, "e") for name in "ABY")
    run(A=a, B=b, Y=y)
    warps = tiling.cluster_size * tiling.threads // 32
    assert (y == 8).all() and executed(run, "griddepcontrol.wait") == resident * warps


@pytest.mark.parametrize(("arch", "dtype"), [("sm_100", "float16"), ("sm_120", "int8"), ("sm_90", "float64")])
def test_mma_sync_runs_under_tma_wherever_a_gpu_has_both(arch, dtype):
    a, b, y = layouts(M, N, K)
    operands = a, TensorLayout(b.shape, (1, K)), y, dtype, "int32" if dtype == "int8" else dtype
    tiling = sdfg_mma.choose_tiling(arch, *operands)
    run = sdfg_mma.compile(sdfg_mma.expand_mma_standalone(arch, tiling, *operands), device="emulator")
    a, b, y = np.ones((130, 96), dtype), np.ones((96, 144), dtype, order="F"), np.zeros((130, 144), operands[-1])
    run(A=a, B=b, Y=y)
    assert (y == 96).all() and executed(run, "mma.sync") and executed(run, "cp.async.bulk.tensor")
    (kernel,) = (one for one in run.kernels if one.name in run.counters.kernels)
    assert "UTMALDG" in kernel.sass and not re.search(r"\bCALL\.ABS|LDGSTS", kernel.sass), "TMA is emulated"
    assert (kernel.spill_bytes, kernel.stack_bytes, run.counters.bank_conflicts) == (0, 0, 0)
