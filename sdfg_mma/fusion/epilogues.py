"""Moving the elementwise maps around a product's result into its epilogue."""

import dataclasses

import sympy

from sdfg_mma.fusion.alignment import common_parts, new_indices
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.monomials import is_zeroing
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.sequences import check_adjacent, check_length, in_sequence
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.graph.extents import provably_equal, typical
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import PRODUCT, Elementwise
from sdfg_mma.product.flattening import SHORTEST_SIDE, matrix_sides
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.tensor import Parts
from sdfg_mma.product.writer import ProgramWriter


def fuse_epilogue(flow: Flow, product: ProductStatement) -> bool:
    """Returns whether anything moved."""
    rounds = 0
    while any(_try(flow, product, neighbour) for neighbour in _neighbours(flow, product)):
        rounds += 1
    return rounds > 0


def fuse_start(flow: Flow, product: ProductStatement) -> bool:
    """A map that fills the array that the product then adds to, as with zeros or a bias, joins the epilogue."""
    work = product.work
    if work.addend is None or work.beta != 1 or work.epilogue or not work.addend.is_same(work.y):
        return False
    access = work.addend.access
    start, *others = flow.graph.pred[access] or [None]
    if others or not isinstance(start, MapStatement) or list(flow.graph.succ[access]) != [product]:
        return False
    if start.results[1:] or start.program.reductions or len(start.results[0].own_indices) != len(start.extents):
        return False
    try:
        if any(flow.is_before(later, product) for later in flow.waiting_for(start, product)):
            raise Unfusable("it has to run before something that the product needs")
        joined = _with_producer(flow, product, start, with_addend_in_epilogue(work))
        check_change(work, joined)
    except Unfusable as refusal:
        product.refusals[start] = f"{start.label} stays apart, since {refusal}"
        return False
    flow.drop(access, product)
    flow.remove(start, product)
    plain = dataclasses.replace(work, addend=None, beta=sympy.S.Zero, accumulator_type=joined.accumulator_type)
    flow.update(product, plain if is_zeroing(start.program) else joined.noting(*start.nest.fused))
    return True


def with_addend_in_epilogue(work: Contraction) -> Contraction:
    """If it is simply added. The epilogue gets the sums unrounded, so no bit changes."""
    if work.addend is None or work.beta != 1:
        return work
    sums, rest = Arithmetic.of(work).sums, work.epilogue or Elementwise.storing(work.y)
    writer = ProgramWriter(Elementwise((sums,), (), (), ()))
    total = writer.combine("sum", writer.load(work.addend), PRODUCT, work.result_type)
    start, rest = writer.program, writer.program.adopting(rest, {PRODUCT: total})
    program = Elementwise(rest.types, start.loads + rest.loads, start.steps + rest.steps, rest.stores)
    return dataclasses.replace(work, addend=None, beta=sympy.S.Zero, accumulator_type=sums).with_epilogue(program)


def _neighbours(flow: Flow, product: ProductStatement) -> list[MapStatement]:
    """Those that use its results, and those that only prepare an operand of its epilogue."""
    found, epilogue = [], product.work.epilogue
    for reader in (reader for result in product.work.whole_results for reader in flow.graph.succ[result.access]):
        if isinstance(reader, MapStatement):
            found.append(reader)
        elif reader in flow.unread:
            product.refusals[reader] = f"{reader.label} stays apart, since {flow.unread[reader]}"
    for _, source in epilogue.loads if epilogue else ():
        if (producer := flow.producer_of(source, product)) and list(flow.graph.succ[source.access]) == [product]:
            found.append(producer)
    return list(dict.fromkeys(found))


def _try(flow: Flow, product: ProductStatement, neighbour: MapStatement) -> bool:
    try:
        check_length(product.work.epilogue, neighbour.program)
        follows = any(flow.graph.has_edge(result.access, neighbour) for result in product.results)
        work = (
            _with_consumer(flow, product, neighbour)
            if follows
            else _with_producer(flow, product, neighbour, product.work)
        )
        check_change(product.work, work)
    except Unfusable as refusal:
        product.refusals[neighbour] = f"{neighbour.label} stays apart, since {refusal}"
        return False
    product.refusals.pop(neighbour, None)
    if follows:
        flow.update(product, work.noting(*neighbour.nest.fused), neighbour)
    else:
        flow.drop(neighbour.results[0].access, product)
        flow.remove(neighbour, product)
        flow.update(product, work.noting(*neighbour.nest.fused))
    return True


