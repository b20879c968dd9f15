"""Reading the body of a map or a loop as a sequence of products, over all its iterations at once."""

import dataclasses
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import dace
import networkx as nx
import sympy
from dace import data, nodes
from dace.sdfg.state import ControlFlowRegion, LoopRegion
from dace.symbolic import pystr_to_symbolic

from sdfg_mma.arch.types import is_integer
from sdfg_mma.codegen.guards import is_guard_of, wrapped
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.groups import Grouping, RowSlice
from sdfg_mma.fusion.merging import try_merging
from sdfg_mma.fusion.neighbours import fuse_neighbours
from sdfg_mma.fusion.operands import compute_operands
from sdfg_mma.fusion.scope import Axis, Scope, Unfusable, over_iterations
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.fusion.straightening import straightened_graph, straightened_loop
from sdfg_mma.graph.extents import canonical, exact, forwards, provably_equal, substitute, symbols_of
from sdfg_mma.graph.scopes import is_view
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import Contraction, is_result
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.reading import tensor_at
from sdfg_mma.product.tensor import Tensor

Links = Callable[[Scope, set[str], Collection[str]], list[Contraction]]  # as `links_of`


@dataclass
class _Body:
    """One iteration."""

    links: list[Contraction] = field(default_factory=list)
    picks: dict[str, Tensor] = field(default_factory=dict)  # symbols that are read from an array
    temporaries: set[str] = field(default_factory=set)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "_Body":
        picks = {name: change(tensor) for name, tensor in self.picks.items()}
        return _Body([link.mapped(change) for link in self.links], picks, self.temporaries)

    def substituted(self, values: dict[str, Any]) -> "_Body":
        picks = {name: tensor.substituted(values) for name, tensor in self.picks.items()}
        return _Body([link.substituted(values) for link in self.links], picks, self.temporaries)


def chain_of_map(inside: Scope, read: Links | None = None) -> Chain:
    first, *others = inside.children
    if isinstance(first, nodes.NestedSDFG) and not others:
        body = _read_nested(inside, first, read or links_of)
    else:
        body = _Body((read or links_of)(inside, set(inside.axes), ()))
        body.temporaries = _confined(body, inside.uses, inside.children)
    return _over_iterations(body, inside.axes)


def chain_of_loop(loop: LoopRegion, uses: Uses, read: Links | None = None) -> Chain:
    axes, body = axes_of_loop(loop, uses), straightened_loop(loop)
    return _over_iterations(
        _read_region(body, uses if body is loop else Uses(body.sdfg), set(axes), read or links_of), axes
    )


def axes_of_loop(loop: LoopRegion, uses: Uses) -> dict[str, Axis]:
    from dace.transformation.passes.analysis import loop_analysis  # slow to import

    bounds = (
        loop_analysis.get_init_assignment(loop),
        loop_analysis.get_loop_end(loop),
        loop_analysis.get_loop_stride(loop),
    )
    statements = [loop_analysis.get_assignments(one) for one in (loop.init_statement, loop.update_statement)]
    if None in bounds or loop.inverted or any(list(one) != [loop.loop_variable] for one in statements):
        raise Unfusable("it is no plain counting loop")
    start, last, step = map(exact, bounds)
    if not step.is_Integer or (step > 0) != ("<" in loop.loop_condition.as_string):
        raise Unfusable("it is no plain counting loop")
    if is_backwards := bool(step < 0):
        start, last, step = forwards(start, last, step)
    dtype = uses.sdfg.symbols.get(loop.loop_variable, dace.int64)
    axes = {loop.loop_variable: Axis(start, last, step, dtype, is_backwards)}
    changing = {loop.loop_variable, *(name for edge in loop.edges() for name in edge.data.assignments)}
    if any(
        name in changing or (name in uses.sdfg.arrays and uses.is_written(name)) for name in symbols_of([start, last])
    ):
        raise Unfusable("its range is not fixed")
    return axes


def links_of(scope: Scope, varying: set[str], picks: Collection[str] = ()) -> list[Contraction]:
    """Nothing but products may be left of the scope once they have taken in their neighbours."""
    flow = Flow(scope, varying)
    fuse_neighbours(flow)
    for consumer in sorted((one for one in flow.graph if isinstance(one, MapStatement)), key=flow.depth):
        for producer in filter(None, [flow.producer_of(source, consumer) for source in consumer.sources]):
            if producer in flow.graph:
                try_merging(flow, producer, consumer)
    for product in flow.products:
        compute_operands(flow, product)
    refusals = [refusal for product in flow.products for refusal in product.refusals.values()]
    for node in flow.graph if flow.products else scope.children:
        if is_guard_of(node, picks):  # a chain checks what it picks
            continue
        if not isinstance(node, ProductStatement | nodes.AccessNode) or not flow.products:
            raise Unfusable(f"its body holds more than products ({(refusals or [node.label])[0]})")
        if is_view(scope.state, node) and node in scope.children:
            raise Unfusable(f"its body reshapes {node.label}")
    if flow.unread_copies:
        raise Unfusable("its body holds a copy that adds or reshapes")
    return [node.work for node in nx.topological_sort(flow.graph) if isinstance(node, ProductStatement)]


