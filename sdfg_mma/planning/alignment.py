"""Whether a matrix can be moved in 16-byte vectors."""

import enum

import sympy

from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.graph.extents import exact, provably_multiple
from sdfg_mma.product.forms import Formed, Nibbles
from sdfg_mma.product.layout import may_be_one
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.prologue import Computed

TMA_BATCH_AXES = 3  # a tensor map has at most five dimensions


class Aligned(enum.Enum):
    """In a container that itself starts on 16 bytes."""

    ALWAYS = enum.auto()
    SOMETIMES = enum.auto()
    NEVER = enum.auto()


def alignment(matrix: Matrix) -> Aligned:
    """Whether its lines are contiguous and start on 16 bytes."""
    if isinstance(matrix, Formed):
        return _alignment_of_pairs(matrix)
    if isinstance(matrix, Computed) or any(matrix.folds):
        return Aligned.NEVER
    axis, width = matrix.layout.contiguous_axis, VECTOR_BYTES // matrix.dtype.bytes
    steps = [exact(matrix.desc.strides[outer]) for outer in matrix.batch_axes]
    steps += [matrix.strides[1 - axis]] if matrix.shape[1 - axis] != 1 else []
    sizes, unit = [*steps, matrix.first.offset], matrix.strides[axis]
    if not may_be_one(unit) or 0 in steps or any(size.is_number and size % width for size in sizes):
        return Aligned.NEVER
    nested = not matrix.batch_axes or (matrix.desc.is_packed_c_strides() and max(matrix.batch_axes) < min(matrix.axes))
    certain = unit == 1 and nested and all(provably_multiple(size, width) for size in sizes)
    return Aligned.ALWAYS if certain else Aligned.SOMETIMES


def gather_sizes(matrix: Matrix) -> list[sympy.Expr] | None:
    """Those that a vector's width must divide, for threads to copy it in vectors; None if no call could."""
    axis, width = matrix.layout.contiguous_axis, VECTOR_BYTES // matrix.dtype.bytes
    sizes = [*matrix.vector_sizes(axis), *(exact(matrix.desc.strides[outer]) for outer in matrix.batch_axes)]
    if matrix.strides[axis] != 1 or any(one.is_number and one % width for one in (*sizes, matrix.first.offset)):
        return None
    return [size for size in sizes if not provably_multiple(size, width)]


def vector_sources(matrix: Matrix) -> list[Matrix]:
    """What may be loaded in vectors along its lines: itself, or some operands of its prologue."""
    sources = matrix.whole_sources.values() if isinstance(matrix, Computed) else [matrix]
    along = (one for one in sources if one.layout.contiguous_axis == matrix.layout.contiguous_axis)
    return [source for source in along if alignment(source) != Aligned.NEVER]


def _alignment_of_pairs(matrix: Formed) -> Aligned:
    """Of all forms only whole bytes of two neighbours along K lie in memory as they are read."""
    form = matrix.form
    if not isinstance(form, Nibbles) or form.axis != form.paired_axis:
        return Aligned.NEVER
    depth, stored = exact(matrix.extents[form.axis]), alignment(matrix.stored)
    if provably_multiple(depth, 2):
        return stored
    return Aligned.NEVER if depth.is_number or stored == Aligned.NEVER else Aligned.SOMETIMES
