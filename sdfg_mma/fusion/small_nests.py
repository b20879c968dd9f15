"""Reading a deep nest of loops around small products as one chain, with its index arrays and its guards.

The loops that step through the results become the batch. Each element runs the others in their own order.
"""

import ast
import dataclasses
from typing import Any

import dace
import networkx as nx
import sympy
from dace import data, nodes
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion, LoopRegion
from dace.symbolic import IfExpr, pystr_to_symbolic

from sdfg_mma.arch.types import is_integer
from sdfg_mma.codegen.guards import is_guard_of, wrapped
from sdfg_mma.fusion.bodies import axes_of_loop, check_independent, check_temporaries, links_of, outer_tensor
from sdfg_mma.fusion.scope import Axis, Scope, Unfusable, over_iterations
from sdfg_mma.fusion.straightening import straightened_region
from sdfg_mma.graph.extents import canonical, exact, provably_equal, substitute, symbols_of
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.chain import Chain, Control
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.reading import tensor_at
from sdfg_mma.product.tensor import Tensor


def chain_of_loop_nest(loop: LoopRegion, uses: Uses) -> Chain:
    (nest := _Nest()).read_loop(loop, uses)
    return nest.chain()


def chain_of_map_nest(scope: Scope, entry: nodes.MapEntry) -> Chain:
    (nest := _Nest()).read_map(scope, entry)
    return nest.chain()


