"""trmm and symv, beside our own product and cuBLAS's of the whole matrix."""

from collections.abc import Iterator
from typing import Any

import dace
import numpy as np

import sdfg_mma
from benchmarks.gpu_check import compile_whole, cublas
from benchmarks.gpu_check.targets import SYMV, TRMM, VARIANTS
from benchmarks.gpu_check.timing import compile_variant, figures
from sdfg_mma.arch.types import as_dtype
from sdfg_mma.runtime.clock import interleaved
from sdfg_mma.runtime.samples import Samples

NAMES = {
    "trmm_bf16": (TRMM, VARIANTS["bf16_RR"]),
    "trmm_f32": (TRMM, VARIANTS["f32_RR"]),
    "trmm_f64": (TRMM, VARIANTS["f64_RR"]),
    "symv_f32": (SYMV, VARIANTS["f32_matrix_vector"]),
}
M, N = dace.symbol("M"), dace.symbol("N")


def compile_all(name: str, device: str) -> list[Any]:
    group, variant = NAMES[name]
    dtype = as_dtype(variant.dtype)

    @dace.program
    def triangular(A: dtype[M, M], B: dtype[M, N], Y: dtype[M, N]):
        sdfg_mma.trmm(A, B, Y, lower=True)

    @dace.program
    def symmetric(A: dtype[M, M], B: dtype[M, 1], Y: dtype[M, 1]):
        sdfg_mma.symv(A, B[:, 0], Y[:, 0], lower=True)

    return [
        compile_whole(triangular if group == TRMM else symmetric, device),
        compile_variant(variant, device),
    ]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    """A rehearsal checks the same calls at a tiny size, without cuBLAS and without a clock."""
    if device == "gpu":
        import cupy as library
    else:
        library = np
    group, variant = NAMES[name]
    shape = group.shapes[0] if device == "gpu" else tuple(min(side, 40) for side in group.shapes[0])
    samples = Samples(variant.problem(shape), library, np.tril if group == TRMM else _mirrored)
    runs = dict(zip(("ours", "bare"), compile_all(name, device), strict=True))
    contenders = {key: [run.prepare(**operands) for operands in samples.sets] for key, run in runs.items()}
    if device == "gpu":
        contenders["cublas"] = [cublas.prepare(*operands.values()) for operands in samples.sets]
    for key, calls in contenders.items():
        assert samples.is_right(calls[0]), f"{key} is wrong"
    if device != "gpu":
        yield {"shape": shape}
        return
    found = figures(shape, interleaved(contenders))
    del found["ours_tflops"]  # it counts the whole matrix
    yield {"group": group.name} | found


def _mirrored(matrix: np.ndarray) -> np.ndarray:
    return np.tril(matrix) + np.tril(matrix, -1).T
