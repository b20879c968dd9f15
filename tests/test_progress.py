"""Who sees a build's progress."""

import io
import sys
import threading

import pytest
from tqdm import tqdm

import sdfg_mma
from cases.graphs import product_graph
from sdfg_mma.building import progress
from sdfg_mma.building.progress import Progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.counted = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "1/3" in text:
            self.counted.set()
        return super().write(text)


class Notebook(Terminal):
    __module__ = "ipykernel.iostream"

    def isatty(self):
        return False


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_long_build_shows_how_far_it_is(kind, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(tqdm, "_instances", set())  # DaCe leaves bars of its own open, and ours would go below those
    with Progress("Building") as bar:
        bar.total = 3
        bar.advance()
        assert stream.counted.wait(60)
    assert "Building: 1/3" in stream.getvalue() and not stream.getvalue().split("\r")[-1].strip()


@pytest.mark.parametrize(
    ("kind", "quiet", "shown"), [(Terminal, 0, True), (Terminal, 3600, False), (io.StringIO, 0, False)]
)
def test_a_short_build_or_one_that_is_not_watched_shows_nothing(kind, quiet, shown, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    sdfg_mma.compile(product_graph(shapes=((16, 16),) * 3)[0], "sm_80", "emulator")
    assert ("Building product" in stream.getvalue()) == bool(stream.getvalue()) == shown
    assert capfd.readouterr() == ("", "")
