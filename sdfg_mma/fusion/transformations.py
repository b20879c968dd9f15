"""Each step of fusion as a DaCe transformation."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import dace
from dace import nodes, properties
from dace.sdfg import utils
from dace.sdfg.state import ControlFlowRegion, LoopRegion
from dace.transformation import transformation

from sdfg_mma.arch.gpus import GpuArch, get_arch
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.batches import Batching, check_chainable, check_nothing_leaks
from sdfg_mma.fusion.bodies import chain_of_loop, chain_of_map
from sdfg_mma.fusion.contractions import Recognition
from sdfg_mma.fusion.epilogues import fuse_epilogue
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.merging import try_merging
from sdfg_mma.fusion.placement import Placement
from sdfg_mma.fusion.prologues import fuse_prologue
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import ProductStatement
from sdfg_mma.graph.scopes import enclosing_maps
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.reading import is_product

Change = Callable[[], Any]


def arch_property(description: str) -> properties.Property:
    return properties.Property(
        dtype=object,
        default=None,
        allow_none=True,
        to_json=lambda arch: arch and get_arch(arch).to_json(),
        from_json=lambda text, context=None: text and GpuArch.from_json(text),
        desc=f"{description}; by default the present one, else sm_90",
    )


class _Step:
    """Decides without touching the graph, and gets back what changes it."""

    reason: str | None = None  # why the last `can_be_applied` said no

    @classmethod
    def expressions(cls) -> list[Any]:
        """Each step matches one node."""
        members = (member for kind in cls.__mro__ for member in vars(kind).values())
        return [utils.node_path_graph(next(one for one in members if isinstance(one, transformation.PatternNode)))]

    def decide(self, graph: Any) -> Change:
        raise NotImplementedError

    def can_be_applied(self, graph: Any, expr_index: int, sdfg: dace.SDFG, permissive: bool = False) -> bool:
        try:
            self.decide(graph)
            self.reason = None
        except MmaError as refusal:
            self.reason = str(refusal)
        return self.reason is None

    def apply(self, graph: Any, sdfg: dace.SDFG) -> Any:
        result = self.decide(graph)()
        sdfg.reset_cfg_list()
        return result

    def annotates_memlets(self) -> bool:
        return True


def _top_of(state: dace.SDFGState, node: nodes.Node) -> Scope:
    if enclosing_maps(state, node):
        raise Unfusable("it lies inside a map")
    return Scope(state, Uses(state.sdfg))


def fusing(state: dace.SDFGState, node: nodes.Node, *steps: Callable[[Flow, ProductStatement], bool]) -> Change:
    """The change returns the product's new node."""
    if not is_product(node):
        raise Unfusable("it is no product")
    flow = Flow(_top_of(state, node).general())
    if (product := next((one for one in flow.products if one.nodes == [node]), None)) is None:
        raise Unfusable("it cannot be read as a product of two operands, or has another implementation")
    if not any([step(flow, product) for step in steps]):
        raise Unfusable("; ".join(product.refusals.values()) or "it has no such neighbour in its state")
    return lambda: flow.commit()[product]


@transformation.explicit_cf_compatible
class FuseEpilogue(_Step, transformation.SingleStateTransformation):
    """Moves the elementwise maps and transposes that follow a product into it."""

    product = transformation.PatternNode(nodes.LibraryNode)

    def decide(self, graph: dace.SDFGState) -> Change:
        return fusing(graph, self.product, fuse_epilogue)


@transformation.explicit_cf_compatible
class FusePrologue(_Step, transformation.SingleStateTransformation):
    """Folds the transposes, factors and widenings of a product's operands into it."""

    product = transformation.PatternNode(nodes.LibraryNode)

    def decide(self, graph: dace.SDFGState) -> Change:
        return fusing(graph, self.product, fuse_prologue)


@transformation.explicit_cf_compatible
class FuseMaps(_Step, transformation.SingleStateTransformation):
    """Merges a map or a reduction that writes an array with one that reads it."""

    array = transformation.PatternNode(nodes.AccessNode)

    def decide(self, graph: dace.SDFGState) -> Change:
        scope = _top_of(graph, self.array).general()
        flow = Flow(scope, placement=Placement(scope.uses, everything_moves=True))
        readers = [one for one in flow.graph.succ.get(self.array, ()) if flow.may_merge(one)]
        writers = [one for one in flow.graph.pred.get(self.array, ()) if flow.may_merge(one)]
        if not any(try_merging(flow, *pair) for pair in itertools.product(writers, readers)):
            refusals = [refusal for reader in readers for refusal in reader.refusals.values()]
            raise Unfusable("; ".join(refusals) or "it does not lie between two maps or reductions")
        return flow.commit


@transformation.explicit_cf_compatible
class RecognizeContraction(_Step, transformation.SingleStateTransformation):
    """Replaces a map that adds up products of elements by a product node."""

    map_entry = transformation.PatternNode(nodes.MapEntry)

    def decide(self, graph: dace.SDFGState) -> Change:
        scope = _top_of(graph, self.map_entry)
        return functools.partial(Recognition.of_map(scope, self.map_entry).replace_node, scope, self.map_entry)


@properties.make_properties
@transformation.explicit_cf_compatible
class BatchMap(_Step, transformation.SingleStateTransformation):
    """Replaces a map over products by one batched product for each."""

    map_entry = transformation.PatternNode(nodes.MapEntry)

    def batching(self, chain: Chain) -> Batching:
        return Batching(chain, as_one_kernel=False)

    def decide(self, graph: dace.SDFGState) -> Change:
        scope = _top_of(graph, self.map_entry)
        inside = scope.inside(self.map_entry)
        return functools.partial(self.batching(chain_of_map(inside)).replace_map, inside)


@properties.make_properties
@transformation.explicit_cf_compatible
class FuseChain(BatchMap):
    """Replaces a map over small products by one node, which becomes one kernel."""

    arch = arch_property("The GPU whose shared memory the chain must fit")

    def batching(self, chain: Chain) -> Batching:
        check_chainable(chain, get_arch(self.arch), "full")
        return Batching(chain, as_one_kernel=True)


@transformation.explicit_cf_compatible
class BatchLoop(_Step, transformation.MultiStateTransformation):
    """Replaces a loop over products, whose iterations are independent, by one batched product for each."""

    loop = transformation.PatternNode(LoopRegion)

    def decide(self, graph: ControlFlowRegion) -> Change:
        loop, sdfg = self.loop, self.loop.sdfg
        if sdfg.parent is not None and enclosing_maps(sdfg.parent, sdfg.parent_nsdfg_node):
            raise Unfusable("it lies inside a map")
        decision = Batching(chain_of_loop(loop, uses := Uses(sdfg)), as_one_kernel=False)
        check_nothing_leaks(loop, lambda block: block.free_symbols)
        return functools.partial(decision.replace_loop, loop, uses)
