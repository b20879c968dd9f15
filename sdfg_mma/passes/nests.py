"""Expanding a FusedMap into its one kernel."""

import dataclasses
from dataclasses import dataclass

import dace
from dace import nodes

from sdfg_mma.errors import UnsupportedInKernel
from sdfg_mma.expansions.host.nest import nest_graph
from sdfg_mma.graph.scopes import in_kernel
from sdfg_mma.nodes import FusedMap
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.replacing import ExpansionContext, blamed_on, check_on_gpu, replace_by_graph, take_turns
from sdfg_mma.product.contraction import is_result
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.reading import edges_by_connector, read_nest


@dataclass(frozen=True)
class NestExpansion:
    """As a ProductExpansion."""

    state: dace.SDFGState
    node: FusedMap
    options: Options

    @classmethod
    def decide(cls, state: dace.SDFGState, node: FusedMap, options: Options) -> "NestExpansion":
        with blamed_on(node):
            if in_kernel(state, node):
                raise UnsupportedInKernel("a fused map is a kernel of its own; move it out of the map")
            nest = read_nest(state, node)
            tensors = [*nest.results, *(tensor for tensor in nest.sources if not tensor.is_by_value)]
            check_on_gpu(state, node, tensors, "a fused map")
        return cls(state, node, options)

    def apply(self, context: ExpansionContext) -> nodes.NestedSDFG:
        state, node = self.state, self.node
        take_turns(state, node)
        nest = _with_role_names(read_nest(state, node))
        declared = context.declared(state) if state.entry_node(node) is None else state.symbols_defined_at(node)
        symbols = {name: declared.get(name, own) for name, own in nest.symbols.items()}
        provenance = context.provenance(node, nest.label, nest.fused, nest.sources, [])
        body, operands = nest_graph(self.options.arch, nest, symbols, provenance), nest.program.operands
        connectors = {edge: operands[name[1:]].name for name, edge in edges_by_connector(state, node).items()}
        return replace_by_graph(state, node, body, connectors, {})


def _with_role_names(nest: Nest) -> Nest:
    """What is updated in place has one name."""
    operands, symbols = nest.program.operands, nest.symbols
    results = {role: tensor for role, tensor in operands.items() if is_result(role)}
    renamed = {}
    for role, tensor in operands.items():
        twin = next((other for other, result in results.items() if result.is_same(tensor)), role)
        renamed[role] = dataclasses.replace(tensor, name=dace.utils.find_new_name(twin.title(), symbols))
    return nest.with_program(nest.program.with_operands(renamed))
