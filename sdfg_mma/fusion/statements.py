"""Reading maps, transposes and copies as elementwise programs over tensors."""

import dataclasses
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import dace
import networkx as nx
import sympy
from dace import data, nodes, subsets
from dace.frontend.operations import detect_reduction_type
from dace.libraries.linalg import TensorTranspose, Transpose

from sdfg_mma.arch.types import is_element_type
from sdfg_mma.fusion.scope import Scope, Unfusable, over_iterations
from sdfg_mma.product.elementwise import Elementwise, Step, position
from sdfg_mma.product.extents import provably_equal
from sdfg_mma.product.tensor import Contraction, Tensor


@dataclass(eq=False, kw_only=True)
class Statement:
    label: str
    nodes: list[nodes.Node]  # those that it stands for
    copies: list[Any] = field(default_factory=list)  # and the edges, where a copy has no node


@dataclass(eq=False, kw_only=True)
class ProductStatement(Statement):
    work: Contraction
    changed: bool = False
    refusals: dict[Any, str] = field(default_factory=dict)  # why a neighbour stays out

    @property
    def sources(self) -> list[Tensor]:
        return list(self.work.sources.values())

    @property
    def results(self) -> list[Tensor]:
        return self.work.results


@dataclass(eq=False, kw_only=True)
class MapStatement(Statement):
    """A program that runs once for each value of its indices, none of which has an extent of 1."""

    program: Elementwise
    extents: dict[str, sympy.Expr]
    sums: frozenset[int] = frozenset()  # the places of the stores that add to what is there

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.loads]

    @property
    def results(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.stores]


def read_copy(scope: Scope, edge: Any) -> MapStatement:
    """An edge between two access nodes, or from the scope's entry or to its exit."""
    path = scope.state.memlet_path(edge)
    regions = edge.data.get_src_subset(edge, scope.state), edge.data.get_dst_subset(edge, scope.state)
    source, target = (
        scope.tensor(end, region) for end, region in zip((path[0].src, path[-1].dst), regions, strict=True)
    )
    is_scalar = isinstance(target.desc, data.Scalar) and target.desc.transient and scope.is_body
    if edge.data.wcr or source.dtype != target.dtype or not (source.desc.storage == target.desc.storage or is_scalar):
        raise Unfusable("it converts, or moves data between memories")
    return _moving(scope, Statement(label="copy", nodes=[], copies=[edge]), source, target, _long_axes(source))


def read_transpose(scope: Scope, node: Transpose | TensorTranspose) -> MapStatement:
    edges = [edge for edge in (*scope.state.in_edges(node), *scope.state.out_edges(node)) if edge.data.data]
    if len(edges) != 2 or edges[1].data.wcr or getattr(node, "alpha", 1) != 1 or getattr(node, "beta", 0) != 0:
        raise Unfusable("it scales or adds as it transposes")
    source, target = map(scope.tensor_on, edges)
    order = _long_axes(source)[::-1]
    if isinstance(node, TensorTranspose):
        order = [axis for axis in node.axes if axis in order] if len(node.axes) == len(source.ranges) else []
    return _moving(scope, Statement(label="transpose", nodes=[node]), source, target, order)


def _conversion(source: int, target: int) -> Step:
    return Step("convert", "_to = _from", {"_from": source}, {"_to": target})


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, length in enumerate(tensor.lengths) if length != 1]


def _moving(scope: Scope, origin: Statement, source: Tensor, target: Tensor, order: list[int]) -> MapStatement:
    """The target's long dimensions are the source's in this order."""
    pairs = list(zip(order, _long_axes(target), strict=False))
    alike = all(provably_equal(source.lengths[own], target.lengths[other]) for own, other in pairs)
    if not alike or len({len(order), len(_long_axes(source)), len(_long_axes(target))}) > 1:
        raise Unfusable("it reshapes")
    ends = []
    for side, tensor in enumerate((source, target)):
        names = {pair[side]: letter for pair, letter in zip(pairs, string.ascii_lowercase, strict=False)}
        ends.append(
            scope.past_views(dataclasses.replace(tensor, indices=tuple(map(names.get, range(len(tensor.ranges))))))
        )
    steps = () if source.dtype == target.dtype else (_conversion(0, 1),)
    program = Elementwise((source.dtype, target.dtype), ((0, ends[0]),), steps, ((len(steps), ends[1]),))
    return MapStatement(**vars(origin), program=program, extents={i: ends[1].extent(i) for i in ends[1].own_indices})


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
            tensor = self._tensor(edge, reads=False)
            if edge.data.wcr and (edge.data.dynamic or detect_reduction_type(edge.data.wcr) != dace.ReductionType.Sum):
                raise Unfusable(f"it combines values by `{edge.data.wcr}`")
            sums |= {len(stores)} if edge.data.wcr else set()
            stores.append((self._as_type(self.values[edge], tensor.dtype), tensor))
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
        self.steps.append(_conversion(value, self._new(dtype)))
        return len(self.types) - 1

    def _tensor(self, edge: Any, *, reads: bool) -> Tensor:
        """What an edge at the map's border covers over all iterations."""
        path = self.state.memlet_path(edge)
        access = path[0].src if reads else path[-1].dst
        if not isinstance(access, nodes.AccessNode):
            raise Unfusable("it is connected straight to a tasklet")
        region: subsets.Range | None = edge.data.subset if edge.data.data == access.data else edge.data.other_subset
        element = self.body.tensor(access, region)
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
        symbols = self._symbols(tasklet.free_symbols - self.state.sdfg.constants.keys())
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
