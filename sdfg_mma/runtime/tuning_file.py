"""The file in which `tune` keeps its winners."""

import contextlib
import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.cache import cache_dir
from sdfg_mma.errors import MmaError
from sdfg_mma.files import draft_of
from sdfg_mma.planning.winners import Winner, Winners

FORMAT = 1
_KEY = ("card", "types", "layout", "size_class")


class _Damaged(MmaError):
    pass


def tuning_path() -> Path:
    return Path(os.environ.get("SDFG_MMA_TUNING") or cache_dir() / "tuning.json").absolute()


def load_winners(card: str, arch: GpuArch) -> Winners:
    """What cannot be used is left as it is, with a warning."""
    try:
        entries = stored_entries(path := tuning_path())
    except MmaError as error:
        warnings.warn(f"{error} It is left as it is, and the cost model chooses instead.", stacklevel=3)
        return {}
    winners = {}
    for entry in (entry for entry in entries if entry["card"] == card):
        try:
            tiling = MmaTiling.from_json(json.dumps(entry["tiling"]))
        except (MmaError, TypeError, KeyError) as error:
            warnings.warn(f"The tuning file {path} has a damaged entry, which is passed over: {error}", stacklevel=3)
            continue
        if tiling.fits(arch):  # one card may run code for several
            winners[entry["types"], entry["layout"], tuple(entry["size_class"])] = Winner(tiling, entry.get("residues"))
    return winners


def tuned_cards() -> list[str]:
    with contextlib.suppress(MmaError):  # `load_winners` warns
        return sorted({entry["card"] for entry in stored_entries(tuning_path())})
    return []


def check_writable() -> None:
    """Raises MmaError now, rather than after minutes of timing."""
    store_winners("", {})


def store_winners(card: str, winners: Winners) -> None:
    """Replaces the file at once. What other processes have stored stays, and a damaged file is kept beside it."""
    path = tuning_path().resolve()
    if path.exists() and not path.is_file():
        raise MmaError(f"Cannot write the tuning file {path}, which is no plain file: point SDFG_MMA_TUNING elsewhere.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            entries = {tuple(map(str, map(entry.get, _KEY))): entry for entry in _read_or_set_aside(path)}
            for (types, layout, bounds), (tiling, takes_residues) in winners.items():
                key = (card, types, layout, list(bounds))
                entry = dict(zip(_KEY, key, strict=True)) | {"tiling": json.loads(tiling.to_json())}
                entries[tuple(map(str, key))] = entry | ({} if takes_residues is None else {"residues": takes_residues})
            lines = ",\n".join(f"  {json.dumps(entries[key])}" for key in sorted(entries))
            with draft_of(path) as draft:
                draft.write_text(f'{{"format": {FORMAT}, "winners": [\n{lines}\n]}}\n')
    except OSError as error:
        raise MmaError(f"Cannot write the tuning file {path} ({error}): point SDFG_MMA_TUNING elsewhere.") from error


def _read_or_set_aside(path: Path) -> list[dict[str, Any]]:
    try:
        return stored_entries(path)
    except _Damaged as error:
        content = path.read_bytes()
        (kept := Path(f"{path}.damaged-{hashlib.sha256(content).hexdigest()[:8]}")).write_bytes(content)
        warnings.warn(f"{error} It is kept as {kept.name}, and a new one is begun.", stacklevel=5)
        return []


def stored_entries(path: Path) -> list[dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        if type(version) is int and version > FORMAT:
            raise MmaError(f"The tuning file {path} is of the later format {version}: upgrade sdfg_mma.")
        if version != FORMAT or not isinstance(content["winners"], list) or not all(map(_is_entry, content["winners"])):
            raise ValueError("it does not hold a list of winners")
        return list(content["winners"])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise _Damaged(f"The tuning file {path} is damaged ({type(error).__name__}: {error}).") from error


def _is_entry(entry: Any) -> bool:
    *texts, bounds = (entry[name] for name in _KEY)
    is_size_class = len(bounds) == 4 and all(type(bound) is int and 0 < bound < 2**62 for bound in bounds)
    has_winner = isinstance(entry["tiling"], dict) and isinstance(entry.get("residues", False), bool)
    return is_size_class and all(isinstance(text, str) for text in texts) and has_winner
