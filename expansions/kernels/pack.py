"""The kernel that copies operands into the form that the staged loops read."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import sympy
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.packing import tile_shape
from sdfg_mma.planning.packing import Packing
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Matrix, Pair

_THREADS = 256


class PackJob(NamedTuple):
    packing: Packing
    target: Matrix
    is_wanted: sympy.Expr  # 1 or 0, in this call


def launch_pack(host: HostBuilder, arch: GpuArch, jobs: Sequence[PackJob], reach: int) -> None:
    """One kernel for all jobs. `reach` is how far a tile's K blocks may go into the zeros beyond a diagonal."""
    g, first_block = KernelBuilder(host, "pack", arch), sympy.S.Zero
    for packing, target, is_wanted in jobs:
        operand, shape = packing.operand, tile_shape(target)
        grid = int_ceil(operand.shape[0], shape[0]), int_ceil(operand.shape[1], shape[1])
        tile, tiles = g.block - first_block, is_wanted * operand.count * grid[0] * grid[1]
        with g.branch(packing.role, sympy.And(tile >= 0, tile < tiles)):
            g.select(operand.batch, int_floor(tile, grid[0] * grid[1]))
            down, across = _along_lines(tile, grid, operand.layout.contiguous_axis)
            origin = g.let("row", shape[0] * down), g.let("column", shape[1] * across)
            with g.branch("needed", _is_read(operand, origin, shape, reach)):
                window, packed = operand.window(origin, shape, (True, True)), _all_planes(packing, target, origin)
                g.pack(packing.role, window, packed, packing.planes, packing.components)
        first_block += tiles
    g.launch(first_block, _THREADS)


def _along_lines(tile: Extent, grid: Pair, axis: int) -> Pair:
    """Neighbouring blocks read neighbouring memory."""
    along, across = CMod(tile, grid[axis]), CMod(int_floor(tile, grid[axis]), grid[1 - axis])
    return (across, along) if axis else (along, across)


def _is_read(operand: Matrix, origin: Pair, shape: Pair, reach: int) -> sympy.Basic:
    if (triangle := triangle_of(operand)) is None or triangle.mirrored:
        return sympy.true
    long, short = (0, 1) if triangle.lower else (1, 0)
    return origin[short] - origin[long] < shape[long] + reach


def _all_planes(packing: Packing, target: Matrix, origin: Pair) -> Matrix:
    """A tile of the packed copy, with the padding of its lines."""
    padded = dataclasses.replace(target, shape=target.desc.shape[-2:])
    window = padded.window(origin, tile_shape(target), (True, True))
    return dataclasses.replace(window, batch=target.batch[:1] if packing.planes > 1 else ())
