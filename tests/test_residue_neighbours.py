"""What gives way to residues: fusions that only the native kernels serve, and gathering. And when they are built."""

import dataclasses

import dace
import numpy as np
import pytest
from by_residues import ALWAYS, INT8, NATIVE, draw, f32, f64, only_residues
from compilers import Started
from counting import executed, launched

import sdfg_mma
from sdfg_mma.runtime.ahead import build_ahead

N = dace.symbol("N")
ARCH = dataclasses.replace(sdfg_mma.get_arch("sm_80"), name="small crossover", residue_sides={"float64": 32})
Square = f64[N, N]


@dace.program
def commutator(A: Square, B: Square):
    return A @ B - B @ A


@dace.program
def shared_factor(A: Square, B: Square, C: Square):
    return A @ B, A @ C


@dace.program
def row_sums(A: Square, B: Square):
    return np.sum(A @ B, axis=1)


@dace.program
def rectified(A: f32[N, N], B: f32[N, N]):
    return np.maximum(A, 0) @ B


@pytest.mark.parametrize("program", [commutator, shared_factor, row_sums, rectified], ids=lambda one: one.name)
def test_a_fusion_gives_way_where_the_product_alone_takes_residues(program):
    def report_at(side, **options):
        (sdfg := program.to_sdfg()).replace_dict({"N": str(side)})
        return sdfg_mma.optimize(sdfg, "sm_90", **options)

    large, native = report_at(8192), report_at(8192, **dict.fromkeys(ALWAYS, "native"))
    assert all("int8 products of residues" in entry.reason for entry in large)
    assert "left alone takes residues" in large[-1].reason
    for report in (native, report_at(4096)):
        assert not any("residues" in entry.reason or "stays apart" in entry.reason for entry in report)


def test_small_calls_stay_fused_and_large_ones_take_residues():
    """Its temporary brings DaCe's own Max into the host's code, which would cut the workspace's limit to 32 bits."""
    run = sdfg_mma.compile(commutator, ARCH, "emulator")
    for side in (40, 24):
        a, b = draw(*[(side, side)] * 2)
        np.testing.assert_allclose(run(a, b), a @ b - b @ a, atol=1e-13)
        assert only_residues(run) if side == 40 else len(launched(run)) == 1 and not executed(run, INT8)


def test_without_laziness_a_large_call_builds_nothing(monkeypatch):
    run, started = sdfg_mma.compile(row_sums, ARCH, "emulator", lazy=False), Started(monkeypatch)
    for side in (24, 40):
        a, b = draw(*[(side, side)] * 2)
        np.testing.assert_allclose(run(a, b), (a @ b).sum(axis=1), atol=1e-12)
        assert only_residues(run) == (side == 40) and started.take() == {}


def test_filling_the_cache_serves_large_calls_too(monkeypatch):
    assert any("residue_join" in name for name in build_ahead(row_sums, ARCH))
    started = Started(monkeypatch)
    (run := sdfg_mma.compile(row_sums, ARCH, "emulator"))(*draw(*[(40, 40)] * 2))
    assert only_residues(run) and started.take() == {}


def test_a_tensor_contraction_copies_its_factors_once_it_is_large():
    @dace.program
    def contraction(A: f64[N, 5, 9, 11], B: f64[11, 7, 5, N]):
        return np.einsum("aibj,jcid->acbd", A, B)

    run = sdfg_mma.compile(contraction, ARCH, "emulator")
    for side in (6, 1):
        a, b = draw((side, 5, 9, 11), (11, 7, 5, side))
        np.testing.assert_allclose(run(a, b), contraction.f(a, b), atol=1e-13)
        assert only_residues(run) if side == 6 else len(launched(run)) == 1 and not executed(run, INT8)


def test_a_convolution_is_not_copied():
    @dace.program
    def convolution(x: f64[4, 42, 16], w: f64[3, 16, 32], y: f64[4, 40, 32]):
        for n, i, f, r, c in dace.map[0:4, 0:40, 0:32, 0:3, 0:16]:
            y[n, i, f] += x[n, i + r, c] * w[r, c, f]

    (entry,) = sdfg_mma.optimize(convolution.to_sdfg(), "sm_80", **ALWAYS)
    assert "it takes no residues" in entry.reason and "copied into a matrix" not in entry.reason


def test_sides_that_a_loop_sets_take_residues_while_they_are_large():
    @dace.program
    def eliminate(A: Square, L: Square, U: Square):
        for k in range(0, N, 40):
            A[k:, k:] -= L[k:, k:] @ U[k:, k:]

    run, found = sdfg_mma.compile(eliminate, ARCH, "emulator"), draw(*[(48, 48)] * 3)
    wanted, left, right = found[0].copy(), *found[1:]
    for k in (0, 40):
        wanted[k:, k:] -= left[k:, k:] @ right[k:, k:]
    run(*found)
    np.testing.assert_allclose(found[0], wanted, atol=1e-13)
    assert launched(run).count("residue_join") == 1 and executed(run, NATIVE)
