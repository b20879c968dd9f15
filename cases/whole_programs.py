"""Whole programs as users write them, each with a small size for the emulator and a realistic one."""

import types
from typing import Any, NamedTuple

import dace
import numpy as np

from cases.oracle import plain_function

f16, f32, f64, c128 = dace.float16, dace.float32, dace.float64, dace.complex128
M, N, K, E, T, NB, NO, NV, P = map(dace.symbol, ("M", "N", "K", "E", "T", "NB", "NO", "NV", "P"))
B, H, S, D, F, C, W, G = map(dace.symbol, ("B", "H", "S", "D", "F", "C", "W", "G"))

# ---- simulation


@dace.program
def lu_update(A: f64[N, N]):
    """The trailing updates of a right-looking blocked LU, in panels of NB."""
    for k in range(1, N // NB):
        A[k * NB :, k * NB :] -= A[k * NB :, (k - 1) * NB : k * NB] @ A[(k - 1) * NB : k * NB, k * NB :]


@dace.program
def cholesky_update(A: f64[N, N]):
    """The trailing updates (syrk) of a blocked Cholesky."""
    for k in range(1, N // NB):
        A[k * NB :, k * NB :] -= A[k * NB :, (k - 1) * NB : k * NB] @ A[k * NB :, (k - 1) * NB : k * NB].T


@dace.program
def sem_laplace(Dm: f64[8, 8], u: f64[E, 8, 8, 8], g: f64[E, 3, 8, 8, 8], w: f64[E, 8, 8, 8]):
    """Nekbone's Ax at order 7, with a diagonal metric."""
    ur = np.einsum("il,eljk->eijk", Dm, u) * g[:, 0]
    us = np.einsum("jl,eilk->eijk", Dm, u) * g[:, 1]
    ut = np.einsum("kl,eijl->eijk", Dm, u) * g[:, 2]
    w[:] = np.einsum("li,eljk->eijk", Dm, ur) + np.einsum("lj,eilk->eijk", Dm, us) + np.einsum("lk,eijl->eijk", Dm, ut)


@dace.program
def dg_volume(Kx: f64[3, 35, 35], Q: f64[E, 35, 9], star: f64[E, 3, 9, 9], R: f64[E, 35, 9]):
    """SeisSol's volume kernel."""
    for e in dace.map[0:E]:
        for d in range(3):
            R[e] += Kx[d] @ Q[e] @ star[e, d]


def dg_volume_in_arrays(Kx, Q, star, R):
    for d in range(3):
        R += Kx[d] @ Q @ star[:, d]


@dace.program
def ccsd(t2: f64[NO, NO, NV, NV], vvvv: f64[NV, NV, NV, NV], ovvo: f64[NO, NV, NV, NO], r2: f64[NO, NO, NV, NV]):
    """The ladder term and a ring term."""
    r2 += 0.5 * np.einsum("ijef,abef->ijab", t2, vvvv)
    r2 += np.einsum("imae,mbej->ijab", t2, ovvo)


@dace.program
def lindblad(Hm: c128[N, N], rho: c128[N, N]):
    """Euler steps of the von Neumann equation."""
    for _step in range(T):
        rho[:] = rho - 0.01j * (Hm @ rho - rho @ Hm)


@dace.program
def cg(A: f64[N, N], b: f64[N], x: f64[N]):
    r = b - A @ x
    p = np.copy(r)
    rs = np.dot(r, r)
    for _step in range(T):
        Ap = A @ p
        alpha = rs / np.dot(p, Ap)
        x += alpha * p
        r -= alpha * Ap
        rs2 = np.dot(r, r)
        p[:] = r + (rs2 / rs) * p
        rs = rs2


@dace.program
def gram(X: f64[M, N], Gm: f64[N, N]):
    """CholeskyQR's tall and skinny product."""
    Gm[:] = X.T @ X


@dace.program
def kmeans_distance(X: f32[M, K], Cn: f32[N, K], best: f32[M]):
    d = np.sum(Cn * Cn, axis=1) - 2 * (X @ Cn.T)
    best[:] = np.min(d, axis=1)


# ---- machine learning


@dace.program
def qkv(X: f16[S, D], Wq: f16[D, D], Wk: f16[D, D], Wv: f16[D, D], Q: f16[S, D], Kk: f16[S, D], V: f16[S, D]):
    Q[:] = X @ Wq.T
    Kk[:] = X @ Wk.T
    V[:] = X @ Wv.T


@dace.program
def attention(Q: f16[B, H, S, D], Kk: f16[B, H, S, D], V: f16[B, H, S, D], Out: f16[B, H, S, D]):
    s = (Q @ np.transpose(Kk, (0, 1, 3, 2))).astype(np.float32) * np.float32(0.125)
    m = np.max(s, axis=3)
    p = np.exp(s - m[:, :, :, None])
    z = np.sum(p, axis=3)
    Out[:] = (p / z[:, :, :, None]).astype(np.float16) @ V


@dace.program
def swiglu(X: f16[S, D], Wg: f16[F, D], Wu: f16[F, D], Wd: f16[D, F], Y: f16[S, D]):
    g = X @ Wg.T
    h = g / (1 + np.exp(-g)) * (X @ Wu.T)
    Y[:] = X + h @ Wd.T


@dace.program
def rmsnorm_linear(X: f16[S, D], gamma: f16[D], Wm: f16[F, D], Y: f16[S, F]):
    x = X.astype(np.float32)
    ms = np.sum(x * x, axis=1) / D
    n = (x / np.sqrt(ms[:, None] + 1e-5)).astype(np.float16) * gamma
    Y[:] = n @ Wm.T


@dace.program
def gelu_mlp(X: f16[B, S, D], W1: f16[F, D], b1: f16[F], W2: f16[D, F], b2: f16[D], Y: f16[B, S, D]):
    h = (X @ W1.T + b1).astype(np.float32)
    a = (0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))).astype(np.float16)
    Y[:] = X + a @ W2.T + b2


