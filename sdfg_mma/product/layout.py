"""Where the elements of a matrix lie in a flat buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dace
import sympy

from sdfg_mma.arch.fragment_layout import COLUMNS, ROWS
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import exact


@dataclass(frozen=True, init=False)
class TensorLayout:
    """Element (i, j) lies at `offset + i * strides[0] + j * strides[1]`. The default strides are row-major.

    Everything counts elements, and may be symbolic.
    """

    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr

    def __init__(self, shape: Sequence[Any], strides: Sequence[Any] | None = None, offset: Any = 0) -> None:
        extents = _sizes("shape", shape)
        dense = [sympy.Mul(*extents[axis + 1 :]) for axis in range(len(extents))]
        steps = _sizes("strides", dense if strides is None else strides)
        if len(steps) != len(extents):
            raise MmaError(f"TensorLayout has {len(extents)} extents and {len(steps)} strides: give one per extent.")
        object.__setattr__(self, "shape", extents)
        object.__setattr__(self, "strides", steps)
        object.__setattr__(self, "offset", _sizes("offset", [offset])[0])

    @property
    def span(self) -> sympy.Expr:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return sympy.Integer(0)
        return sympy.expand(1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)))

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements of a matrix provably share an address."""
        if not all(size.is_number for size in (*self.shape, *self.strides)):
            return any(step == 0 and extent != 1 for extent, step in zip(self.shape, self.strides, strict=True))
        (rows, columns), (down, across) = self.shape, self.strides
        if not (down and across):
            return bool(rows * columns and ((rows > 1 and not down) or (columns > 1 and not across)))
        common = sympy.gcd(down, across)
        return bool(across / common < rows and down / common < columns)

    @property
    def contiguous_axis(self) -> int:
        """The axis of a matrix that has unit stride, or may have it at run time."""
        down, across = self.strides
        if down == 1 and self.shape[COLUMNS] == 1:
            return ROWS
        return ROWS if across != 1 and (down == 1 or (may_be_one(down) and not may_be_one(across))) else COLUMNS


def may_be_one(stride: sympy.Expr) -> bool:
    return bool(stride.as_content_primitive()[0] == 1 and stride != 0)


def _sizes(name: str, values: Any) -> tuple[sympy.Expr, ...]:
    try:
        sizes = tuple(exact(value) for value in values)
        valid = not isinstance(values, str) and all(_is_size(size) for size in sizes)
    except (TypeError, ValueError, SyntaxError, AttributeError):
        valid = False
    if not valid:
        raise MmaError(f"TensorLayout's {name} cannot be {values!r}: use non-negative integers or integer symbols.")
    # Plain SymPy symbols carry no type, and DaCe needs one.
    plain = {symbol for size in sizes for symbol in size.free_symbols if not isinstance(symbol, dace.symbol)}
    return tuple(size.xreplace({symbol: dace.symbol(symbol.name) for symbol in plain}) for size in sizes)


def _is_size(size: Any) -> bool:
    return isinstance(size, sympy.Expr) and (not size.is_number or bool(size.is_Integer and size >= 0))
