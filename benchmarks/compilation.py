"""How long `compile` takes, in units of what Triton takes for a matmul. Each compile has a process of its own.

Times are processor times, the compilers' included and the imports' not. The unit T is Triton's cold time less its
cached time, which goes to hashing its own library. A symbolic program builds a kernel when a call first launches it,
so its time includes what its first call takes more than its second.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

ROUNDS = 3
TRITON = "Triton's matmul"
# The most that a cold and a cached compile may take, in T.
TARGETS = {"symbolic product": (8, 0.7), "known sizes": (4, None), "swiglu": (16, 2)}
AHEAD = ", every kernel to machine code"


def _triton() -> Callable[[], Any]:
    """As a call on aligned, row-major operands specializes it."""
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks.gpu_check.triton_product import TILES, product

    rows, columns, warps, stages = TILES[0]
    constants = {"ROWS": rows, "COLUMNS": columns, "a_across": 1, "b_across": 1}
    kinds = {name: "*fp16" if name in "ABY" else "i32" for name in product.arg_names}
    aligned = {(place,): [["tt.divisibility", 16]] for place, name in enumerate(kinds) if name not in constants}
    source = triton.compiler.ASTSource(product, kinds | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return lambda: triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps, "num_stages": stages})


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    before = sum(os.times()[:4])
    result = work()
    return sum(os.times()[:4]) - before, result


def measure(case: str) -> float:
    if case == TRITON:
        return _timed(_triton())[0]
    from cases.fused_programs import swiglu
    from cases.oracle import arguments_for
    from cases.programs import mm
    from sdfg_mma import compile
    from sdfg_mma.runtime.ahead import build_ahead

    program = swiglu if case.startswith("swiglu") else mm
    symbols = dict.fromkeys("MNK", 4096) if case.startswith("known") else None
    if case.endswith(AHEAD):
        return _timed(lambda: build_ahead(program, "sm_90", symbols=symbols))[0]
    if symbols:  # too large a call for the emulator
        return _timed(lambda: compile(program, "sm_90", "emulator", symbols=symbols, lazy=False))[0]
    compiling, run = _timed(lambda: compile(program, "sm_90", "emulator"))
    call = run.prepare(**arguments_for(program, dict.fromkeys("MNKSDF", 64)))
    return compiling + _timed(call)[0] - _timed(call)[0]


def cold_and_cached(case: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "SDFG_MMA_CACHE": cache,
            "TRITON_CACHE_DIR": cache,
            "PYTHONWARNINGS": "ignore",
        }
        command = [sys.executable, "-m", "benchmarks.compilation", case]
        return [float(subprocess.check_output(command, env=os.environ | settings)) for _ in range(2)]


def main() -> int:
    """Takes the cases in turns, so that a change in the machine's speed meets them all."""
    cases = [TRITON, *TARGETS, *(case + AHEAD for case in TARGETS)]
    rounds = [{case: cold_and_cached(case) for case in cases} for _ in range(ROUNDS)]
    medians = {case: [statistics.median(one[case][side] for one in rounds) for side in (0, 1)] for case in cases}
    unit, missed = medians[TRITON][0] - medians[TRITON][1], False
    print(f"T = {unit:.2f} s\n{'':48}{'cold':>28}{'cached':>28}")
    for case, times in medians.items():
        cells = []
        for seconds, target in zip(times, TARGETS.get(case, (None, None)), strict=True):
            missed |= (is_over := target is not None and seconds > target * unit)
            verdict = "" if target is None else f"{'OVER' if is_over else 'of'} {target}"
            cells.append(f"{seconds:8.2f} s {seconds / unit:5.1f} T {verdict:9}")
        print(f"{case:48}", *cells)
    return missed


if __name__ == "__main__":
    sys.exit(print(measure(sys.argv[1])) if sys.argv[1:] else main())
