"""One kernel's work: a product and a tiling, as that kernel sees them."""

import dataclasses
import functools
from dataclasses import dataclass

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES, on_bytes
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import NIBBLES
from sdfg_mma.planning.in_load import in_load_tiling
from sdfg_mma.planning.tile_space import TileSpace, makes_squares
from sdfg_mma.product.forms import paired
from sdfg_mma.product.matrix import Clips, Matrix, Pair
from sdfg_mma.product.product import Product
from sdfg_mma.product.related import Relation


@dataclass(frozen=True)
class Plan:
    """`ragged` and `k_block_multiple` are those of `expand_mma_standalone`."""

    product: Product
    tiling: MmaTiling
    arch: GpuArch
    ragged: bool | None = None
    k_block_multiple: int = 1
    number: int = 0  # among related products

    @functools.cached_property
    def members(self) -> list["Plan"]:
        return [
            dataclasses.replace(self, product=one, number=number) for number, one in enumerate(self.product.members)
        ]

    @property
    def terms(self) -> list["Plan"]:
        """In the order of the K loop. The smallest coefficients come first, and the first product, with 1, last."""
        if self.product.relation is not Relation.SUM:
            return [self]
        first, *others = self.members
        return [*sorted(others, key=lambda one: (abs(one.product.alpha), one.product.alpha)), first]

    @property
    def operand_names(self) -> list[str]:
        """Those that one stage holds, or that one step loads."""
        return ["A", *self.tiling.right_factors]

    def in_bytes(self) -> "Plan":
        """Memory has no smaller unit, so a kernel with a 4-bit instruction counts K in bytes. Other plans stay."""
        tiling, product = self.tiling, self.product
        if tiling.instruction.input_type not in NIBBLES:
            return self
        tiling = dataclasses.replace(tiling, instruction=on_bytes(tiling.instruction), k_depth=tiling.k_depth // 2)
        product = dataclasses.replace(product, a=paired(product.a, K_AXES["A"]), b=paired(product.b, K_AXES["B"]))
        return dataclasses.replace(self, tiling=tiling, product=product)

    def oriented(self) -> "Plan":
        """A swapped tiling's kernel computes the transposed product."""
        return dataclasses.replace(self, product=self.product.transposed()) if self.tiling.swapped else self

    @functools.cached_property
    def computes_in_load(self) -> bool:
        """Whether its stages hold what a prologue reads, and not what it gives."""
        return self.tiling == in_load_tiling(self.arch, self.product)

    @property
    def may_read_packed(self) -> bool:
        return self.tiling.is_staged and not (self.tiling.gathers or self.computes_in_load)

    @functools.cached_property
    def space(self) -> TileSpace:
        product = self.product
        depth = product.k + self.tiling.k_depth * sum(term.space.k_blocks for term in self.terms[:-1])
        space = TileSpace.of((product.m, product.n, depth), self.tiling, self.k_block_multiple)
        if product.half and makes_squares(space.cluster_shape):  # else the epilogue drops the other half
            space = dataclasses.replace(space, half="lower" if product.half.lower else "upper")
        return dataclasses.replace(space, batch=product.batch, ragged=self.ragged, has_ragged_rows=bool(product.groups))

    def clips(self, role: str) -> Clips:
        return self.space.clips(role[0])

    def window(self, role: str, origin: Pair, shape: Pair) -> Matrix:
        """Of A or B, where it lies."""
        return self.product.operand(role).window(origin, shape, self.clips(role))
