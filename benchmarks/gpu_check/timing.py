"""Our speed beside cuBLAS's and Triton's, in one run: interleaved, on random data, with buffers rotated past L2."""

import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.gpu_check import compile_whole, cublas, has_torch_for_gpus
from benchmarks.gpu_check.targets import Shape, Variant
from sdfg_mma.runtime.clock import Calls, interleaved
from sdfg_mma.runtime.samples import Samples


def compile_variant(variant: Variant, device: str, **options: Any) -> Any:
    graph = variant.problem(variant.groups[0].shapes[0]).graph(variant.constant)
    return compile_whole(graph, device, variant.arch, precision=variant.precision, **options)


def time_variant(variant: Variant) -> Iterator[dict[str, Any]]:
    import cupy

    run = compile_variant(variant, "gpu")
    for group in variant.groups:
        for shape in group.shapes:
            samples = Samples(variant.problem(shape), cupy)
            contenders = _contenders(variant, run, samples)
            wrong = [name for name, calls in contenders.items() if not samples.is_right(calls[0])]
            assert "ours" not in wrong, f"ours is wrong at {shape}"
            if variant.constant:
                contenders["copy"] = _copies(cupy, samples)
            host = {"host_us": round(_host_seconds(cupy, contenders["ours"][0]) * 1e6, 1)}
            yield {"group": group.name} | figures(shape, interleaved(contenders)) | host | {"wrong": " ".join(wrong)}


def rehearse_variant(variant: Variant) -> Iterator[dict[str, Any]]:
    """The same operands, calls and check on the emulator, with no clock."""
    shape = 1 if "M" in variant.constant else 40, 1 if "N" in variant.constant else 24, 32
    samples = Samples(variant.problem(shape), np)
    assert samples.is_right(compile_variant(variant, "emulator").prepare(**samples.sets[0]))
    yield {"shape": shape}


def figures(shape: Shape, seconds: dict[str, list[float]]) -> dict[str, Any]:
    found = ratios(seconds)
    return {
        "shape": shape,
        "ours_tflops": round(2 * np.prod(shape) / statistics.median(seconds["ours"]) / 1e12, 1),
    } | found


def ratios(seconds: dict[str, list[float]]) -> dict[str, Any]:
    """Medians and their ratios. The spread is the widest range of any contender's rounds, over its median."""
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ours, found = medians["ours"], {f"{name}_us": round(median * 1e6, 2) for name, median in medians.items()}
    for name, median in medians.items():
        if name == "copy":  # which moves its bytes twice
            found["bandwidth_over_copy"] = round(median / 2 / ours, 3)
        elif name != "ours":
            found[f"speed_over_{name}"] = round(median / ours, 3)
    spread = max((max(times) - min(times)) / medians[name] for name, times in seconds.items())
    return {"spread": round(spread, 3)} | found


def _contenders(variant: Variant, run: Any, samples: Samples) -> dict[str, Calls]:
    contenders = {
        "ours": [run.prepare(**operands) for operands in samples.sets],
        "cublas": [cublas.prepare(*operands.values(), variant.precision) for operands in samples.sets],
    }
    if variant.precision == "full" and (handle := cublas.emulating_handle(samples.sets[0]["A"].dtype)):
        contenders["emulated"] = [cublas.prepare(*operands.values(), handle=handle) for operands in samples.sets]
    if variant.dtype in ("bf16", "f16") and importlib.util.find_spec("triton") and has_torch_for_gpus():
        from benchmarks.gpu_check import triton_product

        contenders["triton"] = [triton_product.prepare(*operands.values()) for operands in samples.sets]
    return dict(contenders)


def _copies(cupy: Any, samples: Samples) -> Calls:
    """Of each set's largest operand into the next set's."""
    runtime, largest = cupy.cuda.runtime, [max(one.values(), key=lambda array: array.size) for one in samples.sets]

    def copy(source: Any, target: Any) -> Callable[[], None]:
        return lambda: runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, 0)

    return [copy(*pair) for pair in itertools.pairwise([*largest, largest[0]])]


def _host_seconds(cupy: Any, call: Callable[[], Any]) -> float:
    times = []
    for _ in range(21):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    cupy.cuda.Device().synchronize()
    return statistics.median(times)
