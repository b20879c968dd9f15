"""A fused epilogue: the user's own tasklets, run on each value that a thread holds."""

import ast

import dace
import sympy
from dace import data, nodes
from dace.sdfg.replace import replace_properties_dict
from dace.symbolic import CMod, int_floor

from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.graph import GraphBuilder
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, substitute, symbols_of
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Step, position
from sdfg_mma.product.matrix import Pair


def run_steps(
    g: DeviceBuilder,
    steps: Elementwise,
    held: dict[int, Fragments],
    results: dict[int, Fragments],
    origin: Pair,
    limits: Pair,
) -> None:
    """Fragments are given by the number of their value. They start at `origin` in a result that ends at `limits`."""
    _StepsBuilder(g, steps, held, results).nest(origin, limits)


class _StepsBuilder(GraphBuilder):
    """A graph of its own, so that no name in a tasklet can meet one of the kernel's."""

    def __init__(
        self, kernel: DeviceBuilder, epilogue: Elementwise, held: dict[int, Fragments], results: dict[int, Fragments]
    ) -> None:
        super().__init__("epilogue", kernel.debuginfo)
        self._kernel, self._epilogue, self._fragments = kernel, epilogue, held | results
        scalars = {value: operand for value, operand in epilogue.loads if value not in held}
        kernel.declare(scalar.name for scalar in scalars.values())
        self._inputs, self._outputs = held | scalars, results
        self._passed: dict[str, Extent] = {}  # our symbols, in the kernel's
        for value, container in (self._inputs | self._outputs).items():
            self.receive_container(_name(value), container.desc)

    def nest(self, origin: Pair, limits: Pair) -> None:
        kernel, sums = self._kernel, self._fragments[PRODUCT]
        layout, across = sums.instruction.y, sums.grid[1]
        lane = self._pass("_mma_lane", CMod(kernel.thread, layout.threads))
        top, left = self._pass("_mma_top", origin[0]), self._pass("_mma_left", origin[1])
        with self.unrolled("_mma_value", sums.values) as value:
            fragment = int_floor(value, layout.values)
            place = int_floor(fragment, across), CMod(fragment, across), CMod(value, layout.values)
            row, column = layout.repeated(*sums.grid).position(lane, value)
            with self.branch("inside", self._is_inside((top + row, left + column), limits)):
                self._add_steps(place, {position("row").name: top + row, position("column").name: left + column})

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

    def _pass(self, name: str, value: Extent, dtype: dace.typeclass = dace.int32) -> dace.symbol:
        self._passed[name], self.sdfg.symbols[name] = value, dtype
        return dace.symbol(name, dtype)

    def _is_inside(self, place: Pair, limits: Pair) -> sympy.Basic:
        """Beyond the result's edge the values are zeros or another group's, which only a loop or an assertion minds."""
        if all(map(_is_straight, self._epilogue.steps)):
            return sympy.true
        return sympy.And(place[0] < self._pass("_mma_m", limits[0]), place[1] < self._pass("_mma_n", limits[1]))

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
            symbol = self.variable(f"_mma_symbol_{name}", dtype)
            renamed[name] = self.assign(symbol, substitute(formula, outer | positions)).name
        replace_properties_dict(tasklet, renamed)
        return tasklet


def _name(value: int) -> str:
    return "_mma_product" if value == PRODUCT else f"_mma_value_{value}"


def _is_straight(step: Step) -> bool:
    if step.language != dace.Language.Python.name:
        return False
    return not any(isinstance(node, ast.While | ast.For | ast.Assert) for node in ast.walk(ast.parse(step.code)))
