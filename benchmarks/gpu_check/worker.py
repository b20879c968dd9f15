"""Runs one job of the GPU check, and prints each of its results as a marked line of JSON."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import cases, fusion, recording, sweep, timing, triangles
from benchmarks.gpu_check.targets import VARIANTS

MARK, RECORDED, SWEPT = "RESULT ", "recorded_", "swept_"
COMPARISONS = {name: module for module in (fusion, triangles) for name in module.NAMES}


def run_job(part: str, name: str, device: str, folder: str) -> Iterable[dict[str, Any]]:
    if part == "build":
        return [{"kernels": len(_build(name, device).kernels)}]
    if part == "timing" and name in COMPARISONS:
        return COMPARISONS[name].measure(name, device)
    if part == "timing":
        return (timing.time_variant if device == "gpu" else timing.rehearse_variant)(VARIANTS[name])
    if part == "sweep":
        return sweep.sweep(name, device)
    if part == "recording":
        return [recording.record(Path(folder), device)]
    return [cases.check_case(name, device, large=device == "gpu" and part == "correctness")]


def _build(name: str, device: str) -> Any:
    if name in COMPARISONS:
        return COMPARISONS[name].compile_all(name, device)[0]
    if name.startswith(SWEPT):
        return sweep.compile_tiling(int(name.removeprefix(SWEPT)), device)
    if name.startswith(RECORDED):
        return recording.compile_recorded(name.removeprefix(RECORDED), recording.arch_of(device).name, device)
    return timing.compile_variant(VARIANTS[name], device) if name in VARIANTS else cases.compile_case(name, device)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SDFG_MMA_TUNING"] = f"{scratch}/tuning.json"  # the check is of the defaults
        for result in run_job(*sys.argv[1:]):
            print(MARK + json.dumps(result), flush=True)
