"""Ping-pong: two warpgroups take whole tiles in turn, so that one stores while the other multiplies."""

from collections.abc import Iterator
from contextlib import contextmanager

import dace
import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.instructions import WARP, WARPGROUP
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.pipelines.tma import TmaPipeline, TmaStage, barrier_at
from sdfg_mma.expansions.schedulers.work import Scheduler, WorkTile
from sdfg_mma.graph.extents import Extent


class PingPong:
    """A consumer's tiles and its pipeline. An order barrier for each warpgroup keeps their K loops apart."""

    def __init__(self, g: DeviceBuilder, pipeline: TmaPipeline, shape: tuple[int, ...], own: Extent) -> None:
        """`shape` is that of the row of order barriers, and `own` the number of this warpgroup."""
        self._pipeline, self._own = pipeline, own
        self._turn: dace.symbol | None = None
        # Every warp arrives, or a slow one might miss its own turn's phase altogether.
        self._barriers = g.barriers("order", shape, arrivals=WARPGROUP // WARP)

    @contextmanager
    def tiles(self, g: DeviceBuilder, scheduler: Scheduler) -> Iterator[WorkTile]:
        """This warpgroup's. Turns go on from one scheduler to the next."""
        turn = self._turn = g.assign(g.variable("turn"), 0) if self._turn is None else self._turn
        with scheduler.tiles(g) as work:
            with g.branch("own_turn", sympy.Eq(CMod(turn, 2), self._own)):
                # Without this wait it would take a stage's earlier phase for its own. Turn 0 passes at once.
                g.barrier_wait("wait_for_turn", barrier_at(self._barriers, self._own), CMod(int_floor(turn + 3, 2), 2))
                yield work
            with g.otherwise("others_turn"):
                self._pipeline.stages.skip(work.k_blocks[1] - work.k_blocks[0])
            g.assign(turn, turn + 1)

    def consume(self, work: WorkTile) -> Iterator[TmaStage]:
        """The turn passes inside the loop: code between the loop and the last wait made ptxas serialize wgmma."""
        g, (first, stop) = self._pipeline.g, work.k_blocks
        if work.goes_on:
            yield from self._pipeline.consume(work)
            return
        if work.may_be_empty:
            with g.branch("no_block", stop <= first):
                self._pass_turn()
        for stage in self._pipeline.consume(work):
            yield stage
            with g.branch("last_block", sympy.Eq(stage.k_block + 1, stop)):
                self._pass_turn()

    def _pass_turn(self) -> None:
        self._pipeline.g.barrier_arrive("pass_turn", barrier_at(self._barriers, 1 - self._own), each_warp=True)
