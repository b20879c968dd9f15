"""The warp-specialized kernel: one thread of a producer warpgroup feeds TMA, and the other warps multiply."""

import sympy
from dace.symbolic import left_shift

from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.arch.tiling import PRODUCER_REGISTERS
from sdfg_mma.expansions.accumulators.base import Accumulator, wave_offset
from sdfg_mma.expansions.accumulators.warp import WarpAccumulator
from sdfg_mma.expansions.accumulators.warpgroup import warpgroup_accumulator
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.base import Epilogue
from sdfg_mma.expansions.epilogue.half import halved
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.epilogue.split_k import SumInCluster
from sdfg_mma.expansions.epilogue.stores import Subtile, TmaStore
from sdfg_mma.expansions.kernels.parts import (
    Workspace,
    clusters_of,
    compute_tile,
    finisher_for,
    new_kernel,
    or_slice,
    shares_of,
    staged_operands,
    store_by_threads,
)
from sdfg_mma.expansions.pipelines.ping_pong import PingPong
from sdfg_mma.expansions.pipelines.staging import Operand
from sdfg_mma.expansions.pipelines.tma import Multicast, TmaOperand, TmaPipeline, share_shape
from sdfg_mma.expansions.schedulers.raster import place_in_cluster
from sdfg_mma.expansions.schedulers.terms import terms_of
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.alignment import TMA_BATCH_AXES, Aligned, alignment
from sdfg_mma.planning.plan import Plan


def launch_warp_specialized(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    g, tiling = new_kernel(host, plan), plan.tiling
    shares = shares_of(plan, workspace, persistent=tiling.cluster_k == 1)
    wave, by_tma = g.uniform_wave(), all(_tma_may_store(share.plan) for share in shares)
    epilogues = [_epilogue(g, share.plan, share.workspace, wave, by_tma) for share in shares]
    loads = {
        term.number: [_tma_operand(g, term, operand) for operand in staged_operands(term, workspace)]
        for share in shares
        for term in share.plan.terms
    }
    pipeline = TmaPipeline(g, loads[0], tiling.tile_waves)
    turns = PingPong(g, pipeline, tiling.shared_memory["order"].shape, wave) if tiling.ping_pong else None
    g.synchronize("cluster" if tiling.cluster_size > 1 else "block", relaxed=True)  # publishes the barriers
    g.await_previous_kernel()
    for share in shares:
        share.scheduler.start(g)
    with g.branch("producer", wave >= tiling.waves):
        _set_registers(g, plan, PRODUCER_REGISTERS)
        with g.branch("elected", sympy.Eq(wave, tiling.waves) & g.is_elected()):
            for share in shares:
                with share.scheduler.tiles(g) as work:
                    for term in terms_of(g, share.plan, work):
                        pipeline.produce(term.work, loads[term.plan.number])
            pipeline.producer_tail()
    with g.otherwise("consumer"):
        _set_registers(g, plan, tiling.register_budget(plan.arch))
        accumulator = _accumulator(g, plan, wave)
        for share, epilogue in zip(shares, epilogues, strict=True):
            with turns.tiles(g, share.scheduler) if turns else share.scheduler.tiles(g) as work:
                compute_tile(g, share.plan, work, lambda _: turns or pipeline, accumulator, epilogue)
        epilogues[-1].drain()
    g.launch(tiling.cluster_size * clusters_of(shares), tiling.threads, tiling.cluster_size)


def _tma_operand(g: KernelBuilder, plan: Plan, operand: Operand) -> TmaOperand:
    role = operand.name[0]
    multicast = _multicast(g, plan.tiling.cluster, role)
    box = share_shape(operand.shape, operand.k_axis, multicast.sharers)
    to_tf32 = bool(plan.tiling.instruction.input_bits)
    tensor_map = g.host.encode_tensor_map(role, operand.source, box, operand.swizzle, to_tf32=to_tf32)
    g.prefetch(role, tensor_map)
    return TmaOperand(operand, tensor_map, multicast)


def _multicast(g: KernelBuilder, cluster: tuple[int, int], role: str) -> Multicast:
    """The blocks of a row of the cluster share A, and those of a column B."""
    down, across = cluster
    row, column = place_in_cluster(g, cluster)
    if role == "A" and across > 1:
        return Multicast(across, column, left_shift(sum(1 << down * other for other in range(across)), row))
    if role == "B" and down > 1:
        return Multicast(down, row, left_shift((1 << down) - 1, down * column))
    return Multicast()


def _accumulator(g: KernelBuilder, plan: Plan, wave: Extent) -> Accumulator:
    kind = warpgroup_accumulator if plan.tiling.instruction.is_asynchronous else WarpAccumulator
    return kind(g, plan.tiling, wave_offset(g, plan.tiling, wave), plan.product.conjugated)


def _epilogue(g: KernelBuilder, plan: Plan, workspace: Workspace, wave: Extent, by_tma: bool) -> Epilogue:
    """Put together from its last step to its first."""
    epilogue = or_slice(g, workspace, lambda: _result_store(g, plan, wave, by_tma))
    if plan.tiling.cluster_k > 1:
        epilogue = SumInCluster(g, plan.tiling, epilogue)
    return ApplyScales(g, plan, epilogue)


def _result_store(g: KernelBuilder, plan: Plan, wave: Extent, by_tma: bool) -> Epilogue:
    y = plan.product.y
    subtile = Subtile.of(plan.tiling, plan.product)
    if subtile is None or not by_tma:
        return store_by_threads(g, plan, wave)
    tensor_map = g.host.encode_tensor_map("Y", y, subtile.shape, subtile.swizzle)
    g.prefetch("Y", tensor_map)
    is_aligned = g.host.aligned("Y", y, whole_vectors=True)
    finisher = finisher_for(g, plan)
    return halved(finisher, TmaStore(finisher, plan.tiling, subtile, wave, tensor_map, is_aligned))


def _tma_may_store(plan: Plan) -> bool:
    y = plan.product.y
    if plan.product.groups and y.layout.contiguous_axis == 0:  # its lines would start wherever a group does
        return False
    return alignment(y) != Aligned.NEVER and len(y.batch_axes) <= TMA_BATCH_AXES and y.dtype.bytes < VECTOR_BYTES


def _set_registers(g: KernelBuilder, plan: Plan, count: int) -> None:
    at_launch = plan.tiling.launch_registers(plan.arch)
    if plan.tiling.register_budget(plan.arch) > at_launch:
        g.set_registers(count, grows=count > at_launch)
