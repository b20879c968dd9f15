"""Accumulators of mma.sync, and of plain multiply-adds: each warp loads its operands into registers."""

from collections.abc import Sequence

import sympy
from dace.symbolic import CMod

from sdfg_mma.arch.terms import Flags, Term
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.accumulators.base import Accumulator, add_in_runs, planes_of
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.pipelines.cp_async import CpAsyncStage
from sdfg_mma.expansions.pipelines.stage import Stage
from sdfg_mma.expansions.pipelines.staging import Stages
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Pair


class WarpAccumulator(Accumulator):
    def multiply(self, stage: Stage) -> None:
        a, b = (planes_of(self.operand_registers(role)) for role in "AB")
        with self.g.unrolled("k_step", self.tiling.k_steps) as k_step:
            stage.load("A", a, self.step_offset("A", k_step))
            for name, sums in self.by_factor.items():
                stage.load(name, b, self.step_offset("B", k_step))
                multiply_planes(self.g, self.tiling, sums, a, b, self.conjugated, stage.k_block)
        if self.tiling.is_staged:
            self.g.synchronize("wave")  # one lane releases the stage for all
        stage.release()


class PrefetchingAccumulator(Accumulator):
    """Its loads run one step ahead of its MMAs, across K blocks too, and the pipeline's copies go between them."""

    def __init__(self, g: DeviceBuilder, tiling: MmaTiling, offset: Pair, conjugated: Flags) -> None:
        super().__init__(g, tiling, offset, conjugated)
        self._registers = {name: self.operand_registers(name[0], 2) for name in ("A", *self.by_factor)}

    def prefetch(self, stages: Stages, k_step: Extent = 0) -> None:
        for name in self._registers:
            stages.load(name, self._planes(name, k_step), self.step_offset(name[0], k_step))

    def multiply(self, stage: CpAsyncStage) -> None:
        g, steps = self.g, self.tiling.k_steps
        with g.unrolled("k_step", steps) as k_step:
            with g.branch("last_step", sympy.Eq(k_step, steps - 1)):
                stage.move_on()
            self.prefetch(stage.pipeline.stages, CMod(k_step + 1, steps))
            with g.branch("first_step", sympy.Eq(k_step, 0)):
                stage.refill_previous()
            for name, sums in self.by_factor.items():
                a, b = self._planes("A", k_step), self._planes(name, k_step)
                multiply_planes(g, self.tiling, sums, a, b, self.conjugated, stage.k_block)

    def _planes(self, role: str, k_step: Extent) -> list[Fragments]:
        return planes_of(self._registers[role], CMod(k_step, 2))


def multiply_planes(
    g: DeviceBuilder,
    tiling: MmaTiling,
    sums: Fragments,
    a: Sequence[Fragments],
    b: Sequence[Fragments],
    conjugated: Flags,
    k_block: Extent | None,
) -> None:
    """sums += a @ b, one instruction deep, given the planes of each."""
    if not tiling.promotes:
        g.mma(sums, a[0], b[0], k_block=k_block, conjugated=conjugated)
        return
    run_sums = g.fragments("run_sums", tiling.instruction.issued, "Y", sums.grid)

    def sum_run(terms: list[Term]) -> None:
        g.zero(run_sums)
        for term in terms:
            g.mma(run_sums, a[term.a], b[term.b], k_block=k_block, negated=term.is_negated(conjugated))

    add_in_runs(g, tiling, sums, run_sums, sum_run, leading_apart=True)
