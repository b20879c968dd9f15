"""The direct kernel, which serves any types and strides, and a user's own thread blocks too."""

from sdfg_mma.expansions.accumulators.base import wave_offset
from sdfg_mma.expansions.accumulators.warp import WarpAccumulator
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.kernels.parts import Workspace, consume, new_kernel, scheduler_for, store_directly
from sdfg_mma.expansions.pipelines.direct import DirectPipeline
from sdfg_mma.expansions.schedulers.work import Scheduler
from sdfg_mma.planning.plan import Plan


def launch_direct(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, scheduler = new_kernel(host, plan), scheduler_for(plan, workspace)
    compute_directly(g, plan, scheduler)
    g.launch(scheduler.clusters, plan.tiling.threads)


def launch_without_product(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    """For alpha = 0: all that follows the sums, with zeros for them."""
    g, scheduler = new_kernel(host, plan, "no_product"), scheduler_for(plan, workspace)
    accumulator = _accumulator(g, plan)
    scheduler.start(g)
    with scheduler.tiles(g) as work:
        accumulator.clear()
        store_directly(g, plan).store(accumulator.result(), work)
    g.launch(scheduler.clusters, plan.tiling.threads)


def compute_directly(g: DeviceBuilder, plan: Plan, scheduler: Scheduler) -> None:
    pipeline = DirectPipeline(g, plan.window, plan.tiling.k_depth, plan.tiling.instruction.components)
    epilogue = ApplyScales(g, plan, store_directly(g, plan))
    scheduler.start(g)
    consume(g, scheduler, pipeline, _accumulator(g, plan), epilogue)


def _accumulator(g: DeviceBuilder, plan: Plan) -> WarpAccumulator:
    return WarpAccumulator(g, plan.tiling, wave_offset(g, plan.tiling, g.wave_of_thread()), plan.product.conjugated)
