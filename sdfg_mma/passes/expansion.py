"""Expanding one product node: first everything that can refuse, then everything that changes the graph."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import dace
from dace import nodes

from sdfg_mma.arch.tiling import DIRECT, MmaTiling
from sdfg_mma.errors import MmaError, UnsupportedInKernel, UnsupportedProduct
from sdfg_mma.expansions.adapters import adapted
from sdfg_mma.expansions.builder import as_argument
from sdfg_mma.expansions.dispatch import block_graph, host_graph
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.graph.scopes import in_kernel
from sdfg_mma.nodes import FusedProduct
from sdfg_mma.passes import cooperation
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.replacing import (
    ExpansionContext,
    blamed_on,
    check_on_host,
    checks_in,
    keep_implicit_addend,
    replace_by_graph,
    take_turns,
)
from sdfg_mma.passes.slices import bypass_slices
from sdfg_mma.planning.tilings import fitted_tiling, legal_tilings, remark_on
from sdfg_mma.planning.variants import choose_variants
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.flattening import Flattened, flatten
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.product import Product, open_requirements
from sdfg_mma.product.reading import edges_by_role, read_contraction
from sdfg_mma.product.temporaries import widening_of


@dataclass(frozen=True)
class Expansion:
    """A decision to expand a node, which nothing can refuse any more."""

    state: dace.SDFGState
    node: nodes.LibraryNode
    options: Options
    tiling: MmaTiling  # on the host, one of the kind that the cost model then chooses among

    @classmethod
    def decide(cls, state: dace.SDFGState, node: nodes.LibraryNode, options: Options) -> "Expansion":
        """Raises UnsupportedProduct for what we cannot do, and MmaError for what nobody could. Changes nothing."""
        with blamed_on(node):
            flat = _read(state, node)
            if in_kernel(state, node):
                _check_in_kernel(state, node, flat, options)
            else:
                check_on_host(state, node, list(flat.contraction.tensors.values()))
            tiling = _tiling(flat.product, options, in_kernel(state, node))
        open_requirements(node.label, flat.product.requirements)
        return cls(state, node, options, tiling)

    def apply(self, context: ExpansionContext) -> nodes.NestedSDFG:
        state, node, arch, remarks = self.state, self.node, self.options.arch, []
        if not isinstance(node, FusedProduct):
            bypass_slices(state, node)
        if read_contraction(state, node).addend is None:
            uses = context.uses(state.sdfg)
            if widening := widening_of(state, node, self.tiling.instruction.accumulator_type, uses):
                widening.apply(uses)
                remarks.append(widening.remark)
        keep_implicit_addend(state, node)
        if inside := in_kernel(state, node):
            thread = cooperation.one_block_per_iteration(state, node, self.tiling.threads)
            remarks.append("inside a GPU map")
            context.uses.cache_clear()
        else:
            take_turns(state, node)
        flat = _read(state, node)
        is_free = self.options.tiling is None and not inside
        variants = choose_variants(arch, flat.product, self.options, self.options.winners) if is_free else None
        plan = Plan(
            flat.product, variants.tilings[0] if variants else self.tiling, arch, None, self.options.k_block_multiple
        )
        body, thread_symbol = block_graph(plan) if inside else (host_graph(plan, variants), "")
        (check,) = checks_in(body)
        remarks += [
            f"{role} is {triangle}"
            for role, triangle in zip(("the left factor", "the right factor"), flat.contraction.triangles, strict=True)
            if triangle
        ]
        context.sign(
            check, flat.contraction, node, [remark_on(arch, flat.product, plan.tiling), *remarks, *flat.remarks]
        )
        return self._replace_node(flat.contraction, adapted(flat, body), {thread_symbol: thread} if inside else {})

    def _replace_node(self, work: Contraction, body: dace.SDFG, symbols: dict[str, Any]) -> nodes.NestedSDFG:
        connectors = {}
        for role, edge in edges_by_role(self.state, self.node).items():
            # An edge that beta = 0 leaves unread stays, so that the graph around it remains whole.
            name = connectors[edge] = (
                work.tensors[role].name if role in work.tensors else body.find_new_symbol("unread")
            )
            if name not in body.arrays:
                body.add_datadesc(name, as_argument(self.state.sdfg.arrays[edge.data.data]))
        return replace_by_graph(self.state, self.node, body, connectors, symbols)


def _read(state: dace.SDFGState, node: nodes.LibraryNode) -> Flattened:
    work = read_contraction(state, node)
    return flatten(_with_role_names(work), in_kernel=in_kernel(state, node), may_overlap=clash_in(work) is not None)


def _check_in_kernel(state: dace.SDFGState, node: nodes.LibraryNode, flat: Flattened, options: Options) -> None:
    if flat.copies_after:
        raise UnsupportedInKernel("inside a kernel its result may not overlap an input; write it to a temporary first")
    if flat.copies_before:
        raise UnsupportedInKernel("inside a kernel its summed indices must lie together; transpose the operand first")
    cooperation.check_one_block_per_iteration(state, node, options.arch)


def _tiling(product: Product, options: Options, in_kernel: bool) -> MmaTiling:
    if options.tiling is None:
        tiling = legal_tilings(options.arch, product, options, only_direct=in_kernel)[0]
    elif in_kernel and options.tiling.main_loop != DIRECT:
        raise MmaError(f"inside a kernel only the direct loop serves, not ({options.tiling}); pass a direct tiling")
    else:
        tiling = fitted_tiling(options.arch, product, options.tiling)
    if options.strict and not tiling.instruction.tensor_cores:
        raise UnsupportedProduct(f"{remark_on(options.arch, product, tiling)}; change its types, or drop `strict`")
    return tiling


def _with_role_names(work: Contraction) -> Contraction:
    """Inside the expansion the operands go by their roles, unless a symbol has taken such a name."""
    names, symbols = {role: role.title() for role in work.tensors} | {"addend": "C"}, work.symbols
    for role, source in work.sources.items():
        for other, result in work.tensors.items():
            if role not in ("a", "b") and other not in work.sources and source.is_same(result):
                names[role] = names[other]
    renamed = {role: dace.utils.find_new_name(name, symbols) for role, name in names.items()}
    return work.with_tensors({role: dataclasses.replace(one, name=renamed[role]) for role, one in work.tensors.items()})