class _Nest:
    """Until `chain`, expressions are in the loops' own variables, and in the names of what is looked up."""

    def __init__(self) -> None:
        self._axes: dict[str, Axis] = {}
        self._controls: list[Control] = []
        self._values: dict[str, sympy.Expr] = {}
        self._links: list[Contraction] = []
        self._temporaries: set[str] = set()

    @property
    def _varying(self) -> set[str]:
        return {*self._axes, *self._values, *(control.name for control in self._controls)}

    # ---- reading

    def read_loop(self, loop: LoopRegion, uses: Uses) -> None:
        self._enter(axes_of_loop(loop, uses))
        self._read_region(loop, uses)

    def read_map(self, scope: Scope, entry: nodes.MapEntry) -> None:
        inside = scope.inside(entry)
        self._enter(inside.axes)
        self._read_scope(inside)

    def _enter(self, axes: dict[str, Axis]) -> None:
        for name, axis in axes.items():
            if name in self._varying:
                raise Unfusable("its body hides a symbol")
            ends = {end: substitute(getattr(axis, end), self._values) for end in ("start", "last")}
            self._axes[name] = dataclasses.replace(axis, **ends)
            self._controls.append(Control("repeat", name, (self._axes[name].count,)))

    def _read_region(self, region: ControlFlowRegion, uses: Uses) -> None:
        if all(isinstance(block, dace.SDFGState) for block in region.nodes()) and len(self._busy(region)) > 1:
            region = straightened_region(region, self._varying)
            uses = Uses(region.sdfg)
        edges = [edge.data for edge in region.edges()]
        is_line = all(region.out_degree(block) <= 1 for block in region.nodes()) and nx.is_directed_acyclic_graph(
            region.nx
        )
        if not is_line or not all(edge.is_unconditional() for edge in edges) or len(self._busy(region)) != 1:
            raise Unfusable("it holds more than one loop, branch or sequence of products")
        unset = {name for edge in edges for name in edge.assignments}
        for block in nx.topological_sort(region.nx):
            if unset & block.free_symbols:
                raise Unfusable("a symbol carries over from one iteration to the next")
            if block in self._busy(region):
                self._read_block(block, uses)
            for edge in region.out_edges(block):
                if self._links or unset & edge.data.read_symbols() or edge.data.assignments.keys() & self._varying:
                    raise Unfusable("its body changes a symbol twice, or after its products")
                self._values |= {name: self._parsed(text, region) for name, text in edge.data.assignments.items()}
                unset -= edge.data.assignments.keys()

    def _busy(self, region: ControlFlowRegion) -> list[Any]:
        """Our kernel checks each index where it uses it."""
        checked = self._varying | {name for edge in region.edges() for name in edge.data.assignments}
        return [
            block
            for block in region.nodes()
            if not (isinstance(block, dace.SDFGState) and all(is_guard_of(node, checked) for node in block.nodes()))
        ]

    def _read_block(self, block: Any, uses: Uses) -> None:
        if isinstance(block, LoopRegion):
            self.read_loop(block, uses)
        elif isinstance(block, dace.SDFGState):
            self._read_scope(Scope(block, uses, is_body=True))
        elif isinstance(block, ConditionalBlock) and len(block.branches) == 1 and block.branches[0][0]:
            ((condition, branch),) = block.branches
            holds = self._parsed(condition.as_string, branch)
            holds = (
                holds if isinstance(holds, sympy.logic.boolalg.Boolean) and not holds.is_Symbol else sympy.Ne(holds, 0)
            )
            self._controls.append(Control("guard", "", (IfExpr(holds, 1, 0),)))
            self._read_region(branch, uses)
        else:
            raise Unfusable("it branches two ways")

    def _read_scope(self, scope: Scope) -> None:
        first, *others = [
            node for node in scope.children if not isinstance(node, nodes.AccessNode | nodes.ExitNode)
        ] or [None]
        accesses = [node for node in scope.children if isinstance(node, nodes.AccessNode)]
        passes_on = not others and not any(
            edge.src in accesses for one in accesses for edge in scope.state.in_edges(one)
        )
        if passes_on and isinstance(first, nodes.NestedSDFG):
            self._read_nested(scope, first)
        elif passes_on and isinstance(first, nodes.MapEntry):
            self.read_map(scope, first)
        else:
            self._links = [link.substituted(self._values) for link in links_of(scope, self._varying, self._varying)]
            results = (result.name for link in self._links for result in link.results)
            self._temporaries = {name for name in results if scope.uses.is_confined(name, scope.children)}

    def _read_nested(self, scope: Scope, node: nodes.NestedSDFG) -> None:
        if any(str(value) != name for name, value in node.symbol_mapping.items()):
            raise Unfusable("its body renames symbols")
        before = len(self._controls)
        self._read_region(node.sdfg, Uses(node.sdfg))

        def outer(tensor: Tensor) -> Tensor:
            if tensor.name in self._temporaries:
                return dataclasses.replace(tensor, name=f"{tensor.name}.", root=None)
            return outer_tensor(scope, node, tensor)

        self._links = [link.mapped(outer) for link in self._links]
        self._controls[before:] = [control.mapped(outer) for control in self._controls[before:]]
        self._temporaries = {f"{name}." for name in self._temporaries}

    def _parsed(self, text: str, region: ControlFlowRegion) -> sympy.Basic:
        """Each element of an array in it is looked up."""
        nest, state = self, next(iter(region.states()))

        class Lookups(ast.NodeTransformer):
            def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
                return ast.Name(nest._looked_up(state, node), ast.Load())

        tree = Lookups().visit(ast.parse(text, mode="eval"))
        value = pystr_to_symbolic(ast.unparse(tree))
        types = [state.sdfg.symbols.get(symbol.name, dace.int64) for symbol in value.free_symbols]
        if (
            value.has(sympy.Float)
            or not all(map(is_integer, types))
            or symbols_of([value]).keys() & state.sdfg.arrays.keys()
        ):
            raise Unfusable(f"its body computes {text}, which is no integer")
        return substitute(value, self._values)

    def _looked_up(self, state: dace.SDFGState, element: ast.Subscript) -> str:
        name, places = ast.unparse(element.value), getattr(element.slice, "elts", [element.slice])
        desc = state.sdfg.arrays.get(name)
        if type(desc) is not data.Array or not (is_integer(desc.dtype) or desc.dtype == dace.bool_):
            raise Unfusable(f"its body depends on {name}, which is no array of integers")
        place = tuple(substitute(pystr_to_symbolic(ast.unparse(one)), self._values) for one in places)
        looked_up = {control.name for control in self._controls if control.array}
        if symbols_of(place).keys() & {*looked_up, *state.sdfg.arrays}:
            raise Unfusable("one index array is read through another")
        array = tensor_at(state, nodes.AccessNode(name), None, "an index")
        array = dataclasses.replace(array, indices=(None,) * len(place))
        self._controls.append(Control("lookup", f"mma_lookup_{len(self._controls)}", place, array))
        return self._controls[-1].name

    # ---- the chain

    def chain(self) -> Chain:
        results = [one for link in self._links for one in link.results if one.name not in self._temporaries]
        batch = {
            name: axis for name, axis in self._axes.items() if any(name in symbols_of(one.sizes) for one in results)
        }
        if not batch or len(self._controls) < 2:
            raise Unfusable("no loop steps through its results, or it is no nest")
        if any(
            symbols_of([axis.start, axis.last]).keys() & self._varying or axis.count == 1 for axis in batch.values()
        ):
            raise Unfusable("the loops over its results have no fixed range")
        if sum(not (axis.count.is_number or axis.count.is_Symbol) for axis in batch.values()) > 1 or any(
            axis.count.is_negative for axis in batch.values()
        ):
            raise Unfusable("more than one of its ranges may be empty")
        names = {name: f"over_{name}" for name in self._varying if name not in self._values}
        places = {name: position(own) for name, own in names.items()}
        for name, axis in self._axes.items():
            start, last = (substitute(end, places) for end in (axis.start, axis.last))
            steps = axis.step * places[name]
            places[name] = last - steps if axis.is_backwards and name not in batch else start + steps
        indices: dict[tuple, Control] = {}
        written = {result.name for result in results}

        def lifted(tensor: Tensor) -> Tensor:
            if tensor.name not in self._temporaries:
                tensor = (
                    self._over_batch(tensor, batch, names)
                    if tensor.name in written
                    else self._indexed(tensor, batch, names, indices)
                )
            if symbols_of(tensor.sizes).keys() & self._varying:
                raise Unfusable(f"it does not step through {tensor.name.rstrip('.')} evenly")
            return dataclasses.replace(tensor, late=tensor.name not in self._temporaries)

        links = tuple(link.mapped(lifted).with_programs(lambda one: one.substituted(places)) for link in self._links)
        if any(link.symbols.keys() & self._varying for link in links):
            raise Unfusable("a factor changes between iterations")
        controls = [
            dataclasses.replace(one, name=names.get(one.name, "")) for one in self._controls if one.name not in batch
        ]
        controls = [one.substituted(places) for one in (*controls, *indices.values())]
        chain = Chain(links, tuple(names[name] for name in batch), {}, frozenset(self._temporaries), tuple(controls))
        if any(may_overlap(result, one.array) for result in chain.outputs for one in controls if one.array):
            raise Unfusable("it writes an index array that it uses")
        check_temporaries(chain)
        check_independent(chain)
        return chain

    def _over_batch(self, tensor: Tensor, batch: dict[str, Axis], names: dict[str, str]) -> Tensor:
        """Every element loads and stores its results, whatever the guards say."""
        tensor = over_iterations(tensor, batch, names)
        if any(control.kind != "lookup" and control.name not in batch for control in self._controls):
            for (first, last, _), index, size in zip(tensor.ranges, tensor.indices, tensor.desc.shape, strict=True):
                margins = map(canonical, (first, exact(size) - 1 - last))
                if index in names.values() and not all(margin.is_number and margin >= 0 for margin in margins):
                    raise Unfusable(f"its loops may run past the ends of {tensor.name}")
        return tensor

    def _indexed(
        self, tensor: Tensor, batch: dict[str, Axis], names: dict[str, str], indices: dict[tuple, Control]
    ) -> Tensor:
        """Where a dimension is not simply one of the batch, a formula gives its index."""
        ranges, own = list(tensor.ranges), list(tensor.indices)
        for place, whole in enumerate(Tensor.of("", tensor.desc, ()).ranges):
            at, extent = ranges[place][0], whole[1] + 1
            if tensor.lengths[place] != 1 or symbols_of([at]).keys().isdisjoint(self._varying):
                continue
            axis = batch.get(str(at))
            if axis and (axis.start, axis.step) == (0, 1) and provably_equal(axis.count, extent):
                own[place] = names[str(at)]
            else:
                at = next((one for one in at.free_symbols if canonical(wrapped(one, extent)) == canonical(at)), at)
                control = Control("index", f"index_{len(indices)}", (at, extent))
                own[place] = indices.setdefault((canonical(at), canonical(extent)), control).name
            ranges[place] = whole
        return dataclasses.replace(tensor, ranges=tuple(ranges), indices=tuple(own))
