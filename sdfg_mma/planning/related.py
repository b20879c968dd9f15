"""Whether related products can be one kernel."""

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.tilings import FEW, Constraints, legal_tilings, likely
from sdfg_mma.product.product import Product
from sdfg_mma.product.related import MOST_MEMBERS, Relation


def why_not_one_kernel(arch: GpuArch, whole: Product, constraints: Constraints) -> str:
    """Empty if they can."""
    first, *others = members = whole.members
    if len(members) > MOST_MEMBERS:
        return f"one kernel takes {MOST_MEMBERS} products at most"
    if any(one.has_folded_factor or not one.alpha.is_number or one.alpha == 0 for one in members):
        return "a factor is gathered, or alpha may be 0"
    if any(Arithmetic.of(one) != Arithmetic.of(first) for one in others):
        return "their types differ"
    if whole.relation is Relation.CROSSED:
        is_plain = all(one.n == 1 and one.scales[0] == 1 and not one.batch for one in members)
        return "" if is_plain and constraints.allow_plain_loops else "their matrix is scaled, or not streamed"
    if any(
        (one.majors, one.conjugated, one.y.dtype) != (first.majors, first.conjugated, first.y.dtype) for one in others
    ):
        return "their operands or results differ in type, in major order or in conjugation"
    if whole.relation is Relation.BESIDE and not all(
        _has_shape_of(one, first) and not one.strip_axes for one in members
    ):
        return "they differ in more than one side, or one reduces"
    try:
        legal_tilings(arch, whole, constraints)
    except MmaError:
        return "no tiling holds them all"
    return ""


def _has_shape_of(one: Product, other: Product) -> bool:
    is_narrow = [[likely(side) <= FEW for side in (own.m, own.n)] for own in (one, other)]
    same_m, same_n, same_k, same_count = (
        provably_equal(getattr(one, size), getattr(other, size)) for size in ("m", "n", "k", "count")
    )
    return (same_m or same_n) and same_k and same_count and is_narrow[0] == is_narrow[1]
