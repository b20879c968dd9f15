"""Watching which compilers a build starts."""

import collections

from sdfg_mma import toolchain
from sdfg_mma.building import build, nvrtc


class Started(collections.Counter):
    """Counts "nvrtc", "nvcc", "ptxas" and "g++", and our own steps "expand" and "lower"."""

    def __init__(self, monkeypatch):
        super().__init__()
        self._count(monkeypatch, toolchain, "run_tool", _tool)
        self._count(monkeypatch, nvrtc, "translate", lambda *_: "nvrtc")
        self._count(monkeypatch, build, "lower_host", lambda *_: "expand")
        self._count(monkeypatch, build, "lower_kernel", lambda *_: "lower")

    def take(self):
        """Since the last time."""
        found = dict(self)
        self.clear()
        return found

    def _count(self, monkeypatch, module, name, step_of):
        real = getattr(module, name)

        def counted(*arguments):
            self.update(filter(None, [step_of(*arguments)]))
            return real(*arguments)

        monkeypatch.setattr(module, name, counted)


def _tool(name, *arguments):
    return None if "--version" in arguments else "ptxas" if "-cubin" in arguments else name
