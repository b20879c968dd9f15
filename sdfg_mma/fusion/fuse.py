"""All of fusion, over a whole graph."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dace
from dace import nodes
from dace.libraries import blas
from dace.sdfg.state import AbstractControlFlowRegion, LoopRegion

from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.association import reassociate
from sdfg_mma.fusion.attention import REFUSED, Attending
from sdfg_mma.fusion.batches import Batching, check_nothing_leaks
from sdfg_mma.fusion.bodies import chain_of_loop, chain_of_map
from sdfg_mma.fusion.chains import fuse_chains
from sdfg_mma.fusion.contractions import Recognition
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.lookalikes import lookalikes, looks_like_contraction, name_of
from sdfg_mma.fusion.loops import Lifting
from sdfg_mma.fusion.neighbours import fuse_statements
from sdfg_mma.fusion.placement import Placement
from sdfg_mma.fusion.relations import Uniting
from sdfg_mma.fusion.scalar_loops import is_triangular, map_scalar_loops
from sdfg_mma.fusion.scalars import demote_symbols
from sdfg_mma.fusion.scope import Scope
from sdfg_mma.fusion.small_nests import chain_of_loop_nest, chain_of_map_nest
from sdfg_mma.fusion.statements import ProductStatement, Statement, is_memcpy
from sdfg_mma.fusion.states import join_all, join_readers
from sdfg_mma.fusion.target import Target
from sdfg_mma.graph.uses import Uses
from sdfg_mma.nodes.headings import heading_of
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.fused import FusedMap, FusedProduct
from sdfg_mma.product.reading import is_product, read_nest

Notes = dict[Any, list[str]]


class PlainSum(NamedTuple):
    """What looks like a contraction, and is no product."""

    name: str
    reason: str


class Findings(NamedTuple):
    notes: Notes  # why something stays apart from each node or loop, where it does
    plain_sums: list[PlainSum]


def fuse(
    sdfg: dace.SDFG,
    batching: Callable[[Chain], Batching],
    target: Target | None = None,
    *,
    everything_moves: bool = False,
    reassociates: bool = False,
) -> Findings:
    """In place.

    `target` is None unless the products may choose their tilings. `everything_moves` if the graph is to be offloaded.
    """
    findings, suspects = Findings(collections.defaultdict(list), []), list(lookalikes(sdfg))
    verdicts: dict[Any, str | None] = {}
    attending = Attending(target.arch, target.constraints.precision) if target else None
    for graph in {one.state.sdfg for one in suspects} if everything_moves else ():
        demote_symbols(graph)  # also inside maps
    for graph in list(host_graphs(sdfg))[::-1]:
        _Fusion(graph, findings, verdicts, batching, target, attending, everything_moves, reassociates).run()
    sdfg.reset_cfg_list()
    for one in suspects:
        reasons = [verdicts[scope] for scope in one.scopes if scope in verdicts]
        is_fused_map = one.tasklet not in one.state.nx and all(isinstance(own, nodes.MapEntry) for own in one.scopes)
        if None not in reasons and not is_fused_map:
            reason = reasons[0] if reasons else "it lies in a kernel with other work"
            findings.plain_sums.append(PlainSum(name_of(one.tasklet.debuginfo), str(reason)))
    return Findings(findings.notes, list(dict.fromkeys(findings.plain_sums)))


def replace_reductions(sdfg: dace.SDFG, *, everything_moves: bool) -> Findings:
    """Each becomes a kernel of ours and stays alone, so that its bits are those that it has when it is fused."""
    for graph in host_graphs(sdfg):
        placement = Placement(uses := Uses(graph), everything_moves=everything_moves)
        for state in graph.states():
            if any(isinstance(node, nodes.LibraryNode) for node in state.nodes()):
                _commit(Flow(Scope(state, uses).general(), placement=placement, only_reductions=True))
    return Findings({}, [PlainSum(name_of(one.tasklet.debuginfo), "fuse is False") for one in lookalikes(sdfg)])


def _commit(flow: Flow) -> dict[Statement, Any]:
    for statement in flow.maps:
        statement.changed |= not is_memcpy(statement) and not any(isinstance(one, FusedMap) for one in statement.nodes)
    return flow.commit()


def host_graphs(sdfg: dace.SDFG) -> Iterator[dace.SDFG]:
    """A graph and those nested in it outside any map, less our own expansions."""
    yield sdfg
    for state in sdfg.states():
        for node in state.scope_children()[None]:
            if isinstance(node, nodes.NestedSDFG) and not _is_expansion(node):
                yield from host_graphs(node.sdfg)


def _is_expansion(node: nodes.NestedSDFG) -> bool:
    return bool(node.no_inline) and any(heading_of(one) for one, _ in node.sdfg.all_nodes_recursive())


class _Fusion:
    def __init__(
        self,
        sdfg: dace.SDFG,
        findings: Findings,
        verdicts: dict[Any, str | None],
        batching: Callable[[Chain], Batching],
        target: Target | None,
        attending: Attending | None,
        everything_moves: bool,
        reassociates: bool,
    ) -> None:
        """`verdicts` gets why each loop or map is no contraction, and None for one that is."""
        self._sdfg, self.notes, self._batching, self._target = sdfg, findings.notes, batching, target
        self._uniting, self._reassociates = Uniting(target) if target else None, reassociates
        self._plain_sums, self._verdicts = findings.plain_sums, verdicts
        self._attending, self._everything_moves = attending, everything_moves
        self._not_batched: Notes = collections.defaultdict(list)
        self._free_symbols = functools.cache(lambda block: block.free_symbols)

    def run(self) -> None:
        sdfg = self._sdfg
        if self._everything_moves:
            demote_symbols(sdfg)
        self._survey()
        self._recognize_loops(sdfg)
        if self._map_scalar_loops(is_triangular):  # before their inner loops become kernels
            self._survey()
        for state in sdfg.states():
            self._split_einsums(state)
            self._replace_maps(state)
        loops = [region for region in sdfg.all_control_flow_regions() if isinstance(region, LoopRegion)]
        for loop in reversed(loops):
            self._replace_loop(loop)
        if self._map_scalar_loops(lambda _: True):
            self._survey()
        # Orders between the states that are joined later could only keep a product's neighbours out of it.
        join_readers(sdfg, self._uses)
        done = [state for state in sdfg.states() if any(map(is_product, state.nodes()))]
        for state in done:
            self._fuse_state(state)
        for state in list(sdfg.states()):
            if state.nodes() and (join_all(state, self._uses, self._placement.holds) or state not in done):
                self._fuse_state(state)
        for state in sdfg.states():
            if self._recognize_fused_maps(state):
                self._fuse_state(state)
            products = list(filter(is_product, state.nodes()))
            if (
                products[1:] or any(isinstance(one, FusedProduct) and "contraction" in one.fused for one in products)
            ) and self._placement.holds(state):
                self._fuse_state(state, unites=True)

    def _recognize_loops(self, region: AbstractControlFlowRegion) -> None:
        """The outermost that it can."""
        for block in [one for one in region.nodes() if isinstance(one, AbstractControlFlowRegion)]:
            if not (isinstance(block, LoopRegion) and _multiplies(block) and self._recognize_loop(block)):
                self._recognize_loops(block)

    def _recognize_loop(self, loop: LoopRegion) -> bool:
        try:
            decision = Recognition.of_loop(loop, self._uses, self._placement)
            check_nothing_leaks(loop, self._free_symbols)
        except MmaError as refusal:
            self._verdicts[loop] = str(refusal)
            return self._chain_loop(loop)
        self._verdicts[loop] = None
        decision.summing(self._uniting).replace_loop(loop, self._uses)
        return True

    def _recognize_map(self, scope: Scope, entry: nodes.MapEntry) -> bool:
        try:
            decision = Recognition.of_map(scope, entry, self._placement)
        except MmaError as refusal:
            self._verdicts[entry] = str(refusal)
            return self._chain_map(scope, entry)
        self._verdicts[entry] = None
        decision.replace_node(scope, entry)
        return True

    def _chain_loop(self, loop: LoopRegion) -> bool:
        products = _products_in([node for state in loop.states() for node in state.nodes()])
        with contextlib.suppress(MmaError):
            check_nothing_leaks(loop, self._free_symbols)
            if products and (decision := self._batching(chain_of_loop_nest(loop, self._uses))).as_one_kernel:
                decision.replace_loop(loop, self._uses)
                return True
        return False

    def _chain_map(self, scope: Scope, entry: nodes.MapEntry) -> bool:
        """One that only steps through a batch is left to `_replace_maps`."""
        with contextlib.suppress(MmaError):
            if _products_in(scope.contents(entry)):
                decision = self._batching(chain_of_map_nest(scope, entry))
                if decision.as_one_kernel and decision.chain.controls:
                    decision.replace_map(scope.inside(entry))
                    return True
        return False

    def _split_einsums(self, state: dace.SDFGState) -> None:
        """Their pairs can then take in neighbours, and make chains."""
        for node in [one for one in state.nodes() if isinstance(one, blas.Einsum) and one.einsum_str.count(",") > 1]:
            with contextlib.suppress(MmaError):
                if state.entry_node(node) is None:
                    Recognition.of_einsum(scope := Scope(state, self._uses), node).replace_node(scope, node)

    def _recognize_fused_maps(self, state: dace.SDFGState) -> bool:
        """Only merging shows that a broadcast product is summed. Returns whether any was."""
        found = False
        for node in [one for one in state.nodes() if isinstance(one, FusedMap) and state.entry_node(one) is None]:
            if looks_like_contraction(read_nest(state, node)):
                try:
                    Recognition.of_fused_map(scope := Scope(state, self._uses), node).replace_node(scope, node)
                    found = True
                except MmaError as refusal:
                    self._plain_sums.append(PlainSum(name_of(node.debuginfo), str(refusal)))
        return found

    def _fuse_state(self, state: dace.SDFGState, *, unites: bool = False) -> None:
        """Products unite last, since they take in fewer neighbours after that."""
        flow = Flow(Scope(state, self._uses).general(), placement=self._placement)
        if self._attending and self._placement.holds(state):
            for product, reason in self._attending.fuse(flow, flow.may_merge).items():
                known = self._not_batched[product.nodes[0]]
                if not any(note.startswith(REFUSED) for note in known):
                    known.append(reason)
        fuse_statements(flow, self._target)
        if unites:
            self._unite(flow)
        for node, reason in flow.unread.items():
            self.notes[node] = [f"it is no kernel of ours, since {reason}"]
        for statement, node in _commit(flow).items():
            if isinstance(statement, ProductStatement):
                self._not_batched[node] = self._not_batched[statement.nodes[0]]
                self.notes[node] = [
                    *self._not_batched[node],
                    *statement.refusals.values(),
                    *_kept_temporaries(flow, statement),
                ]
            elif flow.may_merge(statement):
                self.notes[getattr(node, "dst", node)] = list(statement.refusals.values())

    def _unite(self, flow: Flow) -> None:
        while reassociate(flow, is_allowed=self._reassociates):
            pass
        fuse_chains(flow, self._is_one_kernel)
        if self._uniting:
            while self._uniting.fuse_results(flow):
                fuse_statements(flow, self._target)
            reassociate(flow, is_allowed=False)  # its offers have gone with the other reasons
            self._uniting.fuse_launches(flow)

    def _is_one_kernel(self, chain: Chain) -> bool:
        try:
            return self._batching(chain).as_one_kernel
        except MmaError:
            return False

    def _survey(self) -> None:
        self._uses = Uses(self._sdfg)
        self._placement = Placement(self._uses, everything_moves=self._everything_moves)

    def _map_scalar_loops(self, is_wanted: Callable[[LoopRegion], bool]) -> bool:
        return self._everything_moves and map_scalar_loops(self._sdfg, is_wanted)

    def _replace_maps(self, state: dace.SDFGState) -> None:
        if not any(isinstance(node, nodes.MapEntry) for node in state.nodes()):
            return
        scope = Scope(state, self._uses)
        change: Callable[[], object]
        for entry in [node for node in scope.children if isinstance(node, nodes.MapEntry)]:
            if self._recognize_map(scope, entry):
                continue
            products = _products_in(scope.contents(entry))
            try:
                if products:
                    inside = scope.inside(entry)
                    change = functools.partial(
                        self._batch(functools.partial(chain_of_map, inside), products).replace_map, inside
                    )
                elif _holds_array_operations(inside := scope.inside(entry)):
                    change = functools.partial(Lifting.of_map(inside, self._placement).replace_map, inside)
                else:
                    continue
            except MmaError as refusal:
                self._note(products, f"the map {entry.map.label} is not batched, since {refusal}")
            else:
                change()

    def _replace_loop(self, loop: LoopRegion) -> None:
        uses, products = self._uses, _products_in([node for state in loop.states() for node in state.nodes()])
        decision: Batching | Lifting
        try:
            if products:
                decision = self._batch(functools.partial(chain_of_loop, loop, uses), products)
            else:
                if isinstance(loop.start_block, dace.SDFGState):
                    join_all(loop.start_block, uses, self._placement.holds)
                decision = Lifting.of_loop(loop, uses, self._placement)
            check_nothing_leaks(loop, self._free_symbols)
        except MmaError as refusal:
            self._note(products, f"the loop over {loop.loop_variable} is not batched, since {refusal}")
            if loop.loop_variable and not products:
                self.notes[loop].append(f"the loop over {loop.loop_variable} is no map, since {refusal}")
        else:
            decision.replace_loop(loop, uses)

    def _batch(self, chain_of: Callable[..., Chain], products: list[nodes.Node]) -> Batching:
        if self._attending and products[1:] and self._everything_moves:
            with contextlib.suppress(MmaError):
                return Batching(chain_of(self._attending.links_of), as_one_kernel=False)
        return self._batching(chain_of())

    def _note(self, products: list[nodes.Node], note: str) -> None:
        for node in products:
            self.notes[node].append(note)
            self._not_batched[node].append(note)


def _multiplies(loop: LoopRegion) -> bool:
    contents = (node for state in loop.states() for node, _ in state.all_nodes_recursive())
    return any(is_product(one) or (isinstance(one, nodes.Tasklet) and "*" in one.code.as_string) for one in contents)


def _holds_array_operations(inside: Scope) -> bool:
    return any(isinstance(node, nodes.MapEntry | nodes.LibraryNode) for node in inside.children)


def _products_in(contents: list[nodes.Node]) -> list[nodes.Node]:
    graphs = (node.sdfg for node in contents if isinstance(node, nodes.NestedSDFG))
    return list(filter(is_product, [*contents, *(node for graph in graphs for node, _ in graph.all_nodes_recursive())]))


def _kept_temporaries(flow: Flow, product: ProductStatement) -> Iterator[str]:
    for result in product.work.whole_results:
        is_kept = len(product.results) > 1 and result is not product.results[0]
        is_elsewhere = not (flow.graph.succ[result.access] or flow.uses.is_confined(result.name, [result.access]))
        if flow.uses.is_temporary(result.name) and (is_kept or is_elsewhere):
            yield f"{result.name} is written, since {'something else' if is_kept else 'another state'} reads it"
