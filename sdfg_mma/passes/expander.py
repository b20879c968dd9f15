"""DaCe's own two ways to an expansion: a transformation, and the implementation name "MMA"."""

import contextlib
from typing import Any, ClassVar

import dace
import dace.library
from dace import nodes, properties
from dace.libraries import blas
from dace.libraries.blas.nodes.matmul import MatMul, SpecializeMatMul
from dace.libraries.linalg import Transpose
from dace.sdfg import utils
from dace.transformation import transformation

from sdfg_mma.arch.gpus import ArchLike
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.epilogues import fuse_epilogue
from sdfg_mma.fusion.prologues import fuse_prologue
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.transformations import arch_property, fusing
from sdfg_mma.graph.scopes import enclosing_nodes
from sdfg_mma.nodes import FusedMap, Synchronize
from sdfg_mma.passes.decisions import Decision, decide
from sdfg_mma.passes.offload import is_on_gpu
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase
from sdfg_mma.passes.replacing import ExpansionContext
from sdfg_mma.product.fused import IMPLEMENTATION
from sdfg_mma.product.reading import PRODUCT_NODES, is_product


def _hint_property(description: str) -> properties.Property:
    return properties.ListProperty(element_type=int, default=None, allow_none=True, desc=description)


@properties.make_properties
@transformation.explicit_cf_compatible
class GpuMmaExpander(transformation.SingleStateTransformation):
    """Expands a product node into tensor-core blocks. Takes the options of `optimize`."""

    product = transformation.PatternNode(nodes.LibraryNode)

    arch = arch_property("The GPU to expand for")
    tiling = properties.Property(
        dtype=MmaTiling,
        default=None,
        allow_none=True,
        to_json=lambda tiling: tiling and tiling.to_json(),
        from_json=lambda text, context=None: text and MmaTiling.from_json(text),
        desc="The tiling to use; by default one is chosen",
    )
    block_size_hint = _hint_property("m, n and k of the instruction")
    wave_tile_hint = _hint_property("Instructions per wave, in m and n")
    k_block_multiple = properties.Property(dtype=int, default=1, desc="Pads the K-block loop to a multiple of this")
    precision = properties.Property(dtype=str, default="full", desc='"full" or "fast"')
    fuse = properties.Property(dtype=bool, default=True, desc="Whether its neighbours on the GPU move into the product")
    strict = properties.Property(dtype=bool, default=False, desc="Whether a product must reach the tensor cores")
    reassociate = properties.Property(dtype=bool, default=False, desc="As in `optimize`; one product has no order")
    float32_method = properties.Property(dtype=str, default="auto", desc='"auto", "native" or "int8"')
    float64_method = properties.Property(dtype=str, default="auto", desc='"auto", "native" or "int8"')
    workspace_limit = properties.Property(dtype=int, default=Options.workspace_limit, desc="In bytes, for residues")

    reason: str | None = None  # why the last `can_be_applied` said no

    def __init__(self, arch: ArchLike = None, **options: Any) -> None:
        super().__init__()
        if arch is not None or options:
            parsed = Options.parse(arch, **options)
            for name in Options.names():
                setattr(self, name, getattr(parsed, name))

    @classmethod
    def expressions(cls) -> list[Any]:
        return [utils.node_path_graph(cls.product)]

    def matches_possible_mma_pattern(self, state: dace.SDFGState, node: nodes.LibraryNode) -> bool:
        """Whether to consider a node at all. Subclasses narrow the choice by overriding this."""
        return is_product(node)

    def why_not(self, state: dace.SDFGState, node: nodes.LibraryNode) -> str | None:
        """Why this node cannot be expanded, and what to do about it; None if it can."""
        if not self.matches_possible_mma_pattern(state, node):
            return f"{node.label}: {type(self).__name__}.matches_possible_mma_pattern passes it over."
        try:
            decide(state, node, self._options())
        except MmaError as refusal:
            return str(refusal)
        return None

    def can_be_applied(self, graph: dace.SDFGState, expr_index: int, sdfg: dace.SDFG, permissive: bool = False) -> bool:
        self.reason = self.why_not(graph, self.product)
        # Under `strict` a refusal must surface, and DaCe would swallow one raised here.
        return self.reason is None or (self.strict and self.matches_possible_mma_pattern(graph, self.product))

    def apply(self, graph: dace.SDFGState, sdfg: dace.SDFG) -> nodes.NestedSDFG:
        node, options = self.product, self._options()
        decision = decide(graph, node, options)
        if self.fuse and is_on_gpu(graph, node):  # on the host, a tasklet would have computed other bits
            with contextlib.suppress(Unfusable):
                decision = decide(graph, fusing(graph, node, fuse_prologue, fuse_epilogue)(), options)
        return _applied(decision)

    def annotates_memlets(self) -> bool:
        return True

    def _options(self) -> Options:
        return Options.parse(**{name: getattr(self, name) for name in Options.names()})


