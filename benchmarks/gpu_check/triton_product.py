"""A plain Triton product, autotuned over three tiles."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from benchmarks.gpu_check.cublas import as_tensor

TILES = ((128, 256, 8, 3), (128, 128, 4, 4), (64, 64, 4, 5))  # rows, columns, warps and stages


@triton.jit
def product(A, B, Y, M, N, K, a_down, a_across, b_down, b_across, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles are numbered down the columns of bands of eight, for the sake of L2."""
    tile, per_band = tl.program_id(0), 8 * tl.cdiv(N, COLUMNS)
    band_start = tile // per_band * 8
    band_height = tl.minimum(8, tl.cdiv(M, ROWS) - band_start)
    rows = (band_start + tile % per_band % band_height) * ROWS + tl.arange(0, ROWS)
    columns = tile % per_band // band_height * COLUMNS + tl.arange(0, COLUMNS)
    depths = tl.arange(0, 64)
    a = A + (rows % M)[:, None] * a_down + depths[None, :] * a_across
    b = B + depths[:, None] * b_down + (columns % N)[None, :] * b_across
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, 64):
        inside = depths < K - start
        sums = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), sums)
        a, b = a + 64 * a_across, b + 64 * b_down
    present = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(Y + rows[:, None] * N + columns[None, :], sums.to(Y.dtype.element_ty), present)


@functools.cache
def _autotuned() -> Any:
    configs = [triton.Config({"ROWS": m, "COLUMNS": n}, num_warps=w, num_stages=s) for m, n, w, s in TILES]
    return triton.autotune(configs, key=["M", "N", "K"])(product)


def prepare(a: Any, b: Any, y: Any) -> Callable[[], Any]:
    """y = a @ b on CuPy arrays, for a row-major y."""
    a, b, y = map(as_tensor, (a, b, y))
    (m, k), n = a.shape, b.shape[1]
    launch = _autotuned()[lambda tile: (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"]),)]
    arguments = a, b, y, m, n, k, *a.stride(), *b.stride()
    return lambda: launch(*arguments)
