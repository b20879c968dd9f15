"""The vector main loop: a block's waves share K, and stream their part of the matrix once in 16-byte loads."""

import math

import sympy

from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.epilogue import store_directly
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.parts import store_part_or
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.sums import multiply_plainly, summed_over_block
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.alignment import Aligned, alignment
from sdfg_mma.product.matrix import Pair


def launch_vector(host: GraphBuilder, plan: Plan) -> None:
    g, product, tiling = KernelBuilder(plan), plan.product, plan.tiling
    in_vectors = [role for role in "AB" if _has_vectors(plan, role)]
    aligned = math.prod(host.aligned(role, product.operand(role)) for role in in_vectors)
    row, column = (g.let(*named) for named in zip(("row", "column"), g.tile_corner(g.symbol("block")), strict=True))
    (rows, columns), wave, span = tiling.wave_shape, g.wave_of_thread(), tiling.k_steps * g.instruction.k
    inside = {"A": row + rows <= product.m, "B": column + columns <= product.n}
    whole_tile = sympy.And(sympy.Ne(aligned, 0), *(inside[role] for role in in_vectors))

    sums = g.zeroed("accumulators")
    with g.k_loop() as k_block:
        depth = g.let("depth", tiling.k_depth * k_block + span * wave)
        with g.branch("whole", sympy.And(whole_tile, depth + span <= product.k)):
            _multiply_span(g, sums, (row, column), depth, in_vectors)
        with g.otherwise("edge"), g.branch("within_k", depth < product.k):
            _multiply_span(g, sums, (row, column), depth, [])
    with summed_over_block(g, sums, wave):
        store_part_or(g, sums, (row, column), lambda: store_directly(g, sums, (row, column)))
    g.launch_from(host, blocks=plan.tiles)


def _has_vectors(plan: Plan, role: str) -> bool:
    matrix = plan.product.operand(role)
    run = plan.tiling.instruction.layout(role).run_length(matrix.layout.contiguous_axis)
    side = "AB".index(role)
    if plan.tiling.instruction.shape[side] == 1 < plan.tiling.wave_tile[side] and plan.clips["MN"[side]]:
        return False  # some of its few vectors may be missing in every tile
    span = plan.tiling.k_steps * plan.tiling.instruction.k
    if not (plan.may_fill("MN"[side], plan.tiling.wave_shape[side]) and plan.may_fill("K", span)):
        return False
    return run > 1 and alignment(matrix) != Aligned.NEVER


def _multiply_span(g: KernelBuilder, sums: Fragments, corner: Pair, start: Extent, in_vectors: list[str]) -> None:
    """`in_vectors` names the operands whose windows are whole and aligned."""
    fragments = {role: Fragments.whole(*g.operand_fragments(role), 0) for role in "AB"}
    with g.unrolled("k_step", g.tiling.k_steps) as k_step:
        for role in "AB":
            (at, shape), whole = g.step_window(role, corner, start + g.instruction.k * k_step), role in in_vectors
            window = g.plan.product.operand(role).window(at, shape) if whole else g.plan.window(role, at, shape)
            g.load(role, fragments[role], window, in_vectors=whole)
        multiply_plainly(g, sums, fragments["A"], fragments["B"], corner, start + g.instruction.k * k_step)
