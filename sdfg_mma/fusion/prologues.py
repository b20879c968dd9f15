"""Folding what prepares A or B into the product: transposes, factors and widening casts."""

import dataclasses

from sdfg_mma.arch.types import is_integer
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.monomials import monomial_of
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.extents import symbols_of
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.tensor import Contraction, Tensor

REORDERS = "may differ from the unfused result within rounding error"


def fuse_prologue(flow: Flow, product: ProductStatement, *, only_moves: bool = False) -> bool:
    """Returns whether anything was folded. `only_moves` leaves all but transposes and copies."""
    folded = 0
    for role in "ab":
        while (producer := flow.producer_of(operand := product.work.tensors[role], product)) is not None:
            if only_moves and producer.program.steps:
                break
            try:
                work = _folded(flow, product, role, producer)
            except Unfusable as refusal:
                product.refusals[producer] = f"{producer.label} stays apart, since {refusal}"
                break
            product.refusals.pop(producer, None)
            still_read = any(source.access is operand.access for source in work.sources.values())
            if len(flow.graph.succ[operand.access]) == 1 and not still_read:
                flow.drop(operand.access, product)
                flow.remove(producer, product)
            flow.update(product, work)
            folded += 1
    return folded > 0


def _folded(flow: Flow, product: ProductStatement, role: str, producer: MapStatement) -> Contraction:
    work, (result,), term = product.work, producer.results, monomial_of(producer.program, flow.scope)
    operand = work.tensors[role]
    if len(term.tensors) != 1:
        raise Unfusable("it is no transpose, scaling or widening of one operand")
    (source,) = term.tensors
    if source.is_by_value or set(source.own_indices) != producer.extents.keys():
        raise Unfusable("it broadcasts")
    if not result.covers_the_same(Tensor.of(result.name, result.desc, ())):
        raise Unfusable(f"it fills only a part of {result.name}")
    if term.factor != 1 and (is_integer(source.dtype) or symbols_of([term.factor]).keys() & flow.varying):
        raise Unfusable("it scales integers, which may wrap, or its factor changes between iterations")
    flow.check_unchanged(source, until=product)

    moved = operand.within(source, [None if index is None else result.indices.index(index) for index in source.indices])
    folded = dataclasses.replace(work.with_tensors(work.tensors | {role: moved}), alpha=work.alpha * term.factor)
    folded = dataclasses.replace(folded, accumulator_type=Arithmetic.of(work).sums)
    if work.epilogue and clash_in(folded):
        raise Unfusable(f"the product would overwrite {source.name} while it still needs that")
    name = (
        "alpha" if term.factor != 1 else f"{producer.label if not producer.program.steps else 'cast'} of {role.upper()}"
    )
    return folded.noting(name, REORDERS)
