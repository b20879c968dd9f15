"""Reading and writing .sdfg and .sdfgz files, whole or not at all."""

import contextlib
import gzip
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import dace
from dace.sdfg.validation import InvalidSDFGError

from sdfg_mma.errors import MmaError

_GZIP_MAGIC = b"\x1f\x8b"
_LONGEST_CAUSE = 200


def load_graph(path: Path) -> dace.SDFG:
    """Unlike `SDFG.from_file`, this neither unpickles what is not JSON nor passes over what it cannot load."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise MmaError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        tree = json.loads(gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content)
        # DaCe drops an invalid graph into the current folder.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            with dace.config.set_temporary("testing", "deserialize_exception", value=True), warnings.catch_warnings():
                warnings.filterwarnings("error", "Could not find class")
                sdfg = dace.SDFG.from_json(tree)
            sdfg.validate()
    except UserWarning as warning:
        raise MmaError(
            f"{path} needs a library that is not installed: {str(warning).partition(' while')[0]}."
        ) from None
    except Exception as error:  # a damaged file can make DaCe raise any kind
        cause = error.message if isinstance(error, InvalidSDFGError) else f"{type(error).__name__}: {error}"
        raise MmaError(f"{path} is damaged, or is no SDFG ({cause[:_LONGEST_CAUSE]}): save the graph again.") from error
    return sdfg


def check_destination(path: Path) -> None:
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise MmaError(f"Cannot write {path}: its folder does not exist.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise MmaError(f"Cannot write {path}, which is no plain file: name one.")


def save_graph(sdfg: dace.SDFG, path: Path) -> None:
    """Replaces the file at once."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".sdfg-mma-{os.getpid()}.partial")
    try:
        sdfg.save(str(partial), compress=path.suffix == ".sdfgz", include_transformation_history=True)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise MmaError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)
