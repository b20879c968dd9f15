"""Finding the reductions over K in an expanded graph."""

from dataclasses import dataclass

import dace
from dace.sdfg.analysis.cfg import blockorder_topological_sort
from dace.sdfg.state import LoopRegion

from sdfg_mma.nodes import FragmentMma


@dataclass(frozen=True)
class KLoop:
    """A loop that adds products into `accumulators`, one K block after the other.

    In a warp-specialized kernel `producer` is the loop that loads those K blocks; the two must run equally long.
    In a pipelined kernel `steady` takes the first K blocks, which need no bounds tests, and `loop` goes on from there.
    """

    loop: LoopRegion
    accumulators: str
    producer: LoopRegion | None = None
    steady: LoopRegion | None = None
    reduction: dace.ReductionType = dace.ReductionType.Sum
    schedule: dace.ScheduleType = dace.ScheduleType.Sequential


def k_loops(sdfg: dace.SDFG) -> list[KLoop]:
    """The K loop of every kernel in a graph whose blocks are still library nodes; variants before their fallback."""
    found = []
    for graph in sdfg.all_sdfgs_recursive():
        loops = [region for region in graph.all_control_flow_regions() if isinstance(region, LoopRegion)]
        summing = {loop: accumulators for loop in loops if (accumulators := _summed_in(loop))}
        order = list(blockorder_topological_sort(graph))
        for variable in dict.fromkeys(loop.loop_variable for loop in summing):
            own = sorted((loop for loop in loops if loop.loop_variable == variable), key=order.index)
            *before, last = (loop for loop in own if loop in summing)
            producer = next((loop for loop in own if loop not in summing), None)
            found.append(KLoop(last, summing[last], producer, before[0] if before else None))
    return found


def _summed_in(loop: LoopRegion) -> str | None:
    """The accumulators of an MMA that names this loop's variable."""
    for state in loop.states():
        for node in state.nodes():
            if isinstance(node, FragmentMma) and str(node.k_block) == loop.loop_variable:
                return str(next(state.out_edges_by_connector(node, "_result")).data.data)
    return None
