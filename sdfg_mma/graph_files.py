"""Reading and writing .sdfg and .sdfgz files, whole or not at all."""

import contextlib
import gzip
import json
import os
import tempfile
import warnings
from pathlib import Path

import dace
from dace.sdfg.validation import InvalidSDFGError

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.errors import MmaError, UnsupportedProduct
from sdfg_mma.files import draft_of
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.passes.report import ReportEntry
from sdfg_mma.product.fused import FusedMap, FusedNode, ProductChain
from sdfg_mma.product.reading import read_chain, read_contraction, read_nest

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
                warnings.filterwarnings("error", "Could not find class|Unused properties")
                sdfg = dace.SDFG.from_json(tree)
            sdfg.validate()
        _parse_our_records(sdfg)
    except UserWarning as warning:
        cause = str(warning).partition(" while")[0][:_LONGEST_CAUSE]
        raise MmaError(f"{path} would not load whole ({cause}): install what saved it, or save it again.") from None
    except Exception as error:  # a damaged file can make DaCe raise any kind
        cause = error.message if isinstance(error, InvalidSDFGError) else f"{type(error).__name__}: {error}"
        raise MmaError(f"{path} is damaged, or is no SDFG ({cause[:_LONGEST_CAUSE]}): save the graph again.") from error
    return sdfg


def _parse_our_records(sdfg: dace.SDFG) -> None:
    """DaCe sees them as plain strings. What is well-formed but refused is left for the report."""
    for node, state in sdfg.all_nodes_recursive():
        with contextlib.suppress(UnsupportedProduct):
            if isinstance(node, ProductCheck):
                ReportEntry.of(node, GpuArch.from_json(node.arch))
            elif isinstance(node, FusedMap):
                read_nest(state, node)
            elif isinstance(node, FusedNode):
                (read_chain if isinstance(node, ProductChain) else read_contraction)(state, node)


def check_destination(path: Path) -> None:
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise MmaError(f"Cannot write {path}: its folder does not exist.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise MmaError(f"Cannot write {path}, which is no plain file: name one.")


def save_graph(sdfg: dace.SDFG, path: Path) -> None:
    try:
        with draft_of(path) as draft:
            sdfg.save(str(draft), compress=path.suffix == ".sdfgz", include_transformation_history=True)
    except OSError as error:
        raise MmaError(f"Cannot write {path}: {error.strerror}.") from error
