"""Running the GPU check's jobs. Each has a process of its own, so that a hung kernel costs one time-out."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_check import ROOT, page
from benchmarks.gpu_check.page import Result
from benchmarks.gpu_check.schedule import Job, Stage
from benchmarks.gpu_check.worker import MARK
from sdfg_mma import MmaError, toolchain

_MANUAL = ROOT / "docs" / "performance.md"
_BUILD_SECONDS = 600
_CORES = len(os.sched_getaffinity(0))
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")  # there is a job for each core


class Runner:
    """Stores each result as it comes. `context` names the card and the commit."""

    def __init__(self, device: str, out: Path, context: Result, timeout: float, *, resume: bool) -> None:
        self._device, self._out, self._context, self._timeout = device, out, context, timeout
        self._lock, self._running, self._is_stopped = threading.RLock(), set[subprocess.Popen](), False
        self._started, self._file = time.monotonic(), out / "results.jsonl"
        out.mkdir(parents=True, exist_ok=True)
        earlier = self._stored() if resume else []
        self.passed = {_job_of(result) for result in earlier if result.get("finished")}
        self.failed = set[Job]()
        timings = (result for result in earlier if "speed_over_cublas" in result and _job_of(result) in self.passed)
        self._timings = {_row_of(result): result for result in timings}

    def run(self, stages: list[Stage]) -> None:
        with ThreadPoolExecutor(max(1, _CORES - 2)) as builders:
            builds: list[list[Future]] = []
            for number, stage in enumerate(stages):
                for ahead in stages[len(builds) : number + 2]:
                    needed = ahead.builds if set(ahead.jobs) - self.passed else []
                    builds.append([builders.submit(self._run_job, job) for job in needed])
                for build in builds[number]:
                    build.result()
                with ThreadPoolExecutor(1 if stage.is_timed else _CORES) as pool:
                    list(pool.map(self._run_job, [job for job in stage.jobs if job not in self.passed]))

    def stop(self, *_: object) -> None:
        """Ends the jobs that run, and starts no more. They have neither passed nor failed."""
        with self._lock:
            self._is_stopped = True
            for process in self._running:
                _kill(process)

    def update_manual(self) -> None:
        if self._timings:
            page.write_page(list(self._timings.values()), _MANUAL, _MANUAL.parent)

    def _run_job(self, job: Job) -> None:
        command = [sys.executable, "-m", "benchmarks.gpu_check.worker", job.part, job.name, self._device, self._out]
        try:
            if job.tool:
                command = [
                    toolchain.find_tool("compute-sanitizer"),
                    "--tool",
                    job.tool,
                    "--error-exitcode",
                    "9",
                    *command,
                ]
        except MmaError as missing:
            return self._log(job, {"passed": False, "output": str(missing)})
        limit = _BUILD_SECONDS if job.part == "build" else self._timeout
        started, output = time.monotonic(), []
        with self._lock:
            if self._is_stopped:
                return None
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
            process = subprocess.Popen(command, cwd=ROOT, env=os.environ | _ONE_THREAD, start_new_session=True, **pipes)
            self._running.add(process)
        with process:
            (watchdog := threading.Timer(limit, _kill, [process])).start()
            for line in process.stdout or ():
                if line.startswith(MARK) and line.endswith("\n") and not job.tool:
                    self._log(job, {"passed": True} | json.loads(line.removeprefix(MARK)))
                output.append(line)
        watchdog.cancel()
        seconds = round(time.monotonic() - started, 1)
        with self._lock:
            self._running.remove(process)
        if process.returncode == 0:
            self._log(job, {"passed": True, "finished": True, "seconds": seconds})
        elif not self._is_stopped:
            timed_out = f"timed out after {limit} s\n" if seconds >= limit else ""
            self._log(job, {"passed": False, "output": timed_out + "".join(output)[-1500:]})
        return None

    def _log(self, job: Job, details: Result) -> None:
        at = {"at": round(time.monotonic() - self._started)}
        result = self._context | dataclasses.asdict(job) | at | details
        with self._lock:
            with self._file.open("a") as file:
                file.write(json.dumps(result) + "\n")
            if "speed_over_cublas" in result:
                self._timings[_row_of(result)] = result
                page.write_page(list(self._timings.values()), _MANUAL, self._out)
            if not details["passed"]:
                self.failed.add(job)
            elif details.get("finished"):
                self.passed.add(job)
            shown = " ".join(f"{key}={value}" for key, value in details.items() if key not in ("passed", "finished"))
            if not details["passed"] or (job.part != "build" and (job.tool or not details.get("finished"))):
                print("ok    " if details["passed"] else "FAILED", job.part, job.name, job.tool, shown, flush=True)

    def _stored(self) -> list[Result]:
        """Of this card and commit. A run that was killed may have left half a line."""
        results = []
        for line in self._file.read_text().splitlines() if self._file.exists() else ():
            with contextlib.suppress(ValueError):
                results.append(json.loads(line))
        return [result for result in results if result.items() >= self._context.items()]


def _job_of(result: Result) -> Job:
    return Job(result["part"], result["name"], result["tool"])


def _row_of(result: Result) -> tuple[str, ...]:
    return result["name"], *result["shape"]


def _kill(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
