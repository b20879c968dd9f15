"""The direct kernel, which serves any types and strides, and a user's own thread blocks too."""

from sdfg_mma.expansions.accumulators.base import wave_offset
from sdfg_mma.expansions.accumulators.warp import WarpAccumulator
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.kernels.parts import (
    Share,
    Workspace,
    clusters_of,
    compute_tile,
    new_kernel,
    scheduler_for,
    shares_of,
    store_directly,
)
from sdfg_mma.expansions.pipelines.direct import DirectPipeline
from sdfg_mma.planning.plan import Plan


def launch_direct(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, shares = new_kernel(host, plan), shares_of(plan, workspace)
    compute_directly(g, shares)
    g.launch(clusters_of(shares), plan.tiling.threads)


def launch_without_product(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    """For alpha = 0: all that follows the sums, with zeros for them."""
    g, scheduler = new_kernel(host, plan, "no_product"), scheduler_for(plan, workspace)
    accumulator = _accumulator(g, plan)
    scheduler.start(g)
    with scheduler.tiles(g) as work:
        accumulator.clear()
        store_directly(g, plan).store(accumulator.result(), work)
    g.launch(scheduler.clusters, plan.tiling.threads)


def compute_directly(g: DeviceBuilder, shares: list[Share]) -> None:
    def pipeline_for(term: Plan) -> DirectPipeline:
        return DirectPipeline(g, term.window, term.tiling.k_depth, term.tiling.instruction.components)

    for share in shares:
        share.scheduler.start(g)
    accumulator = _accumulator(g, shares[0].plan)
    for plan, _, scheduler in shares:
        with scheduler.tiles(g) as work:
            compute_tile(g, plan, work, pipeline_for, accumulator, ApplyScales(g, plan, store_directly(g, plan)))


def _accumulator(g: DeviceBuilder, plan: Plan) -> WarpAccumulator:
    return WarpAccumulator(g, plan.tiling, wave_offset(g, plan.tiling, g.wave_of_thread()), plan.product.conjugated)
