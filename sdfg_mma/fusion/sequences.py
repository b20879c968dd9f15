"""One program for two statements, of which the second may read or overwrite what the first has written."""

import dataclasses

from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import MapStatement, Statement
from sdfg_mma.product.elementwise import Elementwise
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor

_MOST_STEPS = 128  # beyond which one more launch costs little, and a kernel is slow to build


def check_length(*programs: Elementwise | None) -> None:
    if sum(len(program.steps) for program in programs if program) > _MOST_STEPS:
        raise Unfusable(f"one kernel takes {_MOST_STEPS} steps at most")


def check_adjacent(flow: Flow, first: Statement, second: MapStatement) -> None:
    """Raises Unfusable if something else has to run between the two."""
    graph, own = flow.graph, {result.access for result in first.results}
    if any(flow.is_before(first, earlier) for earlier in graph.pred[second] if earlier not in (*own, first)):
        raise Unfusable(f"it also needs something else that is computed from {first.subject}")
    if any(len(graph.pred[one]) > 1 or graph.has_edge(one, first) for one in own & graph.pred[second].keys()):
        raise Unfusable(f"something else writes what it reads of {first.subject}, too")


def in_sequence(
    flow: Flow, first: Statement, earlier: Elementwise, second: Statement, later: Elementwise
) -> Elementwise:
    """The programs are those of the statements, in the same indices. What nothing else reads is no longer stored."""
    graph, own, shared = flow.graph, {result.access for result in first.results}, {}
    for value, source in later.loads:
        # Without a node of its own, a load reads whatever was written last.
        is_current = source.access in own or not graph.pred.get(source.access)
        held = [pair for pair in earlier.stores if is_current]
        held += [(ours, one) for ours, one in earlier.loads if flow.is_same_version(one, source)]
        if (ours := next((ours for ours, one in held if one.is_same(source)), None)) is not None:
            shared[value] = ours
        elif source.access in own or any(may_overlap(source, result) for result in first.results):
            raise Unfusable(f"it reads {source.name} at more than one place, or at others than were just written")
    joined = earlier.adopting(later, shared)

    def is_needed(result: Tensor) -> bool:
        is_overwritten = any(result.is_same(one) for _, one in joined.stores)
        has_readers = any(reader is not second for reader in graph.succ[result.access])
        if is_overwritten and has_readers:
            raise Unfusable(f"it overwrites {result.name}, which something else reads first")
        return has_readers or not (is_overwritten or flow.is_private(result.access))

    late = {value for value, source in joined.loads if source.late or writes_argument(first)}
    loads = *earlier.loads, *((value, source) for value, source in joined.loads if value >= len(earlier.types))
    loads = tuple((value, dataclasses.replace(one, late=one.late or value in late)) for value, one in loads)
    # The newest result comes first, and takes a product's tuned way out.
    stores = *joined.stores, *((value, result) for value, result in earlier.stores if is_needed(result))
    return Elementwise(joined.types, loads, earlier.steps + joined.steps, stores)


def writes_argument(statement: Statement) -> bool:
    """A call may pass the same array for that and for one that is read afterwards."""
    return any(not result.root[0].arrays[result.root[1]].transient for result in statement.results)
