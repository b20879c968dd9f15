"""Adding up in a fixed order, and as accurately as the type: tensor cores truncate, and splitting has a range."""

import contextlib
import itertools
from collections.abc import Iterator

import sympy
from dace.symbolic import bitwise_and

from sdfg_mma.arch.instructions import scalar
from sdfg_mma.arch.terms import Term
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.nodes import FragmentDoubt, FragmentLaneSum, FragmentStore
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.extents import Extent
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


def redo_doubtful(g: KernelBuilder, sums: Fragments, corner: Pair) -> None:
    """A thread whose sums met an Inf, a NaN or an extreme magnitude computes them again, with plain multiply-adds."""
    if not g.tiling.splits:
        return
    doubtful, (rows, columns) = g.compute("doubtful", FragmentDoubt, operand="Y", _fragments=sums), g.tiling.wave_shape
    with g.branch("doubtful", sympy.Ne(doubtful, 0)), g.issuing(scalar(sums.desc.dtype, g.instruction.threads)):
        a = Fragments.whole(*g.fragments("a_values", "A", grid=(sums.grid[0], 1)))
        b = Fragments.whole(*g.fragments("b_values", "B", grid=(1, sums.grid[1])))
        g.zero(sums)
        with g.loop("depth", g.k_elements[1], start=g.k_elements[0], unroll=1) as k:
            g.load("A", a, g.plan.window("A", (corner[0], k), (rows, 1)))
            g.load("B", b, g.plan.window("B", (k, corner[1]), (1, columns)))
            g.mma(sums, a, b, k_block=None)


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
