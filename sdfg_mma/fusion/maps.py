"""Reading a map of tasklets as an elementwise program over tensors."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Any

import dace
import networkx as nx
import sympy
from dace import data, nodes
from dace.frontend.operations import detect_reduction_type
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion

from sdfg_mma.arch.types import is_element_type
from sdfg_mma.codegen.guards import has_side_effects, is_straight
from sdfg_mma.codegen.labels import called_names
from sdfg_mma.fusion.reductions import kind_of
from sdfg_mma.fusion.scope import Axis, Scope, Unfusable, over_iterations, swept
from sdfg_mma.fusion.statements import MapStatement
from sdfg_mma.graph.scopes import subset_in
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.elementwise import Elementwise, Step, conversion, position
from sdfg_mma.product.tensor import Tensor

_MINUS_INFINITY = re.compile(r"\w+ = [\w.(]*- ?inf\)*")


def read_map(scope: Scope, entry: nodes.MapEntry) -> MapStatement:
    """Maps that hold nothing but each other count as one."""
    body = scope.inside(entry)
    if any(
        edge.data.is_empty()
        for node in body.children
        for edge in scope.state.in_edges(node)
        if edge.src in body.children
    ):
        raise Unfusable("its body is ordered by more than its data")
    first, *others = body.children
    kind = _MaskReader if isinstance(first, nodes.NestedSDFG) and not others and _masks(first) else _MapReader
    return kind(scope, body, body.axes, body.children).statement(body.entries[0].label, body.nodes)


def read_tasklet(scope: Scope, tasklet: nodes.Tasklet) -> MapStatement:
    """One that no map encloses."""
    return _MapReader(scope, scope, {}, [tasklet]).statement(tasklet.label, [tasklet])


class _MapReader:
    def __init__(self, outer: Scope, body: Scope, axes: dict[str, Axis], inner: Collection[nodes.Node]) -> None:
        self.outer, self.body, self.state, self.axes, self.inner = outer, body, body.state, axes, inner
        self.types: list[dace.typeclass] = []
        self.loads: list[tuple[int, Tensor]] = []
        self.steps: list[Step] = []
        self.values: dict[Any, int] = {}  # of edges

    def read_steps(self) -> None:
        state = self.state
        order = nx.DiGraph((node, after) for node in self.inner for after in state.successors(node))
        for node in (one for one in nx.topological_sort(order) if one in self.inner):
            if isinstance(node, nodes.Tasklet):
                self._read_tasklet(node)
            elif isinstance(node, nodes.AccessNode):
                self._read_scalar(node)
            else:
                raise Unfusable("its body holds more than tasklets")

    def statement(self, label: str, members: list[nodes.Node]) -> MapStatement:
        state, stores, sums = self.state, list[tuple[int, Tensor]](), {}
        self.read_steps()
        leaving = (edge for node in self.inner for edge in state.out_edges(node) if edge.dst not in self.inner)
        for edge in (edge for edge in leaving if edge.data.data):
            tensor, wcr = self._tensor(edge, reads=False), edge.data.wcr
            value = self._as_type(self.values[edge], tensor.dtype)
            if wcr and edge.data.dynamic:
                raise Unfusable(f"it combines some of its values by `{wcr}`")
            if wcr and detect_reduction_type(wcr, True) == dace.ReductionType.Sub:
                self.steps.append(Step("negate", "_to = -_from", {"_from": value}, {"_to": self._new(tensor.dtype)}))
                value, sums[len(stores)] = len(self.types) - 1, "sum"
            elif wcr:
                sums[len(stores)] = kind_of(wcr, tensor.dtype)
            stores.append((value, tensor))
        if not stores:
            raise Unfusable("it writes nothing")
        program = Elementwise(tuple(self.types), tuple(self.loads), tuple(self.steps), tuple(stores))
        extents = {name: axis.count for name, axis in self.axes.items() if axis.count != 1}
        label = re.sub(r"^numpy_|(_+map|_\d+)*_*$", "", label.lstrip("_")) or "map"
        return MapStatement(label=label, nodes=members, program=program, extents=extents, sums=sums)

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
        element = dataclasses.replace(element, indices=(None,) * len(element.ranges))
        if element.is_table and not (reads and self.outer.is_general and isinstance(edge.dst, nodes.Tasklet)):
            raise Unfusable(f"each iteration takes more than one element of {access.data}")
        cover = swept if self.outer.is_general else over_iterations
        return self.outer.past_views(cover(element, self.axes), reshapes=True)

    def _loaded(self, tensor: Tensor) -> int:
        known = next((value for value, other in self.loads if other.is_same(tensor)), None)
        if known is None:
            self.loads.append((known := self._new(tensor.dtype), tensor))
        return known

    def _incoming(self, edge: Any) -> int:
        return self._loaded(self._tensor(edge, reads=True)) if edge.src not in self.inner else self.values[edge]

    def _read_scalar(self, access: nodes.AccessNode) -> None:
        edges, uses = [edge for edge in self.state.in_edges(access) if edge.data.data], self.body.uses
        if len(edges) != 1 or edges[0].data.wcr or not uses.is_confined(access.data, self.inner):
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
            if self.types[outputs[name]] != dtype or (edge.data.dynamic and edge.dst in self.inner):
                raise Unfusable(f"the output {name} of {tasklet.label} is no plain value")
            if edge.data.dynamic:  # what the tasklet does not assign keeps its value
                inputs[f"_kept_{name}"] = self._loaded(self.outer.read_again(self._tensor(edge, reads=False)))
                code = f"{name} = _kept_{name}{';' * (tasklet.language == dace.Language.CPP)}\n{code}"
        for name, value in (inputs | outputs).items():
            declared = (tasklet.in_connectors | tasklet.out_connectors).get(name)
            if isinstance(declared, dace.pointer) and any(own == value and one.is_table for own, one in self.loads):
                declared = declared.base_type
            is_widened = self.types[value] in self.body.widened.values()
            if (
                declared
                and declared.type
                and (not is_element_type(declared) or (declared != self.types[value] and not is_widened))
            ):
                raise Unfusable(f"the connector {name} of {tasklet.label} has a type of its own")
        names = tasklet.free_symbols - called_names(tasklet)
        if tasklet.language == dace.Language.CPP:
            words = set(re.findall(r"[A-Za-z_]\w*", code)) - inputs.keys() - outputs.keys() - tasklet.ignored_symbols
            arrays, code = self.state.sdfg.arrays, f"{{\n{code}\n}}"  # its own variables may hide symbols
            names = {word for word in words if not isinstance(arrays.get(word), data.Array)}
        symbols = self._symbols(names - self.state.sdfg.constants.keys())
        self.steps.append(Step(tasklet.label, code, inputs, outputs, tasklet.language.name, symbols))

    def _symbols(self, names: Iterable[str]) -> dict[str, tuple[dace.typeclass, sympy.Expr]]:
        symbols = {}
        for name in sorted(names):
            if axis := self.axes.get(name):
                symbols[name] = axis.dtype, axis.start + axis.step * (position(name) if axis.count != 1 else 0)
            elif dtype := self.body.declared.get(name):
                if name in self.state.sdfg.arrays or not is_element_type(dtype):
                    raise Unfusable(f"a tasklet names {name} without a memlet")
                symbols[name] = dtype, dace.symbol(name, dtype)
        return symbols


def _masks(node: nodes.NestedSDFG) -> bool:
    """Whether it is one `if`, of which a branch writes minus infinity."""
    blocks = [block for block in node.sdfg.nodes() if not isinstance(block, dace.SDFGState) or block.nodes()]
    if len(blocks) != 1 or not isinstance(blocks[0], ConditionalBlock):
        return False
    tasklets = (one for state in node.sdfg.states() for one in state.nodes() if isinstance(one, nodes.Tasklet))
    return any(_MINUS_INFINITY.fullmatch(one.code.as_string.strip()) for one in tasklets)


class _MaskReader(_MapReader):
    """Both branches are computed, and the condition selects. So they may only use whole arrays, element by element."""

    def read_steps(self) -> None:
        (node,) = self.inner
        (block,) = (one for one in node.sdfg.nodes() if isinstance(one, ConditionalBlock))
        (condition, _), *others = block.branches
        written = [edge for edge in self.state.out_edges(node) if edge.data.data]
        is_plain = all(str(value) == name for name, value in node.symbol_mapping.items())
        is_plain &= not any(edge.data.assignments for edge in node.sdfg.all_interstate_edges())
        names = set(condition.get_free_symbols())
        if not is_plain or any(test for test, _ in others) or len(written) != 1 or names - node.symbol_mapping.keys():
            raise Unfusable("its body branches on more than its indices")
        target = self._tensor(written[0], reads=False)
        kept, other = [*(_BranchReader(self, node, region).stored() for _, region in block.branches), None][:2]
        other = self._loaded(self.outer.read_again(target)) if other is None else other
        self.values[written[0]], code = self._new(target.dtype), f"_to = _kept if {condition.as_string} else _other"
        inputs = {"_kept": self._as_type(kept or 0, target.dtype), "_other": self._as_type(other, target.dtype)}
        self.steps.append(Step("mask", code, inputs, {"_to": self.values[written[0]]}, symbols=self._symbols(names)))


class _BranchReader(_MapReader):
    def __init__(self, whole: _MapReader, node: nodes.NestedSDFG, region: ControlFlowRegion) -> None:
        state, *others = region.nodes() or [None]
        if others or not isinstance(state, dace.SDFGState):
            raise Unfusable("a branch in its body is empty, or holds more than tasklets")
        passed = {access for access in state.data_nodes() if not access.desc(node.sdfg).transient}
        inner = [one for one in state.nodes() if one not in passed]
        super().__init__(whole.outer, Scope(state, Uses(node.sdfg)), whole.axes, inner)
        self.types, self.loads, self.steps, self._whole, self._node = whole.types, whole.loads, whole.steps, whole, node
        self._writes = [edge for access in passed for edge in state.in_edges(access)]
        if len(self._writes) != 1 or state.out_degree(self._writes[0].dst) or self._writes[0].src in passed:
            raise Unfusable("a branch in its body does not compute one element")

    def stored(self) -> int:
        first, (edge,) = len(self.steps), self._writes
        self.read_steps()
        if edge.data.wcr or edge.data.dynamic or not all(map(is_straight, self.steps[first:])):
            raise Unfusable("a branch in its body adds, or checks an index")
        self._tensor(edge, reads=False)
        return self.values[edge]

    def _tensor(self, edge: Any, *, reads: bool) -> Tensor:
        access, outer = edge.src if reads else edge.dst, self._whole.state
        (border,) = (outer.in_edges_by_connector if reads else outer.out_edges_by_connector)(self._node, access.data)
        tensor = self._whole._tensor(border, reads=reads)
        is_whole = tensor.covers_the_same(Tensor.of(tensor.name, tensor.desc, ())) and not tensor.is_table
        if subset_in(access, edge) != border.data.subset or not is_whole:
            raise Unfusable(f"a branch in its body uses a part of {tensor.name}")
        return tensor


def _check_movable(sdfg: dace.SDFG, tasklet: nodes.Tasklet) -> None:
    """Our kernels have files of their own, which hold none of the graph's code."""
    if tasklet.language not in (dace.Language.Python, dace.Language.CPP) or has_side_effects(sdfg, tasklet):
        raise Unfusable(f"its tasklet {tasklet.label} has side effects")
    graphs = [sdfg]
    while graphs[-1].parent_sdfg is not None:
        graphs.append(graphs[-1].parent_sdfg)
    codes = [tasklet.code_global, tasklet.code_init, *(code for graph in graphs for code in graph.global_code.values())]
    if tasklet.environments or tasklet.state_fields or any(code and code.as_string.strip() for code in codes):
        raise Unfusable(f"its tasklet {tasklet.label} may depend on global code")
