"""Expanding one product node: first everything that can refuse, then everything that changes the graph."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dace
from dace import nodes

from sdfg_mma.arch.tiling import DIRECT, MmaTiling
from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.errors import MmaError, UnsupportedInKernel, UnsupportedProduct
from sdfg_mma.expansions.adapters import adapted
from sdfg_mma.expansions.builder import as_argument
from sdfg_mma.expansions.dispatch import block_graph, host_graph
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.nodes import FusedProduct, ProductCheck
from sdfg_mma.passes import cooperation
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.slices import bypass_slices
from sdfg_mma.planning.tilings import fitted_tiling, legal_tilings, remark_on
from sdfg_mma.planning.variants import choose_variants
from sdfg_mma.product.flattening import HOST_STORAGES, Flattened, flatten
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.product import Product, open_requirements
from sdfg_mma.product.reading import edges_by_role, read_contraction
from sdfg_mma.product.scopes import enclosing_maps, in_kernel
from sdfg_mma.product.temporaries import widening_of
from sdfg_mma.product.tensor import Contraction, Tensor
from sdfg_mma.product.uses import Uses
from sdfg_mma.tables import legible

Schedule = dace.ScheduleType


class Campaign:
    """What the expansions in one graph share, so that none of them has to sweep it."""

    def __init__(self, sdfg: dace.SDFG, notes: dict[nodes.Node, list[str]] | None = None) -> None:
        self.notes = notes or {}  # for the report, by product node
        self.uses = functools.cache(Uses)
        self._serial = max((check.serial for check in checks_in(sdfg.root_sdfg)), default=-1)

    def sign(self, check: ProductCheck, work: Contraction, node: nodes.Node, remarks: Sequence[str]) -> None:
        self._serial += 1
        check.serial, check.subject, check.fused = self._serial, work.label, "\n".join(map(legible, work.fused))
        check.remark = "; ".join(filter(None, dict.fromkeys([*remarks, *work.remarks, *self.notes.get(node, ())])))
        check.late_reads = " ".join(tensor.name for tensor in work.sources.values() if tensor.late)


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

    def apply(self, campaign: Campaign) -> nodes.NestedSDFG:
        state, node, arch, remarks = self.state, self.node, self.options.arch, []
        if not isinstance(node, FusedProduct):
            bypass_slices(state, node)
        if read_contraction(state, node).addend is None:
            uses = campaign.uses(state.sdfg)
            if widening := widening_of(state, node, self.tiling.instruction.accumulator_type, uses):
                widening.apply(uses)
                remarks.append(widening.remark)
        keep_implicit_addend(state, node)
        if inside := in_kernel(state, node):
            thread = cooperation.enlist_block(state, node, self.tiling.threads)
            remarks.append("inside a GPU map")
            campaign.uses.cache_clear()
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
        campaign.sign(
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


def take_turns(state: dace.SDFGState, node: nodes.Node) -> None:
    """The iterations of maps on the host launch one after the other anyway, and share one workspace."""
    for entry in enclosing_maps(state, node):
        entry.map.schedule = Schedule.Sequential


def replace_by_graph(
    state: dace.SDFGState, node: nodes.LibraryNode, body: dace.SDFG, connectors: dict[Any, str], symbols: dict[str, Any]
) -> nodes.NestedSDFG:
    """`connectors` names the container of `body` that each of the node's edges leads to.

    The caller resets the graph's list of regions, once it has replaced all that it will.
    """
    inputs, outputs = (
        {connectors[edge]: None for edge in edges if edge in connectors}
        for edges in (state.in_edges(node), state.out_edges(node))
    )
    nested = state.add_nested_sdfg(body, inputs, outputs, symbols, as_identifier(node.label), debuginfo=node.debuginfo)
    nested.no_inline, nested.instrument = True, node.instrument
    for edge in state.in_edges(node):
        connector = connectors.get(edge)
        is_twin = connector is not None and any(state.in_edges_by_connector(nested, connector))
        state.add_edge(edge.src, edge.src_conn, nested, *((None, dace.Memlet()) if is_twin else (connector, edge.data)))
    for edge in state.out_edges(node):
        state.add_edge(nested, connectors.get(edge), edge.dst, edge.dst_conn, edge.data)
    state.remove_node(node)
    return nested


@contextlib.contextmanager
def blamed_on(node: nodes.LibraryNode) -> Iterator[None]:
    try:
        yield
    except MmaError as error:
        raise type(error)(f"{node.label}: {str(error).rstrip('.')}.") from None


def keep_implicit_addend(state: dace.SDFGState, node: nodes.LibraryNode) -> None:
    """With beta but no edge for the addend, DaCe would take the result for dead. A dynamic write keeps it alive."""
    has_beta = (beta := getattr(node, "beta", 0)) != 0 and not getattr(beta, "is_zero", False)
    for edge in state.out_edges(node):
        has_edge = any(other.dst_conn in (edge.src_conn, "_cin") for other in state.in_edges(node))
        if edge.data.data and (has_beta or edge.data.wcr) and not has_edge:
            _mark_dynamic(state, edge)


def _mark_dynamic(state: dace.SDFGState, edge: Any) -> None:
    for part in state.memlet_path(edge):
        part.data.dynamic = True
    for link in state.out_edges_by_connector(state.memlet_path(edge)[-1].dst, "views"):
        _mark_dynamic(state, link)


def checks_in(sdfg: dace.SDFG) -> list[ProductCheck]:
    return [node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, ProductCheck)]


def _read(state: dace.SDFGState, node: nodes.LibraryNode) -> Flattened:
    work = read_contraction(state, node)
    return flatten(_with_role_names(work), in_kernel=in_kernel(state, node), may_overlap=clash_in(work) is not None)


def check_on_host(state: dace.SDFGState, node: nodes.LibraryNode, tensors: list[Tensor]) -> None:
    storages = {tensor.desc.storage for tensor in tensors}
    if odd := [one for one in storages if one != dace.StorageType.GPU_Global and one not in HOST_STORAGES]:
        raise UnsupportedProduct(f"an operand is in {odd[0].name} storage; move it to the host's or the GPU's memory")
    for entry in enclosing_maps(state, node):
        may_become_kernel = entry.map.schedule == Schedule.Default and dace.StorageType.GPU_Global in storages
        if may_become_kernel or entry.map.schedule not in (
            Schedule.Default,
            Schedule.Sequential,
            Schedule.CPU_Multicore,
        ):
            raise UnsupportedProduct(
                f"the map {entry.map.label} around it has the schedule {entry.map.schedule.name}; "
                "make that GPU_Device or Sequential, or use sdfg_mma.optimize"
            )


def _check_in_kernel(state: dace.SDFGState, node: nodes.LibraryNode, flat: Flattened, options: Options) -> None:
    if flat.copies_after:
        raise UnsupportedInKernel("inside a kernel its result may not overlap an input; write it to a temporary first")
    if flat.copies_before:
        raise UnsupportedInKernel("inside a kernel its summed indices must lie together; transpose the operand first")
    cooperation.check_enlistable(state, node, options.arch)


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
