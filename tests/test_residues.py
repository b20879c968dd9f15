"""float64 and complex128 on the int8 tensor cores: within the classical bound whatever the data, or else native."""

import dataclasses
import functools
import math
from fractions import Fraction

import dace
import numpy as np
import pytest
from counting import executed, launched
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sass import loops_with

import sdfg_mma
from sdfg_mma import MmaError
from sdfg_mma.arch.residues import residue_system
from sdfg_mma.planning import residues

M, N, K, E = map(dace.symbol, "MNKE")
f64, c128 = dace.float64, dace.complex128
INT8, NATIVE = r"(wgmma.mma_async|mma.sync).*s8\.s8", "mma.sync.*f64"
ROUNDOFF = Fraction(1, 2**53)


def product_of(dtype):
    @dace.program
    def product(A: dtype[M, K], B: dtype[K, N]):
        return A @ B

    return product


@functools.cache
def compiled(dtype=f64, arch="sm_90", method="int8", *, small=False, **options):
    options |= {"symbols": {"M": 6, "N": 7}} if small else {}
    return sdfg_mma.compile(product_of(dtype), arch, "emulator", float64_method=method, **options)


def small(method="int8"):
    """Its tiles are narrow, and so quick to emulate."""
    return compiled(method=method, small=True)


def draw(*shapes, is_complex=False):
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal(shape) + 1j * rng.standard_normal(shape) if is_complex else rng.standard_normal(shape)
        for shape in shapes
    ]


def exact(a, b):
    """Of real matrices, as fractions."""
    return np.vectorize(Fraction, otypes=[object])(a) @ np.vectorize(Fraction, otypes=[object])(b)


def errors(found, a, b):
    return abs(np.vectorize(Fraction, otypes=[object])(found) - exact(a, b))


def check_bound(found, a, b):
    assert (errors(found, a, b) <= a.shape[1] * ROUNDOFF * exact(abs(a), abs(b))).all()


def only_residues(run):
    return executed(run, INT8) > 0 == executed(run, NATIVE)


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_weights_give_back_what_the_planes_hold(is_complex):
    system, (x, y) = residue_system(is_complex=is_complex), (-(3**70), 5**48 * is_complex)
    planes = [(x + root * y) % modulus for modulus, root in system.planes]
    assert len(planes) == (32 if is_complex else 15)
    for component, wanted in enumerate((x, y)[: 1 + is_complex]):
        assert (sum(map(int.__mul__, planes, system.weights(component))) - wanted) % system.product == 0


def test_ordinary_data_errs_no_more_than_natively():
    a, b = draw((6, 300), (300, 7))
    for change in (np.asarray, np.abs, np.exp, lambda x: np.sign(x) * np.exp(x[::-1])):
        own = change(a), change(b)
        found = small()(*own)
        assert only_residues(small())
        assert errors(found, *own).max() <= errors(small("native")(*own), *own).max()
        assert np.array_equal(found, small()(*own))


def test_the_count_of_mmas_and_the_bytes_that_are_moved():
    run, (a, b) = compiled(), draw((256, 256), (256, 256))
    np.testing.assert_allclose(run(a, b), a @ b, atol=1e-12)
    assert executed(run, INT8) == 4 * 16 * 256**3 // (64 * 256 * 32)  # each is counted in four warps
    planes, residue_bytes, lines = 2 * 16 * 256**2, 16 * 256**2, 2 * 256 * 12
    least = planes + residue_bytes + lines + 4 + a.nbytes
    assert least <= run.counters.global_bytes_written < 1.01 * least  # the norms may be summed in parts
    steps = [name for name in launched(run) if name != "reduction"]
    assert steps[:6] == [
        *["residue_split"] * 2,
        "warp_specialized",
        "residue_verdict",
        "warp_specialized",
        "residue_join",
    ]


@pytest.mark.parametrize(
    ("change", "is_native"),
    [
        (lambda a, b: (a * 2.0 ** (40 * np.arange(6))[:, None], b / 2.0 ** (50 * np.arange(7))), False),
        (lambda a, b: (a * (np.arange(6) != 2)[:, None], b), False),
        (lambda a, b: (a * 2.0 ** (3 * np.arange(40)), b / 2.0 ** (3 * np.arange(40))[:, None]), True),
        (lambda a, b: (np.tril(a), np.tril(b, -3)), True),
        (lambda a, b: (a * 2.0**-1040, b * 2.0**1000), True),
    ],
    ids=["graded lines", "a row of zeros", "a diagonal and its inverse", "triangles", "subnormals"],
)
def test_awkward_data_keeps_the_bound(change, is_native):
    a, b = change(*draw((6, 40), (40, 7)))
    check_bound(small()(a, b), a, b)
    assert bool(executed(small(), NATIVE)) == is_native


@pytest.mark.parametrize("special", [np.inf, np.nan, 1e308])
def test_inf_nan_and_overflow_are_the_native_kernels(special):
    a, b = draw((6, 40), (40, 7))
    a[1, 2], a[3], b[5, 4] = special, 0, special
    assert np.array_equal(small()(a, b), small("native")(a, b), equal_nan=True)


