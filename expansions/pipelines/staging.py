"""The stages in shared memory through which any list of operands passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import CMod, IfExpr, bitwise_xor, int_floor

from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Clips, Matrix, Pair


@dataclass(frozen=True, kw_only=True)
class Operand:
    """One matrix that a pipeline carries."""

    name: str
    source: Matrix  # unless it is relayed: aligned, and with any planes as the first index of its batch
    planes: int
    dtype: dace.typeclass  # in shared memory
    axis: int  # the contiguous one there
    k_axis: int  # along which one K block follows another
    clips: Clips
    buffer_shape: tuple[int, ...]  # the planes of all stages, and the rows and the columns of a tile
    swizzle: int
    atom: int = VECTOR_BYTES
    interleaved: bool = False  # whether fragments take K in the order that avoids bank conflicts
    is_relayed: bool = False  # whether it passes through registers
    in_vectors: bool = True  # whether it may be loaded so

    @property
    def shape(self) -> tuple[int, int]:
        return self.buffer_shape[1], self.buffer_shape[2]

    @property
    def k_depth(self) -> int:
        return self.shape[self.k_axis]

    @property
    def stage_bytes(self) -> int:
        return int(self.planes * math.prod(self.shape) * self.dtype.bytes)

    def plane(self, number: int) -> Matrix:
        return self.source.at({self.source.batch[0][0].name: number}) if self.planes > 1 else self.source


class Stages:
    """K blocks take the stages in turn. Each thread counts which one it is at, and which it was at before."""

    def __init__(self, g: DeviceBuilder, operands: Sequence[Operand], *, has_phase: bool) -> None:
        self._g, self.operands = g, {operand.name: operand for operand in operands}
        self.count = operands[0].buffer_shape[0] // operands[0].planes
        self._buffers = {operand.name: self._allocate(operand) for operand in operands}
        self.index = g.variable("stage", dace.uint32)
        self.previous = g.variable("previous_stage", dace.uint32)
        self.phase = g.variable("phase", dace.uint32)  # flips when the index wraps
        self._has_phase = has_phase

    def reset(self) -> None:
        self._g.assign(self.index, 0)
        self._g.assign(self.previous, self.count - 1)
        if self._has_phase:
            self._g.assign(self.phase, 0)

    def advance(self) -> None:
        g, following = self._g, self.index + 1
        if self.count.bit_count() == 1:
            wraps, wrapped = int_floor(following, self.count), CMod(following, self.count)
        else:
            is_last = sympy.Eq(following, self.count)
            wraps, wrapped = IfExpr(is_last, 1, 0), IfExpr(is_last, 0, following)
        if self._has_phase:
            g.assign(self.phase, bitwise_xor(self.phase, wraps))
        g.assign(self.previous, self.index)
        g.assign(self.index, wrapped)

    def skip(self, k_blocks: Extent) -> None:
        """Advances index and phase by `k_blocks` at once."""
        g = self._g
        ahead = g.assign(g.variable("stages_ahead", dace.uint32), self.index + k_blocks)
        g.assign(self.phase, CMod(self.phase + int_floor(ahead, self.count), 2))
        g.assign(self.index, CMod(ahead, self.count))

    def tiles(self, name: str, stage: Extent) -> list[Matrix]:
        """One for each plane of an operand."""
        planes = self.operands[name].planes
        return [Matrix.whole(*self._buffers[name], stage * planes + plane) for plane in range(planes)]

    def load(self, name: str, planes: Sequence[Fragments], offset: Pair) -> None:
        """From the present stage."""
        for fragments, tile in zip(planes, self.tiles(name, self.index), strict=True):
            self._g.load(fragments, tile.window(offset, fragments.shape), interleaved=self.operands[name].interleaved)

    def _allocate(self, operand: Operand) -> tuple[str, dace.data.Data]:
        layout = operand.axis, operand.buffer_shape, operand.swizzle, operand.atom
        return self._g.shared_tiles(f"{operand.name.lower()}_ring", operand.dtype, *layout)
