"""The build cache: one file for each entry, named after all that went into it. It holds no path and takes no lock."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from sdfg_mma.errors import MmaError

DEFAULT_LIMIT = "2G"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_OURS = re.compile(r"[0-9a-f]{32}\.\w+")  # the folder may hold other files, which stay
_DRAFT = "draft"
_DRAFT_SECONDS = 3600  # a draft older than this has lost its writer
_CHECKSUM_BYTES = 32


def cache_dir() -> Path:
    """The folder for builds and tuning results; SDFG_MMA_CACHE overrides it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdfg_mma"
    folder = Path(os.environ.get("SDFG_MMA_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MmaError(f"Cannot create the build cache {folder} ({error}): point SDFG_MMA_CACHE elsewhere.") from error
    return folder


def size_limit() -> int:
    text = os.environ.get("SDFG_MMA_CACHE_LIMIT") or DEFAULT_LIMIT
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())):
        raise MmaError(f"SDFG_MMA_CACHE_LIMIT is {text!r}: set it to a size, such as 500M or 2G.")
    return int(float(found[1]) * _UNITS[found[2]])


def key_of(kind: str, *parts: object) -> str:
    """The name of an entry. The parts' `repr` must say all about them."""
    return f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.{kind}"


class Cache:
    """A damaged entry is a missing one, and a folder that cannot be written is only read."""

    def __init__(self, root: Path | None = None) -> None:
        self.folder, self.limit = (root or cache_dir()) / "builds", size_limit()
        self.has_dropped = False  # whether something that this object has met is not stored
        self._used: set[str] = set()
        self._size: int | None = None  # as far as this object knows

    def get(self, key: str) -> bytes | None:
        path = self.folder / key
        try:
            stored = path.read_bytes() if path.is_file() else b""
        except OSError:
            return None
        content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum != _checksum(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by this
        self._used.add(key)
        return content

    def put(self, key: str, content: bytes) -> None:
        path, draft = self.folder / key, self.folder / f"{uuid.uuid4().hex}.{_DRAFT}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content + _checksum(key, content))
            if path.is_dir():
                _remove(path)
            draft.replace(path)
        except OSError:
            self.has_dropped = True
            _remove(draft)
            return
        self._used.add(key)
        self._size = self.size() if self._size is None else self._size + len(content) + _CHECKSUM_BYTES
        if self._size > self.limit:
            self._evict()

    def get_or_make(self, key: str, make: Callable[[], bytes]) -> bytes:
        if (content := self.get(key)) is None:
            self.put(key, content := make())
        return content

    def entries(self) -> Iterator[tuple[str, os.stat_result]]:
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                if _OURS.fullmatch(file.name):
                    with contextlib.suppress(OSError):  # another process may have evicted it
                        yield file.name, file.stat(follow_symlinks=False)

    def size(self) -> int:
        return sum(status.st_size for _, status in self.entries())

    def clear(self) -> None:
        for name, _ in list(self.entries()):
            _remove(self.folder / name)
        if any(self.entries()):
            raise MmaError(f"Cannot clear the build cache {self.folder}: make it writable.")

    def _evict(self) -> None:
        """The least recently used go first."""
        entries = sorted(self.entries(), key=lambda entry: entry[1].st_mtime_ns)
        self._size = sum(status.st_size for _, status in entries)
        for name, status in entries:
            is_being_written = name.endswith(_DRAFT) and time.time() - status.st_mtime < _DRAFT_SECONDS
            if self._size > self.limit and not is_being_written:
                _remove(self.folder / name)
                self._size -= status.st_size
                self.has_dropped |= name in self._used


def private_copy(name: str, content: bytes) -> Path:
    """A file that lasts as long as this process. A library is loaded from one, so nothing can change it meanwhile."""
    path = scratch_dir() / hashlib.sha256(content).hexdigest()[:16] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(uuid.uuid4().hex)).write_bytes(content)
        draft.replace(path)
    return path


def scratch_dir() -> Path:
    return Path(_scratch_of(os.getpid()).name)


@functools.cache
def _scratch_of(process: int) -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="sdfg_mma-", ignore_cleanup_errors=True)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
