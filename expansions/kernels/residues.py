"""The kernels around the int8 products of a product by residues. Each works on one panel of one matrix."""

import dataclasses
import math
from dataclasses import dataclass

import dace
import sympy
from dace import subsets
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import WARP
from sdfg_mma.arch.residues import ResidueSystem
from sdfg_mma.expansions.accumulators.base import WaveTile, wave_offset
from sdfg_mma.expansions.builder.graph import Container
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.kernels.parts import new_kernel, store_directly
from sdfg_mma.expansions.kernels.reduction import launch_nest
from sdfg_mma.expansions.schedulers.cells import Cells, CellScheduler
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, at_most, exact, symbols_of
from sdfg_mma.nodes import AnyByte, Evaluate, ResidueJoin, ResidueSplit
from sdfg_mma.nodes.residues import SPLIT_THREADS, split_shape
from sdfg_mma.planning.plan import Plan
from sdfg_mma.planning.residues import CELL
from sdfg_mma.planning.tile_space import TileSpace
from sdfg_mma.product.elementwise import Step
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.writer import ProgramWriter


@dataclass(frozen=True)
class Lines:
    """A panel of the rows of A, or of the columns of B, and the workspace that it has."""

    role: str
    source: Matrix  # with a row for each line of the panel
    conjugated: bool
    planes: Container
    scales: Container  # for each line
    errors: Container
    spread_errors: Container  # the same, for each element of the result
    padded: Extent  # the lines that the planes hold, in whole vectors of the result


def launch_measure(
    host: HostBuilder, arch: GpuArch, system: ResidueSystem, lines: Lines, unit_bits: Extent, runs: Extent
) -> None:
    """Each line gets its scale, and its share of the error's bound in units of what the guard allows in each run."""
    source, (count, depth) = lines.source, lines.source.shape
    names = dict(zip(source.axes, ("line", "depth"), strict=True))
    extents = {name: n for name, n in zip(names.values(), source.shape, strict=True) if n != 1}
    indices = tuple(names[axis] if names.get(axis) in extents else None for axis in range(len(source.start)))
    writer, tensor = ProgramWriter(), Tensor.of(source.name, source.desc, indices, source.memlet.subset)
    order, element = [mode.index for mode in tensor.by_stride], writer.load(tensor)

    def computed(label: str, code: str, dtype: dace.typeclass = dace.float64, **inputs: int) -> int:
        symbols = {
            name: (dace.int32, sympy.sympify(own))
            for name, own in (("_depth", depth), ("_bits", unit_bits), ("_runs", runs))
            if name in code
        }
        writer.steps.append(Step(label, f"_to = {code};", inputs, {"_to": writer.new(dtype)}, "CPP", symbols))
        return len(writer.types) - 1

    squares, norm = (
        writer.reduce("sum", computed(name, f"sdfg_mma::{name}(_x)", _x=element), dace.float64, order, ["line"])
        for name in ("squared", "taxicab")
    )
    code = f"sdfg_mma::line_scale(_squares, {system.most_squares!r}, {system.norm_limit!r})"
    scale = computed("scale", code, system.real_type, _squares=squares)
    rounding = math.sqrt(1 + system.is_complex) / 2 * (1 + 2**-16) / system.unit_roundoff
    factor = f"ldexp({rounding!r}, -2 * _bits) / fmin(_depth - 1.0, sqrt(double(_depth))) / _runs"
    code = f"sdfg_mma::line_error(_squares, {system.most_squares!r}, _norm, _scale, _depth, {factor})"
    error = computed("error", code, dace.float32, _squares=squares, _norm=norm, _scale=scale)
    for value, container in ((scale, lines.scales), (error, lines.errors)):
        own = subsets.Range([(0, count - 1, 1)])
        writer.stores.append((value, Tensor.of(*container, ("line" if "line" in extents else None,), own)))
    launch_nest(host, arch, Nest(writer.program, extents, ("norms",)))


def launch_split(
    host: HostBuilder, arch: GpuArch, system: ResidueSystem, lines: Lines, unit_bits: Extent, run: Pair
) -> None:
    """`run` is the start and the length of a part of K."""
    g, shape = KernelBuilder(host, "residue_split", arch), split_shape(lines.source, system.dtype)
    source = lines.source.window((0, run[0]), _used(g, (lines.source.shape[0], run[1])))
    planes = Matrix.whole(*lines.planes, plane := host.index("plane"))
    planes = dataclasses.replace(planes, shape=(sympy.sympify(lines.padded), planes.shape[1]))
    down, across = (int_ceil(n, own) for n, own in zip(planes.shape, shape, strict=True))
    row, column = g.let("row", shape[0] * int_floor(g.block, across)), g.let("column", shape[1] * CMod(g.block, across))
    planes = dataclasses.replace(planes, shape=_used(g, planes.shape))
    target = dataclasses.replace(
        planes.window((row, column), shape, (True, True)), batch=((plane, planes.desc.shape[0]),)
    )
    block = ResidueSplit(
        f"split_{lines.role}", sums=system.dtype.to_string(), conjugated=lines.conjugated, unit_bits=unit_bits
    )
    g.append(
        block,
        _matrix=source.window((row, column), shape, (True, True)),
        _scales=_from(lines.scales, row),
        _planes=target,
    )
    g.launch(down * across, SPLIT_THREADS)


