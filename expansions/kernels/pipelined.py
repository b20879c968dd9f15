"""The pipelined kernel: cp.async fills the stages, and ldmatrix runs one step ahead of mma.sync."""

from sdfg_mma.expansions.accumulators.base import wave_offset
from sdfg_mma.expansions.accumulators.warp import PrefetchingAccumulator
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.kernels.parts import (
    Workspace,
    new_kernel,
    or_slice,
    scheduler_for,
    staged_operand,
    store_by_threads,
)
from sdfg_mma.expansions.pipelines.cp_async import CpAsyncPipeline
from sdfg_mma.expansions.pipelines.registers import Relay
from sdfg_mma.planning.gathering import Fetch
from sdfg_mma.planning.plan import Plan


def launch_pipelined(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, tiling = new_kernel(host, plan), plan.tiling
    wave = g.wave_of_thread()
    scheduler = scheduler_for(plan, workspace)
    operands = [
        staged_operand(plan, workspace.sources[role], role, workspace.fetches.get(role, Fetch.ASYNC)) for role in "AB"
    ]
    components = tiling.instruction.components
    relays = {one.name: Relay(g, one, wave, tiling.waves, components) for one in operands if one.is_relayed}
    pipeline = CpAsyncPipeline(g, operands, is_reused=bool(plan.product.groups), relays=relays)
    accumulator = PrefetchingAccumulator(g, tiling, wave_offset(g, tiling, wave), plan.product.conjugated)
    epilogue = ApplyScales(g, plan, or_slice(g, workspace, lambda: store_by_threads(g, plan, wave)))

    scheduler.start(g)
    with scheduler.tiles(g) as work:
        pipeline.start(work)
        accumulator.clear()
        pipeline.wait_for_next_block()
        accumulator.prefetch(pipeline.stages)
        for stage in pipeline.consume(work):
            accumulator.multiply(stage)
        epilogue.store(accumulator.result(), work)
    g.launch(scheduler.clusters, tiling.threads)
