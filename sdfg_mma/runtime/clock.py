"""Timing calls on the GPU against each other."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Calls = Sequence[Callable[[], Any]]  # one for each set of operands
Key = TypeVar("Key")

_WARM_ROUNDS, _ROUNDS, _ROUND_SECONDS = 2, 9, 0.01
_MOST_REPEATS = 256
_CYCLES_PER_CALL = 100_000  # more than the host takes to queue one
_DELAY = """
extern "C" __global__ void delay(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def interleaved(contenders: Mapping[Key, Calls]) -> dict[Key, list[float]]:
    """Seconds per call in each round. The order alternates, so that no contender always meets the hotter card."""
    probes = {key: _seconds(calls, 8) for key, calls in contenders.items()}
    repeats = {key: min(_MOST_REPEATS, max(4, int(_ROUND_SECONDS / probe))) for key, probe in probes.items()}
    seconds: dict[Key, list[float]] = {key: [] for key in contenders}
    for round_ in range(-_WARM_ROUNDS, _ROUNDS):
        for key in list(contenders)[:: 1 if round_ % 2 else -1]:
            taken = _seconds(contenders[key], repeats[key])
            seconds[key] += [taken] if round_ >= 0 else []
    return seconds


def _seconds(calls: Calls, repeats: int) -> float:
    """The calls queue up behind a kernel that sleeps, or short ones would measure the host."""
    cupy = sys.modules["cupy"]
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    calls[-1]()
    cupy.RawKernel(_DELAY, "delay")((1,), (1,), (cupy.int64(repeats * _CYCLES_PER_CALL),))
    start.record()
    for index in range(repeats):
        calls[index % len(calls)]()
    end.record()
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3 / repeats
