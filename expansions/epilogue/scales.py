"""The operands' scales, and the scalar fallback for sums that tensor cores may have got wrong."""

import sympy

from sdfg_mma.arch.instructions import scalar
from sdfg_mma.arch.types import can_leave_range, is_integer
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.accumulators.scalar import multiply_plainly
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.epilogue.base import Epilogue
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.expansions.schedulers.terms import terms_of
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.planning.plan import Plan


class ApplyScales(Epilogue):
    """A thread whose sums are out of range computes them again, with plain multiply-adds."""

    then: Epilogue

    def __init__(self, g: DeviceBuilder, plan: Plan, then: Epilogue) -> None:
        self._g, self._plan, self.then = g, plan, then

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        g, scales = self._g, self._plan.product.scales
        for name, sums in zip(self._plan.tiling.right_factors, tile.all_sums, strict=True):
            out_of_range = g.is_out_of_range(sums, scales) if self._may_be_wrong else None
            g.scale("scale_sums", sums, scales[0] * scales[1])
            if out_of_range is not None:
                with g.branch("out_of_range", sympy.Ne(out_of_range, 0)):
                    self._compute_again(WaveTile(sums, tile.offset), work, name)
        self.then.store(tile, work)

    @property
    def _may_be_wrong(self) -> bool:
        """Splitting has a range, TMA lets some NaNs become Inf in TF32, and a triangle's zeros may meet an Inf."""
        product, tiling = self._plan.product, self._plan.tiling
        if is_integer(tiling.instruction.accumulator_type):
            return False
        is_scaled_late = product.scales != (1, 1) and can_leave_range(product.a.dtype, product.b.dtype)
        is_rounded_by_tma = tiling.loop.producer_threads and tiling.instruction.input_bits
        return bool(tiling.splits or is_rounded_by_tma or product.sloped_axis is not None or is_scaled_late)

    def _compute_again(self, tile: WaveTile, work: WorkTile, right_factor: str) -> None:
        g, own = self._g, tile.fragments.instruction
        record = scalar(tile.fragments.dtype, own.threads, own.m)
        sums = tile.fragments.for_instruction(record)
        a = g.fragments("a_values", record, "A", (sums.grid[0], 1))
        b = g.fragments("b_values", record, "B", (1, sums.grid[1]))
        row, column = work.row + tile.offset[0], work.column + tile.offset[1]
        g.zero(sums)
        for plan, within, rescale in terms_of(g, self._plan, work):
            with g.loop("depth", *within.k_elements, unroll=1) as k:
                load_operand(g, [a], plan.window("A", (row, k), a.shape))
                load_operand(g, [b], plan.window(right_factor, (k, column), b.shape))
                multiply_plainly(g, plan.product, sums, (a, b), (row, column), k)
            g.scale("rescale", sums, rescale)
