"""What "auto" costs beside "native": at the sizes where it first takes residues, and on data that fails their guard."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.gpu_check import cublas
from benchmarks.gpu_check.recording import arch_of
from benchmarks.gpu_check.targets import AUTO, UNGUARDED, VARIANTS
from benchmarks.gpu_check.timing import compile_variant, figures
from sdfg_mma.arch.residues import residue_system
from sdfg_mma.arch.types import as_dtype
from sdfg_mma.runtime.clock import interleaved
from sdfg_mma.runtime.samples import Samples

NAMES = {f"residues_{name}": VARIANTS[f"{name}_RR"] for name in ("f64", "c128", "f32", "c64")}


def compile_all(name: str, device: str) -> list[Any]:
    """A rehearsal is too small for "auto"."""
    methods = "auto" if device == "gpu" else "int8", "native"
    return [compile_variant(NAMES[name], device, float32_method=one, float64_method=one) for one in methods]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    variant, on_gpu = NAMES[name], device == "gpu"
    dtype, runs = as_dtype(variant.dtype), dict(zip(("ours", "native"), compile_all(name, device), strict=True))
    side = arch_of(device).residue_sides.get(dtype.to_string(), 8192) if on_gpu else 24
    tiny = 2.0**-10 / math.sqrt(residue_system(dtype).most_squares)
    # A cube, a short K and a long one, which the model rates alike.
    shapes = (side,) * 3, (2 * side, 2 * side, 3 * side // 4), (side // 2, side // 2, 3 * side)
    cases = [*((AUTO, shape, 1.0) for shape in shapes[: 3 if on_gpu else 1]), (UNGUARDED, shapes[0], tiny)]
    for group, shape, scale in cases:
        samples = Samples(variant.problem(shape), __import__("cupy") if on_gpu else np, lambda a, by=scale: a * by)
        contenders = {key: [run.prepare(**operands) for operands in samples.sets] for key, run in runs.items()}
        for key, calls in contenders.items():
            assert samples.is_right(calls[0]), f"{key} is wrong at {shape}"
        if not on_gpu:
            yield {"shape": shape}
            continue
        contenders["cublas"] = [cublas.prepare(*operands.values()) for operands in samples.sets]
        yield {"group": group.name} | figures(shape, interleaved(contenders))
