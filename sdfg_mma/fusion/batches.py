"""Replacing a map or a loop over products by one chain, or by one batched product for each."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dace
from dace import data, nodes
from dace.sdfg.state import LoopRegion

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.insertion import replace_loop_by_state, replace_map, symbols_set_in
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.graph.edits import run_in_turn
from sdfg_mma.graph.uses import Uses
from sdfg_mma.planning.chains import plan_chain
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.fused import ProductChain, add_product
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor

_TILE_SIDE = 64  # from which a lone product fills the tiles of a batched launch


def check_chainable(chain: Chain, arch: GpuArch, precision: str) -> None:
    """Raises an MmaError, with the cause, unless a chain can be one kernel."""
    for result, other in itertools.product(chain.outputs, (*chain.inputs, *chain.outputs)):
        if chain.key(result) != chain.key(other) and may_overlap(result, other):
            raise Unfusable(f"it uses overlapping parts of {result.name}")
    if any(result.is_by_value for link in chain.links for result in link.results):
        raise Unfusable("a result in it is a scalar")
    plan_chain(arch, chain, precision)


def wants_one_kernel(chain: Chain) -> bool:
    extents = [extent for index, extent in chain.links[0].extents.items() if not chain.is_outer(index)]
    if chain.links[0].groups or chain.links[0].is_attention:
        return False
    return bool(chain.links[1:]) or all(one.is_number and one < _TILE_SIDE for one in extents)


@dataclass(frozen=True)
class Batching:
    """A decision to replace a map or a loop."""

    chain: Chain
    as_one_kernel: bool
    remark: str = ""

    def __post_init__(self) -> None:
        picks_result = any(index in self.chain.picks for result in self.chain.outputs for index in result.indices)
        if self.chain.controls and not self.as_one_kernel:
            raise Unfusable(self.remark or "its matrices are too large for one kernel")
        if picks_result and not self.as_one_kernel:
            raise Unfusable(self.remark or "only a chain picks its result by an index array")
        for link, result in itertools.product(self.chain.links, self.chain.outputs):
            is_read = any(source.name == result.name for source in link.sources.values())
            if isinstance(result.desc, data.View) and (is_read or self.chain.links[1:]):
                raise Unfusable(f"it reads and writes the view {result.name}")

    @classmethod
    def preferring_one_kernel(cls, chain: Chain, arch: GpuArch, precision: str) -> "Batching":
        if not wants_one_kernel(chain):
            return cls(chain, False)
        try:
            check_chainable(chain, arch, precision)
        except MmaError as refusal:
            return cls(chain, False, f"the chain is not one kernel, since {refusal}")
        return cls(chain, True)

    def replace_map(self, inside: Scope) -> list[nodes.Node]:
        state, old = inside.state, inside.nodes
        sources = {edge.src.data: edge.src for edge in state.in_edges(inside.entries[0]) if edge.data.data}
        sinks = {edge.dst.data: edge.dst for edge in state.out_edges(inside.exits[0]) if edge.data.data}
        added = self._add(state, inside.uses, sources, sinks)
        replace_map(inside.outer, old, added[0], added[-1])
        return added

    def replace_loop(self, loop: LoopRegion, uses: Uses) -> list[nodes.Node]:
        with replace_loop_by_state(loop, uses, "batched") as state:
            return self._add(state, uses, {}, {})

    def _add(
        self,
        state: dace.SDFGState,
        uses: Uses,
        sources: dict[str, nodes.AccessNode],
        sinks: dict[str, nodes.AccessNode],
    ) -> list[nodes.Node]:
        chain = self.chain
        label = "chain" if self.as_one_kernel else "groups" if chain.links[0].groups else "batch"
        links = [link.noting(label, remark=REORDERS).noting(remark=self.remark) for link in chain.links]
        latest = dict(sources)

        def read(tensor: Tensor) -> Tensor:
            return dataclasses.replace(tensor, access=latest.setdefault(tensor.name, nodes.AccessNode(tensor.name)))

        def connected(link: Contraction, written: dict[str, nodes.AccessNode]) -> Contraction:
            results = {role: one for role, one in link.tensors.items() if role not in link.sources}
            results = {role: dataclasses.replace(one, access=written[one.name]) for role, one in results.items()}
            return link.with_tensors({role: read(tensor) for role, tensor in link.sources.items()} | results)

        def new_accesses(results: list[Tensor], is_last: bool) -> dict[str, nodes.AccessNode]:
            return {one.name: (is_last and sinks.get(one.name)) or nodes.AccessNode(one.name) for one in results}

        added: list[nodes.Node] = []
        if self.as_one_kernel:
            written = new_accesses([result for link in links for result in link.results], is_last=True)
            picks = {index: read(tensor) for index, tensor in chain.picks.items()}
            controls = tuple(control.mapped(read) for control in chain.controls)
            whole = dataclasses.replace(
                chain, links=tuple(connected(link, written) for link in links), picks=picks, controls=controls
            )
            added.append(ProductChain.add(state, whole))
        else:
            links = list(map(_with_batched_temporaries(state.sdfg, chain), links))
            for number, link in enumerate(links, 1):
                written = new_accesses(link.results, is_last=number == len(links))
                link = dataclasses.replace(link, picks={i: one for i, one in chain.picks.items() if i in link.extents})
                added.append(add_product(state, connected(link, written)))
                latest |= written
            run_in_turn(state, added)
        uses.note(state, [one for node in added for one in (*state.predecessors(node), *state.successors(node))])
        return added


def _with_batched_temporaries(sdfg: dace.SDFG, chain: Chain) -> Callable[[Contraction], Contraction]:
    """Gives each temporary a container with room for all elements."""
    containers: dict[str, tuple[str, data.Data]] = {}

    def batched(tensor: Tensor) -> Tensor:
        if tensor.name not in chain.temporaries:
            return tensor
        if tensor.name not in containers:
            shape, storage = [*chain.extents.values(), *tensor.lengths], chain.outputs[0].desc.storage
            name = f"{tensor.name.rstrip('.')}_batch"
            containers[tensor.name] = sdfg.add_transient(name, shape, tensor.dtype, storage, find_new_name=True)
        return Tensor.of(*containers[tensor.name], (*chain.batch_indices, *tensor.indices))

    return lambda link: link.mapped(batched)


def check_nothing_leaks(loop: LoopRegion, free_symbols: Callable[[Any], set[str]]) -> None:
    """The loop's symbols vanish with it."""
    own, inner = symbols_set_in(loop), loop
    while inner is not loop.sdfg:
        region = inner.parent_graph
        used = {name for block in region.nodes() if block is not inner for name in free_symbols(block)}
        used |= {name for edge in region.edges() for name in edge.data.read_symbols()}
        used |= {name for code in region.get_meta_codeblocks() for name in code.get_free_symbols()}
        if leaked := sorted(used & own):
            raise Unfusable(f"{leaked[0]} is used outside it")
        inner = region
