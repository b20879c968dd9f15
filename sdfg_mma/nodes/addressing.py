"""Blocks with a matrix operand, and the C++ that finds its element (_row, _column)."""

import dataclasses
from typing import ClassVar

import sympy
from dace import properties

from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits
from sdfg_mma.graph.extents import Extent, at_least, exact, provably_equal
from sdfg_mma.nodes.block import Block, Site, Storage
from sdfg_mma.product.matrix import Matrix, Pair

ROW, COLUMN = POSITION = sympy.symbols("_row _column", integer=True, nonnegative=True)
_EXTENTS = ("_rows", "_columns")


def declare_position(row: Extent, column: Extent) -> str:
    return f"[[maybe_unused]] const int {ROW} = {in_32_bits(row)}, {COLUMN} = {in_32_bits(column)};"


class Addressing:
    """The declarations that a matrix behind a connector needs, and expressions that use them."""

    def __init__(self, connector: str, matrix: Matrix) -> None:
        self.connector, self.matrix, self.tile = connector, matrix, matrix.swizzled
        self._origin = sympy.symbols(f"{connector}_row {connector}_column", integer=True, nonnegative=True)

    def declare(self) -> str:
        if self.tile is None:
            corner = f"auto *{self.connector}_corner = {self.connector} + {in_64_bits(self.matrix.offset)};"
            return "\n".join([corner, *(self._declare_fold(axis) for axis in (0, 1) if self.matrix.folds[axis])])
        values = zip(self._origin, self.matrix.origin, strict=True)
        origin = ", ".join(f"{name} = {in_32_bits(value)}" for name, value in values)
        return f"[[maybe_unused]] const unsigned {self.connector}_tile = {in_32_bits(self._tile_offset())}, {origin};"

    @property
    def element(self) -> str:
        if self.tile is None:
            down, across = (
                f"{self.connector}_fold{at}({at})" if fold else f"{at} * {in_64_bits(stride)}"
                for at, stride, fold in zip(POSITION, self.matrix.strides, self.matrix.folds, strict=True)
            )
            return f"{self.connector}_corner[{down} + {across}]"
        return f"sdfg_mma::at_byte({self.connector}, {self._swizzled_offset()})"

    @property
    def shared_address(self) -> str:
        return f"sdfg_mma::shared_address({self.connector}) + {self._swizzled_offset()}"

    def shared_address_past(self, own: Pair, shift: Pair) -> str:
        return f"sdfg_mma::shared_address({self.connector}) + {self._offset_past(own, shift)}"

    def element_past(self, own: Pair, shift: Pair, k_axis: int) -> str:
        """The window's start along K counts as a shift too, since it is a constant in an unrolled loop."""
        top, left = (self._origin[axis] * int(axis == k_axis) for axis in (0, 1))
        own, shift = (own[0] - top, own[1] - left), (shift[0] + top, shift[1] + left)
        if sympy.expand(own[k_axis] + self._origin[k_axis]) != 0:
            return f"sdfg_mma::at_byte({self.connector}, {self._offset_past(own, shift)})"
        # All lanes are at one depth, so a step along K within a vector is an immediate too.
        assert self.tile is not None
        in_vector = VECTOR_BYTES // self.tile.element_bytes if self.tile.contiguous_axis == k_axis else 1
        steps = shift[k_axis] % in_vector
        own_offset, periods = self._parts_past(
            own, (shift[0], shift[1] - steps) if k_axis else (shift[0] - steps, shift[1])
        )
        # With the stage outside, the compiler would hold each sum of the other two in a register.
        base = f"sdfg_mma::whole({self.connector}_tile + {own_offset})"
        return (
            f"sdfg_mma::at_byte({self.connector}, {base} + {periods} + {in_32_bits(steps * self.tile.element_bytes)})"
        )

    def vector_tests(self, axis: int, width: int) -> list[str]:
        """Whether this call's lines are contiguous, and every `width` elements of them are aligned."""
        matrix = self.matrix
        sizes = [*matrix.vector_sizes(axis), *([matrix.origin[axis]] if matrix.folds[axis] else [])]
        return [
            f"{in_64_bits(matrix.strides[axis])} == 1",
            *(f"{in_64_bits(size)} % {width} == 0" for size in sizes),
            f"reinterpret_cast<uintptr_t>({self.connector}_corner) % {width * matrix.dtype.bytes} == 0",
        ]

    def _declare_fold(self, axis: int) -> str:
        """A function from a place in the window to an offset."""
        (_, outermost), *inner = self.matrix.folds[axis]
        rest, terms = f"(_place + unsigned{in_32_bits(self.matrix.origin[axis])})", []
        for extent, stride in reversed(inner):
            divisor = f"unsigned{in_32_bits(at_least(1, extent))}"
            terms.append(f"{rest} % {divisor} * {in_64_bits(stride)}")
            rest = f"{rest} / {divisor}"
        offset = " + ".join([*terms, f"{rest} * {in_64_bits(outermost)}"])
        return f"const auto {self.connector}_fold{POSITION[axis]} = [&](unsigned _place) {{ return {offset}; }};"

    def _offset_past(self, own: Pair, shift: Pair) -> str:
        """That of a thread's own position plus a shift that all share. Whole periods of it become an immediate."""
        own_offset, periods = self._parts_past(own, shift)
        return f"{self.connector}_tile + sdfg_mma::whole({own_offset}) + {periods}"

    def _parts_past(self, own: Pair, shift: Pair) -> tuple[str, str]:
        assert self.tile is not None
        whole = [period * (step // period) for step, period in zip(shift, self.tile.period, strict=True)]
        position = (self._origin[axis] + own[axis] + shift[axis] - whole[axis] for axis in (0, 1))
        return in_32_bits(self.tile.offset(*position)), in_32_bits(self.tile.linear_offset(*whole))

    def unswizzled_offset(self, row: Extent, column: Extent) -> str:
        """Bytes from the container's start, as TMA and wgmma count them."""
        assert self.tile is not None
        offset = self.tile.linear_offset(self._origin[0] + row, self._origin[1] + column)
        return f"{self.connector}_tile + {in_32_bits(offset)}"

    def unswizzled_vectors(self, row: Extent, column: Extent) -> str:
        """The same in 16-byte vectors. Dividing term by term leaves the compiler a sum whose parts it can hoist."""
        assert self.tile is not None
        offset = self._tile_offset() + self.tile.linear_offset(self._origin[0] + row, self._origin[1] + column)
        terms = sympy.Add.make_args(sympy.expand_mul(offset, deep=False))
        return " + ".join(in_32_bits(sympy.floor(term / VECTOR_BYTES)) for term in terms)

    def _swizzled_offset(self) -> str:
        assert self.tile is not None
        return (
            f"{self.connector}_tile + {in_32_bits(self.tile.offset(self._origin[0] + ROW, self._origin[1] + COLUMN))}"
        )

    def _tile_offset(self) -> sympy.Expr:
        matrix = self.matrix
        stages = (
            index * matrix.desc.strides[axis] for axis, index in enumerate(matrix.start) if axis not in matrix.axes
        )
        return sympy.Add(*stages) * matrix.dtype.bytes


@properties.make_properties
class MatrixBlock(Block):
    """A block that reads or writes a window of a matrix. A clipped window ends where its memlet ends."""

    matrix_connector: ClassVar[str] = "_matrix"

    axes = properties.ListProperty(element_type=int, default=[], desc="The dimensions that are rows and columns")
    clip_rows = properties.Property(dtype=bool, default=False, desc="Whether the memlet may have too few rows")
    clip_columns = properties.Property(dtype=bool, default=False, desc="Whether the memlet may have too few columns")
    row_fold = properties.ShapeProperty(default=(), desc="If rows are several indices, the extent and stride of each")
    column_fold = properties.ShapeProperty(default=(), desc="The same of the columns")
    mask = properties.Property(dtype=str, default="", choices=["", "lower", "upper"], desc="The triangle that counts")
    mask_distance = properties.SymbolicProperty(default=0, desc="How far from the window's diagonal that starts")

    @property
    def clips(self) -> tuple[bool, bool]:
        return self.clip_rows, self.clip_columns

    def matrix(self, site: Site) -> Matrix:
        matrix = Matrix.of(site.sdfg, site.memlet(self.matrix_connector), (*self.axes,) or None)
        rows, columns = (
            tuple(zip(map(exact, sizes[::2]), map(exact, sizes[1::2]), strict=True))
            for sizes in (self.row_fold, self.column_fold)
        )
        return dataclasses.replace(matrix, folds=(rows, columns))

    def addressing(self, site: Site) -> Addressing:
        return Addressing(self.matrix_connector, self.matrix(site))

    def check_window(self, site: Site, shape: tuple[int, int]) -> None:
        for extent, wanted, clipped in zip(self.matrix(site).shape, shape, self.clips, strict=True):
            fits = not (extent.is_number and extent > wanted) if clipped else provably_equal(extent, wanted)
            site.require(
                fits, f"its window has shape {self.matrix(site).shape}; it must be {shape}, or less if clipped"
            )

    def tile(self, site: Site, connector: str = "_tile") -> Matrix:
        """The swizzled shared-memory tile at a connector."""
        site.require_storage(connector, Storage.GPU_Shared)
        tile = Matrix.of(site.sdfg, site.memlet(connector))
        site.require(tile.swizzled is not None, f"the layout of {tile.name} must be swizzled; name one in its location")
        site.require(all(extent.is_number for extent in tile.shape), f"the shape of {tile.name} must be constant")
        site.require_type(self.matrix_connector, tile.dtype)
        return tile

    def declare_extents(self, matrix: Matrix) -> str:
        clipped = (
            f"{name} = {in_32_bits(n)}"
            for name, n, clip in zip(_EXTENTS, matrix.shape, self.clips, strict=True)
            if clip
        )
        return f"const int {', '.join(clipped)};" if any(self.clips) else ""

    def extent(self, axis: int) -> str:
        return _EXTENTS[axis]

    def inside(self, axes: tuple[int, ...] = (0, 1)) -> str:
        """The test that (_row, _column) lies within the clipped window; empty where nothing is clipped."""
        tests = [f"{POSITION[axis]} < {_EXTENTS[axis]}" for axis in axes if self.clips[axis]]
        if self.mask and len(axes) == 2:
            far, near = POSITION[:: 1 if self.mask == "lower" else -1]
            tests.append(f"{far} - {near} >= int{in_32_bits(self.mask_distance)}")
        return " && ".join(tests)

    def masked(self, statement: str) -> str:
        return f"if ({self.inside()}) {statement}" if any(self.clips) else statement
