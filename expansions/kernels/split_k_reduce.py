"""The second kernel of split-K. Each warp adds up every eighth slice, and the first warp adds up the warps."""

import dataclasses

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import WARP, streaming
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.accumulators.scalar import summed_over_block
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.finishing import Finisher
from sdfg_mma.expansions.epilogue.half import halved
from sdfg_mma.expansions.epilogue.split_k import Slices
from sdfg_mma.expansions.epilogue.stores import DirectStore
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.planning.split_k import slice_axis
from sdfg_mma.planning.tile_space import TileSpace
from sdfg_mma.product.elementwise import STRIP
from sdfg_mma.product.matrix import Mask
from sdfg_mma.product.product import Product

_LINES, _WARPS, _LOADS_IN_FLIGHT = 4, 8, 4  # a tile is that many lines, each a warp wide


def launch_split_k_reduce(host: HostBuilder, arch: GpuArch, product: Product, slices: Slices) -> None:
    along_rows = slice_axis(product) == 1
    layout = streaming(slices.sums.dtype, "B" if along_rows else "A", "across", 1, WARP)  # a lane for each element
    g = KernelBuilder(host, "split_k_reduce", arch, layout)
    lines = STRIP if 1 - slice_axis(product) in product.strip_axes else _LINES
    sums = g.fragments("accumulators", layout, "Y", (lines, 1) if along_rows else (1, lines))
    addend = g.fragments_like("slice_sums", sums)
    extents = product.m, product.n, product.k
    scheduler = RasterScheduler(TileSpace(extents=extents, block_shape=sums.shape, batch=product.batch))
    finisher = Finisher(g, product, free_registers=arch.max_thread_registers)
    epilogue, mask = halved(finisher, DirectStore(finisher)), product.half and Mask(product.half.lower, 0)
    wave = g.wave_of_thread()

    g.await_previous_kernel()
    with scheduler.tiles(g) as work:
        g.zero(sums)
        with g.loop("k_slice", wave, slices.count, _WARPS, unroll=_LOADS_IN_FLIGHT) as number:
            unpadded = dataclasses.replace(slices.at(number), shape=product.result_shape)
            g.load(addend, dataclasses.replace(work, mask=mask).window(unpadded, (0, 0), sums.shape))
            g.add_into(sums, addend)
        with summed_over_block(g, sums, wave, _WARPS):
            epilogue.store(WaveTile(sums), work)
    g.launch(scheduler.clusters, _WARPS * WARP)
