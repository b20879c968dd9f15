"""The clock that `tune` and the benchmarks use, against a pretended GPU whose every time is known."""

import sys
from types import SimpleNamespace

import pytest

from sdfg_mma.runtime.clock import interleaved


class Timeline:
    """Enough of CuPy. Its time, in milliseconds, passes only as the GPU is given work."""

    int64 = int

    def __init__(self):
        self.now, self.log = 0.0, []
        self.cuda = SimpleNamespace(Event=self._event, get_elapsed_time=lambda start, end: end.at - start.at)

    def RawKernel(self, source, name):
        return lambda grid, block, arguments: self.work("delay", arguments[0] / 1e6)()

    def work(self, name, milliseconds):
        def call():
            self.now += milliseconds
            self.log.append(name)

        return call

    def _event(self):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        return event


def test_only_the_calls_are_timed_and_the_contenders_take_turns_in_going_first(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", gpu := Timeline())
    seconds = interleaved({"fast": [gpu.work("fast", 0.5), gpu.work("fast 2", 0.5)], "slow": [gpu.work("slow", 8)]})
    assert seconds == {"fast": [pytest.approx(5e-4)] * 9, "slow": [pytest.approx(8e-3)] * 9}
    turns = [name for before, name in zip(gpu.log, gpu.log[1:], strict=False) if before == "delay"]
    assert turns[2:] == [*["slow", "fast", "fast", "slow"] * 5, "slow", "fast"]
    assert gpu.log.count("fast 2") > gpu.log.count("fast") > 0  # one more in each round, to warm up
