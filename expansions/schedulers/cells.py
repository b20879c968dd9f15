"""Only the tiles in those cells of the result that a guard has passed, or only those in the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.work import Scheduler, WorkTile
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.residues import CELL
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.matrix import Pair


@dataclass(frozen=True)
class Cells:
    flags: str  # a container with 1 for each cell of each matrix that has failed, else 0
    matrix: Extent
    origin: Pair  # of the scheduler's tiles in the whole result
    half: Triangle | None  # the cells beyond it have no flag
    wanted: int | None  # None while the flags are not set yet

    def flag_at(self, origin: Pair) -> dace.Memlet:
        return dace.Memlet(data=self.flags, subset=point([self.matrix, *self._cell(origin)]))

    def has_flag(self, origin: Pair) -> sympy.Basic:
        down, across = self._cell(origin)
        return sympy.true if self.half is None else down >= across if self.half.lower else down <= across

    def _cell(self, origin: Pair) -> Pair:
        return int_floor(self.origin[0] + origin[0], CELL), int_floor(self.origin[1] + origin[1], CELL)


class CellScheduler:
    def __init__(self, inner: Scheduler, cells: Cells) -> None:
        self._inner, self._cells = inner, cells

    @property
    def clusters(self) -> Extent:
        return self._inner.clusters

    def start(self, g: DeviceBuilder) -> None:
        self._inner.start(g)

    @contextmanager
    def tiles(self, g: DeviceBuilder) -> Iterator[WorkTile]:
        cells = self._cells
        with self._inner.tiles(g) as work, g.branch("in_half", cells.has_flag(work.origin)):
            is_own = cells.wanted is None or sympy.Eq(
                g.load_integer("failed", cells.flag_at(work.origin)), cells.wanted
            )
            with g.branch("own_cell", is_own):
                yield work
