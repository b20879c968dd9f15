"""A graph as a tree of the steps that it runs, in order, less the arithmetic on its edges."""

from dataclasses import dataclass
from typing import Any

import dace
from dace import nodes
from dace.sdfg.analysis.cfg import blockorder_topological_sort
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion, LoopRegion
from dace.sdfg.utils import dfs_topological_sort

from sdfg_mma import nodes as blocks
from sdfg_mma.codegen.launch import Launch
from sdfg_mma.nodes import barriers, host, queues, roles
from sdfg_mma.nodes.headings import Heading

_MOVES = blocks.FragmentLoad | blocks.FragmentStore | blocks.TileLoad | blocks.TileStore | blocks.TilePack
_MOVES |= blocks.TmaLoad | blocks.TmaStore | blocks.TensorMapPrefetch | blocks.PatchCopy | blocks.IndexLoad
_MOVES |= blocks.RunLoad | blocks.RunStore
_KINDS_BY_MODULE = {host.__name__: "setup"} | {module.__name__: "ordering" for module in (barriers, queues, roles)}


@dataclass(frozen=True)
class Step:
    """A node, or with a `body` a scope. `kind` decides its colour, and `detail` is its tooltip."""

    kind: str
    label: str
    detail: str
    body: tuple["Step", ...] | None = None

    @property
    def leaves(self) -> int:
        return 1 if self.body is None else sum(step.leaves for step in self.body)


def steps_of(region: ControlFlowRegion) -> tuple[Step, ...]:
    order = list(blockorder_topological_sort(region, recursive=False)) if region.nodes() else []
    edges = [(edge, order.index(edge.dst) - order.index(edge.src)) for edge in region.edges() if edge.src in order]
    jumps = [edge for edge, distance in edges if distance != 1 or not edge.data.is_unconditional()]
    steps: list[Step] = []
    for block in order:
        if any(edge.dst is block for edge in jumps):
            steps.append(Step("jump", f"{block.label}:", "the target of a jump"))
        steps += _of_block(block)
        for edge in (edge for edge in jumps if edge.src is block):
            condition = "" if edge.data.is_unconditional() else f"if {edge.data.condition.as_string} "
            steps.append(Step("jump", f"{condition}goto {edge.dst.label}", f"{condition}goto {edge.dst.label}"))
    return tuple(steps)


def _of_block(block: Any) -> tuple[Step, ...]:
    if isinstance(block, dace.SDFGState):
        return _of_scope(block, list(dfs_topological_sort(block)), None)
    if isinstance(block, ConditionalBlock):
        return tuple(
            _scope("branch", f"{'elif' if place else 'if'} {_code(test)}" if test else "else", steps_of(branch))
            for place, (test, branch) in enumerate(block.branches)
        )
    if isinstance(block, LoopRegion):
        codes = map(_code, filter(None, (block.init_statement, block.loop_condition, block.update_statement)))
        usual_step = f"{block.loop_variable} = ({block.loop_variable} + 1)"
        parts = "; ".join(code for code in codes if code != usual_step)
        return (_scope("loop", f"{'for' if block.init_statement else 'while'} {parts}", steps_of(block)),)
    if isinstance(block, ControlFlowRegion):
        return steps_of(block)
    return (Step("jump", type(block).__name__.removesuffix("Block").lower(), block.label),)


def _of_scope(state: dace.SDFGState, order: list[nodes.Node], entry: nodes.EntryNode | None) -> tuple[Step, ...]:
    steps: list[Step] = []
    scopes = state.scope_dict()
    for node in (node for node in order if scopes[node] is entry):
        if isinstance(node, nodes.EntryNode):
            steps += _of_entry(node, _of_scope(state, order, node))
        elif isinstance(node, nodes.NestedSDFG):
            body = steps_of(node.sdfg)
            steps += [_scope("graph", node.label, body)] if entry is None or _heads_product(node.sdfg) else body
        elif isinstance(node, nodes.CodeNode):
            steps.append(_of_code(state, node))
        elif isinstance(node, nodes.AccessNode):
            leaving = (edge for edge in state.out_edges(node) if isinstance(edge.dst, nodes.ExitNode))
            arriving = (edge for edge in state.in_edges(node) if not isinstance(edge.src, nodes.ExitNode))
            steps += (step for edge in (*arriving, *leaving) for step in _of_copy(state, edge))
    return tuple(steps)


def _of_copy(state: dace.SDFGState, edge: Any) -> tuple[Step, ...]:
    """Nothing unless the edge's path leads from one container to another."""
    first, last = state.memlet_path(edge)[0], state.memlet_path(edge)[-1]
    is_view = "views" in (first.src_conn, last.dst_conn) or last.dst_conn == "set"
    if is_view or edge.data.is_empty() or not all(isinstance(end, nodes.AccessNode) for end in (first.src, last.dst)):
        return ()
    return (Step("move", f"{first.src.data} → {last.dst.data}", f"copy of {edge.data}"),)


def _of_entry(entry: nodes.EntryNode, body: tuple[Step, ...]) -> tuple[Step, ...]:
    if not isinstance(entry, nodes.MapEntry):
        return (_scope("map", str(entry), body),)
    if entry.map.schedule == Launch:
        return body
    ranges = ", ".join(
        f"{name} in {dace.subsets.Range([one])}" for name, one in zip(entry.params, entry.range, strict=True)
    )
    kind = "kernel" if entry.map.schedule == dace.ScheduleType.GPU_Device else "map"
    return (_scope(kind, f"{kind} {entry.map.label}: {ranges}", body),)


def _of_code(state: dace.SDFGState, node: nodes.CodeNode) -> Step:
    reads, writes = (
        ", ".join(dict.fromkeys(edge.data.data for edge in edges if edge.data.data))
        for edges in (state.in_edges(node), state.out_edges(node))
    )
    detail = f"{type(node).__name__} {node.label}"
    detail += f"; reads {reads}" * bool(reads) + f"; writes {writes}" * bool(writes)
    if isinstance(node, blocks.FragmentMma):
        return Step("mma", node.label, f"{detail}; {node.instruction}")
    if isinstance(node, Heading):
        return Step("setup", f"{node.label} of {node.subject}", detail)
    kind = "move" if isinstance(node, _MOVES) else _KINDS_BY_MODULE.get(type(node).__module__, "arithmetic")
    return Step(kind, node.label, detail)


def _heads_product(sdfg: dace.SDFG) -> bool:
    return any(isinstance(node, Heading) for state in sdfg.states() for node in state.nodes())


def _scope(kind: str, heading: str, body: tuple[Step, ...]) -> Step:
    return Step(kind, heading, heading, body)


def _code(code: dace.properties.CodeBlock) -> str:
    """Without the brackets that DaCe puts around a whole comparison."""
    text = str(code.as_string).strip()
    depths = [text.count("(", 0, end) - text.count(")", 0, end) for end in range(1, len(text))]
    return text[1:-1] if text.startswith("(") and all(depths) else text
