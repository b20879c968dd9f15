"""Reductions in a product's epilogue, and prologues that compute its operands."""

import dace
import numpy as np
import pytest
from counting import executed, launched
from like_numpy import values

import sdfg_mma
from cases.oracle import arguments_for, check_call, check_like_numpy, plain_function
from sdfg_mma import Emulator, MmaError

M, N, K, P = (dace.symbol(name) for name in "MNKP")
f16, f32, f64, c64 = dace.float16, dace.float32, dace.float64, dace.complex64
SMALL, RAGGED, LONG_K = {"M": 40, "N": 48, "K": 32}, {"M": 150, "N": 137, "K": 136}, {"M": 33, "N": 20, "K": 16384}


def compiled(function, arch="sm_90", **options):
    return sdfg_mma.compile(dace.program(function), arch, "emulator", **options)


def check(run, function, sizes, **overrides):
    program = dace.program(function)
    arguments = arguments_for(program, sizes) | overrides
    check_call(run, plain_function(program, sizes), arguments)
    assert launched(run)
    return arguments


# ---- reductions


def row_minima(A: f16[M, K], B: f16[N, K], bias: f32[N], y: f32[M]):
    y[:] = np.min(bias + (A @ B.T).astype(np.float32) + 1000, axis=1)


def column_maxima(A: f16[M, K], B: f16[K, N], y: f32[N]):
    y[:] = np.max((A @ B).astype(np.float32) - 1000, axis=0)


def loss(A: f64[M, K], B: f64[K, N], T: f64[M, N], y: f64[1]):
    error = A @ B - T
    y[0] += np.sum(error * error) / 4


def both_sums(A: f32[M, K], B: f32[K, N], rows: f32[M], columns: f32[N]):
    T = A @ B + 1
    rows[:] = np.sum(T, axis=1)
    columns[:] = np.sum(T, axis=0)


def integer_sums(A: dace.int8[M, K], B: dace.int8[K, N], y: dace.int64[M]):
    y[:] = np.sum(A.astype(np.int32) @ B.astype(np.int32), axis=1)


def batched_sums(A: c64[2, M, K], B: c64[2, K, N], y: c64[2, N]):
    y[:] = np.sum(A @ B, axis=1)


@pytest.mark.parametrize(
    ("function", "arch"),
    [
        *((function, "sm_90") for function in (row_minima, column_maxima, loss, both_sums, integer_sums, batched_sums)),
        (row_minima, "sm_80"),
        (column_maxima, "sm_75"),
    ],
)
def test_a_reduction_leaves_the_product_unwritten(function, arch):
    run = compiled(function, arch)
    for sizes in (SMALL, {"M": 1, "N": 1, "K": 0}, RAGGED):
        check(run, function, sizes)
        assert launched(run)[-1] == "reduction"
    assert all(one.name.startswith("strips") for one in run.report.temporaries) and executed(run, "mma.sync|wgmma")
    assert "pack" in launched(run) or run.counters.global_bytes_written < 150 * 137 * 8 / 10
    assert not any(kernel.spill_bytes for kernel in run.kernels if kernel.name in run.counters.kernels)


@pytest.mark.parametrize("function", [row_minima, column_maxima])
def test_a_reduction_follows_split_k(function):
    check(run := compiled(function, "sm_80"), function, LONG_K | {"N": 24})
    assert launched(run)[-2:] == ["split_k_reduce", "reduction"]


def test_a_sum_after_a_product_gives_the_same_bits_and_keeps_a_nan():
    def row_sums(X: f64[8, 8], W: f64[8, 192]):
        T = X @ W
        return np.sum(T, axis=1), np.max(T, axis=1)

    rng, results = np.random.default_rng(0), set()
    x, w = rng.standard_normal((8, 8)), rng.standard_normal((8, 192))
    x[3, 1] = np.nan
    for seed in range(3):
        run = sdfg_mma.compile(dace.program(row_sums), "sm_90", Emulator(seed=seed))
        check_like_numpy(run, row_sums, x, w, rtol=1e-12)
        results.add(run(x, w)[0].tobytes())
    assert len(results) == 1 and {"sum", "max"} <= set(run.report[0].fused)


