"""Recognizing a map that adds up products of its operands' elements."""

import dataclasses
import string

import dace
import sympy
from dace import nodes
from dace.libraries import blas

from sdfg_mma.arch.types import common_type, is_integer
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.maps import read_map
from sdfg_mma.fusion.monomials import Monomial, monomial_of
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import MapStatement
from sdfg_mma.fusion.states import next_state
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.graph.scopes import root_of_access
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.fused import FusedProduct
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Recognition:
    """A decision to replace a map by a product node."""

    scope: Scope
    statement: MapStatement
    term: Monomial
    before: Tensor  # what the result held

    @classmethod
    def decide(cls, scope: Scope, entry: nodes.MapEntry) -> "Recognition":
        """Raises an MmaError unless the map is a contraction."""
        if not any(edge.data.wcr for edge in scope.state.out_edges(scope.exit_of(entry))):
            raise Unfusable("it adds to nothing")
        statement = read_map(scope, entry)
        if len(statement.results) != 1 or statement.sums != {0: "sum"}:
            raise Unfusable("it does more than add to one array")
        term, (result,) = monomial_of(statement.program, scope), statement.results
        _check_indices(statement, term.tensors, result)
        _check_types(term, result)
        if any(may_overlap(tensor, result) for tensor in term.tensors):
            raise Unfusable(f"it reads {result.name} while it adds to that")
        if term.tensors[2:] and symbols_of([term.factor]).keys() & scope.state.sdfg.arrays.keys():
            raise Unfusable("three or more operands take no scalar argument as a factor")
        if term.tensors[2:] and any(term.conjugated):
            raise Unfusable("it conjugates one of three or more operands")
        return cls(scope, statement, term, scope.read_again(result))

    def apply(self) -> nodes.Node:
        state, uses, old = self.scope.state, self.scope.uses, self.statement.nodes
        adds = not _remove_zeroing(state, uses, self.statement.results[0])
        node = self._add_product(adds) if len(self.term.tensors) == 2 else self._add_einsum(adds)
        replace_map(self.scope, old, node, node)
        uses.note(state, [access for access in state.predecessors(node) if isinstance(access, nodes.AccessNode)])
        return node

    def _add_product(self, adds: bool) -> nodes.Node:
        (result,), (a, b), (left, right) = self.statement.results, self.term.tensors, self.term.conjugated
        if len(result.own_indices) > 1 and result.own_indices[-1] not in b.indices:
            a, b, left, right = b, a, right, left  # so that the result is row-major
        factors, sums = (sympy.S.One, sympy.Integer(adds)), common_type(a.dtype, b.dtype, result.dtype)
        addend, debuginfo = self.before if adds else None, self.statement.nodes[0].debuginfo
        work = Contraction(
            self.statement.label, a, b, result, addend, *factors, sums, debuginfo, {}, conjugated=(left, right)
        )
        if left and right:
            work = dataclasses.replace(work, alpha=self.term.factor)
        else:  # on an operand that is not conjugated
            scales = self.term.factor, sympy.S.One
            work = dataclasses.replace(work, scales=scales[::-1] if left else scales)
        return FusedProduct.add(self.scope.state, work.noting("contraction", remark=REORDERS))

    def _add_einsum(self, adds: bool) -> nodes.Node:
        state, (result,), node = self.scope.state, self.statement.results, blas.Einsum(self.statement.label)
        letters = dict(zip(self.statement.extents, string.ascii_letters, strict=False))
        *words, last = ("".join(letters[i] for i in tensor.indices if i) for tensor in (*self.term.tensors, result))
        node.einsum_str, node.alpha, node.beta = f"{','.join(words)}->{last}", self.term.factor, int(adds)
        for letter, tensor in zip(string.ascii_lowercase, self.term.tensors, strict=False):
            node.add_in_connector(f"_{letter}")
            state.add_edge(tensor.access, None, node, f"_{letter}", tensor.memlet)
        node.add_out_connector("_result")
        state.add_edge(node, "_result", result.access, None, result.memlet).data.dynamic = adds
        return node


def _remove_zeroing(state: dace.SDFGState, uses: Uses, result: Tensor) -> bool:
    """Removes the map that fills the result with zeros in the state before, if nothing else sees those."""
    states = [one for one in state.parent_graph.predecessors(state) if isinstance(one, dace.SDFGState)]
    if not states or next_state(earlier := states[0]) is not state:
        return False
    before, own = (
        [one for one in at.data_nodes() if root_of_access(at, one) == result.root] for at in (earlier, state)
    )
    if len(before) != 1 or len(own) != 1 or earlier.out_degree(before[0]) or earlier.in_degree(before[0]) != 1:
        return False
    (exit_,) = earlier.predecessors(before[0])
    if not isinstance(exit_, nodes.MapExit) or earlier.out_degree(exit_) > 1:
        return False
    scope, entry = Scope(earlier, uses), earlier.entry_node(exit_)
    try:
        fill = read_map(scope, entry)
        is_zero = monomial_of(fill.program, scope) == Monomial(sympy.S.Zero)
    except MmaError:
        return False
    if not is_zero or fill.sums or earlier.in_degree(entry) or not fill.results[0].covers_the_same(result):
        return False
    uses.remove(earlier, [*fill.nodes, *before])
    return True


def replace_map(scope: Scope, old: list[nodes.Node], first: nodes.Node, last: nodes.Node) -> None:
    """Removes a map's nodes. What came before it still precedes `first`, and what came after it follows `last`."""
    state = scope.state
    before, after = list(state.predecessors(old[0])), list(state.successors(scope.exit_of(old[0])))
    scope.uses.remove(state, old)
    for node, is_before in [*((node, True) for node in before), *((node, False) for node in after)]:
        ends = (node, first) if is_before else (last, node)
        if not state.nx.has_edge(*ends) and state.degree(node):
            state.add_nedge(*ends, dace.Memlet())
        elif not state.degree(node):
            scope.uses.remove(state, [node])


def _check_indices(statement: MapStatement, tensors: tuple[Tensor, ...], result: Tensor) -> None:
    holders = {index: sum(index in tensor.indices for tensor in tensors) for index in statement.extents}
    summed = holders.keys() - set(result.indices)
    is_product = summed and all(holders[index] >= (2 if index in summed else 1) for index in holders)
    is_diagonal = any(len(result.axes(index)) > 1 for index in result.own_indices)
    is_plain = all(tensor.own_indices for tensor in tensors) and not is_diagonal
    # A batch of dot products would give a thread block to each, however short.
    has_rows = not result.own_indices or any(holders[index] == 1 for index in result.own_indices)
    if not (is_product and is_plain and has_rows):
        raise Unfusable("it is no matrix product")


def _check_types(term: Monomial, result: Tensor) -> None:
    types, wide = [tensor.dtype for tensor in term.tensors], result.dtype
    if any(map(is_integer, (*types, wide))):
        wraps_alike = all(is_integer(one) and one.bytes >= wide.bytes for one in term.roundings | {wide})
        wraps_alike = wraps_alike and all(is_integer(one) and (wide.bytes <= 4 or one.bytes == 8) for one in types)
        if not (wraps_alike and term.factor.is_Integer) or wide == dace.bool_:
            raise Unfusable("its products are rounded or wrap before they are added")
    if len(types) > 2 and common_type(*types) != common_type(*types, wide):
        raise Unfusable("its sums are wider than its three or more operands")
