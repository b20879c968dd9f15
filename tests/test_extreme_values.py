"""Fusing and tensor cores lose nothing that NumPy or BLAS keeps."""

import dace
import ml_dtypes
import numpy as np
import pytest
from counting import our_kernels

import sdfg_mma
from cases.oracle import check_like_numpy
from sdfg_mma.testing import assert_same_graph

TYPES = {"float32": np.float32, "float64": np.float64, "bfloat16": ml_dtypes.bfloat16, "complex128": np.complex128}
EXTREMES = {"float32": (63, 83, -83), "bfloat16": (63, 83, -83), "float64": (511, 700, -700), "complex128": (511, -700)}


def compiled(function, arch, *example, **options):
    return sdfg_mma.compile(dace.program(function), arch, "emulator", example=example, **options)


def check_no_spills(run):
    for kernel in (one for one in run.kernels if one.name in run.counters.kernels):
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0) and "C75" not in kernel.compiler_messages


@pytest.mark.parametrize(
    ("dtype", "arch", "columns", "loop"),
    [
        ("float32", "sm_80", 8, "direct"),
        ("float32", "sm_80", 1, "vector"),
        ("float64", "sm_80", 8, "pipelined"),
        ("complex128", "sm_90", 8, "pipelined"),
        ("bfloat16", "sm_90", 8, "warp_specialized"),
    ],
)
def test_scaling_first_guards_against_overflow(dtype, arch, columns, loop):
    def gram(A, B, s):
        return (A * s) @ (B * s)

    kind = TYPES[dtype]
    a, b = (np.random.default_rng(0).integers(1, 3, shape) for shape in ((8, 8), (8, columns)))
    scalar = np.float32 if dtype == "bfloat16" else kind
    run = compiled(gram, arch, a.astype(kind), b.astype(kind), scalar(1))
    for power in (0, 1, *EXTREMES[dtype]):
        found = run((a * 2.0**power).astype(kind), (b * 2.0**power).astype(kind), scalar(2.0**-power))
        np.testing.assert_array_equal(found, a @ b)
        assert our_kernels(run) == [loop] and run.counters.launches == 1
    check_no_spills(run)


def test_a_factor_of_zero_keeps_a_nan_as_numpy_does():
    def scaled(A, s):
        return s * A @ A

    a = np.ones((8, 8), np.float16)
    a[1, 1] = np.nan
    check_like_numpy(compiled(scaled, "sm_80", a, np.float16(1)), scaled, a, np.float16(0))


def test_scales_are_saved_and_compared():
    def graph(factor):
        @dace.program
        def scaled(A: dace.float64[8, 8]):
            return A @ (factor * A)

        sdfg = scaled.to_sdfg()
        assert sdfg.apply_transformations(sdfg_mma.FusePrologue)
        return sdfg

    loaded = dace.SDFG.from_json(graph(0.5).to_json())
    assert_same_graph(loaded, graph(0.5))
    with pytest.raises(AssertionError, match="scale_b"):
        assert_same_graph(loaded, graph(0.25))
    assert (sdfg_mma.compile(loaded, "sm_80", "emulator")(np.ones((8, 8))) == 4).all()


@pytest.mark.parametrize(
    ("dtype", "arch", "size", "others", "side", "lower", "loop"),
    [
        ("float32", "sm_80", 16, 4, "left", True, "vector"),
        ("float64", "sm_80", 24, 1, "right", True, "vector"),
        ("float64", "sm_80", 24, 24, "right", False, "direct"),
        ("float16", "sm_80", 136, 136, "left", False, "pipelined"),
        ("float16", "sm_90", 136, 136, "right", True, "warp_specialized"),
    ],
)
def test_trmm_keeps_inf_and_nan_to_the_elements_that_depend_on_them(dtype, arch, size, others, side, lower, loop):
    def triangular(L, B, C):
        sdfg_mma.trmm(L, B, C, lower=lower, side=side)

    order = 1 if side == "left" else -1
    a, b, c = (
        np.ones((size, size), dtype),
        np.ones((size, others)[::order], dtype),
        np.zeros((size, others)[::order], dtype),
    )
    b[(size // 2, 0)[::order]], b[(5, others - 1)[::order]] = np.inf, np.nan
    (run := compiled(triangular, arch, a, b, c))(a, b, c)
    mask = (np.tril if lower else np.triu)(np.ones((size, size), bool))
    terms = np.where(mask[..., None], b, 0) if side == "left" else np.where(mask, b[..., None], 0)
    np.testing.assert_array_equal(c, terms.sum(axis=1))
    assert loop in our_kernels(run)
    check_no_spills(run)


def test_alpha_zero_reads_neither_operand():
    def update(A, B, C, alpha):
        sdfg_mma.symm(A, B, C, lower=True, alpha=alpha, beta=2)

    def never(A, B, C):
        sdfg_mma.trmm(A, B, C, lower=True, alpha=0, beta=2)

    a, c = np.full((16, 16), np.nan), np.ones((16, 16))
    run = compiled(update, "sm_80", a, a, c, 1.0)
    for call, more in ((run, [0.0]), (compiled(never, "sm_80", a, a, c), [])):
        call(a, a, c := np.ones((16, 16)), *more)
        assert (c == 2).all() and call.counters.global_bytes_read == c.nbytes
    run(np.ones((16, 16)), np.ones((16, 16)), c, 0.5)
    assert (c == 12).all()


@pytest.mark.parametrize(("arch", "loop"), [("sm_80", "pipelined"), ("sm_90", "warp_specialized")])
def test_tf32_rounds_to_nearest_and_keeps_a_nan(arch, loop):
    def product(A, B):
        return A @ B.T

    a, identity = np.random.default_rng(0).uniform(1, 2, (64, 64)).astype(np.float32), np.eye(64, dtype=np.float32)
    a.view(np.uint32)[...] |= 1  # no ties
    rounded = ((a.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    run = compiled(product, arch, a, identity, precision="fast")
    np.testing.assert_array_equal(run(a, identity), rounded)
    np.testing.assert_array_equal(run(identity, a), rounded.T)
    assert our_kernels(run) == [loop]
    a.view(np.uint32)[0, 0] = 0x7F800001
    assert np.isnan(run(a, np.ones((64, 64), np.float32))[0]).all()


def test_alpha_and_beta_zero_read_nothing():
    def given(A, C, alpha):
        sdfg_mma.symm(A, A, C, lower=True, alpha=alpha)

    def fixed(A, C):
        sdfg_mma.symm(A, A, C, lower=True, alpha=0)

    for program, more in ((given, [0.0]), (fixed, [])):
        a, c = np.full((2, 16, 16), np.nan)
        (run := compiled(program, "sm_80", a, c, *more))(a, c, *more)
        assert not c.any() and run.counters.global_bytes_read == 0 and run.counters.launches == 1
