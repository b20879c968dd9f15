"""The warp-specialized main loop: in a persistent grid, one thread feeds TMA and the other warpgroups run wgmma."""

from collections.abc import Iterator
from contextlib import contextmanager

import dace
import sympy
from dace import data
from dace.symbolic import CMod, IfExpr, int_floor

from sdfg_mma.arch.terms import Term
from sdfg_mma.arch.tiling import PRODUCER_REGISTERS
from sdfg_mma.codegen.launch import TENSOR_MAP
from sdfg_mma.expansions.barrier_ring import BarrierRing, place_in_cluster
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.epilogue import (
    piece_shape,
    piece_swizzle,
    store_in_vectors,
    store_with_tma,
    tma_may_store,
)
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.parts import store_part_or
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.ring import ring_swizzle, share_shape
from sdfg_mma.expansions.sums import finish_sums, terms_by_component
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import (
    AsyncCommit,
    AsyncFence,
    AsyncWait,
    AwaitPreviousKernel,
    Elect,
    SetRegisters,
    SmCount,
    TensorMapEncode,
    TensorMapPrefetch,
    WaveIndex,
)
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix, Pair


def launch_warp_specialized(host: GraphBuilder, plan: Plan) -> None:
    g, tiling, y = KernelBuilder(plan), plan.tiling, plan.product.y
    maps = {
        role: _tensor_map(host, g, role, plan.sources[role], share_shape(plan, role), ring_swizzle(plan, role))
        for role in "AB"
    }
    if tma_may_store(plan) and not plan.always_cuts_k:
        maps["Y"] = _tensor_map(host, g, "Y", y, piece_shape(plan), piece_swizzle(plan))
        host.aligned("Y", y, whole_vectors=True)
    resident = sympy.Max(1, int_floor(host.compute("sm_count", SmCount), tiling.cluster_size))
    clusters = host.assign(host.symbol("clusters"), sympy.Min(resident, plan.tiles))

    for role, tensor_map in maps.items():
        g.add(TensorMapPrefetch, f"prefetch_map_{role}", operand=role, _map=tensor_map)
    ring = BarrierRing(g, maps)
    g.add(AwaitPreviousKernel, "await_previous_kernel")
    wave = g.compute("wave", WaveIndex)
    with g.branch("producer", sympy.Eq(wave, tiling.waves)):
        _set_registers(g, PRODUCER_REGISTERS)
        with g.branch("elected", sympy.Ne(g.compute("elected", Elect), 0)):
            _produce(g, ring)
    with g.otherwise("consumer"):
        _set_registers(g, tiling.register_budget(plan.arch))
        _consume(g, ring, wave, maps.get("Y"))
    g.launch_from(host, blocks=tiling.cluster_size * clusters)


def _produce(g: KernelBuilder, ring: BarrierRing) -> None:
    with _tiles(g) as tile:
        corner = _block_corner(g, tile)
        with g.k_loop() as k_block:
            ring.wait_until_empty()
            ring.fill(corner, k_block)
            ring.advance()
    if g.tiling.cluster_size > 1:  # a block may not leave while another can still arrive at its barriers
        with g.loop("last_stage", g.tiling.stages):
            ring.wait_until_empty()
            ring.advance()


def _consume(g: KernelBuilder, ring: BarrierRing, wave: Extent, y_map: dace.Memlet | None) -> None:
    wave_corner = g.wave_corner(wave)
    with _own_tiles(g, ring, wave) as (row, column):
        sums = g.zeroed("accumulators")
        (_sum_block_by_block if g.tiling.promotes else _sum_in_flight)(g, ring, sums, wave_corner, wave)
        corner = row + wave_corner[0], column + wave_corner[1]
        finish_sums(g, sums, corner)
        if y_map is None:
            store_part_or(g, sums, corner, lambda: store_in_vectors(g, sums, corner, wave))
        else:
            store_part_or(g, sums, corner, lambda: store_with_tma(g, sums, corner, wave, y_map, g.symbol("y_aligned")))
    if y_map is not None:
        g.add(AsyncWait, "drain_stores", queue="store", pending=0)


@contextmanager
def _own_tiles(g: KernelBuilder, ring: BarrierRing, wave: Extent) -> Iterator[Pair]:
    """Loops over the corners of this consumer's tiles: all of the block's, or in ping-pong every other one."""
    if not g.tiling.ping_pong:
        with _tiles(g) as tile:
            yield _block_corner(g, tile)
        return
    turn = g.assign(g.symbol("turn"), 0)
    with _tiles(g) as tile:
        corner = _block_corner(g, tile)
        with g.branch("own_turn", sympy.Eq(CMod(turn, 2), wave)):
            ring.wait_for_turn(wave, turn)
            yield corner
        with g.otherwise("others_turn"):
            ring.skip(g.k_range[1] - g.k_range[0])
        g.assign(turn, turn + 1)


