"""Multiplying without tensor cores, and adding up what the lanes and the warps of a block hold apart."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sympy
from dace.symbolic import bitwise_and

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.product import Product


def multiply_plainly(
    g: DeviceBuilder,
    product: Product,
    sums: Fragments,
    operands: tuple[Fragments, Fragments],
    origin: Pair,
    depth: Extent,
    k_block: Extent | None = None,
) -> None:
    """Each operand is scaled first, and the zeros beside a triangle meet no Inf or NaN."""
    for fragments, scale in zip(operands, product.scales, strict=True):
        g.scale(f"scale_{fragments.role}", fragments, scale)
    mask, diagonal = "", sympy.S.Zero
    if product.sloped_axis == 0 and (triangle := triangle_of(product.a)):
        mask, diagonal = "lower" if triangle.lower else "upper", origin[0] - depth
    elif product.sloped_axis == 1 and (triangle := triangle_of(product.b)):
        mask, diagonal = "lower_b" if triangle.lower else "upper_b", depth - origin[1]
    g.mma(sums, *operands, k_block=k_block, conjugated=product.conjugated, triangle=mask, diagonal=diagonal)


@contextmanager
def summed_over_block(g: DeviceBuilder, all_sums: Sequence[Fragments], wave: Extent, waves: int) -> Iterator[None]:
    """First over the lanes of each wave, then over the waves in their order. The body runs where the totals are."""
    like, is_first_holder = all_sums[0], sympy.true
    if copy_bits := like.instruction.y.copy_bits:
        for sums in all_sums:
            g.sum_over_lanes(sums)
        is_first_holder = sympy.Eq(bitwise_and(g.thread, sum(copy_bits)), 0)
    if waves > 1:
        (rows, columns), count = like.shape, len(all_sums) * waves
        strides = rows * columns, *((1, rows) if like.instruction.m > 1 else (columns, 1))  # lanes in distinct banks
        purpose = f"wave_sums {like.dtype} {count} {strides}"
        shared = g.once(purpose, lambda: g.shared("wave_sums", like.dtype, (count, rows, columns), strides=strides))
        with g.branch("first_holder", is_first_holder):
            for number, sums in enumerate(all_sums):
                g.store("share_Y", sums, Matrix.whole(*shared, number * waves + wave))
        g.synchronize("block")
    with g.branch("first_wave", sympy.And(is_first_holder, sympy.Eq(wave, 0))):
        if waves > 1:
            addend = g.fragments_like("other_sums", like)
            with g.loop("other_wave", 1, waves) as other:
                for number, sums in enumerate(all_sums):
                    g.load(addend, Matrix.whole(*shared, number * waves + other))
                    g.add_into(sums, addend)
        yield
