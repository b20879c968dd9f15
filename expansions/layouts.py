"""The product that three TensorLayouts describe."""

from collections.abc import Sequence
from typing import Any

import dace
from dace import data

from sdfg_mma.arch.types import NIBBLES, as_dtype
from sdfg_mma.errors import MmaError
from sdfg_mma.product.forms import Formed
from sdfg_mma.product.layout import TensorLayout
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.nibbles import byte_layout
from sdfg_mma.product.product import Product

_GLOBAL = dace.StorageType.GPU_Global


def add_product(
    sdfg: dace.SDFG, names: Sequence[str], layouts: Sequence[TensorLayout], input_type: Any, output_type: Any
) -> Product:
    """Names and layouts are those of y, a and b."""
    inputs = input_type if isinstance(input_type, tuple | list) and len(input_type) == 2 else (input_type, input_type)
    if as_dtype(output_type) in NIBBLES:
        raise MmaError(f"output_type is {output_type!r}, but only operands may have 4 bits: use 'int32'.")
    matrices, requirements = list[Matrix](), []
    for name, layout, dtype in zip(names, layouts, map(as_dtype, (output_type, *inputs)), strict=True):
        if dtype in NIBBLES:
            in_bytes, form, needs = byte_layout(name, layout, dtype)
            stored = _add_operand(sdfg, name, in_bytes, dace.uint8)
            matrices.append(Formed.over(stored, form, (layout.shape[0], layout.shape[1])))
            requirements += needs
        else:
            matrices.append(_add_operand(sdfg, name, layout, dtype))
    y, a, b = matrices
    return Product("{} = {} @ {}".format(*names), a, b, y, more_requirements=tuple(requirements))


def check_layouts(a: Any, b: Any, y: Any) -> None:
    for name, layout in (("layout_a", a), ("layout_b", b), ("layout_y", y)):
        if not isinstance(layout, TensorLayout) or len(layout.shape) != 2:
            raise MmaError(f"{name} is {layout!r}: pass a TensorLayout of two dimensions.")
    if y.overlaps_itself:
        raise MmaError(f"layout_y's strides {y.strides} give elements of its shape {y.shape} one address: widen them.")


def _add_operand(sdfg: dace.SDFG, name: str, layout: TensorLayout, dtype: dace.typeclass) -> Matrix:
    """DaCe's arrays have no offset in elements, so a layout with one becomes a view of a flat buffer."""
    details = {"strides": layout.strides, "total_size": layout.span, "storage": _GLOBAL}
    if layout.offset == 0:
        return Matrix.whole(*sdfg.add_array(name, layout.shape, dtype, **details))
    sdfg.add_array(name, [layout.offset + layout.span], dtype, storage=_GLOBAL)
    view = data.ArrayView(dtype, layout.shape, transient=True, **details)
    return Matrix.whole(sdfg.add_datadesc(f"{name}_matrix", view, find_new_name=True), view)
