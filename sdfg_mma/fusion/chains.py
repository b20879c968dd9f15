"""Finding chains among batched products that follow each other, as NumPy and einsums spell them."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import dace
import networkx as nx
import sympy
from dace import data, nodes

from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.bodies import check_independent, check_temporaries
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import ProductStatement, Statement
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.planning.chains import LONGEST_SIDE
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.flattening import SHORTEST_SIDE
from sdfg_mma.product.fused import ProductChain
from sdfg_mma.product.tensor import Tensor

_MANY = 256  # elements that keep a GPU busy, though each goes to a single warp


@dataclass(eq=False, kw_only=True)
class ChainStatement(Statement):
    chain: Chain

    @property
    def sources(self) -> list[Tensor]:
        return self.chain.inputs

    @property
    def results(self) -> list[Tensor]:
        return self.chain.outputs

    def add_to(self, state: dace.SDFGState) -> nodes.Node:
        return ProductChain.add(state, self.chain)


def fuse_chains(flow: Flow, is_one_kernel: Callable[[Chain], bool]) -> None:
    small = [product for product in flow.products if _may_be_link(product.work)]
    links = nx.Graph()
    links.add_nodes_from(small)
    links.add_edges_from(
        (one, reader)
        for one in small
        for result in one.results
        for reader in flow.graph.succ[result.access]
        if reader in links
    )
    for members in [sorted(part, key=flow.depth) for part in nx.connected_components(links)]:
        if flow.may_unite(members) and (chain := next(filter(is_one_kernel, _chains(flow, members)), None)):
            flow.unite(members, ChainStatement(label=members[-1].label, nodes=[], chain=chain))


def _may_be_link(work: Contraction) -> bool:
    """Its result has a batch in front, and all else is short."""
    (first, *inner), extents = work.y.own_indices or [""], work.extents
    others = (extent for index, extent in extents.items() if index not in work.y.own_indices[:-2] and index != first)
    is_plain = not any(tensor.affine or tensor.is_table for tensor in work.tensors.values())
    is_plain = is_plain and not (work.related or any(program.reductions for program in work.programs))
    is_batch = len(inner) > 1 or (inner and first in work.a.own_indices and first in work.b.own_indices)
    return bool(is_plain and is_batch and all(extent.is_number and extent <= LONGEST_SIDE for extent in others))


def _chains(flow: Flow, members: list[ProductStatement]) -> Iterator[Chain]:
    """With ever more of the last result's indices as the batch."""
    last = members[-1].work
    for count in range(1, max(2, len(last.y.own_indices) - 1)):
        try:
            chain = _chain(flow, members, last.y.own_indices[:count])
        except MmaError:
            continue
        sides = [extent for link in chain.links for index, extent in link.extents.items() if not chain.is_outer(index)]
        if not all(side.is_number for side in sides):
            continue
        is_busy = max(sides) < SHORTEST_SIDE or not chain.count.is_number or chain.count >= _MANY
        is_shared = set(chain.batch_indices) <= set(chain.links[0].a.own_indices) & set(chain.links[0].b.own_indices)
        if is_busy and (members[1:] or (is_shared and "contraction" in last.fused)):
            yield chain


def _chain(flow: Flow, members: list[ProductStatement], batch: list[str]) -> Chain:
    extents = {f"element_{number}": members[-1].work.extents[index] for number, index in enumerate(batch)}
    links = _in_one_batch(members, dict(zip(batch, extents, strict=True)), extents)
    written = [result for link in links for result in link.results]
    inner = {one.access for one in written if set(flow.graph.succ[one.access]) <= set(members)}
    temporaries = {one.name for one in written if one.access in inner and flow.is_private(one.access)}

    def per_element(tensor: Tensor) -> Tensor:
        if tensor.name not in temporaries:
            return dataclasses.replace(tensor, late=True)  # other elements have written before
        if not tensor.covers_the_same(Tensor.of(tensor.name, tensor.desc, ())):
            raise Unfusable(f"it uses {tensor.name} in parts")
        own = {index: tensor.extent(index) for index in tensor.own_indices if index not in extents}
        return Tensor.of(tensor.name, data.Array(tensor.dtype, [*own.values()] or [1]), (*own,) or (None,))

    places = {
        (one.name, one.axes(index)[0], index)
        for link in links
        for one in link.tensors.values()
        for index in extents
        if one.name in temporaries and one.axes(index)
    }
    if len(places) != len(temporaries) * len(extents):
        raise Unfusable("its elements trade values")
    links = [link.mapped(per_element).noting("chain", remark=REORDERS) for link in links]
    chain = Chain(tuple(links), tuple(extents), {}, frozenset(temporaries))
    kept = {one.access for one in chain.outputs}
    if not kept or any(one.access not in kept | inner for one in written):
        raise Unfusable("something else reads a result that it overwrites")
    check_temporaries(chain)
    check_independent(chain)
    return chain


def _in_one_batch(
    members: list[ProductStatement], start: dict[str, str], extents: dict[str, sympy.Expr]
) -> list[Contraction]:
    """The names of the batch's indices spread from the last product, through the arrays that two share."""
    works, pending = {members[-1]: _renamed(members[-1].work, start, extents)}, [members[-1]]
    while pending:
        known = works[pending.pop()].tensors.values()
        for member in [one for one in members if one not in works]:
            shared = (
                (own, other) for own in member.work.tensors.values() for other in known if own.access is other.access
            )
            names = (
                {
                    index: name
                    for index, name in zip(own.indices, other.indices, strict=True)
                    if index and name in extents
                }
                for own, other in shared
            )
            if found := next((one for one in names if len(one) == len(extents)), None):
                works[member] = _renamed(member.work, found, extents)
                pending.append(member)
    if len(works) < len(members):
        raise Unfusable("not all its products have the batch")
    return [works[member] for member in members]


def _renamed(work: Contraction, names: dict[str, str], extents: dict[str, sympy.Expr]) -> Contraction:
    work = work.split({index: [(name, extents[name])] for index, name in names.items()})
    lengths = (
        (one.extent(index), extents[index]) for one in work.tensors.values() for index in extents if index in one.modes
    )
    if not (extents.keys() <= set(work.y.own_indices) and all(provably_equal(*pair) for pair in lengths)):
        raise Unfusable("it sums over the batch, or the batches may differ")
    return work
