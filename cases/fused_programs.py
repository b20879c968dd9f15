"""Programs whose neighbours move into their products. The GPU check runs them too."""

import dace
import numpy as np

from cases.oracle import arguments_for, check_call, plain_function

M, N, K, E, P = (dace.symbol(name) for name in "MNKEP")
f16, f32, f64, i32 = dace.float16, dace.float32, dace.float64, dace.int32
FUSED = {}


def program(function):
    FUSED[function.__name__] = dace.program(function)
    return FUSED[function.__name__]


@program
def layer(A: f16[M, K], B: f16[N, K], bias: f16[N]):
    return np.maximum(A @ B.T + bias, 0)


@program
def scaled(alpha: f64, beta: f64, A: f64[M, K], B: f64[K, N], C: f64[M, N]):
    C[:] = alpha * A @ B + beta * C


@program
def mlp(X: f16[136, 64], W: f16[64, 192], bias: f16[192], V: f16[192, 64]):
    h = X @ W + bias
    return (0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))) @ V + X


@program
def several(A: f16[M, K], B: f16[K, N], R: f16[M, N], rows: f32[M, 1], C: f16[M, N], D: f32[M, N], G: dace.int8[M, N]):
    C[:] = A @ B + R
    D[:] = C * rows + D
    G[:] = np.sign(C).astype(np.int8) + G


def _element_chain(name, dtype):
    def function(S: dtype[56, 56], Q: dtype[E, 56, 9], F: dtype[E, 9, 9], R: dtype[E, 56, 9]):
        for e in dace.map[0:E]:
            R[e] += S @ Q[e] @ F[e]

    function.__name__ = function.__qualname__ = name
    program(function)


_element_chain("chain_float32", f32)
_element_chain("chain_float64", f64)


@program
def picked(S: f32[56, 56], Q: f32[P, 56, 9], F: f32[E, 9, 9], R: f32[E, 56, 9], idx: i32[E]):
    for e in dace.map[0:E]:
        R[e] += S @ Q[idx[e]] @ F[e]


@program
def heads(Q: f16[P, M, 2, K], Keys: f16[P, N, 2, K]):
    return np.einsum("bqhd,bkhd->bhqk", Q, Keys)


S, D, F = (dace.symbol(name) for name in "SDF")


@dace.program
def swiglu(X: f16[S, D], Wg: f16[F, D], Wu: f16[F, D], Wd: f16[D, F], Y: f16[S, D]):
    gate = X @ Wg.T
    hidden = gate / (1 + np.exp(-gate)) * (X @ Wu.T)
    Y[:] = X + hidden @ Wd.T


def check_fused(run, source, sizes, tolerance=0, scale=1):
    """Returns the arguments."""
    arguments = arguments_for(source, sizes, scale)
    if "idx" in arguments:
        arguments["idx"][:] = np.random.default_rng(1).integers(0, sizes["P"], len(arguments["idx"]))
    plain = plain_function(source, sizes)

    def oracle(**given):
        return plain(**given | {name: given[name].astype(int) for name in given.keys() & {"idx"}})

    check_call(run, oracle, arguments, tolerance)
    return arguments
