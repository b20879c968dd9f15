"""Adding up in a fixed order, and as accurately as the type: tensor cores truncate, and splitting has a range."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import sympy
from dace.symbolic import bitwise_and

from sdfg_mma.arch.instructions import scalar
from sdfg_mma.arch.terms import Term
from sdfg_mma.arch.types import can_leave_range, is_integer
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import FragmentDoubt, FragmentLaneSum, FragmentScale, FragmentStore
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Matrix, Pair


def multiply(g: KernelBuilder, sums: Fragments, a: list[Fragments], b: list[Fragments]) -> None:
    """sums += a @ b, one instruction deep, given the planes of each."""
    if not g.tiling.promotes:
        return g.mma(sums, a[0], b[0])
    with g.issuing(g.instruction.issued):
        partial = Fragments.whole(*g.fragments("run_sums", "Y", grid=sums.grid))
    for component, terms in terms_by_component(g):
        for _, run in itertools.groupby(terms, key=lambda term: term.order == 0):
            with g.issuing(g.instruction.issued):
                g.zero(partial)
                for term in run:
                    g.mma(partial, a[term.a], b[term.b], negated=term.is_negated(g.plan.product.conjugated))
            g.add_into(sums, partial, component)


def terms_by_component(g: KernelBuilder) -> list[tuple[int, list[Term]]]:
    """Real and imaginary parts take turns, so that the sums of a run need only half the registers."""
    components = range(g.tiling.instruction.components)
    return [(own, [term for term in g.tiling.terms if term.component == own]) for own in components]


def finish_sums(g: KernelBuilder, sums: Fragments, corner: Pair) -> None:
    """Applies the operands' scales. A thread whose sums may be wrong computes them again, with plain multiply-adds."""
    scale_a, scale_b = scales = g.plan.product.scales
    if may_be_wrong := _may_be_wrong(g):
        doubtful = g.compute("doubtful", FragmentDoubt, operand="Y", scale_a=scale_a, scale_b=scale_b, _fragments=sums)
    if scales != (1, 1):
        g.add(FragmentScale, "scale_sums", operand="Y", factor=scale_a * scale_b, _fragments=sums, _result=sums)
    if not may_be_wrong:
        return
    rows, columns = g.tiling.wave_shape
    with (
        g.branch("doubtful", sympy.Ne(doubtful, 0)),
        g.issuing(scalar(sums.desc.dtype, g.instruction.threads, g.instruction.m)),
    ):
        a = Fragments.whole(*g.fragments("a_values", "A", grid=(sums.grid[0], 1)))
        b = Fragments.whole(*g.fragments("b_values", "B", grid=(1, sums.grid[1])))
        g.zero(sums)
        with g.loop("depth", g.k_elements[1], start=g.k_elements[0], unroll=1) as k:
            g.load("A", a, g.plan.window("A", (corner[0], k), (rows, 1)))
            g.load("B", b, g.plan.window("B", (k, corner[1]), (1, columns)))
            multiply_plainly(g, sums, a, b, corner, k, k_block=None)


def multiply_plainly(
    g: KernelBuilder, sums: Fragments, a: Fragments, b: Fragments, corner: Pair, depth: Extent, **details: Any
) -> None:
    """Without tensor cores: each operand is scaled first, and the zeros beside a triangle meet no Inf or NaN."""
    product = g.plan.product
    for role, fragments, scale in zip("AB", (a, b), product.scales, strict=True):
        if scale != 1:
            g.add(FragmentScale, f"scale_{role}", operand=role, factor=scale, _fragments=fragments, _result=fragments)
        if (triangle := triangle_of(product.operand(role))) and not triangle.mirrored:
            details["triangle"] = ("lower" if triangle.lower else "upper") + "_b" * (role == "B")
            details["diagonal"] = corner[0] - depth if role == "A" else depth - corner[1]
    g.mma(sums, a, b, **details)


def _may_be_wrong(g: KernelBuilder) -> bool:
    """Splitting has a range, TMA lets some NaNs become Inf in TF32, and a triangle's zeros may meet an Inf."""
    product, instruction = g.plan.product, g.tiling.instruction
    if is_integer(instruction.accumulator_type):
        return False
    is_scaled_late = product.scales != (1, 1) and can_leave_range(product.a.dtype, product.b.dtype)
    rounds_by_tma = instruction.reads_shared_memory and instruction.input_bits
    return bool(g.tiling.splits or rounds_by_tma or g.plan.slope or is_scaled_late)


@contextlib.contextmanager
def summed_over_block(g: KernelBuilder, sums: Fragments, wave: Extent) -> Iterator[None]:
    """First over the lanes of each wave, then over the waves in their order. The body runs where the totals are."""
    first_holder, waves, (rows, columns) = sympy.true, g.tiling.k_warps, g.tiling.wave_shape
    if copy_bits := g.instruction.y.copy_bits:
        g.add(FragmentLaneSum, "sum_lanes", operand="Y", _fragments=sums, _result=sums)
        first_holder = sympy.Eq(bitwise_and(g.thread, sum(copy_bits)), 0)
    if waves > 1:
        strides = (rows * columns, *((1, rows) if g.instruction.m > 1 else (columns, 1)))  # lanes in distinct banks
        shared = g.shared("wave_sums", g.instruction.accumulator_type, (waves, rows, columns), strides=strides)
        with g.branch("first_holder", first_holder):
            g.add(FragmentStore, "share_Y", operand="Y", _fragments=sums, _matrix=Matrix.whole(*shared, wave))
        g.synchronize("block")
    with g.branch("first_wave", sympy.And(first_holder, sympy.Eq(wave, 0))):
        if waves > 1:
            addend = Fragments.whole(*g.fragments("other_sums", "Y"))
            with g.loop("other_wave", waves, start=1) as other:
                g.load("Y", addend, Matrix.whole(*shared, other))
                g.add_into(sums, addend)
        yield
