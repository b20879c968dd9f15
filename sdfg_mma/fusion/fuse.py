"""All of fusion, over a whole graph."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import dace
from dace import nodes
from dace.sdfg.state import LoopRegion

from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.batches import Batching, check_nothing_leaks
from sdfg_mma.fusion.bodies import chain_of_loop, chain_of_map
from sdfg_mma.fusion.contractions import Recognition
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.neighbours import fuse_neighbours
from sdfg_mma.fusion.scope import Scope
from sdfg_mma.fusion.states import join_states
from sdfg_mma.graph.uses import Uses
from sdfg_mma.nodes.headings import Heading
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.reading import is_product

Notes = dict[nodes.Node, list[str]]


def fuse(sdfg: dace.SDFG, batching: Callable[[Chain], Batching]) -> Notes:
    """In place. Returns why something stays apart from each product node, where it does."""
    fusion = _Fusion(batching)
    for graph in list(host_graphs(sdfg))[::-1]:
        fusion.run(graph)
    sdfg.reset_cfg_list()
    return fusion.notes


def host_graphs(sdfg: dace.SDFG) -> Iterator[dace.SDFG]:
    """A graph and those nested in it outside any map, less our own expansions."""
    yield sdfg
    for state in sdfg.states():
        for node in state.scope_children()[None]:
            if isinstance(node, nodes.NestedSDFG) and not _is_expansion(node):
                yield from host_graphs(node.sdfg)


def _is_expansion(node: nodes.NestedSDFG) -> bool:
    return bool(node.no_inline) and any(isinstance(one, Heading) for one, _ in node.sdfg.all_nodes_recursive())


class _Fusion:
    def __init__(self, batching: Callable[[Chain], Batching]) -> None:
        self.notes: Notes = collections.defaultdict(list)
        self._batching = batching
        self._free_symbols = functools.cache(lambda block: block.free_symbols)

    def run(self, sdfg: dace.SDFG) -> None:
        uses = Uses(sdfg)
        for state in sdfg.states():
            self._replace_maps(state, uses)
        loops = [region for region in sdfg.all_control_flow_regions() if isinstance(region, LoopRegion)]
        for loop in reversed(loops):
            self._replace_loop(loop, uses)
        join_states(sdfg, uses)
        for state in (state for state in sdfg.states() if any(map(is_product, state.nodes()))):
            fuse_neighbours(flow := Flow(Scope(state, uses)))
            for product, node in flow.commit().items():
                earlier = self.notes.pop(product.nodes[0], [])
                self.notes[node] = [*earlier, *product.refusals.values(), *_kept_temporaries(flow, product)]

    def _replace_maps(self, state: dace.SDFGState, uses: Uses) -> None:
        if not any(isinstance(node, nodes.MapEntry) for node in state.nodes()):
            return
        scope = Scope(state, uses)
        for entry in [node for node in scope.children if isinstance(node, nodes.MapEntry)]:
            products = _products_in(scope.contents(entry))
            try:
                if products:
                    inside = scope.inside(entry)
                    change = functools.partial(self._batching(chain_of_map(inside)).replace_map, inside)
                else:
                    change = functools.partial(Recognition.decide(scope, entry).apply)
            except MmaError as refusal:
                self._note(products, f"the map {entry.map.label} is not batched, since {refusal}")
            else:
                change()

    def _replace_loop(self, loop: LoopRegion, uses: Uses) -> None:
        if not (products := _products_in([node for state in loop.states() for node in state.nodes()])):
            return
        try:
            decision = self._batching(chain_of_loop(loop, uses))
            check_nothing_leaks(loop, self._free_symbols)
        except MmaError as refusal:
            return self._note(products, f"the loop over {loop.loop_variable} is not batched, since {refusal}")
        decision.replace_loop(loop, uses)

    def _note(self, products: list[nodes.Node], note: str) -> None:
        for node in products:
            self.notes[node].append(note)


def _products_in(contents: list[nodes.Node]) -> list[nodes.Node]:
    graphs = (node.sdfg for node in contents if isinstance(node, nodes.NestedSDFG))
    return list(filter(is_product, [*contents, *(node for graph in graphs for node, _ in graph.all_nodes_recursive())]))


def _kept_temporaries(flow: Flow, product: Any) -> Iterator[str]:
    for result in product.results:
        is_kept = len(product.results) > 1 and result is not product.results[0]
        is_elsewhere = not flow.graph.succ[result.access] and not flow.scope.uses.is_confined(
            result.name, [result.access]
        )
        if flow.uses.is_temporary(result.name) and (is_kept or is_elsewhere):
            yield f"{result.name} is written, since {'something else' if is_kept else 'another state'} reads it"
