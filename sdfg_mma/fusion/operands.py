"""Moving any elementwise map that prepares A or B into the product, which then computes that operand as it loads it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sdfg_mma.fusion.alignment import common_parts, flattened, new_indices
from sdfg_mma.fusion.epilogues import check_change
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.fusion.target import Target
from sdfg_mma.graph.extents import typical
from sdfg_mma.planning.packing import why_prologue_costs_more
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.flattening import matrix_indices
from sdfg_mma.product.prologue import Prologue
from sdfg_mma.product.tensor import Mode, Tensor

_MOST_OPERANDS = 4  # each takes as many registers as the fragments themselves


def fuse_operands(flow: Flow, product: ProductStatement, target: Target) -> bool:
    """Where that costs no more than a kernel of their own. Returns whether any moved."""

    def why_not(work: Contraction, role: str) -> str:
        return why_prologue_costs_more(target.arch, target.native_product(work), role.upper())

    return compute_operands(flow, product, flow.may_merge, why_not)


def compute_operands(
    flow: Flow,
    product: ProductStatement,
    may_move: Callable[[Any], bool] = lambda node: isinstance(node, MapStatement),
    why_not: Callable[[Contraction, str], str] = lambda *_: "",
) -> bool:
    moved = False
    for role in "ab" * (not product.work.related):
        access = product.work.tensors[role].access
        for producer in filter(may_move, list(flow.graph.pred[access])):
            try:
                if reason := why_not(work := _computing(flow, product, role, producer), role):
                    raise Unfusable(reason)
            except Unfusable as refusal:
                product.refusals[producer] = f"{producer.label} stays apart, since {refusal}"
                continue
            product.refusals.pop(producer, None)
            flow.drop(access, product)
            flow.remove(producer, product)
            flow.update(product, work.noting(*(f"{name} of {role.upper()}" for name in producer.nest.fused)))
            moved = True
    return moved


def _computing(flow: Flow, product: ProductStatement, role: str, producer: MapStatement) -> Contraction:
    work, side = product.work, "ab".index(role)
    operand = work.tensors[role]
    _check_is_only_for(flow, product, operand, producer)
    if work.triangles[side] or work.prologues[side]:
        raise Unfusable("the operand is a triangle, or has a prologue already")
    nest, names = producer.nest, new_indices({*work.extents, *producer.extents})
    if operand.affine and not nest.has_tables:
        nest = flattened(nest, "y", names)
    ((value, result),) = nest.program.stores
    parts = common_parts(operand, result, names)
    if (
        parts is None
        or any(own[1:] for own in parts[0].values())
        or (nest.has_tables and (operand.affine or result.affine))
    ):
        raise Unfusable("the product reads its result in part, or in another shape")
    program = dataclasses.replace(nest.program.split(parts[1]), stores=())
    sources = [source for _, source in program.loads]
    for source in sources:
        flow.check_unchanged(source, until=product, vanishing=producer)
        if any(typical(mode.stride) < 0 for mode in source.modes.values()):
            raise Unfusable(f"it does not step through {source.name} forwards")
    if len(sources) > _MOST_OPERANDS:
        raise Unfusable(f"a prologue takes {_MOST_OPERANDS} operands at most")

    prologues = list(work.prologues)
    prologues[side] = Prologue(program, value)
    changed = work.with_tensors(work.tensors | {role: _pattern(operand, sources)})
    changed = dataclasses.replace(changed, prologues=(prologues[0], prologues[1]))
    _check_indices(changed, sources)
    check_change(work, changed)
    return changed


def _check_is_only_for(flow: Flow, product: ProductStatement, operand: Tensor, producer: MapStatement) -> None:
    if producer.program.reductions:
        raise Unfusable("it reduces, which takes whole lines")
    uses = [source for source in product.sources if source.access is operand.access]
    if len(flow.graph.succ[operand.access]) > 1 or uses[1:] or not flow.is_private(operand.access):
        raise Unfusable(f"{operand.name} is used more than once, or outlives the product")
    if flow.producer_of(operand, product) is not producer:
        raise Unfusable("it has other results too, or has to run before something that the product needs")


def _pattern(operand: Tensor, sources: list[Tensor]) -> Tensor:
    """The largest source, repeated along the indices that it lacks."""
    arrays = [source for source in sources if source.own_indices and 1 in source.desc.strides]
    largest = max(arrays, key=lambda one: (len(one.own_indices) + one.is_table, one.is_table), default=None)
    if largest is None:
        raise Unfusable("it reads no array")
    if len(largest.own_indices) == len(operand.own_indices) and not largest.is_table:
        return largest
    return largest.with_modes(
        Mode(index, operand.extent(index), largest.stride(index)) for index in operand.own_indices
    )


def _check_indices(work: Contraction, sources: list[Tensor]) -> None:
    summed = set(work.a.own_indices + work.b.own_indices) - set(work.y.own_indices)
    if len(summed) != 1:
        raise Unfusable("the product does not sum over exactly one index")
    sides = summed.union(*(indices for indices in matrix_indices(work) if len(indices) == 1))
    if any(source.is_table and not sides.issuperset(source.own_indices) for source in sources):
        raise Unfusable("it gathers for a whole batch")
