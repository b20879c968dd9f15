"""Attention as users write it, and a check of its error against float64."""

import types

import dace
import numpy as np

from cases.configurations import widened
from cases.oracle import plain_function

B, G, H, S, T, D, W = (dace.symbol(name) for name in "BGHSTDW")
f16, bf16, f32, f64 = dace.float16, dace.bfloat16, dace.float32, dace.float64


def softmax_attention(half, head, *, causal=False, keys=S):
    """The usual one, for a type and a head size."""

    def attention(
        Q: half[B, H, S, head], K: half[B, H, keys, head], V: half[B, H, keys, head], Out: half[B, H, S, head]
    ):
        s = (Q @ np.transpose(K, (0, 1, 3, 2))).astype(np.float32) * np.float32(1 / np.sqrt(head))
        if causal:
            s = np.where(np.arange(S)[:, None] + (keys - S) >= np.arange(keys)[None, :], s, -np.inf)
        p = np.exp(s - np.max(s, axis=3, keepdims=True))
        Out[:] = (p / np.sum(p, axis=3, keepdims=True)).astype(half) @ V

    return dace.program(attention)


def capped_attention(half, head):
    def capped(
        Q: half[B, H, S, head],
        K: half[B, H, S, head],
        V: half[B, H, S, head],
        bias: half[H, S, S],
        Out: half[B, H, S, head],
    ):
        s = (Q @ np.transpose(K, (0, 1, 3, 2))).astype(np.float32) * np.float32(1 / np.sqrt(head))
        s = 20 * np.tanh(s / 20) + bias
        p = np.exp(s - np.max(s, axis=3, keepdims=True))
        Out[:] = (p / np.sum(p, axis=3, keepdims=True)).astype(half) @ V

    return dace.program(capped)


@dace.program
def normalized_after(Q: f16[S, 64], K: f16[T, 64], V: f16[T, 40], Out: f16[S, 40], lse: f32[S]):
    s = (Q @ K.T).astype(np.float32) / np.sqrt(64)
    m = np.max(s, axis=1, keepdims=True)
    p = np.exp(s - m)
    z = np.sum(p, axis=1, keepdims=True)
    Out[:] = (p.astype(np.float16) @ V) / z
    lse[:] = m[:, 0] + np.log(z[:, 0])


@dace.program
def without_maximum(Q: f16[S, 32], K: f16[T, 32], V: f16[T, 32], Out: f16[S, 32]):
    p = np.exp((Q @ K.T).astype(np.float32))
    Out[:] = (p / np.sum(p, axis=1)[:, None]).astype(np.float16) @ V


@dace.program
def through_lse(Q: f16[S, 32], K: f16[T, 32], V: f16[T, 32], scale: f32, Out: f16[S, 32]):
    s = ((Q * 0.5) @ K.T).astype(np.float32) * scale
    m = np.max(s, axis=1, keepdims=True)
    lse = m + np.log(np.sum(np.exp(s - m), axis=1, keepdims=True))
    Out[:] = np.exp(s - lse).astype(np.float16) @ V


@dace.program
def masked(
    Q: f16[H, S, 32], K: f16[H, T, 32], V: f16[H, T, 32], mask: dace.bool_[S, T], bias: f32[T], Out: f16[H, S, 32]
):
    s = np.where(mask, np.einsum("hqd,hkd->hqk", Q, K).astype(np.float32) + bias, -np.inf)
    s -= s.max(axis=2, keepdims=True)
    p = np.exp(s)
    p /= p.sum(axis=2, keepdims=True)
    Out[:] = np.einsum("hqk,hkd->hqd", p.astype(np.float16), V)


@dace.program
def triangle(Q: f16[S, 64], K: f16[S, 64], V: f16[S, 64], Out: f16[S, 64]):
    s = np.where(np.tril(np.ones((S, S), dtype=np.bool_)), (Q @ K.T) * 0.125, -np.inf)
    p = np.exp(s - s.max(axis=1, keepdims=True))
    Out[:] = p / p.sum(axis=1, keepdims=True) @ V


@dace.program
def windowed(Q: f16[S, 32], K: f16[S, 32], V: f16[S, 32], Out: f16[S, 32]):
    s = (Q @ K.T).astype(np.float32) * 0.25
    behind = np.arange(S)[:, None] - np.arange(S)[None, :]
    s[(behind < 0) | (behind > W)] = -np.inf
    p = np.exp(s - s.max(axis=1, keepdims=True))
    Out[:] = (p / p.sum(axis=1, keepdims=True)).astype(np.float16) @ V


@dace.program
def masked_in_a_map(Q: f16[S, 32], K: f16[S, 32], V: f16[S, 32], Out: f16[S, 32]):
    s = (Q @ K.T).astype(np.float32)
    for i, j in dace.map[0:S, 0:S]:
        if j > i:
            s[i, j] = -np.inf
    p = np.exp(s - s.max(axis=1, keepdims=True))
    Out[:] = (p / p.sum(axis=1, keepdims=True)).astype(np.float16) @ V


