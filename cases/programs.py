"""Programs that the GPU check runs too: at the top level, and inside users' kernels."""

import dace
import dace.libraries.blas
import numpy as np

from cases.oracle import arguments_for, check_call, plain_function

M, N, K, P = (dace.symbol(name) for name in "MNKP")
f16, bf16, f32 = dace.float16, dace.bfloat16, dace.float32
GPU, ON_DEVICE = dace.StorageType.GPU_Global, dace.ScheduleType.GPU_Device
PROGRAMS, ORACLES = {}, {}


def program(oracle=None):
    """Registers a program. Its oracle is the plain function unless another is given."""

    def register(function):
        PROGRAMS[function.__name__] = dace.program(function)
        ORACLES[function.__name__] = oracle
        return PROGRAMS[function.__name__]

    return register


@program()
def mm(A: f16[M, K], B: f16[K, N], C: f32[M, N]):
    C[:] = A @ B


@program()
def returned(A: bf16[M, K], B: bf16[K, N]):
    return A @ B


@program()
def sliced(A: f16[M + 3, K + 2], B: f16[K + 1, N + 3], C: f16[M + 2, N + 2]):
    C[1 : M + 1, 1 : N + 1] = A[3:, 1 : K + 1] @ B[1:, 3:]


@program()
def stepped(A: f16[2 * M, 2 * K], B: f16[K, 3 * N], C: f32[2 * M, 2 * N]):
    C[::2, ::2] = A[::2, ::2] @ B[:, ::3]


@program()
def fortran(
    A: dace.data.Array(f16, [M, K], strides=[1, M]), B: f16[K, N], C: dace.data.Array(f32, [M, N], strides=[1, M])
):
    C[:] = A @ B


@program(lambda A, B, C: np.copyto(C, 2 * A.T @ B + 0.5 * C))
def gemm(A: f16[K, M], B: f16[K, N], C: f32[M, N]):
    dace.libraries.blas.gemm(A, B, C, 2.0, 0.5, trans_a=True)


@program(lambda alpha, A, B, C: np.copyto(C, alpha * A @ B.T))
def gemm_at_run_time(alpha: f32, A: f16[M, K], B: f16[N, K], C: f16[M, N]):
    dace.libraries.blas.gemm(A, B, C, alpha, 0.0, trans_b=True)


@program()
def added_into_wider(A: f16[M, K], B: f16[K, N], C: f32[M, N]):
    C += A @ B


@program()
def in_place(A: f16[M, N], B: f16[N, N]):
    A[:] = A @ B


@program()
def looped(A: f16[P, M, K], B: f16[P, K, N], C: f32[P, M, N]):
    for p in range(P):
        C[p] = A[p] @ B[p]


@program()
def batched(A: f32[P, 1, M, K], B: f32[2, K, N]):
    return A @ B


@program()
def batched_halves(A: f16[P, M, K], B: f16[P, K, N], C: f32[P, M, N]):
    C[:] = A @ B


def _tiles_oracle(A, B, C, D, visits):
    C[:] = A @ B
    D += 2 * C
    visits[0] += -(-len(C) // 64) * -(-C.shape[1] // 64)


@program(_tiles_oracle)
def tiles(A: f16[M, K] @ GPU, B: f16[K, N] @ GPU, C: f32[M, N] @ GPU, D: f32[M, N] @ GPU, visits: f32[1] @ GPU):
    for i, j in dace.map[0:M:64, 0:N:64] @ ON_DEVICE:
        C[i : min(i + 64, M), j : min(j + 64, N)] = A[i : min(i + 64, M), :] @ B[:, j : min(j + 64, N)]
        visits[0] += 1
        D[i : min(i + 64, M), j : min(j + 64, N)] += 2 * C[i : min(i + 64, M), j : min(j + 64, N)]


@program(lambda A, B, C: np.copyto(C, C + A @ B))
def tiles_through_temporary(A: f16[M, K], B: f16[K, N], C: f32[M, N]):
    for i, j in dace.map[0:M:32, 0:N:64]:
        C[i : min(i + 32, M), j : min(j + 64, N)] += A[i : min(i + 32, M), :] @ B[:, j : min(j + 64, N)]


@program(lambda A, B, C: np.copyto(C, C + (A @ B).sum(axis=0)))
def summed_in_map(A: f16[P, 70, K], B: f16[P, K, 9], C: f32[70, 9]):
    for p in dace.map[0:P]:
        C += A[p] @ B[p]


def _branch_oracle(A, B, C, D, flags):
    chosen = flags + 1 > 1
    C[chosen] = (A @ B)[chosen]
    D[chosen] = (C[:, ::-1, ::-1] + 1)[chosen]


@program(_branch_oracle)
def branch_in_map(A: f16[P, 20, 24], B: f16[P, 24, 12], C: f32[P, 20, 12], D: f32[P, 20, 12], flags: f32[P]):
    for p in dace.map[0:P]:
        level = flags[p] + 1
        if level > 1:
            C[p] = A[p] @ B[p]
            for i, j in dace.map[0:20, 0:12]:
                D[p, i, j] = C[p, 19 - i, 11 - j] + 1


@program(lambda A, B, C: np.copyto(C, (A @ B) @ B))
def chain_in_map(A: f16[P, 20, 12], B: f16[12, 12], C: f32[P, 20, 12]):
    for p in dace.map[0:P]:
        C[p] = (A[p] @ B) @ B


def check_program(run, name, sizes, **overrides):
    own = PROGRAMS[name]
    check_call(run, ORACLES[name] or plain_function(own, sizes), arguments_for(own, sizes) | overrides)
