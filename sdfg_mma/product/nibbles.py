"""4-bit operands: the bytes that hold them."""

import dace
import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.types import INT4
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import provably_multiple
from sdfg_mma.product.forms import Nibbles, halved
from sdfg_mma.product.layout import TensorLayout
from sdfg_mma.product.product import Requirement


def byte_layout(
    name: str, layout: TensorLayout, dtype: dace.typeclass
) -> tuple[TensorLayout, Nibbles, list[Requirement]]:
    """Also returns the form, and what each call must check."""
    axes = [axis for axis in (1, 0) if layout.strides[axis] == 1]
    if not axes:
        raise MmaError(f"{name} has the strides {layout.strides}, so no neighbours share a byte: make one of them 1.")
    axis = next((axis for axis in axes if layout.shape[axis] != 1), axes[0])
    pitch = layout.strides[1 - axis] if layout.shape[1 - axis] != 1 else 2 * layout.shape[axis]
    requirements = []

    def in_bytes(size: sympy.Expr, complaint: str) -> sympy.Expr:
        if provably_multiple(size, 2):
            return sympy.expand(size / 2)
        if size.is_number:
            raise MmaError(f"{complaint}.")
        requirements.append(Requirement(size, size - CMod(size, 2), complaint))
        return int_floor(size, 2)

    offset = in_bytes(layout.offset, f"{name} does not start on a byte; make its offset, {layout.offset}, even")
    pitch = in_bytes(pitch, f"not every line of {name} starts on a byte; pad its stride, {pitch}, to an even one")
    shape = halved((layout.shape[0], layout.shape[1]), axis)
    return TensorLayout(shape, (pitch, 1) if axis else (1, pitch), offset), Nibbles(dtype == INT4, axis), requirements
