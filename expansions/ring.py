"""The ring of shared-memory stages through which A and B reach the tuned main loops."""

import math

import dace
import sympy
from dace.symbolic import CMod, IfExpr

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import VECTOR_BYTES, swizzle_for
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.graph.extents import Extent
from sdfg_mma.product.matrix import Matrix, Pair

OUTER_AXES = {role: 1 - axis for role, axis in K_AXES.items()}
_QUAD = 4  # lanes that hold neighbours along K


def sharers(plan: Plan, role: str) -> int:
    """Blocks of a cluster that need the same tile of this operand; each loads a share of it."""
    return plan.tiling.cluster[K_AXES[role]]


def share_shape(plan: Plan, role: str) -> tuple[int, int]:
    """What one block loads of a K block."""
    side = plan.tiling.block_shape[OUTER_AXES[role]] // sharers(plan, role)
    return (side, plan.tiling.k_depth) if role == "A" else (plan.tiling.k_depth, side)


def ring_swizzle(plan: Plan, role: str) -> int:
    operand, instruction = plan.sources[role], plan.tiling.instruction
    axis = operand.layout.contiguous_axis
    width = share_shape(plan, role)[axis]
    if axis == OUTER_AXES[role] and instruction.reads_shared_memory:
        width = math.gcd(width, instruction.shape[axis])  # a descriptor starts at a panel
    return swizzle_for(width * operand.dtype.bytes)


def _atom(plan: Plan, role: str) -> int:
    """Wider where mma.sync's fragments are loaded element by element."""
    source, instruction = plan.sources[role], plan.tiling.instruction
    if instruction.reads_shared_memory or not instruction.tensor_cores:
        return VECTOR_BYTES
    moves = instruction.layout(role).matrix_moves(source.layout.contiguous_axis, source.dtype.bytes)
    along_k = _QUAD * source.dtype.bytes if source.layout.contiguous_axis == K_AXES[role] else 0
    return VECTOR_BYTES if moves else max(2 * VECTOR_BYTES, along_k)


class Ring:
    """K blocks take the stages in turn. Each thread counts which one it is at, and which it was at before."""

    def __init__(self, g: KernelBuilder) -> None:
        self.g, self.tiling = g, g.tiling
        (rows, columns), depth = g.tiling.block_shape, g.tiling.k_depth
        self._tiles = {
            role: g.shared_tiles(
                f"{role.lower()}_ring",
                g.plan.sources[role].dtype,
                g.plan.sources[role].layout.contiguous_axis,
                (g.tiling.stages * g.plan.planes(role), *shape),
                ring_swizzle(g.plan, role),
                _atom(g.plan, role),
            )
            for role, shape in (("A", (rows, depth)), ("B", (depth, columns)))
        }
        self.stage = g.assign(g.symbol("stage", dace.uint32), 0)
        self.previous = g.assign(g.symbol("previous_stage", dace.uint32), g.tiling.stages - 1)

    def advance(self) -> None:
        stages, following = self.tiling.stages, self.stage + 1
        self.g.assign(self.previous, self.stage)
        wrapped = (
            CMod(following, stages) if stages.bit_count() == 1 else IfExpr(sympy.Eq(following, stages), 0, following)
        )
        self.g.assign(self.stage, wrapped)

    def tile(self, role: str, stage: Extent, plane: int) -> Matrix:
        return Matrix.whole(*self._tiles[role], stage * self.g.plan.planes(role) + plane)

    def planes(self, role: str, k_step: Extent, wave_corner: Pair) -> list[Matrix]:
        """What a wave multiplies in one step of the current K block."""
        corner, shape = self.g.step_window(role, wave_corner, self.g.instruction.k * k_step)
        return [self.tile(role, self.stage, plane).window(corner, shape) for plane in range(self.g.plan.planes(role))]
