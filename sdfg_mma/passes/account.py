"""All that a call does beside computing: its launches, its temporaries, and where the host waits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dace
import sympy
from dace import data, nodes
from dace.sdfg.scope import is_devicelevel_gpu
from dace.sdfg.state import LoopRegion

from sdfg_mma.codegen.memory import SLOT_KEY
from sdfg_mma.graph.extents import exact
from sdfg_mma.graph.scopes import copy_ends, loops_around, nodes_in_order, root_container, states_in_order
from sdfg_mma.nodes import Block
from sdfg_mma.nodes.headings import Heading, MapHeading, heading_of
from sdfg_mma.passes.streams import why_host_waits

_GLOBAL, _KERNEL = dace.StorageType.GPU_Global, dace.ScheduleType.GPU_Device
Notes = Mapping[Any, Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One step on the GPU. `kind` is "product", "map" or "reduction" for ours, and "DaCe", "library" or "copy"."""

    name: str
    kind: str
    kernels: tuple[str, ...] = ()  # that it may launch; a product picks among them, and may need several
    fused: tuple[str, ...] = ()
    loops: tuple[str, ...] = ()  # the variables of the host's loops that repeat it
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    reason: str = ""  # why its neighbours stay apart, or why it is not ours


@dataclass(frozen=True)
class Temporary:
    """An array on the GPU that is no argument. Those with the same `slot` take turns in one buffer."""

    name: str
    bytes: sympy.Expr
    slot: int | None = None


@dataclass(frozen=True)
class Wait:
    """The host waits for the GPU once `after` launches have been made."""

    after: int
    reason: str
    loops: tuple[str, ...] = ()


class Account:
    def __init__(self, sdfg: dace.SDFG, notes: Notes) -> None:
        self._notes = notes
        self.launches: list[Launch] = []
        self.waits: list[Wait] = []
        self.temporaries = [
            Temporary(
                name,
                exact(desc.total_size) * desc.dtype.bytes,
                int(desc.location[SLOT_KEY]) if SLOT_KEY in desc.location else None,
            )
            for _, name, desc in sdfg.arrays_recursive()
            if type(desc) in (data.Array, data.Scalar) and desc.transient and desc.storage == _GLOBAL
        ]
        if headings := _own_headings(sdfg):  # the graph is one product and nothing else
            self._add_expansion(sdfg, headings, {})
        elif any(desc.storage == _GLOBAL for _, _, desc in sdfg.arrays_recursive()):
            self._add_graph(sdfg, ())

    def _add_graph(self, sdfg: dace.SDFG, loops: tuple[Any, ...]) -> None:
        for state in states_in_order(sdfg):
            self._add_scope(state, None, (*loops, *loops_around(state)))

    def _add_scope(self, state: dace.SDFGState, scope: nodes.EntryNode | None, loops: tuple[Any, ...]) -> None:
        names = tuple(
            loop.loop_variable or "while" if isinstance(loop, LoopRegion) else ", ".join(loop.map.params)
            for loop in loops
        )
        scopes = state.scope_dict()
        for node in (node for node in nodes_in_order(state) if scopes[node] is scope):
            common = {"loops": names} | _containers(state, node)
            if isinstance(node, nodes.NestedSDFG) and node.no_inline and (headings := _own_headings(node.sdfg)):
                self._add_expansion(node.sdfg, headings, common, self._loop_reasons(loops))
                reasons = [reason for at in node.sdfg.states() for one in at.nodes() if (reason := _copy_wait(at, one))]
                self.waits += [Wait(len(self.launches), reason, names) for reason in dict.fromkeys(reasons)]
                continue
            if isinstance(node, nodes.NestedSDFG):
                self._add_graph(node.sdfg, loops)
            elif isinstance(node, nodes.MapEntry) and _is_kernel(state, node):
                inside = state.scope_subgraph(node).nodes()
                reasons = [*(note for one in inside for note in self._notes.get(one, ())), *self._loop_reasons(loops)]
                label = node.map.label
                self.launches.append(
                    Launch(name=label, kind="DaCe", kernels=(label,), reason="; ".join(reasons), **common)
                )
            elif isinstance(node, nodes.MapEntry):
                self._add_scope(state, node, (*loops, node))
            elif isinstance(node, nodes.LibraryNode) and not isinstance(node, Block):
                reason = "; ".join(self._notes.get(node, ()))
                self.launches.append(Launch(name=node.label, kind="library", reason=reason, **common))
            for source, target in copy_ends(state, node):
                if _GLOBAL in (end.desc(state.sdfg).storage for end in (source, target)):
                    ends: dict[str, Any] = {
                        "reads": (source.data,),
                        "writes": (target.data,),
                        "reason": "; ".join(self._notes.get(target, ())),
                    }
                    self.launches.append(
                        Launch(name=f"{source.data} to {target.data}", kind="copy", loops=names, **ends)
                    )
            if reason := why_host_waits(state, node):
                self.waits.append(Wait(len(self.launches), reason, names))

    def _add_expansion(
        self, sdfg: dace.SDFG, headings: list[Heading], common: dict[str, Any], more: Sequence[str] = ()
    ) -> None:
        entries = ((node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, nodes.MapEntry))
        kernels = tuple(dict.fromkeys(node.map.label for node, state in entries if _is_kernel(state, node)))
        is_map = isinstance(headings[0], MapHeading)
        self.launches.append(
            Launch(
                name=headings[-1].subject,
                kind=kernels[0] if is_map else "product",
                kernels=kernels,
                fused=tuple(name for heading in headings for name in heading.fused.splitlines()),
                reason="; ".join(filter(None, dict.fromkeys([*(one.remark for one in headings), *more]))),
                **common,
            )
        )

    def _loop_reasons(self, loops: tuple[Any, ...]) -> list[str]:
        return [note for loop in loops for note in self._notes.get(loop, ())]


