"""The kernel that copies operands into the form that the staged loops read."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import dace
import sympy
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import WARP, streaming
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.accumulators.base import planes_of
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.packing import LINES, VECTORS, tile_shape
from sdfg_mma.planning.alignment import vector_sources
from sdfg_mma.planning.packing import Packing
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.prologue import Computed

_THREADS = 256


class PackJob(NamedTuple):
    packing: Packing
    target: Matrix
    is_wanted: sympy.Expr  # 1 or 0, in this call


def launch_pack(
    host: HostBuilder, arch: GpuArch, jobs: Sequence[PackJob], reach: int, only_if: dace.Memlet | None = None
) -> None:
    """One kernel for all jobs. `reach` is how far a tile's K blocks may go into the zeros beyond a diagonal."""
    g, first_block = KernelBuilder(host, "pack", arch), sympy.S.Zero
    is_needed = sympy.true if only_if is None else sympy.Ne(g.load_integer("is_needed", only_if), 0)
    for packing, target, is_wanted in jobs:
        operand, shape = packing.operand, tile_shape(target)
        grid = int_ceil(operand.shape[0], shape[0]), int_ceil(operand.shape[1], shape[1])
        tile, tiles = g.block - first_block, is_wanted * operand.count * grid[0] * grid[1]
        first_block += tiles
        with g.branch(packing.role, sympy.And(is_needed, tile >= 0, tile < tiles)):
            g.select(operand.batch, int_floor(tile, grid[0] * grid[1]))
            down, across = _along_lines(tile, grid, operand.layout.contiguous_axis)
            origin = g.let("row", shape[0] * down), g.let("column", shape[1] * across)
            with g.branch("needed", _is_read(operand, origin, shape, reach)):
                if isinstance(operand, Computed):
                    _compute_tile(g, packing, target, origin)
                    continue
                window, packed = operand.window(origin, shape, (True, True)), _all_planes(packing, target, origin)
                g.pack(packing.role[0], window, packed, packing.planes, packing.components)
    g.launch(first_block, _THREADS)


def _compute_tile(g: KernelBuilder, packing: Packing, target: Matrix, origin: Pair) -> None:
    """Each thread runs the prologue for the 16 bytes that it stores of each plane."""
    operand, axis, lines = packing.operand, packing.axis, LINES * WARP // _THREADS
    record = streaming(packing.dtype, "A", "k" if axis else "across", VECTOR_BYTES // packing.dtype.bytes, VECTORS)
    rounds = lines * VECTORS // WARP
    planes = planes_of(g.fragments("planes", record, "A", (rounds, 1) if axis else (1, rounds), packing.planes))
    shape, first_line = planes[0].shape, lines * int_floor(g.thread, WARP)
    corner = origin[0] + first_line * axis, origin[1] + first_line * (1 - axis)

    sources = vector_sources(operand) if operand.layout.contiguous_axis == axis else []
    is_whole = sympy.And(*(corner[side] + shape[side] <= operand.shape[side] for side in (0, 1)))
    may_be_whole = all(not n.is_number or n >= size for n, size in zip(operand.shape, shape, strict=True))
    with contextlib.ExitStack() as stack:
        if sources and may_be_whole:
            aligned = math.prod(g.host.aligned(packing.role, source) for source in sources)
            with g.branch("whole", is_whole & sympy.Ne(aligned, 0)):
                load_operand(g, planes, operand.window(corner, shape), packing.components, in_vectors=True)
            stack.enter_context(g.otherwise("edge"))
        load_operand(g, planes, operand.window(corner, shape, (True, True)), packing.components)
    padded = dataclasses.replace(target, shape=target.desc.shape[-2:])
    for number, fragments in enumerate(planes):
        plane = padded.at({padded.batch[0][0].name: number}) if packing.planes > 1 else padded
        g.store("store_packed", fragments, plane.window(corner, shape, (True, True)), in_vectors=True)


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
