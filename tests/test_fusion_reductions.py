"""Reductions: their kernels, their fixed order, and the maps that they take in."""

import dace
import ml_dtypes
import numpy as np
import pytest
from counting import launched, reasons
from like_numpy import agrees, agrees_at, compiled, normal, values

import sdfg_mma
from sdfg_mma import Emulator

M, N = dace.symbol("M"), dace.symbol("N")
f16, f32, f64 = dace.float16, dace.float32, dace.float64
REDUCTION = ["reduction"]


def of_all_kinds(a):
    return np.sum(a, axis=AXES), np.max(a, axis=AXES), np.min(a, axis=AXES), np.mean(a, axis=AXES)


AXES = None


@pytest.mark.parametrize("axes", [None, 0, 1, 2, (0, 2), (0, 1), (1, 2)])
def test_reductions_over_any_axes_are_one_kernel(axes, monkeypatch):
    monkeypatch.setitem(globals(), "AXES", axes)
    assert launched(agrees(of_all_kinds, *values((5, 7, 70)), rtol=1e-15)) == REDUCTION


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint8, np.int32, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32]
)
def test_reductions_of_every_type(dtype):
    def extremes_and_sums(a):
        return np.max(a, axis=1), np.min(a, axis=0), np.sum(a, axis=1), np.prod(a[:3], axis=0)

    assert set(launched(agrees(extremes_and_sums, *values((9, 45), dtype=dtype)))) == {"reduction"}


def test_complex_sums_and_products():
    def reduced(a):
        return np.sum(a, axis=1), np.prod(a[:4], axis=0)

    assert set(launched(agrees(reduced, values((9, 45), dtype=np.complex64)[0] * (1 - 1j)))) == {"reduction"}


def softmax(x: f32[M, N]):
    e = np.exp(x - np.max(x, axis=1, keepdims=True))
    return e / np.sum(e, axis=1, keepdims=True)


def layer_norm(x: f32[M, N]):
    centred = x - np.mean(x, axis=1)[:, None]
    return centred / np.sqrt(np.mean(centred * centred, axis=1) + 1e-5)[:, None]


def column_norm(x: f32[M, N]):
    return x / np.sqrt(np.sum(x * x, axis=0))


def normalizes_in_place(x: f32[M, N]):
    x /= np.max(np.abs(x))


@pytest.mark.parametrize("function", [softmax, layer_norm, column_norm, normalizes_in_place])
def test_a_norm_is_one_kernel_and_has_the_bits_of_its_steps(function):
    fused, apart = compiled(function), compiled(function, fuse=False)
    for shape, is_split in (
        ((1, 1), False),
        ((33, 70), False),
        ((5, 1500), False),
        ((1, 40000), True),
        ((9000, 3), True),
    ):
        (x,) = normal(shape)
        results = []
        for run in (fused, apart, function):
            own = x.copy() if run is not function else x.astype(np.float64)
            results.append(own if (returned := run(own)) is None else returned)
        np.testing.assert_array_equal(results[0], results[1])
        np.testing.assert_allclose(results[0], results[2], rtol=2e-4, atol=2e-6)
        assert set(launched(fused)) == {"reduction"} and (is_split or fused.counters.launches == 1)
    (kernel,) = fused.kernels
    assert not (fused.report.temporaries or kernel.spill_bytes or kernel.stack_bytes)


@pytest.mark.parametrize(("shape", "axis"), [((70000,), 0), ((3, 50000), 1), ((6000, 5), 0)])
def test_a_long_sum_is_split_and_gives_the_same_bits_on_every_gpu(shape, axis):
    @dace.program
    def total(a):
        return np.sum(a * a, axis=axis)

    (a,), results = normal(shape), set()
    for seed, (arch, sms) in enumerate((("sm_75", 2), ("sm_90", 132), ("sm_90", 7))):
        run = sdfg_mma.compile(total, arch, Emulator(sm_count=sms, seed=seed), example=(a,))
        results.add((found := run(a)).tobytes())
        assert launched(run) == REDUCTION * 2 and run.counters.global_bytes_read < 1.1 * a.nbytes
    assert len(results) == 1
    np.testing.assert_allclose(found, np.sum(a.astype(np.float64) ** 2, axis), rtol=1e-6)


