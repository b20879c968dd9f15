"""All that is decided about a product before any of its graph is emitted."""

from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.loops import SYMMETRIC
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.graph.extents import Extent, exact, provably_multiple
from sdfg_mma.planning.alignment import Aligned
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.packing import Packing, packing_never_pays, packings_of, workspace_allowance
from sdfg_mma.planning.plan import Plan
from sdfg_mma.planning.ranking import direct_tiling
from sdfg_mma.planning.split_k import slice_bytes
from sdfg_mma.planning.variants import Variants
from sdfg_mma.product.product import Product, Requirement, open_requirements
from sdfg_mma.product.related import Relation

_NOT_PACKED = "packing its operands for a staged loop would not pay"


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    """The kernels of one product, and what a call picks among them by."""

    product: Product
    arch: GpuArch
    variants: Variants
    plans: tuple[Plan, ...]  # one for each variant. Their sizes are in the `signed` symbols
    fallback: Plan  # a direct one, for calls that no staged loop can serve
    signed: dict[str, dace.symbol]  # what stands for each unsigned symbol
    unswapped: Plan  # that of the first variant that may pack, or else of the first, before its operands change places
    packings: dict[str, Packing]  # of each factor, if a variant is staged
    slices: Extent | None  # of split-K; None if the variants' rule sets them in each call
    requirements: list[Requirement]
    workspace_bytes: Extent  # the most that a call takes
    remark: str


def plan_dispatch(
    arch: GpuArch,
    product: Product,
    variants: Variants,
    *,
    ragged: bool | None = None,
    k_block_multiple: int = 1,
    in_kernel: bool = False,
) -> Dispatch:
    """Raises MmaError if the sizes provably disagree."""
    first, remark = variants.tilings[0], ""
    promises = _promises(product, first) if ragged is False else []
    signed = _signed_symbols(product)

    def plan(tiling: MmaTiling, work: Product) -> Plan:
        promised = ragged if tiling == first else ragged or None  # whole tiles are promised for one tiling only
        return Plan(work, tiling, arch, promised, k_block_multiple).in_bytes()

    precision = Arithmetic.of(product).precision_of(first.instruction)
    direct = first if in_kernel else direct_tiling(arch, product, precision, strict=first.instruction.tensor_cores)
    may_gather = any(tiling.gathers for tiling in variants.tilings)
    if plan(first, product).may_read_packed and not may_gather and packing_never_pays(plan(first, product)):
        staged = sum(plan(tiling, product).may_read_packed for tiling in variants.tilings)
        variants, remark = variants.with_stand_in(direct, staged), _NOT_PACKED
    signed_product = product.substituted(signed) if signed else product
    packing = next((one for one in variants.tilings if plan(one, product).may_read_packed), variants.tilings[0])
    leading, unswapped = (plan(packing, work) for work in (product, signed_product))
    return Dispatch(
        product=product,
        arch=arch,
        variants=variants,
        plans=tuple(plan(tiling, signed_product).oriented() for tiling in variants.tilings),
        fallback=plan(direct, signed_product),
        signed=signed,
        unswapped=unswapped,
        packings=_packings(unswapped),
        slices=_slices(unswapped, variants),
        requirements=open_requirements(product.label, product.requirements + promises),
        workspace_bytes=_most_packed_bytes(leading) + _most_slice_bytes(leading, variants),
        remark=remark,
    )


def _signed_symbols(product: Product) -> dict[str, dace.symbol]:
    """What is left of an extent past a tile's origin may be negative."""
    symbols = product.symbols
    unsigned = [name for name, dtype in symbols.items() if dtype in (dace.uint32, dace.uint64)]
    return {name: dace.symbol(dace.utils.find_new_name(f"{name}_signed", symbols), dace.int64) for name in unsigned}


def _promises(product: Product, tiling: MmaTiling) -> list[Requirement]:
    """What `ragged=False` stands for."""
    rows, columns = tiling.block_shape[::-1] if tiling.swapped else tiling.block_shape
    promises = []
    for name, extent, unit in (("M", product.m, rows), ("N", product.n, columns), ("K", product.k, tiling.k_depth)):
        if not provably_multiple(extent, unit):
            complaint = f"ragged=False promises that {name} is a multiple of {unit}; pass ragged=None, or pad {name}"
            promises.append(Requirement(extent, extent - CMod(extent, unit), complaint))
    return promises


def _packings(plan: Plan) -> dict[str, Packing]:
    return packings_of(plan) if plan.may_read_packed else {}


def _slices(plan: Plan, variants: Variants) -> Extent | None:
    if plan.product.relation is Relation.CROSSED:
        return plan.space.k_blocks
    if plan.tiling.loop is SYMMETRIC:  # a row of tiles gets one from each of its tiles, and two from the diagonal's
        return plan.space.grid[0] + 1
    if all(tiling.k_parts == 1 for tiling in variants.tilings):
        return 1
    if variants.rule:
        return None
    return sympy.Max(1, sympy.Min(plan.tiling.k_parts, plan.space.k_blocks / plan.k_block_multiple))


def _most_packed_bytes(plan: Plan) -> sympy.Expr:
    needed = sympy.Add(
        *(one.bytes for one in dict.fromkeys(_packings(plan).values()) if one.in_place != Aligned.ALWAYS)
    )
    is_too_much = needed.is_number and (needed - workspace_allowance(plan.product)).is_positive
    return sympy.S.Zero if is_too_much else needed


def _most_slice_bytes(plan: Plan, variants: Variants) -> Extent:
    dtype = plan.tiling.instruction.accumulator_type
    if plan.product.relation is Relation.CROSSED:
        return sum(one.space.k_blocks * slice_bytes(one.product, dtype) for one in plan.members)
    one_slice = plan.product.factors * sympy.Add(*(slice_bytes(one, dtype) for one in plan.product.result_owners))
    if plan.tiling.loop is SYMMETRIC:
        return exact(_slices(plan, variants)) * one_slice
    slices = max(tiling.k_parts for tiling in variants.tilings)
    needed = slices * one_slice if slices > 1 else sympy.S.Zero
    return needed if needed.is_number or not variants.rule else int_floor(plan.product.input_bytes, 2)
