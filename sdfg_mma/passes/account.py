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
        self.temporaries = [_temporary(name, desc) for _, name, desc in sdfg.arrays_recursive() if _is_temporary(desc)]
        if headings := _own_headings(sdfg):  # the graph is one product and nothing else
            self._add_expansion(sdfg, headings, {})
        elif any(desc.storage == _GLOBAL for _, _, desc in sdfg.arrays_recursive()):
            self._add_graph(sdfg, ())

    def _add_graph(self, sdfg: dace.SDFG, loops: tuple[Any, ...]) -> None:
        for state in states_in_order(sdfg):
            self._add_scope(state, None, (*loops, *loops_around(state)))

    def _add_scope(self, state: dace.SDFGState, scope: nodes.EntryNode | None, loops: tuple[Any, ...]) -> None:
        scopes = state.scope_dict()
        for node in (node for node in nodes_in_order(state) if scopes[node] is scope):
            self._add_node(state, node, loops)
            for source, target in copy_ends(state, node):
                if _GLOBAL in (end.desc(state.sdfg).storage for end in (source, target)):
                    self._add_copy(source, target, loops)
            self._add_wait(why_host_waits(state, node), loops)

    def _add_node(self, state: dace.SDFGState, node: nodes.Node, loops: tuple[Any, ...]) -> None:
        common = {"loops": _variables(loops)} | _containers(state, node)
        if isinstance(node, nodes.NestedSDFG) and node.no_inline and (headings := _own_headings(node.sdfg)):
            self._add_expansion(node.sdfg, headings, common, self._reason(loops))
            accesses = ((inner, access) for inner in node.sdfg.states() for access in inner.data_nodes())
            for reason in dict.fromkeys(why_host_waits(*access) for access in accesses):
                self._add_wait(reason, loops)
        elif isinstance(node, nodes.NestedSDFG):
            self._add_graph(node.sdfg, loops)
        elif isinstance(node, nodes.MapEntry) and _is_kernel(state, node):
            label, reason = node.map.label, self._reason([*state.scope_subgraph(node).nodes(), *loops])
            self.launches.append(Launch(name=label, kind="DaCe", kernels=(label,), reason=reason, **common))
        elif isinstance(node, nodes.MapEntry):
            self._add_scope(state, node, (*loops, node))
        elif isinstance(node, nodes.LibraryNode) and not isinstance(node, Block):
            self.launches.append(Launch(name=node.label, kind="library", reason=self._reason([node]), **common))

    def _add_copy(self, source: nodes.AccessNode, target: nodes.AccessNode, loops: tuple[Any, ...]) -> None:
        copy = Launch(
            name=f"{source.data} to {target.data}",
            kind="copy",
            loops=_variables(loops),
            reads=(source.data,),
            writes=(target.data,),
            reason=self._reason([target]),
        )
        self.launches.append(copy)

    def _add_wait(self, reason: str, loops: tuple[Any, ...]) -> None:
        if reason:
            self.waits.append(Wait(len(self.launches), reason, _variables(loops)))

    def _add_expansion(self, sdfg: dace.SDFG, headings: list[Heading], common: dict[str, Any], more: str = "") -> None:
        entries = ((node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, nodes.MapEntry))
        kernels = tuple(dict.fromkeys(node.map.label for node, state in entries if _is_kernel(state, node)))
        is_map = isinstance(headings[0], MapHeading)
        self.launches.append(
            Launch(
                name=headings[-1].subject,
                kind=kernels[0] if is_map else "product",
                kernels=kernels,
                fused=tuple(name for heading in headings for name in heading.fused.splitlines()),
                reason="; ".join(filter(None, dict.fromkeys([*(one.remark for one in headings), more]))),
                **common,
            )
        )

    def _reason(self, noted: Sequence[Any]) -> str:
        return "; ".join(note for one in noted for note in self._notes.get(one, ()))


def _is_temporary(desc: data.Data) -> bool:
    return type(desc) in (data.Array, data.Scalar) and desc.transient and desc.storage == _GLOBAL


def _temporary(name: str, desc: data.Data) -> Temporary:
    slot = int(desc.location[SLOT_KEY]) if SLOT_KEY in desc.location else None
    return Temporary(name, exact(desc.total_size) * desc.dtype.bytes, slot)


def _variables(loops: tuple[Any, ...]) -> tuple[str, ...]:
    """Of loops, and of maps that the host runs."""
    return tuple(
        one.loop_variable or "while" if isinstance(one, LoopRegion) else ", ".join(one.params) for one in loops
    )


def _own_headings(sdfg: dace.SDFG) -> list[Heading]:
    """Those of the one expansion that this graph is; an adapter may lie around it."""
    found = [heading for state in sdfg.states() for node in state.nodes() if (heading := heading_of(node))]
    if found or sdfg.name != "mma_operands":
        return found
    inner = (node.sdfg for state in sdfg.states() for node in state.nodes() if isinstance(node, nodes.NestedSDFG))
    return [heading for graph in inner for heading in _own_headings(graph)]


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
    return {"reads": _names(state, state.in_edges(node)), "writes": _names(state, state.out_edges(last))}


def _names(state: dace.SDFGState, edges: Any) -> tuple[str, ...]:
    """Of the arguments, and of the temporaries on the GPU, that these edges lead to."""
    names = {}
    for edge in (edge for edge in edges if edge.data.data):
        path = state.memlet_path(edge)
        if isinstance(path[0].src, nodes.AccessNode) or isinstance(path[-1].dst, nodes.AccessNode):
            owner, name = root_container(state, edge)
            names[name] = owner.arrays[name]
    return tuple(name for name, desc in names.items() if desc.storage == _GLOBAL or not desc.transient)
