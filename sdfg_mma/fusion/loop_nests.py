"""Reading any nest of loops and maps as assignments over all its passes. Nothing here changes the graph."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import dace
import networkx as nx
import sympy
from dace import data, nodes
from dace.libraries.linalg import TensorTranspose, Transpose
from dace.libraries.standard import Broadcast, MergeLibraryNode, Reduce
from dace.sdfg.state import ControlFlowRegion, LoopRegion
from dace.symbolic import pystr_to_symbolic

from sdfg_mma.fusion.assignments import Assignment, of_product, of_statement, simplified
from sdfg_mma.fusion.bodies import axes_of_loop, outer_tensor
from sdfg_mma.fusion.maps import read_map, read_tasklet
from sdfg_mma.fusion.polynomials import is_temporary
from sdfg_mma.fusion.reading import is_copy, without_unit_indices
from sdfg_mma.fusion.reductions import read_reduce
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import read_broadcasting, read_copy, read_transpose
from sdfg_mma.fusion.sweeps import over_all_passes, substituted
from sdfg_mma.graph.extents import exact, substitute
from sdfg_mma.graph.uses import Uses
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.reading import is_ours, is_product, read_contraction
from sdfg_mma.product.temporaries import widening_of
from sdfg_mma.product.tensor import Tensor


class NestReader:
    def __init__(self, is_movable: Callable[[nodes.Node], bool] = lambda _: True) -> None:
        self._is_movable = is_movable
        self.names: Iterator[str] = (f"n{number}" for number in itertools.count())
        self._widened: dict[tuple[dace.SDFG, str], dace.typeclass] = {}

    def loop(self, loop: LoopRegion, uses: Uses) -> list[Assignment]:
        ((name, axis),) = axes_of_loop(loop, uses).items()
        accesses = {access for state in loop.states() for access in state.data_nodes()}

        def is_local(own: str) -> bool:
            return uses.is_confined(own, accesses) or _is_dead_outside(own, loop, uses)

        return over_all_passes(self._with_temporaries(self._region(loop, uses), uses, is_local), name, axis, self.names)

    def map(self, scope: Scope, entry: nodes.MapEntry) -> list[Assignment]:
        inside = scope.inside(entry)
        if not all(map(self._is_movable, inside.entries)):
            raise Unfusable("it has a schedule or instrumentation of its own")
        if is_flat(inside):
            statement = read_map(scope, entry)
            if not any(result.affine and statement.sums for result in statement.results):
                return self._checked(of_statement(statement, self.names))
        own = {access.data for access in inside.children if isinstance(access, nodes.AccessNode)}
        body = self._with_temporaries(
            self._scope(inside), scope.uses, lambda name: scope.uses.is_confined(name, inside.nodes)
        )
        if kept := own & {one.result.name for one in body}:
            raise Unfusable(f"its body keeps {min(kept)} between steps")
        for name, axis in reversed(inside.axes.items()):
            body = over_all_passes(body, name, axis, self.names)
        return body

    def _region(self, region: ControlFlowRegion, uses: Uses) -> list[Assignment]:
        if any(region.out_degree(block) > 1 for block in region.nodes()) or not nx.is_directed_acyclic_graph(region.nx):
            raise Unfusable("its body branches")
        found, values = [], dict[str, sympy.Expr]()
        assigned = {name for edge in region.edges() for name in edge.data.assignments}
        for block in nx.topological_sort(region.nx):
            if isinstance(block, LoopRegion):
                own = self.loop(block, uses)
            elif isinstance(block, dace.SDFGState):
                own = self._scope(Scope(block, uses, is_body=True).general())
            else:
                raise Unfusable("its body branches")
            if (assigned - values.keys()) & block.free_symbols:
                raise Unfusable("a symbol carries over from one pass to the next")
            found += [substituted(one, values) for one in own] if values else own
            for edge in (edge.data for edge in region.out_edges(block)):
                if (
                    edge.read_symbols() & (uses.sdfg.arrays.keys() | assigned - values.keys())
                    or not edge.is_unconditional()
                ):
                    raise Unfusable("its body reads an index from an array, or from an earlier pass")
                values |= {name: substitute(pystr_to_symbolic(text), values) for name, text in edge.assignments.items()}
        return found

    def _scope(self, scope: Scope) -> list[Assignment]:
        state, found = scope.state, list[Assignment]()
        for node in (
            one for one in nx.topological_sort(state.nx) if one in scope.children or one in scope.entries[-1:]
        ):
            scope.widened |= {name: dtype for (graph, name), dtype in self._widened.items() if graph is state.sdfg}
            if not self._is_movable(node):
                raise Unfusable(f"{node.label} has a schedule or instrumentation of its own")
            if node in scope.children and not isinstance(node, nodes.AccessNode | nodes.ExitNode):
                found += self._node(scope, node)
            for edge in (edge for edge in state.out_edges(node) if is_copy(scope, edge)):
                found += of_statement(read_copy(scope, edge), self.names)
        return self._checked(found)

    def _node(self, scope: Scope, node: nodes.Node) -> list[Assignment]:
        if isinstance(node, nodes.MapEntry):
            return self.map(scope, node)
        if isinstance(node, nodes.NestedSDFG):
            return self._nested(scope, node)
        if is_product(node) and is_ours(node):
            return [self._product(scope, node)]
        readers: dict[Any, Any] = {
            nodes.Tasklet: read_tasklet,
            Reduce: read_reduce,
            Transpose | TensorTranspose: read_transpose,
            MergeLibraryNode | Broadcast: read_broadcasting,
        }
        if (read := next((read for kind, read in readers.items() if isinstance(node, kind)), None)) is None:
            raise Unfusable(f"its body holds {node.label}")
        return of_statement(read(scope, node), self.names)

    def _product(self, scope: Scope, node: nodes.LibraryNode) -> Assignment:
        work = without_unit_indices(read_contraction(scope.state, node, scope.declared))
        if work.addend is None and (widening := widening_of(scope.state, node, Arithmetic.of(work).sums, scope.uses)):
            self._widened |= {(scope.state.sdfg, name): widening.wide for name in widening.carriers}
            scope.widened |= dict.fromkeys(widening.carriers, widening.wide)
        return of_product(work.mapped(lambda one: scope.past_views(scope.checked(one), reshapes=True)), self.names)

    def _nested(self, scope: Scope, node: nodes.NestedSDFG) -> list[Assignment]:
        uses, mapping = Uses(node.sdfg), {name: exact(value) for name, value in node.symbol_mapping.items()}
        body = self._with_temporaries(self._region(node.sdfg, uses), uses, uses.is_temporary)
        added_to = {edge.src_conn for edge in scope.state.out_edges(node) if edge.data.wcr}
        if any(one.result.name in added_to and not one.adds for one in body):
            raise Unfusable("its body overwrites what it is said to add to")

        def outer(tensor: Tensor) -> Tensor:
            if is_temporary(tensor):
                shape = [substitute(extent, mapping) for extent in tensor.desc.shape]
                return dataclasses.replace(tensor, desc=data.Array(tensor.dtype, shape, transient=True))
            return scope.past_views(outer_tensor(scope, node, tensor), reshapes=True)

        return [(own := substituted(one, mapping)).with_program(own.program.mapped(outer)) for one in body]

    def _checked(self, assignments: list[Assignment]) -> list[Assignment]:
        for tensor in (tensor for one in assignments for tensor in one.program.operands.values()):
            if isinstance(tensor.desc, data.View | data.Reference):
                raise Unfusable(f"it goes through the view {tensor.name}")
        return assignments

    def _with_temporaries(
        self, body: list[Assignment], uses: Uses, is_local: Callable[[str], bool]
    ) -> list[Assignment]:
        """Containers that each pass fills before it reads them, and that nothing else sees, become temporaries."""
        names: dict[str, str | None] = {}
        for one in body:
            names = dict.fromkeys(source.name for source in one.sources) | names
            if (name := one.result.name) not in names and not is_temporary(one.result):
                is_new = not (one.adds or one.bound) and _is_whole(one.result) and is_local(name)
                names[name] = f"{name}_{next(self.names)}." if is_new else None

        def private(tensor: Tensor) -> Tensor:
            if (name := names.get(tensor.name)) is None:
                return tensor
            desc = data.Array(tensor.dtype, tensor.desc.shape, transient=True)
            return dataclasses.replace(tensor, name=name, desc=desc, access=None, root=None)

        return simplified([one.with_program(one.program.mapped(private)) for one in body], self.names)

    def check_types(self, assignments: list[Assignment]) -> None:
        """Only a temporary of ours can be widened."""
        for one in assignments:
            if one.result.root in self._widened:
                raise Unfusable(f"{one.result.name} outlives it in a wider type")


def is_flat(inside: Scope) -> bool:
    """Whether a map holds nothing but tasklets and what lies between them."""
    return all(isinstance(node, nodes.Tasklet | nodes.AccessNode) for node in inside.children)


def _is_whole(tensor: Tensor) -> bool:
    is_dense = isinstance(tensor.desc, data.Scalar) or tensor.desc.is_packed_c_strides()
    return is_dense and not tensor.has_gaps and tensor.covers_the_same(Tensor.of(tensor.name, tensor.desc, ()))


def _is_dead_outside(name: str, loop: LoopRegion, uses: Uses) -> bool:
    """Whether a scalar is set anew before each read outside the loop, as when two nests both sum in `s`."""
    if not uses.is_temporary(name) or uses.sdfg.arrays[name].total_size != 1:
        return False
    own, readers, writers = set(loop.states()), set[dace.SDFGState](), set[dace.SDFGState]()
    for access, state in uses.accesses[name].items():
        edges = [edge.data for edge in state.in_edges(access) if edge.data.data]
        is_set = edges and not any(memlet.wcr or memlet.dynamic for memlet in edges)
        (writers if is_set else readers).add(state)
    return all(_follows(state, writers, own) for state in readers - own)


def _follows(block: Any, writers: Collection[dace.SDFGState], without: set[dace.SDFGState]) -> bool:
    """Whether one of the writers always runs before a block, and none of the other states in between."""
    while isinstance(region := block.parent_graph, ControlFlowRegion) and region.in_degree(block) <= 1:
        (block,) = region.predecessors(block) or [region]
        if not without.isdisjoint([block] if isinstance(block, dace.SDFGState) else block.states()):
            return False
        if block in writers:
            return True
    return False
