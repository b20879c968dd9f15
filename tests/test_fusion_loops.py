"""Loops without products: which become maps, and why the others do not."""

import dace
import numpy as np
import pytest
from counting import reasons
from like_numpy import agrees_at, values

import sdfg_mma
from cases.graphs import nodes_of

M, N = dace.symbol("M"), dace.symbol("N")
f64 = dace.float64
MAP = ["map"]


def max_pool(x: f64[3, 2 * M, 2 * N, 5], y: f64[3, M, N, 5]):
    for i in range(M):
        for j in range(N):
            y[:, i, j, :] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, :], axis=(1, 2))


def sliding_mean(x: f64[M + 1, N + 1], y: f64[M, N]):
    for i in range(M):
        for j in range(N):
            y[i, j] = np.mean(x[i : i + 2, j : j + 2]) + i


def row_by_row(x: f64[M, N], y: f64[M, N]):
    for i in range(M - 1, -1, -1):
        centred = x[M - 1 - i] - np.sum(x[M - 1 - i])
        y[i] += centred * centred


def mapped_rows(x: f64[M, N], y: f64[M, N]):
    for i in dace.map[0:M]:
        y[i] = x[i] - np.sum(x[i])


def branches(x: f64[M, N], y: f64[M, N]):
    for i in range(M):
        for j in range(N):
            if x[i, j] > 0:
                y[i, j] = x[i, j] * 2


def triangle(x: f64[M, M], y: f64[M, M]):
    for i in range(M):
        for j in range(i):
            y[i, j] = x[j, i] + 1


def prefix_sums(x: f64[M, N], y: f64[M, N]):
    for i in range(M):
        total = 0.0
        for j in range(N):
            total += x[i, j]
            y[i, j] = total


def sized(function, m, n):
    sizes = {"M": m, "N": n}
    shapes = (
        [int(dace.symbolic.evaluate(side, sizes)) for side in desc.shape] for desc in function.__annotations__.values()
    )
    return values(*shapes), sizes if function is not triangle else {"M": m}


@pytest.mark.parametrize("function", [max_pool, sliding_mean, row_by_row, mapped_rows, branches, triangle, prefix_sums])
def test_a_loop_of_independent_passes_is_one_launch(function):
    run = agrees_at(function, sized(function, 0, 3), sized(function, 1, 1), sized(function, 7, 9))
    assert run.counters.launches == 1 and not run.report.waits
    assert (run.report.launches[0].kind == "DaCe") == (function in (branches, triangle, prefix_sums))


def recurrence(x: f64[M, N], y: f64[M, N]):
    for i in range(1, M):
        y[i] = y[i - 1] + x[i]


def overlapping(x: f64[M, N], y: f64[M + 1, N]):
    for i in range(M):
        y[i : i + 2] += x[i]


def reads_ahead(x: f64[M, N], y: f64[M, N]):
    for i in range(M - 1):
        y[i] = y[i + 1] * x[i]


def accumulates(x: f64[M, N], y: f64[N]):
    for i in range(M):
        y[:] = y * 2 + x[i]


def carries_a_scalar(x: f64[M], y: f64[M]):
    last = 1.0
    for i in range(M):
        y[i] = last
        if x[i] > 0:
            last = x[i]


def carries_an_array(x: f64[M], y: f64[M]):
    seen = np.empty(M, np.float64)
    for i in range(M):
        seen[i] = x[i] * 2
        if i > 0:
            y[i] = seen[i - 1]


@pytest.mark.parametrize(
    "function", [recurrence, overlapping, reads_ahead, accumulates, carries_a_scalar, carries_an_array]
)
def test_a_loop_whose_order_matters_stays_a_loop(function):
    arguments, sizes = sized(function, 6, 5)
    run = agrees_at(function, (arguments, sizes if arguments[0].ndim > 1 else {"M": 6}))
    assert run.counters.launches >= 5 and "the loop over i is no map" in reasons(run)


@pytest.mark.parametrize("simplify", [False, True])
def test_graphs_within_graphs_fuse_too(simplify):
    @dace.program
    def centre(x: f64[6, 50]):
        x[:] = x - np.sum(x, axis=0) * 0.5
        x[:] = x * x

    @dace.program
    def twice(x: f64[6, 50], y: f64[6, 50]):
        centre(x)
        y += x
        centre(y)

    sdfg = twice.to_sdfg(simplify=False)
    for node in nodes_of(sdfg, dace.nodes.NestedSDFG):
        node.no_inline = True
    sdfg.simplify() if simplify else None
    (x, y), run = values((6, 50), (6, 50)), sdfg_mma.compile(sdfg, "sm_80", "emulator")
    first = (x - x.sum(0) * 0.5) ** 2
    expected = (first + y - (first + y).sum(0) * 0.5) ** 2
    run(x=x, y=y)
    assert (x == first).all() and (y == expected).all()
    assert [launch.kind for launch in run.report.launches].count("reduction") == 2
