"""The pytest plugin of sdfg_mma: the fixture `graph_snapshot` and the flag `--update-graph-snapshots`.

Every pytest run in the environment loads it, so it lies outside sdfg_mma and imports DaCe only for a test that asks.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

__all__ = ["graph_snapshot"]

_FOLDER = "graph_snapshots"
_LONGEST_NAME = 100
_PLAIN_NAME = re.compile(r"[a-z0-9_-]+")
_PLAIN_TEST = re.compile(rf"[a-z0-9_]+(\[{_PLAIN_NAME.pattern}\])?")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("sdfg_mma").addoption(
        "--update-graph-snapshots", action="store_true", help="write the graph snapshots that are missing or differ"
    )


@pytest.fixture
def graph_snapshot(request: pytest.FixtureRequest) -> Callable[..., None]:
    """graph_snapshot(sdfg, name=None) compares a graph with its snapshot, in graph_snapshots/ beside the test."""
    from sdfg_mma.errors import MmaError
    from sdfg_mma.testing.snapshots import check_snapshot

    used: list[Path] = []
    unnamed = 0

    def check(sdfg: Any, name: str | None = None) -> None:
        __tracebackhide__ = True
        nonlocal unnamed
        unnamed += name is None
        path = _snapshot_path(request.node, str(unnamed) if name is None and unnamed > 1 else name)
        if path in used:
            raise MmaError(f"This test has two snapshots at {path}: give each a name of its own.")
        used.append(path)
        check_snapshot(sdfg, path, update=request.config.getoption("--update-graph-snapshots"))

    return check


def _snapshot_path(test: pytest.Item, name: str | None) -> Path:
    """Users' files are found by this rule, so it never changes."""
    classes = [node.name for node in test.listchain() if isinstance(node, pytest.Class)]
    parts = [*classes, test.name, *([] if name is None else [str(name)])]
    words = (re.sub(r"[^A-Za-z0-9_-]+", "_", re.sub(r"\[(.*)\]$", r"-\1", part)) for part in parts)
    stem = ".".join(words)
    # Any other name could lose what tells it apart: by the replacement, the cut, or a file system that ignores case.
    is_plain = _PLAIN_TEST.fullmatch(test.name) and (name is None or _PLAIN_NAME.fullmatch(parts[-1]))
    if classes or len(stem) > _LONGEST_NAME or not is_plain:
        digest = hashlib.sha256(ascii([classes, test.name, name]).encode()).hexdigest()[:10]
        stem = f"{stem[:_LONGEST_NAME]}~{digest}"
    return test.path.parent / _FOLDER / test.path.stem / f"{stem}.graph"  # pytest takes test*.txt for doctests
