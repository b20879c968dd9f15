"""A product by residues, panel by panel: measure and split the lines, guard, multiply, and reconstruct."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dace
import sympy
from dace.symbolic import int_ceil, int_floor

from sdfg_mma.arch.swizzle import VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.host.packing import Sources
from sdfg_mma.expansions.host.panels import Panels, as_flag
from sdfg_mma.expansions.kernels import residues as kernels
from sdfg_mma.expansions.kernels.parts import Workspace
from sdfg_mma.expansions.kernels.residues import Lines
from sdfg_mma.expansions.schedulers.cells import Cells
from sdfg_mma.graph.extents import Extent, at_most, bit_length, round_up, substitute, unravel
from sdfg_mma.planning.alignment import Aligned
from sdfg_mma.planning.plan import Plan
from sdfg_mma.planning.residues import CELL, ResiduePlan, flag_count, tiling_within_cells
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Step
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.product import Product
from sdfg_mma.product.writer import ProgramWriter

Launch = Callable[[HostBuilder, Plan, Workspace], None]
Factors = tuple[Lines, Lines]
_TYPICAL_BITS = 5  # of a magnitude as large as the root of its line's mean square


class ResidueProduct:
    """Appends the tests that decide whether a call takes the residues. `launch` appends an int8 product."""

    def __init__(self, host: HostBuilder, plan: ResiduePlan, launch: Launch) -> None:
        self._host, self._plan, self._arch, self._launch = host, plan, plan.native.arch, launch
        self._product = product = plan.native.fallback.product
        sizes = plan.crossover.gain(product), product.m - 1, product.n - 1, product.k - 2, product.count - 1
        pays = host.evaluate("pays", as_flag(functools.reduce(at_most, sizes)))
        self._native_packs = any(one.in_place != Aligned.ALWAYS for one in plan.native.packings.values())
        if self._native_packs:  # first, so that the residues never take memory that the native kernel needs
            with host.branch("pays", sympy.Ne(pays, 0)):
                sources = Sources(host, plan.native, 0)
                with host.branch("staged", sources.usable):
                    sources.claim()
        self._panels = Panels(host, plan, pays)
        self.is_possible = self._panels.can_be_had()

    def launch(self) -> Cells:
        """Returns the cells that are left for the native kernel."""
        host, product, panels = self._host, self._product, self._panels
        self._residues, flags = panels.result(), panels.flags()
        self._must_convert = {role: panels.must_convert(role) for role in "AB"}
        top = int(math.log2(self._plan.system.norm_limit)) + 1
        self._unit_bits = host.evaluate("unit_bits", top - _TYPICAL_BITS - int_floor(bit_length(product.k - 1), 2))
        grid = (
            host.evaluate("cells_down", int_ceil(product.m, CELL)),
            host.evaluate("cells_across", int_ceil(product.n, CELL)),
        )
        count = host.evaluate("cells", flag_count(product))
        kernels.launch_clear(host, self._arch, flags, count)
        with (
            self._steps("matrix", product.count, 1) as (matrix, _),
            self._steps("left", product.n, panels.shape[1]) as (left, columns),
            self._steps("top", product.m, panels.shape[0]) as (top_row, rows),
        ):
            self._panel(Cells(flags[0], grid, matrix, (top_row, left), product.half, 0), (rows, columns))
        any_failed = kernels.launch_any(host, self._arch, flags, count) if self._native_packs else None
        return Cells(flags[0], grid, product.y.number, (0, 0), product.half, 1, any_failed)

    def _panel(self, cells: Cells, shape: Pair) -> None:
        host, system, runs = self._host, self._plan.system, self._panels.runs
        numbers = zip(self._product.batch, unravel(cells.matrix, [n for _, n in self._product.batch]), strict=True)
        at = {index.name: host.evaluate("of_batch", number) for (index, _), number in numbers}
        factors = self._lines("A", at, cells.origin[0], shape[0]), self._lines("B", at, cells.origin[1], shape[1])
        for lines in factors:
            with host.branch("new_lines", self._are_new(lines.role, cells)):
                kernels.launch_measure(host, self._arch, system, lines, self._unit_bits, runs)
        with self._steps("run", runs, 1) as (number, _):
            run = self._run(number)
            for lines in factors:
                with host.branch("new_planes", sympy.Or(runs > 1, self._are_new(lines.role, cells))):
                    kernels.launch_split(host, self._arch, system, lines, self._unit_bits, run)
            depth = host.evaluate("run_depth", round_up(run[1], WIDEST_SWIZZLE))
            self._guard(factors, depth, cells)
            with host.branch("first_run", sympy.Eq(number, 0)):
                self._multiply(factors, depth, cells, adds=False)
            if runs != 1:
                with host.otherwise("later_run"):
                    self._multiply(factors, depth, cells, adds=True)
        kernels.launch_join(host, self._plan.native.fallback, self._residues, factors, cells)

    def _are_new(self, role: str, cells: Cells) -> sympy.Basic:
        """Unless an earlier panel, an earlier matrix of the batch or an earlier pass of a loop has left them here."""
        product, (top, left), (rows, columns) = self._product, cells.origin, self._panels.shape
        is_new_matrix = sympy.Or(bool(product.operand(role).batch), sympy.Eq(cells.matrix, 0))
        if role == "A":
            is_new = sympy.Or(product.m > rows, sympy.And(sympy.Eq(left, 0), is_new_matrix))
        else:
            is_new = sympy.And(sympy.Eq(top, 0), sympy.Or(product.n > columns, is_new_matrix))
        return sympy.And(is_new, self._must_convert[role])

    def _run(self, number: Extent) -> Pair:
        """The start and the length of a part of K. They are of nearly one length, since each has to pass the guard."""
        k, runs = self._product.k, self._panels.runs
        if runs == 1:
            return 0, k
        start, stop = (WIDEST_SWIZZLE * int_floor(n * int_ceil(k, WIDEST_SWIZZLE), runs) for n in (number, number + 1))
        start = self._host.evaluate("run_start", start)
        return start, self._host.evaluate("run_length", at_most(k, stop) - start)

    def _guard(self, factors: Factors, depth: Extent, cells: Cells) -> None:
        """The product of the magnitudes is a lower bound on |A||B|. The last plane of the result takes the failures."""
        plane, (a, b) = len(self._plan.system.planes), factors
        failures = Matrix.whole(*self._residues, plane).window((0, 0), (a.source.shape[0], b.source.shape[0]))
        writer = ProgramWriter(Elementwise((dace.int32,), (), (), ()))
        row, column = (writer.load(Matrix.whole(*one.spread_errors).window((0, 0), failures.shape)) for one in factors)
        test = "0 if _of_row + _of_column <= dace.float32(_least) else 1"
        failed = writer.compute("guard", test, dace.uint8, _least=PRODUCT, _of_row=row, _of_column=column)
        writer.stores.append((failed, failures))
        self._launch_int8(factors, plane, depth, writer.program, cells)
        kernels.launch_verdict(self._host, self._arch, failures, cells)

    def _multiply(self, factors: Factors, depth: Extent, cells: Cells, *, adds: bool) -> None:
        moduli, plane = [modulus - 1 for modulus, _ in self._plan.system.planes], self._host.index("modulus")
        table = (int.from_bytes(bytes(moduli[first : first + 3]), "little") for first in range(0, len(moduli), 3))
        result = Matrix.whole(*self._residues, plane).window((0, 0), (factors[0].source.shape[0], factors[1].padded))
        result, writer = self._for_each(result, plane), ProgramWriter(Elementwise((dace.int32,), (), (), ()))
        inputs = {"_from": PRODUCT} | ({"_before": writer.load(result)} if adds else {})
        code = f"_to = sdfg_mma_reduced({' + '.join(inputs)}, _plane, {', '.join(map(str, table))})"
        reduced = writer.new(dace.uint8)
        writer.steps.append(Step("reduce", code, inputs, {"_to": reduced}, symbols={"_plane": (dace.int32, plane)}))
        writer.stores.append((reduced, result))
        self._launch_int8(factors, plane, depth, writer.program, cells)

    def _launch_int8(self, factors: Factors, plane: Extent, depth: Extent, epilogue: Elementwise, cells: Cells) -> None:
        _, y = epilogue.stores[0]
        a, b = (
            self._for_each(Matrix.whole(*lines.planes, plane).window((0, 0), (count, depth)), plane)
            for lines, count in zip(factors, y.shape, strict=True)
        )
        product = Product("residues", a, b.transposed(), y, epilogue=epilogue)
        at_most_whole = {"a": (self._product.m, depth), "b": (depth, self._product.n)}
        largest = {role: dataclasses.replace(getattr(product, role), shape=own) for role, own in at_most_whole.items()}
        plan = Plan(product, tiling_within_cells(self._arch, dataclasses.replace(product, **largest)), self._arch)
        self._launch(self._host, plan, Workspace({"A": product.a, "B": product.b}, cells=cells))

    def _lines(self, role: str, at: dict[str, Extent], first: Extent, count: Extent) -> Lines:
        factor = self._product.operand(role)
        whole = factor.at(at) if role == "A" else factor.at(at).transposed()
        room = self._panels.lines(role, substitute(factor.number, at), first)
        padded = self._host.evaluate("padded_lines", round_up(count, VECTOR_BYTES))
        source = whole.window((first, 0), (count, whole.shape[1]))
        return Lines(role, source, self._product.conjugated["AB".index(role)], *room, padded)

    def _for_each(self, matrix: Matrix, plane: Extent) -> Matrix:
        batch = () if isinstance(plane, int) else ((plane, sympy.Integer(len(self._plan.system.planes))),)
        return dataclasses.replace(matrix, batch=batch)

    @contextmanager
    def _steps(self, name: str, extent: Extent, step: Extent) -> Iterator[Pair]:
        """The start and the length of each."""
        if (sympy.sympify(extent) <= step) is sympy.true:
            yield 0, extent
            return
        with self._host.loop(name, 0, extent, step) as start:
            yield start, self._host.evaluate(f"{name}_count", at_most(step, extent - start))
