"""Tiles that depend on integer arrays. Only the device reads those, so the host never waits for them."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import dace
import sympy
from dace.symbolic import CMod, IfExpr

from sdfg_mma.arch.instructions import WARP
from sdfg_mma.codegen.guards import DataFault
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.expansions.schedulers.work import Scheduler, WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.tile_space import TileSpace
from sdfg_mma.product.indirection import Pick, RowGroups


class GroupedScheduler:
    """Each group of rows has tiles of its own, and a persistent grid strides over those of all groups."""

    def __init__(self, space: TileSpace, groups: RowGroups, flag: dace.Memlet) -> None:
        self._space, self._groups, self._flag = space, groups, flag
        self._valid_groups: Extent = 0

    @property
    def clusters(self) -> Extent:
        """Each group may end in a tile that is not full."""
        rows = self._space.extents[0] + self._space.cluster_shape[0] * self._groups.count
        return self._with_rows(rows).space.tiles

    def start(self, g: DeviceBuilder) -> None:
        """Every warp checks all offsets, so that after a bad one nothing is read or written."""
        is_bad = g.assign(g.variable("bad_offset"), 0)
        with g.loop("checked_group", CMod(g.thread, WARP), self._groups.count, WARP) as group:
            start, stop = self._bounds(g, group, dace.int64)
            with g.branch("bad_offset", sympy.Or(start < 0, stop < start, stop > self._space.extents[0])):
                g.assign(is_bad, 1)
                g.report(DataFault.OFFSETS, self._flag)
        any_is_bad = sympy.Ne(g.in_any_lane("any_bad_offset", is_bad), 0)
        self._valid_groups = g.let("groups", IfExpr(any_is_bad, 0, self._groups.count))

    @contextmanager
    def tiles(self, g: DeviceBuilder) -> Iterator[WorkTile]:
        grid = RasterScheduler(self._space, persistent=True)
        clusters = grid.launched_clusters(g)
        upcoming = g.assign(g.variable("next_tile"), grid.own_cluster(g))  # counted from the group's first
        with g.loop("row_group", 0, self._valid_groups, unroll=1) as group:
            g.assign(self._groups.index, group)
            start, stop = self._bounds(g, group, dace.int32)
            within = self._with_rows(g.let("group_rows", stop - start))
            tiles = g.let("group_tiles", within.space.tiles)
            with g.loop("tile", upcoming, tiles, clusters, unroll=1) as number:
                work = within.tile(g, number)
                yield dataclasses.replace(work, row=g.let("first_row", start + work.row), row_limit=stop)
                g.assign(upcoming, number + clusters)
            g.assign(upcoming, upcoming - tiles)

    def _bounds(self, g: DeviceBuilder, group: Extent, dtype: dace.typeclass) -> tuple[dace.symbol, dace.symbol]:
        start, stop = self._groups.bounds(group)
        return g.load_integer("group_start", start, dtype), g.load_integer("group_stop", stop, dtype)

    def _with_rows(self, rows: Extent) -> RasterScheduler:
        _, n, k = self._space.extents
        return RasterScheduler(dataclasses.replace(self._space, extents=(rows, n, k)))


class PickingScheduler:
    """Reads each tile's picked indices. A tile with one that lies outside its axis is reported, and left out."""

    def __init__(self, inner: Scheduler, picks: Sequence[Pick], flag: dace.Memlet) -> None:
        self._inner, self._picks, self._flag = inner, picks, flag

    @property
    def clusters(self) -> Extent:
        return self._inner.clusters

    def start(self, g: DeviceBuilder) -> None:
        self._inner.start(g)

    @contextmanager
    def tiles(self, g: DeviceBuilder) -> Iterator[WorkTile]:
        with self._inner.tiles(g) as work:
            valid = [
                g.load_index(one.index, one.array.element(one.position), one.extent, self._flag) for one in self._picks
            ]
            with g.branch("valid_picks", sympy.And(*valid)):
                yield dataclasses.replace(work, is_conditional=True)
