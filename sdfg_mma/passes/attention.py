"""Expanding a FusedAttention."""

from dataclasses import dataclass

import dace
from dace import nodes

from sdfg_mma.errors import UnsupportedInKernel, UnsupportedProduct
from sdfg_mma.expansions.host.adapters import adapted
from sdfg_mma.expansions.host.attention import attention_graph
from sdfg_mma.graph.scopes import in_kernel
from sdfg_mma.nodes import FusedAttention
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.products import with_role_names
from sdfg_mma.passes.replacing import ExpansionContext, blamed_on, check_on_gpu, replace_by_graph, take_turns
from sdfg_mma.planning.attention import plan_attention
from sdfg_mma.product.attention import mixing_of, program_of
from sdfg_mma.product.flattening import Flattened
from sdfg_mma.product.product import open_requirements
from sdfg_mma.product.reading import edges_by_role, read_contraction
from sdfg_mma.product.views import Views


@dataclass(frozen=True)
class AttentionExpansion:
    """As a ProductExpansion."""

    state: dace.SDFGState
    node: FusedAttention
    options: Options

    @classmethod
    def decide(cls, state: dace.SDFGState, node: FusedAttention, options: Options) -> "AttentionExpansion":
        with blamed_on(node):
            if in_kernel(state, node):
                raise UnsupportedInKernel("an attention is a kernel of its own; move it out of the map")
            work = read_contraction(state, node)
            tensors = [tensor for tensor in work.tensors.values() if not tensor.is_by_value]
            check_on_gpu(state, node, tensors, "an attention")
            tiles = plan_attention(options.arch, work, options.precision, Views(work.names)).variants[0]
            if options.strict and not all(one.instruction.tensor_cores for one in (tiles.scores, tiles.mixing) if one):
                raise UnsupportedProduct(
                    f"{options.arch} has no tensor cores for its types; change them, or drop `strict`"
                )
        return cls(state, node, options)

    def apply(self, context: ExpansionContext) -> nodes.NestedSDFG:
        state, node, options = self.state, self.node, self.options
        take_turns(state, node)
        work = with_role_names(read_contraction(state, node))
        flat, step = Flattened(work, Views(work.names)), mixing_of(program_of(work))
        plan = plan_attention(options.arch, work, options.precision, flat.views)
        remarks = ["the scores of an attention", *["blocks outside its mask are skipped"] * bool(plan.band)]
        remark = (
            "it takes its weights in registers"
            if plan.attention.values
            else "its vector is summed without tensor cores"
        )
        provenances = context.provenance_of(work, node, remarks), context.provenance(None, step.label, (), (), [remark])
        requirements = open_requirements(node.label, list(flat.views.requirements((), work.symbol_types)))
        values = dict(plan.attention.program.loads)[step.inputs["_with"]]
        body = adapted(flat, attention_graph(plan, values, provenances, requirements), plan.attention)
        connectors = {edge: work.tensors[role].name for role, edge in edges_by_role(state, node).items()}
        return replace_by_graph(state, node, body, connectors, {})
