"""Every candidate tiling at the target shapes, beside the cost model's order: the data to tune its rates on."""

import functools
from collections.abc import Iterator
from typing import Any

import sdfg_mma
from benchmarks.gpu_check import compile_whole
from benchmarks.gpu_check.recording import arch_of
from benchmarks.gpu_check.targets import VARIANTS
from sdfg_mma.runtime.clock import interleaved
from sdfg_mma.runtime.samples import Problem
from sdfg_mma.runtime.tuning import Tuner

_SWEPT, _CANDIDATES = VARIANTS["bf16_RR"], 10
NAMES = ["x".join(map(str, shape)) for group in _SWEPT.groups for shape in group.shapes]


def _problem(name: str, device: str) -> Problem:
    m, n, k = map(int, name.split("x")) if device == "gpu" else (40, 24, 32)
    return _SWEPT.problem((m, n, k))


def _tuner(device: str) -> Tuner:
    """A rehearsal has no clock."""
    return Tuner(arch_of(device), device, interleaved if device == "gpu" else lambda all_: dict.fromkeys(all_, (0,)))


def _candidates(name: str, device: str) -> list[sdfg_mma.MmaTiling]:
    return _tuner(device).candidates(_problem(name, device))[: _CANDIDATES if device == "gpu" else 2]


@functools.cache
def tilings(device: str) -> list[sdfg_mma.MmaTiling]:
    """Those of all shapes, to be built side by side."""
    return list(dict.fromkeys(tiling for name in NAMES for tiling in _candidates(name, device)))


def compile_tiling(number: int, device: str) -> Any:
    graph = _problem(NAMES[0], device).graph()
    return compile_whole(graph, device, arch_of(device), tiling=tilings(device)[number])


def sweep(name: str, device: str) -> Iterator[dict[str, Any]]:
    candidates = _candidates(name, device)
    measured = _tuner(device).measure(_problem(name, device), candidates).seconds
    assert list(measured) == candidates, "a tiling gave a wrong result"
    for place, (tiling, seconds) in enumerate(measured.items(), 1):
        times = (
            {"ours_us": round(seconds * 1e6, 2), "over_fastest": round(seconds / min(measured.values()), 3)}
            if seconds
            else {}
        )
        yield {"model_rank": place, "tiling": str(tiling)} | times
