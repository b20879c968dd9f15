"""When a float64 or complex128 product runs on the int8 tensor cores, and with which tilings."""

import dataclasses
from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.residues import ResidueSystem, residue_system
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import is_complex
from sdfg_mma.graph.extents import Extent, at_least, upper_bound
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.dispatch import Dispatch, plan_dispatch
from sdfg_mma.planning.ranking import Ranking, size_of
from sdfg_mma.planning.tilings import Constraints, legal_tilings
from sdfg_mma.planning.variants import Variants
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product

METHODS = "auto", "native", "int8"
CELL = 256  # the side of the squares of the result that the guard passes or fails as a whole
LONGEST_RUN = 2**17  # of K, over which sums of residues fit int32
LONGEST_K = 2**20  # and those of the magnitudes
WIDE = dace.float64, dace.complex128
_ANY_EXTENT = 2**31
_WEIGHTS, _ONE = (1, 1, 3), 1024  # of M, N and K in what is not products


@dataclass(frozen=True)
class ResiduePlan:
    system: ResidueSystem
    native: Dispatch  # for the cells that fail the guard
    least_side: int  # of a cube for which it pays; 0 if it is wanted at any size
    workspace_limit: int

    @property
    def remark(self) -> str:
        sizes = f" from about {self.least_side} cubed on" if self.least_side else ""
        return f"{len(self.system.planes)} int8 products of residues{sizes}, and native tiles where their guard fails"


def plan_residues(dispatch: Dispatch, side: int, workspace_limit: int) -> ResiduePlan:
    product, arch = dispatch.product, dispatch.arch
    native = plan_dispatch(arch, product, Variants((tiling_within_cells(arch, product),)))
    return ResiduePlan(
        residue_system(is_complex=is_complex(Arithmetic.of(product).sums)), native, side, workspace_limit
    )


def least_side(arch: GpuArch, product: Product) -> int | None:
    """Of a cube for which they pay; None if they never do for this product."""
    side = arch.residue_sides[is_complex(Arithmetic.of(product).sums)]
    largest = (_ANY_EXTENT if (bound := upper_bound(n)) is None else bound for n in product.whole_extents)
    return side if gain_of(tuple(largest), side) >= 0 else None


def has_wide_sums(product: Product) -> bool:
    return Arithmetic.of(product).sums in WIDE


def why_no_residues(arch: GpuArch, product: Product) -> str:
    """Empty if they serve."""
    factors = product.a, product.b
    if not all(one.dtype in WIDE for one in factors) or is_complex(Arithmetic.of(product).sums) != any(
        is_complex(one.dtype) for one in factors
    ):
        return "its factors are not both float64 or complex128, as its sums are"
    if not any(one.input_type == dace.int8 for one in arch.instructions):
        return f"{arch} has no int8 tensor cores"
    if any(type(one) is not Matrix or any(one.folds) for one in factors):
        return "a factor is a triangle, is computed, or has a side of several indices"
    if product.related or product.lookups or product.strip_axes:
        return "it shares its kernel with other products, with groups or with a reduction"
    return ""


def gain_of(extents: tuple[Extent, ...], least_side: int) -> sympy.Expr:
    """Not negative where they pay. Converting costs as 1/M + 1/N of the products, and reconstructing as 3/K."""
    costs = (int_floor(weight * _ONE * least_side, at_least(1, n)) for weight, n in zip(_WEIGHTS, extents, strict=True))
    return sympy.sympify(sum(_WEIGHTS) * _ONE - sum(costs))


def tiling_within_cells(arch: GpuArch, product: Product) -> MmaTiling:
    """The fastest of those whose clusters never straddle two, and that leave K whole."""
    legal = (dataclasses.replace(one, k_parts=1) for one in legal_tilings(arch, product, Constraints(strict=True)))
    fitting = [
        one for one in legal if not (one.swapped or one.cluster_k > 1 or any(CELL % n for n in one.cluster_shape))
    ]
    return Ranking(arch, fitting, size_of(arch, product))[0].tiling
