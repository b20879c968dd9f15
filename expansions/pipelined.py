"""The pipelined main loop: cp.async fills a ring of swizzled tiles, and ldmatrix runs one step ahead of mma.sync."""

import dataclasses

import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.epilogue import store_in_vectors
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.parts import store_part_or
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.ring import Ring, share_shape
from sdfg_mma.expansions.sums import finish_sums, multiply
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import AsyncCommit, AsyncWait, TileLoad
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Pair


def launch_pipelined(host: GraphBuilder, plan: Plan) -> None:
    g = KernelBuilder(plan)
    tile_row, tile_column = g.tile_corner(g.symbol("block"))
    corner, wave = (g.let("row", tile_row), g.let("column", tile_column)), g.wave_of_thread()
    wave_corner = g.wave_corner(wave)
    pipeline = _Pipeline(g, corner, wave_corner)

    with g.unrolled("first_stage", pipeline.ahead) as stage:
        pipeline.start_copy(g.k_range[0] + stage, stage, clipped=True)
    accumulators = g.zeroed("accumulators")
    pipeline.wait_for_next_block()
    pipeline.load_fragments(0)
    # The steady loop tests no bounds. It leaves the last K blocks, and tiles at the result's edge, to the other.
    next_block = g.assign(g.symbol("next_k_block"), g.k_range[0])
    if all(map(plan.may_fill, "MNK", (*g.tiling.block_shape, g.tiling.stages * g.tiling.k_depth))):
        with g.branch("inside", pipeline.is_inside), g.k_loop(stop=pipeline.whole_blocks - pipeline.ahead) as k_block:
            _multiply_block(g, pipeline, accumulators, k_block, clipped=False)
            g.assign(next_block, k_block + 1)
    with g.k_loop(start=next_block) as k_block:
        _multiply_block(g, pipeline, accumulators, k_block, clipped=True)
    pipeline.wait_for_copies(pending=0)

    corner = corner[0] + wave_corner[0], corner[1] + wave_corner[1]
    finish_sums(g, accumulators, corner)
    store_part_or(g, accumulators, corner, lambda: store_in_vectors(g, accumulators, corner, wave))
    g.launch_from(host, blocks=plan.tiles)


def _multiply_block(g: KernelBuilder, pipeline: "_Pipeline", sums: Fragments, k_block: Extent, clipped: bool) -> None:
    steps = g.tiling.k_steps
    with g.unrolled("k_step", steps) as k_step:
        with g.branch("last_step", sympy.Eq(k_step, steps - 1)):
            pipeline.wait_for_next_block()
            pipeline.advance()
        pipeline.load_fragments(CMod(k_step + 1, steps))
        with g.branch("first_step", sympy.Eq(k_step, 0)):
            pipeline.start_copy(k_block + pipeline.ahead, pipeline.previous, clipped=clipped)
        multiply(g, sums, pipeline.fragments("A", k_step), pipeline.fragments("B", k_step))


class _Pipeline(Ring):
    def __init__(self, g: KernelBuilder, corner: Pair, wave_corner: Pair) -> None:
        super().__init__(g)
        plan, (rows, columns) = g.plan, g.tiling.block_shape
        self.corner, self.wave_corner = corner, wave_corner
        self._registers = {role: g.operand_fragments(role, 2) for role in "AB"}
        self._asynchronous = plan.arch.async_copies
        self._k_end = g.let("k_end", g.k_elements[1])
        edges = {"M": corner[0] + rows <= plan.product.m, "N": corner[1] + columns <= plan.product.n}
        self.is_inside = sympy.And(*(test for name, test in edges.items() if plan.clips[name]))
        self.ahead, self.whole_blocks = g.tiling.stages - 1, int_floor(self._k_end, g.tiling.k_depth)

    def start_copy(self, k_block: Extent, stage: Extent, *, clipped: bool) -> None:
        """Clipped copies run past the end of K, where they read nothing and leave zeros."""
        g, plan, depth = self.g, self.g.plan, self.tiling.k_depth * k_block
        for role, corner in (("A", (self.corner[0], depth)), ("B", (depth, self.corner[1]))):
            shape, clips = list(plan.sources[role].shape), list(plan.clips_of(role))
            shape[K_AXES[role]], clips[K_AXES[role]] = self._k_end, True
            for plane in range(plan.planes(role)):
                source = dataclasses.replace(plan.source(role, plane), shape=(shape[0], shape[1]))
                window = source.window(corner, share_shape(plan, role), (clipped and clips[0], clipped and clips[1]))
                ends = {"_matrix": window, "_tile": self.tile(role, stage, plane)}
                g.add(TileLoad, f"copy_{role}", operand=role, asynchronous=self._asynchronous, **ends)
        if self._asynchronous:
            self.g.add(AsyncCommit, "commit_copies", queue="copy")

    def wait_for_copies(self, pending: int) -> None:
        if self._asynchronous:
            self.g.add(AsyncWait, "wait_for_copies", queue="copy", pending=pending)

    def wait_for_next_block(self) -> None:
        """Also tells that every warp has read the current one, whose stage the next copy overwrites."""
        self.wait_for_copies(self.tiling.stages - 2)
        self.g.synchronize("block")

    def fragments(self, role: str, k_step: Extent) -> list[Fragments]:
        planes = range(self.g.plan.planes(role))
        return [Fragments.whole(*self._registers[role], CMod(k_step, 2), plane) for plane in planes]

    def load_fragments(self, k_step: Extent) -> None:
        for role in "AB":
            windows = self.planes(role, k_step, self.wave_corner)
            for fragments, window in zip(self.fragments(role, k_step), windows, strict=True):
                self.g.load(role, fragments, window)
