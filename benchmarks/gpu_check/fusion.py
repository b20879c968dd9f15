"""A fused layer and the chains of small matrices, beside what they replace."""

from collections.abc import Callable, Iterator
from typing import Any

import dace
import numpy as np

from benchmarks.gpu_check import compile_whole, cublas
from benchmarks.gpu_check.targets import CHAINS, LAYER, VARIANTS
from benchmarks.gpu_check.timing import compile_variant, figures
from cases.fused_programs import FUSED, M, N
from sdfg_mma.runtime.clock import Calls, interleaved

NAMES = {"fused_layer": "layer", "fused_chain_f32": "chain_float32", "fused_chain_f64": "chain_float64"}
_SETS = 3  # of the layer's operands, which together are far larger than L2
_CHECKED = 61  # every so many rows, or elements


@dace.program
def rest_of_layer(T: dace.float16[M, N], bias: dace.float16[N]):
    return np.maximum(T + bias, 0)


def compile_all(name: str, device: str) -> list[Any]:
    ours = compile_whole(FUSED[NAMES[name]], device)
    if name != "fused_layer":
        return [ours]
    return [ours, compile_variant(VARIANTS["f16_RC"], device), compile_whole(rest_of_layer, device)]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    """A rehearsal checks the same calls at tiny sizes, without cuBLAS and without a clock."""
    if device == "gpu":
        import cupy as library
    else:
        library = np
    runs = compile_all(name, device)
    if name == "fused_layer":
        shape = LAYER[0].shapes[0] if device == "gpu" else (40, 24, 32)
        contenders, group = _layer(library, shape, *runs), LAYER[0].name
    else:
        elements = CHAINS[0].count if device == "gpu" else 3
        contenders, group = _chain(library, elements, *runs), CHAINS[0].name
        shape = CHAINS[0].shapes[0]
    if device != "gpu":
        yield {"shape": shape}
        return
    found = figures(shape, interleaved(contenders))
    if name != "fused_layer":  # the copy was of R alone, and the chain moves Q, F and R twice
        found["bandwidth_over_copy"] = round(found["bandwidth_over_copy"] * (3 * 56 + 9) / 56, 3)
        del found["ours_tflops"]
    yield {"group": group} | found


def _in_turn(first: Callable[[], Any], second: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (first(), second())[1]


def _on_host(array: Any) -> np.ndarray:
    return np.asarray(array.get() if hasattr(array, "get") else array, np.float64)


def _check(name: str, found: Any, expected: np.ndarray, tolerance: float) -> None:
    error = np.abs(_on_host(found[::_CHECKED]) - expected).max()
    assert error <= tolerance * np.abs(expected).max(), f"{name} is wrong"


def _layer(library: Any, shape: tuple[int, ...], ours: Any, bare: Any, rest: Any) -> dict[str, Calls]:
    """Here "cublas" is stock DaCe at its best: cuBLAS and its two maps, but no transposed copy or allocation."""
    (m, n, k), rng = shape, np.random.default_rng(0)
    drawn = [(rng.standard_normal(sides) * k**-0.25).astype(np.float16) for sides in ((m, k), (n, k), n)]
    product = drawn[0][::_CHECKED].astype(float) @ drawn[1].T.astype(float)
    contenders: dict[str, list] = {"ours": [], "bare": []} | ({} if library is np else {"cublas": []})
    for _ in range(_SETS):
        (a, b, bias), t = map(library.array, drawn), library.empty((m, n), np.float16)
        contenders["ours"].append(ours.prepare(a, b, bias))
        contenders["bare"].append(bare.prepare(A=a, B=b.T, Y=t))
        contenders["bare"][-1]()
        _check("the bare product", t, product, 2**-10)
        maps = rest.prepare(t, bias)
        _check("the rest of the layer", maps(), np.maximum(product + drawn[2], 0), 2**-9)
        if library is not np:
            contenders["cublas"].append(_in_turn(cublas.prepare(a, b.T, t), maps))
            t[...] = 0
    for name in contenders.keys() - {"bare"}:
        _check(name, contenders[name][0](), np.maximum(product + drawn[2], 0), 2**-9)
    return dict(contenders)


def _chain(library: Any, count: int, ours: Any) -> dict[str, Calls]:
    dtype, rng = ours.sdfg.arrays["S"].dtype.as_numpy_dtype(), np.random.default_rng(0)
    drawn = [rng.standard_normal(sides, dtype) for sides in ((56, 56), (count, 56, 9), (count, 9, 9))]
    (s, q, f), r, t = map(library.array, drawn), *(library.empty((count, 56, 9), dtype) for _ in range(2))
    contenders: dict[str, Calls] = {"ours": [ours.prepare(s, q, f, r)]}
    if library is not np:
        first, second = cublas.prepare_batched(s, q, t, adds=False), cublas.prepare_batched(t, f, r, adds=True)
        contenders["cublas"] = [_in_turn(first, second)]
    expected = 1 + drawn[0].astype(float) @ drawn[1][::_CHECKED] @ drawn[2][::_CHECKED]
    for name, (call,) in contenders.items():
        r[...] = 1
        call()
        _check(name, r, expected, 16 * np.finfo(dtype).eps)
    if library is not np:
        runtime = library.cuda.runtime
        contenders["copy"] = [lambda: runtime.memcpyAsync(t.data.ptr, q.data.ptr, q.nbytes, runtime.memcpyDefault, 0)]
    return contenders
