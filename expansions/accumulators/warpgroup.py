"""Accumulators of wgmma, which reads a stage by itself while the warpgroup goes on."""

import functools

from sdfg_mma.arch.instructions import Place
from sdfg_mma.arch.terms import Flags, Term
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.accumulators.base import Accumulator, add_in_runs, planes_of
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.pipelines.tma import TmaStage
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix, Pair


class _Warpgroup(Accumulator):
    _a_registers: Fragments | None = None

    def _issue(
        self, stage: TmaStage, into: dict[str, Fragments], terms: list[Term], *, overwrites: bool = False
    ) -> None:
        """Starts the wgmmas of one K block with each of these right factors, as one commit group."""
        g = self.g
        for sums in into.values():
            g.fence("mma", sums)
        for term in terms:
            with g.unrolled("k_step", self.tiling.k_steps) as k_step:
                continues = k_step if overwrites and term is terms[0] else 1
                negated = term.is_negated(self.conjugated)
                for name, sums in into.items():
                    a, b = self._operand(stage, "A", term.a, k_step), self._operand(stage, name, term.b, k_step)
                    g.mma(sums, a, b, k_block=stage.k_block, continues=continues, negated=negated)
        g.commit("mma")

    def _operand(self, stage: TmaStage, role: str, plane: int, k_step: Extent) -> Fragments | Matrix:
        if role == "A" and self._a_registers:
            return self._a_registers.at(k_step, plane)
        rows, columns = self.tiling.wave_shape
        depth = self.tiling.instruction.k
        shape = (rows, depth) if role == "A" else (depth, columns)
        return stage[role][plane].window(self.step_offset(role, k_step), shape)


class OverlappingAccumulator(_Warpgroup):
    """One K block's wgmmas are always under way, so it releases each stage a K block late."""

    def multiply(self, stage: TmaStage) -> None:
        self._issue(stage, self.by_factor, self.tiling.terms)
        self.g.wait("mma", pending=1)
        stage.release_previous()
        # The last wait must precede the join with the path that skips the loop, or ptxas may serialize the wgmmas.
        waits = (functools.partial(self.g.wait, "mma", accumulators=sums) for sums in self.by_factor.values())
        stage.after_loop.extend([*waits, stage.release_last])


class WaitingAccumulator(_Warpgroup):
    """Waits for each K block, to add up its sums or to reuse A's registers. Another warpgroup multiplies meanwhile."""

    def __init__(self, g: DeviceBuilder, tiling: MmaTiling, offset: Pair, conjugated: Flags) -> None:
        super().__init__(g, tiling, offset, conjugated)
        if tiling.instruction.place("A") == Place.REGISTERS:
            self._a_registers = self.operand_registers("A", tiling.k_steps)
        if tiling.promotes:
            self._run_sums = g.fragments("run_sums", tiling.instruction.issued, "Y", tiling.fragment_grid("Y"))

    def clear(self) -> None:
        super().clear()
        if self.tiling.promotes:
            self.g.zero(self._run_sums)  # wgmma ignores them, but the compiler takes them for read

    def multiply(self, stage: TmaStage) -> None:
        g, tiling = self.g, self.tiling
        if self._a_registers:
            with g.unrolled("k_step", tiling.k_steps) as k_step:
                stage.load("A", planes_of(self._a_registers, k_step), self.step_offset("A", k_step))
            g.synchronize("wave")  # one thread releases the stage for all

        def sum_run(name: str, terms: list[Term]) -> None:
            into = self._run_sums if tiling.promotes else self.by_factor[name]
            self._issue(stage, {name: into}, terms, overwrites=tiling.promotes)
            g.wait("mma", accumulators=into)
            if terms[0].component == tiling.instruction.components - 1 and name == tiling.right_factors[-1]:
                stage.release()

        for name, sums in self.by_factor.items():
            if tiling.promotes:
                add_in_runs(g, tiling, sums, self._run_sums, functools.partial(sum_run, name))
            else:
                sum_run(name, tiling.terms)


def warpgroup_accumulator(g: DeviceBuilder, tiling: MmaTiling, offset: Pair, conjugated: Flags) -> Accumulator:
    must_wait = tiling.promotes or tiling.instruction.place("A") == Place.REGISTERS
    return (WaitingAccumulator if must_wait else OverlappingAccumulator)(g, tiling, offset, conjugated)
