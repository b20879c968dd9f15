"""Chains of small products in NumPy's spelling, in einsums, and inside deep nests of loops."""

import dace
import numpy as np
import pytest
from counting import executed, launched
from like_numpy import agrees, agrees_at, compiled, fused_and_saved, values

import sdfg_mma
from cases.oracle import check_like_numpy
from sdfg_mma import MmaError

E, L = dace.symbol("E"), dace.symbol("L")


def batched(k, q, s, r):
    r += k[0] @ (np.conj(q @ s[:, 0]) * r)


def looped(k, q, s, r):
    for d in range(3):
        r += k[d] @ q @ s[:, d]


def einsum(k, q, s, r):
    r[:] = np.einsum("dij,ejk,edkl->eil", k, q, s)


def computed_factor(k, q, s, r):
    r[:] = k[1] @ q @ (s[:, 0] * s[:, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("function", [batched, looped, einsum, computed_factor])
def test_a_spelling_is_one_chain(function, dtype):
    arguments = values((3, 12, 12), (7, 12, 5), (7, 3, 5, 5), (7, 12, 5), dtype=dtype)
    arguments = [one + 1j * one[::-1] if dtype is np.complex128 else one for one in arguments]
    run = agrees(function, *arguments)
    assert launched(run) == ["chain"] and executed(run, "mma.sync")
    assert run.counters.global_bytes_written == arguments[-1].nbytes


def test_elements_that_trade_values_are_no_chain():
    def traded(q, s):
        return np.transpose(q @ s, (1, 0, 2)) @ s

    assert "chain" not in launched(agrees(traded, *values((6, 6, 6), (6, 6, 6))))


def transport(near, coupling, g, weight, sigma):
    for k in range(2):
        for energy in range(3):
            for q in range(2):
                for w in range(2):
                    for a in range(3):
                        for b in range(2):
                            other = near[a, b]
                            if other != -1 and energy - w >= 0:
                                left = g[(k - q) % 2, energy - w, other] @ coupling[a, b]
                                right = coupling[a, b] * weight[q, w, a, b]
                                sigma[k, energy, a] += left @ right


def transport_arguments(*near):
    arrays = values((3, 2, 4, 4), (2, 3, 3, 4, 4), (2, 2, 3, 2), (2, 3, 3, 4, 4), dtype=np.complex128)
    return np.array(near, np.int32).reshape(3, 2), *(one + 1j * one[::-1] for one in arrays)


def test_a_deep_nest_is_one_launch():
    run = agrees(transport, *transport_arguments(1, -1, 2, -3, 0, 1))
    assert launched(run) == ["chain"] and not run.report.waits
    with pytest.raises(MmaError, match="outside its axis"):
        run(*transport_arguments(1, -1, 3, 0, 0, 1))


def test_a_deep_nest_survives_a_file():
    arguments = transport_arguments(1, -1, 2, 0, 0, 1)
    run = sdfg_mma.compile(fused_and_saved(transport, *arguments), "sm_90", "emulator")
    check_like_numpy(run, transport, *arguments)
    assert launched(run) == ["chain"]


def test_passes_keep_their_order_and_may_be_none():
    def recurrence(A: dace.float64[L, 4, 4], B: dace.float64[E, 4, 4], Y: dace.float64[E, 4, 4]):
        for e in dace.map[0:E]:
            for step in range(min(L - 1, e), -1, -1):
                Y[e] = A[step] @ Y[e] @ B[e]

    calls = [(values((n, 4, 4), (e, 4, 4), (e, 4, 4)), {"L": n, "E": e}) for n, e in ((0, 3), (3, 0), (3, 14))]
    assert launched(agrees_at(recurrence, *calls)) == ["chain"]


def test_a_nest_that_reads_other_elements_results_keeps_its_loop():
    def sweep(a, y):
        for e in range(4):
            for side in range(2):
                if e > 0:
                    y[e] += a[side] @ y[e - 1] @ a[side]

    assert len(launched(agrees(sweep, *values((2, 4, 4), (4, 4, 4))))) > 1


def test_a_few_large_elements_keep_the_tiled_kernels():
    def layers(x, v, w):
        return np.maximum(x @ v, 0) @ w

    report = compiled(layers, *values((2, 100, 128), (128, 128), (128, 128))).report
    assert not any("chain" in entry.fused for entry in report)
