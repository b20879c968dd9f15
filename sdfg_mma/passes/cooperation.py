"""Turning a user's kernel, whose iterations each ran on one thread, into one where each has a thread block.

Every step of the kernel's body gets a thread-block map of its own, between barriers. There a parallel map is dealt out
to the threads, and anything else is run by the first. Whatever passes from step to step moves to shared memory.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import dace
import sympy
from dace import data, nodes, subsets
from dace.sdfg import utils

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.errors import UnsupportedInKernel
from sdfg_mma.graph.edits import CopyEnd, add_copy_map, enclose, point
from sdfg_mma.graph.extents import unravel
from sdfg_mma.graph.scopes import enclosing_maps, enclosing_nodes
from sdfg_mma.nodes import Block, Synchronize
from sdfg_mma.passes.block_memory import Accesses, check_shareable, share_containers
from sdfg_mma.passes.copies import add_assignment, has_shape_of
from sdfg_mma.product.reading import is_product
from sdfg_mma.product.tensor import Tensor

Schedule = dace.ScheduleType
_ONCE, _THREADS = "mma_first_thread", "mma_threads"


def check_one_block_per_iteration(state: dace.SDFGState, node: nodes.Node, arch: GpuArch) -> None:
    """Raises UnsupportedInKernel unless the kernel around a product can be given to whole thread blocks."""
    if _has_whole_block(state, node):
        return
    kernel_state, kernel = _kernel_around(state, node)
    for entry in itertools.takewhile(lambda outer: outer is not kernel, enclosing_maps(state, node)):
        if entry.map.schedule not in (Schedule.Sequential, Schedule.Default):
            raise UnsupportedInKernel(
                f"it lies in the {entry.map.schedule.name} map {entry.map.label}, so one thread computes it; "
                "move it out to the GPU_Device map"
            )
    for other, other_state in kernel_state.scope_subgraph(kernel, False, False).all_nodes_recursive():
        schedule = other.schedule if isinstance(other, nodes.EntryNode) else Schedule.Sequential
        manages_threads = isinstance(other, nodes.ConsumeEntry | Block) or (
            schedule not in (Schedule.Sequential, Schedule.Default, Schedule.GPU_ThreadBlock)
        )
        if isinstance(other, nodes.Tasklet) and other.language != dace.Language.Python:
            manages_threads = any(
                e.map.schedule == Schedule.GPU_ThreadBlock for e in enclosing_maps(other_state, other)
            )
        if manages_threads:
            raise UnsupportedInKernel(f"{other} in its kernel manages threads itself; use the create_* builders there")
    check_shareable(_between_steps(kernel_state, kernel), arch)


def one_block_per_iteration(state: dace.SDFGState, node: nodes.Node, threads: int) -> sympy.Symbol:
    """Lets a whole block of this many threads reach a product, and returns the thread's index there."""
    if not _has_whole_block(state, node):
        kernel_state, kernel = _kernel_around(state, node)
        kernel.map.gpu_block_size = None
        taken = {name for sdfg in kernel_state.sdfg.all_sdfgs_recursive() for name in (*sdfg.symbols, *sdfg.arrays)}
        taken |= {
            name for n, _ in kernel_state.all_nodes_recursive() if isinstance(n, nodes.MapEntry) for name in n.params
        }
        block = _ThreadBlock(dace.symbol(dace.utils.find_new_name("mma_thread", taken)), threads)
        block.take_over(kernel_state, kernel)
        share_containers(kernel_state, kernel, block.accesses)
    once = state.entry_node(node)
    thread_map = state.entry_node(once).map
    once.map.range, thread_map.range = subsets.Range([(0, 0, 1)]), subsets.Range([(0, threads - 1, 1)])
    once.map.label = "mma_every_thread"
    return dace.symbol(thread_map.params[0])


