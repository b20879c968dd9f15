"""What the expansions of products, einsums and chains share in replacing a node by a graph."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dace
from dace import nodes

from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.errors import MmaError, UnsupportedProduct
from sdfg_mma.expansions.host.check import Provenance
from sdfg_mma.graph.scopes import enclosing_maps
from sdfg_mma.graph.uses import Uses
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.nodes.headings import Heading
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.flattening import HOST_STORAGES
from sdfg_mma.product.reading import declared_types
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.tables import legible

Schedule = dace.ScheduleType


class ExpansionContext:
    """What the expansions in one graph share, so that none of them has to sweep it."""

    def __init__(self, sdfg: dace.SDFG, notes: dict[nodes.Node, list[str]] | None = None) -> None:
        self.notes = notes or {}  # for the report, by node
        self.uses = functools.cache(Uses)
        self.declared = functools.cache(declared_types)
        headings = (node for node, _ in sdfg.root_sdfg.all_nodes_recursive() if isinstance(node, Heading))
        self._serial = max((heading.serial for heading in headings), default=-1)

    def provenance(
        self,
        node: nodes.Node | None,
        subject: str,
        fused: Sequence[str],
        sources: Iterable[Tensor],
        remarks: Sequence[str],
    ) -> Provenance:
        self._serial += 1
        return Provenance(
            subject=subject,
            serial=self._serial,
            fused=[legible(name) for name in fused],
            remarks=[*remarks, *self.notes.get(node, ())],
            late_reads=[tensor.name for tensor in sources if tensor.late],
        )

    def provenance_of(self, work: Contraction, node: nodes.Node, remarks: Sequence[str]) -> Provenance:
        return self.provenance(node, work.label, work.fused, work.sources.values(), [*remarks, *work.remarks])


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


def check_on_gpu(state: dace.SDFGState, node: nodes.LibraryNode, tensors: list[Tensor], kind: str) -> None:
    """For a node that the host launches, and whose operands cannot be copied for it."""
    check_on_host(state, node, tensors)
    if any(tensor.desc.storage != dace.StorageType.GPU_Global for tensor in tensors):
        raise UnsupportedProduct(f"{kind}'s operands must be on the GPU; use sdfg_mma.optimize")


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
