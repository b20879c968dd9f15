"""Mixtures of experts: products in which an integer array says which matrix each group of rows meets."""

import functools
import itertools

import dace
import numpy as np

from cases.configurations import widened
from sdfg_mma.arch.types import as_dtype

S, D, F, E, G = (dace.symbol(name) for name in "SDFEG")
BLOCK = 128


@functools.cache
def by_offsets(dtype="float16", result=None, index="int32"):
    t, out, i = as_dtype(dtype), as_dtype(result or dtype), as_dtype(index)

    @dace.program
    def experts(X: t[S, D], W: t[E, D, F], start: i[E + 1], Y: out[S, F]):
        for e in range(E):
            lo = start[e]
            hi = start[e + 1]
            Y[lo:hi] = X[lo:hi] @ W[e]

    return experts


@functools.cache
def by_blocks(dtype="float16", result=None):
    t, out = as_dtype(dtype), as_dtype(result or dtype)

    @dace.program
    def blocks(X: t[G, BLOCK, D], W: t[E, D, F], expert: dace.int32[G], Y: out[G, BLOCK, F]):
        for g in dace.map[0:G]:
            Y[g] = X[g] @ W[expert[g]]

    return blocks


def values(shape, dtype, seed=0):
    """Small integers, whose sums are exact."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    drawn = rng.integers(-1, 2, shape) + (1j * rng.integers(-1, 2, shape) if dtype.kind == "c" else 0)
    return drawn.astype(dtype)


def uneven_offsets(rows, groups, seed=0):
    """Some groups are empty, and some several times the mean."""
    weights = np.random.default_rng(seed).exponential(size=groups) * (np.arange(groups) % 16 != 3)
    return np.round(np.append(0, np.cumsum(weights)) / weights.sum() * rows).astype(np.int32)


def _operands(run, x_shape, w_shape):
    shapes = {"X": x_shape, "W": w_shape, "Y": (*x_shape[:-1], w_shape[-1])}
    return [values(shape, run.sdfg.arrays[name].dtype.as_numpy_dtype(), ord(name)) for name, shape in shapes.items()]


def check_offsets(run, offsets, rows, depth, width):
    """Rows outside all groups must keep their values."""
    x, w, y = _operands(run, (rows, depth), (len(offsets) - 1, depth, width))
    expected = widened(y)
    for e, (lo, hi) in enumerate(itertools.pairwise(offsets)):
        expected[lo:hi] = widened(x[lo:hi]) @ widened(w[e])
    run(x, w, np.array(offsets, run.sdfg.arrays["start"].dtype.as_numpy_dtype()), y)
    np.testing.assert_array_equal(widened(y), widened(expected.astype(y.dtype)))


def check_blocks(run, experts, count, depth, width):
    x, w, y = _operands(run, (len(experts), BLOCK, depth), (count, depth, width))
    run(x, w, np.array(experts, np.int32), y)
    np.testing.assert_array_equal(widened(y), widened((widened(x) @ widened(w)[list(experts)]).astype(y.dtype)))
