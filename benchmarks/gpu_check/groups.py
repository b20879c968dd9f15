"""Uneven groups in one launch, beside cuBLAS's batched product of even ones and beside a loop of cuBLAS calls."""

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.gpu_check import compile_whole, cublas
from benchmarks.gpu_check.targets import GROUPED
from benchmarks.gpu_check.timing import figures
from cases.grouped import by_offsets, uneven_offsets, values
from sdfg_mma.runtime.clock import Calls, interleaved

NAMES = ("grouped_bf16",)
_CHECKED = 61  # every so many columns


def compile_all(name: str, device: str) -> list[Any]:
    return [compile_whole(by_offsets("bfloat16"), device)]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    """The weights alone are several times as large as L2. A rehearsal checks our call at tiny sizes."""
    (run,), on_gpu = compile_all(name, device), device == "gpu"
    shape, groups = (GROUPED[0].shapes[0], GROUPED[0].count) if on_gpu else ((48, 24, 32), 6)
    rows, width, depth = shape
    offsets, dtype = uneven_offsets(rows, groups), np.dtype(ml_dtypes.bfloat16)
    on_host = values((rows, depth), dtype), values((groups, depth, width), dtype, 1), np.zeros((rows, width), dtype)
    x, w, y = map(_on_gpu, on_host) if on_gpu else on_host
    contenders: dict[str, Calls] = {"ours": [run.prepare(x, w, _on_gpu(offsets) if on_gpu else offsets, y)]}
    spans = [(e, slice(lo, hi)) for e, (lo, hi) in enumerate(itertools.pairwise(offsets)) if lo < hi]
    if on_gpu:
        calls = [cublas.prepare(x[span], w[e], y[span]) for e, span in spans]
        contenders["loop"] = [lambda: [call() for call in calls]]

    left, right = on_host[0].astype(np.float32), on_host[1][..., ::_CHECKED].astype(np.float32)
    expected = np.concatenate([left[span] @ right[e] for e, span in spans]).astype(dtype)
    for contender, (call,) in contenders.items():
        y.view(np.int16)[...] = -1
        call()
        found = y.view(np.int16).get().view(dtype) if on_gpu else y
        assert (found[:, ::_CHECKED] == expected).all(), f"{contender} is wrong"
    if not on_gpu:
        yield {"shape": shape}
        return
    even = x.reshape(groups, -1, depth), w, y.reshape(groups, -1, width)
    contenders["cublas"] = [cublas.prepare_batched(*even, adds=False)]
    yield {"group": GROUPED[0].name} | figures(shape, interleaved(contenders))


def _on_gpu(array: np.ndarray) -> Any:
    import cupy

    return cupy.asarray(array.view(f"i{array.itemsize}")).view(array.dtype)
