"""The plain order of tiles: down the columns of one group of rows after another."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.tile_space import TileSpace
from sdfg_mma.product.matrix import Pair

GROUP_ROWS = 2048  # blocks that run together then cover a near square of the result, whose operands fit in L2


class RasterScheduler:
    """A persistent grid strides over the tiles; any other has a cluster for each."""

    def __init__(self, space: TileSpace, *, persistent: bool = False, after: Extent | None = None) -> None:
        """If the grid serves several products, `after` is how many numbers those before this one take."""
        self.space, self.persistent, self._after = space, persistent, after

    @property
    def clusters(self) -> Extent:
        return self.space.tiles

    def start(self, g: DeviceBuilder) -> None:
        pass

    @contextmanager
    def tiles(self, g: DeviceBuilder) -> Iterator[WorkTile]:
        with self.numbers(g, self.space.tiles) as number:
            yield self.tile(g, number)

    @contextmanager
    def numbers(self, g: DeviceBuilder, count: Extent) -> Iterator[Extent]:
        """Deals out the numbers below `count`."""
        own = self.own_cluster(g)
        if not self.persistent:
            own = own if self._after is None else g.let("own_tile", own - self._after)
            with g.branch("own_product", self._after is None or sympy.And(own >= 0, own < count)):
                yield own
            return
        tiles, clusters = g.let("tiles", count), self.launched_clusters(g)
        first = CMod(own + clusters - CMod(self._after, clusters), clusters) if self._after else own
        with g.loop("tile", first, tiles, clusters) as number:
            yield number

    def tile(self, g: DeviceBuilder, number: Extent) -> WorkTile:
        space = self.space
        if space.batch:
            tiles_in_matrix = space.tiles_in_matrix
            g.select(space.batch, int_floor(number, tiles_in_matrix))
            number = g.let("in_matrix", CMod(number, tiles_in_matrix))
        return self.in_matrix(g, number)

    def in_matrix(self, g: DeviceBuilder, number: Extent) -> WorkTile:
        rows, columns = self.space.cluster_shape
        tile_m, tile_n = rasterized(g, number, self.space.grid, max(1, GROUP_ROWS // rows))
        return self.at(g, (rows * tile_m, columns * tile_n))

    def at(self, g: DeviceBuilder, origin: Pair) -> WorkTile:
        """This block's part of the cluster's tile at `origin`, with all of K."""
        space = self.space
        down, across = place_in_cluster(g, space.cluster)
        return WorkTile(
            row=g.let("row", origin[0] + space.block_shape[0] * down),
            column=g.let("column", origin[1] + space.block_shape[1] * across),
            clips=space.clips("Y"),
            k_blocks=(0, space.k_blocks),
            k_elements=(0, space.extents[2]),
        )

    def narrowed(self, g: DeviceBuilder, work: WorkTile, first_run: Extent, stop_run: Extent) -> WorkTile:
        """With only some of K. A run is `k_block_multiple` K blocks."""
        unit, depth = self.space.k_block_multiple, self.space.k_depth
        first = g.let("first_k_block", unit * first_run)
        stop = g.let("last_k_block", unit * stop_run - 1) + 1
        elements = depth * first, sympy.Min(depth * stop, self.space.extents[2])
        return dataclasses.replace(work, k_blocks=(first, stop), k_elements=elements)

    def own_cluster(self, g: DeviceBuilder) -> Extent:
        return int_floor(g.block, self.space.cluster_size)

    def launched_clusters(self, g: DeviceBuilder) -> Extent:
        return g.let("clusters", int_floor(g.grid_size(), self.space.cluster_size))


def rasterized(g: DeviceBuilder, number: Extent, grid: Pair, group_size: int) -> Pair:
    """The row and the column of the tile of this number, where groups are `group_size` tiles high."""
    tiles_m, tiles_n = grid
    group_start = g.let("raster_start", group_size * int_floor(number, group_size * tiles_n))
    group_height = g.let("raster_height", sympy.Min(group_size, tiles_m - group_start))
    in_group = g.let("in_raster_group", number - group_start * tiles_n)
    return group_start + CMod(in_group, group_height), int_floor(in_group, group_height)


def place_in_cluster(g: DeviceBuilder, cluster: tuple[int, int]) -> Pair:
    """Neighbouring blocks lie below each other."""
    down, across = cluster
    row = CMod(g.block, down) if down > 1 else 0
    column = CMod(int_floor(g.block, down), across) if across > 1 else 0
    return row, column
