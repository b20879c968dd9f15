"""Floats on the int8 tensor cores: within the classical bound whatever the data, or else native."""

import dataclasses
import math

import dace
import numpy as np
import pytest
from by_residues import (
    ALWAYS,
    INT8,
    NATIVE,
    c64,
    c128,
    check_bound,
    compiled,
    draw,
    f32,
    f64,
    only_residues,
    product_of,
    squared_errors,
)
from counting import executed, launched
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sass import loops_with

import sdfg_mma
from sdfg_mma import MmaError
from sdfg_mma.arch.residues import residue_system
from sdfg_mma.emulator.host.device import Device
from sdfg_mma.planning import residues

PLANES = {f32: 7, c64: 16, f64: 15, c128: 32}
each_type = pytest.mark.parametrize("dtype", PLANES, ids=lambda dtype: dtype.to_string())
each_real_type = pytest.mark.parametrize("dtype", [f32, f64], ids=lambda dtype: dtype.to_string())


def small(dtype, method="int8"):
    return compiled(dtype, method, small=True)


@each_type
def test_the_weights_give_back_what_the_planes_hold(dtype):
    system = residue_system(dtype)
    x, y = -(system.product // 3), system.product // 7 * system.is_complex
    planes = [(x + root * y) % modulus for modulus, root in system.planes]
    assert len(planes) == PLANES[dtype]
    for component, wanted in enumerate((x, y)[: 1 + system.is_complex]):
        assert (sum(map(int.__mul__, planes, system.weights(component))) - wanted) % system.product == 0


@each_type
def test_ordinary_data_errs_no_more_than_natively(dtype):
    a, b = draw((6, 300), (300, 7), dtype=dtype)
    for change in (np.asarray, np.abs, np.exp, lambda x: np.sign(x) * np.exp(x[::-1].real)):
        own = change(a).astype(dtype.type), change(b).astype(dtype.type)
        found = small(dtype)(*own)
        assert only_residues(small(dtype))
        assert squared_errors(found, *own).max() <= squared_errors(small(dtype, "native")(*own), *own).max()
        assert np.array_equal(found, small(dtype)(*own))


@pytest.mark.parametrize("k", [33, 512, 4096])
@pytest.mark.parametrize("change", [np.asarray, np.abs], ids=["normal", "positive"])
def test_float32_is_within_twice_the_error_of_a_sequential_sum(k, change):
    a, b = map(change, draw((6, k), (k, 7), dtype=f32))
    exact, total = a.astype(float) @ b, np.zeros((6, 7), np.float32)
    for column, row in zip(a.T, b, strict=True):
        total = (total + np.outer(column.astype(float), row)).astype(np.float32)
    assert np.linalg.norm(small(f32)(a, b) - exact) <= 2 * np.linalg.norm(total - exact)
    assert only_residues(small(f32))


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that each launch reads and writes."""
    moved, launch = [], Device.launch

    def counted(device, *arguments):
        before = device.counters.global_bytes_read, device.counters.global_bytes_written
        launch(device, *arguments)
        moved.append((device.counters.global_bytes_read - before[0], device.counters.global_bytes_written - before[1]))

    monkeypatch.setattr(Device, "launch", counted)
    return moved


@each_real_type
def test_the_count_of_mmas_and_the_bytes_that_each_pass_moves(dtype, traffic):
    run, (a, b), planes, cell = compiled(dtype), draw((256, 256), (256, 256), dtype=dtype), PLANES[dtype], 256**2
    np.testing.assert_allclose(run(a, b), a.astype(float) @ b, atol=256 * np.finfo(a.dtype).eps)
    assert executed(run, INT8) == 4 * (planes + 1) * 256**3 // (64 * 256 * 32)  # each is counted in four warps
    passes = [(name, *own) for name, own in zip(launched(run), traffic, strict=True) if sum(own) > 0.9 * cell]
    norms, split = ("reduction", a.nbytes, 0), ("residue_split", a.nbytes, (planes + 1) * cell)
    # Each element of the result also reads the errors, or the scales, of its two lines.
    guard = [("warp_specialized", 2 * cell + 8 * cell, cell), ("residue_verdict", cell, 0)]
    join = ("residue_join", planes * cell + 1.5 * a.nbytes, a.nbytes)
    wanted = [norms, norms, split, split, *guard, ("warp_specialized", planes * 2 * cell, planes * cell), join]
    assert [name for name, *_ in passes] == [name for name, *_ in wanted]  # so nothing is packed for the native kernel
    for (_, *found), (_, *least) in zip(passes, wanted, strict=True):
        assert all(low <= own <= low + 0.15 * a.nbytes for own, low in zip(found, least, strict=True))


def powers(step, count, dtype):
    return 2.0 ** (step * np.finfo(dtype).maxexp / 1024 * np.arange(count)).round()


@each_type
@pytest.mark.parametrize(
    ("change", "is_native"),
    [
        (lambda a, b: (a * powers(40, 6, a.dtype)[:, None], b / powers(50, 7, a.dtype)), False),
        (lambda a, b: (a * (np.arange(6) != 2)[:, None], b), False),
        (lambda a, b: (a * 2.0 ** np.arange(40), b / 2.0 ** np.arange(40)[:, None]), True),
        (lambda a, b: (np.tril(a), np.tril(b, -3)), True),
        (lambda a, b: (a * np.finfo(a.dtype).tiny / 2**18, b * (np.finfo(a.dtype).max / 2**24)), True),
    ],
    ids=["graded lines", "a row of zeros", "a diagonal and its inverse", "triangles", "subnormals"],
)
def test_awkward_data_keeps_the_bound(change, is_native, dtype):
    a, b = (one.astype(dtype.type) for one in change(*draw((6, 40), (40, 7), dtype=dtype)))
    check_bound(small(dtype)(a, b), a, b)
    assert bool(executed(small(dtype), NATIVE)) == is_native


@each_type
@pytest.mark.parametrize("sign", [1, -1])
def test_lines_at_either_end_of_the_range_keep_the_bound(dtype, sign):
    scale = residue_system(dtype).most_squares ** (sign / 2) / (32 if sign > 0 else 1)
    a, b = (one * scale for one in draw((6, 40), (40, 7), dtype=dtype))
    a[0, 20:], b[20:, 0] = a[0, :20], -b[:20, 0]  # a sum that cancels
    check_bound(small(dtype)(a, b), a, b)
    assert only_residues(small(dtype))


@each_type
@pytest.mark.parametrize("special", [np.inf, np.nan, "largest"])
def test_inf_nan_and_overflow_are_the_native_kernels(special, dtype):
    a, b = draw((6, 40), (40, 7), dtype=dtype)
    special = np.finfo(a.dtype).max if special == "largest" else special
    a[1, 2], a[3], b[5, 4] = special, 0, special
    assert np.array_equal(small(dtype)(a, b), small(dtype, "native")(a, b), equal_nan=True)


@each_type
def test_no_data_breaks_the_bound(dtype):
    """Few values stray far, or the guard would hardly ever pass."""
    bits, took_residues = 8 * np.finfo(dtype.type).dtype.itemsize, []
    usual = st.floats(0.25, 4, width=bits) | st.floats(-4, -0.25, width=bits)
    strays = st.floats(2.0**-12, 2.0**12, width=bits) | st.sampled_from([0.0, 2.0**-30, -(2.0**30)])

    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @given(st.integers(2, 24).flatmap(lambda k: arrays(float, (2, 13, k), elements=usual | strays, fill=usual)))
    def check(parts):
        lines = (parts[0] + (1j * parts[1] if residue_system(dtype).is_complex else 0)).astype(dtype.type)
        a, b = lines[:6].copy(), lines[6:].T.copy()
        found = small(dtype)(a, b)
        took_residues.append(only_residues(small(dtype)))
        # Natively, a complex sum is a real one of twice the length, and float32's terms drop their smallest products.
        check_bound(found, a, b, terms=None if took_residues[-1] or dtype == f64 else 2 * len(b) + 2)

    check()
    assert any(took_residues)


@each_real_type
def test_only_the_cells_that_fail_are_native_and_panels_change_no_bit(dtype):
    a, b = draw((300, 48), (48, 270), dtype=dtype)
    a[290] *= 2.0 ** np.arange(48)
    b[:, 260] /= 2.0 ** np.arange(48)
    limit = 200_000 * (PLANES[dtype] + 1)
    run, in_panels = compiled(dtype), compiled(dtype, workspace_limit=limit)
    found = run(a, b)
    assert np.array_equal(found, in_panels(a, b)) and launched(in_panels).count("residue_join") == 4
    assert in_panels.counters.allocated_bytes < limit
    check_bound(found[285:, 255:265], a[285:], b[:, 255:265])
    np.testing.assert_allclose(found[:290], a[:290].astype(float) @ b, atol=200 * np.finfo(a.dtype).eps)
    partly = executed(run, NATIVE)
    run(a * np.nan, b)
    assert 0 < partly < executed(run, NATIVE)


def test_empty_sizes():
    for m, n, k in ((0, 3, 5), (3, 0, 5), (3, 5, 0), (3, 5, 1)):
        assert (compiled()(np.ones((m, k)), np.ones((k, n))) == k).all()


@pytest.mark.parametrize(("m", "k", "n"), [(8, 1, 8), (1, 2, 8), (8, 2, 1)])
def test_the_least_constant_sizes(m, k, n):
    run = sdfg_mma.compile(product_of(f64), "sm_80", "emulator", symbols={"M": m, "K": k, "N": n}, **ALWAYS)
    a, b = np.full((m, k), 3.0), np.full((k, n), 0.5)
    assert (run(a, b) == 1.5 * k).all() and bool(executed(run, INT8)) == (k > 1)


def test_complex_batches_with_conjugates_and_an_epilogue():
    @dace.program
    def update(A: c128[2, 20, 64], B: c128[20, 7], C: c128[2, 64, 7], shift: c128[7]):
        C[:] = 2j * (np.conj(np.transpose(A, (0, 2, 1))) @ B) + C + shift

    a, b, c, shift = draw((2, 20, 64), (20, 7), (2, 64, 7), 7, dtype=c128)
    wanted = 2j * (a.astype(np.clongdouble).conj().swapaxes(1, 2) @ b) + c + shift
    run = sdfg_mma.compile(update, "sm_90", "emulator", float64_method="int8")
    run(a, b, c, shift)
    assert "32 int8 products" in run.report[0].reason
    assert only_residues(run) and abs(c - wanted).max() <= 3 * 2**-53 * abs(wanted).max()
    assert launched(run).count("residue_split") == 3  # B only once


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", f32), ("sm_80", f64), ("sm_120", f64), ("sm_90", f32)], ids=str)
def test_a_symmetric_result_over_several_runs_of_k(arch, dtype, monkeypatch):
    @dace.program
    def gram(X: dtype[380, 12]):
        return X.T @ X

    monkeypatch.setattr(residues, "LONGEST_RUN", 128)
    run, (x,) = sdfg_mma.compile(gram, arch, "emulator", **ALWAYS), draw((380, 12), dtype=dtype)
    found = run(x)
    assert only_residues(run) and launched(run).count("residue_verdict") == 3 and np.array_equal(found, found.T)
    assert math.sqrt(squared_errors(found, x.T, x).max()) <= np.spacing(found.max())
    x[256:, 3] = 0  # only the last run fails
    check_bound(run(x), x.T, x)
    assert executed(run, NATIVE if arch != "sm_75" else "fma.rn.f32")


def test_auto_takes_residues_from_the_crossover_on():
    arch = dataclasses.replace(sdfg_mma.get_arch("sm_90"), name="small crossover", residue_sides={"float64": 32})
    run = sdfg_mma.compile(product_of(f64), arch, "emulator")
    for shapes, takes_them in ((((40, 40), (40, 40)), True), (((40, 8), (8, 40)), False)):
        a, b = draw(*shapes)
        np.testing.assert_allclose(run(a, b), a @ b, atol=1e-13)
        assert only_residues(run) == takes_them
    assert "from about 32 cubed on" in run.report[0].reason


def entry_at(side, dtype, arch="sm_90", **options):
    (sdfg := product_of(dtype).to_sdfg()).replace_dict(dict.fromkeys("MNK", str(side)))
    return sdfg_mma.optimize(sdfg, arch, **options)[0]


@pytest.mark.parametrize(
    ("arch", "dtype", "side", "options", "takes_them"),
    [
        ("sm_90", f64, 4096, {}, False),
        ("sm_90", c128, 4096, {}, True),
        ("sm_90", c128, 4096, {"float64_method": "native"}, False),
        ("sm_90", f32, 4096, {}, False),
        ("sm_90", f32, 8192, {"float64_method": "native"}, True),
        ("sm_90", f32, 8192, {"float32_method": "native"}, False),
        ("sm_90", f32, 8192, {"precision": "fast"}, False),
        ("sm_89", f32, 16384, {}, False),
        ("sm_89", f64, 512, {}, True),
    ],
    ids=str,
)
def test_auto_goes_by_gpu_type_and_size(arch, dtype, side, options, takes_them):
    entry = entry_at(side, dtype, arch, **options)
    assert ("residues" in entry.reason) == takes_them
    assert (entry.workspace_bytes > 3 * PLANES[dtype] * side**2) == takes_them


def test_one_triangle_has_to_be_larger_to_pay():
    def takes_them(side):
        @dace.program
        def gram(X: f64[side, side]):
            return X.T @ X

        return "residues" in sdfg_mma.optimize(gram.to_sdfg(), "sm_90")[0].reason

    assert not takes_them(8192) and takes_them(9216)


@each_type
def test_at_large_constant_sizes_the_int8_loop_is_short_and_nothing_spills(dtype):
    run = sdfg_mma.compile(product_of(dtype), "sm_90", "emulator", symbols=dict.fromkeys("MNK", 8192))
    assert f"{PLANES[dtype]} int8 products of residues from about" in run.report[0].reason
    loops = [loops_with("IGMMA.64x256x32", one.sass)[0] for one in run.kernels if "IGMMA" in one.sass]
    assert all(one.registers <= 128 for one in run.kernels if "residue_" in one.name)  # so that two blocks fit an SM
    assert len(loops) == 2 and all(len(loop) <= 48 for loop in loops)
    assert all(one.spill_bytes == 0 and "C75" not in one.compiler_messages for one in run.kernels)


def test_bad_options_are_refused():
    with pytest.raises(MmaError, match="float32_method is 'fast'"):
        compiled(method="fast")
    with pytest.raises(MmaError, match="chooses its own tilings"):
        compiled(wave_tile_hint=(2, 2))
    with pytest.raises(MmaError, match="residue_sides"):
        dataclasses.replace(sdfg_mma.get_arch("sm_90"), residue_sides={"float16": 32})
