"""Operands whose values are not simply the elements of their container: triangles, and 4-bit integers."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import dace
import sympy
from dace.symbolic import int_ceil

from sdfg_mma.arch.types import INT4, UINT4
from sdfg_mma.graph.extents import exact, substitute
from sdfg_mma.product.layout import TensorLayout
from sdfg_mma.product.matrix import Clips, Matrix, Pair

SQUARE = "mma_square"  # the index of a triangle's side that is not summed over
OTHER_SQUARE = "mma_other_square"  # beside it, that of the columns of a result of which only a triangle is computed


@dataclass(frozen=True)
class Triangle:
    """Only one triangle is stored. The other is zero, or its mirror image."""

    lower: bool
    mirrored: bool = False
    hermitian: bool = False  # the diagonal is real, and a mirror image is conjugated
    unit_diagonal: bool = False

    def __str__(self) -> str:
        return "triangular" if not self.mirrored else "Hermitian" if self.hermitian else "symmetric"

    def transposed(self) -> "Triangle":
        return dataclasses.replace(self, lower=not self.lower)


@dataclass(frozen=True)
class Nibbles:
    """Two neighbours along `axis` share a byte, the first in its low half."""

    signed: bool
    axis: int
    paired_axis: int | None = None  # a 4-bit instruction sees bytes, each of two neighbours along K

    def transposed(self) -> "Nibbles":
        return Nibbles(self.signed, 1 - self.axis, None if self.paired_axis is None else 1 - self.paired_axis)


Form = Triangle | Nibbles


def form_to_json(form: Form) -> str:
    return json.dumps({"kind": type(form).__name__} | vars(form))


def form_from_json(text: str) -> Form:
    fields = json.loads(text)
    kind: Any = {kind.__name__: kind for kind in (Triangle, Nibbles)}[fields.pop("kind")]
    return kind(**fields)


def halved(shape: Pair, axis: int | None) -> tuple[sympy.Expr, sympy.Expr]:
    rows, columns = (int_ceil(extent, 2) if side == axis else exact(extent) for side, extent in enumerate(shape))
    return rows, columns


@dataclass(frozen=True, kw_only=True)
class Formed(Matrix):
    """The values that a form gives to a stored matrix. A window may read anywhere in that, as its memlet says."""

    form: Form
    extents: Pair  # of the whole matrix, in its own elements
    corner: Pair = (0, 0)

    @classmethod
    def over(cls, stored: Matrix, form: Form, extents: Pair | None = None) -> "Formed":
        extents = extents or stored.shape
        shape = halved(extents, form.paired_axis if isinstance(form, Nibbles) else None)
        fields: dict[str, Any] = vars(stored) | {"shape": shape}
        return cls(**fields, form=form, extents=extents)

    @property
    def stored(self) -> Matrix:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Matrix)}
        shape = halved(self.extents, self.form.axis if isinstance(self.form, Nibbles) else None)
        return dataclasses.replace(Matrix(**fields), shape=shape, clips=(False, False))

    @property
    def dtype(self) -> dace.typeclass:
        if isinstance(self.form, Nibbles) and self.form.paired_axis is None:
            return INT4 if self.form.signed else UINT4
        return self.desc.dtype

    @property
    def bytes(self) -> sympy.Expr:
        return self.stored.bytes

    @property
    def layout(self) -> TensorLayout:
        return self.stored.layout

    @property
    def memlet(self) -> dace.Memlet:
        return dace.Memlet(data=self.name, subset=self.stored.memlet.subset, dynamic=True)

    def transposed(self) -> "Formed":
        return Formed.over(self.stored.transposed(), self.form.transposed(), (self.extents[1], self.extents[0]))

    def substituted(self, values: dict[str, dace.symbol]) -> "Formed":
        rows, columns = (substitute(extent, values) for extent in self.extents)
        return Formed.over(self.stored.substituted(values), self.form, (rows, columns))

    def window(self, corner: Pair, shape: Pair, clips: Clips = (False, False)) -> "Formed":
        moved = self.corner[0] + corner[0], self.corner[1] + corner[1]
        return dataclasses.replace(
            self, shape=super().window(corner, shape, clips).shape, corner=moved, clips=clips, batch=()
        )


def triangle_of(matrix: Matrix) -> Triangle | None:
    return matrix.form if isinstance(matrix, Formed) and isinstance(matrix.form, Triangle) else None


def paired(matrix: Matrix, k_axis: int) -> Matrix:
    """A 4-bit operand as its instruction sees it."""
    assert isinstance(matrix, Formed) and isinstance(matrix.form, Nibbles)
    return Formed.over(matrix.stored, dataclasses.replace(matrix.form, paired_axis=k_axis), matrix.extents)
