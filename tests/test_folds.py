"""Factors and results whose sides are several indices: tensor contractions and convolutions, read where they lie."""

import dace
import numpy as np
import pytest
from counting import executed, launched
from like_numpy import agrees, agrees_at, agrees_with_tiling, compiled, values

import sdfg_mma
from cases.whole_programs import WHOLE

B, H, W, C, F = (dace.symbol(name) for name in "BHWCF")


def ring(t, o):
    return np.einsum("imae,mbej->ijab", t, o)


@pytest.mark.parametrize(
    ("dtype", "arch", "odd"),
    [
        (np.float16, "sm_90", 0),
        (np.float16, "sm_75", 1),
        (np.float32, "sm_80", 0),
        (np.float64, "sm_90", 1),
        (np.complex64, "sm_80", 0),
        (np.int8, "sm_80", 0),
    ],
)
def test_a_contraction_copies_nothing(dtype, arch, odd):
    t, o = values((3, 5, 12, 16 + odd), (5, 4, 16 + odd, 8 + odd), dtype=dtype)
    run = agrees(ring, t * (1 + 1j if dtype is np.complex64 else 1), o, arch=arch)
    assert launched(run) == ["pipelined"] and executed(run, "mma.sync") and run.report[0].tiling.gathers
    assert run.counters.global_bytes_written == 3 * 12 * 4 * (8 + odd) * np.dtype(dtype).itemsize
    assert bool(executed(run, "cp.async.cg")) == ((dtype is np.float16 and not odd) or dtype is np.int8)


def test_every_loop_follows_a_fold():
    def shifted(t, o, bias, y):
        y += np.einsum("imae,mbej->ijab", t, o) * bias[:, None, None]

    arguments = values((3, 4, 8, 8), (4, 6, 8, 4), 4, (3, 4, 8, 6))
    gathering = {"main_loop": "pipelined", "gathers": True, "wave_tile": (2, 2), "warps": (2, 2), "k_parts": 2}
    assert launched(agrees_with_tiling(shifted, arguments, "sm_80", dace.float64)) == ["direct"]
    run = agrees_with_tiling(shifted, arguments, "sm_80", dace.float64, **gathering)
    assert launched(run) == ["pipelined", "split_k_reduce"]


def test_packing_is_taken_where_the_model_finds_it_cheaper():
    def chosen(side):
        @dace.program
        def large(t: dace.float16[32, 32, side, side], o: dace.float16[32, side, side, 32]):
            return np.einsum("imae,mbej->ijab", t, o)

        return sdfg_mma.optimize(large.to_sdfg(), "sm_90")[0].tiling

    assert chosen(8).gathers and chosen(256).instruction.is_asynchronous
    arguments = [*values((8, 4, 16, 32), (4, 16, 32, 8), dtype=np.float16)]
    run = agrees_with_tiling(ring, arguments, "sm_90", dace.float16, n=64)
    assert launched(run) == ["pack", "warp_specialized"]


def test_a_convolution_of_any_size_is_one_launch():
    def strided(X: dace.float16[B, 2 * H + 3, W + 2, C], Wt: dace.float16[3, 3, C, F], Y: dace.float16[B, H, W, F]):
        Y[:] = 0
        for r in range(3):
            for s in range(3):
                Y += X[:, 2 * r : 2 * r + 2 * H - 1 : 2, s : s + W, :] @ Wt[r, s]

    def call(b, h, w, c, f):
        arrays = values((b, 2 * h + 3, w + 2, c), (3, 3, c, f), (b, h, w, f), dtype=np.float16)
        return arrays, {"B": b, "H": h, "W": w, "C": c, "F": f}

    run = agrees_at(strided, call(2, 3, 5, 3, 7), call(1, 2, 2, 0, 8), call(0, 2, 2, 8, 8), call(3, 9, 11, 24, 16))
    assert launched(run) == ["pipelined"] and executed(run, "cp.async.cg") and executed(run, "ldmatrix")


def flipped_1d(x, w, y):
    for t, f, r, c in dace.map[0:20, 0:12, 0:5, 0:6]:
        y[t, f] += x[t + 4 - r, c] * w[r, c, f]


def channels_first(x, w, y):
    for n in range(2):
        for f in range(12):
            for i in range(4):
                for j in range(5):
                    total = 0.0
                    for c in range(5):
                        for r in range(3):
                            for s in range(3):
                                total += x[n, c, i + 2 * r, 2 * j + s] * w[f, c, r, s]
                    y[n, f, i, j] = max(total, 0.0)


def volume(x, w, y):
    for d, h, v, f, r, s, t, c in dace.map[0:3, 0:2, 0:3, 0:8, 0:2, 0:2, 0:2, 0:4]:
        y[d, h, v, f] += x[d + r, h + s, v + t, c] * w[r, s, t, c, f]


def by_pixels(x, w, y):
    for i in range(4):
        for j in range(5):
            y[:, i, j, :] = np.sum(x[:, 2 * i : 2 * i + 3, j : j + 3, :, None] * w[None], axis=(1, 2, 3))


def weight_gradient(x, dy, dw):
    for r in range(3):
        for n, t, c, f in dace.map[0:4, 0:10, 0:6, 0:8]:
            dw[r, c, f] += x[n, t + r, c] * dy[n, t, f]


CONVOLUTIONS = {
    flipped_1d: ((24, 6), (5, 6, 12), (20, 12)),
    channels_first: ((2, 5, 8, 11), (12, 5, 3, 3), (2, 12, 4, 5)),
    volume: ((4, 3, 4, 4), (2, 2, 2, 4, 8), (3, 2, 3, 8)),
    by_pixels: ((2, 9, 7, 8), (3, 3, 8, 16), (2, 4, 5, 16)),
    weight_gradient: ((4, 12, 6), (4, 10, 8), (3, 6, 8)),
}


@pytest.mark.parametrize("function", CONVOLUTIONS, ids=lambda function: function.__name__)
def test_a_convolution_is_an_implicit_product(function):
    run = agrees(function, *values(*CONVOLUTIONS[function]), strict=True)
    assert launched(run) == ["pipelined"] and executed(run, "mma.sync") and not run.report.temporaries


def test_an_epilogue_reads_a_slice_of_a_reshape():
    def biased(a, b, table):
        return a @ b + np.reshape(table, (3, 8))[1]

    assert len(launched(agrees(biased, *values((8, 8), (8, 8), 24)))) == 1


@pytest.mark.parametrize("name", ["conv3x3", "conv3x3_map", "ccsd"])
def test_the_gathering_kernels_of_large_sizes_do_not_spill(name):
    run = compiled(WHOLE[name].program.f, arch="sm_90", symbols=WHOLE[name].large)
    gathering = [kernel for kernel in run.kernels if "pipelined" in kernel.name]
    assert gathering and not any(kernel.spill_bytes for kernel in gathering)
