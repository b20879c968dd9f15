"""The lines of one state.

An edge is printed under the node that reads or writes through it. An access node needs no line of its own if it is the
only one of its container in the state.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import dace
from dace import nodes

from sdfg_mma.testing.attributes import are_equal, details_of, unloaded
from sdfg_mma.testing.expressions import formula, span, subset_text, type_text
from sdfg_mma.testing.library_nodes import code_lines, library_line
from sdfg_mma.testing.outline import Line, Name, Phrase, Text, in_any_order, listed
from sdfg_mma.testing.scopes import Scope

# Gives the line of a nested graph, and the scope in which its connectors have their meaning.
NestedLine = Callable[[nodes.NestedSDFG, dace.SDFGState, Scope], tuple[Line, Scope]]
_SCOPE_NODES = (nodes.EntryNode, nodes.ExitNode)


class Dataflow:
    def __init__(self, state: dace.SDFGState, scope: Scope, nested_line: NestedLine) -> None:
        for node in state.nodes():
            if not isinstance(node, nodes.Node):
                raise unloaded(getattr(node, "typename", "node"))
        self._state, self._nested_line = state, nested_line
        self._parents, self._children = state.scope_dict(), state.scope_children()
        self._scopes: dict[nodes.Node | None, Scope] = {None: scope}  # inside each map and nested graph
        counts = Counter(node.data for node in state.data_nodes())
        self._implicit = {node for node in state.data_nodes() if counts[node.data] == 1 and self._is_plain(node)}
        self._lines: dict[nodes.Node, Line] = {}
        self._edge_lines: dict[tuple[nodes.Node, bool], Line] = {}  # by node, and whether they lead in
        self._node_names: dict[nodes.Node, Name] = {}
        self._passages: dict[tuple[nodes.Node, str], Name] = {}
        self.body = self._content(None)
        for edge in state.edges():
            self._add_edge(edge)
        for node, line in self._lines.items():
            self._finish(node, line)

    # ---- nodes

    def _content(self, entry: nodes.EntryNode | None) -> Line:
        content = in_any_order([])
        for node in self._children[entry]:
            if not isinstance(node, nodes.ExitNode) and node not in self._implicit:
                self._lines[node] = line = self._node_line(node, self._scopes[entry])
                ends = [node, self._state.exit_node(node)] if isinstance(node, nodes.EntryNode) else [node]
                before, after = ([self._edges_of(end, side) for side in (True, False)] for end in (ends[0], ends[-1]))
                line.body = [*before, *line.body, *(after if len(ends) > 1 else [])]
                line.label = "" if isinstance(node, nodes.AccessNode) else node.label
                content.body.append(line)
        return content

    def _edges_of(self, node: nodes.Node, leading_in: bool) -> Line:
        return self._edge_lines.setdefault((node, leading_in), in_any_order([]))

    def _is_plain(self, node: nodes.AccessNode) -> bool:
        # An edge between two access nodes is printed under the second.
        is_copied_to = any(isinstance(source, nodes.AccessNode) for source in self._state.predecessors(node))
        has_details = details_of(node, self._scopes[None], {"data"})
        return self._state.degree(node) > 0 and not is_copied_to and not has_details

    def _node_line(self, node: nodes.Node, scope: Scope) -> Line:
        if isinstance(node, nodes.AccessNode):
            return Line(Phrase("access ", scope[node.data]), details_of(node, scope, {"data"}))
        if isinstance(node, nodes.EntryNode):
            return self._scope_line(node, scope)
        if isinstance(node, nodes.NestedSDFG):
            line, self._scopes[node] = self._nested_line(node, self._state, scope)
            return line
        if isinstance(node, nodes.LibraryNode):
            return library_line(node, scope)
        if isinstance(node, nodes.Tasklet):
            code = code_lines(node.code, scope, {*node.in_connectors, *node.out_connectors, *node.ignored_symbols})
            head = "tasklet" if type(node) is nodes.Tasklet else type(node).__name__
            return Line(f"{head} {node.language.name}", details_of(node, scope, {"code"}), code)
        return Line(type(node).__name__, details_of(node, scope))

    def _scope_line(self, entry: nodes.EntryNode, scope: Scope) -> Line:
        scope = scope.with_parameters([name for name in entry.in_connectors if not name.startswith("IN_")])
        if isinstance(entry, nodes.MapEntry):
            ranges: list[Text] = []
            for parameter, bounds in zip(entry.map.params, entry.map.range.ndrange(), strict=True):
                values, scope = span(bounds, scope), scope.with_parameters([parameter])
                ranges.append(Phrase(scope[parameter], " in ", values))
            line = Line(Phrase("map ", listed(ranges)), details_of(entry.map, scope, {"params", "range"}))
            if set(entry.map.range.tile_sizes) != {1}:
                line.details.append(Phrase("range=", subset_text(entry.map.range, scope)))
        else:
            scope = scope.with_parameters([entry.consume.pe_index])
            line = Line(
                Phrase("consume ", scope[entry.consume.pe_index]), details_of(entry.consume, scope, {"pe_index"})
            )
        self._scopes[entry] = scope
        line.body = [self._content(entry)]
        return line

    def _finish(self, node: nodes.Node, line: Line) -> None:
        last = self._state.exit_node(node) if isinstance(node, nodes.EntryNode) else node
        incoming, outgoing = self._state.in_edges(node), self._state.out_edges(last)
        for end in dict.fromkeys((node, last)):
            self._add_connectors(end)
        if node in self._node_names:
            line.head = Phrase(self._node_names[node], " = ", line.head)
        scope = self._scopes[self._parents[node]]
        moved = [[scope[edge.data.data] for edge in side if edge.data.data] for side in (outgoing, incoming)]
        line.sort_key = Phrase(*(listed(side, "()", unordered=True) for side in moved))
        sources = [edge.src for edge in incoming]
        sources += [earlier for one in sources if one in self._implicit for earlier in self._state.predecessors(one)]
        for source in map(self._opening, sources):
            if source in self._lines and self._parents[source] is self._parents[node]:
                line.after.append(self._lines[source])

    def _opening(self, node: nodes.Node) -> nodes.Node:
        return self._state.entry_node(node) if isinstance(node, nodes.ExitNode) else node

    # ---- connectors

    def _connector(self, node: nodes.Node, name: str) -> Text:
        if isinstance(node, _SCOPE_NODES) and name.startswith(("IN_", "OUT_")):
            passage = name.partition("_")[2]
            if isinstance(node, nodes.ConsumeEntry) and passage == "stream":
                return passage
            return self._passages.setdefault((node, passage), Name("c"))
        return self._scopes[node][name] if node in self._scopes else name

    def _add_connectors(self, node: nodes.Node) -> None:
        """Those that have a type, or no edge."""
        connected = {(edge.dst_conn, True) for edge in self._state.in_edges(node)}
        connected |= {(edge.src_conn, False) for edge in self._state.out_edges(node)}
        for leading_in, connectors in ((True, node.in_connectors), (False, node.out_connectors)):
            for name, dtype in connectors.items():
                if type_text(dtype) != "void" or (name, leading_in) not in connected:
                    head = Phrase("in " if leading_in else "out ", self._connector(node, name), f": {type_text(dtype)}")
                    self._edges_of(node, leading_in).body.append(Line(head))

    # ---- edges

    def _add_edge(self, edge: Any) -> None:
        is_copy = isinstance(edge.src, nodes.AccessNode) and isinstance(edge.dst, nodes.AccessNode)
        is_read = is_copy or edge.src in self._implicit or not isinstance(edge.dst, nodes.AccessNode | nodes.ExitNode)
        near, far = ((edge.dst, edge.dst_conn), (edge.src, edge.src_conn))[:: 1 if is_read else -1]
        inside = edge.src if isinstance(edge.src, nodes.EntryNode) else self._parents[self._opening(edge.src)]
        scope, memlet = self._scopes[inside], edge.data
        parts: list[Text] = [] if near[1] is None else [self._connector(*near)]
        parts.append("<-" if is_read else "->")
        if not (far[0] in self._implicit and far[1] is None and far[0].data == memlet.data):
            parts.append(Phrase(self._far_end(*far, inside), ":"))
        moved = "nothing" if memlet.data is None else scope[memlet.data]
        parts.append(Phrase(moved, subset_text(memlet.subset, scope)))
        line = Line(Phrase(*parts, separator=" "), self._memlet_details(edge, scope), sort_key=Phrase(parts[0]))
        self._edges_of(near[0], is_read).body.append(line)

    def _far_end(self, node: nodes.Node, connector: str | None, inside: nodes.EntryNode | None) -> Text:
        port = [] if connector is None else [self._connector(node, connector)]
        if isinstance(node, _SCOPE_NODES) and port and isinstance(port[0], Name):
            return port[0]
        if node in self._implicit:
            owner = self._scopes[inside][node.data]
        elif self._opening(node) is inside:
            owner = "(entry)" if node is inside else "(exit)"
        else:
            owner = self._node_names.setdefault(self._opening(node), Name("n", node.label))
        return Phrase(owner, *port, separator="@")

    def _memlet_details(self, edge: Any, scope: Scope) -> list[Text]:
        memlet = edge.data
        details = details_of(memlet, scope, {"data", "subset", "volume", *(["dynamic"] if memlet.is_empty() else [])})
        if memlet.subset is not None and not are_equal(memlet.volume, memlet.subset.num_elements()):
            details.append(Phrase("volume=", formula(memlet.volume, scope)))
        if memlet.other_subset is not None or all(isinstance(end, nodes.AccessNode) for end in (edge.src, edge.dst)):
            path = self._state.memlet_path(edge)
            within_one_container = getattr(path[0].src, "data", None) == getattr(path[-1].dst, "data", "")
            if within_one_container and memlet.src_subset is not memlet.subset:
                details.append("names_destination")
        return details
