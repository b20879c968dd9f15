"""The workspace in which the slices of split-K leave their sums."""

import dace
import sympy
from dace.symbolic import int_ceil

from sdfg_mma.arch.swizzle import SECTOR_BYTES
from sdfg_mma.product.product import Product


def slice_axis(product: Product) -> int:
    """The contiguous one: the result's, unless that is one strided column."""
    return 0 if product.n == 1 else product.y.layout.contiguous_axis


def slice_shape(product: Product, dtype: dace.typeclass) -> list[sympy.Expr]:
    """The result's, with lines of whole sectors."""
    shape, axis = list(product.result_shape), slice_axis(product)
    unit = SECTOR_BYTES // dtype.bytes
    shape[axis] = unit * int_ceil(shape[axis], unit)
    return shape


def slice_bytes(product: Product, dtype: dace.typeclass) -> sympy.Expr:
    return sympy.Mul(product.count, *slice_shape(product, dtype), dtype.bytes)