@dace.program
def conv3x3(X: f16[B, H + 2, W + 2, C], Wt: f16[3, 3, C, F], Y: f32[B, H, W, F]):
    """A convolution as nine shifted products."""
    Y[:] = 0
    for r in range(3):
        for s in range(3):
            Y += X[:, r : r + H, s : s + W, :] @ Wt[r, s]


@dace.program
def conv3x3_map(X: f32[B, H + 2, W + 2, C], Wt: f32[3, 3, C, F], Y: f32[B, H, W, F]):
    """A convolution as a contraction."""
    Y[:] = 0
    for b, h, w, f, r, s, c in dace.map[0:B, 0:H, 0:W, 0:F, 0:3, 0:3, 0:C]:
        Y[b, h, w, f] += X[b, h + r, w + s, c] * Wt[r, s, c, f]


@dace.program
def linear_backward(X: f16[S, D], Wm: f16[F, D], Y: f16[S, F], dY: f16[S, F], dX: f16[S, D], dW: f32[F, D], db: f32[F]):
    dZ = np.where(Y > 0, dY, np.float16(0))
    dX[:] = dZ @ Wm
    dW += dZ.T @ X
    db += np.sum(dZ.astype(np.float32), axis=0)


@dace.program
def moe_grouped(X: f16[S, D], We: f16[E, D, F], start: dace.int32[E + 1], Y: f16[S, F]):
    """Tokens are sorted by expert; expert e has rows start[e] to start[e + 1]."""
    for e in range(E):
        lo = start[e]
        hi = start[e + 1]
        Y[lo:hi] = X[lo:hi] @ We[e]


@dace.program
def moe_blocks(X: f16[G, 128, D], We: f16[E, D, F], expert: dace.int32[G], Y: f16[G, 128, F]):
    """Blocks of 128 tokens, each with its expert."""
    for g in dace.map[0:G]:
        Y[g] = X[g] @ We[expert[g]]


@dace.program
def w8a16(X: f16[S, D], Wq: dace.int8[F, D], scale: f16[F], Y: f16[S, F]):
    """Weight-only quantization while decoding."""
    Y[:] = X @ (Wq.astype(np.float16) * scale[:, None]).T


@dace.program
def lora(X: f16[S, D], Wm: f16[F, D], La: f16[16, D], Lb: f16[F, 16], Y: f16[S, F]):
    Y[:] = X @ Wm.T + (X @ La.T) @ Lb.T


# ---- bound by memory alone


@dace.program
def lone_map(X: f32[S, D], Y: f32[S, D]):
    Y[:] = np.maximum(X * 2 + 1, 0)


@dace.program
def row_sums(X: f32[S, D], y: f32[S]):
    y[:] = np.sum(X, axis=1)


@dace.program
def column_sums(X: f32[S, D], y: f32[D]):
    y[:] = np.sum(X, axis=0)


@dace.program
def whole_sum(X: f32[S, D], y: f32[1]):
    y[0] = np.sum(X)


class Case(NamedTuple):
    program: Any
    small: dict[str, int]
    large: dict[str, int]
    in_arrays: Any = None  # the same work for a library of arrays, where the text goes element by element

    def function(self, sizes, library=np):
        """The text, with another library in the place of NumPy."""
        text = self.in_arrays or self.program
        plain = plain_function(text, sizes) if hasattr(text, "f") else text
        return types.FunctionType(plain.__code__, plain.__globals__ | {"np": library})

    def arguments(self, sizes):
        """Random arrays by name, scaled so that nothing overflows."""
        rng, arrays = np.random.default_rng(0), {}
        for name, desc in self.program.f.__annotations__.items():
            shape = tuple(int(dace.symbolic.evaluate(side, sizes)) for side in desc.shape)
            arrays[name] = _values(name, shape, desc.dtype.as_numpy_dtype(), sizes, rng)
        if self.program is cg:
            arrays["A"] = (arrays["A"] + arrays["A"].T) / 2 + 2 * np.eye(sizes["N"])
        elif self.program in (lu_update, cholesky_update):
            arrays["A"] *= 0.1
        return arrays


