"""Correctness on hardware, recordings for the emulator, timings, compute-sanitizer, and a sweep of tilings."""

import argparse
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.runner import Runner
from benchmarks.gpu_check.schedule import NAMES, PARTS, stages
from sdfg_mma.arch.gpus import present_compute_capability

_MINUTES = 9
FAILED, NO_GPU, CUT_OFF = 1, 2, 3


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-1], help="by default, all but the sweep")
    parser.add_argument("--only", nargs="+", choices=NAMES, metavar="NAME", help=f"only these of: {', '.join(NAMES)}")
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default=ROOT / "gpu-results")
    parser.add_argument("--minutes", type=float, help=f"when to stop; on a GPU, after {_MINUTES} by default")
    parser.add_argument("--resume", action="store_true", help="pass over what has passed on this card and commit")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each job's process")
    parser.add_argument("--commit", help="what to record as the commit, in a copy without git")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the emulator, and no timings")
    return parser


def main() -> int:
    started, arguments = time.monotonic(), _parser().parse_args()
    if not arguments.rehearse and present_compute_capability() is None:
        print("No GPU was found. --rehearse runs the check on the emulator.", file=sys.stderr)
        return NO_GPU
    device = "emulator" if arguments.rehearse else "gpu"
    context = {"card": "emulator" if arguments.rehearse else _card(), "commit": arguments.commit or _commit()}
    runner = Runner(device, arguments.out, context, arguments.timeout, resume=arguments.resume)
    for interruption in (signal.SIGINT, signal.SIGTERM):
        signal.signal(interruption, runner.stop)
    if minutes := arguments.minutes or (None if arguments.rehearse else _MINUTES):
        (deadline := threading.Timer(60 * minutes, runner.stop)).daemon = True
        deadline.start()

    runner.run(planned := stages(arguments.parts, arguments.only, device))
    jobs = [job for stage in planned for job in stage.jobs]
    left = [job for job in jobs if job not in runner.passed | runner.failed]
    is_checked = "correctness" in arguments.parts and not any(job.part == "correctness" for job in left)
    if is_checked and not runner.failed and not arguments.only:
        runner.update_manual()
    passed = sum(job in runner.passed for job in jobs)
    print(f"{passed} passed, {len(runner.failed)} failed, {len(left)} left for --resume", end=" ")
    print(f"after {time.monotonic() - started:.0f} s; results are in {arguments.out}")
    return FAILED if runner.failed else CUT_OFF if left else 0


if __name__ == "__main__":
    sys.exit(main())
