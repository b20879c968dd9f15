"""Expanding one product node: first everything that can refuse, then everything that changes the graph."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import dace
from dace import nodes

from sdfg_mma.arch.loops import DIRECT
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.errors import MmaError, UnsupportedInKernel, UnsupportedProduct
from sdfg_mma.expansions.host.adapters import adapted
from sdfg_mma.expansions.host.dispatch import block_graph, host_graph
from sdfg_mma.graph.edits import as_argument
from sdfg_mma.graph.scopes import in_kernel
from sdfg_mma.nodes import FusedProduct
from sdfg_mma.passes import cooperation
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.replacing import (
    ExpansionContext,
    blamed_on,
    check_on_host,
    keep_implicit_addend,
    replace_by_graph,
    take_turns,
)
from sdfg_mma.passes.residues import choose_residues, takes_residues, unfolded
from sdfg_mma.passes.slices import bypass_slices
from sdfg_mma.planning.dispatch import Dispatch, plan_dispatch
from sdfg_mma.planning.tilings import fitted_tiling, legal_tilings, remark_on
from sdfg_mma.planning.variants import Variants, choose_variants
from sdfg_mma.product.contraction import Contraction, factor_of
from sdfg_mma.product.flattening import Flattened, flatten
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.product import Product, open_requirements
from sdfg_mma.product.reading import edges_by_role, read_contraction
from sdfg_mma.product.symmetry import with_symmetry
from sdfg_mma.product.temporaries import widening_of


@dataclass(frozen=True)
class ProductExpansion:
    """A decision to expand a node, which nothing can refuse any more."""

    state: dace.SDFGState
    node: nodes.LibraryNode
    options: Options
    tiling: MmaTiling  # on the host, one of the kind that the cost model then chooses among
    has_no_addend: bool

    @classmethod
    def decide(cls, state: dace.SDFGState, node: nodes.LibraryNode, options: Options) -> "ProductExpansion":
        """Raises UnsupportedProduct for what we cannot do, and MmaError for what nobody could. Changes nothing."""
        with blamed_on(node):
            flat = _read(state, node)
            if flat.contraction.lookups:
                _check_on_gpu(state, node, flat, "a grouped product")
            if any(flat.contraction.prologues) or flat.product.strip_axes or flat.product.related:
                _check_on_gpu(state, node, flat, "a fused product")
            if in_kernel(state, node):
                _check_in_kernel(state, node, flat, options)
            else:
                check_on_host(state, node, list(flat.contraction.tensors.values()))
            tiling = _tiling(flat.product, options, in_kernel(state, node))
        open_requirements(node.label, flat.product.requirements)
        return cls(state, node, options, tiling, flat.contraction.addend is None)

    def apply(self, context: ExpansionContext) -> nodes.NestedSDFG:
        """First all changes to the graph around the node, then the plan, and only then the new graph."""
        state, node = self.state, self.node
        remarks = self._connect_directly(context)
        thread = None
        if in_kernel(state, node):
            thread = cooperation.one_block_per_iteration(state, node, self.tiling.threads)
            remarks.append("inside a GPU map")
            context.uses.cache_clear()
        else:
            take_turns(state, node)

        flat = _read(state, node)
        if thread is None and (other := unfolded(flat)) is not flat and takes_residues(self.options, other.product):
            flat = other
        dispatch = self._plan(flat.product, in_kernel=thread is not None)
        arithmetic = remark_on(dispatch.arch, flat.product, dispatch.variants.tilings[0])
        remarks = [arithmetic, *remarks, *_forms(flat), *flat.remarks]
        provenances = [context.provenance_of(member, node, remarks) for member in flat.contraction.members]

        if thread is None:
            residues = choose_residues(state, node, flat, dispatch, self.options, provenances[0].serial)
            provenances[0] = residues.noted_in(provenances[0])
            body = host_graph(dispatch, provenances, residues.plan)
            return self._replace_node(flat.contraction, adapted(flat, body, flat.product), {})
        body, thread_symbol = block_graph(dispatch, provenances)
        return self._replace_node(flat.contraction, adapted(flat, body, flat.product), {thread_symbol: thread})

    def _connect_directly(self, context: ExpansionContext) -> list[str]:
        """Past slices, and to a temporary that is wide enough. Returns what the report should say of that."""
        state, node, remarks = self.state, self.node, []
        if not isinstance(node, FusedProduct):
            bypass_slices(state, node)
        if self.has_no_addend:
            uses = context.uses(state.sdfg)
            if widening := widening_of(state, node, self.tiling.instruction.accumulator_type, uses):
                widening.apply(uses)
                remarks.append(widening.remark)
        keep_implicit_addend(state, node)
        return remarks

    def _plan(self, product: Product, *, in_kernel: bool) -> Dispatch:
        options = self.options
        if in_kernel:
            variants = Variants((self.tiling,), explanation="Inside a kernel only the direct loop serves.")
        elif options.tiling is not None:
            variants = Variants((self.tiling,))
        else:
            variants = choose_variants(options.arch, product, options, options.winners)
        multiple = options.k_block_multiple
        return plan_dispatch(options.arch, product, variants, k_block_multiple=multiple, in_kernel=in_kernel)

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
    work = with_symmetry(read_contraction(state, node))
    return flatten(with_role_names(work), in_kernel=in_kernel(state, node), may_overlap=clash_in(work) is not None)


def _forms(flat: Flattened) -> list[str]:
    work = flat.contraction
    factors = zip(("the left factor", "the right factor"), work.triangles, strict=True)
    remarks = [f"{name} is {triangle}" for name, triangle in factors if triangle]
    if work.related:
        remarks.append(work.related.relation.value)
    if work.half:
        remarks.append(f"one triangle is computed{', and mirrored' * work.half.mirrored}")
    if flat.product.has_folded_factor:
        remarks.append("a side of a factor is several indices")
    if work.groups:
        remarks.append(f"its rows fall into {work.extents[work.groups.index]} groups")
    if work.picks:
        remarks.append("an index array picks its operands")
    return remarks


def _check_on_gpu(state: dace.SDFGState, node: nodes.LibraryNode, flat: Flattened, kind: str) -> None:
    """For one whose operands cannot be copied as they are used."""
    if in_kernel(state, node):
        raise UnsupportedInKernel(f"{kind} is a kernel of its own; move it out of the map")
    in_memory = (tensor for tensor in flat.contraction.tensors.values() if not tensor.is_by_value)
    if any(tensor.desc.storage != dace.StorageType.GPU_Global for tensor in in_memory):
        raise UnsupportedProduct(f"{kind}'s operands must be on the GPU; use sdfg_mma.optimize")
    if flat.copies_after:
        raise UnsupportedProduct(f"{kind}'s result may not overlap an input; write it to a temporary first")


def _check_in_kernel(state: dace.SDFGState, node: nodes.LibraryNode, flat: Flattened, options: Options) -> None:
    if flat.copies_after:
        raise UnsupportedInKernel("inside a kernel its result may not overlap an input; write it to a temporary first")
    cooperation.check_one_block_per_iteration(state, node, options.arch)


def _tiling(product: Product, options: Options, in_kernel: bool) -> MmaTiling:
    if options.tiling is None:
        tiling = legal_tilings(options.arch, product, options, only_direct=in_kernel)[0]
    elif in_kernel and options.tiling.loop is not DIRECT:
        raise MmaError(f"inside a kernel only the direct loop serves, not ({options.tiling}); pass a direct tiling")
    else:
        tiling = fitted_tiling(options.arch, product, options.tiling)
    if options.strict and not tiling.instruction.tensor_cores:
        raise UnsupportedProduct(f"{remark_on(options.arch, product, tiling)}; change its types, or drop `strict`")
    return tiling


def with_role_names(work: Contraction) -> Contraction:
    """Inside the expansion the operands go by their roles, unless a symbol has taken such a name."""
    names, symbols = {role: role.title() for role in work.tensors} | {"addend": "C"}, work.symbols
    for role, source in work.sources.items():
        for other, result in work.tensors.items():
            if not factor_of(role) and other not in work.sources and source.is_same(result):
                names[role] = names[other]
    factors = {role: source for role, source in work.sources.items() if work.related and factor_of(role)}
    for role, source in factors.items():  # one that related products share is packed once
        names[role] = next(names[other] for other, twin in factors.items() if twin.covers_the_same(source))
    renamed = {role: dace.utils.find_new_name(name, symbols) for role, name in names.items()}
    return work.with_tensors({role: dataclasses.replace(one, name=renamed[role]) for role, one in work.tensors.items()})
