"""Numbering the vertices of a labelled graph by structure alone, in polynomial time.

Colour refinement tells most vertices apart. What is left falls into connected pieces, such as equal parallel branches,
which are numbered one by one and then sorted. In a piece that is symmetric itself, one vertex is singled out. That
choice is never revised, so two copies of a graph as regular as a strongly regular one may be numbered differently.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import networkx as nx

Colours = dict[Hashable, Any]
Links = dict[Hashable, list[tuple[Hashable, int]]]  # each vertex's neighbours, with a number for the edge's role


def canonical_ranks(graph: nx.MultiDiGraph) -> dict[Hashable, int]:
    """Vertices have a string as their `label`, and edges a positive integer as their `role`."""
    links: Links = {vertex: [] for vertex in graph}
    for source, target, role in graph.edges(data="role"):
        links[source].append((target, role))
        links[target].append((source, -role))
    return {vertex: rank for rank, vertex in enumerate(_ordered(links, dict(graph.nodes(data="label"))))}


def _ordered(links: Links, labels: Colours) -> list[Hashable]:
    colours, _ = _refined(links, labels)
    classes = _classes(colours)
    tied = _restricted(links, {vertex for members in classes.values() if len(members) > 1 for vertex in members})
    neighbours = nx.from_dict_of_lists({vertex: [other for other, _ in own] for vertex, own in tied.items()})
    pieces = list(nx.connected_components(neighbours))
    if len(pieces) == 1 and len(tied) == len(links):
        _, smallest = min((len(members), colour) for colour, members in classes.items())
        trials = (_refined(links, colours | {vertex: -1}) for vertex in classes[smallest])
        return _ordered(links, min(trials, key=lambda trial: trial[1])[0])
    orders = [_ordered(_restricted(tied, piece), {vertex: colours[vertex] for vertex in piece}) for piece in pieces]
    orders.sort(key=lambda order: _certificate(tied, colours, order))
    places = {vertex: place for place, vertex in enumerate(vertex for order in orders for vertex in order)}
    return sorted(links, key=lambda vertex: (colours[vertex], places.get(vertex, 0)))


def _refined(links: Links, labels: Colours) -> tuple[Colours, list[Any]]:
    """Splits classes until their members have alike neighbours. Also returns a record of the splits.

    A class's colour is the number of vertices in the classes before it.
    """
    classes: dict[int, set[Hashable]] = {}
    colours: Colours = {}
    for _, members in sorted(_classes(labels).items()):
        classes[len(colours)] = members
        colours |= dict.fromkeys(members, len(colours))
    pending, record = sorted(classes), []
    waiting = set(pending)
    while pending:
        waiting.remove(splitter := heapq.heappop(pending))
        for colour, groups in sorted(_grouped_neighbours(links, colours, classes[splitter]).items()):
            rest, parts = classes[colour], [groups[roles] for roles in sorted(groups)]
            record.append((splitter, colour, sorted((roles, len(part)) for roles, part in groups.items())))
            for part in parts:
                rest -= part
            classes[colour] = rest or parts.pop(0)
            starts = [colour]
            for part in parts:
                starts.append(starts[-1] + len(classes[starts[-1]]))
                classes[starts[-1]] = part
                colours |= dict.fromkeys(part, starts[-1])
            # The largest part splits nothing that the whole and the other parts do not.
            starts.remove(colour if colour in waiting else max(starts, key=lambda start: len(classes[start])))
            waiting.update(starts)
            for start in starts:
                heapq.heappush(pending, start)
    return colours, record


def _grouped_neighbours(links: Links, colours: Colours, vertices: set[Hashable]) -> dict[int, dict[Any, set[Hashable]]]:
    """By colour, and then by the roles of their edges to these vertices."""
    roles = defaultdict(list)
    for vertex in vertices:
        for other, role in links[vertex]:
            roles[other].append(role)
    groups: dict[int, dict[Any, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
    for other, own in roles.items():
        groups[colours[other]][tuple(sorted(own))].add(other)
    return groups


def _classes(colours: Colours) -> dict[Any, set[Hashable]]:
    classes = defaultdict(set)
    for vertex, colour in colours.items():
        classes[colour].add(vertex)
    return classes


def _restricted(links: Links, vertices: set[Hashable]) -> Links:
    return {vertex: [link for link in links[vertex] if link[0] in vertices] for vertex in vertices}


def _certificate(links: Links, colours: Colours, order: list[Hashable]) -> list[Any]:
    places = {vertex: place for place, vertex in enumerate(order)}
    return [(colours[vertex], sorted((places[other], role) for other, role in links[vertex])) for vertex in order]
