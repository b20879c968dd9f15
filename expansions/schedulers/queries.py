"""Dealing out an attention's tiles of queries, each with the blocks of keys that it sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import CMod, IfExpr, int_ceil, int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent, at_least, at_most, provably_multiple, unravel
from sdfg_mma.planning.attention import Tiles
from sdfg_mma.planning.bands import Band
from sdfg_mma.product.attention import Attention
from sdfg_mma.product.matrix import Pair


@dataclass(frozen=True)
class Skipping:
    """Keys outside the band are left out where `is_wanted` is not 0, unless a kernel has set the flag."""

    band: Band
    is_wanted: Extent
    flag: dace.Memlet


class QueryScheduler:
    """A tile's `k_blocks` are its blocks of keys. It has at least one, if there are any."""

    def __init__(
        self,
        host: HostBuilder,
        attention: Attention,
        tiles: Tiles,
        slices: Extent,
        skipping: Skipping | None,
        *,
        persistent: bool,
    ) -> None:
        self._attention, self._tiles, self._slices, self._skipping = attention, tiles, slices, skipping
        self._persistent, self._down = (
            persistent,
            host.evaluate("query_tiles", int_ceil(attention.query_count, tiles.queries)),
        )
        self._total = host.evaluate("key_blocks", int_ceil(attention.key_count, tiles.keys))
        # A resident block takes a long tile with a short one, so that all have equal work.
        self._in_pairs = persistent and skipping is not None and skipping.band.is_triangular
        across = 1 if tiles.scores.is_staged else at_least(1, int_ceil(attention.columns, tiles.columns))
        self._grid = attention.count, host.evaluate("places", int_ceil(self._down, 1 + self._in_pairs)), across, slices
        self.clusters = host.evaluate("tiles", sympy.Mul(*self._grid))  # as arguments, these take no registers
        self._skips: Extent = 0

    def start(self, g: DeviceBuilder) -> None:
        if skipping := self._skipping:
            self._skips = g.assign(g.variable("skips"), 0)
            with g.branch("may_skip", sympy.Ne(skipping.is_wanted, 0)):
                g.assign(self._skips, IfExpr(g.load_integer("not_finite", skipping.flag) > 0, 0, 1))

    @contextmanager
    def tiles(self, g: DeviceBuilder) -> Iterator[WorkTile]:
        attention, tiles = self._attention, self._tiles
        with self._numbers(g) as number:
            names = "matrix", "place", "tile_column", "slice"
            matrix, place, column, own_slice = map(g.let, names, unravel(number, self._grid))
            g.select(attention.batch, matrix)
            with self._rows(g, place) as row:
                sides = (attention.query_count, tiles.queries), (attention.columns, tiles.columns)
                rows_clip, columns_clip = (not provably_multiple(*side) for side in sides)
                yield WorkTile(
                    row=row,
                    column=tiles.columns * column,
                    clips=(rows_clip, columns_clip),
                    k_blocks=self._key_blocks(g, row, own_slice),
                    k_elements=(0, attention.key_count),
                    slice=own_slice,
                )

    @contextmanager
    def _numbers(self, g: DeviceBuilder) -> Iterator[Extent]:
        if not self._persistent:
            yield g.block
            return
        with g.loop("tile", g.block, self.clusters, g.grid_size(), unroll=1) as number:
            yield number

    @contextmanager
    def _rows(self, g: DeviceBuilder, place: Extent) -> Iterator[Extent]:
        """The last come first, since under a causal mask they take longest."""
        height, last = self._tiles.queries, self._down - 1 - place
        if not self._in_pairs:
            yield g.let("row", height * last)
            return
        with g.loop("of_pair", 0, g.let("in_pair", at_most(2, last - place + 1)), unroll=1) as which:
            yield g.let("row", height * (last + which * (place - last)))

    def _key_blocks(self, g: DeviceBuilder, row: Extent, own_slice: Extent) -> Pair:
        width, slices = self._tiles.keys, self._slices
        first, stop = 0, self._total
        if self._skipping:
            first, stop = g.assign(g.variable("first_block"), 0), g.assign(g.variable("stop_block"), stop)
            band = self._skipping.band
            with g.branch("skips", sympy.Ne(self._skips, 0)):
                for bound in band.last_keys(at_most(row + self._tiles.queries, self._attention.query_count) - 1):
                    g.assign(stop, at_most(stop, at_least(slices, int_floor(at_least(0, bound), width) + 1)))
                for bound in band.first_keys(row):
                    g.assign(first, at_least(first, at_most(stop - slices, int_floor(at_least(0, bound), width))))
        if slices == 1:
            return first, stop
        each, longer = g.let("each", int_floor(stop - first, slices)), g.let("longer", CMod(stop - first, slices))
        own_first, own_stop = (first + n * each + at_most(longer, n) for n in (own_slice, own_slice + 1))
        return g.let("own_first", own_first), g.let("own_stop", own_stop)
