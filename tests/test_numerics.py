"""How accurate each type's sums are, and what becomes of extreme values."""

import functools

import dace
import ml_dtypes
import numpy as np
import pytest
from counting import executed, loop_that_ran
from dace.libraries import blas
from like_numpy import agrees

import sdfg_mma
from cases.graphs import product_graph
from sdfg_mma import MmaError, MmaTiling, get_arch

F32 = ("float32",) * 3
SMALL_WGMMA = MmaTiling(instruction=get_arch("sm_90").instruction("bfloat16", (64, 64, 16)), k_depth=32)
SPLITTERS = {
    "warp_specialized": {"arch": "sm_90", "tiling": SMALL_WGMMA},
    "pipelined": {"arch": "sm_80", "wave_tile_hint": (1, 2)},
    "direct": {
        "arch": "sm_80",
        "tiling": MmaTiling(instruction=get_arch("sm_80").instruction("bfloat16"), wave_tile=(2, 4)),
    },
}


def compiled(types, node=None, **options):
    return sdfg_mma.compile(product_graph(node, types=types)[0], device="emulator", **options)


@functools.cache
def splitter(loop):
    return compiled(F32, **SPLITTERS[loop])


def product(run, a, b):
    c = np.empty((len(a), b.shape[1]), run.sdfg.arrays["C"].dtype.as_numpy_dtype())
    run(a, b, c)
    return c


