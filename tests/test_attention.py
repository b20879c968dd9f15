"""Two products and all that lies between them, as one kernel."""

import functools

import dace
import ml_dtypes
import numpy as np
import pytest
from counting import executed, launched, reasons
from like_numpy import normal
from sass import always_run, loops_with

import sdfg_mma
from benchmarks.gpu_check import triton_attention
from cases import attention as cases
from cases.attention import D, S, T, W, arguments_of, bf16, error_of, f16, f32, f64, in_numpy, softmax_attention
from cases.configurations import widened
from cases.oracle import check_like_numpy

HOPPER, AMPERE, DIRECT, MERGE = (f"attention_{kind}" for kind in ("warp_specialized", "pipelined", "direct", "merge"))
SIZES = {"B": 2, "G": 2, "H": 2, "S": 70, "T": 150, "W": 20, "D": 5}
usual, kernel_sum = functools.cache(softmax_attention), functools.cache(cases.kernel_sum)


@functools.cache
def compiled(program, arch="sm_90", **options):
    return sdfg_mma.compile(program, arch, "emulator", **options)


def call(run, arguments, sizes):
    copies = {name: one.copy() for name, one in arguments.items()}
    run(**copies, **{name: value for name, value in sizes.items() if name == "W" and name in run.sdfg.free_symbols})
    return {name: one for name, one in copies.items() if name in cases.RESULTS}


def check(program, arch="sm_90", *, scale=0.5, unfused=False, **sizes):
    """Its error against float64 is at most 1.5 times NumPy's, or that of our own separate kernels."""
    sizes = SIZES | sizes
    run, arguments = compiled(program, arch), arguments_of(program, sizes, scale)
    apart = (
        call(compiled(program, arch, fuse=False), arguments, sizes) if unfused else in_numpy(program, arguments, sizes)
    )
    is_double = any(one.dtype == np.float64 for one in arguments.values())
    exact = in_numpy(program, arguments, sizes, np.longdouble if is_double else np.float64)
    ours, bounds = error_of(call(run, arguments, sizes), exact), error_of(apart, exact)
    assert all(ours[name] <= 1.5 * bounds[name] for name in exact), (ours, bounds)
    return run


@pytest.mark.parametrize(
    "name",
    [
        "normalized_after",
        "without_maximum",
        "through_lse",
        "masked",
        "triangle",
        "windowed",
        "masked_in_a_map",
        "shared_heads",
        "heads_within_tokens",
        "by_columns",
        "in_a_map",
        "in_a_loop",
        "sigmoid",
        "relu",
    ],
)
def test_a_spelling_is_one_launch(name):
    run = check(getattr(cases, name))
    assert launched(run) == [HOPPER], reasons(run)
    assert executed(run, "wgmma.mma_async") and not run.report.temporaries and run.counters.bank_conflicts == 0
    assert [entry.tensor_cores for entry in run.report] == [True, True]


@pytest.mark.parametrize(("arch", "kernel"), [("sm_90", HOPPER), ("sm_80", AMPERE)])
def test_a_symbolic_head_picks_a_variant_and_only_the_result_is_written(arch, kernel):
    for head, queries, expected in (
        (64, 200, kernel),
        (72, 1, kernel),
        (256, 90, kernel),
        (20, 33, DIRECT),
        (264, 17, DIRECT),
    ):
        run = check(usual(f16, D), arch, B=1, S=queries, D=head)
        assert launched(run) == [expected] and run.counters.bank_conflicts == 0
        assert (
            run.counters.global_bytes_written == 2 * queries * head * 2
            and run.counters.allocated_bytes < queries * head
        )


@pytest.mark.parametrize(
    ("arch", "dtype", "kernel"),
    [("sm_90", bf16, HOPPER), ("sm_75", f16, AMPERE), ("sm_120", bf16, AMPERE), ("sm_90", f32, DIRECT)],
    ids=str,
)
def test_the_error_is_that_of_separate_kernels(arch, dtype, kernel):
    assert launched(check(usual(dtype, 96, keys=T), arch, scale=1.5, unfused=True, B=1, H=1)) == [kernel]


def test_a_soft_cap_and_a_bias():
    assert launched(check(cases.capped_attention(f16, 64), scale=2, B=1, S=150)) == [HOPPER]


