"""Split-K: several blocks share a tile, each with a slice of its K."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent


class SplitKScheduler:
    """Each of the `slices` has a cluster for every tile, whose blocks split that slice again if `cluster_k` says so."""

    def __init__(self, whole: RasterScheduler, slices: Extent) -> None:
        self._whole, self._space, self._slices = whole, whole.space, slices

    @property
    def clusters(self) -> Extent:
        return self._space.tiles * self._slices

    def start(self, g: DeviceBuilder) -> None:
        pass

    @contextmanager
    def tiles(self, g: DeviceBuilder) -> Iterator[WorkTile]:
        with self._whole.numbers(g, self.clusters) as number:
            own_slice = g.let("k_slice", int_floor(number, self._space.tiles) if self._slices != 1 else 0)
            work = self._whole.tile(g, g.let("in_slice", number - own_slice * self._space.tiles))
            yield dataclasses.replace(self._share(g, work, own_slice), slice=own_slice, may_be_empty=True)

    def _share(self, g: DeviceBuilder, work: WorkTile, own_slice: Extent) -> WorkTile:
        """The first shares get one more run of K blocks than the last."""
        cluster_k, unit = self._space.cluster_k, self._space.k_block_multiple
        shares = self._slices * cluster_k
        own = g.let("share", cluster_k * own_slice + (CMod(g.block, cluster_k) if cluster_k > 1 else 0))
        first, stop = (int_floor(k_block, unit) for k_block in work.k_blocks)
        each = g.let("runs_each", int_floor(stop - first, shares))
        left_over = g.let("runs_left", CMod(stop - first, shares))

        def start_of(share: Extent) -> Extent:
            return first + each * share + sympy.Min(share, left_over)

        return self._whole.narrowed(g, work, start_of(own), start_of(own + 1))
