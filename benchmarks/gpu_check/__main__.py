"""Correctness on hardware, compute-sanitizer, recordings for the emulator, timings, and a sweep of tilings."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import ROOT, cases, page, recording, sweep
from benchmarks.gpu_check.targets import VARIANTS
from benchmarks.gpu_check.worker import COMPARISONS, MARK, RECORDED, SWEPT
from sdfg_mma import MmaError, toolchain
from sdfg_mma.arch.gpus import present_compute_capability

PARTS = ("correctness", "sanitizer", "recording", "timing", "sweep")
_TIMED = ("timing", "sweep")  # these need the card to themselves
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_SANITIZED = (
    "direct",
    "pipelined",
    "specialized",
    "specialized_cluster_2x2",
    "ping_pong_in_parts",
    "float32",
    "vector_along_k",
    "tiles_through_temporary",
    "several",
    "picked",
    "trmm_float16",
    "symv_float32",
)
_BUILD_SECONDS = 600


class Check:
    """Gives each job a process of its own, so that a hung kernel costs one time-out. Logs results as they come."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.failures = arguments, 0
        self.device = "emulator" if arguments.rehearse else "gpu"
        self._context = {"card": "emulator" if arguments.rehearse else _card(), "commit": arguments.commit or _commit()}
        self._lock, self._timings = threading.Lock(), list[page.Result]()
        arguments.out.mkdir(parents=True, exist_ok=True)

    def run(self) -> None:
        jobs = {part: self._names(part) for part in PARTS if part in self.arguments.parts}
        builds = {name: None for part, names in jobs.items() if part not in ("recording", "sweep") for name in names}
        if jobs.get("recording"):
            builds |= {f"{RECORDED}{name}": None for name in recording.recorded_names(self.device)}
        if jobs.get("sweep"):
            builds |= {f"{SWEPT}{number}": None for number in range(len(sweep.tilings(self.device)))}
        self._in_parallel([("build", name, None) for name in builds])
        for part, names in jobs.items():
            tools = _SANITIZERS if part == "sanitizer" and self.device == "gpu" else (None,)
            self._in_parallel([(part, name, tool) for name in names for tool in tools], 1 if part in _TIMED else None)
            if part == "timing" and self._timings:
                self._write_page()

    def _write_page(self) -> None:
        """Only a run that has passed all correctness checks replaces the manual's figures."""
        manual = ROOT / "docs" / "performance.md"
        page.write_page(self._timings, manual, self.arguments.out)
        if not self.failures and not self.arguments.only and "correctness" in self.arguments.parts:
            page.write_page(self._timings, manual, manual.parent)

    def _names(self, part: str) -> list[str]:
        everything = [*cases.ANYWHERE, *(cases.ONLY_ON_A_GPU if self.device == "gpu" else ())]
        parts = {"correctness": everything, "sanitizer": _SANITIZED, "recording": ["all"]}
        parts |= {"timing": [*VARIANTS, *COMPARISONS], "sweep": sweep.NAMES}
        names = [name for name in parts[part] if self.device != "gpu" or cases.runs_on_present_gpu(name)]
        if self.device == "gpu" and "fp8_RC" in names and importlib.util.find_spec("torch") is None:
            print("fp8_RC is not timed: cuBLAS's fp8 product is reached through torch, which is not installed")
            names.remove("fp8_RC")
        return [name for name in names if not self.arguments.only or name in self.arguments.only]

    def _in_parallel(self, jobs: list[tuple[str, str, str | None]], workers: int | None = None) -> None:
        with ThreadPoolExecutor(workers or os.cpu_count()) as pool:
            list(pool.map(lambda job: self._run_job(*job), jobs))

    def _run_job(self, part: str, name: str, sanitizer: str | None) -> None:
        command = [
            sys.executable,
            "-m",
            "benchmarks.gpu_check.worker",
            part,
            name,
            self.device,
            str(self.arguments.out),
        ]
        job = {"part": part, "name": name} | ({"tool": sanitizer} if sanitizer else {})
        limit = _BUILD_SECONDS if part == "build" else self.arguments.timeout
        try:
            if sanitizer:
                command = [
                    str(toolchain.find_tool("compute-sanitizer")),
                    "--tool",
                    sanitizer,
                    "--error-exitcode",
                    "9",
                    *command,
                ]
        except MmaError as missing:
            return self._log(job | {"passed": False, "output": str(missing)})
        started, output = time.monotonic(), []
        with subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
        ) as process:
            watchdog = threading.Timer(limit, os.killpg, (process.pid, 9))
            watchdog.start()
            for line in process.stdout or ():
                if line.startswith(MARK) and not sanitizer:
                    self._log(job | {"passed": True} | json.loads(line.removeprefix(MARK)))
                output.append(line)
            watchdog.cancel()
        if process.returncode:
            timed_out = f"timed out after {limit} s\n" if time.monotonic() - started >= limit else ""
            self._log(job | {"passed": False, "output": timed_out + "".join(output)[-1500:]})
        elif sanitizer:
            self._log(job | {"passed": True})

    def _log(self, result: dict[str, Any]) -> None:
        with self._lock, (self.arguments.out / "results.jsonl").open("a") as file:
            self.failures += not result["passed"]
            file.write(json.dumps(self._context | result) + "\n")
            if "speed_over_cublas" in result:
                self._timings.append(self._context | result)
            if result["part"] != "build" or not result["passed"]:
                details = " ".join(
                    f"{key}={value}" for key, value in result.items() if key not in ("part", "name", "passed")
                )
                print("ok    " if result["passed"] else "FAILED", result["part"], result["name"], details, flush=True)


def _card() -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())


def _commit() -> str:
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-1], help="by default, all but the sweep")
    names = [*cases.ANYWHERE, *cases.ONLY_ON_A_GPU, *VARIANTS, *COMPARISONS, *sweep.NAMES, "all"]
    parser.add_argument(
        "--only", nargs="+", choices=names, metavar="NAME", help=f"run only these of: {', '.join(names)}"
    )
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default=ROOT / "gpu-results")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each kernel's process")
    parser.add_argument("--commit", help="what to record as the commit, in a copy without git")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the emulator, and no timings")
    arguments = parser.parse_args()
    if not arguments.rehearse and present_compute_capability() is None:
        parser.exit(2, "No GPU was found. --rehearse runs the check on the emulator.\n")
    started, check = time.monotonic(), Check(arguments)
    check.run()
    print(f"{check.failures} failures in {time.monotonic() - started:.0f} s; results are in {arguments.out}")
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main())