def _confined(body: _Body, uses: Uses, accesses: Any) -> set[str]:
    return {result.name for link in body.links for result in link.results if uses.is_confined(result.name, accesses)}


def _read_region(
    region: ControlFlowRegion, uses: Uses, varying: set[str], read: Links, arguments: dict[str, str] | None = None
) -> _Body:
    """States that follow each other, and the assignments between them."""
    body, values, block, accesses = _Body(), dict[str, sympy.Expr](), region.start_block, set()
    assigned = [name for edge in region.edges() for name in edge.data.assignments]
    if len(set(assigned) - varying) < len(assigned) or not nx.is_directed_acyclic_graph(region.nx):
        raise Unfusable("its body changes a symbol twice")
    while True:
        edges = region.out_edges(block)
        if not isinstance(block, dace.SDFGState) or len(edges) > 1 or not all(e.data.is_unconditional() for e in edges):
            raise Unfusable("its body branches or loops")
        links = read(Scope(block, uses, is_body=True, arguments=arguments), varying | set(assigned), body.picks)
        body.links += [link.substituted(values) for link in links]
        accesses |= set(block.data_nodes())
        pending = set(assigned) - values.keys() - body.picks.keys()
        reads = {name for edge in edges for name in edge.data.read_symbols()}
        if pending & (reads | {name for link in links for name in link.symbols}):
            raise Unfusable("a symbol carries over from one iteration to the next")
        if not edges:
            break
        for name, text in edges[0].data.assignments.items():
            if set(uses.sdfg.arrays) & reads:
                body.picks[name] = _picked(block, text).substituted(values)
            else:
                values[name] = substitute(pystr_to_symbolic(text), values)
        block = edges[0].dst
    body.temporaries = _confined(body, uses, accesses)
    return body


def _picked(state: dace.SDFGState, text: str) -> Tensor:
    """The element of an integer array that an assignment reads."""
    name = text.partition("[")[0]
    desc = state.sdfg.arrays.get(name)
    if type(desc) is not data.Array or not is_integer(desc.dtype) or text.count("[") != 1 or not text.endswith("]"):
        raise Unfusable(f"its body computes an index as {text}")
    tensor = tensor_at(state, nodes.AccessNode(name), dace.Memlet(text).subset, "an index")
    return dataclasses.replace(tensor, indices=(None,) * len(tensor.ranges))


def _read_nested(inside: Scope, node: nodes.NestedSDFG, read: Links) -> _Body:
    """In the outer graph's names."""
    state, mapping = inside.state, {name: exact(value) for name, value in node.symbol_mapping.items()}
    varying = {name for name, value in mapping.items() if symbols_of([value]).keys() & inside.axes.keys()}
    graph = straightened_graph(node)
    edges = {edge.dst_conn: edge for edge in state.in_edges(node)} | {e.src_conn: e for e in state.out_edges(node)}
    scalars = {inner: inside.argument_for(edge.data.data) for inner, edge in edges.items() if inner}
    arguments = {inner: name for inner, name in scalars.items() if name and name not in graph.symbols}
    body = _read_region(graph, Uses(graph), varying, read, arguments).substituted(mapping)
    if body.picks.keys() & inside.declared.keys():
        raise Unfusable("its body hides a symbol")

    def outer(tensor: Tensor) -> Tensor:
        if tensor.name in body.temporaries:
            return dataclasses.replace(tensor, name=f"{tensor.name}.", root=(graph, tensor.name))
        if (whole := outer_tensor(inside, node, tensor)).access in inside.children:
            raise Unfusable(f"its body sees {whole.name} in another shape")
        return whole

    return dataclasses.replace(body.mapped(outer), temporaries={f"{name}." for name in body.temporaries})


def outer_tensor(scope: Scope, node: nodes.NestedSDFG, tensor: Tensor) -> Tensor:
    """A nested graph's tensor, whose sizes are in the outer symbols already, in the container that was passed in."""
    if (edge := next(iter(scope.state.edges_by_connector(node, tensor.name)), None)) is None:
        raise Unfusable(f"its body keeps {tensor.name} between iterations")
    whole, mapping = scope.tensor_on(edge), {name: exact(value) for name, value in node.symbol_mapping.items()}
    sizes = zip((*tensor.desc.shape, *tensor.desc.strides), (*whole.desc.shape, *whole.desc.strides), strict=False)
    alike = len(tensor.ranges) == len(whole.ranges) and all(provably_equal(substitute(a, mapping), b) for a, b in sizes)
    if not alike or tensor.dtype != whole.dtype:
        raise Unfusable(f"its body sees {whole.name} in another shape")
    return dataclasses.replace(
        whole, ranges=tensor.ranges, indices=tensor.indices, affine=tensor.affine, late=tensor.late
    )