def _values(name, shape, dtype, sizes, rng):
    if name == "start":
        return np.array([0, *np.sort(rng.integers(0, sizes["S"], shape[0] - 2)), sizes["S"]], dtype)
    if dtype.kind == "i":
        return rng.integers(*((0, sizes["E"]) if name == "expert" else (-8, 8)), shape, dtype)
    values = rng.standard_normal(shape, np.float32)
    values = values + 1j * rng.standard_normal(shape, np.float32) if dtype.kind == "c" else values
    return (values if name in ("X", "Q", "Kk", "V", "dY", "gamma") else values * shape[-1] ** -0.5).astype(dtype)


def without_halves(arrays):
    """For a reference that rounds less than what it judges."""
    return {name: one.astype(np.float32) if one.dtype == np.float16 else one for name, one in arrays.items()}


def largest_error(found, expected):
    """Over all arrays, each against its largest element, in units of its type's precision."""
    errors = []
    for name, wanted in expected.items():
        if wanted.dtype.kind != "i":
            gap = abs(found[name].astype(wanted.dtype) - wanted).max() / (abs(wanted).max() or 1)
            errors.append(float(gap) / np.finfo(found[name].dtype).eps)
    return float(np.max(errors))


_PROGRAMS = (
    Case(lu_update, {"N": 96, "NB": 32}, {"N": 16384, "NB": 512}),
    Case(cholesky_update, {"N": 96, "NB": 32}, {"N": 16384, "NB": 512}),
    Case(sem_laplace, {"E": 4}, {"E": 32768}),
    Case(dg_volume, {"E": 5}, {"E": 100000}, dg_volume_in_arrays),
    Case(ccsd, {"NO": 4, "NV": 10}, {"NO": 24, "NV": 128}),
    Case(lindblad, {"N": 40, "T": 2}, {"N": 2048, "T": 10}),
    Case(cg, {"N": 96, "T": 3}, {"N": 8192, "T": 20}),
    Case(gram, {"M": 200, "N": 48}, {"M": 262144, "N": 512}),
    Case(kmeans_distance, {"M": 96, "N": 48, "K": 32}, {"M": 262144, "N": 1024, "K": 128}),
    Case(qkv, {"S": 64, "D": 64}, {"S": 4096, "D": 4096}),
    Case(attention, {"B": 1, "H": 2, "S": 64, "D": 32}, {"B": 4, "H": 32, "S": 2048, "D": 64}),
    Case(swiglu, {"S": 64, "D": 64, "F": 128}, {"S": 4096, "D": 4096, "F": 14336}),
    Case(rmsnorm_linear, {"S": 64, "D": 64, "F": 64}, {"S": 4096, "D": 4096, "F": 4096}),
    Case(gelu_mlp, {"B": 2, "S": 32, "D": 64, "F": 128}, {"B": 16, "S": 1024, "D": 768, "F": 3072}),
    Case(conv3x3, {"B": 2, "H": 6, "W": 6, "C": 16, "F": 16}, {"B": 64, "H": 56, "W": 56, "C": 64, "F": 64}),
    Case(conv3x3_map, {"B": 1, "H": 6, "W": 6, "C": 8, "F": 8}, {"B": 64, "H": 56, "W": 56, "C": 64, "F": 64}, conv3x3),
    Case(linear_backward, {"S": 64, "D": 64, "F": 64}, {"S": 8192, "D": 4096, "F": 4096}),
    Case(moe_grouped, {"S": 96, "D": 32, "F": 32, "E": 4}, {"S": 8192, "D": 2048, "F": 1408, "E": 64}),
    Case(moe_blocks, {"G": 3, "D": 32, "F": 32, "E": 2}, {"G": 128, "D": 2048, "F": 1408, "E": 64}),
    Case(w8a16, {"S": 16, "D": 64, "F": 64}, {"S": 16, "D": 8192, "F": 8192}),
    Case(lora, {"S": 64, "D": 64, "F": 64}, {"S": 4096, "D": 4096, "F": 4096}),
)
WHOLE = {case.program.f.__name__: case for case in _PROGRAMS}
LONE = {
    program.f.__name__: Case(program, {"S": 33, "D": 72}, {"S": 16384, "D": 8192})
    for program in (lone_map, row_sums, column_sums, whole_sum)
}
