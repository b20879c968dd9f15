"""Widening the temporary that a product writes, so that its result does not depend on `simplify()`."""

import ast
from dataclasses import dataclass

import dace
from dace import data, nodes

from sdfg_mma.arch.types import is_integer
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.fused import FusedNode
from sdfg_mma.product.reading import OperandEdges


@dataclass(frozen=True)
class Widening:
    carriers: set[str]  # the temporary, and the copies made of it
    narrow: dace.typeclass
    wide: dace.typeclass

    @property
    def remark(self) -> str:
        return f"its temporary is widened from {self.narrow.to_string()} to {self.wide.to_string()}"

    def apply(self, uses: Uses) -> None:
        for carrier in self.carriers & uses.sdfg.arrays.keys():
            uses.sdfg.arrays[carrier].dtype = self.wide
            for access, state in uses.accesses[carrier].items():
                for edge in (part for first in state.out_edges(access) for part in state.memlet_tree(first)):
                    if edge.dst_conn:
                        edge.dst.in_connectors[edge.dst_conn] = dace.typeclass(None)  # inferred anew


def widening_of(state: dace.SDFGState, node: nodes.LibraryNode, sums: dace.typeclass, uses: Uses) -> Widening | None:
    """A temporary result is widened, up to the type of the sums, if all its consumers compute in a wider type."""
    if isinstance(node, FusedNode):  # that was settled before anything moved
        return None
    sdfg, name = state.sdfg, OperandEdges.of(state, node).y.data.data
    narrow, consumers = sdfg.arrays[name].dtype, set[dace.typeclass]()
    if narrow.bytes >= sums.bytes or narrow == dace.bool_ or isinstance(sdfg.arrays[name], data.View):
        return None
    carriers = _carriers(uses, name, node, consumers)
    if not carriers or any(one.bytes <= narrow.bytes or is_integer(one) > is_integer(narrow) for one in consumers):
        return None
    short_of_sums = {one for one in consumers if one.bytes < sums.bytes}
    if len(short_of_sums) > 1:
        return None
    (wide,) = short_of_sums or {sums}
    return Widening(carriers, narrow, wide)


def _carriers(uses: Uses, name: str, writer: nodes.Node, consumers: set[dace.typeclass]) -> set[str] | None:
    """This temporary and the copies made of it; None unless they all end in computations, whose types are noted."""
    desc, carriers, read = uses.sdfg.arrays[name], {name}, False
    if not desc.transient or name in uses.in_control_flow:
        return None
    for access, state in uses.accesses[name].items():
        if any(state.memlet_path(edge)[0].src is not writer for edge in state.in_edges(access) if edge.data.data):
            return None
        edges = (edge for edge in state.out_edges(access) if edge.data.data)
        for leaf in (leaf for edge in edges for leaf in state.memlet_tree(edge).leaves()):
            read, consumer = True, leaf.dst
            if isinstance(consumer, nodes.AccessNode) and consumer.desc(uses.sdfg).dtype == desc.dtype:
                if not (further := _carriers(uses, consumer.data, access, consumers)):
                    return None
                carriers |= further
            elif _only_selects(consumer, leaf.dst_conn) or not (types := _result_types(state, consumer)):
                return None
            else:
                consumers |= types
    return carriers if read else None


def _only_selects(consumer: nodes.Node, connector: str) -> bool:
    """A condition or an index does not go into the result, so that one's type says nothing about it."""
    if not isinstance(consumer, nodes.Tasklet) or consumer.language != dace.Language.Python:
        return False
    parts = list(ast.walk(ast.parse(consumer.code.as_string)))
    selectors = [part.test for part in parts if isinstance(part, ast.If | ast.IfExp)]
    selectors += [part.slice for part in parts if isinstance(part, ast.Subscript)]
    selecting = {part for selector in selectors for part in ast.walk(selector)}
    return all(part in selecting for part in parts if isinstance(part, ast.Name) and part.id == connector)


def _result_types(state: dace.SDFGState, consumer: nodes.Node) -> set[dace.typeclass]:
    if isinstance(consumer, nodes.AccessNode):
        desc = consumer.desc(state.sdfg)
        return set() if isinstance(desc, data.View) else {desc.dtype}  # a view converts nothing
    edges = state.out_edges(consumer) if isinstance(consumer, nodes.Tasklet) else []
    return {state.sdfg.arrays[edge.data.data].dtype for edge in edges if edge.data.data}
