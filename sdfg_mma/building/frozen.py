"""Graphs that are put aside."""

import copy
import copyreg
import io
import pickle
import zlib
from typing import Any

import dace

UNPICKLABLE = pickle.PicklingError, AttributeError, TypeError  # at a class that no module exports


class FrozenGraph:
    """Nothing can change it, and it costs little until it is thawed. It is a pickle, since DaCe's JSON is inexact."""

    def __init__(self, sdfg: dace.SDFG) -> None:
        self._content: bytes | dace.SDFG
        try:
            self._content = pickled(sdfg)
        except UNPICKLABLE:
            self._content = copy.deepcopy(sdfg)

    def thaw(self) -> dace.SDFG:
        return unpickled(self._content) if isinstance(self._content, bytes) else copy.deepcopy(self._content)


def pickled(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {dace.symbol: _reduce_symbol}
    pickler.dump(value)
    return zlib.compress(file.getvalue(), 1)


def unpickled(content: bytes) -> Any:
    return pickle.loads(zlib.decompress(content))


def _reduce_symbol(symbol: dace.symbol) -> tuple[Any, ...]:
    """DaCe's own way would make it an integer first, whatever its type."""
    return _symbol, (symbol.name, symbol.dtype, symbol.assumptions0)


def _symbol(name: str, dtype: dace.typeclass, assumptions: dict[str, bool]) -> dace.symbol:
    return dace.symbol(name, dtype, **assumptions)
