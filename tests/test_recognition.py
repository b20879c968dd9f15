"""Products that are spelled as loops, as broadcasts or by DaCe's autodiff, and the near misses that are none."""

import dace
import numpy as np
import pytest
from counting import executed, launched, reasons
from dace.autodiff import add_backward_pass
from like_numpy import agrees, agrees_at, compiled, normal, values

import sdfg_mma
from cases.oracle import check_like_numpy
from sdfg_mma import MmaError

M, N, K = (dace.symbol(name) for name in "MNK")


def polybench_gemm(a, b, c):
    for i in range(12):
        for j in range(12):
            c[i, j] *= 3
        for k in range(12):
            for j in range(12):
                c[i, j] += 2 * a[i, k] * b[k, j]


def accumulator_in_a_map(a, b, c):
    for i, j in dace.map[0:12, 0:12]:
        total = c[i, j]
        for k in range(11, -1, -1):
            total = total - a[k, i] * b[k, j]
        c[i, j] = max(total, 0.0)


def tiled(a, b, c):
    for ii in range(0, 12, 4):
        for k in range(12):
            for i in range(ii, ii + 4):
                c[i] += a[i, k] * b[k]


def weighted(a, b, c):
    for k in range(12):
        for i in range(12):
            for j in range(12):
                c[i, j] += abs(a[i, k]) * a[0, k] * b[k, j]


def broadcast(a, b, c):
    c[:] = np.sum(np.abs(a)[:, :, None] * b[None, :, :], axis=1) + 1


def outer_products(a, b, c):
    for k in range(12):
        c += np.outer(a[:, k], b[k])


def panels(a, b, c):
    c[:] = a[0]
    for k in range(3):
        c -= a[:, 4 * k : 4 * k + 4] @ b[4 * k : 4 * k + 4]


@pytest.mark.parametrize(
    "function", [polybench_gemm, accumulator_in_a_map, tiled, weighted, broadcast, outer_products, panels]
)
def test_a_spelling_is_one_product(function):
    run = agrees(function, *values(*[(12, 12)] * 3), strict=True)
    (entry,) = run.report
    assert entry.extents == (12, 12, 12) and len(launched(run)) == 1 and executed(run, "mma.sync")


def test_two_nests_may_sum_in_one_variable():
    def twice(a, b, c):
        for i in range(8):
            for j in range(8):
                total = 0.0
                for k in range(8):
                    total += a[i, k] * a[k, j]
                b[i, j] = total
        for i in range(8):
            for j in range(8):
                total = 0.0
                for k in range(8):
                    total += b[i, k] * a[k, j]
                c[i, j] = total

    assert len(launched(agrees(twice, *values(*[(8, 8)] * 3), strict=True))) == 2


def test_ranges_may_be_empty_or_run_out():
    def inner(A: dace.float64[M, K], B: dace.float64[K, N], C: dace.float64[M, N]):
        for i in range(2, M - 2):
            for j in range(3, N - 3):
                C[i, j] = 1
                for k in range(1, K - 2):
                    C[i, j] += A[i, k] * B[k, j]

    def call(m, n, k):
        return values((m, k), (k, n), (m, n)), {"M": m, "N": n, "K": k}

    run = agrees_at(inner, call(1, 1, 1), call(9, 9, 1), call(2, 12, 9), call(20, 21, 22))
    assert executed(run, "mma.sync")


def syrk(a, b, c):
    for i in range(20):
        c[i, : i + 1] *= 2
        for k in range(20):
            c[i, : i + 1] += 3 * a[i, k] * a[: i + 1, k]


def syr2k(a, b, c):
    for i in range(20):
        for k in range(20):
            for j in range(i, 20):
                c[i, j] += a[j, k] * 2 * b[i, k] + b[j, k] * 2 * a[i, k]


def strictly_lower(a, b, c):
    for i in range(20):
        for j in range(i):
            c[i, j] = np.dot(a[i], b[:, j])


def upper_with_accumulator(a, b, c):
    for i in range(20):
        for j in range(i, 20):
            total = 0.0
            for k in range(20):
                total += a[k, i] * a[k, j]
            c[i, j] = 2 * c[i, j] + 3 * total


def trmm(a, b, c):
    for i in range(20):
        for j in range(20):
            for k in range(i + 1, 20):
                b[i, j] += a[k, i] * b[k, j]
            b[i, j] *= 2


def trmm_by_dots(a, b, c):
    for j in range(19, -1, -1):
        for i in range(20):
            b[i, j] += np.dot(b[i, :j], a[:j, j])


TRIANGLES = {
    syrk: "one triangle",
    syr2k: "one K loop",
    strictly_lower: "one triangle",
    upper_with_accumulator: "one triangle",
    trmm: "left factor is triangular",
    trmm_by_dots: "factor is triangular",
}


@pytest.mark.parametrize("function", TRIANGLES, ids=lambda function: function.__name__)
def test_triangular_bounds_give_the_structured_product(function):
    a, b, c = values(*[(20, 20)] * 3)
    if function in (trmm, trmm_by_dots):
        a[(np.triu_indices if function is trmm else np.tril_indices)(20)] = np.nan
    run = agrees(function, a, b, c, strict=True)
    assert TRIANGLES[function] in run.report[0].reason and executed(run, "mma.sync") and run.counters.launches <= 3


def lu(a, b, c):
    for i in range(4):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]


def forward_substitution(a, b, c):
    for i in range(4):
        for j in range(4):
            for k in range(i):
                b[i, j] -= a[i, k] * b[k, j]


def horner(a, b, c):
    for i in range(4):
        for j in range(4):
            for k in range(4):
                c[i, j] = 2 * c[i, j] + a[i, k] * b[k, j]


