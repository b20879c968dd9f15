"""Which products can run on the int8 tensor cores, by residues, and with which tilings and workspace."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import dace
import sympy
from dace.symbolic import int_ceil

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.residues import RESIDUE_TYPES, ResidueSystem, residue_system
from sdfg_mma.arch.swizzle import WIDEST_SWIZZLE
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import common_type, component_type
from sdfg_mma.graph.extents import Extent, at_most, round_up
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.crossover import Crossover
from sdfg_mma.planning.dispatch import Dispatch, plan_dispatch
from sdfg_mma.planning.ranking import Ranking, size_of
from sdfg_mma.planning.tilings import Constraints, staged_tilings
from sdfg_mma.planning.variants import Variants
from sdfg_mma.product.forms import Formed
from sdfg_mma.product.product import Product
from sdfg_mma.product.prologue import Computed

METHODS = "auto", "native", "int8"
CELL = 256  # the side of the squares of the result that the guard passes or fails as a whole
LONGEST_RUN = 2**15  # of K. Sums would fit int32 up to 2^17, but such long lines would leave narrow panels


@dataclass(frozen=True)
class ResiduePlan:
    system: ResidueSystem
    native: Dispatch  # for the cells that fail the guard
    crossover: Crossover
    workspace_limit: int
    owners: Mapping[str, int] = field(default_factory=dict)  # a number for each factor that a loop does not change

    @property
    def remark(self) -> str:
        products = f"{len(self.system.planes)} int8 products of residues {self.crossover}"
        held = (f"; the {side} factor is converted once for its loop" for side in self._held_sides)
        return f"{products}, and native tiles where their guard fails{''.join(held)}"

    @property
    def _held_sides(self) -> list[str]:
        return [side for role, side in (("A", "left"), ("B", "right")) if role in self.owners]

    @property
    def planes(self) -> int:
        """In the workspace. The last is the guard's."""
        return len(self.system.planes) + 1

    def line_bytes(self, pitch: Extent) -> Extent:
        """Its planes, its scale and its error."""
        return self.planes * pitch + self.system.real_type.bytes + dace.float32.bytes

    @property
    def workspace_bytes(self) -> sympy.Expr:
        """The most that a call takes."""
        product = self.native.product
        rows, columns = round_up(product.m, CELL), round_up(product.n, CELL)
        lines = rows * (product.a.count if "A" in self.owners else 1)
        lines += columns * (product.b.count if "B" in self.owners else 1)
        needed = lines * self.line_bytes(pitch_of(product.k)) + self.planes * rows * columns + flag_bytes(product)
        return at_most(self.workspace_limit, needed)


def plan_residues(dispatch: Dispatch, crossover: Crossover, limit: int, owners: Mapping[str, int]) -> ResiduePlan:
    product, arch = dispatch.product, dispatch.arch
    native = plan_dispatch(arch, product, Variants((tiling_within_cells(arch, product),)))
    return ResiduePlan(residue_system(Arithmetic.of(product).sums), native, crossover, limit, owners)


def pitch_of(k: Extent) -> sympy.Expr:
    return at_most(LONGEST_RUN, round_up(k, WIDEST_SWIZZLE))


def flag_count(product: Product) -> sympy.Expr:
    return product.count * int_ceil(product.m, CELL) * int_ceil(product.n, CELL)


def flag_bytes(product: Product) -> sympy.Expr:
    """Of one for each cell, and one for all."""
    return round_up((flag_count(product) + 1) * dace.int32.bytes, CELL)


def why_no_residues(arch: GpuArch, product: Product) -> str:
    """Empty if they serve."""
    if product.related or product.strip_axes or any(isinstance(one, Computed) for one in (product.a, product.b)):
        return "it shares its kernel with other products, a prologue or a reduction"
    return why_none_alone(arch, product)


def why_none_alone(arch: GpuArch, product: Product) -> str:
    """Empty if they would serve without what has been fused into it."""
    factors, sums = (product.a, product.b), Arithmetic.of(product).sums
    types = [one.dtype for one in factors]
    if (
        sums not in RESIDUE_TYPES
        or {*map(component_type, types)} != {component_type(sums)}
        or common_type(*types) != sums
    ):
        return "its factors are not both of the type of its sums"
    if not any(one.input_type == dace.int8 for one in arch.instructions):
        return f"{arch} has no int8 tensor cores"
    if any(isinstance(one, Formed) or any(one.folds) for one in factors):
        return "a factor is a triangle, or is gathered as in a convolution"
    if product.k in (0, 1) or 0 in (product.m, product.n, product.count):
        return "it adds nothing up"
    if product.lookups:
        return "an array picks or groups its operands"
    return ""


def tiling_within_cells(arch: GpuArch, product: Product) -> MmaTiling:
    """The fastest of those whose clusters never straddle two, and that leave K whole."""
    legal = (dataclasses.replace(one, k_parts=1) for one in staged_tilings(arch, product, Constraints()))
    fitting = [
        one for one in legal if not (one.swapped or one.cluster_k > 1 or any(CELL % n for n in one.cluster_shape))
    ]
    return Ranking(arch, fitting, size_of(arch, product))[0].tiling