def _over_iterations(body: _Body, axes: dict[str, Axis]) -> Chain:
    if (rows := RowSlice.find(body.links, body.picks)) is None:
        check_independent(chain := _lifted(body, axes))
        return chain
    grouping = Grouping(rows, body.links, body.picks, body.temporaries, axes)
    row_indices = [grouping.row_index(link) for link in body.links]
    whole = dataclasses.replace(body.mapped(grouping.with_all_rows), picks={})
    if any(link.symbols.keys() & body.picks.keys() for link in whole.links):
        raise Unfusable("it uses a group's bounds for more than its slice")
    chain = _lifted(whole, axes)
    links = grouping.grouped(chain.links, row_indices, *chain.batch_indices)
    return dataclasses.replace(chain, links=tuple(links), batch_indices=())


def _lifted(body: _Body, axes: dict[str, Axis]) -> Chain:
    """Each axis becomes an index of the batch."""
    taken = {index for link in body.links for index in link.extents}
    indices = {name: dace.utils.find_new_name(name, taken) for name, axis in axes.items() if axis.count != 1}
    if any(axis.count.is_number and axis.count < 1 for axis in axes.values()):
        raise Unfusable("it never runs")
    picked = {name: f"picked_{name}" for name in body.picks}
    changing, lengths = {*axes, *picked}, dict[str, Any]()
    if not body.links or (len(indices) > 1 and not all(axes[name].start.is_zero for name in indices)):
        raise Unfusable("it holds no product, or more than one of its ranges may be empty")

    def lifted(tensor: Tensor) -> Tensor:
        if tensor.name in body.temporaries:
            if symbols_of(tensor.sizes).keys() & changing:
                raise Unfusable(f"the size of {tensor.name.rstrip('.')} changes between iterations")
            return tensor
        tensor = over_iterations(tensor, axes, indices)
        for axis, (start, _, _) in enumerate(tensor.ranges):
            name = next((name for name in picked if _is_picked(start, name, tensor.desc.shape[axis])), None)
            if name and tensor.lengths[axis] == 1:
                if not provably_equal(lengths.setdefault(name, tensor.desc.shape[axis]), tensor.desc.shape[axis]):
                    raise Unfusable("one index picks from arrays of different lengths")
                whole, own = Tensor.of("", tensor.desc, ()).ranges[axis], list(tensor.indices)
                own[axis], ranges = picked[name], (*tensor.ranges[:axis], whole, *tensor.ranges[axis + 1 :])
                tensor = dataclasses.replace(tensor, ranges=ranges, indices=tuple(own))
        if symbols_of(tensor.sizes).keys() & changing:
            raise Unfusable(f"it does not step through {tensor.name} evenly")
        return dataclasses.replace(tensor, late=True)  # other iterations have written before

    places = {
        name: axis.start + axis.step * (position(indices[name]) if name in indices else 0)
        for name, axis in axes.items()
    }
    lifted_body, links = body.mapped(lifted), []
    for link in lifted_body.links:
        links.append(link := link.with_programs(lambda program: program.substituted(places)))
        if link.symbols.keys() & changing:
            raise Unfusable("a factor changes between iterations")
    picks = {picked[name]: tensor for name, tensor in lifted_body.picks.items()}
    if any(index in picks for tensor in picks.values() for index in tensor.indices):
        raise Unfusable("one index array is read through another")
    chain = Chain(tuple(links), tuple(indices.values()), picks, frozenset(body.temporaries))
    if not chain.outputs:
        raise Unfusable("it has no result")
    check_temporaries(chain)
    return chain


def _is_picked(start: sympy.Expr, name: str, extent: Any) -> bool:
    return canonical(start) in (canonical(name), canonical(wrapped(dace.symbol(name), exact(extent))))


def check_temporaries(chain: Chain) -> None:
    """Each is used as a whole, and written before it is read."""
    written: dict[str, tuple] = {}
    for link in chain.links:
        for role, tensor in sorted(link.tensors.items(), key=lambda entry: is_result(entry[0])):
            if tensor.name in chain.temporaries:
                if is_result(role):
                    written.setdefault(tensor.name, tensor.canonical_ranges)
                if written.get(tensor.name) != tensor.canonical_ranges:
                    raise Unfusable(f"it uses {tensor.name.rstrip('.')} in parts, or from an earlier iteration")


def check_independent(chain: Chain) -> None:
    """Whatever touches a result does so in the one iteration that writes it."""
    tensors = [*chain.picks.values(), *(tensor for link in chain.links for tensor in link.tensors.values())]
    outer = [tensor for tensor in tensors if tensor.name not in chain.temporaries]
    if any(may_overlap(*pair) for pair in itertools.product(chain.outputs, chain.picks.values())):
        raise Unfusable("it writes an index array that it uses")
    for result, other in itertools.product(chain.outputs, outer):
        if other is result or may_overlap(result, other):
            along = zip(result.indices, other.indices, result.canonical_ranges, other.canonical_ranges, strict=False)
            in_step = {own for own, theirs, one, two in along if own == theirs and one == two}
            if other.name != result.name or not in_step >= set(chain.batch_indices):
                raise Unfusable(f"its iterations may meet in {result.name}")