class _ExpandByName(transformation.ExpandTransformation):
    environments: ClassVar[list[type]] = []

    def can_be_applied(self, graph: dace.SDFGState, expr_index: int, sdfg: dace.SDFG, permissive: bool = False) -> bool:
        """Asked for by name, it raises the reason."""
        return not _is_expanded_by_us(*map(graph.node, self.subgraph.values())) or self._decide(graph) is not None

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, **options: Any) -> None:
        (node,) = map(state.node, self.subgraph.values())
        if not _is_expanded_by_us(node):
            node.expand(state, type(node).default_implementation or "pure")
            return
        product = _applied(self._decide(state, **options))
        # DaCe does not come back to the enclosing graphs, where a user's kernel has just been given barriers.
        for outer, nested in enclosing_nodes(state, product):
            if isinstance(nested, nodes.NestedSDFG):
                _lower_barriers(outer.sdfg, keep=nested.sdfg)

    def _decide(self, state: dace.SDFGState, **options: Any) -> Decision:
        (node_id,) = self.subgraph.values()
        options.setdefault("arch", _configured_arch())
        return decide(state, state.node(node_id), Options.parse(**options))


class _Specialize(SpecializeMatMul):
    """DaCe asks a MatMul for this before it looks at the library's default, and drops a batched one's transposes."""

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *arguments: Any, **options: Any) -> None:
        if blas.default_implementation != IMPLEMENTATION:
            return super().apply(state, sdfg, *arguments, **options)
        (node,) = map(state.node, self.subgraph.values())
        node.implementation = IMPLEMENTATION
        node.expand(state)


def _is_expanded_by_us(node: nodes.Node) -> bool:
    return is_product(node) or isinstance(node, FusedMap)


def _applied(decision: Decision) -> nodes.NestedSDFG:
    nested = decision.apply(ExpansionContext(decision.state.sdfg))
    decision.state.sdfg.reset_cfg_list()
    Job(nested.sdfg, decision.options).run(Phase.REPAIR, Phase.REPAIR)
    return nested


def _lower_barriers(sdfg: dace.SDFG, keep: dace.SDFG) -> None:
    kept = set(keep.all_sdfgs_recursive())
    for node, state in list(sdfg.all_nodes_recursive()):
        if isinstance(node, Synchronize) and state.sdfg not in kept:
            node.expand(state)


def _configured_arch() -> str | None:
    """The first GPU that the user told DaCe to compile for."""
    return dace.Config.get("compiler", "cuda", "cuda_arch").split(",")[0].strip() or None


# As the library's default, "MMA" is asked of every BLAS node. Those that are no products go their usual way.
# Without it, `auto_optimize` would give the transpose before a product to cuBLAS.
for _kind in (*PRODUCT_NODES, FusedMap, blas.Axpy, blas.Ger, Transpose):
    dace.library.register_expansion(_kind, IMPLEMENTATION)(type(f"Expand{_kind.__name__}Mma", (_ExpandByName,), {}))
MatMul.register_implementation("specialize", _Specialize)
