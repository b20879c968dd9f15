"""With a triangular factor a tile skips the K blocks that are all zero, and the longest tiles go first."""

from collections.abc import Iterator
from contextlib import contextmanager

import sympy
from dace.symbolic import CMod, IfExpr, int_ceil, int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.raster import RasterScheduler, rasterized
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.tile_space import TileSpace

_GROUP_SIDE = 512  # the tiles of a raster group should be about equally long


class TriangularScheduler(RasterScheduler):
    def __init__(self, space: TileSpace, axis: int, *, grows: bool, persistent: bool) -> None:
        """Along the result's `axis` the sums grow longer, or shorter."""
        super().__init__(space, persistent=persistent)
        self._axis, self._grows = axis, grows

    @contextmanager
    def numbers(self, g: DeviceBuilder, count: Extent) -> Iterator[Extent]:
        """In serpentine order: every other round is dealt out backwards, which evens out the clusters' work."""
        if not self.persistent:
            yield self.own_cluster(g)
            return
        first, clusters, count = self.own_cluster(g), self.launched_clusters(g), g.let("tiles", count)
        with g.loop("tile", first, count, clusters) as number:
            backwards = sympy.Min(number - first + clusters, count) - 1 - first
            is_even_round = sympy.Eq(CMod(int_floor(number, clusters), 2), 0)
            yield g.let("serpentine_tile", IfExpr(is_even_round, number, backwards))

    def in_matrix(self, g: DeviceBuilder, number: Extent) -> WorkTile:
        space, axis = self.space, self._axis
        side, other_side = space.cluster_shape[axis], space.cluster_shape[1 - axis]
        tiles_along, tiles_across = space.grid[axis], space.grid[1 - axis]
        along, across = rasterized(g, number, (tiles_along, tiles_across), max(1, _GROUP_SIDE // side))
        start = side * (tiles_along - 1 - along if self._grows else along)
        work = self.at(g, (other_side * across, start) if axis else (start, other_side * across))

        runs, run_depth = space.k_blocks / space.k_block_multiple, space.k_block_multiple * space.k_depth
        if self._grows:
            return self.narrowed(g, work, 0, sympy.Min(runs, int_ceil(start + side, run_depth)))
        return self.narrowed(g, work, int_floor(start, run_depth), runs)