@pytest.mark.parametrize(("arch", "real"), [("sm_90", f32), ("sm_80", f64)], ids=str)
def test_a_kernel_sum_writes_no_distances(arch, real):
    run = check(kernel_sum(real), arch)
    assert launched(run)[-1] == DIRECT and executed(run, "mma.sync")
    assert run.counters.global_bytes_written == (2 * 70 + 150) * real.bytes


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_weights_change_lanes_for_float64(arch):
    @dace.program
    def smoothed(X: f64[S, 3], Y: f64[T, 3], V: f64[T, 5], Out: f64[S, 5]):
        s = X @ Y.T
        p = np.exp(np.min(s, axis=1, keepdims=True) - s)
        Out[:] = (p / np.sum(p, axis=1, keepdims=True)) @ V

    assert launched(check(smoothed, arch)) == [DIRECT]


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_a_causal_mask_skips_blocks(arch):
    mmas = []
    for causal in (False, True):
        run = check(usual(f16, 128, causal=causal), arch, B=1, H=1, S=1024)
        mmas.append(executed(run, "wgmma.mma_async|mma.sync"))
    assert mmas[1] <= 0.6 * mmas[0]


@pytest.mark.parametrize(("name", "share"), [("windowed", 0.4), ("triangle", 0.7), ("masked_in_a_map", 0.7)])
def test_other_masks_on_the_indices_skip_blocks_too(name, share):
    program = getattr(cases, name)
    one_block = executed(check(program, S=128), "wgmma.mma_async")
    assert executed(check(program, S=600), "wgmma.mma_async") <= share * 25 * one_block


@pytest.mark.parametrize(
    ("program", "kernel"),
    [
        (cases.normalized_after, HOPPER),
        (cases.without_maximum, HOPPER),
        (usual(f16, 64, causal=True, keys=T), HOPPER),
        (kernel_sum(f32), DIRECT),
    ],
    ids=lambda one: getattr(one, "name", ""),
)
def test_few_queries_split_the_keys(program, kernel):
    sizes = {"B": 1, "H": 1, "S": 3, "T": 1700, "D": 5}
    run, arguments = check(program, **sizes), arguments_of(program, sizes)
    assert launched(run)[-2:] == [kernel, MERGE]
    first, second = (call(run, arguments, sizes) for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)


def check_specials(program, arguments, sizes, arch="sm_90"):
    found, expected = call(compiled(program, arch), arguments, sizes), in_numpy(program, arguments, sizes)
    for name, array in expected.items():
        assert not np.isfinite(widened(array)).all() and np.isfinite(widened(array)).any()
        np.testing.assert_allclose(widened(found[name]), widened(array), rtol=0.01, atol=0.01)


def test_masked_rows_inf_and_nan_are_numpys():
    arguments = arguments_of(cases.masked, SIZES)
    arguments["mask"][3] = False
    arguments["mask"][4, 1:] = arguments["mask"][5, :-1] = False
    arguments["mask"][4, 0] = arguments["mask"][5, -1] = True
    arguments["Q"][0, 7, 1], arguments["Q"][0, 8, 2], arguments["V"][1, 9, 3] = np.nan, np.inf, np.inf
    arguments["bias"][:] -= 1e9 * (np.arange(150) > 0)
    arguments["bias"][9] = 0
    check_specials(cases.masked, arguments, SIZES)


def test_huge_scores_are_numpys():
    arguments = arguments_of(cases.normalized_after, SIZES)
    arguments["K"][:] = np.round(arguments["K"] * 8)
    arguments["Q"][:] = np.round(arguments["Q"] * 8) * 2 ** (np.arange(70)[:, None] % 8)
    arguments["Q"][1:, 0], arguments["K"][:, 0] = 0, 1
    arguments["Q"][0, 0] = -np.inf
    found = call(compiled(cases.normalized_after), arguments, SIZES)
    for name, array in in_numpy(cases.normalized_after, arguments, SIZES, np.float64).items():
        assert np.isnan(array[0]).all() and np.isfinite(array[1:]).all()
        np.testing.assert_allclose(found[name], array, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("dtype", "subtracts"), [(bf16, True), (bf16, False), (f32, True), (f64, True)], ids=str)
