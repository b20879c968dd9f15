"""Products whose operands depend on integer arrays: a matrix that an index picks, and groups of rows."""

import dataclasses
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.graph.extents import Extent, substitute
from sdfg_mma.product.tensor import Tensor


@dataclass(frozen=True)
class Groups:
    """Of a Contraction: only rows from `starts` up to `stops` are computed, each group's with its own `index`.

    A group starts where the one before it stops.
    """

    index: str
    rows: str  # an index of the left factor and of the result
    starts: Tensor
    stops: Tensor


@dataclass(frozen=True)
class Pick:
    """Of a Product: an index of its operands, whose value each matrix of the batch reads from an array."""

    index: dace.symbol
    extent: sympy.Expr
    array: Tensor
    position: dict[str, Extent]  # in the array, by the batch's indices

    def substituted(self, values: dict[str, dace.symbol]) -> "Pick":
        return dataclasses.replace(self, extent=substitute(self.extent, values))


@dataclass(frozen=True)
class RowGroups:
    """Of a Product: Groups, with a symbol for their index."""

    index: dace.symbol
    count: sympy.Expr
    starts: Tensor
    stops: Tensor

    def bounds(self, group: Extent) -> tuple[dace.Memlet, dace.Memlet]:
        start, stop = (one.element(dict.fromkeys(one.own_indices, group)) for one in (self.starts, self.stops))
        return start, stop

    def substituted(self, values: dict[str, dace.symbol]) -> "RowGroups":
        return dataclasses.replace(self, count=substitute(self.count, values))
