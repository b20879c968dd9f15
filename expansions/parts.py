"""Split-K: each part of K leaves its sums in workspace, and a second kernel adds the parts in a fixed order."""

import dataclasses
from collections.abc import Callable

import dace
import sympy
from dace import data
from dace.symbolic import int_ceil

from sdfg_mma.arch.instructions import WARP, streaming
from sdfg_mma.arch.swizzle import SECTOR_BYTES
from sdfg_mma.arch.tiling import VECTOR, MmaTiling
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.epilogue import store_directly
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.sums import summed_over_block
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import AwaitPreviousKernel, FragmentStore, Workspace
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix, Pair

_LINES, _WARPS, _LOADS_IN_FLIGHT = 4, 8, 4  # of the second kernel, whose tile is a warp wide


def part_bytes(plan: Plan) -> sympy.Expr:
    return sympy.Mul(plan.product.count, *_padded_shape(plan), plan.tiling.instruction.accumulator_type.bytes)


def with_partial_sums(host: GraphBuilder, plan: Plan, parts: Extent) -> tuple[Plan, sympy.Expr]:
    """Appends the claim on workspace. Returns the plan for that many parts, and the bytes claimed."""
    y, shape, dtype = plan.product.y, _padded_shape(plan), plan.tiling.instruction.accumulator_type
    axis, part = _major_axis(plan), dace.symbol(host.unused("part"))
    pitch = host.evaluate("sums_pitch", shape[axis], dace.int64)
    matrix = host.evaluate("sums_size", pitch * shape[1 - axis], dace.int64)
    strides = [y.count * matrix, matrix, *((pitch, 1) if axis else (1, pitch))]
    # Without __restrict__, or the second kernel's loads might move ahead of its wait for the first.
    details = {"strides": strides, "storage": dace.StorageType.GPU_Global, "may_alias": True}
    container = host.transient("partial_sums", data.ArrayReference(dtype, [parts, y.count, *shape], **details))
    claimed = sympy.Min(1, parts - 1) * parts * y.count * matrix * dtype.bytes
    host.add(Workspace, "place_sums", operand="Y", bytes=claimed, _result=dace.Memlet.from_array(*container))
    sums = dataclasses.replace(Matrix.whole(*container, part, y.number), batch=((part, parts), *y.batch))
    return dataclasses.replace(plan, parts=parts, partial_sums=sums), claimed


def store_part_or(g: KernelBuilder, sums: Fragments, corner: Pair, store_result: Callable[[], None]) -> None:
    """Stores the sums of this block's part of K; in a call that leaves K whole, the result."""
    if not g.plan.cuts_k:
        return store_result()
    with g.branch("partial", g.plan.always_cuts_k or g.plan.parts > 1):
        window = part_window(g, g.part, corner)
        g.add(FragmentStore, "store_part", operand="Y", in_pairs=True, _fragments=sums, _matrix=window)
    if not g.plan.always_cuts_k:
        with g.otherwise("whole"):
            store_result()


def launch_sum_of_parts(host: GraphBuilder, plan: Plan) -> None:
    """Each warp adds up every eighth part, and the first warp adds up the warps."""
    along_rows = _major_axis(plan) == 1
    instruction = streaming(plan.tiling.instruction.accumulator_type, "B" if along_rows else "A", "across", 1, WARP)
    wave_tile = (_LINES, 1) if along_rows else (1, _LINES)
    tiling = MmaTiling(instruction=instruction, wave_tile=wave_tile, k_warps=_WARPS, main_loop=VECTOR)
    g = KernelBuilder(plan.with_tiling(tiling), "split_k_reduce")
    row, column = g.tile_corner(g.symbol("block"))
    corner, wave = (g.let("row", row), g.let("column", column)), g.wave_of_thread()
    if plan.arch.early_launches:
        g.add(AwaitPreviousKernel, "await_parts")
    sums, addend = g.zeroed("accumulators"), Fragments.whole(*g.fragments("part_sums", "Y"))
    with g.loop("part", plan.parts, start=wave, step=_WARPS, unroll=_LOADS_IN_FLIGHT) as part:
        g.load("Y", addend, part_window(g, part, corner))
        g.add_into(sums, addend)
    with summed_over_block(g, sums, wave):
        store_directly(g, sums, corner)
    g.launch_from(host, blocks=g.plan.tiles)


def _major_axis(plan: Plan) -> int:
    """The result's, unless that is one strided column."""
    return 0 if plan.product.n == 1 else plan.product.y.layout.contiguous_axis


def _padded_shape(plan: Plan) -> list[sympy.Expr]:
    """With lines of whole sectors."""
    shape, axis = list(plan.product.y.shape), _major_axis(plan)
    unit = SECTOR_BYTES // plan.tiling.instruction.accumulator_type.bytes
    shape[axis] = unit * int_ceil(shape[axis], unit)
    return shape


def part_window(g: KernelBuilder, part: Extent, corner: Pair) -> Matrix:
    sums = g.plan.partial_sums
    assert sums is not None
    sums = sums.at({sums.batch[0][0].name: part})
    if not g.plan.cuts_k:  # only the stores of a split K need the padding, for their pairs
        sums = dataclasses.replace(sums, shape=g.plan.product.y.shape)
    return g.plan.like_y(sums, corner, g.tiling.wave_shape)
