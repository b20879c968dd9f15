"""Assignments between arrays of other types and strides, of which DaCe's simplify() makes plain copies and views."""

import dace
import numpy as np
import pytest
from counting import our_kernels
from like_numpy import agrees, agrees_at, values

import sdfg_mma
from cases.oracle import check_like_numpy

N, f32, f64 = dace.symbol("N"), dace.float32, dace.float64


def converting(A: f64[6, 6], F: f32[6, 6], G: f32[6, 6], n: dace.int32[6]):
    F[:] = A
    G[:, 1:5] = A[:, 2:]
    F[0] = A[:, 3]
    A[:, 2] = n


def transposing(A: f64[6, 6], F: f32[6, 6], C: f64[6, 6], D: f64[6, 6]):
    F[:, 1:4] = A[:3].T
    C[::2, 1::2] = D[1::2, ::2].T


def reducing(A: f64[6, 6], C: f64[6, 6], D: f64[6, 6], x: f64[6]):
    C[0, ::2] = np.sum(A[:3], axis=1)
    x[::2] = np.max(A[::2, ::3], axis=1)
    D[1:3, 1:4] = np.sum(A.reshape((2, 3, 6)), axis=2)


def multiplying(A: f64[6, 6], C: f64[6, 6], x: f64[6]):
    C[::2, 1] = A[:3] @ x


@pytest.mark.parametrize("function", [converting, transposing, reducing, multiplying])
@pytest.mark.parametrize("as_graph", [False, True])
def test_a_slice_is_written_in_its_own_type_and_strides(function, as_graph):
    program, rng = dace.program(function), np.random.default_rng(0)
    arguments = [rng.integers(-9, 9, one.shape).astype(one.dtype.type) for one in function.__annotations__.values()]
    run = sdfg_mma.compile(program.to_sdfg() if as_graph else program, "sm_80", "emulator", fuse=False)
    check_like_numpy(run, function, *arguments)
    assert our_kernels(run) == ["vector"] * (function is multiplying)


def test_a_temporary_has_its_own_type():
    def program(A, F, n, H):
        cut, wide = np.empty((6, 6), np.int32), np.empty((6, 6), np.float64)
        narrow, real, large = np.empty(6, np.float32), np.empty(6, np.float32), np.empty(6, np.float32)
        cut[:] = A
        narrow[:] = A[1]
        wide[:] = F
        real[:] = n
        large[:] = H
        return cut * 2.5, np.sum(narrow), wide.T, real @ F, large * large

    (a,), (f,), (n,) = values((6, 6)), values((6, 6), dtype=np.float32), values(6, dtype=np.int32)
    agrees(program, a * 0.75, f, n, np.full(6, 1000, np.float16))


def test_a_helper_converts_into_its_callers_temporary():
    @dace.program
    def fill(target, source):
        target[:] = source

    def program(H):
        large = np.empty(6, np.float32)
        fill(large, H)
        return large * large

    run = sdfg_mma.compile(dace.program(program), "sm_80", "emulator", example=(h := np.full(6, 1000, np.float16),))
    np.testing.assert_array_equal(run(h), 1e6)


def test_truth_values_are_stored_as_such():
    def program(A, mask):
        mask[:] = A

    agrees(program, values(8)[0] / 4, np.zeros(8, bool))


def test_a_write_waits_for_a_product_that_goes_through_a_view():
    def program(A, B, C):
        C[:, 6] = B[1:5, 5] @ C[3::-1]
        B[3:4, 4:8] = A[1:0:-1, 1:5]

    assert our_kernels(agrees(program, *values((8, 8), (8, 8), (8, 8)))) == ["vector"]


def test_new_arrays_may_be_empty():
    def program(A, C):
        T = np.empty((0, 6))
        T[:] = A[:0]
        C[:0] = T * 2
        return T.sum(axis=0), np.zeros((6, 0)) @ T + 1, np.ones(0), np.full((0, 3), 2.0), np.zeros_like(T)

    agrees(program, *values((6, 6), (6, 6)))


def test_an_example_may_be_empty():
    def program(A, B):
        return A @ B, A.T @ A + 1, A.sum(axis=0)

    agrees(program, *values((0, 6), (6, 6)))


def test_a_ragged_tile_is_copied_beside_a_product_in_a_users_kernel():
    def program(A: f64[N, 8], B: f64[8, N], C: f64[N, N], D: f64[N, N]):
        for i, j in dace.map[0:N:8, 0:N:8]:
            C[i : min(i + 8, N), j : min(j + 8, N)] = A[i : min(i + 8, N)] @ B[:, j : min(j + 8, N)]
            D[i : min(i + 8, N), j : min(j + 8, N)] = C[i : min(i + 8, N), j : min(j + 8, N)]

    run = agrees_at(program, (values((11, 8), (8, 11), (11, 11), (11, 11)), {"N": 11}))
    assert "inside a GPU map" in run.report[0].reason and run.counters.launches == 1
