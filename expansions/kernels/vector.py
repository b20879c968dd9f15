"""The GEMV kernel: a block's warps share K, and stream their part of the matrix once, in 16-byte loads."""

import math

import sympy

from sdfg_mma.expansions.accumulators.base import Accumulator, planes_of
from sdfg_mma.expansions.accumulators.scalar import multiply_plainly, summed_over_block
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.kernels.parts import Workspace, new_kernel, or_slice, scheduler_for, store_directly
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.alignment import vector_sources
from sdfg_mma.planning.plan import Plan


def launch_vector(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, product, tiling = new_kernel(host, plan), plan.product, plan.tiling
    in_vectors = [role for role in "AB" if _has_vectors(plan, role)]
    aligned = math.prod(host.aligned(role, one) for role in in_vectors for one in vector_sources(product.operand(role)))
    scheduler, accumulator = scheduler_for(plan, workspace), _SpanAccumulator(g, plan)
    epilogue = or_slice(g, workspace, lambda: store_directly(g, plan))
    wave, (rows, columns) = g.wave_of_thread(), tiling.wave_shape

    with scheduler.tiles(g) as work:
        inside = {"A": work.row + rows <= product.m, "B": work.column + columns <= product.n}
        is_whole_tile = sympy.And(sympy.Ne(aligned, 0), *(inside[role] for role in in_vectors))
        accumulator.clear()
        with g.loop("k_block", *work.k_blocks, unroll=1) as k_block:
            depth = g.let("depth", tiling.k_depth * k_block + _span(plan) * wave)
            with g.branch("whole", sympy.And(is_whole_tile, depth + _span(plan) <= product.k)):
                accumulator.multiply_span(work, k_block, depth, in_vectors)
            with g.otherwise("edge"), g.branch("within_k", depth < product.k):
                accumulator.multiply_span(work, k_block, depth, [])
        with summed_over_block(g, accumulator.sums, wave, tiling.k_warps):
            epilogue.store(accumulator.result(), work)
    g.launch(scheduler.clusters, tiling.threads)


class _SpanAccumulator(Accumulator):
    def __init__(self, g: DeviceBuilder, plan: Plan) -> None:
        super().__init__(g, plan.tiling, (0, 0), plan.product.conjugated)
        self._plan = plan

    def multiply_span(self, work: WorkTile, k_block: Extent, start: Extent, in_vectors: list[str]) -> None:
        """`in_vectors` names the operands whose windows are whole and aligned."""
        g, plan = self.g, self._plan
        (a,), (b,) = (planes_of(self.operand_registers(role)) for role in "AB")
        with g.unrolled("k_step", self.tiling.k_steps) as k_step:
            depth = start + self.tiling.instruction.k * k_step
            for fragments, origin in ((a, (work.row, depth)), (b, (depth, work.column))):
                if fragments.role in in_vectors:
                    window = plan.product.operand(fragments.role).window(origin, fragments.shape)
                    load_operand(g, [fragments], window, in_vectors=True)
                else:
                    load_operand(g, [fragments], plan.window(fragments.role, origin, fragments.shape))
            multiply_plainly(g, plan.product, self.sums, (a, b), work.origin, depth, k_block)


def _span(plan: Plan) -> int:
    """A warp's part of a K block."""
    return plan.tiling.k_steps * plan.tiling.instruction.k


def _has_vectors(plan: Plan, role: str) -> bool:
    tiling, matrix, side = plan.tiling, plan.product.operand(role), "AB".index(role)
    if tiling.instruction.shape[side] == 1 < tiling.wave_tile[side] and plan.space.clips("Y")[side]:
        return False  # some of its few vectors may be missing in every tile
    if not plan.space.may_fill(k=_span(plan), **{"mn"[side]: tiling.wave_shape[side]}):
        return False
    run = tiling.instruction.layout(role).run_length(matrix.layout.contiguous_axis)
    return run > 1 and bool(vector_sources(matrix))