def _sum_in_flight(g: KernelBuilder, ring: BarrierRing, sums: Fragments, wave_corner: Pair, wave: Extent) -> None:
    """One K block's wgmmas are always under way. Code between the loop and the last wait made ptxas serialize them."""
    first, stop = g.k_range
    with g.k_loop() as k_block:
        ring.wait_until_full()
        _start_mmas(g, ring, sums, wave_corner, g.tiling.terms)
        if g.tiling.ping_pong:
            with g.branch("last_block", sympy.Eq(k_block + 1, stop)):
                ring.pass_turn(wave)
        g.add(AsyncWait, "wait_for_previous_mma", queue="mma", pending=1)
        with g.branch("previous_block", k_block > first):
            ring.release_previous()
        ring.advance()
    g.add(AsyncWait, "wait_for_mma", queue="mma", pending=0, _accumulators=sums, _result=sums)
    with g.branch("any_block", not g.plan.cuts_k or stop > first):  # a part may be empty
        ring.release_previous()
    if g.tiling.ping_pong and g.plan.cuts_k:
        with g.branch("no_block", stop <= first):
            ring.pass_turn(wave)


def _sum_block_by_block(g: KernelBuilder, ring: BarrierRing, sums: Fragments, wave_corner: Pair, wave: Extent) -> None:
    """Each K block is summed on its own. While one warpgroup adds that up, the other has the tensor cores."""
    with g.issuing(g.instruction.issued):
        partial = g.zeroed("block_sums")
    with g.k_loop():
        ring.wait_until_full()
        for component, terms in terms_by_component(g):
            _start_mmas(g, ring, partial, wave_corner, terms)
            g.add(AsyncWait, "wait_for_mma", queue="mma", pending=0, _accumulators=partial, _result=partial)
            if component == g.instruction.components - 1:
                ring.advance()
                ring.release_previous()
            g.add_into(sums, partial, component)
    if g.tiling.ping_pong:
        ring.pass_turn(wave)


def _start_mmas(g: KernelBuilder, ring: BarrierRing, sums: Fragments, wave_corner: Pair, terms: list[Term]) -> None:
    g.add(AsyncFence, "fence_mma", queue="mma", _accumulators=sums, _result=sums)
    for term in terms:
        with g.issuing(g.instruction.issued), g.unrolled("k_step", g.tiling.k_steps) as k_step:
            a, b = (ring.planes(role, k_step, wave_corner) for role in "AB")
            continues = k_step if g.tiling.promotes and term is terms[0] else 1
            g.mma(sums, a[term.a], b[term.b], continues=continues, negated=term.is_negated(g.plan.product.conjugated))
    g.add(AsyncCommit, "commit_mma", queue="mma")


@contextmanager
def _tiles(g: KernelBuilder) -> Iterator[Extent]:
    """Loops over this cluster's tiles. Where those get ever shorter, every other round is dealt out backwards."""
    first, clusters = int_floor(g.symbol("block"), g.tiling.cluster_size), g.symbol("clusters")
    with g.loop("tile", tiles := g.let("tiles", g.plan.tiles), start=first, step=clusters) as tile:
        if g.plan.slope:
            backwards = sympy.Min(tile - first + clusters, tiles) - 1 - first
            tile = g.let("dealt_tile", IfExpr(sympy.Eq(CMod(int_floor(tile, clusters), 2), 0), tile, backwards))
        yield tile


def _block_corner(g: KernelBuilder, tile: Extent) -> Pair:
    (row, column), (down, across), (rows, columns) = g.tile_corner(tile), place_in_cluster(g), g.tiling.block_shape
    return g.let("row", row + rows * down), g.let("column", column + columns * across)


def _set_registers(g: KernelBuilder, count: int) -> None:
    at_launch = g.tiling.launch_registers(g.plan.arch)
    if g.tiling.register_budget(g.plan.arch) > at_launch:
        g.add(SetRegisters, "set_registers", count=count, grows=count > at_launch)


def _tensor_map(
    host: GraphBuilder, g: KernelBuilder, role: str, matrix: Matrix, box: tuple[int, int], swizzle: int
) -> dace.Memlet:
    """Encodes a tensor map on the host, and passes it to the kernel."""
    name, desc = host.transient(f"{role.lower()}_map", data.Scalar(TENSOR_MAP, storage=dace.StorageType.Register))
    g.receive(name, desc)
    axis, memlet = matrix.layout.contiguous_axis, dace.Memlet(f"{name}[0]")
    details = {"contiguous_axis": axis, "box_lines": box[1 - axis], "swizzle": swizzle}
    details["to_tf32"] = role != "Y" and bool(g.instruction.input_bits)
    host.add(TensorMapEncode, f"encode_{role}", operand=role, _matrix=matrix, _result=memlet, **details)
    return memlet