@dace.program
def shared_heads(Q: f16[G, H, S, 32], K: f16[G, 1, T, 32], V: f16[G, 1, T, 32], Out: f16[G, H, S, 32]):
    s = (Q @ np.transpose(K, (0, 1, 3, 2))).astype(np.float32) * 0.25
    p = np.exp(s - s.max(axis=3, keepdims=True))
    Out[:] = (p / p.sum(axis=3, keepdims=True)).astype(np.float16) @ V


@dace.program
def heads_within_tokens(Q: f16[B, S, H, 32], K: f16[B, T, H, 32], V: f16[B, T, H, 32], Out: f16[B, S, H, 32]):
    s = (np.transpose(Q, (0, 2, 1, 3)) @ np.transpose(K, (0, 2, 3, 1))).astype(np.float32) * 0.25
    p = np.exp(s - s.max(axis=3, keepdims=True))
    p = (p / p.sum(axis=3, keepdims=True)).astype(np.float16)
    Out[:] = np.transpose(p @ np.transpose(V, (0, 2, 1, 3)), (0, 2, 1, 3))


@dace.program
def by_columns(Q: f16[32, 72], K: f16[32, 200], V: f16[32, 200], Out: f16[32, 72]):
    s = (K.T @ Q).astype(np.float32) * 0.25
    p = np.exp(s - s.max(axis=0))
    Out[:] = V @ (p / p.sum(axis=0)).astype(np.float16)


@dace.program
def in_a_map(Q: f16[B, S, 64], K: f16[B, S, 64], V: f16[B, S, 64], Out: f16[B, S, 64]):
    for b in dace.map[0:B]:
        p = np.exp(Q[b] @ K[b].T)
        Out[b] = (p / np.sum(p, axis=1)[:, None]) @ V[b]


@dace.program
def in_a_loop(Q: f16[H, S, 32], K: f16[H, S, 32], V: f16[H, S, 32], Out: f16[H, S, 32]):
    for h in range(H):
        s = (Q[h] @ K[h].T).astype(np.float32) * np.float32(0.25)
        p = np.exp(s - np.max(s, axis=1)[:, None])
        Out[h] = (p / np.sum(p, axis=1)[:, None]).astype(np.float16) @ V[h]


@dace.program
def sigmoid(Q: f16[H, S, 32], K: f16[H, T, 32], V: f16[H, T, 32], Out: f16[H, S, 32]):
    s = (Q @ np.transpose(K, (0, 2, 1))).astype(np.float32)
    Out[:] = (1 / (1 + np.exp(-s))).astype(np.float16) @ V


@dace.program
def relu(Q: f16[S, 32], K: f16[S, 32], V: f16[S, 32], Out: f16[S, 32]):
    Out[:] = np.maximum(Q @ K.T, 0) / 64 @ V


def kernel_sum(real):
    def gaussian(X: real[S, D], Y: real[T, D], w: real[T], out: real[S]):
        distance = np.sum(X * X, axis=1)[:, None] + np.sum(Y * Y, axis=1)[None, :] - 2 * (X @ Y.T)
        out[:] = np.exp(-distance) @ w

    return dace.program(gaussian)


def arguments_of(program, sizes, scale=0.5):
    """Normal values, with zeros for the results."""
    rng, arguments = np.random.default_rng(0), {}
    for name, kind in program.f.__annotations__.items():
        desc = dace.data.create_datadescriptor(kind)
        drawn = scale * rng.standard_normal([int(dace.symbolic.evaluate(n, sizes)) for n in desc.shape])
        array = (drawn > -0.3 if desc.dtype == dace.bool_ else drawn * (name not in RESULTS)).astype(desc.dtype.type)
        arguments[name] = desc.dtype.type(0.3) if isinstance(desc, dace.data.Scalar) else array
    return arguments


RESULTS = "Out", "out", "lse"


def in_numpy(program, arguments, sizes, wide=None):
    """The results by name. With `wide`, that type stands for all floating ones."""
    names, numpy = dict(sizes), types.SimpleNamespace(**vars(np))
    if wide:
        numpy.float16 = numpy.float32 = wide
    function = plain_function(program, names | {"np": numpy})
    if function.__closure__:
        cells = (cell.cell_contents for cell in function.__closure__)
        cells = (wide or one.type if isinstance(one, dace.typeclass) else sizes.get(str(one), one) for one in cells)
        function = types.FunctionType(
            function.__code__, function.__globals__, closure=tuple(map(types.CellType, cells))
        )
    copies = {name: np.array(one, wide if wide and one.dtype != bool else None)[()] for name, one in arguments.items()}
    with np.errstate(all="ignore"):
        function(**copies)
    return {name: one for name, one in copies.items() if name in RESULTS}


def error_of(results, exact):
    """The root of the mean square, for each result."""
    return {name: float(np.sqrt(np.mean((widened(results[name]) - one) ** 2))) for name, one in exact.items()}
