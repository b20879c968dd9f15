"""Whether a staged loop reads an operand where it lies, and the form of its packed copy if not."""

from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import int_ceil

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES, MmaInstruction
from sdfg_mma.arch.swizzle import WIDEST_SWIZZLE
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.alignment import TMA_BATCH_AXES, Aligned, alignment
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.in_load import FEW_ROWS
from sdfg_mma.planning.plan import Plan
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product
from sdfg_mma.product.related import numbered

_WORKSPACE_FACTOR = 3  # times the operands' size, at most
# A second launch should not repay less work than this. Over a shorter K, wgmma splits less accurately than we promise.
_LEAST_WORK, _LEAST_K = 2**21, 32


@dataclass(frozen=True, eq=False)
class Packing:
    """How the staged loops of one product want an operand."""

    role: str
    operand: Matrix
    dtype: dace.typeclass
    axis: int  # the contiguous one
    planes: int
    components: int

    @classmethod
    def of(cls, plan: Plan, role: str) -> "Packing":
        """`role` is the product's, whether or not the tiling is swapped."""
        product, tiling, instruction = plan.product, plan.tiling, plan.tiling.instruction
        side = "AB".index(role[0])
        dtype, planes = tiling.operand_types[side], tiling.planes[side ^ tiling.swapped]
        axis = staged_axis(product, role[0], instruction)
        return cls(role, product.operand(role), dtype, axis, planes, instruction.components)

    @property
    def in_place(self) -> Aligned:
        operand = self.operand
        is_converted = operand.dtype != self.dtype or self.components > 1
        if is_converted or operand.layout.contiguous_axis != self.axis or len(operand.batch_axes) > TMA_BATCH_AXES:
            return Aligned.NEVER
        return alignment(operand)

    @property
    def pitch(self) -> sympy.Expr:
        unit = WIDEST_SWIZZLE // self.dtype.bytes
        return unit * int_ceil(self.operand.shape[self.axis], unit)

    @property
    def matrix_size(self) -> sympy.Expr:
        return self.pitch * self.operand.shape[1 - self.axis]

    @property
    def bytes(self) -> sympy.Expr:
        return self.planes * self.operand.count * self.matrix_size * self.dtype.bytes


def packings_of(plan: Plan) -> dict[str, Packing]:
    """By the name of each factor. Related products that share one share its packing."""
    found: dict[str, Packing] = {}
    for name in (numbered(role, number) for number in range(len(plan.product.members)) for role in "AB"):
        own = Packing.of(plan, name)
        twins = (one for one in found.values() if one.role[0] == name[0] and _is_same(one.operand, own.operand))
        found[name] = next(twins, own)
    return found


def _is_same(one: Matrix, other: Matrix) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in ("name", "start", "axes", "shape", "steps"))


def staged_axis(product: Product, role: str, instruction: MmaInstruction) -> int:
    """The axis along which an operand's tiles are contiguous."""
    starts_anywhere = role == "A" and product.groups is not None  # and a line must start on 16 bytes
    if instruction.needs_k_major or starts_anywhere:
        return K_AXES[role]
    if instruction.is_asynchronous and instruction.components > 1:  # K blocks are too short for TMA's lines
        return 1 - K_AXES[role]
    return product.operand(role).layout.contiguous_axis


def workspace_allowance(product: Product) -> sympy.Expr:
    result_bytes = sum(sympy.Mul(one.count, *one.result_shape, one.result_type.bytes) for one in product.result_owners)
    return _WORKSPACE_FACTOR * (product.input_bytes + result_bytes)


def work_of(product: Product) -> sympy.Expr:
    return sympy.Mul(product.count, product.factors, *product.whole_extents)


def packing_pays(spare_bytes: Extent, work: Extent, k: Extent) -> sympy.Basic:
    return sympy.And(spare_bytes >= 0, work >= _LEAST_WORK, k >= _LEAST_K)


def packing_never_pays(plan: Plan) -> bool:
    """Whether no call could run this plan's staged loop."""
    packed = [one for one in dict.fromkeys(packings_of(plan).values()) if one.in_place == Aligned.NEVER]
    spare = workspace_allowance(plan.product) - sum(one.bytes for one in packed)
    return bool(packed) and packing_pays(spare, work_of(plan.product), plan.product.whole_extents[2]) is sympy.false


def why_prologue_costs_more(arch: GpuArch, product: Product, role: str) -> str:
    """Than a kernel of its own; empty if it may not. A call with sizes that are not known yet decides for itself."""
    other, work = product.n if role == "A" else product.m, work_of(product)
    if not (other.is_number and work.is_number) or other <= FEW_ROWS or work < _LEAST_WORK:
        return ""
    arithmetic = Arithmetic.of(product)
    tiling = arithmetic.fitted(MmaTiling(instruction=arithmetic.fastest(arch)))
    packing = Packing.of(Plan(product, tiling, arch), role)
    if packing.dtype != packing.operand.dtype or packing.axis != packing.operand.layout.contiguous_axis:
        return ""
    return f"each tile along the result's side of {other} would compute it again, and nothing else calls for packing"