NUMBERS = st.one_of(st.floats(0.25, 4), st.floats(-4, -0.25), st.floats(2.0**-70, 2.0**70), st.just(0.0))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(2, 9).flatmap(
        lambda k: st.tuples(arrays(float, (6, k), elements=NUMBERS), arrays(float, (k, 7), elements=NUMBERS))
    )
)
def test_no_data_breaks_the_bound(pair):
    check_bound(small()(*pair), *pair)


def test_only_the_cells_that_fail_are_native_and_panels_change_no_bit():
    a, b = draw((300, 24), (24, 270))
    a[290] *= 2.0 ** (8 * np.arange(24))
    b[:, 260] /= 2.0 ** (8 * np.arange(24))
    run, in_panels = compiled(), compiled(workspace_limit=3_200_000)
    found = run(a, b)
    assert np.array_equal(found, in_panels(a, b)) and launched(in_panels).count("residue_join") == 4
    assert in_panels.counters.allocated_bytes < 3_200_000
    check_bound(found[285:, 255:265], a[285:], b[:, 255:265])
    np.testing.assert_allclose(found[:290], a[:290] @ b, atol=1e-12)
    partly = executed(run, NATIVE)
    run(a * np.nan, b)
    assert 0 < partly < executed(run, NATIVE)


def test_without_room_for_a_panel_the_native_kernel_runs():
    run, (a, b) = compiled(workspace_limit=3_200_000), draw((5, 2000), (2000, 5))
    np.testing.assert_allclose(run(a, b), a @ b, atol=1e-11)
    assert not executed(run, INT8)


def test_empty_sizes():
    for m, n, k in ((0, 3, 5), (3, 0, 5), (3, 5, 0), (3, 5, 1)):
        assert (compiled()(np.ones((m, k)), np.ones((k, n))) == k).all()


def test_complex_batches_with_conjugates_and_an_epilogue():
    @dace.program
    def update(A: c128[2, 20, 64], B: c128[20, 7], C: c128[2, 64, 7], shift: c128[7]):
        C[:] = 2j * (np.conj(np.transpose(A, (0, 2, 1))) @ B) + C + shift

    a, b, c, shift = draw((2, 20, 64), (20, 7), (2, 64, 7), 7, is_complex=True)
    wanted = 2j * (a.astype(np.clongdouble).conj().swapaxes(1, 2) @ b) + c + shift
    run = sdfg_mma.compile(update, "sm_90", "emulator", float64_method="int8")
    run(a, b, c, shift)
    assert "32 int8 products" in run.report[0].reason
    assert only_residues(run) and abs(c - wanted).max() <= 3 * 2**-53 * abs(wanted).max()
    assert launched(run).count("residue_split") == 3  # B only once


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
def test_a_symmetric_result_over_several_runs_of_k(arch, monkeypatch):
    @dace.program
    def gram(X: f64[150, 12]):
        return X.T @ X

    monkeypatch.setattr(residues, "LONGEST_RUN", 128)
    run, (x,) = sdfg_mma.compile(gram, arch, "emulator", float64_method="int8"), draw((150, 12))
    found = run(x)
    assert only_residues(run) and np.array_equal(found, found.T)
    assert errors(found, x.T, x).max() <= math.ulp(found.max())


def test_auto_takes_residues_from_the_crossover_on():
    arch = dataclasses.replace(sdfg_mma.get_arch("sm_90"), name="small crossover", residue_sides=(32, 32))
    run = sdfg_mma.compile(product_of(f64), arch, "emulator")
    for shapes, takes_them in ((((40, 40), (40, 40)), True), (((40, 8), (8, 40)), False)):
        a, b = draw(*shapes)
        np.testing.assert_allclose(run(a, b), a @ b, atol=1e-13)
        assert only_residues(run) == takes_them
    assert "from about 32 cubed on" in run.report[0].reason


def test_at_large_constant_sizes_the_int8_loop_is_short_and_nothing_spills():
    run = sdfg_mma.compile(product_of(f64), "sm_90", "emulator", symbols=dict.fromkeys("MNK", 8192))
    assert "15 int8 products of residues from about 6144 cubed on" in run.report[0].reason
    loops = [loops_with("IGMMA.64x256x32", one.sass)[0] for one in run.kernels if "IGMMA" in one.sass]
    assert len(loops) == 2 and all(len(loop) <= 64 for loop in loops)
    assert all(one.spill_bytes == 0 and "C75" not in one.compiler_messages for one in run.kernels)
    small = sdfg_mma.compile(product_of(f64), "sm_90", "emulator", symbols=dict.fromkeys("MNK", 4096))
    assert "residues" not in small.report[0].reason


def test_bad_options_are_refused():
    with pytest.raises(MmaError, match="float64_method is 'fast'"):
        compiled(method="fast")
    with pytest.raises(MmaError, match="chooses its own tilings"):
        compiled(wave_tile_hint=(2, 2))
