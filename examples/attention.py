"""Causal attention with a soft cap and shared key heads, from plain NumPy to one kernel."""

import dace
import numpy as np

import sdfg_mma

H, S = dace.symbol("H"), dace.symbol("S")


@dace.program
def attention(Q: dace.float16[H, S, 64], K: dace.float16[S, 64], V: dace.float16[S, 64]):
    scores = 30 * np.tanh((Q @ K.T).astype(np.float32) / 240)
    scores = np.where(np.arange(S)[:, None] >= np.arange(S)[None, :], scores, -np.inf)
    weights = np.exp(scores - np.max(scores, axis=2, keepdims=True))
    return (weights / np.sum(weights, axis=2, keepdims=True)).astype(np.float16) @ V


def in_float64(q, k, v):
    weights = np.tril(np.exp(30 * np.tanh(q.astype(np.float64) @ k.T / 240)))
    return weights / weights.sum(axis=2, keepdims=True) @ v


rng = np.random.default_rng(0)
q, k, v = (rng.standard_normal(shape).astype(np.float16) for shape in ((2, 200, 64), (200, 64), (200, 64)))
run = sdfg_mma.compile(attention)
np.testing.assert_allclose(run(q, k, v), in_float64(q, k, v), atol=3e-3)
print(run.report)
print(f"{len(run.report.launches)} launch and {len(run.report.temporaries)} temporaries agree with NumPy.")
