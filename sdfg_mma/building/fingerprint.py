"""A digest of everything that decides what a graph expands and lowers to.

It reads the objects themselves. DaCe's JSON would not do: saving simplifies expressions, and `n / 2 * 2` becomes `n`.
"""

import ast
import enum
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import dace
import numpy as np
import sympy
from dace import nodes
from dace.codegen.target import TargetCodeGenerator
from dace.sdfg.graph import Graph

from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.codegen import internals
from sdfg_mma.nodes.block import WaveBlock

PACKAGE = Path(__file__).parents[1]
_VERSIONED = ("builtins", "dace", "ml_dtypes", "numpy", "sdfg_mma", "sympy")  # whose code the digest accounts for
_BESIDE_THE_COMPILER = ("display", "emulator", "testing")
_SETTINGS = ("compiler", "experimental", "instrumentation", "library", "optimizer")
_PLAIN = {str, int, float, complex, bool, bytes, type(None)}


class _ForeignCode(Exception):
    """What a class or function of a user's does may change while the graph stays the same."""


def fingerprint(*inputs: Any) -> str | None:
    """Also covers our source and DaCe's settings. None if a user's own code has a say."""
    targets = [target for target in TargetCodeGenerator.extensions() if is_foreign(target.__module__)]
    try:
        described = _Describer().describe([*inputs, targets, settings()])
    except (_ForeignCode, RecursionError):
        return None
    return hashlib.sha256(f"{_source_digest()} {described}".encode()).hexdigest()


def is_foreign(path: str) -> bool:
    """Of a module or class, by its dotted name."""
    return path.partition(".")[0] not in _VERSIONED


def digest_of_files(files: list[Path]) -> str:
    return hashlib.sha256(repr([(file.name, file.read_bytes()) for file in sorted(files)]).encode()).hexdigest()


def settings() -> dict[str, Any]:
    prefixes = tuple(f"DACE_{section}_" for section in _SETTINGS)
    return {
        "file": [dace.Config.get(section) for section in _SETTINGS],
        "environment": {name: value for name, value in os.environ.items() if name.startswith(prefixes)},
        "libraries": internals.library_defaults(),
    }


@functools.cache
def _source_digest() -> str:
    folders = [folder for folder in PACKAGE.iterdir() if folder.name not in _BESIDE_THE_COMPILER]
    files = [*PACKAGE.glob("*.py"), *(file for folder in folders for file in folder.glob("**/*.py"))]
    return f"{digest_of_files(files)} {dace.__version__} {sympy.__version__} {np.__version__}"


class _Describer:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # holds the value, so that no other takes its id

    def describe(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self.describe, value))}]"
        if isinstance(value, dict):
            return self._unordered(value.items())
        if isinstance(value, set | frozenset):
            return self._unordered(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, f"{_name_of(type(value))}({self.describe(self._parts(value))})"
        return self._known[id(value)][1]

    def _unordered(self, items: Any) -> str:
        return f"{{{','.join(sorted(map(self.describe, items)))}}}"

    def _parts(self, value: Any) -> Any:
        if isinstance(value, sympy.Basic):
            return internals.content_of(value)
        if isinstance(value, enum.Enum):
            return value.name, value.value
        if isinstance(value, dace.typeclass):
            return {name: field for name, field in vars(value).items() if field is not value}
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                raise _ForeignCode
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, ast.AST):
            return list(ast.iter_fields(value))
        if hasattr(value, "__qualname__"):
            return _name_of(value)
        if isinstance(value, MmaInstruction):
            return _record_digest(value)
        if not hasattr(value, "__dict__"):
            return repr(value)
        return [internals.state_of(value), *_beyond_attributes(value)]


def _beyond_attributes(value: Any) -> list[Any]:
    if isinstance(value, Graph):
        places = {node: place for place, node in enumerate(value.nodes())}
        edges = [
            (
                places[edge.src],
                getattr(edge, "src_conn", ""),
                places[edge.dst],
                getattr(edge, "dst_conn", ""),
                edge.data,
            )
            for edge in value.edges()
        ]
        return [list(places), edges]
    if isinstance(value, dace.InterstateEdge):
        return list(value.assignments)  # their order
    if isinstance(value, nodes.NestedSDFG):
        return [value.sdfg]
    if isinstance(value, nodes.LibraryNode):
        names = [value.implementation, value.default_implementation, *internals.library_defaults().values()]
        chosen = [name for name in names if name in value.implementations]
        record = value.record if isinstance(value, WaveBlock) and value.instruction else None
        return [chosen, [_name_of(value.implementations[name]) for name in chosen], record]
    return []


@functools.cache
def _record_digest(record: MmaInstruction) -> str:
    """Graphs hold only its name."""
    return hashlib.sha256(_Describer().describe(internals.state_of(record)).encode()).hexdigest()


def _name_of(definition: Any) -> str:
    module = definition.__module__ or "sympy"  # its undefined functions have none
    if is_foreign(module) and module not in ("abc", "ast", "enum", "fractions"):
        raise _ForeignCode
    return f"{module}.{definition.__qualname__}"
