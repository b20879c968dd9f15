"""The residues' workspace: what loops hold in it, and what happens where there is no room for it."""

import dace
import numpy as np
import pytest
from by_residues import ALWAYS, INT8, compiled, draw, f32, f64, only_residues
from counting import executed, launched

import sdfg_mma
from sdfg_mma.emulator.host.stand_in import STAND_INS

N, T = dace.symbol("N"), dace.symbol("T")
SIDE = 24


def held_sides(program):
    """For each product, the factors that it holds."""
    report = sdfg_mma.optimize(program.to_sdfg(), "sm_80", **ALWAYS)
    assert all("residues at any size" in entry.reason for entry in report)
    return [
        [side for side in ("left", "right") if f"the {side} factor is converted once" in one.reason] for one in report
    ]


def test_two_products_hold_their_factors_for_one_run_of_their_loop():
    @dace.program
    def iterate(A: f64[SIDE, SIDE], B: f64[SIDE, SIDE], X: f64[SIDE, SIDE]):
        for _outer in range(2):
            for _inner in range(T):
                X[:] = np.tanh(A.T @ X)
                X[:] = np.tanh(X @ B)
            A *= 0.5
            B += 0.25

    run, given = sdfg_mma.compile(iterate, "sm_80", "emulator", **ALWAYS), draw(*[(SIDE, SIDE)] * 3)
    for scale, is_warm in ((0.2, False), (0.1, True)):
        found, (a, b, x) = ([scale * one for one in given] for _ in range(2))
        run(*found, T=2)
        for _ in range(2):
            for _ in range(2):
                x = np.tanh(np.tanh(a.T @ x) @ b)
            a, b = a * 0.5, b + 0.25
        np.testing.assert_allclose(found[2], x, atol=1e-13)
        # Eight of X, and two each of A and B. A workspace that grows loses what it held.
        assert only_residues(run) and launched(run).count("residue_split") == 12 + (not is_warm)


def test_a_held_batch_in_several_panels_and_one_that_has_no_room():
    @dace.program
    def iterate(A: f32[2, N, 64], X: f32[2, 64, 8], Y: f32[2, N, 8]):
        for _ in range(2):
            Y += A @ X
            X[:] = X + 1

    run = sdfg_mma.compile(iterate, "sm_80", "emulator", workspace_limit=(limit := 2_200_000), **ALWAYS)
    for rows, panels, splits_of_a in ((520, 2, 8), (260, 2, 4)):
        a, x, y = draw((2, rows, 64), (2, 64, 8), (2, rows, 8), dtype=f32)
        wanted = y + a @ (2 * x + 1)
        run(a, x, y)
        np.testing.assert_allclose(y, wanted, atol=1e-4)
        assert (
            launched(run).count("residue_join") == 4 * panels
            and launched(run).count("residue_split") == 4 + splits_of_a
        )
        assert only_residues(run) and run.counters.allocated_bytes <= limit


@pytest.mark.parametrize(("limit", "splits"), [(1_050_000, 0), (1_060_000, 4), (1_600_000, 3)])
def test_holding_a_factor_never_takes_the_room_of_the_only_panel(limit, splits):
    """A panel of one cell takes 1.053 MB, a quarter of that for each factor."""

    @dace.program
    def iterate(A: f32[SIDE, SIDE], X: f32[SIDE, SIDE]):
        for _ in range(2):
            X[:] = A @ X

    run = sdfg_mma.compile(iterate, "sm_80", "emulator", workspace_limit=limit, **ALWAYS)
    a, x = draw((SIDE, SIDE), (SIDE, SIDE), dtype=f32)
    run(a, found := x.copy())
    np.testing.assert_allclose(found, a @ (a @ x), atol=1e-4)
    assert launched(run).count("residue_split") == splits and run.counters.allocated_bytes <= limit


@dace.program
def unchanged(A: f64[SIDE, SIDE], X: f64[SIDE, SIDE]):
    while X[0, 0] < 100:
        X[:] = A @ X


@dace.program
def written_in_a_branch(A: f64[SIDE, SIDE], X: f64[SIDE, SIDE]):
    for i in range(T):
        X[:] = A @ X
        if i == 3:
            A[0, 0] = 1


@dace.program
def written_through_a_view(A: f64[SIDE, SIDE], X: f64[SIDE, SIDE]):
    for _ in range(T):
        X[:] = A @ X
        flat = A.reshape((SIDE * SIDE,))
        flat[3] = X[1, 1]


@dace.program
def a_moving_slice(A: f64[N, SIDE, SIDE], X: f64[SIDE, SIDE]):
    for i in range(N):
        X[:] = A[i] @ X


@dace.program
def a_slice_that_moves_by_assignment(A: f64[N, SIDE], X: f64[SIDE, SIDE]):
    start = 0
    for _ in range(T):
        X[:] = X @ A[start : start + SIDE]
        start += 2


@dace.program
def a_slice_that_the_inner_loop_keeps(A: f64[N, SIDE, SIDE], X: f64[SIDE, SIDE]):
    for i in range(N):
        for _ in range(T):
            X[:] = X @ A[i]


@dace.program
def a_growing_depth(A: f64[SIDE, N], B: f64[N, SIDE], X: f64[SIDE, SIDE]):
    for i in range(2, N):
        X[:] = X * (A[:, :i] @ B[:i])


@dace.program
def an_early_return(A: f64[SIDE, SIDE], X: f64[SIDE, SIDE]):
    for _ in range(T):
        X[:] = A @ X
        if X[0, 0] > 5:
            return
    X[0, 0] = 0


@pytest.mark.parametrize(
    ("program", "sides"),
    [
        (unchanged, ["left"]),
        (written_in_a_branch, []),
        (written_through_a_view, []),
        (a_moving_slice, []),
        (a_slice_that_moves_by_assignment, []),
        (a_slice_that_the_inner_loop_keeps, ["right"]),
        (a_growing_depth, []),
        (an_early_return, []),
    ],
    ids=lambda one: getattr(one, "name", ""),
)
def test_only_what_cannot_change_is_held(program, sides):
    assert held_sides(program) == [sides]


def test_without_room_for_a_panel_the_native_kernel_runs():
    run, (a, b) = compiled(workspace_limit=3_200_000), draw((5, 2000), (2000, 5))
    np.testing.assert_allclose(run(a, b), a @ b, atol=1e-11)
    assert not executed(run, INT8)


def test_without_memory_the_native_kernel_runs_and_residues_give_way_to_what_must_be_had(monkeypatch):
    @dace.program
    def program(A: f32[SIDE, SIDE], x: f32[N], y: f32[N]):
        A[:] = A @ A
        x[:] = x[::-1] + y

    run, (a, x, y) = (
        sdfg_mma.compile(program, "sm_80", "emulator", **ALWAYS),
        draw((SIDE, SIDE), 10**5, 10**5, dtype=f32),
    )
    monkeypatch.setattr(STAND_INS.context, "free_bytes", 500_000)
    for more_bytes, length, takes_them in ((0, 8, False), (800_000, 8, True), (0, 10**5, False)):
        STAND_INS.context.free_bytes += more_bytes
        run(found := a.copy(), turned := x[:length].copy(), y[:length])
        np.testing.assert_allclose(found, a @ a, atol=1e-5)
        assert (turned == x[:length][::-1] + y[:length]).all() and only_residues(run) == takes_them
