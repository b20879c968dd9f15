"""A fused epilogue: the user's own tasklets, run on each value that a thread holds."""

import ast
import itertools
import math
from typing import Any

import dace
import sympy
from dace import data, nodes
from dace.sdfg.replace import replace_properties_dict
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, substitute, symbols_of
from sdfg_mma.nodes import FragmentConvert, FragmentLoad, FragmentStore
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Step, position
from sdfg_mma.product.matrix import Matrix, Pair

_OTHER_REGISTERS = 56  # what a thread needs here beside its sums and operands
_LINE_FRAGMENTS = 4  # that make up a whole line for a wide load


def run_epilogue(g: KernelBuilder, epilogue: Elementwise, sums: Fragments, corner: Pair) -> Fragments:
    """Returns what is to be stored in y. Further results need no shared memory, and are stored here."""
    first = Fragments.whole(*g.fragments("finished", "Y", grid=sums.grid, dtype=g.plan.product.y.dtype))
    grid, fragment = _part_grid(g, epilogue, sums), g.instruction.y.shape
    shape = grid[0] * fragment[0], grid[1] * fragment[1]
    with g.unrolled("part_row", sums.grid[0] // grid[0]) as i, g.unrolled("part_column", sums.grid[1] // grid[1]) as j:
        start, at = (grid[0] * i, grid[1] * j), (corner[0] + shape[0] * i, corner[1] + shape[1] * j)
        own, *further = _run_on_part(g, epilogue, sums.part(start, grid), at, shape)
        g.add(FragmentConvert, "keep_Y", operand="Y", _fragments=own, _result=first.part(start, grid))
        for fragments, output in zip(further, g.plan.product.outputs[1:], strict=True):
            window = g.plan.like_y(output, at, shape)
            g.add(FragmentStore, "store_further", operand="Y", wide=True, _fragments=fragments, _matrix=window)
    return first


def _part_grid(g: KernelBuilder, epilogue: Elementwise, sums: Fragments) -> tuple[int, int]:
    """As many fragments at once as leave registers for their operands, so that many loads are under way together."""

    def registers(operands: Any) -> int:
        full = (one for _, one in operands if isinstance(one, Matrix) and 0 not in one.strides)
        return sum(max(1, one.dtype.bytes // REGISTER_BYTES) for one in full)

    tiling, instruction = g.tiling, g.instruction
    held = (
        math.prod(tiling.wave_shape) * instruction.y.copies * instruction.accumulator_type.bytes // instruction.threads
    )
    spare = tiling.register_budget(g.plan.arch) - held // REGISTER_BYTES - _OTHER_REGISTERS
    per_fragment = instruction.y.values * max(1, registers(epilogue.loads), registers(epilogue.stores[1:]))
    least = 1, math.gcd(sums.grid[1], _LINE_FRAGMENTS) if instruction.tensor_cores else 1
    grids = itertools.product(*map(sympy.divisors, sums.grid))
    fitting = [grid for grid in grids if math.prod(grid) * per_fragment <= spare and grid[1] % least[1] == 0]
    return max(fitting, key=math.prod, default=least)


def _run_on_part(
    g: KernelBuilder, epilogue: Elementwise, sums: Fragments, corner: Pair, shape: Pair
) -> list[Fragments]:
    """Appends the loads and the tasklets. Returns what is to be stored in each output."""

    def registers(name: str, value: int) -> Fragments:
        return Fragments.whole(*g.fragments(name, "Y", grid=sums.grid, dtype=epilogue.types[value]))

    held = {PRODUCT: registers("rounded", PRODUCT)}
    g.add(FragmentConvert, "round_Y", operand="Y", _fragments=sums, _result=held[PRODUCT])
    for value, operand in epilogue.loads:
        if isinstance(operand, Matrix):
            held[value], window = registers("operand", value), g.plan.like_y(operand, corner, shape)
            g.add(FragmentLoad, "load_operand", operand="Y", wide=True, _matrix=window, _fragments=held[value])
    results = {value: registers("result", value) for value, _ in epilogue.stores if value not in held}
    if results:
        _EpilogueBuilder(g, epilogue, held, results).nest(corner)
    return [(held | results)[value] for value, _ in epilogue.stores]


class _EpilogueBuilder(GraphBuilder):
    """A graph of its own, so that no name in a tasklet can meet one of the kernel's."""

    def __init__(
        self, kernel: KernelBuilder, epilogue: Elementwise, held: dict[int, Fragments], results: dict[int, Fragments]
    ) -> None:
        super().__init__("epilogue", kernel.plan.product, symbols={})
        self._kernel, self._epilogue, self._fragments = kernel, epilogue, held | results
        scalars = {value: operand for value, operand in epilogue.loads if value not in held}
        self._inputs, self._outputs = held | scalars, results
        self._passed: dict[str, Extent] = {}  # our symbols, in the kernel's
        for value, container in (self._inputs | self._outputs).items():
            self.receive(_name(value), container.desc)

    def nest(self, corner: Pair) -> None:
        kernel, sums = self._kernel, self._fragments[PRODUCT]
        layout, per_fragment = kernel.instruction.y.repeated(*sums.grid), kernel.instruction.y.values
        with self.unrolled("_mma_value", sums.values) as value:
            fragment = int_floor(value, per_fragment)
            place = int_floor(fragment, sums.grid[1]), CMod(fragment, sums.grid[1]), CMod(value, per_fragment)
            lane = self._pass("_mma_lane", CMod(kernel.thread, kernel.instruction.threads), dace.int32)
            row, column = (
                self._pass(name, start, dace.int32) + offset
                for name, start, offset in zip(
                    ("_mma_top", "_mma_left"), corner, layout.position(lane, value), strict=True
                )
            )
            with self.branch("inside", self._is_inside(row, column)):
                self._add_steps(place, {position("row").name: row, position("column").name: column})

        body, state = self.finish(), kernel.state("epilogue")
        state.nosync = True
        self.drop_unused_symbols()
        inputs, outputs = (dict.fromkeys(map(_name, side)) for side in (self._inputs, self._outputs))
        passed = {name: value for name, value in self._passed.items() if name in body.symbols}
        node = state.add_nested_sdfg(body, inputs, outputs, passed, debuginfo=self.debuginfo)
        node.no_inline = True
        for number, source in self._inputs.items():
            state.add_edge(nodes.AccessNode(source.name, self.debuginfo), None, node, _name(number), source.memlet)
        for number, result in self._outputs.items():
            state.add_edge(node, _name(number), nodes.AccessNode(result.name, self.debuginfo), None, result.memlet)

    def _pass(self, name: str, value: Extent, dtype: dace.typeclass) -> dace.symbol:
        self._passed[name] = value
        return self.symbol(name, dtype)

    def _is_inside(self, row: sympy.Expr, column: sympy.Expr) -> sympy.Basic:
        """Beyond the result's edge the values are zeros, which only a loop or an assertion could mind."""
        if all(map(_is_straight, self._epilogue.steps)):
            return sympy.true
        product = self._kernel.plan.product
        return sympy.And(
            row < self._pass("_mma_m", product.m, dace.int32), column < self._pass("_mma_n", product.n, dace.int32)
        )

    def _add_steps(self, place: tuple[Extent, ...], positions: dict[str, sympy.Expr]) -> None:
        tasklets = [self._tasklet(step, positions) for step in self._epilogue.steps]
        state, accesses = self.state("steps"), dict[int, nodes.AccessNode]()
        state.nosync = True

        def element(value: int) -> tuple[nodes.AccessNode, dace.Memlet]:
            if _name(value) not in self.sdfg.arrays:
                scalar = data.Scalar(self._epilogue.types[value], storage=dace.StorageType.Register)
                self.transient(_name(value), scalar)
            index = place if value in self._fragments else (0,)
            memlet = dace.Memlet(data=_name(value), subset=point(index))
            return accesses.setdefault(value, nodes.AccessNode(_name(value), self.debuginfo)), memlet

        for step, tasklet in zip(self._epilogue.steps, tasklets, strict=True):
            for connector, value in step.inputs.items():
                access, memlet = element(value)
                state.add_edge(access, None, tasklet, connector, memlet)
            for connector, value in step.outputs.items():
                access, memlet = element(value)
                state.add_edge(tasklet, connector, access, None, memlet)

    def _tasklet(self, step: Step, positions: dict[str, sympy.Expr]) -> nodes.Tasklet:
        connectors = dict.fromkeys(step.inputs), dict.fromkeys(step.outputs)
        tasklet = nodes.Tasklet(
            as_identifier(step.label), *connectors, step.code, dace.Language[step.language], debuginfo=self.debuginfo
        )
        renamed = {}
        for name, (dtype, formula) in step.symbols.items():
            outer = {
                own: self._pass(f"_mma_outer_{own}", dace.symbol(own, kind), self._kernel.sdfg.symbols.get(own, kind))
                for own, kind in symbols_of([formula]).items()
                if own not in positions
            }
            symbol = self.symbol(self.unused(f"_mma_symbol_{name}"), dtype)
            renamed[name] = self.assign(symbol, substitute(formula, outer | positions)).name
        replace_properties_dict(tasklet, renamed)
        return tasklet


def _name(value: int) -> str:
    return "_mma_product" if value == PRODUCT else f"_mma_value_{value}"


def _is_straight(step: Step) -> bool:
    if step.language != dace.Language.Python.name:
        return False
    return not any(isinstance(node, ast.While | ast.For | ast.Assert) for node in ast.walk(ast.parse(step.code)))
