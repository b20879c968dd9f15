"""A product and a tiling together: how many tiles and K blocks there are, and which windows need a clip."""

import functools
from dataclasses import dataclass, field, replace

import sympy
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.graph.extents import Extent, exact, provably_multiple
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Clips, Matrix, Pair
from sdfg_mma.product.product import Product, Requirement


@dataclass(frozen=True)
class Plan:
    """`ragged` and `k_block_multiple` are those of `expand_mma_standalone`.

    `sources` are what a tuned loop reads in place of A and B: aligned, and with any planes as a first batch index.
    `partial_sums` has room for the sums of each of the `parts` of K, which are its first batch index.
    """

    product: Product
    tiling: MmaTiling
    arch: GpuArch
    ragged: bool | None = None
    k_block_multiple: int = 1
    sources: dict[str, Matrix] = field(default_factory=dict)
    parts: Extent = 1
    partial_sums: Matrix | None = None

    def with_tiling(self, tiling: MmaTiling) -> "Plan":
        """A promise of whole tiles holds only for the tiling that it was made for."""
        return self if tiling == self.tiling else replace(self, tiling=tiling, ragged=self.ragged or None)

    @property
    def cuts_k(self) -> bool:
        """Whether this tiling's kernel may be given only a part of K."""
        return self.tiling.k_parts > 1 and self.partial_sums is not None

    @property
    def always_cuts_k(self) -> bool:
        return self.cuts_k and exact(self.parts).is_number

    @property
    def k_blocks(self) -> sympy.Expr:
        return self.k_block_multiple * int_ceil(self.product.k, self.k_block_multiple * self.tiling.k_depth)

    @property
    def slope(self) -> tuple[int, bool] | None:
        """With a triangular operand: the result's axis along which the sums differ in length, and whether they grow."""
        for axis, triangle in enumerate(map(triangle_of, (self.product.a, self.product.b))):
            if triangle and not triangle.mirrored:
                return axis, triangle.lower == (axis == 0)
        return None

    def k_runs(self, corner: Pair) -> Pair:
        """The runs of `k_block_multiple` K blocks that a cluster's tile needs: none where a triangle is all zero."""
        runs, depth = self.k_blocks / self.k_block_multiple, self.k_block_multiple * self.tiling.k_depth
        if self.slope is None:
            return 0, runs
        axis, grows = self.slope
        if grows:
            return 0, sympy.Min(runs, int_ceil(corner[axis] + self.tiling.cluster_shape[axis], depth))
        return int_floor(corner[axis], depth), runs

    @property
    def tile_grid(self) -> tuple[sympy.Expr, sympy.Expr]:
        """Cluster tiles down and across the result."""
        rows, columns = self.tiling.cluster_shape
        return int_ceil(self.product.m, rows), int_ceil(self.product.n, columns)

    @property
    def tiles(self) -> sympy.Expr:
        """Over the whole batch, and all parts of K."""
        return sympy.Mul(*self.tile_grid, self.product.count, self.parts if self.cuts_k else 1)

    @property
    def promises(self) -> list[Requirement]:
        """What `ragged=False` stands for."""
        if self.ragged is not False:
            return []
        promises = []
        for name, extent, unit in zip("MNK", self._extents, self._block_units, strict=True):
            if not provably_multiple(extent, unit):
                complaint = (
                    f"ragged=False promises that {name} is a multiple of {unit}; pass ragged=None, or pad {name}"
                )
                promises.append(Requirement(extent, extent - CMod(extent, unit), complaint))
        return promises

    @functools.cached_property
    def clips(self) -> dict[str, bool]:
        """Whether a window can cross the extent M, N or K."""
        padded_units = (*self.tiling.cluster_shape, self.k_block_multiple * self.tiling.k_depth)
        clips = {}
        for name, extent, padded, unit in zip("MNK", self._extents, padded_units, self._block_units, strict=True):
            promised = self.ragged is False and padded == unit
            clips[name] = bool(self.ragged) or not (promised or provably_multiple(extent, padded))
        return clips

    def may_fill(self, extent: str, size: int) -> bool:
        """Whether M, N or K can reach a size. DaCe refuses an unclipped window that provably does not fit."""
        own = self._extents["MNK".index(extent)]
        return not own.is_number or bool(own >= size)

    def window(self, role: str, corner: Pair, shape: Pair) -> Matrix:
        """A window of A or B."""
        return self.product.operand(role).window(corner, shape, self.clips_of(role))

    def source(self, role: str, plane: int) -> Matrix:
        source = self.sources[role]
        return source.at({source.batch[0][0].name: plane}) if self.planes(role) > 1 else source

    def planes(self, role: str) -> int:
        return self.tiling.planes["AB".index(role)]

    def like_y(self, matrix: Matrix, corner: Pair, shape: Pair) -> Matrix:
        """A window of the result, or of a matrix of its shape."""
        return matrix.window(corner, shape, (self.clips["M"], self.clips["N"]))

    def clips_of(self, role: str) -> Clips:
        return (self.clips["M"], self.clips["K"]) if role == "A" else (self.clips["K"], self.clips["N"])

    @property
    def _extents(self) -> tuple[sympy.Expr, ...]:
        return self.product.m, self.product.n, self.product.k

    @property
    def _block_units(self) -> tuple[int, ...]:
        return *self.tiling.block_shape, self.tiling.k_depth
