"""Swizzled tiles in shared memory, as ldmatrix, TMA and wgmma all understand them."""

import math
from dataclasses import dataclass

import sympy
from dace.symbolic import bitwise_xor

VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the unit in which global memory is read and written
WIDEST_SWIZZLE = 128
PATTERN_LINES = 8
TILE_ALIGNMENT = PATTERN_LINES * WIDEST_SWIZZLE
_DESCRIPTOR_MODES = {128: 1, 64: 2, 32: 3, 16: 0}
INTERLEAVED_DEPTH = 16  # elements of K that an interleaved read permutes


def swizzle_for(contiguous_bytes: int) -> int:
    """The widest swizzle, in bytes, whose panels tile a line of this length."""
    return math.gcd(contiguous_bytes, WIDEST_SWIZZLE)


def _interleaved(k: sympy.Expr) -> sympy.Expr:
    """Four neighbours go to 0, 3, 12 and 15, and each further four to those XOR 2, 4 and 6.

    The four lanes of a quad then differ in the bits that pick a bank, whether K runs along the lines or across them.
    """
    lane, step = k % 4, k // 4 % 4
    return INTERLEAVED_DEPTH * (k // INTERLEAVED_DEPTH) + bitwise_xor(3 * (lane % 2) + 12 * (lane // 2), 2 * step)


@dataclass(frozen=True)
class SwizzledTile:
    """A tile cut along its contiguous axis into panels `swizzle` bytes wide, which follow each other in memory.

    Within a panel the atoms of each line are permuted, so that lines that are read together never share a bank.
    TMA and wgmma know atoms of 16 bytes; loads of single elements read four lines at a time and want 32.
    Where TMA has written float64, such loads instead take K, the `interleaved_axis`, in an order that avoids conflicts.
    """

    shape: tuple[int, int]
    contiguous_axis: int
    element_bytes: int
    swizzle: int
    atom: int = VECTOR_BYTES
    interleaved_axis: int | None = None

    @property
    def panel_width(self) -> int:
        return self.swizzle // self.element_bytes

    @property
    def panel_bytes(self) -> int:
        return self.shape[1 - self.contiguous_axis] * self.swizzle

    def linear_offset(self, row: sympy.Expr, column: sympy.Expr) -> sympy.Expr:
        """The byte offset before the permutation: what TMA and wgmma are given."""
        line, place = self._line_and_place(row, column)
        return self._line_offset(line, place) + self.element_bytes * (place % self.panel_width)

    def offset(self, row: sympy.Expr, column: sympy.Expr) -> sympy.Expr:
        """The byte offset at which an element really lies."""
        position = [row, column]
        if self.interleaved_axis is not None:
            position[self.interleaved_axis] = _interleaved(sympy.sympify(position[self.interleaved_axis]))
        line, place = self._line_and_place(*position)
        permutation = (line % (WIDEST_SWIZZLE // self.atom)) // (WIDEST_SWIZZLE // self.swizzle)
        within_line = self.element_bytes * (place % self.panel_width)
        return self._line_offset(line, place) + bitwise_xor(within_line, self.atom * permutation)

    @property
    def period(self) -> tuple[int, int]:
        """The rows and the columns after which the permutation repeats."""
        lines = WIDEST_SWIZZLE // self.atom
        period = [lines, self.panel_width] if self.contiguous_axis else [self.panel_width, lines]
        if self.interleaved_axis is not None:
            period[self.interleaved_axis] = math.lcm(period[self.interleaved_axis], INTERLEAVED_DEPTH)
        return period[0], period[1]

    def descriptor_bits(self, k_axis: int) -> int:
        """A wgmma matrix descriptor for this tile, less its address."""
        leading = VECTOR_BYTES if k_axis == self.contiguous_axis else self.panel_bytes
        stride = PATTERN_LINES * self.swizzle
        if self.swizzle == VECTOR_BYTES:  # without a swizzle the two change places
            leading, stride = stride, self.panel_bytes
        return leading // VECTOR_BYTES << 16 | stride // VECTOR_BYTES << 32 | _DESCRIPTOR_MODES[self.swizzle] << 62

    def _line_and_place(self, row: sympy.Expr, column: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        position = sympy.sympify(row), sympy.sympify(column)
        return position[1 - self.contiguous_axis], position[self.contiguous_axis]

    def _line_offset(self, line: sympy.Expr, place: sympy.Expr) -> sympy.Expr:
        panels = self.shape[self.contiguous_axis] // self.panel_width
        return self.swizzle * line + (self.panel_bytes * (place // self.panel_width) if panels > 1 else 0)