def _own_headings(sdfg: dace.SDFG) -> list[Heading]:
    """Those of the one expansion that this graph is; an adapter may lie around it."""
    found = [heading for state in sdfg.states() for node in state.nodes() if (heading := heading_of(node))]
    if found or sdfg.name != "mma_operands":
        return found
    inner = (node.sdfg for state in sdfg.states() for node in state.nodes() if isinstance(node, nodes.NestedSDFG))
    return [heading for graph in inner for heading in _own_headings(graph)]


def _copy_wait(state: dace.SDFGState, node: nodes.Node) -> str:
    return why_host_waits(state, node) if isinstance(node, nodes.AccessNode) else ""


def _is_kernel(state: dace.SDFGState, entry: nodes.MapEntry) -> bool:
    """DaCe gives a map without a schedule that of its arrays."""
    schedule = entry.map.schedule
    if schedule == dace.ScheduleType.Default:
        edges = state.all_edges(entry, state.exit_node(entry))
        on_gpu = any(state.sdfg.arrays[edge.data.data].storage == _GLOBAL for edge in edges if edge.data.data)
        return on_gpu and not is_devicelevel_gpu(state.sdfg, state, entry)
    return bool(schedule == _KERNEL)


def _containers(state: dace.SDFGState, node: nodes.Node) -> dict[str, Any]:
    if not isinstance(node, nodes.CodeNode | nodes.EntryNode):
        return {}
    last = state.exit_node(node) if isinstance(node, nodes.EntryNode) else node

    def names(edges: Any) -> tuple[str, ...]:
        between = (edge for edge in edges if edge.data.data)
        named = (
            edge
            for edge in between
            if any(
                isinstance(end, nodes.AccessNode) for part in state.memlet_path(edge) for end in (part.src, part.dst)
            )
        )
        roots = dict.fromkeys(root_container(state, edge) for edge in named)
        return tuple(
            name for owner, name in roots if owner.arrays[name].storage == _GLOBAL or not owner.arrays[name].transient
        )

    return {"reads": names(state.in_edges(node)), "writes": names(state.out_edges(last))}