def kept(A: f64[M, K], B: f64[K, N], C: f64[M, N], y: f64[M]):
    C[:] = A @ B
    y[:] = np.sum(C, axis=1)


def centred(A: f64[M, K], B: f64[K, N], C: f64[M, N]):
    T = A @ B
    C[:] = T - np.max(T, axis=1)[:, None]


def over_batch(A: f64[3, M, K], B: f64[K, N], C: f64[M, N]):
    C[:] = np.max(A @ B, axis=0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(kept, "C is written in any case"), (centred, "over the product again"), (over_batch, "over the batch")],
)
def test_a_reduction_that_gains_nothing_stays_apart(function, reason):
    check(run := compiled(function), function, SMALL)
    assert reason in run.report[0].reason and launched(run)[1:] == ["reduction"]


def test_a_norm_after_a_product_squares_as_it_reads():
    def normed(A: f64[M, K], B: f64[K, N], C: f64[M, N]):
        T = A @ B + 1
        C[:] = T * np.sum(T * T, axis=1)[:, None]

    check(run := compiled(normed), normed, SMALL)
    assert run.report[0].fused == ("Add",) and [one.name for one in run.report.temporaries] == ["T"]


# ---- prologues


def dequantized(X: f16[M, K], W: dace.int8[N, K], scale: f16[N], Y: f32[M, N]):
    Y[:] = X @ (W.astype(np.float16) * scale[:, None]).T


def dequantized_left(W: dace.uint8[M, K], scale: f16[K], X: f16[K, N], Y: f32[M, N]):
    Y[:] = ((W.astype(np.float16) - 1) * scale) @ X


def narrowed(X: f32[M, K], W: f16[K, N], Y: f32[M, N]):
    Y[:] = X.astype(np.float16) @ W


def masked(X: f32[M, K], mask: dace.bool_[M, K], W: f32[K, N], v: f32[K], Y: f32[M, N]):
    Y[:] = np.where(mask, X, np.float32(1)) @ (W * v[:, None] + 1)


def scaled_batch(X: c64[2, M, K], w: c64[2, 1, K], W: c64[K, N], Y: c64[2, M, N]):
    Y[:] = (X * w + 1) @ W


def reshaped(X: f64[M, 2, K], W: f64[K, N], Y: f64[2 * M, N]):
    Y[:] = np.reshape(np.abs(X) + 1, (2 * M, K)) @ W


def vector(W: dace.int8[M, K], scale: f32[M], x: f32[K], y: f32[M]):
    y[:] = (W.astype(np.float32) * scale[:, None] + 1) @ x


@pytest.mark.parametrize("function", [dequantized, dequantized_left, narrowed, masked, scaled_batch, reshaped, vector])
def test_a_prologue_goes_into_the_load_or_into_packing(function):
    """Beyond K's end they would give other values than zero."""
    run = compiled(function)
    for sizes in (SMALL, {"M": 5, "N": 3, "K": 7}, {"M": 2, "N": 3, "K": 0}):
        check(run, function, sizes)
        assert run.counters.launches == 1
    check(run, function, RAGGED)
    assert launched(run) == (["vector"] if function is vector else ["pack", launched(run)[1]])
    assert not run.report.temporaries


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_few_rows_read_quantized_weights_once_as_bytes(arch):
    run, sizes = compiled(dequantized, arch), {"M": 16, "N": 72, "K": 1040}
    arguments = check(run, dequantized, sizes)
    assert launched(run) == ["pipelined"] and executed(run, "mma.sync") and not run.counters.bank_conflicts
    beside_weights = 3 * arguments["X"].nbytes + 32 * arguments["scale"].nbytes
    assert arguments["W"].nbytes < run.counters.global_bytes_read <= arguments["W"].nbytes + beside_weights
    assert not any(kernel.spill_bytes for kernel in run.kernels if kernel.name in run.counters.kernels)
    odd = np.zeros(arguments["W"].size + 1, np.int8)[1:].reshape(arguments["W"].shape)
    odd[:] = arguments["W"]
    check(run, dequantized, sizes, W=odd)


