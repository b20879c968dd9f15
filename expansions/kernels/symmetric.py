"""A symmetric matrix times a vector. A block reads one tile of the stored triangle, and uses it for its image too.

Each row of tiles gets one partial sum from every tile in it, and two from the one on the diagonal.
"""

import dataclasses

import sympy
from dace.symbolic import CMod, IfExpr, int_ceil, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.arch.instructions import streaming
from sdfg_mma.expansions.accumulators.scalar import summed_over_block
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.split_k import Slices
from sdfg_mma.expansions.kernels.parts import Workspace, new_kernel
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.alignment import Aligned, alignment
from sdfg_mma.planning.plan import Plan
from sdfg_mma.product.forms import Formed, triangle_of
from sdfg_mma.product.matrix import Matrix


def launch_symmetric(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    assert workspace.slices is not None
    g, tiles, side = new_kernel(host, plan), plan.space.grid[0], plan.tiling.k_depth
    blocks_per_matrix = int_ceil(tiles, 2) * (tiles + 1)
    g.select(plan.product.batch, int_floor(g.block, blocks_per_matrix))
    far, near, is_tile = _folded_tile(g, CMod(g.block, blocks_per_matrix), tiles)
    with g.branch("tile", is_tile):
        tile = _Tile(g, plan, far, near)
        if plan.space.may_fill(m=2 * side) and alignment(tile.stored.stored) != Aligned.NEVER:
            aligned = host.aligned("A", tile.stored.stored)
            with g.branch("whole", sympy.And(sympy.Ne(aligned, 0), near < far, side * (far + 1) <= plan.product.m)):
                tile.multiply(whole=True)
            with g.otherwise("edge"):
                tile.multiply(whole=False)
        else:
            tile.multiply(whole=False)
        tile.store(workspace.slices)
    g.launch(plan.product.count * blocks_per_matrix, plan.tiling.threads)


def _folded_tile(g: DeviceBuilder, number: Extent, tiles: Extent) -> tuple[Extent, Extent, sympy.Basic]:
    """A short and a long row of the triangle make one row of the grid. The middle one would appear twice."""
    short = g.let("short_row", int_floor(number, tiles + 1))
    place = g.let("place", CMod(number, tiles + 1))
    far = g.let("far", IfExpr(place <= short, short, tiles - 1 - short))
    near = g.let("near", IfExpr(place <= short, place, place - short - 1))
    return far, near, sympy.Or(place <= short, 2 * short + 1 < tiles)


class _Tile:
    """Each warp takes some rows. Their sums are its own, and those of the image are shared by all warps."""

    def __init__(self, g: DeviceBuilder, plan: Plan, far: Extent, near: Extent) -> None:
        self.g, self.product, self.tiling = g, plan.product, plan.tiling
        stored, triangle = plan.product.a.stored, triangle_of(plan.product.a)
        assert triangle is not None
        self.conjugate, self.hermitian = plan.product.conjugated[0], triangle.hermitian
        if stored.layout.contiguous_axis != COLUMNS:
            stored, triangle = stored.transposed(), triangle.transposed()
            self.conjugate ^= triangle.hermitian
        self.stored = Formed.over(stored, dataclasses.replace(triangle, mirrored=False))
        self.lower = triangle.lower

        tiling, along = plan.tiling, plan.tiling.instruction
        self.place = (far, near) if self.lower else (near, far)
        self.wave = g.wave_of_thread()
        self.row = g.let("row", tiling.k_depth * self.place[0] + tiling.wave_shape[0] * self.wave)
        self.column = g.let("column", tiling.k_depth * self.place[1])

        run = along.layout("A").values
        across = streaming(along.accumulator_type, "A", "across", run, along.k // run)
        self.sums = g.fragments("accumulators", along, "Y", tiling.fragment_grid("Y"))
        self.image_sums = g.fragments("image_accumulators", across, "Y", (tiling.k_steps, 1))
        g.zero(self.sums)
        g.zero(self.image_sums)
        self.image_x = self._load_x(self.image_sums, self.row, self.sums.grid[0])

    def multiply(self, *, whole: bool) -> None:
        """A whole tile is aligned, and lies off the diagonal and within the matrix."""
        g, along = self.g, self.tiling.instruction
        matrix: Matrix = self.stored.stored if whole else self.stored
        a = g.fragments("a_fragments", along, "A", self.tiling.fragment_grid("A"))
        image = g.fragments("image_fragment", self.image_sums.instruction, "A", (1, 1))
        past_diagonal = 1 if self.lower else -1  # which the tile itself has counted
        with g.unrolled("k_step", self.tiling.k_steps) as step:
            column = self.column + along.k * step
            g.load(a, matrix.window((self.row, column), a.shape, (not whole, not whole)), in_vectors=whole)
            mask = None if whole else (self.lower, self.row - column)
            self._add_product(self.sums, a, self._load_x(self.sums, column, 1), self.conjugate, mask)
            with g.unrolled("row_group", a.grid[0]) as group:
                g.transpose(_one(a, group), image)
                mask = None if whole else (not self.lower, column - self.row - along.m * group + past_diagonal)
                conjugate = self.conjugate != self.hermitian
                self._add_product(_one(self.image_sums, step), image, _one(self.image_x, group), conjugate, mask)

    def store(self, slices: Slices) -> None:
        down, across = self.place
        with summed_over_block(self.g, self.sums, 0, waves=1):
            self._store(self.sums, slices.at(across + int(not self.lower)), self.row)
        with summed_over_block(self.g, self.image_sums, self.wave, self.tiling.waves):
            self._store(self.image_sums, slices.at(down + int(self.lower)), self.column)

    def _load_x(self, sums: Fragments, start: Extent, count: int) -> Fragments:
        """`count` fragments of the vector, for the instruction of these sums."""
        x = self.g.fragments("x_fragments", sums.instruction, "B", (count, 1))
        self.g.load(x, self.product.b.window((start, 0), x.shape, (True, False)))
        self.g.scale("scale_B", x, self.product.scales[1])
        return x

    def _add_product(
        self, sums: Fragments, a: Fragments, x: Fragments, conjugate: bool, mask: tuple[bool, Extent] | None
    ) -> None:
        """Zeros would not do for a mask, since x may hold an Inf."""
        triangle, diagonal = ("lower" if mask[0] else "upper", mask[1]) if mask else ("", 0)
        self.g.mma(sums, a, x, conjugated=(conjugate, self.product.conjugated[1]), triangle=triangle, diagonal=diagonal)

    def _store(self, sums: Fragments, target: Matrix, row: Extent) -> None:
        unpadded = dataclasses.replace(target, shape=self.product.y.shape)
        self.g.store("store_slice", sums, unpadded.window((row, 0), sums.shape, (True, False)))


def _one(fragments: Fragments, number: Extent) -> Fragments:
    return fragments.part((number, 0), (1, 1))