def launch_clear(host: HostBuilder, arch: GpuArch, flags: Container, count: Extent) -> None:
    writer, (tensor, extents) = ProgramWriter(), _first_flags(flags, count)
    writer.stores.append((writer.compute("clear", "0", dace.int32), tensor))
    launch_nest(host, arch, Nest(writer.program, extents, ("clear",)))


def launch_any(host: HostBuilder, arch: GpuArch, flags: Container, count: Extent) -> dace.Memlet:
    """The flag after the first `count` says whether any of those is set."""
    writer, (tensor, extents) = ProgramWriter(), _first_flags(flags, count)
    result = Tensor.of(*flags, (None,), point([count]))
    writer.stores.append((writer.reduce("max", writer.load(tensor), dace.int32, list(extents), []), result))
    launch_nest(host, arch, Nest(writer.program, extents, ("any",)))
    return result.memlet


def _first_flags(flags: Container, count: Extent) -> tuple[Tensor, dict[str, sympy.Expr]]:
    extents = {"cell": sympy.sympify(count)} if count != 1 else {}
    return Tensor.of(*flags, (next(iter(extents), None),), subsets.Range([(0, count - 1, 1)])), extents


def launch_verdict(host: HostBuilder, arch: GpuArch, failures: Matrix, cells: Cells) -> None:
    """A warp for each cell."""
    g, (down, across) = KernelBuilder(host, "residue_verdict", arch), (int_ceil(n, CELL) for n in failures.shape)
    origin = g.let("row", CELL * int_floor(g.block, across)), g.let("column", CELL * CMod(g.block, across))
    failures = dataclasses.replace(failures, shape=_used(g, failures.shape))
    with cells.if_wanted(g, origin):
        g.append(
            AnyByte("any_failure"),
            _matrix=failures.window(origin, (CELL, CELL), (True, True)),
            _flag=cells.flag_at(origin),
        )
    g.launch(down * across, WARP)


def launch_join(host: HostBuilder, plan: Plan, residues: Container, panels: tuple[Lines, Lines], cells: Cells) -> None:
    """The direct kernel of `plan`, with the residues in the place of its K loop."""
    g, tiling, (rows, columns) = (
        new_kernel(host, plan, "residue_join"),
        plan.tiling,
        (one.source.shape[0] for one in panels),
    )
    scheduler = CellScheduler(RasterScheduler(TileSpace.of((rows, columns, 0), tiling)), cells)
    offset, sums = (
        wave_offset(g, tiling, g.wave_of_thread()),
        g.fragments("sums", tiling.instruction, "Y", tiling.fragment_grid("Y")),
    )
    plane = host.index("plane")
    with scheduler.tiles(g) as within:
        g.select(plan.product.batch, cells.matrix)
        corner = g.let("wave_top", within.row + offset[0]), g.let("wave_left", within.column + offset[1])
        window = dataclasses.replace(Matrix.whole(*residues, plane), shape=(rows, columns)).window(
            corner, sums.shape, (True, True)
        )
        g.append(
            ResidueJoin("join", instruction=tiling.instruction, operand="Y"),
            _matrix=dataclasses.replace(window, batch=((plane, residues[1].shape[0]),)),
            _row_scales=_from(panels[0].scales, corner[0]),
            _column_scales=_from(panels[1].scales, corner[1]),
            _fragments=sums,
        )
        work = RasterScheduler(plan.space).at(g, (cells.origin[0] + within.row, cells.origin[1] + within.column))
        ApplyScales(g, plan, store_directly(g, plan)).store(WaveTile(sums, offset), work)
    g.launch(scheduler.clusters, tiling.threads)


def _used(g: KernelBuilder, shape: Pair) -> tuple[sympy.Expr, sympy.Expr]:
    """DaCe takes a symbol that only ends a memlet's range for unused, and warns."""
    rows, columns = (g.result_of(Evaluate("extent", value=n)) if symbols_of([n]) else exact(n) for n in shape)
    return rows, columns


def _from(vector: Container, first: Extent) -> dace.Memlet:
    (length,) = vector[1].shape
    return dace.Memlet(data=vector[0], subset=subsets.Range([(first, at_most(length, first + CELL) - 1, 1)]))