def gathered(X: f16[P, K], picks: dace.int32[M], W: f16[K, N], Y: f32[M, N]):
    Y[:] = X[picks] @ W


def test_rows_are_gathered_as_they_are_loaded():
    run = compiled(gathered)
    for sizes, kernels in ((SMALL, ["direct"]), (RAGGED, ["pack", "warp_specialized"])):
        picks = np.random.default_rng(0).integers(-9, 9, sizes["M"], np.int32)
        X, W = values((9, sizes["K"]), (sizes["K"], sizes["N"]), dtype=np.float16)
        check_like_numpy(run, gathered, X, picks, W, Y := np.zeros((sizes["M"], sizes["N"]), np.float32))
        assert launched(run) == kernels
    with pytest.raises(MmaError):
        run(X, picks + 1, W, Y)


def test_a_prologue_keeps_infinities_and_nans_in_their_place():
    def scaled(X: f32[M, K], v: f32[K], W: f32[K, N]):
        return (X / v) @ W

    run = compiled(scaled)
    for sizes in (SMALL, RAGGED):
        X, W = values((sizes["M"], sizes["K"]), (sizes["K"], sizes["N"]), dtype=np.float32)
        X[1, 2], X[4, 0] = np.inf, np.nan
        check_like_numpy(run, scaled, X, np.full(sizes["K"], 2, np.float32), W)


def costly(X: f16[512, 64], v: f16[64], W: f16[64, 256], Y: f32[512, 256]):
    Y[:] = (X * v) @ W


def shared(X: f16[40, 64], v: f16[64], W: f16[64, 48], Y: f32[40, 48], Z: f32[40, 40]):
    T = X * v
    Y[:] = T @ W
    Z[:] = T @ X.T


def overwritten(X: f64[40, 40], v: f64[40], W: f64[40, 40]):
    X[:] = (X * v) @ W


@pytest.mark.parametrize(
    ("function", "reason"),
    [(costly, "would compute it again"), (shared, "used more than once"), (overwritten, "would overwrite X")],
)
def test_a_prologue_stays_apart(function, reason):
    check(run := compiled(function), function, {})
    assert reason in run.report[0].reason and launched(run)[0] == "map"


def test_an_operand_that_is_overwritten_later_still_folds():
    def training_step(X: f64[M, K], W: f64[K, N], dY: f64[M, N], dX: f64[M, K]):
        dX[:] = (dY * dY) @ W.T
        W -= X.T @ dY
        X[:] = dX + 1

    check(run := compiled(training_step), training_step, SMALL)
    assert "transpose of B" in run.report[0].fused and "transpose of A" in run.report[1].fused
    assert run.counters.launches <= 3


# ---- through reshapes, in graphs of DaCe's own making


def ladder(t: f64[M, M, N, N], v: f64[N, N, N, N], r: f64[M, M, N, N]):
    r += 0.5 * np.einsum("ijef,abef->ijab", t, v)


def heads(X: f16[M, 32], W: f16[32, 128], b: f16[2, 64], Y: f16[M, 2, 64]):
    Y[:] = np.reshape(X @ W, (M, 2, 64)) + b


def heads_first(X: f16[M, 32], W: f16[32, 128], Y: f16[2, M, 64]):
    Y[:] = np.transpose(np.reshape(X @ W, (M, 2, 64)), (1, 0, 2))


def overlap(A: dace.complex128[M, N], C: dace.complex128[N, N]):
    C[:] = A.conj().T @ A


@pytest.mark.filterwarnings("ignore:Using sets for connectors")
@pytest.mark.parametrize("function", [ladder, heads, heads_first, overlap])
def test_neighbours_reach_through_reshapes_and_conjugates(function):
    run = sdfg_mma.compile(dace.program(function).to_sdfg(), "sm_90", "emulator")
    check(run, function, {"M": 5, "N": 6})
    assert run.counters.launches == 1 and run.report[0].fused and not run.report.temporaries
