"""The three ways in which a finished tile reaches the result: from registers, in vectors, and by TMA."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import dace
import sympy
from dace.symbolic import CMod

from sdfg_mma.arch.swizzle import SECTOR_BYTES, WIDEST_SWIZZLE, swizzle_for
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.builder.host import TensorMap
from sdfg_mma.expansions.epilogue.base import Epilogue
from sdfg_mma.expansions.epilogue.finishing import Finisher
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product


class DirectStore(Epilogue):
    """Every thread writes the elements that it holds; if `wide`, as many at once as the call's alignment allows."""

    def __init__(self, finisher: Finisher, *, wide: bool = False) -> None:
        self._finisher, self._wide = finisher, wide

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        finisher = self._finisher
        if finisher.product.strip_axes:
            return finisher.finish_and_store(tile, work)
        window = work.window(finisher.product.y, tile.offset, tile.shape)
        finisher.g.store("store_Y", finisher.finish(tile, work), window, wide=self._wide)


class Subtile(NamedTuple):
    """The part of a wave's tile that passes through shared memory at once."""

    shape: tuple[int, int]
    swizzle: int
    grid: tuple[int, int]  # of such parts in the wave's tile

    @classmethod
    def of(cls, tiling: MmaTiling, product: Product) -> "Subtile | None":
        """Whole fragments, in lines as wide as a swizzle if possible. None if those would not fill a sector."""
        if "staging" not in tiling.shared_memory or product.strip_axes:
            return None
        y = product.y
        wave, fragment, axis = tiling.wave_shape, tiling.instruction.y.shape, y.layout.contiguous_axis
        width = math.gcd(wave[axis], max(fragment[axis], WIDEST_SWIZZLE // y.dtype.bytes))
        if (line_bytes := width * y.dtype.bytes) < SECTOR_BYTES:
            return None
        room = tiling.shared_memory["staging"].shape[-1] // line_bytes
        lines = max(
            count for count in sympy.divisors(wave[1 - axis]) if count <= room and count % fragment[1 - axis] == 0
        )
        rows, columns = (lines, width) if axis else (width, lines)
        return cls((rows, columns), swizzle_for(line_bytes), (wave[0] // rows, wave[1] // columns))


class StagedStore(Epilogue):
    """Each wave passes its tile through shared memory, a subtile at a time, and writes whole lines."""

    def __init__(self, finisher: Finisher, tiling: MmaTiling, subtile: Subtile, wave: Extent, buffers: int = 1) -> None:
        g, y = finisher.g, finisher.product.y
        self._g, self._finisher, self._subtile, self._wave, self._buffers = g, finisher, subtile, wave, buffers
        shape = tiling.waves, buffers, *subtile.shape
        layout = y.dtype, y.layout.contiguous_axis, shape, subtile.swizzle
        self._staging = g.once("staging", lambda: g.shared_tiles("result_staging", *layout))

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        g = self._g
        with self._subtiles(tile, work) as (values, buffer, window):
            g.synchronize("wave")
            g.store("stage_Y", values, buffer)
            g.synchronize("wave")
            g.copy_from_tile(buffer, window)

    @contextmanager
    def _subtiles(self, tile: WaveTile, work: WorkTile) -> Iterator[tuple[Fragments, Matrix, Matrix]]:
        """Loops over the finished values of each, its buffer, and its window of the result."""
        g, (down, across) = self._g, self._subtile.grid
        grid = tile.fragments.grid[0] // down, tile.fragments.grid[1] // across
        with g.unrolled("subtile_row", down) as i, g.unrolled("subtile_column", across) as j:
            part = tile.part((grid[0] * i, grid[1] * j), grid)
            buffer = Matrix.whole(*self._staging, self._wave, CMod(across * i + j, self._buffers))
            window = work.window(self._finisher.product.y, part.offset, part.shape)
            yield self._finisher.finish(part, work), buffer, window


class TmaStore(StagedStore):
    """TMA writes the lines, while the wave moves on, in a call in which `is_aligned` is not 0."""

    def __init__(
        self,
        finisher: Finisher,
        tiling: MmaTiling,
        subtile: Subtile,
        wave: Extent,
        tensor_map: TensorMap,
        is_aligned: dace.symbol,
    ) -> None:
        spare_bytes = finisher.g.arch.shared_bytes - tiling.shared_bytes
        room = 1 + spare_bytes // tiling.shared_memory["staging"].bytes
        buffers = max(count for count in sympy.divisors(math.prod(subtile.grid)) if count <= room)
        super().__init__(finisher, tiling, subtile, wave, buffers)
        self._tensor_map, self._is_aligned = tensor_map, is_aligned
        self._is_leader = sympy.Eq(CMod(finisher.g.thread, tiling.instruction.threads), 0)

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        g, by_tma = self._g, sympy.Ne(self._is_aligned, 0)
        if work.row_limit is not None:  # the tensor map clips only where the result ends
            by_tma &= work.row + tile.offset[0] + tile.shape[0] <= work.row_limit
        with self._subtiles(tile, work) as (values, buffer, window):
            with g.branch("leader", self._is_leader):
                g.wait("store", pending=self._buffers - 1)
            g.synchronize("wave")
            g.store("stage_Y", values, buffer)
            g.fence("store")
            g.synchronize("wave")
            with g.branch("by_tma", by_tma), g.branch("leader", self._is_leader):
                g.tma_store(self._tensor_map, buffer, window)
            with g.otherwise("by_threads"):
                g.copy_from_tile(buffer, window)
            with g.branch("leader", self._is_leader):
                g.commit("store")  # even an empty group, since the wait counts one for each buffer

    def drain(self) -> None:
        self._g.wait("store")