def sequential(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for column, row in zip(a.T, b, strict=True):
            total = (total + np.outer(column.astype(float), row)).astype(np.float32)
    return total


@pytest.mark.parametrize("data", ["normal", "positive"])
@pytest.mark.parametrize(
    ("loop", "k"),
    [("direct", k) for k in (1, 2, 5, 16, 33, 16384)]
    + [("pipelined", 64), ("pipelined", 4096)]
    + [("warp_specialized", k) for k in (32, 40, 64, 512, 16384)],
)
def test_float32_is_within_twice_the_error_of_a_sequential_sum(loop, k, data):
    rng, side = np.random.default_rng(k), 32 if loop == "direct" or k > 2048 else int(np.ceil(np.sqrt(2**21 / k)))
    draw = rng.standard_normal if data == "normal" else rng.random
    a, b = draw((side, k), np.float32), draw((k, side), np.float32)
    exact = a.astype(float) @ b.astype(float)
    ours, yardstick = (
        np.sqrt(np.mean((found - exact) ** 2)) for found in (product(splitter(loop), a, b), sequential(a, b))
    )
    assert ours <= 2 * yardstick
    assert loop_that_ran(splitter(loop)) == loop and not executed(splitter(loop), "fma")


@pytest.mark.parametrize("loop", SPLITTERS)
def test_large_integers_times_the_identity_stay_exact(loop):
    a, identity = np.random.default_rng(0).integers(-(2**22), 2**22, (128, 128)).astype("f4"), np.eye(128, dtype="f4")
    for operands in ((a, identity), (identity, a)):
        np.testing.assert_array_equal(product(splitter(loop), *operands), a)
        assert loop_that_ran(splitter(loop)) == loop and not executed(splitter(loop), "fma")


@pytest.mark.parametrize("loop", SPLITTERS)
def test_extreme_values_behave_as_in_numpy(loop):
    limits, a, b = np.finfo(np.float32), np.zeros((128, 128), "f4"), np.zeros((128, 128), "f4")
    values = [np.inf, -np.inf, np.nan, limits.max, -limits.max, limits.smallest_subnormal, 1.2345e-40, limits.tiny]
    values += [1.2345678e-33, 1.2345678e-20, 1.8e19, 2.0**127, 0.5, 0.0, 1.0, -3.0]
    a[::8, 5], b[5, ::8] = values, values
    a[3, 7], a[3, 9], b[7, 1], b[9, 1] = np.inf, -np.inf, 1, 1
    np.testing.assert_array_equal(product(splitter(loop), a, b), sequential(a, b))
    assert loop_that_ran(splitter(loop)) == loop


def test_fast_precision_means_tf32():
    run, rng = compiled(F32, arch="sm_90", precision="fast"), np.random.default_rng(0)
    for side, loop in ((128, "warp_specialized"), (19, "direct")):
        a, b = rng.standard_normal((2, side, side), np.float32)
        a, b = ((one.view("u4") | 1).view("f4") for one in (a, b))  # no ties
        rounded = [((one.view("u4") + 0x1000) & 0xFFFFE000).view("f4").astype(float) for one in (a, b)]
        np.testing.assert_allclose(product(run, a, b), rounded[0] @ rounded[1], rtol=0, atol=1e-4)
        assert loop_that_ran(run) == loop and executed(run, r".*mma.*\.tf32") == executed(run, "mma.sync|wgmma.mma")
    assert "TF32" in run.report[0].reason


@pytest.mark.parametrize(
    ("precision", "operands", "tolerance"), [("full", "f16.f16", 1e-5), ("fast", "e4m3.e4m3", 1e-3)]
)
def test_fp8_is_widened_unless_fast_is_asked_for(precision, operands, tolerance):
    """Without promotion, the short accumulator would lose some percent of these all-positive sums."""
    run, rng = (
        compiled(("float8_e4m3fn", "float8_e4m3fn", "float32"), arch="sm_90", precision=precision),
        np.random.default_rng(0),
    )
    a, b = (rng.random(shape).astype(ml_dtypes.float8_e4m3fn) for shape in ((32, 2048), (2048, 32)))
    np.testing.assert_allclose(product(run, a, b), a.astype(float) @ b.astype(float), rtol=tolerance)
    assert executed(run, rf"wgmma.*\.{operands}") == executed(run, "wgmma.mma") > 0


def test_the_accumulator_type_is_honoured():
    node = blas.Gemm("gemm")
    node.accumulator_type = dace.float64
    run = compiled(F32, node, arch="sm_90")
    a, b = np.tile(np.float32([2**30, 1, -(2**30)]), (8, 1)), np.ones((3, 8), np.float32)
    assert (product(run, a, b) == 1).all() and executed(run, r"mma.*\.f64")


@pytest.mark.parametrize("simplify", [False, True])
def test_results_do_not_depend_on_simplify(simplify):
    @dace.program
    def add_bytes(A: dace.int8[8, 32], B: dace.int8[32, 8], C: dace.int32[8, 8]):
        C += A @ B

    c = np.ones((8, 8), np.int32)
    run = sdfg_mma.compile(add_bytes.to_sdfg(simplify=simplify), arch="sm_80", device="emulator")
    run(np.full((8, 32), 100, np.int8), np.full((32, 8), -100, np.int8), c)
    assert (c == 1 - 32 * 100**2).all() and "widened from int8 to int32" in run.report[0].reason


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", "int32"), ("sm_80", "int64"), ("sm_75", "float64")])
def test_what_has_no_tensor_core_says_so_and_is_an_error_under_strict(arch, dtype):
    reason = f"{arch} has no tensor-core instruction for {dtype}"
    (entry,) = sdfg_mma.optimize(product_graph(types=(dtype,) * 3)[0], arch)
    assert entry.expanded and not entry.tensor_cores and entry.reason == reason
    with pytest.raises(MmaError, match=reason):
        sdfg_mma.optimize(product_graph(types=(dtype,) * 3)[0], arch, strict=True)


def test_temporaries_whose_width_matters_are_not_widened():
    @dace.program
    def narrow(A: dace.float16[8, 8], X: dace.bool[8, 8], C: dace.float32[8, 4], Y: dace.int32[8, 8]):
        T = A @ A
        C[:] = T.view(dace.float32) + 1
        Y += X @ X

    report = sdfg_mma.optimize(narrow.to_sdfg(), "sm_80")
    assert len(report) == 2 and not any("temporary is widened" in entry.reason for entry in report)


def extremes(a, b):
    return (a @ b).max(axis=1), np.min(a @ b), np.argmax(a @ b, axis=0), np.max(a @ b, axis=0, initial=120)


def extremes_in_a_kernel(a, b):
    result = np.empty(2, a.dtype)
    for e in dace.map[0:2]:
        if e > 0:
            result[e] = (a @ b).max()
        else:
            result[e] = (a @ b).min()
    return result


@pytest.mark.parametrize(
    ("function", "dtype", "fuse"),
    [(extremes, np.int8, True), (extremes, np.uint8, False), (extremes_in_a_kernel, np.int16, True)],
)
def test_the_extreme_of_a_narrow_product_is_that_of_its_wrapped_elements(function, dtype, fuse):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-120, 120, shape).astype(dtype) for shape in ((20, 32), (32, 24)))
    assert (a @ b != a.astype(int) @ b).any()
    assert not any("temporary is widened" in entry.reason for entry in agrees(function, a, b, fuse=fuse).report)


def as_condition(a, b, x):
    return np.where(a @ b, x, 0)


def as_index(a, b, x):
    return x[a[0] @ b]


@pytest.mark.parametrize("function", [as_condition, as_index])
def test_a_product_that_only_selects_among_wider_values_wraps(function):
    a, b, x = np.full((20, 32), 8, np.int8), np.ones((32, 24), np.int8), np.arange(1.0, 25.0)
    agrees(function, a, b, x)
    assert "temporary is widened" not in sdfg_mma.optimize(dace.program(function).to_sdfg(a, b, x), "sm_80")[0].reason


def test_wide_integers_are_exact_and_wrap():
    run, rng = compiled(("int64",) * 3, arch="sm_80"), np.random.default_rng(0)
    a, b = rng.integers(-(2**62), 2**62, (2, 18, 18))
    np.testing.assert_array_equal(product(run, a, b), a @ b)
