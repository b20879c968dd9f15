"""Finding f(A @ B) @ C where the middle is better never written: attention, and sums over a kernel function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import dace
import networkx as nx
from dace import nodes

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.attention_reading import AttentionReader, constant_program
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.prologues import fuse_prologue
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import MapStatement, ProductStatement, Statement
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.graph.scopes import is_view
from sdfg_mma.planning.attention import LARGEST_HEAD, has_staged_types, plan_attention
from sdfg_mma.product.attention import Axes, mixing_of, program_of
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import Step
from sdfg_mma.product.flattening import SHORTEST_SIDE
from sdfg_mma.product.fused import FusedAttention
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.views import Views

REFUSED = "it is no attention with the product after it"
_KEYS_PER_HEAD = 4  # from which the middle outweighs the operands


@dataclass(eq=False, kw_only=True)
class AttentionStatement(Statement):
    work: Contraction

    @property
    def sources(self) -> list[Tensor]:
        return list(self.work.sources.values())

    @property
    def results(self) -> list[Tensor]:
        return self.work.results

    def add_to(self, state: dace.SDFGState) -> nodes.Node:
        return FusedAttention.add(state, self.work)


@dataclass(frozen=True)
class Attending:
    arch: GpuArch
    precision: str

    def fuse(self, flow: Flow, may_move: Callable[[Any], bool]) -> dict[ProductStatement, str]:
        """Returns why each first product of a softmax stays apart from its second."""
        refusals: dict[ProductStatement, str] = {}
        for first in list(flow.products):
            for second, between in list(_pairs(flow, first)) if first in flow.graph else ():
                try:
                    if self._unite(flow, first, second, may_move):
                        break
                except MmaError as refusal:
                    if _is_softmax([step for one in between for step in one.program.steps]):
                        refusals.setdefault(first, f"{REFUSED}, since {refusal}")
        return refusals

    def links_of(self, scope: Scope, varying: set[str], picks: Any = ()) -> list[Contraction]:
        """Of a body that holds nothing but attentions, and the constants that have moved into them."""
        flow = Flow(scope.general(), varying)
        for reason in self.fuse(flow, lambda _: True).values():
            raise Unfusable(reason)
        links = [node.work for node in nx.topological_sort(flow.graph) if isinstance(node, AttentionStatement)]
        kept = {source.name for link in links for source in link.sources.values()}
        others = [
            node for node in (flow.graph if flow.graph else scope.children) if not isinstance(node, AttentionStatement)
        ]
        if picks or flow.unread_copies or not all(_is_idle(scope, node, kept) for node in others):
            raise Unfusable("its body holds more than an attention")
        return links

    def _unite(
        self, flow: Flow, first: ProductStatement, second: ProductStatement, may_move: Callable[[Any], bool]
    ) -> bool:
        if not _pays(AttentionReader(flow, first, second, may_move).attention()):
            return False
        for product in (first, second):
            fuse_prologue(flow, product, keeps_range=True)
        reader = AttentionReader(flow, first, second, may_move)
        work = reader.attention()
        plan_attention(self.arch, work, self.precision, Views(work.names))
        flow.unite(reader.members, AttentionStatement(label=first.label, nodes=[], work=work))
        return True


def _pairs(flow: Flow, first: ProductStatement) -> Iterator[tuple[ProductStatement, list[MapStatement]]]:
    """Each product that maps lead to from this one, with those maps."""
    if len(flow.products) < 2:
        return
    passable = nx.subgraph_view(
        flow.graph, filter_edge=lambda one, _: one is first or not isinstance(one, ProductStatement)
    )
    reached = sorted(nx.descendants(passable, first), key=flow.depth)
    between = [one for one in reached if isinstance(one, MapStatement)]
    if any(one.program.steps for one in between):
        yield from ((one, between) for one in reached if isinstance(one, ProductStatement))


def _is_softmax(steps: list[Step]) -> bool:
    return any("exp" in step.code for step in steps) and any(step.code == "sum" for step in steps)


def _pays(work: Contraction) -> bool:
    """The same lines may be a network's two layers. Those stay apart, unless their sizes are an attention's."""
    axes, program = Axes.of(work), program_of(work)
    needed = program.needed_for([mixing_of(program).source])
    middle = [step for step in program.steps if not needed.isdisjoint(step.outputs.values())]
    has_exp = any("exp" in step.code for step in middle)
    queries, keys = axes.size(axes.query), axes.size(axes.key)
    is_softmax = any(step.code == "sum" and _is_exponential(program.steps, step.source) for step in program.reductions)
    is_long = not keys.is_number or keys >= SHORTEST_SIDE
    is_square = provably_equal(queries, keys) and not any(provably_equal(head, keys) for head in axes.heads)
    if any(head.is_number and not 0 < head <= LARGEST_HEAD for head in axes.heads):
        raise Unfusable(f"a head has more than {LARGEST_HEAD} elements, or none")
    if is_softmax or (is_long and has_exp and axes.query and not axes.column):
        return True
    if not (is_long and axes.query and any(step.label != "convert" and step.inputs for step in middle)):
        return False
    if is_square or not all(head.is_number for head in axes.heads):
        return is_square
    is_batched = bool(set(axes.batch) & set(work.b.own_indices))
    is_wide = not keys.is_number or keys >= _KEYS_PER_HEAD * max(axes.heads) or (is_batched and keys > max(axes.heads))
    return bool(is_wide and has_staged_types(work) and (axes.column or has_exp))


def _is_exponential(steps: tuple[Step, ...], value: int) -> bool:
    """But for conversions and masks."""
    for step in (one for one in steps if value in one.outputs.values()):
        passes_on = len(step.inputs) == 1 or " if " in step.code or ("*" in step.code and "/" not in step.code)
        return "exp" in step.code or (passes_on and any(_is_exponential(steps, own) for own in step.inputs.values()))
    return False


def _is_idle(scope: Scope, node: Any, kept: set[str]) -> bool:
    """An access node, or a tasklet that sets a constant which is no longer read."""
    if not isinstance(node, nodes.Tasklet):
        return isinstance(node, nodes.AccessNode) and not (is_view(scope.state, node) and node in scope.children)
    results = [scope.tensor_on(edge) for edge in scope.state.out_edges(node) if edge.data.data]
    states = (state for result in results for state in scope.uses.accesses[result.name].values())
    is_local = all(state.parent_graph is scope.state.parent_graph for state in states)
    return is_local and all(
        one.is_by_value and one.name not in kept and constant_program(scope, one) for one in results
    )