def test_an_update_beside_a_sum_reads_its_arrays_once():
    def step(x, p):
        x -= 2 * p
        return np.dot(x, x)

    run = agrees(step, *values(40000, 40000))
    assert launched(run) == REDUCTION * 2 and run.counters.global_bytes_read < 1.05 * 2 * 40000 * 8


def test_halves_are_summed_in_float32_in_a_graph_of_daces_too():
    @dace.program
    def total(a: f16[5000], result: f16[1]):
        result[0] = np.sum(a)

    for fuse in (True, False):
        result = np.zeros(1, np.float16)
        sdfg_mma.compile(total.to_sdfg(), "sm_80", "emulator", fuse=fuse)(np.ones(5000, np.float16), result)
        assert result[0] == 5000


def test_nan_infinities_and_empty_axes():
    def extremes(a):
        return np.max(a, axis=1), np.min(a, axis=1), np.sum(a, axis=1), np.max(a, axis=0)

    def sums(a: f64[M, N]):
        return np.sum(a, axis=1) + 1, np.mean(a, axis=0), np.sum(a)

    (a,) = values((4, 100))
    a[0, 97], a[1], a[2, 5], a[3] = np.nan, -np.inf, np.inf, np.inf
    agrees(extremes, a)
    with np.testing.suppress_warnings() as ignored:
        ignored.filter(RuntimeWarning)
        agrees_at(sums, *((values(shape), {}) for shape in ((3, 0), (0, 3), (0, 0))))


def test_a_reduction_may_start_from_a_value_or_from_its_result():
    @dace.program
    def started(a: f64[6, 50], high: f64[6], low: f64[50]):
        dace.reduce(lambda x, y: max(x, y), a, high, axis=1, identity=2.5)
        dace.reduce(lambda x, y: x + y, a, low, axis=0)

    a, high, low = values((6, 50), 6, 50)
    a[0], before = -1, low.copy()
    (run := sdfg_mma.compile(started, "sm_80", "emulator"))(a, high, low)
    assert (high == a.max(1, initial=2.5)).all() and (low == before + a.sum(0)).all() and launched(run) == REDUCTION * 2


def test_a_map_that_adds_up_takes_no_atomics():
    def histogram_of_rows(a: f64[M, N], rows: f64[M], total: f64[1]):
        for i, j in dace.map[0:M, 0:N]:
            rows[i] += abs(a[i, j])
        for i in dace.map[0:M]:
            total[0] -= rows[i]

    assert launched(agrees_at(histogram_of_rows, (values((9, 70), 9, 1), {"M": 9, "N": 70}))) == REDUCTION * 2


def test_reductions_along_different_axes_stay_apart():
    def centred(a):
        return a - np.sum(a, axis=0) - np.sum(a, axis=1)[:, None]

    run = agrees(centred, *values((30, 40)))
    assert launched(run) == REDUCTION * 2 and "different axes" in reasons(run)


def counts(a, picks):
    positive = np.count_nonzero(a > 0) + 1
    return a * positive, np.all(a > -4), picks + (np.argmax(a[0]) * 2 + picks[1])


def counts_in_a_loop(a, picks):
    total = 0
    for _step in range(3):
        a -= 1
        total = total + np.count_nonzero(a)
    return picks * total


@pytest.mark.parametrize("function", [counts, counts_in_a_loop])
def test_integers_that_the_gpu_computes_stay_there(function):
    run = agrees(function, *values((12, 20)), np.arange(5))
    assert not run.report.waits and launched(run)
