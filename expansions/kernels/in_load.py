"""The kernel for few rows and a computed operand: cp.async stages what is stored, and a prologue runs in registers."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.accumulators.base import wave_offset
from sdfg_mma.expansions.accumulators.warp import WarpAccumulator
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.epilogue.stores import DirectStore
from sdfg_mma.expansions.kernels.parts import (
    Workspace,
    compute_tile,
    finisher_for,
    new_kernel,
    scheduler_for,
    staged_operand,
)
from sdfg_mma.expansions.pipelines.cp_async import CpAsyncPipeline, CpAsyncStage
from sdfg_mma.expansions.pipelines.direct import operand_origin
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.in_load import staged_source
from sdfg_mma.planning.plan import Plan
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.prologue import Computed


def launch_in_load(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, tiling = new_kernel(host, plan), plan.tiling
    scheduler = scheduler_for(plan, dataclasses.replace(workspace, slices=None))
    operands = [staged_operand(plan, staged_source(plan.product.operand(role)), role) for role in "AB"]
    # A quad's values lie within 16 bytes of a line, since no stored element is wider than the instruction's.
    operands = [
        dataclasses.replace(one, atom=VECTOR_BYTES) if isinstance(plan.product.operand(one.name), Computed) else one
        for one in operands
    ]
    accumulator = WarpAccumulator(g, tiling, wave_offset(g, tiling, g.wave_of_thread()), plan.product.conjugated)
    pipeline = _ComputingPipeline(CpAsyncPipeline(g, operands, is_reused=False), plan, accumulator.offset)
    scheduler.start(g)
    epilogue = ApplyScales(g, plan, DirectStore(finisher_for(g, plan), wide=True))
    with scheduler.tiles(g) as work:
        compute_tile(g, plan, work, lambda _: pipeline, accumulator, epilogue)
    g.launch(scheduler.clusters, tiling.threads)


@dataclass(frozen=True)
class _ComputingPipeline:
    copies: CpAsyncPipeline
    plan: Plan
    wave_offset: Pair

    def consume(self, work: WorkTile) -> Iterator["_ComputingStage"]:
        self.copies.start(work)
        held = self._load_invariants(work)
        self.copies.wait_for_next_block()
        for stage in self.copies.consume(work):
            stage.refill_previous()
            yield _ComputingStage(stage, self.plan, held)

    def _load_invariants(self, work: WorkTile) -> dict[int, Fragments]:
        """The prologue's operands that do not change along K, such as a scale for each line."""
        g, plan, held = self.copies.g, self.plan, {}
        role = "A" if isinstance(plan.product.a, Computed) else "B"
        operand, k_axis = plan.product.operand(role), K_AXES[role]
        assert isinstance(operand, Computed)
        for value, source in operand.prologue.program.loads:
            if isinstance(source, Matrix) and source.strides[k_axis] == 0:
                grid, start = plan.tiling.fragment_grid(role), work.origin[1 - k_axis] + self.wave_offset[1 - k_axis]
                held[value] = g.fragments("invariant", plan.tiling.instruction, role, grid, dtype=source.dtype)
                window = source.window((start, 0) if k_axis else (0, start), held[value].shape, plan.space.clips(role))
                g.load(held[value], window, as_stored=True)
        return held


@dataclass(frozen=True)
class _ComputingStage:
    copied: CpAsyncStage
    plan: Plan
    invariants: dict[int, Fragments]

    @property
    def k_block(self) -> Extent:
        return self.copied.k_block

    def load(self, name: str, planes: Sequence[Fragments], offset: Pair) -> None:
        pipeline, operand, shape = self.copied.pipeline, self.plan.product.operand(name), planes[0].shape
        if not isinstance(operand, Computed):
            return pipeline.stages.load(name, planes, offset)
        row, column = operand_origin(self.copied.work, K_AXES[name], self.plan.tiling.k_depth * self.k_block)
        clips = self.plan.space.clips(name) if self.copied.clipped else (False, False)
        window = operand.window((row + offset[0], column + offset[1]), shape, clips)
        (tile,), (value,) = pipeline.stages.tiles(name, pipeline.stages.index), operand.whole_sources
        stored = pipeline.g.fragments_like("source", planes[0], tile.dtype)
        pipeline.g.load(stored, tile.window(offset, shape), as_stored=True)
        load_operand(pipeline.g, planes, window, held=self.invariants | {value: stored})

    def release(self) -> None:
        self.copied.move_on()
