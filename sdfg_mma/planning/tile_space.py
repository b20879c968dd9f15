"""A batch of results cut into tiles, and K into blocks: how many there are, and which may cross an edge."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
from dace.symbolic import int_ceil, int_floor

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.graph.extents import Extent, exact, provably_multiple
from sdfg_mma.product.matrix import Batch, Clips


def makes_squares(tile: tuple[int, int]) -> bool:
    return max(tile) % min(tile) == 0


def tiles_in_half(squares: Any, tile: tuple[int, int], divide: Callable[[Any, int], Any] = operator.floordiv) -> Any:
    return divide(squares * (squares + 1), 2) * (max(tile) // min(tile))


@dataclass(frozen=True, kw_only=True)
class TileSpace:
    """`ragged` and `k_block_multiple` are those of `expand_mma_standalone`."""

    extents: tuple[Extent, Extent, Extent]  # M, N and K
    block_shape: tuple[int, int]
    k_depth: int = 1
    batch: Batch = ()
    cluster: tuple[int, int] = (1, 1)
    cluster_k: int = 1
    k_block_multiple: int = 1
    ragged: bool | None = None
    has_ragged_rows: bool = False  # whatever M is, since tiles start where groups do
    half: str = ""  # "lower" or "upper", if only the tiles that meet that triangle count

    @classmethod
    def of(cls, extents: tuple[Extent, Extent, Extent], tiling: MmaTiling, k_block_multiple: int = 1) -> "TileSpace":
        return cls(
            extents=extents,
            block_shape=tiling.block_shape,
            k_depth=tiling.k_depth,
            cluster=tiling.cluster,
            cluster_k=tiling.cluster_k,
            k_block_multiple=k_block_multiple,
        )

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.cluster[0] * self.block_shape[0], self.cluster[1] * self.block_shape[1]

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.cluster_k

    @property
    def grid(self) -> tuple[sympy.Expr, sympy.Expr]:
        """The clusters' tiles down and across one result."""
        rows, columns = self.cluster_shape
        return int_ceil(self.extents[0], rows), int_ceil(self.extents[1], columns)

    @property
    def tiles(self) -> sympy.Expr:
        """Over the whole batch."""
        return sympy.Mul(self.tiles_in_matrix, *(extent for _, extent in self.batch))

    @property
    def tiles_in_matrix(self) -> sympy.Expr:
        return tiles_in_half(self.squares, self.cluster_shape, int_floor) if self.half else sympy.Mul(*self.grid)

    @property
    def squares(self) -> sympy.Expr:
        """Along the diagonal, each as wide as a tile's longer side."""
        return int_ceil(self.extents[0], max(self.cluster_shape))

    @property
    def k_blocks(self) -> sympy.Expr:
        return self.k_block_multiple * int_ceil(self.extents[2], self.k_block_multiple * self.k_depth)

    def clips(self, role: str) -> Clips:
        """Whether a window of A, B or Y can cross its last row, and its last column."""
        m, n, k = self._crosses
        return {"A": (m, k), "B": (k, n), "Y": (m, n)}[role]

    def may_fill(self, m: int = 0, n: int = 0, k: int = 0) -> bool:
        """Whether M, N and K can reach these sizes. DaCe refuses an unclipped window that provably does not fit."""
        sides = zip(map(exact, self.extents), (m, n, k), strict=True)
        return all(not extent.is_number or extent >= size for extent, size in sides)

    @functools.cached_property
    def _crosses(self) -> list[bool]:
        units = (*self.block_shape, self.k_depth)
        padded_units = (
            *([max(self.cluster_shape)] * 2 if self.half else self.cluster_shape),
            self.k_block_multiple * self.k_depth,
        )
        crosses = []
        for extent, unit, padded in zip(self.extents, units, padded_units, strict=True):
            is_promised = self.ragged is False and padded == unit
            crosses.append(bool(self.ragged) or not (is_promised or provably_multiple(extent, padded)))
        crosses[0] |= self.has_ragged_rows
        return crosses
