"""A product by residues, panel by panel: measure and split the lines, guard, multiply, and reconstruct."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import dace
import sympy
from dace import data
from dace.symbolic import int_ceil, int_floor

from sdfg_mma.arch.swizzle import VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.expansions.builder.graph import Container
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.kernels.parts import Workspace
from sdfg_mma.expansions.kernels.residues import Lines, launch_join, launch_measure, launch_split, launch_verdict
from sdfg_mma.expansions.schedulers.cells import Cells
from sdfg_mma.graph.extents import Extent, at_least, at_most, bit_length, unravel
from sdfg_mma.planning import residues
from sdfg_mma.planning.plan import Plan
from sdfg_mma.planning.residues import CELL, ResiduePlan, gain_of, tiling_within_cells
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Step
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product
from sdfg_mma.product.writer import ProgramWriter

Launch = Callable[[HostBuilder, Plan, Workspace], None]
_SLOT = "residues"
_LINE_BYTES = dace.float64.bytes + dace.float32.bytes  # a scale and an error
_TYPICAL_BITS = 5  # of a magnitude as large as the root of its line's mean square


class ResidueProduct:
    """Appends the tests that decide whether a call takes the residues."""

    def __init__(self, host: HostBuilder, plan: ResiduePlan) -> None:
        self._host, self._plan, self._arch = host, plan, plan.native.arch
        self._product = product = plan.native.fallback.product
        self._planes, limit = len(plan.system.planes), plan.workspace_limit
        self._pitch = self._wide("k_pitch", _round_up(product.k, WIDEST_SWIZZLE))
        self._runs = host.evaluate("runs", at_least(1, int_ceil(product.k, residues.LONGEST_RUN)))
        # With a spare column, since DaCe passes an array of one element by value.
        self._grid = [product.count, int_ceil(product.m, CELL), int_ceil(product.n, CELL) + 1]
        flag_bytes = self._wide("flag_bytes", _round_up(math.prod(self._grid) * dace.int32.bytes, CELL))
        line, each = (self._planes + 1) * self._pitch + _LINE_BYTES, self._runs * self._planes
        self._columns = self._panel("panel_columns", product.n, int_floor(limit // 2, line + each * CELL))
        left = self._wide("left_bytes", at_least(0, limit - flag_bytes - self._columns * line))
        self._rows = self._panel("panel_rows", product.m, int_floor(left, line + each * self._columns))
        sizes = (
            gain_of((product.m, product.n, product.k), plan.least_side),
            product.k - 2,
            residues.LONGEST_K - product.k,
        )
        margin = self._wide(
            "margin", sympy.Min(*sizes, product.count - 1, self._rows - 1, self._columns - 1, evaluate=False)
        )
        needed = flag_bytes + (self._rows + self._columns) * line + each * self._rows * self._columns
        self._bytes = self._wide("residue_bytes", at_most(1, at_least(0, margin + 1)) * needed)
        self._claimed: Extent = 0
        self.is_possible = sympy.Ne(host.has_workspace(_SLOT, self._bytes), 0)

    def launch(self, launch: Launch) -> Cells:
        """Returns the cells that are left for the native kernel."""
        host, product = self._host, self._product
        a, b = (self._claim_lines(role, count) for role, count in (("a", self._rows), ("b", self._columns)))
        self._residues = self._claim("residues", dace.uint8, [self._runs, self._planes, self._rows, self._columns])
        flags, _ = self._claim("failed_cells", dace.int32, self._grid)
        top = int(math.log2(self._plan.system.norm_limit))
        # Sums of products of magnitudes then stay under 2^31.
        self._unit_bits = host.evaluate("unit_bits", top - _TYPICAL_BITS + 1 - int_floor(bit_length(product.k - 1), 2))
        with (
            self._steps("matrix", product.count, 1) as (matrix, _),
            self._steps("left", product.n, self._columns) as (left, columns),
        ):
            at = {
                index.name: own
                for (index, _), own in zip(product.batch, unravel(matrix, [n for _, n in product.batch]), strict=True)
            }
            at = {name: host.evaluate("of_batch", value) for name, value in at.items()}
            b_lines = self._lines("B", product.b.at(at).transposed(), left, columns, b)
            self._convert(b_lines, product.b, matrix, has_changed=product.n > self._columns)
            with self._steps("top", product.m, self._rows) as (top_row, rows):
                a_lines = self._lines("A", product.a.at(at), top_row, rows, a)
                with host.branch("new_rows", sympy.Or(sympy.Eq(left, 0), product.m > self._rows)):
                    self._convert(a_lines, product.a, matrix, has_changed=product.m > self._rows)
                cells = Cells(flags, matrix, (top_row, left), product.half, 0)
                self._guard(launch, a_lines, b_lines, dataclasses.replace(cells, wanted=None))
                self._multiply(launch, a_lines, b_lines, cells)
                launch_join(host, self._plan.native.fallback, self._residues, (a_lines, b_lines), cells)
        return Cells(flags, product.y.number, (0, 0), product.half, 1)

    # ---- the steps

    def _convert(self, lines: Lines, whole: Matrix, matrix: Extent, *, has_changed: sympy.Basic) -> None:
        """An operand that the whole batch shares is converted once, if one panel holds it."""
        with self._host.branch("new_lines", bool(whole.batch) or sympy.Or(sympy.Eq(matrix, 0), has_changed)):
            for step in (launch_measure, launch_split):
                step(self._host, self._arch, self._plan.system, lines, self._unit_bits)

    def _guard(self, launch: Launch, a: Lines, b: Lines, cells: Cells) -> None:
        """The product of the magnitudes is a lower bound on |A||B|. The first plane of residues takes the failures."""
        failures = Matrix.whole(*self._residues, 0, 0).window((0, 0), (a.source.shape[0], b.source.shape[0]))
        writer = ProgramWriter(Elementwise((dace.int32,), (), (), ()))
        errors = (writer.load(Matrix.whole(*lines.spread_errors).window((0, 0), failures.shape)) for lines in (a, b))
        inputs = dict(zip(("_of_row", "_of_column"), errors, strict=True))
        failed = writer.compute(
            "guard", "0 if _of_row + _of_column <= dace.float32(_least) else 1", dace.uint8, _least=PRODUCT, **inputs
        )
        writer.stores.append((failed, failures))
        self._launch_int8(launch, (a, b), self._planes, (0, self._product.k), writer.program, cells)
        launch_verdict(self._host, self._arch, failures, cells)

    def _multiply(self, launch: Launch, a: Lines, b: Lines, cells: Cells) -> None:
        moduli, plane = [modulus - 1 for modulus, _ in self._plan.system.planes], self._host.index("modulus")
        table = (int.from_bytes(bytes(moduli[first : first + 3]), "little") for first in range(0, len(moduli), 3))
        code = f"_to = sdfg_mma_reduced(_from, _plane, {', '.join(map(str, table))})"
        step = Step("reduce", code, {"_from": PRODUCT}, {"_to": 1}, symbols={"_plane": (dace.int32, plane)})
        with self._steps("depth", self._product.k, residues.LONGEST_RUN) as run:
            result = Matrix.whole(*self._residues, int_floor(run[0], residues.LONGEST_RUN), plane)
            result = result.window((0, 0), (a.source.shape[0], b.padded))
            program = Elementwise((dace.int32, dace.uint8), (), (step,), ((1, self._for_each(result, plane)),))
            self._launch_int8(launch, (a, b), plane, run, program, cells)

    def _launch_int8(
        self,
        launch: Launch,
        panels: tuple[Lines, Lines],
        plane: Extent,
        run: tuple[Extent, Extent],
        epilogue: Elementwise,
        cells: Cells,
    ) -> None:
        """`run` is the start and the length of its part of K."""
        (_, y), depth = epilogue.stores[0], self._host.evaluate("run_depth", _round_up(run[1], WIDEST_SWIZZLE))
        a, b = (
            self._for_each(Matrix.whole(*lines.planes, plane).window((0, run[0]), (count, depth)), plane)
            for lines, count in zip(panels, y.shape, strict=True)
        )
        product = Product("residues", a, b.transposed(), y, epilogue=epilogue)
        at_most_whole = {"a": (self._product.m, depth), "b": (depth, self._product.n)}
        largest = {role: dataclasses.replace(getattr(product, role), shape=own) for role, own in at_most_whole.items()}
        plan = Plan(product, tiling_within_cells(self._arch, dataclasses.replace(product, **largest)), self._arch)
        launch(self._host, plan, Workspace({"A": product.a, "B": product.b}, cells=cells))

    # ---- matrices in the workspace

    def _lines(self, role: str, whole: Matrix, first: Extent, count: Extent, room: Sequence[Container]) -> Lines:
        source, is_conjugated = (
            whole.window((first, 0), (count, whole.shape[1])),
            self._product.conjugated["AB".index(role)],
        )
        padded = self._host.evaluate("padded_lines", _round_up(count, VECTOR_BYTES))
        return Lines(role, source, is_conjugated, room[0], room[1], room[2], room[3], padded)

    def _for_each(self, matrix: Matrix, plane: Extent) -> Matrix:
        return (
            matrix
            if isinstance(plane, int)
            else dataclasses.replace(matrix, batch=((plane, sympy.Integer(self._planes)),))
        )

    def _claim_lines(self, name: str, count: Extent) -> list[Container]:
        """The last two are the same errors: for each line, and spread over the result."""
        planes = self._claim(f"{name}_planes", dace.int8, [self._planes + 1, count, self._pitch])
        scales, strides = self._claim(f"{name}_scales", dace.float64, [count]), (1, 0) if name == "a" else (0, 1)
        spread = self._at_next(f"{name}_errors_spread", dace.float32, [self._rows, self._columns], strides)
        return [planes, scales, self._claim(f"{name}_errors", dace.float32, [count]), spread]

    def _claim(self, name: str, dtype: dace.typeclass, shape: Sequence[Extent]) -> Container:
        reference = self._at_next(name, dtype, shape, None)
        self._claimed = self._wide("claimed", self._claimed + math.prod(shape) * dtype.bytes)
        return reference

    def _at_next(
        self, name: str, dtype: dace.typeclass, shape: Sequence[Extent], strides: Sequence[Extent] | None
    ) -> Container:
        """Without __restrict__, or a kernel's loads might move ahead of its wait for the one before."""
        strides = strides or [self._wide("stride", math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        desc = data.ArrayReference(dtype, shape, strides=strides, storage=dace.StorageType.GPU_Global, may_alias=True)
        self._host.workspace(_SLOT, reference := self._host.transient(name, desc), self._bytes, skipped=self._claimed)
        return reference

    # ---- sizes

    def _wide(self, name: str, value: Extent) -> sympy.Expr:
        return self._host.evaluate(name, value, dace.int64)

    def _panel(self, name: str, extent: Extent, most: Extent) -> sympy.Expr:
        return self._host.evaluate(
            name, at_most(_round_up(extent, CELL), CELL * int_floor(self._wide("most_lines", most), CELL))
        )

    @contextmanager
    def _steps(self, name: str, extent: Extent, step: Extent) -> Iterator[tuple[Extent, Extent]]:
        """The start and the length of each."""
        if (sympy.sympify(extent) <= step) is sympy.true:
            yield 0, extent
            return
        with self._host.loop(name, 0, extent, step) as start:
            yield start, self._host.evaluate(f"{name}_count", at_most(step, extent - start))


def _round_up(value: Extent, unit: int) -> sympy.Expr:
    return unit * int_ceil(value, unit)