def test_values_at_either_end_of_their_range_are_averaged(dtype, subtracts):
    @dace.program
    def averaged(Q: dtype[S, 32], K: dtype[T, 32], V: dtype[T, 32], Out: dtype[S, 32]):
        s = (Q @ K.T) * np.float32(0.125)
        p = np.exp(s - np.max(s, axis=1, keepdims=True)) if subtracts else np.exp(s)
        Out[:] = (p / np.sum(p, axis=1, keepdims=True)).astype(dtype) @ V

    run, limits = compiled(averaged), ml_dtypes.finfo(dtype.type)
    for keys in (150, 1100):  # the second in slices
        q, k = normal((9, 32), (keys, 32), dtype=dtype.type)
        v = np.resize(np.array([limits.max / 2, 64 * limits.tiny], dtype.type), (keys, 32))
        run(q, k, v, found := np.empty_like(q))
        np.testing.assert_allclose(
            found.astype(float) / v[0].astype(float), 1, rtol=2**-6 if dtype == bf16 else keys * limits.eps
        )
        assert all(name.startswith("attention") for name in launched(run))


def test_without_a_maximum_the_range_is_the_programs():
    arguments = arguments_of(cases.without_maximum, SIZES)
    arguments["K"][:], arguments["Q"][:] = np.round(2 * arguments["K"]), np.round(2 * arguments["Q"]) / 8
    arguments["K"][:, 0], arguments["Q"][:6, 0] = 1, [40, -40, 75, -75, 120, -120]
    check_specials(cases.without_maximum, arguments, SIZES)


def test_a_nan_among_skipped_values_reaches_every_query():
    program, sizes = cases.triangle, {"S": 400}
    arguments = arguments_of(program, sizes)
    arguments["V"][390, 5] = np.nan
    check_specials(program, arguments, sizes)


def test_float32_out_of_the_range_of_its_terms_is_computed_again():
    program, sizes = usual(f32, 96, keys=T), SIZES | {"B": 1, "H": 1, "S": 20, "T": 40}
    arguments = arguments_of(program, sizes)
    arguments["Q"] *= np.float32(2**-110)
    arguments["K"] *= np.float32(2**110)
    arguments["V"][0, 0, 7, 3] = np.inf
    check_specials(program, arguments, sizes)


def test_no_keys_and_no_queries():
    for sizes in ({"H": 2, "S": 5, "T": 0}, {"H": 2, "S": 0, "T": 5}):
        arguments = arguments_of(cases.sigmoid, sizes)
        arguments["Out"][:] = 1
        assert not call(compiled(cases.sigmoid), arguments, sizes)["Out"].any()


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("head", [64, 128])
def test_the_inner_loop_is_shorter_than_tritons(head, tmp_path):
    """Both take 128 keys for each 64 queries. Ours has branches for huge scores, and for blocks at a mask's edge."""
    tritons = always_run(loops_with("HGMMA", triton_attention.sass_of(head, 128, tmp_path))[0])
    for causal in (False, True):
        (kernel,) = (one for one in compiled(usual(bf16, head, causal=causal)).kernels if HOPPER in one.name)
        loop = min((one for one in loops_with("HGMMA", kernel.sass) if "MUFU.EX2" in "".join(one)), key=len)
        assert kernel.name.split("_")[-2].endswith("x128") and 400 < always_run(loop) < tritons


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_no_kernel_spills_or_serializes_its_wgmma(arch):
    staged = [one for one in compiled(usual(f16, D), arch).kernels if DIRECT not in one.name]
    assert len(staged) == 3
    assert all((one.spill_bytes, one.stack_bytes) == (0, 0) and "C75" not in one.compiler_messages for one in staged)


def test_a_window_of_any_width():
    @dace.program
    def near(Q: f16[S, 32], K: f16[S, 32], V: f16[S, 32], Out: f16[S, 32]):
        s = np.where(np.abs(np.arange(S)[:, None] - np.arange(S)[None, :]) <= W, (Q @ K.T).astype(np.float32), -np.inf)
        p = np.exp(s - np.max(s, axis=1, keepdims=True))
        Out[:] = (p / np.sum(p, axis=1, keepdims=True)).astype(np.float16) @ V

    narrow, wide = (executed(check(near, S=520, W=width), "wgmma.mma_async") for width in (0, 2**31 - 1))
    assert narrow == wide / 5


def softmax(s):
    p = np.exp(s - np.max(s, axis=-1, keepdims=True))
    return p / np.sum(p, axis=-1, keepdims=True)


def two_with_one_mask(q, k, v):
    mask = np.arange(40)[:, None] >= np.arange(40)[None, :]
    first = softmax(np.where(mask, q @ k.T, -np.inf)) @ v
    return softmax(np.where(mask, first @ k.T, -np.inf)) @ v


