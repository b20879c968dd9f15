"""Which thread holds which element of a fragment, and the matrix moves that follow from it."""

import dataclasses
import functools
from dataclasses import dataclass

import sympy

LANE, VALUE, MOVE = sympy.symbols("_lane _value _move", integer=True, nonnegative=True)
ROWS, COLUMNS = 0, 1
REGISTER_BYTES = 4

# ldmatrix and stmatrix move up to four matrices of eight 16-byte lines, one register of each lane per matrix.
_LINES = 8
_MATRIX_LANES = 32


@dataclass(frozen=True)
class MatrixMoves:
    """The ldmatrix or stmatrix instructions that carry a whole fragment."""

    count: int
    matrices: int
    transposed: bool
    line: tuple[sympy.Expr, sympy.Expr]  # where the 16 bytes start that LANE addresses in instruction MOVE


@dataclass(frozen=True)
class FragmentLayout:
    """A map from (LANE, VALUE) to the (row, column) of a tile. Each element has `copies` holders."""

    shape: tuple[int, int]
    threads: int
    row: sympy.Expr
    column: sympy.Expr
    copies: int = 1

    @property
    def values(self) -> int:
        """How many elements each thread holds."""
        return self.shape[ROWS] * self.shape[COLUMNS] * self.copies // self.threads

    def position(self, lane: sympy.Expr | int, value: sympy.Expr | int) -> tuple[sympy.Expr, sympy.Expr]:
        point = {LANE: sympy.sympify(lane), VALUE: sympy.sympify(value)}
        row, column = (sympy.sympify(sympy.sympify(index).xreplace(point)) for index in (self.row, self.column))
        return row, column

    @property
    def is_additive(self) -> bool:
        """Whether each position is that of the lane's first value plus that of the first lane's value."""
        parts = zip(self.position(LANE, VALUE), self.position(LANE, 0), self.position(0, VALUE), strict=True)
        return all(sympy.expand(whole - own - shift) == 0 for whole, own, shift in parts)

    def transposed(self) -> "FragmentLayout":
        return dataclasses.replace(self, shape=self.shape[::-1], row=self.column, column=self.row)

    @functools.cache  # noqa: B019  (layouts are few and live for good)
    def repeated(self, down: int, across: int) -> "FragmentLayout":
        """The layout of a grid of such fragments, their values following each other row by row."""
        block = VALUE // self.values
        row, column = self.position(LANE, VALUE % self.values)
        return dataclasses.replace(
            self,
            shape=(down * self.shape[ROWS], across * self.shape[COLUMNS]),
            row=row + self.shape[ROWS] * (block // across if down > 1 else 0),
            column=column + self.shape[COLUMNS] * (block % across),
        )

    @functools.cache  # noqa: B019
    def run_length(self, axis: int) -> int:
        """How many of a thread's values, counted from the first, are neighbours along an axis."""
        line = ((value, 0) if axis == ROWS else (0, value) for value in range(self.values))
        return next((value for value, place in enumerate(line) if self.position(0, value) != place), self.values)

    @property
    def copy_bits(self) -> list[int]:
        """The bits of the lane number in which the holders of one element differ."""
        bits = (1 << shift for shift in range(self.threads.bit_length() - 1))
        return [bit for bit in bits if self.position(bit, 0) == self.position(0, 0)]

    @functools.cache  # noqa: B019
    def matrix_moves(self, contiguous_axis: int, element_bytes: int) -> MatrixMoves | None:
        """How values move between this layout and memory that is contiguous along the given axis, if they can."""
        per_register = REGISTER_BYTES // element_bytes
        next_lane = self.position(1, 0)
        transposed = next_lane[contiguous_axis] == 0
        if self.copies > 1 or max(next_lane) != per_register or (transposed and element_bytes != 2):
            return None
        registers = self.values // per_register
        matrices = next(count for count in (4, 2, 1) if registers % count == 0)
        register = matrices * MOVE + (LANE // _LINES) % matrices
        first_lane = _MATRIX_LANES * (LANE // _MATRIX_LANES) if self.threads > _MATRIX_LANES else 0
        line = list(self.position(first_lane, per_register * register))
        line[1 - contiguous_axis] += LANE % _LINES
        return MatrixMoves(registers // matrices, matrices, transposed, (line[0], line[1]))
