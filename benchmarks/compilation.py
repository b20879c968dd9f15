"""How long expanding and compiling take, at symbolic, small and huge sizes. Each compile has a process of its own."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import dace

import sdfg_mma

BUDGET_SECONDS = {"expansion": 2, "cold compile": 30, "cached compile": 2}


def measure(arch: str, size: str) -> tuple[float, float]:
    """Seconds for `optimize`, and for `compile` from the unparsed program."""
    M, N, K = (dace.symbol(name) if size == "symbolic" else int(size) for name in "MNK")

    @dace.program
    def mm(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.float32[M, N]):
        C[:] = A @ B

    started = time.perf_counter()
    sdfg_mma.compile(mm, arch=arch, device="emulator")
    compilation, sdfg = time.perf_counter() - started, mm.to_sdfg()
    started = time.perf_counter()
    sdfg_mma.optimize(sdfg, arch=arch)
    return time.perf_counter() - started, compilation


def main() -> None:
    print("arch ", f"{'size':>9}", *(f"{name:>15}" for name in BUDGET_SECONDS))
    for arch in ("sm_90", "sm_80"):
        for size in ("symbolic", "256", "1048576"):
            with tempfile.TemporaryDirectory() as cache:
                command, environment = [sys.executable, __file__, arch, size], os.environ | {"SDFG_MMA_CACHE": cache}
                runs = [[*map(float, subprocess.check_output(command, env=environment).split())] for _ in range(4)]
            expansions, (cold, *cached) = zip(*runs, strict=True)
            seconds = [statistics.median(expansions), cold, statistics.median(cached)]
            over = any(taken >= budget for taken, budget in zip(seconds, BUDGET_SECONDS.values(), strict=True))
            print(arch, f"{size:>9}", *(f"{taken:13.2f} s" for taken in seconds), "OVER BUDGET" * over, flush=True)


if __name__ == "__main__":
    print(*measure(*sys.argv[1:])) if sys.argv[1:] else main()
