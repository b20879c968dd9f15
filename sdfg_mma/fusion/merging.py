"""Merging maps and reductions with each other. No step changes, nor the order of a sum, so no bit does."""

import dataclasses
import itertools

from sdfg_mma.fusion.alignment import aligned
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.sequences import check_adjacent, check_length, in_sequence, writes_argument
from sdfg_mma.fusion.statements import MapStatement, check_nest
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import may_overlap

_MOST_OPERANDS = 16  # beyond which a kernel runs short of registers
_MOST_REPEATED_STEPS = 8  # that memory traffic hides
_NEARBY = 4  # statements that a scalar one is offered to


def merge_with_producers(flow: Flow) -> bool:
    """Each map takes in those whose results it reads. Returns whether any did."""
    merges = 0
    for consumer in flow.maps:
        consumer.refusals.clear()
        while any(try_merging(flow, producer, consumer) for producer in _producers(flow, consumer)):
            merges += 1
    return merges > 0


def merge_siblings(flow: Flow) -> bool:
    """Maps that read the same array become one, and scalar statements go wherever they can."""
    merges, last_reader, recent = 0, dict[str, MapStatement](), list[MapStatement]()
    for statement in flow.maps:
        names = [source.name for source in statement.sources if source.own_indices]
        others = [last_reader[name] for name in names if name in last_reader]
        others += [one for one in recent[-_NEARBY:] if not (one.extents and statement.extents)]
        for other in dict.fromkeys(others):
            if other in flow.graph and not flow.is_before(statement, other):
                merges += try_merging(flow, other, statement, explains=False)
        last_reader |= dict.fromkeys(names, statement)
        recent.append(statement)
    return merges > 0


def _producers(flow: Flow, consumer: MapStatement) -> list[MapStatement]:
    """Those that run last come first, since the others may be needed by them."""
    before = list(flow.graph.pred[consumer])
    found = dict.fromkeys((*before, *(writer for access in before for writer in flow.graph.pred[access])))
    return sorted((one for one in found if flow.may_merge(one)), key=flow.depth, reverse=True)


def try_merging(flow: Flow, first: MapStatement, second: MapStatement, *, explains: bool = True) -> bool:
    try:
        nest = _merged(flow, first, second)
    except Unfusable as refusal:
        if explains:
            second.refusals[first] = f"it stays apart from {first.label}, since {refusal}"
        return False
    second.refusals.pop(first, None)
    flow.merge(first, second, nest)
    return True


def _merged(flow: Flow, first: MapStatement, second: MapStatement) -> Nest:
    check_length(first.program, second.program)
    check_adjacent(flow, first, second)
    earlier, later = aligned(first.nest, second.nest)
    if not flow.is_before(first, second):
        earlier = _unordered(earlier, later, second)
    program = in_sequence(flow, first, earlier.program, second, later.program)
    if len(program.operands) > _MOST_OPERANDS:
        raise Unfusable(f"one kernel takes {_MOST_OPERANDS} operands at most")
    nest = Nest(
        program, earlier.extents | later.extents, earlier.fused + later.fused, later.debuginfo or earlier.debuginfo
    )
    if all(len(part.extents) < len(nest.extents) for part in (earlier, later)):
        raise Unfusable("the two run over different elements")
    for part in (earlier, later):
        _check_broadcast(part, nest)
    check_nest(nest)
    _check_stores_are_coalesced(nest)
    return nest


def _unordered(earlier: Nest, later: Nest, second: MapStatement) -> Nest:
    """The graph no longer says which of the two the program has first."""
    for writer, other in itertools.permutations((earlier, later)):
        for result, tensor in itertools.product(writer.results, other.program.operands.values()):
            if may_overlap(result, tensor):
                raise Unfusable(f"the two may meet in {result.name}")
    if not writes_argument(second):
        return earlier
    loads = tuple((value, dataclasses.replace(source, late=True)) for value, source in earlier.program.loads)
    return earlier.with_program(dataclasses.replace(earlier.program, loads=loads))


def _check_broadcast(part: Nest, whole: Nest) -> None:
    if len(part.extents) == len(whole.extents):
        return
    if part.reduced:
        raise Unfusable("a reduction would be repeated for each element of a larger array")
    is_done_once = not part.extents or (whole.reduced and part.extents.keys() <= whole.kept)
    if not is_done_once and len(part.program.steps) > _MOST_REPEATED_STEPS:
        raise Unfusable("its steps would be repeated for each element of a larger array")


def _check_stores_are_coalesced(nest: Nest) -> None:
    for step in nest.program.reductions[:1]:
        for result in (one for one in nest.results if len(one.own_indices) == len(nest.extents)):
            if (result.by_stride[-1].index in nest.reduced) != step.is_innermost:
                raise Unfusable(f"a reduction would write {result.name} across its lines")
