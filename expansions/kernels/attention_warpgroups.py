"""Attention on wgmma. One thread feeds TMA, and the consumers take turns at the tensor cores.

A consumer starts this block's scores and the previous block's second product together. It takes in the scores while
the second product, and then the next consumer's two, are under way. Keys go backwards, so a ragged block comes first.
"""

import sympy
from dace.symbolic import CMod, IfExpr

from sdfg_mma.arch.instructions import WARP, WARPGROUP
from sdfg_mma.expansions.accumulators.online import OnlineRows
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.split_keys import finish
from sdfg_mma.expansions.kernels.attention_parts import AttentionJob
from sdfg_mma.expansions.pipelines.staging import Operand
from sdfg_mma.expansions.pipelines.tma import Multicast, TmaOperand, TmaPipeline, barrier_at
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments


def launch_warpgroups(host: HostBuilder, job: AttentionJob) -> None:
    g, tiles, waves = job.new_kernel(host), job.tiles, job.tiles.scores.waves
    scheduler, wave = job.scheduler(host, persistent=True), g.uniform_wave()
    queries, keys, values = pipelines = [TmaPipeline(g, [_loaded(g, one)], waves) for one in job.staged_operands()]
    turns = _Turns(g, waves, wave)
    g.synchronize("block")  # publishes the barriers
    g.await_previous_kernel()
    scheduler.start(g)
    with g.branch("producer", wave >= waves):
        g.set_registers(tiles.producer_registers, grows=False)
        with g.branch("elected", sympy.Eq(wave, waves) & g.is_elected()), scheduler.tiles(g) as work:
            first, stop = work.k_blocks
            keys.fill(job.keys_of(work), stop - 1)
            queries.fill(job.queries_of(work), 0)
            with g.loop("later", 1, stop - first, unroll=1) as later:  # in the order in which they are needed
                keys.fill(job.keys_of(work), stop - 1 - later)
                values.fill(job.keys_of(work), stop - later)
            values.fill(job.keys_of(work), first)
    with g.otherwise("consumer"):
        g.set_registers(tiles.register_budget(job.plan.arch), grows=True)
        with scheduler.tiles(g) as work:
            _Consumer(g, job, pipelines, turns, work, wave).run()
    g.launch(scheduler.clusters, tiles.scores.threads)


def _loaded(g: KernelBuilder, operand: Operand) -> TmaOperand:
    tensor_map = g.host.encode_tensor_map(operand.name, operand.source, operand.shape, operand.swizzle, by_stride=True)
    g.prefetch(operand.name, tensor_map)
    return TmaOperand(operand, tensor_map, Multicast())


class _Turns:
    """Each consumer waits at a barrier of its own, at which the one before it arrives."""

    def __init__(self, g: KernelBuilder, waves: int, wave: Extent) -> None:
        self._g, self._wave, self._next = g, wave, g.let("next_wave", CMod(wave + 1, waves))
        self._barriers = g.barriers("turn", (waves,), arrivals=WARPGROUP // WARP)
        # A new barrier counts the phase before its first as complete.
        self._phase = g.assign(g.variable("turn_phase"), IfExpr(sympy.Eq(wave, 0), 1, 0))

    def wait(self) -> None:
        self._g.barrier_wait("wait_for_turn", barrier_at(self._barriers, self._wave), self._phase)
        self._g.assign(self._phase, 1 - self._phase)

    def pass_on(self) -> None:
        self._g.barrier_arrive("pass_turn", barrier_at(self._barriers, self._next), each_warp=True)


class _Consumer:
    def __init__(
        self,
        g: KernelBuilder,
        job: AttentionJob,
        pipelines: list[TmaPipeline],
        turns: _Turns,
        work: WorkTile,
        wave: Extent,
    ) -> None:
        self._g, self._job, self._turns, self._work, self._wave = g, job, turns, work, wave
        self._queries, self._keys, self._values = pipelines
        self._rows, tiles = OnlineRows(g, job.plan, job.tiles, work, wave), job.tiles
        assert tiles.mixing is not None and self._rows.mixed is not None
        self._mixed, record = self._rows.mixed, tiles.mixing.instruction
        self._scores = g.fragments("scores", tiles.scores.instruction, "Y", tiles.scores.fragment_grid("Y"))
        self._weights = g.fragments("weights", record, "A", (1, tiles.keys // record.k))

    def run(self) -> None:
        g, job, rows, (first, stop) = self._g, self._job, self._rows, self._work.k_blocks
        g.zero(self._scores)  # wgmma ignores them, but the compiler takes them for read
        self._queries.wait_until_full()
        self._start_scores()
        self._turns.pass_on()
        count = job.keys_left(key := g.let("key", job.tiles.keys * (stop - 1)))
        self._narrow(self._take_in(key, count, pending=0), count)
        with g.loop("later", 1, stop - first, unroll=1) as later:
            self._start_scores()
            self._start_mixing(later)
            self._turns.pass_on()
            weights = self._take_in(g.let("key", job.tiles.keys * (stop - 1 - later)), None, pending=1)
            self._await_mixing()
            rows.repair_mixed()
            self._narrow(weights, None)
        self._queries.move_on()
        self._start_mixing(None)
        self._await_mixing()
        finish(rows, self._work, job.slices)

    def _start_scores(self) -> None:
        g, tiles, record = self._g, self._job.tiles, self._scores.instruction
        self._keys.wait_until_full()
        self._turns.wait()
        (queries,), (keys,) = self._queries.stages.tiles("Q", 0), self._keys.stages.tiles("K", self._keys.stages.index)
        g.fence("mma", self._scores)
        with g.unrolled("k_step", tiles.depth // record.k) as k_step:
            a = queries.window((record.m * self._wave, record.k * k_step), (record.m, record.k))
            g.mma(self._scores, a, keys.window((record.k * k_step, 0), (record.k, tiles.keys)), continues=k_step)
        g.commit("mma")

    def _take_in(self, key: Extent, count: Extent | None, *, pending: int) -> Fragments:
        operands = self._rows.load_operands(self._scores, key, count)
        self._g.wait("mma", pending=pending, accumulators=self._scores)
        self._keys.move_on()
        weights = self._rows.take_in(self._scores, operands, key, count)
        assert weights is not None
        return weights

    def _narrow(self, weights: Fragments, count: Extent | None) -> None:
        """The next wgmma seems to read the scores. They get what is in registers anyway, and need not be kept."""
        self._g.as_operand(weights, self._weights, count)
        if weights.dtype == self._scores.dtype:
            self._g.convert("reuse", weights, self._scores)
        else:
            self._g.zero(self._scores)

    def _start_mixing(self, k_block: Extent | None) -> None:
        g, record = self._g, self._mixed.instruction
        self._values.wait_until_full()
        (values,) = self._values.stages.tiles("V", self._values.stages.index)
        g.fence("mma", self._mixed)
        with g.unrolled("k_step", self._weights.grid[1]) as k_step:
            b = values.window((record.k * k_step, 0), (record.k, record.n))
            g.mma(self._mixed, self._weights.part((0, k_step), (1, 1)), b, k_block=k_block)
        g.commit("mma")

    def _await_mixing(self) -> None:
        self._g.wait("mma", accumulators=self._mixed)
        self._values.move_on()
