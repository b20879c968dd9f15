"""The pass that expands every product of a graph."""

import copy
from typing import Any

import dace
from dace import nodes, properties
from dace.transformation import pass_pipeline, transformation

from sdfg_mma.arch.gpus import ArchLike, GpuArch
from sdfg_mma.codegen.guards import place_guards
from sdfg_mma.codegen.labels import make_labels_identifiers, make_library_labels_identifiers
from sdfg_mma.errors import MmaError, UnsupportedProduct
from sdfg_mma.fusion.batches import Batching
from sdfg_mma.fusion.fuse import Notes, fuse
from sdfg_mma.graph.scopes import in_program_order
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.passes.constants import substitute_constants
from sdfg_mma.passes.copies import repair_copies
from sdfg_mma.passes.divisions import pin_divisions
from sdfg_mma.passes.einsums import Decision, decide
from sdfg_mma.passes.names import rename_reserved
from sdfg_mma.passes.numpy_rules import follow_numpy
from sdfg_mma.passes.offload import communicates_on_host, needs_offload, offload, product_nodes
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.ranges import run_maps_forwards
from sdfg_mma.passes.repairs import repair_views
from sdfg_mma.passes.replacing import ExpansionContext
from sdfg_mma.passes.report import Report, ReportEntry
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.fused import IMPLEMENTATION
from sdfg_mma.product.reading import is_ours, is_product


def optimize(sdfg: dace.SDFG, arch: ArchLike = None, **options: Any) -> Report:
    """In place: fuses, moves the graph to the GPU if need be, and expands its products. A refusal changes nothing."""
    if not isinstance(sdfg, dace.SDFG):
        raise MmaError(f"optimize changes an SDFG in place, not a {type(sdfg).__name__}: pass program.to_sdfg().")
    return MmaPass(arch, **options).apply_pass(sdfg, {})


@properties.make_properties
@transformation.explicit_cf_compatible
class MmaPass(pass_pipeline.Pass):
    """`optimize` as a DaCe pass. Its result is the report."""

    CATEGORY = "Optimization Preparation"

    def __init__(self, arch: ArchLike = None, **options: Any) -> None:
        super().__init__()
        self._options = Options.parse(arch, **options)

    def modifies(self) -> pass_pipeline.Modifies:
        return pass_pipeline.Modifies.Everything

    def should_reapply(self, modified: pass_pipeline.Modifies) -> bool:
        return False

    def apply_pass(self, sdfg: dace.SDFG, pipeline_results: dict[str, Any]) -> Report:
        rehearsal = copy.deepcopy(sdfg)
        self._prepare(rehearsal)
        expansions, reasons = _decide(rehearsal, self._options)
        if not expansions:
            return _report(rehearsal, reasons, self._options.arch)
        return expand_products(sdfg, self._options, self._prepare(sdfg))

    def _prepare(self, sdfg: dace.SDFG) -> Notes:
        notes = fuse_products(sdfg, self._options)
        if needs_offload(sdfg):
            offload(sdfg, self._options)
        return notes


def fuse_products(sdfg: dace.SDFG, options: Options) -> Notes:
    is_prescribed = options.tiling or options.has_hints or options.k_block_multiple > 1
    obstacle = "its tiling was prescribed" if is_prescribed else "it stays on the host" * communicates_on_host(sdfg)

    def batching(chain: Chain) -> Batching:
        if obstacle:
            return Batching(chain, False, f"the chain is not one kernel, since {obstacle}" * bool(chain.links[1:]))
        return Batching.preferring_one_kernel(chain, options.arch, options.precision)

    make_labels_identifiers(sdfg)
    rename_reserved(sdfg, arguments_too=False)
    pin_divisions(sdfg)
    substitute_constants(sdfg)
    run_maps_forwards(sdfg)
    repair_views(sdfg)
    return fuse(sdfg, batching) if options.fuse else {}


def expand_products(sdfg: dace.SDFG, options: Options, notes: Notes) -> Report:
    """Expands what can be, in a graph that is already on the GPU."""
    (expansions, reasons), context = _decide(sdfg, options), ExpansionContext(sdfg, notes)
    for expansion in expansions:
        expansion.apply(context)
    sdfg.reset_cfg_list()
    repair_copies(sdfg)
    follow_numpy(sdfg)
    place_guards(sdfg)
    report = _report(sdfg, reasons, options.arch)
    make_library_labels_identifiers(sdfg, only_with="<")
    return report


def _decide(sdfg: dace.SDFG, options: Options) -> tuple[list[Decision], dict[nodes.Node, str]]:
    expansions, reasons = [], {}
    for state, node in product_nodes(sdfg):
        try:
            if not is_ours(node):
                raise UnsupportedProduct(f"{node.label}: its implementation is {node.implementation!r}; unset that.")
            expansions.append(decide(state, node, options))
        except UnsupportedProduct as refusal:
            if options.strict or node.implementation == IMPLEMENTATION:
                raise
            reasons[node] = str(refusal).removeprefix(f"{node.label}: ")
    return expansions, reasons


def _report(sdfg: dace.SDFG, reasons: dict[nodes.Node, str], arch: GpuArch) -> Report:
    return Report(
        [
            ReportEntry.of(node, arch)
            if isinstance(node, ProductCheck)
            else ReportEntry(name=node.label, reason=reasons[node])
            for _, node in in_program_order(sdfg)
            if isinstance(node, ProductCheck) or is_product(node)
        ]
    )
