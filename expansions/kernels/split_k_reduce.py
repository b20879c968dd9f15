"""The second kernel of split-K. Each warp adds up every eighth slice, and the first warp adds up the warps."""

import dataclasses

import sympy

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import WARP, MmaInstruction, streaming
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.accumulators.scalar import summed_over_block
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.finishing import Finisher
from sdfg_mma.expansions.epilogue.half import halved
from sdfg_mma.expansions.epilogue.split_k import Slices
from sdfg_mma.expansions.epilogue.stores import DirectStore
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.split_k import slice_axis
from sdfg_mma.planning.tile_space import TileSpace
from sdfg_mma.product.elementwise import STRIP
from sdfg_mma.product.matrix import Mask
from sdfg_mma.product.product import Product

_LINES, _WARPS, _LOADS_IN_FLIGHT = 4, 8, 4  # a tile is that many lines, each a warp wide


def launch_split_k_reduce(host: HostBuilder, arch: GpuArch, product: Product, slices: Slices) -> None:
    g, owners = KernelBuilder(host, "split_k_reduce", arch, _layout(product, slices)), product.result_owners
    wave, blocks = g.wave_of_thread(), sympy.S.Zero
    g.await_previous_kernel()
    for owner, own in zip(owners, slices.members if owners[1:] else [slices], strict=True):
        lines = STRIP if 1 - slice_axis(owner) in owner.strip_axes else _LINES
        grid = (lines, 1) if slice_axis(owner) else (1, lines)
        sums, *others = (g.fragments("accumulators", _layout(owner, own), "Y", grid) for _ in own.members)
        space = TileSpace(extents=(owner.m, owner.n, owner.k), block_shape=sums.shape, batch=owner.batch)
        scheduler = RasterScheduler(space, after=blocks if owners[1:] else None)
        with scheduler.tiles(g) as work:
            _add_slices(g, owner, own, WaveTile(sums, others=tuple(others)), work, wave)
        blocks += scheduler.clusters
    g.launch(blocks, _WARPS * WARP)


def _layout(product: Product, slices: Slices) -> MmaInstruction:
    """A lane for each element of a line."""
    return streaming(slices.sums.dtype, "B" if slice_axis(product) else "A", "across", 1, WARP)


def _add_slices(
    g: KernelBuilder, product: Product, slices: Slices, tile: WaveTile, work: WorkTile, wave: Extent
) -> None:
    addend, mask = g.fragments_like("slice_sums", tile.fragments), Mask(product.half.lower, 0) if product.half else None
    for sums, own in zip(tile.all_sums, slices.members, strict=True):
        g.zero(sums)
        with g.loop("k_slice", wave, own.count, _WARPS, unroll=_LOADS_IN_FLIGHT) as number:
            unpadded = dataclasses.replace(own.at(number), shape=product.result_shape)
            g.load(addend, dataclasses.replace(work, mask=mask).window(unpadded, (0, 0), sums.shape))
            g.add_into(sums, addend)
    finisher = Finisher(g, product, free_registers=g.arch.max_thread_registers)
    with summed_over_block(g, tile.all_sums, wave, _WARPS):
        halved(finisher, DirectStore(finisher)).store(tile, work)
