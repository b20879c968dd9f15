"""Moving accumulator fragments to and from row-major global memory in whole sectors, without shared memory.

Four neighbouring lanes hold a pair each of a fragment's row. From four bytes an element, those pairs fill a sector. Of
narrower types each lane moves the whole row of one of four fragments, and the lanes trade pairs.
"""

from dataclasses import dataclass
from typing import Any

import sympy

from sdfg_mma.arch.fragment_layout import COLUMNS, LANE, ROWS
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.codegen.printing import unrolled
from sdfg_mma.nodes.addressing import Addressing, declare_position
from sdfg_mma.nodes.block import Storage
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.layout import may_be_one

_QUAD, _PAIR = 4, 2
_DOWN, _ACROSS, _ROW, _ELEMENT = sympy.symbols("_down _across _line _element", integer=True, nonnegative=True)


@dataclass(frozen=True)
class WideLines:
    block: Any  # the load or the store
    fragments: Fragments
    memory: Addressing
    width: int  # elements in one lane's access

    @classmethod
    def of(cls, block: Any, fragments: Fragments, memory: Addressing) -> "WideLines | None":
        """None where no call could move them so."""
        layout, matrix = block.record.y, memory.matrix
        in_quads = layout.copies == 1 and [layout.position(lane, 1)[COLUMNS] for lane in range(_QUAD)] == [1, 3, 5, 7]
        is_row_major = matrix.layout.contiguous_axis == COLUMNS and may_be_one(matrix.strides[COLUMNS])
        if not (in_quads and is_row_major and matrix.desc.storage == Storage.GPU_Global):
            return None
        trades = matrix.dtype.bytes <= 2 and fragments.grid[1] % _QUAD == 0 and matrix.strides[ROWS] != 0
        width = _QUAD * _PAIR if trades else _PAIR
        return cls(block, fragments, memory, width) if width * matrix.dtype.bytes <= VECTOR_BYTES else None

    @property
    def condition(self) -> str:
        tests = [
            *self.memory.vector_tests(COLUMNS, self.width),
            *([f"{self.block.extent(COLUMNS)} % {self.width} == 0"] if self.block.clip_columns else []),
        ]
        return " && ".join(tests)

    def load(self) -> str:
        # Without a stride, every row is the first. Unmasked, the compiler loads it once.
        inside = self.block.inside((ROWS, COLUMNS) if self.memory.matrix.strides[ROWS] != 0 else (COLUMNS,))
        value = f"sdfg_mma::convert<{self.fragments.desc.dtype.ctype}>(_vector.values[{_ELEMENT}])"
        return self._each_access(
            f"auto _vector = sdfg_mma::load<{self.width}>(&{self.memory.element}, {inside or 'true'});",
            self._trade,
            unrolled(_ELEMENT, self.width, f"{self._held} = {value};"),
        )

    def store(self) -> str:
        ctype = self.memory.matrix.dtype.ctype
        return self._each_access(
            f"sdfg_mma::Vector<{ctype}, {self.width}> _vector;",
            unrolled(_ELEMENT, self.width, f"_vector.values[{_ELEMENT}] = sdfg_mma::convert<{ctype}>({self._held});"),
            self._trade,
            self.block.masked(f"sdfg_mma::store(&{self.memory.element}, _vector);"),
        )

    @property
    def _trade(self) -> str:
        return "_vector = sdfg_mma::transposed_in_quad(_vector);" if self.width > _PAIR else ""

    @property
    def _held(self) -> str:
        """The register of one element of the vector."""
        fragment = self.fragments.part((_DOWN, self.width // _PAIR * _ACROSS + _ELEMENT // _PAIR), (1, 1))
        return fragment.element("_fragments", _PAIR * _ROW + _ELEMENT % _PAIR)

    def _each_access(self, *statements: str) -> str:
        layout, (down, across) = self.block.record.y, self.fragments.grid
        row = layout.shape[ROWS] * _DOWN + layout.position(LANE, _PAIR * _ROW)[ROWS]
        position = declare_position(row, self.width * (_QUAD * _ACROSS + LANE % _QUAD))
        accesses = unrolled(_ACROSS, across * _PAIR // self.width, position, *statements)
        return unrolled(_DOWN, down, unrolled(_ROW, layout.values // _PAIR, accesses))
