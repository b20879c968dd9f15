"""A symmetric matrix times a vector. A block reads one tile of the stored triangle, and uses it for its image too.

Each row of tiles gets one partial sum from every tile in it, and two from the one on the diagonal.
"""

import dataclasses

import sympy
from dace.symbolic import CMod, IfExpr, int_ceil, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.arch.instructions import streaming
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.parts import part_window
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.sums import summed_over_block
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import FragmentScale, FragmentStore, FragmentTranspose
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.alignment import Aligned, alignment
from sdfg_mma.product.forms import Formed, triangle_of
from sdfg_mma.product.matrix import Matrix, Pair


def symmetric_parts(plan: Plan) -> sympy.Expr:
    return plan.tile_grid[0] + 1


def launch_symmetric(host: GraphBuilder, plan: Plan) -> None:
    g, tiles, side = KernelBuilder(plan), plan.tile_grid[0], plan.tiling.k_depth
    blocks_per_matrix = int_ceil(tiles, 2) * (tiles + 1)
    g.select(plan.product.batch, int_floor(g.symbol("block"), blocks_per_matrix))
    far, near, is_tile = _folded_tile(g, CMod(g.symbol("block"), blocks_per_matrix), tiles)
    with g.branch("tile", is_tile):
        tile = _Tile(g, far, near)
        if plan.may_fill("M", 2 * side) and alignment(tile.stored.stored) != Aligned.NEVER:
            aligned = host.aligned("A", tile.stored.stored)
            with g.branch("whole", sympy.And(sympy.Ne(aligned, 0), near < far, side * (far + 1) <= plan.product.m)):
                tile.multiply(whole=True)
            with g.otherwise("edge"):
                tile.multiply(whole=False)
        else:
            tile.multiply(whole=False)
        tile.store()
    g.launch_from(host, blocks=plan.product.count * blocks_per_matrix)


def _folded_tile(g: KernelBuilder, number: Extent, tiles: Extent) -> tuple[Extent, Extent, sympy.Basic]:
    """A short and a long row of the triangle make one row of the grid. The middle one would appear twice."""
    short, place = g.let("short_row", int_floor(number, tiles + 1)), g.let("place", CMod(number, tiles + 1))
    far = g.let("far", IfExpr(place <= short, short, tiles - 1 - short))
    near = g.let("near", IfExpr(place <= short, place, place - short - 1))
    return far, near, sympy.Or(place <= short, 2 * short + 1 < tiles)


class _Tile:
    """Each warp takes some rows. Their sums are its own, and those of the image are shared by all warps."""

    def __init__(self, g: KernelBuilder, far: Extent, near: Extent) -> None:
        self.g, a, triangle = g, g.plan.product.a, triangle_of(g.plan.product.a)
        assert triangle is not None
        stored, self.conjugate, self.hermitian = a.stored, g.plan.product.conjugated[0], triangle.hermitian
        if stored.layout.contiguous_axis != COLUMNS:
            stored, triangle = stored.transposed(), triangle.transposed()
            self.conjugate ^= triangle.hermitian
        self.stored, self.lower = Formed.over(stored, dataclasses.replace(triangle, mirrored=False)), triangle.lower
        self.place, self.wave = (far, near) if self.lower else (near, far), g.wave_of_thread()
        self.row = g.let("row", g.tiling.k_depth * self.place[0] + g.tiling.wave_shape[0] * self.wave)
        self.column = g.let("column", g.tiling.k_depth * self.place[1])

        run, image_tile = g.instruction.layout("A").values, (g.tiling.k_steps, 1)
        across = streaming(g.instruction.accumulator_type, "A", "across", run, g.instruction.k // run)
        self.image = g.plan.with_tiling(MmaTiling(instruction=across, wave_tile=image_tile, k_warps=g.tiling.waves))
        self.sums = g.zeroed("accumulators")
        with g.working_on(self.image):
            self.image_sums = g.zeroed("image_accumulators")
            self.image_x = self._load_x(self.row, g.tiling.k_depth // g.tiling.k_warps * self.groups)

    @property
    def groups(self) -> int:
        """The fragments that make up a warp's rows."""
        return self.sums.grid[0]

    def multiply(self, *, whole: bool) -> None:
        """A whole tile is aligned, and lies off the diagonal and within the matrix."""
        g, (lines, _, k) = self.g, self.g.instruction.shape
        matrix: Matrix = self.stored.stored if whole else self.stored
        a, strict = Fragments.whole(*g.fragments("a_fragments", "A")), 1 if self.lower else -1
        with g.unrolled("k_step", g.tiling.k_steps) as step:
            column, clip = self.column + k * step, not whole
            g.load("A", a, matrix.window((self.row, column), (lines * self.groups, k), (clip, clip)), in_vectors=whole)
            mask = None if whole else (self.lower, self.row - column)
            self._add_product(self.sums, a, self._load_x(column, k), self.conjugate, mask)
            with g.working_on(self.image), g.unrolled("row_group", self.groups) as group:
                image = Fragments.whole(*g.fragments("image_fragment", "A", grid=(1, 1)))
                g.add(FragmentTranspose, "mirror", operand="A", _fragments=_one(a, group), _result=image)
                mask = None if whole else (not self.lower, column - self.row - lines * group + strict)
                conjugate = self.conjugate != self.hermitian
                self._add_product(_one(self.image_sums, step), image, _one(self.image_x, group), conjugate, mask)

    def store(self) -> None:
        g, (down, across) = self.g, self.place
        with summed_over_block(g, self.sums, 0):
            self._store_part(self.sums, across + int(not self.lower), (self.row, 0))
        with g.working_on(self.image), summed_over_block(g, self.image_sums, self.wave):
            self._store_part(self.image_sums, down + int(self.lower), (self.column, 0))

    def _load_x(self, start: Extent, count: int) -> Fragments:
        g = self.g
        fragments = Fragments.whole(*g.fragments("x_fragments", "B", grid=(count // g.instruction.k, 1)))
        g.load("B", fragments, g.plan.product.b.window((start, 0), (count, 1), (True, False)))
        if (scale := g.plan.product.scales[1]) != 1:
            g.add(FragmentScale, "scale_B", operand="B", factor=scale, _fragments=fragments, _result=fragments)
        return fragments

    def _add_product(
        self, sums: Fragments, a: Fragments, x: Fragments, conjugate: bool, mask: tuple[bool, Extent] | None
    ) -> None:
        """Zeros would not do for a mask, since x may hold an Inf."""
        masked = {"triangle": "lower" if mask[0] else "upper", "diagonal": mask[1]} if mask else {}
        self.g.mma(sums, a, x, k_block=None, conjugated=(conjugate, self.g.plan.product.conjugated[1]), **masked)

    def _store_part(self, sums: Fragments, part: Extent, corner: Pair) -> None:
        window = part_window(self.g, part, corner)
        self.g.add(FragmentStore, "store_part", operand="Y", _fragments=sums, _matrix=window)


def _one(fragments: Fragments, number: Extent) -> Fragments:
    return fragments.part((number, 0), (1, 1))