class _ThreadBlock:
    def __init__(self, thread: dace.symbol, threads: int) -> None:
        self.thread, self.threads = thread, threads
        self.accesses: list[tuple[dace.SDFGState, nodes.AccessNode]] = []  # between the steps

    def take_over(self, state: dace.SDFGState, scope: nodes.MapEntry | None) -> None:
        _make_steps_explicit(state, scope)
        children = state.scope_children()[scope]
        self.accesses += [(state, child) for child in children if isinstance(child, nodes.AccessNode)]
        steps = [
            n
            for n in utils.dfs_topological_sort(state)
            if n in children and isinstance(n, nodes.CodeNode | nodes.MapEntry)
        ]
        spans = [(step, state.exit_node(step) if isinstance(step, nodes.MapEntry) else step) for step in steps]
        contents = [list(_contents(state, step)) for step in steps]
        _separate_by_barriers(
            state, scope, [self._place(state, *span, inner) for span, inner in zip(spans, contents, strict=True)]
        )

    def _place(self, state: dace.SDFGState, first: Any, last: Any, contents: list[nodes.Node]) -> tuple[Any, Any]:
        """Decides which threads run a step, and returns its new first and last node."""
        if _holds_product(contents):
            if isinstance(first, nodes.NestedSDFG):
                for inner_state in first.sdfg.states():
                    self.take_over(inner_state, None)
            else:
                first.map.schedule = Schedule.Sequential
                self.take_over(state, first)
            return first, last

        for inner in (first, *contents):
            if isinstance(inner, nodes.MapEntry | nodes.LibraryNode):
                inner.schedule = Schedule.Sequential
        if isinstance(first, nodes.MapEntry) and _is_parallel(state, first, last):
            start, end, step = first.map.range[-1]
            first.map.range = subsets.Range(
                [*first.map.range[:-1], (start + step * self.thread, end, step * self.threads)]
            )
            first.map.unroll = False
        else:
            only_first = (self.thread, 0, 1)
            first, last = enclose(state, first, last, _ONCE, {f"{self.thread}_trip": only_first}, Schedule.Sequential)
        everyone = (0, self.threads - 1, 1)
        return enclose(state, first, last, _THREADS, {self.thread.name: everyone}, Schedule.GPU_ThreadBlock)


def _has_whole_block(state: dace.SDFGState, node: nodes.Node) -> bool:
    """Whether it lies where `_ThreadBlock` leaves a product: in a map that only a block's first thread enters."""
    match [entry.map for entry in enclosing_maps(state, node)]:
        case [once, threads, *_] if threads.schedule == Schedule.GPU_ThreadBlock:
            return [tuple(map(str, bounds)) for bounds in once.range.ndrange()] == [(*threads.params, "0", "1")]
    return False


def _kernel_around(state: dace.SDFGState, node: nodes.Node) -> tuple[dace.SDFGState, nodes.MapEntry]:
    around = enclosing_nodes(state, node)
    return [(s, n) for s, n in around if isinstance(n, nodes.MapEntry) and n.map.schedule == Schedule.GPU_Device][-1]


def _contents(state: dace.SDFGState, step: nodes.Node) -> Iterator[nodes.Node]:
    if isinstance(step, nodes.MapEntry):
        yield from (node for node, _ in state.scope_subgraph(step, False, False).all_nodes_recursive())
    elif isinstance(step, nodes.NestedSDFG):
        yield from (node for node, _ in step.sdfg.all_nodes_recursive())


def _holds_product(contents: Iterable[nodes.Node]) -> bool:
    return any(map(is_product, contents))


def _between_steps(state: dace.SDFGState, scope: nodes.MapEntry | None) -> Accesses:
    for child in state.scope_children()[scope]:
        if isinstance(child, nodes.AccessNode):
            yield state, child
        elif isinstance(child, nodes.MapEntry) and _holds_product(_contents(state, child)):
            yield from _between_steps(state, child)
        elif _holds_product(_contents(state, child)):
            for inner_state in child.sdfg.states():
                yield from _between_steps(inner_state, None)


def _is_parallel(state: dace.SDFGState, entry: nodes.MapEntry, exit_: nodes.MapExit) -> bool:
    """Whether iterations of the last parameter plainly touch elements of their own."""
    writes = [edge.data for edge in state.in_edges(exit_) if edge.data.data]
    reads = [edge.data for edge in state.out_edges(entry) if edge.data.data]
    return bool(writes) and all(
        entry.map.params[-1] in write.subset.free_symbols
        and all(read.subset == write.subset for read in reads if read.data == write.data)
        for write in writes
    )


