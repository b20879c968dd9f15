"""Operands that are computed element by element where they are loaded."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import dace

from sdfg_mma.product.elementwise import Elementwise, Operand, transposed
from sdfg_mma.product.matrix import Clips, Matrix, Pair


@dataclass(frozen=True)
class Prologue:
    """A program without stores. One of its values is the operand's element."""

    program: Elementwise
    result: int

    @property
    def dtype(self) -> dace.typeclass:
        return self.program.types[self.result]

    def operands(self, factor: str) -> dict[str, Operand]:
        """By role: a_in_0, a_in_1, ..., or the same of b."""
        return {f"{factor}_{role}": operand for role, operand in self.program.operands.items()}

    def with_operands(self, factor: str, operands: dict[str, Operand]) -> "Prologue":
        own = {role: operands[f"{factor}_{role}"] for role in self.program.operands}
        return Prologue(self.program.with_operands(own), self.result)


@dataclass(frozen=True, kw_only=True)
class Computed(Matrix):
    """The values that a prologue gives. Its container only lends it a shape and a major order.

    The prologue's operands are matrices of that shape, scalars or tables; its positions are "row" and "column".
    """

    prologue: Prologue
    extents: Pair  # of the whole matrix
    corner: Pair = (0, 0)

    @classmethod
    def over(cls, stored: Matrix, prologue: Prologue) -> "Computed":
        fields: dict[str, Any] = vars(stored)
        return cls(**fields, prologue=prologue, extents=stored.shape)

    @property
    def stored(self) -> Matrix:
        return Matrix(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Matrix)})

    @property
    def dtype(self) -> dace.typeclass:
        return self.prologue.dtype

    @property
    def sources(self) -> list[Operand]:
        return [operand for _, operand in self.prologue.program.loads]

    @property
    def whole_sources(self) -> dict[int, Matrix]:
        """By their values, those that are not broadcast."""
        loads = self.prologue.program.loads
        return {value: one for value, one in loads if isinstance(one, Matrix) and 0 not in one.strides}

    def transposed(self) -> "Computed":
        return Computed.over(
            self.stored.transposed(), Prologue(transposed(self.prologue.program), self.prologue.result)
        )

    def substituted(self, values: dict[str, dace.symbol]) -> "Computed":
        program = self.prologue.program.mapped(lambda operand: operand.substituted(values))
        return Computed.over(self.stored.substituted(values), Prologue(program, self.prologue.result))

    def window(self, corner: Pair, shape: Pair, clips: Clips = (False, False)) -> "Computed":
        moved = self.corner[0] + corner[0], self.corner[1] + corner[1]
        own_shape = self.stored.window(corner, shape, clips).shape
        return dataclasses.replace(self, shape=own_shape, corner=moved, clips=clips, batch=())


def sources_of(matrix: Matrix) -> list[Operand]:
    """What is read for an operand, beside its own container."""
    return matrix.sources if isinstance(matrix, Computed) else []