def running_total(a, b, c):
    total = 0.0
    for i in range(4):
        for j in range(4):
            for k in range(4):
                total += a[i, k] * b[k, j]
            c[i, j] = total


def nonlinear(a, b, c):
    c[:] = np.sum(np.abs(a[:, :, None] * b[None]), axis=1)


def scattered(a, b, c):
    for i, j, k in dace.map[0:2, 0:3, 0:4]:
        c[i + j, 0] += a[i, k] * b[k, j]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lu, "order of its passes matters"),
        (forward_substitution, "order of its passes matters"),
        (horner, "do more than add"),
        (running_total, "total"),
        (nonlinear, "no plain product"),
        (scattered, "may meet in c"),
    ],
)
def test_a_near_miss_stays_plain_and_says_why(function, reason):
    arguments = values(*[(4, 4)] * 3)
    run = agrees(function, *arguments)
    (entry,) = run.report
    assert not entry.expanded and reason in entry.reason and not executed(run, "mma.sync")
    with pytest.raises(MmaError, match=reason):
        compiled(function, *arguments, strict=True)


def test_integers_are_cut_off_and_wrap_as_the_loop_has_them():
    def cut_off(a, b, c):
        for i in range(4):
            for j in range(4):
                for k in range(4):
                    c[i, j] = c[i, j] + 0.5 * a[i, k] * b[k, j]

    def wrapping(a, b, c):
        for i in dace.map[0:4]:
            for j in range(4):
                for k in range(4):
                    c[i, j] += a[i, k] * b[k, j]

    assert not agrees(cut_off, *values(*[(4, 4)] * 3, dtype=np.int32)).report[0].expanded
    a, b = (40 * one for one in values((4, 4), (4, 4), dtype=np.int8))
    assert not agrees(wrapping, a, b, np.zeros((4, 4), np.int32)).report[0].expanded
    assert agrees(wrapping, a, b, np.zeros((4, 4), np.int8)).report[0].expanded


def test_what_is_no_contraction_is_not_reported():
    def dots(a, b, c):
        c[0] = np.sum(a * b, axis=1)
        for i in range(8):
            total = 0.0
            for j in range(8):
                total += a[i, j] * b[i, 0]
            c[1, i] = total

    assert not agrees(dots, *values(*[(8, 8)] * 3), strict=True).report


def test_without_fusion_a_loop_is_reported_too():
    (entry,) = compiled(polybench_gemm, *values(*[(12, 12)] * 3), fuse=False).report
    assert "fuse is False" in entry.reason


def test_a_time_loop_stays_around_its_product():
    def steps(a, b, c):
        for _step in range(2):
            for i in range(8):
                for j in range(8):
                    for k in range(8):
                        c[i, j] += a[i, k] * b[k, j]
            b[:] = c

    run = agrees(steps, *values(*[(8, 8)] * 3), strict=True)
    assert run.report.launches[0].loops == ("_step",) and executed(run, "mma.sync")


# ---- what DaCe itself writes


@dace.program
def transform(C: dace.float64[8, 8], F: dace.float64[8, 8], R: dace.float64[8, 8]):
    R[:] = np.einsum("pi,pq,qj->ij", C, F, C)


@dace.program
def four_indices(C: dace.float64[4, 4], G: dace.float64[4, 4, 4, 4], R: dace.float64[4, 4, 4, 4]):
    R[:] = np.einsum("pi,qj,pqrs,rk,sl->ijkl", C, C, G, C, C)


@pytest.mark.parametrize(("program", "products"), [(transform, 2), (four_indices, 4)])
def test_an_einsum_that_repeats_an_operand_keeps_its_subscripts(program, products):
    run = sdfg_mma.compile(program.to_sdfg(), "sm_80", "emulator", strict=True)
    check_like_numpy(run, program.f, *values(*(kind.shape for kind in program.f.__annotations__.values())))
    assert len(run.report) == products


def test_subscripts_that_only_the_lost_source_could_tell_are_an_error():
    graphs = [program.to_sdfg() for program in (transform, four_indices)]
    for node in (node for graph in graphs for node, _ in graph.all_nodes_recursive() if hasattr(node, "debuginfo")):
        node.debuginfo = None
    assert len(sdfg_mma.optimize(graphs[0], "sm_80")) == 2
    with pytest.raises(MmaError, match="lost the subscripts"):
        sdfg_mma.optimize(graphs[1], "sm_80")


@pytest.mark.filterwarnings("ignore")
def test_a_backward_pass_is_products():
    @dace.program
    def net(X: dace.float32[16, 8], W: dace.float32[8, 12], U: dace.float32[12, 8], V: dace.float32[12, 8]):
        hidden = np.tanh(X @ W)
        return np.sum((hidden @ U) * (hidden @ V))

    add_backward_pass(sdfg=(sdfg := net.to_sdfg()), inputs=["W", "U"], outputs=["__return"])
    run = sdfg_mma.compile(sdfg, "sm_80", "emulator", strict=True)
    x, w, u, v = normal((16, 8), (8, 12), (12, 8), (12, 8))
    gradients = {"gradient_W": np.zeros_like(w), "gradient_U": np.zeros_like(u)}
    run(X=x, W=w, U=u, V=v, gradient___return=np.ones(1, np.float32), **gradients)
    hidden = np.tanh(x @ w)
    back = (hidden @ v @ u.T + hidden @ u @ v.T) * (1 - hidden**2)
    np.testing.assert_allclose(gradients["gradient_U"], hidden.T @ hidden @ v, atol=1e-3)
    np.testing.assert_allclose(gradients["gradient_W"], x.T @ back, atol=1e-3)
    assert len(run.report) == 7 and not executed(run, "atom|red"), reasons(run)