def _make_steps_explicit(state: dace.SDFGState, scope: nodes.MapEntry | None) -> None:
    """Gives every copy a node that performs it, and every value between two tasklets a container's node."""
    sdfg, children = state.sdfg, state.scope_children()[scope]
    for edge in [e for e in state.edges() if e.data.data and (e.src in children or e.dst in children)]:
        source, target = state.memlet_path(edge)[0].src, state.memlet_path(edge)[-1].dst
        if isinstance(edge.src, nodes.CodeNode) and isinstance(edge.dst, nodes.CodeNode):
            between = state.add_access(edge.data.data)
            state.add_edge(edge.src, edge.src_conn, between, None, edge.data)
            state.add_edge(between, None, edge.dst, edge.dst_conn, copy.deepcopy(edge.data))
            state.remove_edge(edge)
        elif all(isinstance(end, nodes.AccessNode) for end in (source, target)):
            views = [end for end in (source, target) if isinstance(end.desc(sdfg), data.View)]
            is_view = any(utils.get_view_edge(state, view) in state.memlet_path(edge) for view in views)
            crosses_inner_map = any(
                isinstance(n, nodes.EntryNode | nodes.ExitNode) and _entry(state, n) is not scope
                for n in (edge.src, edge.dst)
            )
            if not is_view and not crosses_inner_map:
                _copy_with_map(state, edge, source, target)


def _entry(state: dace.SDFGState, node: nodes.Node) -> nodes.Node:
    return state.entry_node(node) if isinstance(node, nodes.ExitNode) else node


def _copy_with_map(state: dace.SDFGState, edge: Any, source: nodes.AccessNode, target: nodes.AccessNode) -> None:
    """Copies element by element, in row-major order on both sides."""
    memlet, sdfg = edge.data, state.sdfg
    regions = memlet.get_src_subset(edge, state), memlet.get_dst_subset(edge, state)
    read, written = (
        region or subsets.Range.from_array(end.desc(sdfg))
        for region, end in zip(regions, (source, target), strict=True)
    )
    ends = [Tensor.of(end.data, end.desc(sdfg), (), part) for end, part in ((source, read), (target, written))]
    if sum(length.is_Add for length in ends[0].lengths) > 1 and has_shape_of(*ends):
        # DaCe's type inference fails on a bound that multiplies such lengths.
        add_assignment(state, ends[0], ends[1], (edge.src, edge.src_conn), (edge.dst, edge.dst_conn), memlet.wcr)
        state.remove_edge(edge)
        return
    index = dace.symbol(sdfg.find_new_symbol("mma_element"))
    elements = {index.name: subsets.Range([(0, memlet.subset.num_elements_exact() - 1, 1)])}
    reads = [dace.Memlet(data=source.data, subset=part) for part in (copy.deepcopy(read), _nth(read, index))]
    writes = [
        dace.Memlet(data=target.data, subset=part, wcr=memlet.wcr)
        for part in (copy.deepcopy(written), _nth(written, index))
    ]
    add_copy_map(state, elements, CopyEnd(edge.src, edge.src_conn, *reads), CopyEnd(edge.dst, edge.dst_conn, *writes))
    state.remove_edge(edge)


def _nth(region: subsets.Range, index: sympy.Expr) -> subsets.Range:
    places = zip(region.ndrange(), unravel(index, region.size_exact()), strict=True)
    return point(start + step * place for (start, _, step), place in places)


def _separate_by_barriers(state: dace.SDFGState, scope: nodes.MapEntry | None, steps: list[tuple[Any, Any]]) -> None:
    """Also before the first step, since all threads may have read memory to decide on a branch."""
    if not steps:
        return
    scope_exit = scope and next(n for n in state.nodes() if isinstance(n, nodes.MapExit) and n.map is scope.map)
    for before, after in zip(
        [scope, *(last for _, last in steps)], [*(first for first, _ in steps), scope_exit], strict=True
    ):
        barrier = Synchronize("synchronize_block", among="block")
        state.add_node(barrier)
        for source, target in ((before, barrier), (barrier, after)):
            if source is not None and target is not None:
                state.add_nedge(source, target, dace.Memlet())
