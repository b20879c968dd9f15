"""Moving the elementwise maps around a product's result into its epilogue."""

import dataclasses

from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.maps import with_sums_spelled_out
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import MapStatement, ProductStatement
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import Elementwise, position
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.tensor import Tensor


def fuse_epilogue(flow: Flow, product: ProductStatement) -> bool:
    """Returns whether anything moved."""
    rounds = 0
    while any(_try(flow, product, neighbour) for neighbour in _neighbours(flow, product)):
        rounds += 1
    return rounds > 0


def _neighbours(flow: Flow, product: ProductStatement) -> list[MapStatement]:
    """Those that use its results, and those that only prepare an operand of its epilogue."""
    found, epilogue = [], product.work.epilogue
    for reader in (reader for result in product.results for reader in flow.graph.succ[result.access]):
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
        follows = any(flow.graph.has_edge(result.access, neighbour) for result in product.results)
        work = (_with_consumer if follows else _with_producer)(flow, product, neighbour)
        if clash := clash_in(product.work) or clash_in(work):
            raise Unfusable(f"the product would overwrite {clash.name} while it still needs that")
    except Unfusable as refusal:
        product.refusals[neighbour] = f"{neighbour.label} stays apart, since {refusal}"
        return False
    product.refusals.pop(neighbour, None)
    if follows:
        flow.update(product, work.noting(neighbour.label), neighbour)
    else:
        flow.drop(neighbour.results[0].access, product)
        flow.remove(neighbour, product)
        flow.update(product, work.noting(neighbour.label))
    return True


def _with_consumer(flow: Flow, product: ProductStatement, consumer: MapStatement) -> Contraction:
    epilogue, graph = product.work.epilogue or Elementwise.storing(product.work.y), flow.graph
    own = {result.access for result in product.results}
    if any(flow.is_before(product, earlier) for earlier in graph.pred[consumer] if earlier not in (*own, product)):
        raise Unfusable("it also needs something else that is computed from the product")
    if any(
        len(graph.pred[access]) > 1 or graph.has_edge(access, product) for access in own & graph.pred[consumer].keys()
    ):
        raise Unfusable("something else writes what it reads of the product, too")
    program = with_sums_spelled_out(consumer, flow.scope)
    pairs = ((one, other) for _, one in program.loads for other in product.results if one.covers_the_same(other))
    if (pair := next(pairs, None)) is None:
        raise Unfusable("it reads only a part of the product")
    program = _in_our_indices(consumer, program, *pair)
    if any(sorted(filter(None, result.indices)) != sorted(product.work.y.own_indices) for _, result in program.stores):
        raise Unfusable("it sums over the product")

    held = [*epilogue.stores, *epilogue.loads]
    shared = {value: ours for value, one in program.loads for ours, other in reversed(held) if one.is_same(other)}
    for source in (source for value, source in program.loads if value not in shared and source.access in own):
        raise Unfusable(f"it reads {source.name} at more than one place")
    joined = epilogue.adopting(program, shared)

    def is_needed(result: Tensor) -> bool:
        is_overwritten = any(result.is_same(later) for _, later in joined.stores)
        has_readers = any(reader is not consumer for reader in graph.succ[result.access])
        if is_overwritten and has_readers:
            raise Unfusable(f"it overwrites {result.name}, which something else reads first")
        return has_readers or not (is_overwritten or flow.is_private(result.access))

    is_late = any(not result.root[0].arrays[result.root[1]].transient for result in product.results)
    loads = [
        (value, dataclasses.replace(source, late=is_late))
        for value, source in joined.loads
        if value >= len(epilogue.types)
    ]
    # The newest result comes first, and takes the tuned way out.
    stores = *joined.stores, *((value, result) for value, result in epilogue.stores if is_needed(result))
    whole = Elementwise(joined.types, (*epilogue.loads, *loads), epilogue.steps + joined.steps, stores)
    return product.work.with_epilogue(whole)


def _with_producer(flow: Flow, product: ProductStatement, producer: MapStatement) -> Contraction:
    epilogue, ((result_value, result),) = product.work.epilogue, producer.program.stores
    assert epilogue is not None
    uses = [source for source in product.sources if source.access is result.access]
    if len(uses) > 1 or not uses[0].covers_the_same(result):
        raise Unfusable("the epilogue reads its result at more than one place, or only in part")
    for source in producer.sources:
        flow.check_unchanged(source, until=product)
    if (value := next((value for value, source in epilogue.loads if source is uses[0]), None)) is None:
        raise Unfusable("it prepares no operand of the epilogue")
    program = _in_our_indices(producer, producer.program, result, uses[0])
    joined = epilogue.adopting(program, {result_value: value})
    loads = [(own, source) for own, source in epilogue.loads if own != value]
    loads += [(own, dataclasses.replace(source, late=uses[0].late)) for own, source in joined.loads]
    return product.work.with_epilogue(
        Elementwise(joined.types, tuple(loads), joined.steps + epilogue.steps, epilogue.stores)
    )


def _in_our_indices(statement: MapStatement, program: Elementwise, theirs: Tensor, ours: Tensor) -> Elementwise:
    """The two tensors cover the same elements."""
    pairs = {(own, other) for own, other in zip(theirs.indices, ours.indices, strict=True) if own and other}
    names = dict(pairs)
    if not len(pairs) == len(names) == len(set(names.values())) == len(ours.own_indices):
        raise Unfusable("it runs along a diagonal")
    if names.keys() != statement.extents.keys():
        raise Unfusable("it broadcasts the product to a larger shape")
    program = program.with_operands({role: tensor.renamed(names) for role, tensor in program.operands.items()})
    return program.substituted({position(own).name: position(other) for own, other in names.items()})
