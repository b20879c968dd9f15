"""Runs one job of the GPU check, and prints each of its results as a marked line of JSON."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import (
    attention,
    correctness,
    fusion,
    groups,
    guests,
    programs,
    recording,
    residues,
    spellings,
    sweep,
    timing,
    triangles,
)
from benchmarks.gpu_check.targets import VARIANTS

MARK, RECORDED, SWEPT = "RESULT ", "recorded_", "swept_"
COMPARISONS = {
    name: module
    for module in (fusion, programs, groups, triangles, spellings, attention, residues)
    for name in module.NAMES
}


def run_job(part: str, name: str, device: str, folder: str) -> Iterable[dict[str, Any]]:
    if part == "build":
        _build(name, device)
        return []
    if part == "timing" and name in COMPARISONS:
        return COMPARISONS[name].measure(name, device)
    if part == "timing":
        return (timing.time_variant if device == "gpu" else timing.rehearse_variant)(VARIANTS[name])
    if part == "sweep":
        return sweep.sweep(name, device)
    if part == "recording":
        return [recording.record(Path(folder), device)]
    if name in guests.GROUPS:
        return [guests.check_group(name)]
    return [correctness.check_case(name, device, large=device == "gpu" and part == "correctness")]


def _build(name: str, device: str) -> None:
    """Every kernel, so that no compiler holds up the jobs that have the card to themselves."""
    if name in COMPARISONS:
        COMPARISONS[name].compile_all(name, device)
    elif name.startswith(SWEPT):
        sweep.compile_tiling(int(name.removeprefix(SWEPT)), device)
    elif name.startswith(RECORDED):
        recording.compile_recorded(name.removeprefix(RECORDED), recording.arch_of(device).name, device)
    else:
        timing.compile_variant(VARIANTS[name], device)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SDFG_MMA_TUNING"] = f"{scratch}/tuning.json"  # the check is of the defaults
        for result in run_job(*sys.argv[1:]):
            print(MARK + json.dumps(result), flush=True)
