"""Attention on mma.sync: over stages that cp.async fills, or straight from operands of any type and strides."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import sympy
from dace.symbolic import int_ceil

from sdfg_mma.arch.instructions import scalar
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.accumulators.base import planes_of
from sdfg_mma.expansions.accumulators.online import OnlineRows
from sdfg_mma.expansions.accumulators.warp import multiply_planes
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.split_keys import finish
from sdfg_mma.expansions.kernels.attention_parts import AttentionJob
from sdfg_mma.expansions.pipelines.cp_async import CpAsyncPipeline
from sdfg_mma.expansions.pipelines.prologue import load_operand, prepare_planes
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent, provably_multiple
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix, Pair

Load = Callable[[Sequence[Fragments], Pair], None]  # fills the planes of an operand, from a place in its tile
_FRAGMENTS_AT_ONCE = 8  # of B


def launch_staged_warps(host: HostBuilder, job: AttentionJob) -> None:
    """Keys go backwards, so a ragged block comes first, and the loop tests no bounds along them."""
    g, scheduler, tiles = job.new_kernel(host), job.scheduler(host), job.tiles
    wave, (q, k, v) = g.wave_of_thread(), job.staged_operands()
    queries, pipeline = (CpAsyncPipeline(g, operands, is_reused=False) for operands in ([q], [k, v]))
    stages, is_padded = pipeline.stages, k.clips[0] or v.clips[1]
    scheduler.start(g)
    with scheduler.tiles(g) as work:
        first, stop = work.k_blocks
        queries.stages.reset()
        stages.reset()
        queries.start_copy(job.queries_of(work), 0, 0, clipped=True)
        pipeline.start_copy(job.keys_of(work), stop - 1, 0, clipped=True)
        rows, top = OnlineRows(g, job.plan, tiles, work, wave), tiles.scores.wave_shape[0] * wave
        loads: tuple[Load, Load, Load] = (
            lambda planes, at: queries.stages.load("Q", planes, (top + at[0], at[1])),
            lambda planes, at: stages.load("K", planes, at),
            lambda planes, at: stages.load("V", planes, at),
        )
        has_several = (job.attention.key_count > tiles.keys) is not sympy.false

        def take_block(block: Extent, count: Extent | None) -> None:
            pipeline.wait_for_next_block()
            if has_several:
                with g.branch("more_keys", block > first):
                    pipeline.start_copy(job.keys_of(work), block - 1, stages.previous, clipped=is_padded)
            _Block(g, job, rows, loads, tiles.depth).run(tiles.keys * block, count)
            stages.advance()

        take_block(stop - 1, job.keys_left(tiles.keys * (stop - 1)))
        if has_several:
            with g.loop("later", 1, stop - first, unroll=1) as later:
                take_block(g.let("key_block", stop - 1 - later), None)
        finish(rows, work, job.slices)
    g.launch(scheduler.clusters, tiles.scores.threads)


def launch_direct_warps(host: HostBuilder, job: AttentionJob) -> None:
    """Values of many columns are cut into tiles, each of which computes the scores again."""
    g, scheduler, tiles = job.new_kernel(host), job.scheduler(host), job.tiles
    wave = g.wave_of_thread()
    scheduler.start(g)
    with scheduler.tiles(g) as work:
        rows = OnlineRows(g, job.plan, tiles, work, wave)
        with g.branch("any_row", not work.clips[0] or rows.row < job.attention.query_count):
            with g.loop("key_block", *work.k_blocks, unroll=1) as block:
                key = g.let("key", tiles.keys * block)
                _Block(g, job, rows, _direct_loads(g, job, work, rows.row, key), job.attention.depth).run(
                    key, job.keys_left(key)
                )
            finish(rows, work, job.slices)
    g.launch(scheduler.clusters, tiles.scores.threads)


def _direct_loads(g: KernelBuilder, job: AttentionJob, work: WorkTile, row: Extent, key: Extent) -> list[Load]:
    def from_matrix(matrix: Matrix, origin: Pair, clips: tuple[bool, bool]) -> Load:
        return lambda planes, at: load_operand(
            g, planes, matrix.window((origin[0] + at[0], origin[1] + at[1]), planes[0].shape, clips)
        )

    is_ragged, is_deeper = job.keys_left(key) is not None, not provably_multiple(job.attention.depth, job.tiles.depth)
    origins, clips = (
        ((row, 0), (0, key), (key, work.column)),
        ((work.clips[0], is_deeper), (is_deeper, is_ragged), (is_ragged, work.clips[1])),
    )
    return list(map(from_matrix, job.attention.factors, origins, clips))


@dataclasses.dataclass(frozen=True)
class _Block:
    """One warp's work on one block of keys."""

    g: KernelBuilder
    job: AttentionJob
    rows: OnlineRows
    loads: Sequence[Load]  # of Q, K and V
    depth: Extent

    def run(self, key: Extent, count: Extent | None) -> None:
        g, rows, tiles = self.g, self.rows, self.job.tiles
        scores = g.fragments("scores", tiles.scores.instruction, "Y", tiles.scores.fragment_grid("Y"))
        operands = rows.load_operands(scores, key, count)
        self._within_range(tiles.scores, scores, self._add_scores)
        weights = rows.take_in(scores, operands, key, count)
        if not (weights and rows.mixed and tiles.mixing):
            return
        rows.repair_mixed()
        if not tiles.mixing.splits:
            return self._add_mixed(tiles.mixing, rows.mixed, weights, count)
        part = g.fragments_like("block_sums", rows.mixed)
        self._within_range(tiles.mixing, part, lambda tiling, sums: self._add_mixed(tiling, sums, weights, count))
        g.add_into(rows.mixed, part)

    def _within_range(self, tiling: MmaTiling, sums: Fragments, add: Callable[[MmaTiling, Fragments], None]) -> None:
        """Where split values have left their range, the warp computes the sums again with plain multiply-adds."""
        g, own = self.g, tiling.instruction
        g.zero(sums)
        add(tiling, sums)
        if tiling.splits:
            is_doubtful = g.in_any_lane("doubtful", g.is_out_of_range(sums, (sympy.S.One, sympy.S.One)))
            with g.branch("out_of_range", sympy.Ne(is_doubtful, 0)):
                record = scalar(sums.dtype, own.threads, own.m)
                g.zero(sums)
                add(dataclasses.replace(tiling, instruction=record, planes=(1, 1)), sums.for_instruction(record))

    def _add_scores(self, tiling: MmaTiling, scores: Fragments) -> None:
        g, step = self.g, tiling.instruction.k
        steps = int_ceil(self.depth, step)
        with g.loop("k_step", 0, steps, unroll=int(steps) if tiling.is_staged else 1) as k_step:
            self.loads[0](a := self._planes(tiling, "A", (scores.grid[0], 1)), (0, step * k_step))
            self._multiply(tiling, scores, a, self.loads[1], step * k_step, k_step)

    def _add_mixed(self, tiling: MmaTiling, sums: Fragments, weights: Fragments, count: Extent | None) -> None:
        g, record, fragment = self.g, tiling.instruction, weights.instruction.y.shape[1]
        width = math.lcm(record.k, fragment)  # keys that are converted at once
        grid, dtype = (sums.grid[0], width // record.k), sums.dtype if tiling.splits else record.input_type
        with g.unrolled("keys", weights.shape[1] // width) as part:
            whole = g.fragments("weights", record, "A", grid, dtype=dtype)
            own = weights.part((0, width // fragment * part), (weights.grid[0], width // fragment))
            g.as_operand(own, whole, None if count is None else count - width * part)
            planes = self._planes(tiling, "A", grid) if tiling.splits else [whole]
            if tiling.splits:
                prepare_planes(g, whole, planes, 1, ())
            with g.unrolled("k_step", grid[1]) as k_step:
                a = [plane.part((0, k_step), (grid[0], 1)) for plane in planes]
                self._multiply(tiling, sums, a, self.loads[2], width * part + record.k * k_step, None)

    def _multiply(
        self, tiling: MmaTiling, sums: Fragments, a: list[Fragments], load: Load, depth: Extent, k_block: Extent | None
    ) -> None:
        down, across = sums.grid
        width = math.gcd(across, _FRAGMENTS_AT_ONCE // (1 + tiling.splits))
        with self.g.unrolled("part", across // width) as part:
            load(b := self._planes(tiling, "B", (1, width)), (depth, tiling.instruction.n * width * part))
            multiply_planes(self.g, tiling, sums.part((0, width * part), (down, width)), a, b, (False, False), k_block)

    def _planes(self, tiling: MmaTiling, role: str, grid: tuple[int, int]) -> list[Fragments]:
        count = tiling.planes["AB".index(role)]
        return planes_of(self.g.fragments(f"{role.lower()}_fragments", tiling.instruction, role, grid, count))
