"""Reading a map of tasklets as an elementwise program over tensors."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import dace
import networkx as nx
import sympy
from dace import data, nodes
from dace.frontend.operations import detect_reduction_type

from sdfg_mma.arch.types import is_element_type
from sdfg_mma.fusion.scope import Scope, Unfusable, over_iterations
from sdfg_mma.fusion.statements import MapStatement, conversion
from sdfg_mma.graph.scopes import subset_in
from sdfg_mma.product.elementwise import Elementwise, Step, position
from sdfg_mma.product.tensor import Tensor


def read_map(scope: Scope, entry: nodes.MapEntry) -> MapStatement:
    """Maps that hold nothing but each other count as one."""
    return _MapReader(scope.inside(entry)).statement()


class _MapReader:
    def __init__(self, body: Scope) -> None:
        self.body, self.state = body, body.state
        self.types: list[dace.typeclass] = []
        self.loads: list[tuple[int, Tensor]] = []
        self.steps: list[Step] = []
        self.values: dict[Any, int] = {}  # of edges

    def statement(self) -> MapStatement:
        body, state, stores, sums = self.body, self.state, list[tuple[int, Tensor]](), set()
        for node in nx.topological_sort(state.nx.subgraph(body.children)):
            if any(edge.data.is_empty() and edge.src is not body.entries[-1] for edge in state.in_edges(node)):
                raise Unfusable("its body is ordered by more than its data")
            if isinstance(node, nodes.Tasklet):
                self._read_tasklet(node)
            elif isinstance(node, nodes.AccessNode):
                self._read_scalar(node)
            else:
                raise Unfusable("its body holds more than tasklets")
        for edge in (edge for edge in state.in_edges(body.exits[-1]) if edge.data.data):
            tensor, kind = self._tensor(edge, reads=False), edge.data.wcr and detect_reduction_type(edge.data.wcr, True)
            if kind and (edge.data.dynamic or kind not in (dace.ReductionType.Sum, dace.ReductionType.Sub)):
                raise Unfusable(f"it combines values by `{edge.data.wcr}`")
            value = self._as_type(self.values[edge], tensor.dtype)
            if kind == dace.ReductionType.Sub:
                self.steps.append(Step("negate", "_to = -_from", {"_from": value}, {"_to": self._new(tensor.dtype)}))
                value = len(self.types) - 1
            sums |= {len(stores)} if kind else set()
            stores.append((value, tensor))
        if not stores:
            raise Unfusable("it writes nothing")
        program = Elementwise(tuple(self.types), tuple(self.loads), tuple(self.steps), tuple(stores))
        extents = {name: axis.count for name, axis in body.axes.items() if axis.count != 1}
        label = re.sub(r"^numpy_|(_+map|_\d+)*_*$", "", body.entries[0].label.lstrip("_")) or "map"
        return MapStatement(label=label, nodes=body.nodes, program=program, extents=extents, sums=frozenset(sums))

    def _new(self, dtype: dace.typeclass) -> int:
        if not is_element_type(dtype):
            raise Unfusable(f"it computes with {dtype}")
        self.types.append(dtype)
        return len(self.types) - 1

    def _as_type(self, value: int, dtype: dace.typeclass) -> int:
        if self.types[value] == dtype:
            return value
        self.steps.append(conversion(value, self._new(dtype)))
        return len(self.types) - 1

    def _tensor(self, edge: Any, *, reads: bool) -> Tensor:
        """What an edge at the map's border covers over all iterations."""
        path = self.state.memlet_path(edge)
        access = path[0].src if reads else path[-1].dst
        if not isinstance(access, nodes.AccessNode):
            raise Unfusable("it is connected straight to a tasklet")
        element = self.body.tensor(access, subset_in(access, edge))
        if any(length != 1 for length in element.lengths):
            raise Unfusable(f"each iteration takes more than one element of {access.data}")
        element = dataclasses.replace(element, indices=(None,) * len(element.ranges))
        return self.body.outer.past_views(over_iterations(element, self.body.axes))

    def _loaded(self, tensor: Tensor) -> int:
        known = next((value for value, other in self.loads if other.is_same(tensor)), None)
        if known is None:
            self.loads.append((known := self._new(tensor.dtype), tensor))
        return known

    def _incoming(self, edge: Any) -> int:
        return self._loaded(self._tensor(edge, reads=True)) if edge.src is self.body.entries[-1] else self.values[edge]

    def _read_scalar(self, access: nodes.AccessNode) -> None:
        edges, uses = [edge for edge in self.state.in_edges(access) if edge.data.data], self.body.uses
        if len(edges) != 1 or edges[0].data.wcr or not uses.is_confined(access.data, self.body.children):
            raise Unfusable(f"its body keeps {access.data} between steps")
        if access.desc(self.state.sdfg).total_size != 1:
            raise Unfusable(f"its body holds the array {access.data}")
        value = self._as_type(self._incoming(edges[0]), self.body.dtype(access.data))
        self.values |= dict.fromkeys(self.state.out_edges(access), value)

    def _read_tasklet(self, tasklet: nodes.Tasklet) -> None:
        _check_movable(self.state.sdfg, tasklet)
        inputs = {edge.dst_conn: self._incoming(edge) for edge in self.state.in_edges(tasklet) if edge.dst_conn}
        outputs, code = dict[str, int](), tasklet.code.as_string
        for edge in (edge for edge in self.state.out_edges(tasklet) if edge.src_conn):
            dtype, name = self.body.dtype(edge.data.data), edge.src_conn
            if name not in outputs:
                outputs[name] = self._new(dtype)
            self.values[edge] = outputs[name]
            if self.types[outputs[name]] != dtype or (edge.data.dynamic and edge.dst is not self.body.exits[-1]):
                raise Unfusable(f"the output {name} of {tasklet.label} is no plain value")
            if edge.data.dynamic:  # what the tasklet does not assign keeps its value
                inputs[f"_kept_{name}"] = self._loaded(self.body.outer.read_again(self._tensor(edge, reads=False)))
                code = f"{name} = _kept_{name}{';' * (tasklet.language == dace.Language.CPP)}\n{code}"
        for name, value in (inputs | outputs).items():
            declared = (tasklet.in_connectors | tasklet.out_connectors).get(name)
            is_widened = self.types[value] in self.body.widened.values()
            if (
                declared
                and declared.type
                and (not is_element_type(declared) or (declared != self.types[value] and not is_widened))
            ):
                raise Unfusable(f"the connector {name} of {tasklet.label} has a type of its own")
        names = tasklet.free_symbols
        if tasklet.language == dace.Language.CPP:
            words = set(re.findall(r"[A-Za-z_]\w*", code)) - inputs.keys() - outputs.keys() - tasklet.ignored_symbols
            arrays, code = self.state.sdfg.arrays, f"{{\n{code}\n}}"  # its own variables may hide symbols
            names = {word for word in words if not isinstance(arrays.get(word), data.Array)}
        symbols = self._symbols(names - self.state.sdfg.constants.keys())
        self.steps.append(Step(tasklet.label, code, inputs, outputs, tasklet.language.name, symbols))

    def _symbols(self, names: Iterable[str]) -> dict[str, tuple[dace.typeclass, sympy.Expr]]:
        symbols = {}
        for name in sorted(names):
            if axis := self.body.axes.get(name):
                symbols[name] = axis.dtype, axis.start + axis.step * (position(name) if axis.count != 1 else 0)
            elif dtype := self.body.declared.get(name):
                if name in self.state.sdfg.arrays or not is_element_type(dtype):
                    raise Unfusable(f"a tasklet names {name} without a memlet")
                symbols[name] = dtype, dace.symbol(name, dtype)
        return symbols


