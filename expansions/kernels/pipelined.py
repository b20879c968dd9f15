"""The pipelined kernel: cp.async fills the stages, and ldmatrix runs one step ahead of mma.sync."""

import functools

from sdfg_mma.expansions.accumulators.base import wave_offset
from sdfg_mma.expansions.accumulators.warp import PrefetchingAccumulator
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.kernels.parts import (
    Workspace,
    clusters_of,
    new_kernel,
    or_slice,
    shares_of,
    staged_operands,
    store_by_threads,
)
from sdfg_mma.expansions.pipelines.cp_async import CpAsyncPipeline
from sdfg_mma.expansions.pipelines.registers import Relay
from sdfg_mma.expansions.schedulers.terms import terms_of
from sdfg_mma.planning.plan import Plan


def launch_pipelined(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, tiling = new_kernel(host, plan), plan.tiling
    wave = g.wave_of_thread()
    shares, operands = shares_of(plan, workspace), staged_operands(plan, workspace)
    components = tiling.instruction.components
    relays = {one.name: Relay(g, one, wave, tiling.waves, components) for one in operands if one.is_relayed}
    stages = CpAsyncPipeline(g, operands, is_reused=bool(plan.product.groups or plan.terms[1:]), relays=relays)
    accumulator = PrefetchingAccumulator(g, tiling, wave_offset(g, tiling, wave), plan.product.conjugated)
    for own, prepared, scheduler in shares:
        epilogue = ApplyScales(g, own, or_slice(g, prepared, functools.partial(store_by_threads, g, own, wave)))
        scheduler.start(g)
        with scheduler.tiles(g) as work:
            for number, (term, within, rescale) in enumerate(terms_of(g, own, work)):
                pipeline = stages.reading(staged_operands(term, prepared))
                pipeline.start(within)
                if number == 0:  # while the first copies are under way
                    accumulator.clear()
                pipeline.wait_for_next_block()
                accumulator.prefetch(pipeline.stages)
                for stage in pipeline.consume(within):
                    accumulator.multiply(stage)
                g.scale("rescale", accumulator.result().fragments, rescale)
            epilogue.store(accumulator.result(), work)
    g.launch(clusters_of(shares), tiling.threads)
