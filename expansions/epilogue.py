"""From accumulators to the result: alpha, beta, what was fused, and the store."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dace
import sympy
from dace.symbolic import CMod

from sdfg_mma.arch.swizzle import VECTOR_BYTES, WIDEST_SWIZZLE, swizzle_for
from sdfg_mma.arch.tiling import STAGING_BYTES_PER_THREAD
from sdfg_mma.expansions.elementwise import run_epilogue
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.graph.extents import Extent, is_zero
from sdfg_mma.nodes import (
    AsyncCommit,
    AsyncFence,
    AsyncWait,
    FragmentScale,
    FragmentStore,
    TileStore,
    TmaStore,
)
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.alignment import TMA_BATCH_AXES, Aligned, alignment
from sdfg_mma.product.matrix import Matrix, Pair


def store_directly(g: KernelBuilder, accumulators: Fragments, corner: Pair) -> None:
    """Every thread writes the elements that it holds."""
    result = _finish(g, accumulators, corner, g.tiling.wave_shape)
    window = g.plan.like_y(g.plan.product.y, corner, g.tiling.wave_shape)
    g.add(FragmentStore, "store_Y", operand="Y", _fragments=result, _matrix=window)


def store_in_vectors(g: KernelBuilder, accumulators: Fragments, corner: Pair, wave: Extent) -> None:
    """Each wave passes its result through shared memory piece by piece, and writes whole lines."""
    if piece_swizzle(g.plan) < VECTOR_BYTES:
        return store_directly(g, accumulators, corner)
    tile = Matrix.whole(*_staging(g, buffers=1), wave, 0)
    with _pieces(g, accumulators, corner) as (_, piece, window):
        g.synchronize("wave")
        g.add(FragmentStore, "stage_Y", operand="Y", _fragments=piece, _matrix=tile)
        g.synchronize("wave")
        g.add(TileStore, "store_Y", operand="Y", _tile=tile, _matrix=window)


def store_with_tma(
    g: KernelBuilder, accumulators: Fragments, corner: Pair, wave: Extent, tensor_map: dace.Memlet, storable: Extent
) -> None:
    """As `store_in_vectors`, but TMA writes the lines, where it can, while the wave moves on."""
    plan, leader = g.plan, sympy.Eq(CMod(g.thread, g.instruction.threads), 0)
    room = 1 + (plan.arch.shared_bytes - g.tiling.shared_bytes) // g.tiling.staging_bytes
    buffers = max(count for count in sympy.divisors(math.prod(_piece_grid(plan))) if count <= room)
    staging = _staging(g, buffers)
    with _pieces(g, accumulators, corner) as (number, piece, window):
        tile = Matrix.whole(*staging, wave, CMod(number, buffers))
        with g.branch("leader", leader):
            g.add(AsyncWait, "wait_for_buffer", queue="store", pending=buffers - 1)
        g.synchronize("wave")
        g.add(FragmentStore, "stage_Y", operand="Y", _fragments=piece, _matrix=tile)
        g.add(AsyncFence, "publish_piece", queue="store")
        g.synchronize("wave")
        with g.branch("storable", sympy.Ne(storable, 0)), g.branch("leader", leader):
            ends = {"_tile": tile, "_matrix": window}
            g.add(TmaStore, "store_Y", operand="Y", **ends, **through_map(plan.product.y, tensor_map))
            g.add(AsyncCommit, "commit_store", queue="store")
        with g.otherwise("ragged_lines"):
            g.add(TileStore, "store_Y", operand="Y", _tile=tile, _matrix=window)


def tma_may_store(plan: Plan) -> bool:
    y = plan.product.y
    return alignment(y) != Aligned.NEVER and len(y.batch_axes) <= TMA_BATCH_AXES and y.dtype.bytes < VECTOR_BYTES


def through_map(matrix: Matrix, tensor_map: dace.Memlet) -> dict[str, Any]:
    """What a TMA copy must know of the tensor map that was encoded for this matrix."""
    return {"_map": tensor_map, "map_origin": matrix.first.start, "outer_axes": matrix.batch_axes}


def piece_shape(plan: Plan) -> tuple[int, int]:
    """The part of a wave tile that is staged at once: whole fragments, in lines as wide as a swizzle if possible."""
    instruction, wave, y = plan.tiling.instruction, plan.tiling.wave_shape, plan.product.y
    axis = y.layout.contiguous_axis
    width = math.gcd(wave[axis], max(instruction.y.shape[axis], WIDEST_SWIZZLE // y.dtype.bytes))
    lines = math.gcd(wave[1 - axis], instruction.threads * STAGING_BYTES_PER_THREAD // (width * y.dtype.bytes))
    return (lines, width) if axis else (width, lines)


def piece_swizzle(plan: Plan) -> int:
    y = plan.product.y
    return swizzle_for(piece_shape(plan)[y.layout.contiguous_axis] * y.dtype.bytes)


def _piece_grid(plan: Plan) -> tuple[int, int]:
    (rows, columns), wave = piece_shape(plan), plan.tiling.wave_shape
    return wave[0] // rows, wave[1] // columns


def _staging(g: KernelBuilder, buffers: int) -> tuple[str, dace.data.Data]:
    shape, y = (g.tiling.waves, buffers, *piece_shape(g.plan)), g.plan.product.y
    return g.shared_tiles("result_staging", y.dtype, y.layout.contiguous_axis, shape, piece_swizzle(g.plan))


@contextmanager
def _pieces(g: KernelBuilder, accumulators: Fragments, corner: Pair) -> Iterator[tuple[Extent, Fragments, Matrix]]:
    """Loops over the finished pieces of a wave tile: the number, the fragments and the window of each."""
    (down, across), shape, fragment = _piece_grid(g.plan), piece_shape(g.plan), g.instruction.y.shape
    grid = shape[0] // fragment[0], shape[1] // fragment[1]
    with g.unrolled("piece_row", down) as i, g.unrolled("piece_column", across) as j:
        piece = accumulators.part((grid[0] * i, grid[1] * j), grid)
        piece_corner = corner[0] + shape[0] * i, corner[1] + shape[1] * j
        result = _finish(g, piece, piece_corner, shape)
        yield across * i + j, result, g.plan.like_y(g.plan.product.y, piece_corner, shape)


def _finish(g: KernelBuilder, sums: Fragments, corner: Pair, shape: Pair) -> Fragments:
    """Returns what is to be stored in y."""
    _apply_alpha_and_beta(g, sums, corner, shape)
    return sums if g.plan.product.epilogue is None else run_epilogue(g, g.plan.product.epilogue, sums, corner)


def _apply_alpha_and_beta(g: KernelBuilder, sums: Fragments, corner: Pair, shape: Pair) -> None:
    product = g.plan.product
    if product.alpha != 1:
        g.add(FragmentScale, "scale_by_alpha", operand="Y", factor=product.alpha, _fragments=sums, _result=sums)
    if product.alpha == 0 or not product.alpha.is_number:  # a kernel that could not help reading A and B forgets them
        with g.branch("no_alpha", is_zero(product.alpha)):
            g.zero(sums)
    if product.addend is None:
        return
    # With beta = 0 the addend is not read, even if that only shows at run time.
    with g.branch("beta", ~is_zero(product.beta)):
        addend = Fragments.whole(*g.fragments("addend", "Y", grid=sums.grid))
        g.load("Y", addend, g.plan.like_y(product.addend, corner, shape), wide=True)
        if product.beta != 1:
            g.add(FragmentScale, "scale_by_beta", operand="Y", factor=product.beta, _fragments=addend, _result=addend)
        g.add_into(sums, addend)
