"""Showing a long build's progress to whoever is watching."""

import sys
import threading
from types import TracebackType

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2


class Progress:
    """A bar on a terminal or in a notebook. It appears once the build has taken a while, and goes when it ends."""

    def __init__(self, title: str) -> None:
        self.total = self._done = 0
        self._title, self._stream, self._finished = title, sys.stderr, threading.Event()
        is_notebook = type(self._stream).__module__.startswith("ipykernel")
        is_watched = is_notebook or (self._stream is not None and self._stream.isatty())
        self._drawing = threading.Thread(target=self._draw, daemon=True) if is_watched else None

    def advance(self, *_: object) -> None:
        self._done += 1

    def __enter__(self) -> "Progress":
        if self._drawing:
            self._drawing.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finished.set()
        if self._drawing:
            self._drawing.join()

    def _draw(self) -> None:
        if self._finished.wait(QUIET_SECONDS):
            return
        from tqdm import tqdm  # slow to import

        with tqdm(desc=self._title, file=self._stream, leave=False, bar_format="{desc}: {n}/{total} {bar}") as bar:
            while True:
                bar.n, bar.total = self._done, max(self.total, 1)
                bar.refresh()
                if self._finished.wait(_REFRESH_SECONDS):
                    return
