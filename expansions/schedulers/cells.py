"""Only the tiles in those cells of the result that a guard has passed, or only those in the others."""

import dataclasses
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
    grid: Pair  # of one matrix's cells
    matrix: Extent
    origin: Pair  # of the scheduler's tiles in the whole result
    half: Triangle | None  # the cells beyond it are never computed
    wanted: int
    any_failed: dace.Memlet | None = None  # whether any flag is set, if that is known

    def flag_at(self, origin: Pair) -> dace.Memlet:
        down, across = self._cell(origin)
        return dace.Memlet(data=self.flags, subset=point([(self.matrix * self.grid[0] + down) * self.grid[1] + across]))

    @contextmanager
    def if_wanted(self, g: DeviceBuilder, origin: Pair) -> Iterator[None]:
        with g.branch("in_half", self._is_in_half(origin)):
            flag = g.load_integer("failed", self.flag_at(origin))
            with g.branch("own_cell", sympy.Eq(flag, self.wanted)):
                yield

    def _is_in_half(self, origin: Pair) -> sympy.Basic:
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
        with self._inner.tiles(g) as work, self._cells.if_wanted(g, work.origin):
            yield dataclasses.replace(work, is_conditional=True)
