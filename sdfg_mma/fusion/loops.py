"""Loops whose passes are independent, and maps over array operations, as fused maps with one more index."""

import dataclasses
import itertools
from dataclasses import dataclass

import dace
import networkx as nx
from dace import nodes
from dace.sdfg.state import LoopRegion

from sdfg_mma.fusion.alignment import new_indices
from sdfg_mma.fusion.bodies import axes_of_loop
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.insertion import replace_loop, replace_node
from sdfg_mma.fusion.merging import merge_with_producers
from sdfg_mma.fusion.placement import Placement
from sdfg_mma.fusion.scope import Axis, Scope, Unfusable, never_meet, swept
from sdfg_mma.fusion.statements import MapStatement, check_nest
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.graph.scopes import is_view
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.contraction import is_result
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import may_overlap


@dataclass(frozen=True)
class Lifting:
    """A decision to replace a loop or a map by nests that follow each other."""

    nests: list[Nest]

    @classmethod
    def of_loop(cls, loop: LoopRegion, uses: Uses, placement: Placement) -> "Lifting":
        axes, (body, *others) = axes_of_loop(loop, uses), loop.nodes()
        if others or not isinstance(body, dace.SDFGState):
            raise Unfusable("its body branches, loops, or reads an index from an array")
        return cls._of(Scope(body, uses, is_body=True), axes, placement)

    @classmethod
    def of_map(cls, inside: Scope, placement: Placement) -> "Lifting":
        if not all(map(placement.is_ours, inside.entries)):
            raise Unfusable("it has a schedule of its own")
        return cls._of(inside, inside.axes, placement)

    @classmethod
    def _of(cls, body: Scope, axes: dict[str, Axis], placement: Placement) -> "Lifting":
        merge_with_producers(flow := Flow(body.general(), placement=placement))
        for node in flow.graph:
            is_data = isinstance(node, nodes.AccessNode) and not (is_view(body.state, node) and node in body.children)
            if not (is_data or flow.may_merge(node)):
                raise Unfusable(f"its body holds {node.label}, which is no map or reduction on the GPU")
        if flow.unread_copies:
            raise Unfusable("its body holds a copy that adds, or changes memories")
        if any(axis.count.is_number and axis.count < 1 for axis in axes.values()):
            raise Unfusable("it never runs")
        passes = [node.nest for node in nx.topological_sort(flow.graph) if isinstance(node, MapStatement)]
        nests = [_over_all(nest, axes) for nest in passes]
        if not nests:
            raise Unfusable("it does nothing")
        _check_independent(passes, nests, axes)
        for nest in nests:
            check_nest(nest)
        return cls(nests)

    def replace_loop(self, loop: LoopRegion, uses: Uses) -> None:
        replace_loop(loop, uses, self.nests)

    def replace_map(self, inside: Scope) -> None:
        replace_node(inside.outer, inside.entries[0], self.nests)


def _over_all(nest: Nest, axes: dict[str, Axis]) -> Nest:
    """Each axis becomes an index."""
    if symbols_of(nest.extents.values()).keys() & axes.keys():
        raise Unfusable("its passes differ in size")
    indices = dict(
        zip((name for name, axis in axes.items() if axis.count != 1), new_indices(nest.extents), strict=False)
    )
    places = {
        name: axis.start + axis.step * (position(indices[name]) if name in indices else 0)
        for name, axis in axes.items()
    }
    # Other passes have written before.
    program = nest.program.mapped(lambda tensor: dataclasses.replace(swept(tensor, axes, indices), late=True))
    extents = {index: axes[name].count for name, index in indices.items()} | nest.extents
    return dataclasses.replace(nest, program=program.substituted(places), extents=extents, fused=("loop", *nest.fused))


def _check_independent(passes: list[Nest], nests: list[Nest], axes: dict[str, Axis]) -> None:
    """Whatever touches a result does so in the one pass that writes it."""
    tensors = [
        (role, one_pass.program.operands[role], whole)
        for one_pass, nest in zip(passes, nests, strict=True)
        for role, whole in nest.program.operands.items()
    ]
    for (role, result, all_results), (_, other, all_others) in itertools.product(tensors, tensors):
        if is_result(role) and may_overlap(all_results, all_others):
            running = (name for name, axis in axes.items() if axis.count != 1)
            if result.name != other.name or not all(never_meet(result, other, name, axes) for name in running):
                raise Unfusable(f"its passes may meet in {result.name}")