def _check_movable(sdfg: dace.SDFG, tasklet: nodes.Tasklet) -> None:
    """Our kernels have files of their own, which hold none of the graph's code."""
    if tasklet.language not in (dace.Language.Python, dace.Language.CPP) or tasklet.has_side_effects(sdfg):
        raise Unfusable(f"its tasklet {tasklet.label} has side effects")
    graphs = [sdfg]
    while graphs[-1].parent_sdfg is not None:
        graphs.append(graphs[-1].parent_sdfg)
    codes = [tasklet.code_global, tasklet.code_init, *(code for graph in graphs for code in graph.global_code.values())]
    if tasklet.environments or tasklet.state_fields or any(code and code.as_string.strip() for code in codes):
        raise Unfusable(f"its tasklet {tasklet.label} may depend on global code")


def with_sums_spelled_out(statement: MapStatement, scope: Scope) -> Elementwise:
    """Each store that adds to its target reads that first. Only right where nothing else adds to it meanwhile."""
    types, loads, steps, stores = (list(part) for part in vars(statement.program).values())
    for place in sorted(statement.sums):
        value, tensor = stores[place]
        before, after = len(types), len(types) + 1
        types += [tensor.dtype] * 2
        loads.append((before, scope.read_again(tensor)))
        steps.append(Step("add", "_sum = _before + _value", {"_before": before, "_value": value}, {"_sum": after}))
        stores[place] = after, tensor
    return Elementwise(*map(tuple, (types, loads, steps, stores)))
