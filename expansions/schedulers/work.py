"""What a scheduler hands out."""

import dataclasses
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import sympy

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.product.matrix import Clips, Mask, Matrix, Pair


@dataclass(frozen=True, kw_only=True)
class WorkTile:
    """One block's tile of the result, and its range of K. The indices of the batch have their values by now."""

    row: Extent
    column: Extent
    clips: Clips  # whether it may cross the result's last row, and its last column
    k_blocks: Pair  # the first, and where they stop
    k_elements: Pair  # the same in elements, less any padding
    may_be_empty: bool = False  # whether it may have no K block
    is_conditional: bool = False  # whether the scheduler passes over some tiles
    goes_on: bool = False  # whether the K blocks of another term follow
    slice: Extent = 0  # of split-K
    row_limit: Extent | None = None  # where its rows end, if before the result's do
    mask: Mask | None = None  # the part of the result that it may touch

    @property
    def origin(self) -> Pair:
        return self.row, self.column

    def window(self, matrix: Matrix, offset: Pair, shape: Pair) -> Matrix:
        """A part of this tile, in the result or in a matrix of its shape."""
        if self.row_limit is not None:
            matrix = dataclasses.replace(matrix, shape=(sympy.sympify(self.row_limit), matrix.shape[1]))
        corner = self.row + offset[0], self.column + offset[1]
        if self.mask:
            return dataclasses.replace(matrix.window(corner, shape, (True, True)), mask=self.mask.at(corner))
        return matrix.window(corner, shape, self.clips)


class Scheduler(Protocol):
    """Every thread of a cluster must walk the same tiles, whatever its role."""

    @property
    def clusters(self) -> Extent:
        """The most that may have work."""

    def start(self, g: DeviceBuilder) -> None:
        """What whole warps do once, before they take their roles."""

    def tiles(self, g: DeviceBuilder) -> AbstractContextManager[WorkTile]:
        """Its body runs once for each of this block's tiles."""
