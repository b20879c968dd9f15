"""Snapshot files: a header with the format's version, then a listing."""

import re
from pathlib import Path

import dace

from sdfg_mma.errors import MmaError
from sdfg_mma.files import draft_of
from sdfg_mma.testing.comparison import listing_of
from sdfg_mma.testing.difference import describe_difference, numbered_like
from sdfg_mma.testing.listing import Listing

# Users keep these files. A change to what a graph prints needs a new number, and the old printer for old files.
FORMAT = 1
_HEADER = "# sdfg_mma graph snapshot, format "
_FLAG = "--update-graph-snapshots"


def check_snapshot(sdfg: dace.SDFG, path: Path, update: bool = False) -> None:
    """With `update`, writes the file where it would otherwise fail."""
    __tracebackhide__ = True
    listing, stored = listing_of(sdfg), _read(path)
    if stored is None:
        problem = f"{path} is no graph snapshot" if path.exists() else f"There is no snapshot {path}"
        complaint = f"{problem}: run pytest with {_FLAG} to write it."
    elif difference := describe_difference(stored, listing):
        complaint = f"The graph differs from {path} (- snapshot, + graph):\n{difference}\nTo accept that, pass {_FLAG}."
        listing = numbered_like(stored, listing)  # so that version control shows the same few lines
    else:
        return
    if not update:
        raise AssertionError(complaint)
    _write(path, listing)


def _read(path: Path) -> Listing | None:
    """None if the file is missing or has no header."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    newest = max(map(int, re.findall(rf"^{_HEADER}(\d+)", text, re.MULTILINE)), default=FORMAT)
    if newest > FORMAT:
        raise MmaError(f"{path} has snapshot format {newest}, and this release reads up to {FORMAT}: upgrade sdfg_mma.")
    header, *rows = (row.rstrip() for row in text.rstrip().split("\n"))
    return Listing(rows) if header == f"{_HEADER}{FORMAT}" else None


def _write(path: Path, listing: Listing) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_of(path) as draft:
        draft.write_text("\n".join([f"{_HEADER}{FORMAT}", *listing.rows, ""]), encoding="utf-8", newline="\n")
