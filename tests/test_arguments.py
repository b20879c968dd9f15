"""Defaults, globals, layouts and sizes of a call."""

import mmap
import re

import dace
import numpy as np
import pytest

import sdfg_mma
from cases.oracle import check_like_numpy
from sdfg_mma import MmaError

Matrix = dace.float64[8, 8]
A = np.arange(64.0).reshape(8, 8).copy()
M, N, LD = (dace.symbol(name) for name in ("M", "N", "LD"))
WEIGHTS, GAIN = np.zeros((8, 8)), 2.0


def compiled(program, **options):
    return sdfg_mma.compile(program, "sm_80", "emulator", **options)


def test_a_value_replaces_a_default():
    @dace.program
    def program(A: Matrix, typed: dace.float64 = 2.0, bias: dace.float64[8] = None, untyped=3):
        if bias is None:
            return A * typed + untyped
        return A * typed + bias

    run = compiled(program)
    for arguments, named in (((), {}), ((5.0,), {}), ((), {"typed": 7})):
        check_like_numpy(run, program.f, A, *arguments, **named)
    assert len(run._loaded) == 1, "a parameter with a type needs no second build"
    check_like_numpy(run, program.f, A, 1.0, np.arange(8.0))
    check_like_numpy(run, program.f, A, untyped=0.5)
    check_like_numpy(run, program.f, A, bias=None, untyped=3)


def test_a_value_that_was_fixed_is_refused():
    @dace.program
    def program(A: Matrix, turned: dace.compiletime = False):
        if turned:
            return A.T + 0
        return A + 0

    check_like_numpy(run := compiled(program), program.f, A, False)
    with pytest.raises(MmaError, match="turned is True, but it was fixed at False"):
        run(A, turned=True)
    check_like_numpy(compiled(program, example=(A, True)), program.f, A, turned=True)


@dace.program
def helper(A: Matrix):
    return A * WEIGHTS


@dace.program
def with_globals(A: Matrix):
    return GAIN * helper(A) + WEIGHTS


def test_globals_are_as_they_were_when_compile_was_called(monkeypatch):
    runs = []
    for value in (1.0, 3.0):
        monkeypatch.setitem(globals(), "WEIGHTS", np.full((8, 8), value))
        monkeypatch.setitem(globals(), "GAIN", value)
        runs.append((value, compiled(with_globals)))
    for value, run in runs:
        np.testing.assert_array_equal(run(A), value * value * A + value)


def test_a_complex_scalar():
    @dace.program
    def program(Z: dace.complex128[8, 8], s: dace.complex128, t: dace.complex64):
        return s * Z @ Z + t

    check_like_numpy(compiled(program), program.f, A * (1 + 1j), 1 + 2j, np.complex64(3j))


@pytest.fixture(scope="module")
def update():
    @dace.program
    def program(A: dace.float64[M, N], C: dace.data.Array(dace.float64, [M, N], strides=[1, LD])):
        C += A

    return compiled(program)


LAYOUTS = {
    "transposed": lambda: np.arange(24.0).reshape(6, 4).T,
    "packed": lambda: np.arange(24.0).reshape(4, 6),
    "stepped": lambda: np.arange(96.0).reshape(8, 12)[::2, ::2],
    "reversed": lambda: np.arange(24.0).reshape(4, 6)[::-1, ::-1],
    "unaligned": lambda: np.zeros(25 * 8, np.uint8)[1:193].view(np.float64).reshape(4, 6),
    "in records": lambda: np.zeros((4, 6), "f8, i4")["f0"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_is_copied_in_and_back(update, layout):
    a, c = LAYOUTS[layout](), LAYOUTS[layout]()
    a += 1
    expected = a + c
    update(a, c)
    np.testing.assert_array_equal(c, expected)


def test_a_broadcast_view_is_read_but_not_written(update):
    row, c = np.arange(6.0), np.zeros((4, 6))
    call = update.prepare(np.broadcast_to(row, (4, 6)), c)
    call()
    row += 1
    call()
    np.testing.assert_array_equal(c, np.broadcast_to(2 * row - 1, (4, 6)))
    with pytest.raises(MmaError, match="give elements one address"):
        update(c, np.lib.stride_tricks.as_strided(row, (4, 6), (0, 8)))


def far_apart(rows, pitch):
    """Only the pages that are touched take memory."""
    memory = mmap.mmap(-1, 4 * rows * pitch, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    return np.ndarray((rows, 8), np.float32, memory, strides=(4 * pitch, 4))


@pytest.mark.parametrize("pitch", [LD, 2**30], ids=["symbolic", "constant"])
def test_daces_kernels_index_past_two_to_the_31(pitch):
    Wide = dace.data.Array(dace.float32, [6, 8], strides=[pitch, 1], total_size=6 * pitch)

    @dace.program
    def program(A: Wide, B: dace.float32[8, 8], y: dace.float32[6]):
        y[:] = np.max(A, axis=1)
        for i in range(5):
            A[i + 1] += A[i]
        A[:, ::2] = A[3:4, 1::2] @ B[:4, :4]

    a, b, y = far_apart(6, 2**30), np.eye(8, dtype=np.float32), np.zeros(6, np.float32)
    a[...] = dense = np.arange(48, dtype=np.float32).reshape(6, 8)
    program.f(dense, b, expected := y.copy())
    compiled(program)(a, b, y)
    assert (a == dense).all() and (y == expected).all()


def test_more_tiles_than_a_grid_holds_are_refused():
    @dace.program
    def program(A: dace.int8[N, LD, LD], C: dace.int8[N, LD, LD]):
        C[:] = A @ A

    a, c = (np.ndarray((2**31 + 5, 1, 1), np.int8, far_apart(1, 2**29 + 2).base) for _ in range(2))
    with pytest.raises(MmaError, match=r"2\^31 tiles"):
        sdfg_mma.compile(program, "sm_80", sdfg_mma.Emulator(max_work=2**40))(a, c)


def test_a_large_temporary_gets_wide_indices():
    @dace.program
    def program(x: dace.float32[N]):
        return np.sum(np.add.outer(x, x), axis=1)

    run = sdfg_mma.compile(program, "sm_80", "emulator", fuse=False)
    run.prepare(np.zeros(1000, np.float32))
    assert len(run._loaded) == 1
    run.prepare(np.zeros(2**16, np.float32))
    (build,) = (one.build for key, one in run._loaded.items() if key.wide)
    codes = [build.code(slot).definition for slot, one in enumerate(build.recipe.slots) if not one.is_ours]
    assert codes and not any(re.search(r"\bint\b", code) for code in codes)
