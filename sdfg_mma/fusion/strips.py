"""Reductions in a product's epilogue. It combines strips of neighbours, and a small kernel finishes the work."""

import dataclasses

import dace
from dace import nodes
from dace.symbolic import int_ceil

from sdfg_mma.fusion.epilogues import aligned_with, check_change
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.sequences import check_adjacent, in_sequence
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.fusion.target import Target
from sdfg_mma.planning.tilings import FEW, likely
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import STRIP, Elementwise, Reduction
from sdfg_mma.product.flattening import matrix_indices, matrix_sides
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor


def fuse_reductions(flow: Flow, product: ProductStatement, target: Target) -> bool:
    """Returns whether any moved."""
    for consumer in _reducing_readers(flow, product):
        try:
            _fuse(flow, product, consumer, target)
        except Unfusable as refusal:
            product.refusals[consumer] = f"{consumer.label} stays apart, since {refusal}"
        else:
            product.refusals.pop(consumer, None)
            return True
    return False


def _reducing_readers(flow: Flow, product: ProductStatement) -> list[MapStatement]:
    readers = (reader for result in product.work.whole_results for reader in flow.graph.succ[result.access])
    return [reader for reader in dict.fromkeys(readers) if flow.may_merge(reader) and reader.program.reductions]


def _fuse(flow: Flow, product: ProductStatement, consumer: MapStatement, target: Target) -> None:
    _check_gain(flow, product, consumer)
    check_adjacent(flow, product, consumer)
    if any(orders and not flow.is_before(one, product) for one, _, orders in flow.graph.in_edges(consumer, "orders")):
        raise Unfusable("it has to wait for something that the product need not")
    work, nest = aligned_with(product.work, consumer.nest)
    index, sdfg = _strip_index(work, nest), flow.state.sdfg
    strips = [_new_strips(sdfg, work, index, nest.program.types[step.target]) for step in nest.program.reductions]
    try:
        rest = _after_strips(nest, index, strips)
        if any(source.access is result.access for source in rest.sources for result in product.results):
            raise Unfusable("it reads the product at more than one place")
        earlier = work.epilogue or Elementwise.storing(work.y)
        work = work.with_epilogue(in_sequence(flow, product, earlier, consumer, _up_to_strips(nest, index, strips)))
        check_change(product.work, work)
        target.native_product(work)
    except Unfusable:
        for tensor in strips:
            del sdfg.arrays[tensor.name]
        raise
    kinds = [step.code for step in nest.program.reductions]
    names = nest.fused[: max(place for place, name in enumerate(nest.fused, 1) if name in kinds or place == 1)]
    rest = dataclasses.replace(rest, fused=(*kinds, *nest.fused[len(names) :]))
    flow.divide(product, work.noting(*names, remark=REORDERS if nest.rounding_types else ""), consumer, rest)


def _check_gain(flow: Flow, product: ProductStatement, consumer: MapStatement) -> None:
    """It costs the product its fastest store, which is worth it only if that has nothing left to do."""
    if min(map(likely, matrix_sides(product.work))) <= FEW:
        raise Unfusable("the product is a vector, whose kernel reduces along K alone")
    for result in product.work.whole_results:
        readers = flow.graph.succ[result.access]
        if not (flow.is_private(result.access) and set(readers) <= set(_reducing_readers(flow, product))):
            raise Unfusable(f"{result.name} is written in any case")
    nest = consumer.nest
    if any(stage and nest.varying[value] & nest.reduced for value, stage in nest.stages.items()):
        raise Unfusable("it goes over the product again once it has reduced it")
    if any(len(result.own_indices) == len(nest.extents) for result in nest.results):
        raise Unfusable("it writes as many elements as the product has")


def _strip_index(work: Contraction, nest: Nest) -> str:
    """Threads hold more neighbouring columns than rows."""
    for indices in matrix_indices(work)[::-1]:
        if indices and indices[-1] in nest.reduced and likely(nest.extents[indices[-1]]) >= STRIP:
            return indices[-1]
    raise Unfusable(f"it reduces over the batch, or over fewer than {STRIP} neighbours")


def _new_strips(sdfg: dace.SDFG, work: Contraction, index: str, dtype: dace.typeclass) -> Tensor:
    """One strip follows another, so that neighbouring threads write neighbouring parts."""
    indices = work.y.own_indices
    extents = {own: work.extents[own] for own in indices} | {index: int_ceil(work.extents[index], STRIP)}
    strides, size = {}, 1
    for own in [*(own for own in reversed(indices) if own != index), index]:
        strides[own], size = size, size * extents[own]
    name, desc = sdfg.add_transient(
        "strips",
        [extents[own] for own in indices],
        dtype,
        dace.StorageType.GPU_Global,
        strides=[strides[own] for own in indices],
        total_size=size,
        find_new_name=True,
    )
    tensor = Tensor.of(name, desc.clone(), tuple(indices))
    return dataclasses.replace(tensor, access=nodes.AccessNode(name), root=(sdfg, name))


def _up_to_strips(nest: Nest, index: str, strips: list[Tensor]) -> Elementwise:
    program = nest.program
    stores = tuple((step.target, tensor) for step, tensor in zip(program.reductions, strips, strict=True))
    return dataclasses.replace(program, stores=stores).reducing_over({own: [index] for own in nest.reduced}).pruned()


def _after_strips(nest: Nest, index: str, strips: list[Tensor]) -> Nest:
    program, order = nest.program, [mode.index for mode in strips[0].by_stride]
    over = [own for own in order if own in nest.reduced]
    types, loads, steps = list(program.types), list(program.loads), []
    for step in program.steps:
        if isinstance(step, Reduction):
            loads.append((len(types), strips[program.reductions.index(step)]))
            step = Reduction.of(step.code, len(types), step.target, over, is_innermost=order[-1] in over)
            types.append(types[step.target])
        steps.append(step)
    program = Elementwise(tuple(types), tuple(loads), tuple(steps), program.stores).pruned()
    return dataclasses.replace(nest, program=program, extents=nest.extents | {index: strips[0].extent(index)})
