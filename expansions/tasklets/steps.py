"""The user's own tasklets, run on each value that a thread holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import dace
import sympy
from dace import data, nodes, subsets
from dace.sdfg.replace import replace_properties_dict

from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.expansions.builder.graph import Argument, GraphBuilder
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, substitute, symbols_of
from sdfg_mma.product.elementwise import Step, position
from sdfg_mma.product.tensor import Tensor

_STEPS_IN_A_STATE = 32  # DaCe takes quadratic time over those of one


class Place(NamedTuple):
    """One of a thread's values, in the kernel's symbols."""

    indices: Mapping[int, Sequence[Extent]]  # in the registers of each value; those without any are passed whole
    positions: Mapping[str, Extent]  # by the names that the steps' formulas use
    is_inside: sympy.Basic = sympy.true


def append_steps(
    g: GraphBuilder,
    label: str,
    steps: Sequence[Step],
    types: Sequence[dace.typeclass],
    operands: tuple[Mapping[int, Argument], Mapping[int, Argument]],
    count: int,
    place_of: Callable[[Extent], Place],
) -> None:
    """`operands` are what is read and what is written, by the number of its value. A thread has `count` places."""
    _StepsBuilder(g, label, types, *operands).nest(steps, count, place_of)


class _StepsBuilder(GraphBuilder):
    """A graph of its own, so that no name in a tasklet can meet one of the kernel's."""

    def __init__(
        self,
        kernel: GraphBuilder,
        label: str,
        types: Sequence[dace.typeclass],
        inputs: Mapping[int, Argument],
        outputs: Mapping[int, Argument],
    ) -> None:
        super().__init__(label, kernel.debuginfo)
        self._kernel, self._types, self._inputs, self._outputs = kernel, types, inputs, outputs
        self._passed: dict[str, Extent] = {}  # our symbols, in the kernel's
        kernel.declare(source.name for source in inputs.values())
        for value, container in {**inputs, **outputs}.items():
            desc = container.desc.clone()
            if sizes := symbols_of(desc.free_symbols):
                replace_properties_dict(desc, {name: self._outer(dace.symbol(name, sizes[name])) for name in sizes})
            self.receive_container(_name(value), desc)

    def nest(self, steps: Sequence[Step], count: int, place_of: Callable[[Extent], Place]) -> None:
        with self.unrolled("_mma_value", count) as number:
            place = place_of(number)
            with self.branch("inside", self._outer(place.is_inside)):
                self._add_steps(steps, place)

        body, state = self.finish(), self._kernel.state(self.sdfg.name)
        state.nosync = True
        self.drop_unused_symbols()
        inputs, outputs = (dict.fromkeys(map(_name, side)) for side in (self._inputs, self._outputs))
        passed = {name: value for name, value in self._passed.items() if name in body.symbols}
        node = state.add_nested_sdfg(body, inputs, outputs, passed, debuginfo=self.debuginfo)
        node.no_inline = True
        for number, source in self._inputs.items():
            state.add_edge(nodes.AccessNode(source.name, self.debuginfo), None, node, _name(number), source.memlet)
        for number, result in self._outputs.items():
            memlet = result.memlet
            memlet.dynamic = place.is_inside is not sympy.true
            state.add_edge(node, _name(number), nodes.AccessNode(result.name, self.debuginfo), None, memlet)

    def _outer(self, formula: sympy.Basic) -> sympy.Basic:
        """In our names for the kernel's symbols."""
        own = {}
        for symbol in (one for one in formula.free_symbols if one.name not in self.names):
            name, dtype = f"_mma_outer_{symbol.name}", self._kernel.sdfg.symbols.get(symbol.name, symbol.dtype)
            self._passed[name], self.sdfg.symbols[name] = symbol, dtype
            own[symbol] = dace.symbol(name, dtype)
        return formula.xreplace(own)

    def _add_steps(self, steps: Sequence[Step], place: Place) -> None:
        tasklets = [self._tasklet(step, place.positions) for step in steps]
        for first in range(0, len(steps), _STEPS_IN_A_STATE):
            self._connect(list(zip(steps, tasklets, strict=True))[first : first + _STEPS_IN_A_STATE], place)

    def _connect(self, steps: Sequence[tuple[Step, nodes.Tasklet]], place: Place) -> None:
        state, accesses = self.state("steps"), dict[int, nodes.AccessNode]()
        state.nosync = True

        def element(value: int) -> tuple[nodes.AccessNode, dace.Memlet]:
            if (name := _name(value)) not in self.sdfg.arrays:
                self.transient(name, data.Scalar(self._types[value], storage=dace.StorageType.Register))
            if value in place.indices:
                memlet = dace.Memlet(data=name, subset=point(place.indices[value]))
            elif isinstance(table := self._inputs.get(value), Tensor) and table.is_table:
                region = table.region({index: place.positions[position(index).name] for index in table.own_indices})
                memlet = dace.Memlet(data=name, subset=subsets.Range([[*map(self._outer, own)] for own in region]))
            else:
                memlet = self.sdfg.make_array_memlet(name)
            return accesses.setdefault(value, nodes.AccessNode(name, self.debuginfo)), memlet

        for step, tasklet in steps:
            state.add_node(tasklet)
            for connector, value in step.inputs.items():
                access, memlet = element(value)
                state.add_edge(access, None, tasklet, connector, memlet)
            for connector, value in step.outputs.items():
                access, memlet = element(value)
                state.add_edge(tasklet, connector, access, None, memlet)

    def _tasklet(self, step: Step, positions: Mapping[str, Extent]) -> nodes.Tasklet:
        connectors = dict.fromkeys(step.inputs), dict.fromkeys(step.outputs)
        tasklet = nodes.Tasklet(
            as_identifier(step.label), *connectors, step.code, dace.Language[step.language], debuginfo=self.debuginfo
        )
        renamed = {}
        for name, (dtype, formula) in step.symbols.items():
            symbol = self.variable(f"_mma_symbol_{name}", dtype)
            renamed[name] = self.assign(symbol, self._outer(substitute(formula, dict(positions)))).name
        replace_properties_dict(tasklet, renamed)
        return tasklet


def _name(value: int) -> str:
    return f"_mma_value_{value}"
