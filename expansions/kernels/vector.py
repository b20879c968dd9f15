"""The GEMV kernel: a block's warps share K, and stream their part of the matrix once, in 16-byte loads."""

import functools
import math

import sympy

from sdfg_mma.expansions.accumulators.base import Accumulator, planes_of
from sdfg_mma.expansions.accumulators.scalar import multiply_plainly, summed_over_block
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.kernels.parts import Workspace, clusters_of, new_kernel, or_slice, shares_of, store_directly
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.expansions.schedulers.terms import terms_of
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.alignment import vector_sources
from sdfg_mma.planning.plan import Plan


def launch_vector(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, tiling, shares = new_kernel(host, plan), plan.tiling, shares_of(plan, workspace)
    aligned = {term.number: _is_aligned(host, term) for share in shares for term in share.plan.terms}
    accumulator, wave = _SpanAccumulator(g, tiling, (0, 0), plan.product.conjugated), g.wave_of_thread()
    for own, prepared, scheduler in shares:
        epilogue = or_slice(g, prepared, functools.partial(store_directly, g, own))
        with scheduler.tiles(g) as work:
            accumulator.clear()
            for term, within, rescale in terms_of(g, own, work):
                accumulator.multiply_term(term, within, aligned[term.number], wave)
                g.scale("rescale", accumulator.result().fragments, rescale)
            with summed_over_block(g, accumulator.result().all_sums, wave, tiling.k_warps):
                epilogue.store(accumulator.result(), work)
    g.launch(clusters_of(shares), tiling.threads)


class _SpanAccumulator(Accumulator):
    def multiply_term(self, plan: Plan, work: WorkTile, aligned: Extent, wave: Extent) -> None:
        g, product, (rows, columns), in_vectors = self.g, plan.product, self.tiling.wave_shape, _in_vectors(plan)
        inside = {"A": work.row + rows <= product.m, "B": work.column + columns <= product.n}
        is_whole_tile = sympy.And(sympy.Ne(aligned, 0), *(inside[name[0]] for name in in_vectors))
        with g.loop("k_block", *work.k_blocks, unroll=1) as k_block:
            depth = g.let("depth", self.tiling.k_depth * k_block + _span(plan) * wave)
            with g.branch("whole", sympy.And(is_whole_tile, depth + _span(plan) <= product.k)):
                self._multiply_span(plan, work, k_block, depth, in_vectors)
            with g.otherwise("edge"), g.branch("within_k", depth < product.k):
                self._multiply_span(plan, work, k_block, depth, [])

    def _multiply_span(self, plan: Plan, work: WorkTile, k_block: Extent, start: Extent, in_vectors: list[str]) -> None:
        """`in_vectors` names the operands whose windows are whole and aligned."""
        g = self.g
        (a,), (b,) = (planes_of(self.operand_registers(role)) for role in "AB")
        with g.unrolled("k_step", self.tiling.k_steps) as k_step:
            depth = start + self.tiling.instruction.k * k_step
            for right_factor, sums in self.by_factor.items():
                for name, fragments, origin in (("A", a, (work.row, depth)), (right_factor, b, (depth, work.column))):
                    if name in in_vectors:
                        window = plan.product.operand(name).window(origin, fragments.shape)
                        load_operand(g, [fragments], window, in_vectors=True)
                    else:
                        load_operand(g, [fragments], plan.window(name, origin, fragments.shape))
                multiply_plainly(g, plan.product, sums, (a, b), work.origin, depth, k_block)


def _in_vectors(plan: Plan) -> list[str]:
    return [name for name in plan.operand_names if _has_vectors(plan, name)]


def _is_aligned(host: HostBuilder, plan: Plan) -> Extent:
    sources = ((name, one) for name in _in_vectors(plan) for one in vector_sources(plan.product.operand(name)))
    return math.prod(host.aligned(name, source) for name, source in sources)


def _span(plan: Plan) -> int:
    """A warp's part of a K block."""
    return plan.tiling.k_steps * plan.tiling.instruction.k


def _has_vectors(plan: Plan, name: str) -> bool:
    tiling, matrix, role, side = plan.tiling, plan.product.operand(name), name[0], "AB".index(name[0])
    if tiling.instruction.shape[side] == 1 < tiling.wave_tile[side] and plan.space.clips("Y")[side]:
        return False  # some of its few vectors may be missing in every tile
    if not plan.space.may_fill(k=_span(plan), **{"mn"[side]: tiling.wave_shape[side]}):
        return False
    run = tiling.instruction.layout(role).run_length(matrix.layout.contiguous_axis)
    return run > 1 and bool(vector_sources(matrix))
