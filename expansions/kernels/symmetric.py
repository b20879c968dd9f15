"""Kernels in which a block reads one tile of a matrix, and multiplies both it and its transpose by a vector.

For a symmetric matrix, each row of tiles gets one partial sum from every tile in it, and two from the one on the
diagonal. For A @ x beside y @ A, each tile gives one to each result.
"""

import dataclasses

import sympy
from dace.symbolic import CMod, IfExpr, int_ceil, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.arch.instructions import streaming
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.accumulators.scalar import summed_over_block
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.split_k import Slices
from sdfg_mma.expansions.kernels.parts import Workspace, new_kernel
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.alignment import Aligned, alignment
from sdfg_mma.planning.plan import Plan
from sdfg_mma.product.forms import Formed, triangle_of
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.product import Product


def launch_symmetric(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    assert workspace.slices is not None
    if plan.product.related:
        return _launch_crossed(host, plan, workspace.slices)
    g, tiles, side = new_kernel(host, plan), plan.space.grid[0], plan.tiling.k_depth
    blocks_per_matrix = int_ceil(tiles, 2) * (tiles + 1)
    g.select(plan.product.batch, int_floor(g.block, blocks_per_matrix))
    far, near, is_tile = _folded_tile(g, CMod(g.block, blocks_per_matrix), tiles)
    along, across, lower = _both_ways(plan.product)
    down, right = (far, near) if lower else (near, far)
    with g.branch("tile", is_tile):
        tile = _Tile(g, plan.tiling, (along, across), (down, right))
        tile.multiply(plan.space.may_fill(m=2 * side) and sympy.And(near < far, side * (far + 1) <= plan.product.m))
        tile.store(workspace.slices.at(right + int(not lower)), workspace.slices.at(down + int(lower)))
    g.launch(plan.product.count * blocks_per_matrix, plan.tiling.threads)


def _launch_crossed(host: HostBuilder, plan: Plan, slices: Slices) -> None:
    g, space, side, (along, across) = new_kernel(host, plan), plan.space, plan.tiling.k_depth, plan.product.members
    down, right = g.let("down", int_floor(g.block, space.k_blocks)), g.let("right", CMod(g.block, space.k_blocks))
    tile = _Tile(g, plan.tiling, (along, across), (down, right))
    tile.multiply(
        space.may_fill(m=side, k=side) and sympy.And(side * (down + 1) <= along.m, side * (right + 1) <= along.k)
    )
    tile.store(slices.at(right), slices.others[0].at(down))
    g.launch(space.grid[0] * space.k_blocks, plan.tiling.threads)


def _both_ways(product: Product) -> tuple[Product, Product, bool]:
    """As the products of a row-major triangle and of its image, and whether that is the lower one."""
    stored, triangle, conjugate = product.a.stored, triangle_of(product.a), product.conjugated[0]
    assert triangle is not None
    if stored.layout.contiguous_axis != COLUMNS:
        stored, triangle, conjugate = stored.transposed(), triangle.transposed(), conjugate != triangle.hermitian
    half = Formed.over(stored, dataclasses.replace(triangle, mirrored=False))
    along, across = (
        dataclasses.replace(product, a=half, conjugated=(own, product.conjugated[1]))
        for own in (conjugate, conjugate != triangle.hermitian)
    )
    return along, across, triangle.lower


def _folded_tile(g: DeviceBuilder, number: Extent, tiles: Extent) -> tuple[Extent, Extent, sympy.Basic]:
    """A short and a long row of the triangle make one row of the grid. The middle one would appear twice."""
    short = g.let("short_row", int_floor(number, tiles + 1))
    place = g.let("place", CMod(number, tiles + 1))
    far = g.let("far", IfExpr(place <= short, short, tiles - 1 - short))
    near = g.let("near", IfExpr(place <= short, place, place - short - 1))
    return far, near, sympy.Or(place <= short, 2 * short + 1 < tiles)


class _Tile:
    """Each warp takes some rows. Their sums are its own, and those of the image are shared by all warps."""

    def __init__(self, g: KernelBuilder, tiling: MmaTiling, products: tuple[Product, Product], place: Pair) -> None:
        """The first product has the matrix, and sums along its rows. The second sums down its columns."""
        self.g, self.tiling, (self.along, self.across), record = g, tiling, products, tiling.instruction
        self.wave = g.wave_of_thread()
        self.row = g.let("row", tiling.k_depth * place[0] + tiling.wave_shape[0] * self.wave)
        self.column = g.let("column", tiling.k_depth * place[1])
        run = record.layout("A").values
        image_record = streaming(record.accumulator_type, "A", "across", run, record.k // run)
        self.sums = g.fragments("accumulators", record, "Y", tiling.fragment_grid("Y"))
        self.image_sums = g.fragments("image_accumulators", image_record, "Y", (tiling.k_steps, 1))
        g.zero(self.sums)
        g.zero(self.image_sums)
        self.image_x = self._load_x(self.across, self.image_sums, self.row, self.sums.grid[0])

    def multiply(self, is_inside: sympy.Basic | bool) -> None:
        """`is_inside`: whether it lies within the matrix, and off any diagonal."""
        g, stored = self.g, self.along.a.stored
        if is_inside is False or alignment(stored) == Aligned.NEVER or stored.layout.contiguous_axis != COLUMNS:
            return self._multiply(whole=False)
        with g.branch("whole", sympy.And(sympy.Ne(g.host.aligned("A", stored), 0), is_inside)):
            self._multiply(whole=True)
        with g.otherwise("edge"):
            self._multiply(whole=False)

    def _multiply(self, *, whole: bool) -> None:
        g, record = self.g, self.tiling.instruction
        matrix = self.along.a.stored if whole else self.along.a
        triangle = triangle_of(matrix)
        a = g.fragments("a_fragments", record, "A", self.tiling.fragment_grid("A"))
        image = g.fragments("image_fragment", self.image_sums.instruction, "A", (1, 1))
        with g.unrolled("k_step", self.tiling.k_steps) as step:
            column = self.column + record.k * step
            g.load(a, matrix.window((self.row, column), a.shape, (not whole, not whole)), in_vectors=whole)
            mask = (triangle.lower, self.row - column) if triangle else None
            self._add_product(self.along, self.sums, a, self._load_x(self.along, self.sums, column, 1), mask)
            with g.unrolled("row_group", a.grid[0]) as group:
                g.transpose(_one(a, group), image)
                diagonal = column - self.row - record.m * group  # which the tile itself has counted
                mask = (not triangle.lower, diagonal + (1 if triangle.lower else -1)) if triangle else None
                self._add_product(self.across, _one(self.image_sums, step), image, _one(self.image_x, group), mask)

    def store(self, along: Matrix, across: Matrix) -> None:
        with summed_over_block(self.g, [self.sums], 0, waves=1):
            self._store(self.along, self.sums, along, self.row)
        with summed_over_block(self.g, [self.image_sums], self.wave, self.tiling.waves):
            self._store(self.across, self.image_sums, across, self.column)

    def _load_x(self, product: Product, sums: Fragments, start: Extent, count: int) -> Fragments:
        """`count` fragments of the vector, for the instruction of these sums."""
        x = self.g.fragments("x_fragments", sums.instruction, "B", (count, 1))
        self.g.load(x, product.b.window((start, 0), x.shape, (True, False)))
        self.g.scale("scale_B", x, product.scales[1])
        return x

    def _add_product(
        self, product: Product, sums: Fragments, a: Fragments, x: Fragments, mask: tuple[bool, Extent] | None
    ) -> None:
        """Zeros would not do for a mask, since x may hold an Inf."""
        triangle, diagonal = ("lower" if mask[0] else "upper", mask[1]) if mask else ("", 0)
        self.g.mma(sums, a, x, conjugated=product.conjugated, triangle=triangle, diagonal=diagonal)

    def _store(self, product: Product, sums: Fragments, target: Matrix, row: Extent) -> None:
        unpadded = dataclasses.replace(target, shape=product.y.shape)
        self.g.store("store_slice", sums, unpadded.window((row, 0), sums.shape, (True, False)))


def _one(fragments: Fragments, number: Extent) -> Fragments:
    return fragments.part((number, 0), (1, 1))