def decoding(q, k, v):
    out = np.zeros_like(q)
    for t in range(1, 3):
        out[t] = softmax(k[: 10 * t] @ q[t]) @ v[: 10 * t]
    return out


def in_two_parts(q, k, v):
    out = np.empty_like(q)
    out[:20] = softmax(q[:20] @ k.T) @ v
    out[20:] = softmax(q[20:] @ k[10:].T) @ v[10:] + q[:20]
    return out


def with_more_sums(q, k, v):
    s = (q @ k.T).astype(np.float32) + 0.1 * (np.arange(40)[None, :] - np.arange(40)[:, None]).astype(np.float32)
    p = softmax(s)
    return p.astype(np.float16) @ v, np.sum(p * s, axis=1), np.max(s, axis=1)


def keys_overwritten(q, k, v):
    s = q @ k.T
    k[:] = 0
    return softmax(s) @ v


@pytest.mark.parametrize(
    ("function", "count"),
    [(two_with_one_mask, 2), (decoding, 2), (in_two_parts, 2), (with_more_sums, 1), (keys_overwritten, 1)],
    ids=lambda one: getattr(one, "__name__", ""),
)
def test_attention_within_a_program(function, count):
    arguments = [one / 2 for one in normal(*[(40, 32)] * 3, dtype=np.float16)]
    run = sdfg_mma.compile(dace.program(function), "sm_80", "emulator", example=tuple(arguments))
    check_like_numpy(run, function, *arguments, atol=4e-3)
    assert launched(run).count(AMPERE) == count


def weights_kept(Q: f16[S, 32], K: f16[T, 32], V: f16[T, 32], P: f16[S, T], Out: f16[S, 32]):
    p = np.exp(Q @ K.T)
    P[:] = p / np.sum(p, axis=1)[:, None]
    Out[:] = P @ V


def floored(Q: f16[S, 32], K: f16[T, 32], V: f16[T, 32], Out: f16[S, 32]):
    p = np.exp(Q @ K.T)
    Out[:] = np.maximum(p / np.sum(p, axis=1)[:, None], 0.01) @ V


def another_maximum(Q: f16[S, 32], K: f16[T, 32], V: f16[T, 32], bias: f16[T], Out: f16[S, 32]):
    s = Q @ K.T
    p = np.exp(s + bias - np.max(s, axis=1)[:, None])
    Out[:] = p / np.sum(p, axis=1)[:, None] @ V


def over_the_queries(Q: f16[S, 32], K: f16[T, 32], V: f16[T, 32], Out: f16[S, 32]):
    p = np.exp(Q @ K.T)
    Out[:] = p / np.sum(p, axis=0) @ V


UNSIGNED = dace.symbol("U", dace.uint32)


def unsigned_sizes(Q: f16[UNSIGNED, 32], K: f16[T, 32], V: f16[T, 32], Out: f16[UNSIGNED, 32]):
    p = np.exp(Q @ K.T)
    Out[:] = p / np.sum(p, axis=1)[:, None] @ V


def summed_keys(Q: f16[S, 32], K: f16[T, 32, 2], V: f16[T, 32], Out: f16[S, 32]):
    p = np.exp(np.einsum("qd,kde->qk", Q, K))
    Out[:] = p / np.sum(p, axis=1)[:, None] @ V


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (unsigned_sizes, "unsigned"),
        (weights_kept, "P has an element for each score"),
        (floored, "do not separate"),
        (another_maximum, "not the distance to its own extreme"),
        (over_the_queries, "something else than the keys"),
    ],
    ids=lambda one: getattr(one, "__name__", ""),
)
def test_what_cannot_be_proved_stays_apart(function, reason):
    report = sdfg_mma.optimize(dace.program(function).to_sdfg(), "sm_80")
    assert reason in report[0].reason and "attention" not in report[0].fused


def test_an_index_that_only_the_keys_have_is_summed_first():
    assert launched(check(dace.program(summed_keys), scale=0.3)) == ["reduction", HOPPER]


def test_two_layers_of_unknown_width_are_no_attention():
    @dace.program
    def layers(X: f16[S, D], W1: f16[D, T], W2: f16[T, D]):
        return np.maximum(X @ W1, 0) @ W2

    report = sdfg_mma.optimize(layers.to_sdfg(), "sm_80")
    assert len(report.launches) >= 2 and not any("attention" in entry.reason for entry in report)
