"""Folding what prepares A or B into the product: transposes, conjugations, factors and widening casts."""

import dataclasses
import functools

import sympy

from sdfg_mma.arch.types import can_leave_range, holds, is_complex, is_integer
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.monomials import monomial_of
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.contraction import UNSCALED, Contraction
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Step
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.tensor import Tensor

REORDERS = "may differ from the unfused result within rounding error"


def fuse_prologue(
    flow: Flow, product: ProductStatement, *, only_moves: bool = False, keeps_range: bool = False
) -> bool:
    """Returns whether anything was folded.

    `only_moves` leaves all but transposes and copies, and `keeps_range` the factors without which sums might overflow.
    """
    folded = 0
    for role in "ab" * (not product.work.related):
        while (producer := flow.producer_of(operand := product.work.tensors[role], product)) is not None:
            if (only_moves and producer.program.steps) or product.work.prologues["ab".index(role)]:
                break
            vanishes = _is_last_use(flow, product, operand)
            try:
                work = _folded(flow, product, role, producer)
                if keeps_range and work.scales != UNSCALED and can_leave_range(*work.operand_types):
                    break
            except Unfusable as refusal:
                product.refusals[producer] = f"{producer.label} stays apart, since {refusal}"
                break
            product.refusals.pop(producer, None)
            if vanishes:
                flow.drop(operand.access, product)
                flow.remove(producer, product)
            flow.update(product, work)
            folded += 1
    return folded > 0


def _is_last_use(flow: Flow, product: ProductStatement, operand: Tensor) -> bool:
    uses = [source for source in product.sources if source.access is operand.access]
    return len(flow.graph.succ[operand.access]) == len(uses) == 1


def _folded(flow: Flow, product: ProductStatement, role: str, producer: MapStatement) -> Contraction:
    work, (result,), term = product.work, producer.results, monomial_of(producer.program, flow.scope.argument_for)
    operand, side = work.tensors[role], "ab".index(role)
    conjugates = any(term.conjugated)
    term = term.conjugate() if work.conjugated[side] else term
    flags = dict(zip(map(id, term.tensors), term.conjugated, strict=True))
    scalars = [tensor for tensor in term.tensors if not tensor.own_indices]
    if len(term.tensors) - len(scalars) != 1:
        raise Unfusable("it is no transpose, scaling or widening of one operand")
    (source,) = (tensor for tensor in term.tensors if tensor.own_indices)
    if source.affine or source.is_table or operand.affine or result.affine:
        raise Unfusable("it gathers, reverses or reshapes")
    if set(source.own_indices) != producer.extents.keys():
        raise Unfusable("it broadcasts")
    if not result.covers_the_same(Tensor.of(result.name, result.desc, ())):
        raise Unfusable(f"it fills only a part of {result.name}")
    is_scaled = term.factor != 1 or scalars
    if is_scaled and (is_integer(source.dtype) or symbols_of([term.factor]).keys() & flow.varying):
        raise Unfusable("it scales integers, which may wrap, or its factor changes between iterations")
    if is_scaled and work.triangles[side]:
        raise Unfusable(f"it scales a {work.triangles[side]} matrix; pass alpha instead")
    if any(flags[id(scalar)] for scalar in scalars):
        raise Unfusable("it conjugates a complex factor")
    is_wide = can_leave_range(source.dtype, work.operand_types[1 - side])
    if scalars and is_wide:
        raise Unfusable(f"its factor {scalars[0].name} is no argument of the program, and the sums might overflow")
    # A kernel scales an operand before it conjugates it.
    scales, conjugates_scale = list(work.scales), flags[id(source)] and not _is_real(term.factor * work.scales[side])
    if conjugates_scale or (term.factor.free_symbols and scales[side if is_wide else 1 - side].free_symbols):
        raise Unfusable("its factor meets a conjugation, or another factor with which it might overflow")
    scales[side] *= term.factor
    for tensor in term.tensors:
        flow.check_unchanged(
            tensor, until=product, vanishing=producer if _is_last_use(flow, product, operand) else None
        )

    moved = operand.within(source, [None if index is None else result.indices.index(index) for index in source.indices])
    folded = dataclasses.replace(work.with_tensors(work.tensors | {role: moved}), scales=(scales[0], scales[1]))
    folded = dataclasses.replace(folded, accumulator_type=Arithmetic.of(work).sums)
    conjugated = (flags[id(source)], work.conjugated[1]) if role == "a" else (work.conjugated[0], flags[id(source)])
    folded = dataclasses.replace(folded, conjugated=conjugated)
    folded = functools.reduce(_scaled_by, scalars, folded)
    if folded.epilogue and clash_in(folded):
        raise Unfusable(f"the product would overwrite {source.name} while it still needs that")
    name = f"{'conjugate' if conjugates else 'cast' if producer.program.steps else producer.label} of {role.upper()}"
    return folded.noting("alpha" if is_scaled else name, remark=REORDERS)


def _is_real(factor: sympy.Expr) -> bool:
    return not factor.has(sympy.I) and not any(map(is_complex, symbols_of([factor]).values()))


def _scaled_by(work: Contraction, scalar: Tensor) -> Contraction:
    """A factor that lies in memory becomes the epilogue's first step, if that sees the sums unrounded."""
    dtype, epilogue = work.result_type, work.epilogue or Elementwise.storing(work.y)
    if work.addend or dtype != Arithmetic.of(work).sums or is_integer(scalar.dtype) or not holds(dtype, scalar.dtype):
        raise Unfusable(f"its factor {scalar.name} is no argument of the program, and the product is rounded")
    factor, scaled = len(epilogue.types), len(epilogue.types) + 1

    def number(value: int) -> int:
        return scaled if value == PRODUCT else value

    code = f"_to = _sums * dace.{dtype.to_string()}(_factor)"
    first = Step("scale", code, {"_sums": PRODUCT, "_factor": factor}, {"_to": scaled})
    steps = first, *(step.renumbered(number) for step in epilogue.steps)
    stores = tuple((number(value), result) for value, result in epilogue.stores)
    loads = *epilogue.loads, (factor, scalar)
    return work.with_epilogue(Elementwise((*epilogue.types, scalar.dtype, dtype), loads, steps, stores))
