"""Complex products: on the real instructions, as accurate as the real types, with conjugations folded in."""

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels
from dace.libraries import blas

import sdfg_mma
from cases.graphs import graph_of, product_graph
from cases.oracle import arguments_for, check_call, plain_function

MMAS = "mma.sync|wgmma.mma_async"


def conjugating(dtype, side):
    @dace.program
    def conjugating(A: dtype[side, side], B: dtype[side, side], C: dtype[3, side, side]):
        C[0] = np.conj(A) @ B
        C[1] = A @ np.conj(B).T
        C[2] = np.conj(A.T) @ np.conj(B)

    return conjugating


@pytest.mark.parametrize(
    ("arch", "dtype", "side", "loop"),
    [
        ("sm_90", dace.complex64, 132, "warp_specialized"),
        ("sm_80", dace.complex64, 130, "pipelined"),
        ("sm_80", dace.complex64, 21, "direct"),
        ("sm_80", dace.complex128, 35, "pipelined"),
        ("sm_75", dace.complex64, 36, "pipelined"),
    ],
    ids=str,
)
def test_conjugations_fold_in(arch, dtype, side, loop):
    run = sdfg_mma.compile(program := conjugating(dtype, side), arch, "emulator")
    check_call(run, plain_function(program, {}), arguments_for(program, {}))
    assert loop_that_ran(run) == loop and run.counters.launches == len(our_kernels(run))
    assert bool(executed(run, MMAS)) == (arch != "sm_75")
    assert all("conjugate" in " ".join(entry.fused) for entry in run.report)
    assert not any(kernel.spill_bytes or "C75" in kernel.compiler_messages for kernel in run.kernels)


@dace.program
def batched(A: dace.complex64[3, 72, 100], B: dace.complex64[3, 100, 104]):
    return A @ np.conj(B)


@dace.program
def batched_doubles(A: dace.complex128[2, 3, 70, 20], B: dace.complex128[20, 66]):
    return (2 - 1j) * (A @ B)


@dace.program
def real_times_complex(A: dace.float32[20, 30], B: dace.complex64[30, 10]):
    return A @ np.conj(B)


@dace.program
def chain(S: dace.complex128[12, 12], Q: dace.complex128[5, 12, 9], R: dace.complex128[5, 12, 9]):
    for e in dace.map[0:5]:
        R[e] += np.conj(S) @ (S @ Q[e])


@dace.program
def chain_of_singles(S: dace.complex64[12, 12], Q: dace.complex64[5, 12, 9], R: dace.complex64[5, 12, 9]):
    for e in dace.map[0:5]:
        R[e] = S @ np.conj(Q[e])


@pytest.mark.parametrize(
    ("program", "kernels"),
    [
        (batched, ["pack", "warp_specialized"]),
        (batched_doubles, ["pipelined"]),
        (real_times_complex, ["direct"]),
        (chain, ["chain"]),
        (chain_of_singles, ["chain"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_programs(program, kernels):
    run = sdfg_mma.compile(program, "sm_90", "emulator")
    check_call(run, plain_function(program, {}), arguments_for(program, {}))
    assert our_kernels(run) == kernels and run.counters.launches == len(kernels) and executed(run, MMAS)


def test_a_conjugating_dot():
    arrays = {"x": ([300], "complex64"), "y": ([300], "complex64"), "total": ([1], "complex64")}
    sdfg = graph_of(arrays, [(blas.Dot("dot", conjugate=True), {"_x": "x", "_y": "y"}, {"_result": "total"})])
    x, y = np.random.default_rng(0).integers(-3, 4, (2, 600)).astype("f").view("F")
    run, total = sdfg_mma.compile(sdfg, "sm_80", "emulator"), np.empty(1, "F")
    run(x=x, y=y, total=total)
    assert total[0] == np.vdot(x, y) != np.dot(x, y) and loop_that_ran(run) == "vector"


@pytest.mark.parametrize(("arch", "loop"), [("sm_90", "warp_specialized"), ("sm_80", "pipelined")])
def test_complex64_is_as_accurate_as_a_sequential_sum_and_survives_extreme_values(arch, loop):
    (side, k), rng = (64, 1024), np.random.default_rng(0)
    sdfg, _ = product_graph(shapes=((side, k), (k, side), (side, side)), types=("complex64",) * 3)
    run, c = sdfg_mma.compile(sdfg, arch, "emulator", strict=True), np.empty((side, side), "F")
    for draw in (rng.standard_normal, rng.random):
        a, b = (draw(shape, np.float32).view("F") for shape in ((side, 2 * k), (k, 2 * side)))
        run(a, b, c)
        exact, sequential = a.astype(complex) @ b, np.zeros_like(c)
        for column, row in zip(a.T, b, strict=True):
            sequential = (sequential + np.outer(column.astype(complex), row)).astype("F")
        assert np.linalg.norm(c - exact) <= 2 * np.linalg.norm(sequential - exact)
        assert loop_that_ran(run) == loop and not executed(run, "fma")

    a[:], b[:] = 0, 0
    a[3, 5], b[5, 7], a[20, 9], b[9, 1] = 3e38j, 0.5j, 1e-40 + 1e-41j, 1e10
    run(a, b, c)
    np.testing.assert_array_equal(c, (a.astype(complex) @ b).astype("F"))
