"""Expanding a ProductChain into its one kernel."""

import dataclasses
from dataclasses import dataclass

import dace
from dace import nodes

from sdfg_mma.errors import UnsupportedInKernel, UnsupportedProduct
from sdfg_mma.expansions.host.chain import chain_graph
from sdfg_mma.graph.scopes import in_kernel
from sdfg_mma.nodes import ProductChain
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.replacing import ExpansionContext, blamed_on, check_on_gpu, replace_by_graph, take_turns
from sdfg_mma.planning.chains import plan_chain
from sdfg_mma.planning.tilings import remark_on
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.reading import edges_by_connector, read_chain
from sdfg_mma.product.tensor import Tensor


@dataclass(frozen=True)
class ChainExpansion:
    """As a ProductExpansion."""

    state: dace.SDFGState
    node: ProductChain
    options: Options

    @classmethod
    def decide(cls, state: dace.SDFGState, node: ProductChain, options: Options) -> "ChainExpansion":
        with blamed_on(node):
            if in_kernel(state, node):
                raise UnsupportedInKernel("a chain is a kernel of its own; move it out of the map")
            chain = read_chain(state, node)
            tensors = [tensor for tensor in (*chain.inputs, *chain.outputs) if not tensor.is_by_value]
            check_on_gpu(state, node, tensors, "a chain")
            for link in plan_chain(options.arch, chain, options.precision).links:
                if options.strict and not link.tiling.instruction.tensor_cores:
                    remark = remark_on(options.arch, link.work, link.tiling)
                    raise UnsupportedProduct(f"{remark}; change its types, or drop `strict`")
        return cls(state, node, options)

    def apply(self, context: ExpansionContext) -> nodes.NestedSDFG:
        arch, outer = self.options.arch, read_chain(self.state, self.node)
        take_turns(self.state, self.node)
        names = _inner_names(outer)

        def renamed(tensor: Tensor) -> Tensor:
            return dataclasses.replace(tensor, name=names.get(outer.key(tensor), tensor.name))

        chain = outer.mapped(renamed)
        plan = plan_chain(arch, chain, self.options.precision)
        remarks = [remark_on(arch, link.work, link.tiling) for link in plan.links]
        provenances = [
            context.provenance_of(link.work, self.node, [remark])
            for link, remark in zip(plan.links, remarks, strict=True)
        ]
        body = chain_graph(arch, chain, plan, provenances)
        ends = {f"_in_{n}": one for n, one in enumerate(chain.inputs)}
        ends |= {f"_out_{n}": one for n, one in enumerate(chain.outputs)}
        connectors = {edge: ends[name].name for name, edge in edges_by_connector(self.state, self.node).items()}
        return replace_by_graph(self.state, self.node, body, connectors, {})


def _inner_names(chain: Chain) -> dict[tuple, str]:
    keys, symbols = dict.fromkeys(map(chain.key, (*chain.inputs, *chain.outputs))), chain.symbols
    return {key: dace.utils.find_new_name(f"X{number}", symbols) for number, key in enumerate(keys)}