def _with_consumer(flow: Flow, product: ProductStatement, consumer: MapStatement) -> Contraction:
    check_adjacent(flow, product, consumer)
    is_shared = any(
        len(flow.graph.succ[one.access]) > 1 for one in product.results if flow.graph.has_edge(one.access, consumer)
    )
    if is_shared and _only_feeds_reduction(flow, consumer):
        raise Unfusable("the product would write one more array, which a reduction can compute as it reads")
    work, nest = aligned_with(product.work, consumer.nest)
    epilogue = work.epilogue or Elementwise.storing(work.y)
    if nest.reduced or any(sorted(result.own_indices) != sorted(work.y.own_indices) for result in nest.results):
        raise Unfusable("it sums over the product")
    return work.with_epilogue(in_sequence(flow, product, epilogue, consumer, nest.program))


def _only_feeds_reduction(flow: Flow, statement: MapStatement) -> bool:
    if not flow.may_merge(statement) or statement.program.reductions:
        return False
    while not statement.program.reductions:
        (result, *others) = statement.results
        readers = list(flow.graph.succ[result.access])
        if others or len(readers) != 1 or not (flow.is_private(result.access) and flow.may_merge(readers[0])):
            return False
        (statement,) = readers
    return True


def aligned_with(work: Contraction, nest: Nest) -> tuple[Contraction, Nest]:
    """In the same indices. A reshape of the result splits those of the product."""
    names = new_indices({*work.extents, *nest.extents})
    nest = nest.split({index: [(next(names), extent)] for index, extent in nest.extents.items()})
    pairs = [(result, source) for source in nest.sources for result in work.whole_results if source.name == result.name]
    if not any(result.covers_the_same(source) for result, source in pairs):
        raise Unfusable("it reads only a part of the product")
    found = (common_parts(result, source, names) for result, source in pairs)
    if (parts := next(filter(None, found), None)) is None:
        raise Unfusable("it runs along a diagonal, backwards, or in a shape that cuts across the product's rows")
    _check_split(work, parts[0])
    work, nest = work.split(parts[0]), nest.split(parts[1])
    if nest.extents.keys() != set(work.y.own_indices):
        raise Unfusable("it broadcasts the product to a larger shape")
    _check_operands(nest.program)
    return work, nest


def _check_split(work: Contraction, parts: Parts) -> None:
    if any(len(own) > 1 for own in parts.values()) and any(
        [*work.triangles, *work.prologues, work.epilogue and work.epilogue.reductions]
    ):
        raise Unfusable("it reshapes a product with a triangle, a prologue or a reduction")


def _check_operands(program: Elementwise) -> None:
    for tensor in program.operands.values():
        if tensor.is_table:
            raise Unfusable(f"each iteration takes more than one element of {tensor.name}")
        if tensor.affine and any(typical(mode.stride) < 0 for mode in tensor.modes.values()):
            raise Unfusable(f"it does not step through {tensor.name} forwards")


def _with_producer(flow: Flow, product: ProductStatement, producer: MapStatement, work: Contraction) -> Contraction:
    epilogue, ((result_value, result),) = work.epilogue, producer.program.stores
    assert epilogue is not None
    uses = [source for source in work.sources.values() if source.access is result.access]
    if len(uses) > 1 or not uses[0].covers_the_same(result):
        raise Unfusable("the epilogue reads its result at more than one place, or only in part")
    for source in producer.sources:
        flow.check_unchanged(source, until=product, vanishing=producer, overlooking=result.access)
    if (value := next((value for value, source in epilogue.loads if source is uses[0]), None)) is None:
        raise Unfusable("it prepares no operand of the epilogue")
    if (parts := common_parts(uses[0], result, new_indices(work.extents))) is None or any(
        own[1:] for own in parts[0].values()
    ):
        raise Unfusable("the epilogue reads its result along a diagonal, or in another shape")
    _check_operands(program := producer.program.split(parts[1]))
    joined = epilogue.adopting(program, {result_value: value})
    loads = [(own, source) for own, source in epilogue.loads if own != value]
    loads += [(own, dataclasses.replace(source, late=uses[0].late)) for own, source in joined.loads]
    return work.with_epilogue(Elementwise(joined.types, tuple(loads), joined.steps + epilogue.steps, epilogue.stores))


def check_change(before: Contraction, after: Contraction) -> None:
    """Raises Unfusable if a neighbour would make a product race with itself, or leave its tiles half empty."""
    if clash := clash_in(before) or clash_in(after):
        raise Unfusable(f"the product would overwrite {clash.name} while it still needs that")
    # Indices that some operand does not step through as one become a batch, whose matrices are smaller.
    for old, new in zip(matrix_sides(before), matrix_sides(after), strict=True):
        if new.is_number and new < SHORTEST_SIDE and not provably_equal(old, new):
            raise Unfusable(f"the product would fall into matrices with a side of {new}")
