"""DaCe's parser gives an array that an einsum repeats the subscripts of its last place, in all of them."""

import itertools
import linecache
import re
from collections.abc import Iterator

import dace
from dace import nodes
from dace.properties import CodeBlock

from sdfg_mma.errors import MmaError

Word = tuple[str, ...]


def restore_subscripts(sdfg: dace.SDFG) -> None:
    for node, state in list(sdfg.all_nodes_recursive()):
        if isinstance(node, nodes.Tasklet) and node.label == "einsum" and state.entry_node(node):
            places = re.findall(r"\binp_\w+", node.code.as_string)
            if len(set(places)) < len(places) and set(places) == node.in_connectors.keys():
                _restore(state, node, places)


def _restore(state: dace.SDFGState, tasklet: nodes.Tasklet, places: list[str]) -> None:
    edges, indices = {edge.dst_conn: edge for edge in state.in_edges(tasklet)}, state.entry_node(tasklet).map.params
    last = [tuple(str(start) for start, _, _ in edges[name].data.subset.ndrange()) for name in places]
    known = [None if name in places[place + 1 :] else last[place] for place, name in enumerate(places)]
    ranks = list(map(len, last))
    found = [words for words in _in_source(tasklet.debuginfo) if _fit(words, known, ranks, indices)]
    found = list(dict.fromkeys(found)) or list(itertools.islice(_completions([], known, ranks, indices), 2))
    if len(found) != 1:
        raise MmaError(
            "DaCe's parser has lost the subscripts of an array that an einsum repeats: "
            "pass the program itself to sdfg_mma.compile, or give the einsum a copy."
        )
    connectors = [name if own else f"{name}_place_{n}" for n, (name, own) in enumerate(zip(places, known, strict=True))]
    for name, connector, word in zip(places, connectors, found[0], strict=True):
        if connector != name:
            edge, array = edges[name], edges[name].data.data
            tasklet.add_in_connector(connector)
            state.add_edge(edge.src, edge.src_conn, tasklet, connector, dace.Memlet(f"{array}[{', '.join(word)}]"))
            state.memlet_path(edge)[-2].data = state.sdfg.make_array_memlet(array)
    renamed = iter(connectors)
    tasklet.code = CodeBlock(re.sub(r"\binp_\w+", lambda _: next(renamed), tasklet.code.as_string))


def _in_source(place: dace.DebugInfo | None) -> Iterator[tuple[Word, ...]]:
    lines = range(place.start_line, max(place.start_line, place.end_line) + 1) if place and place.filename else ()
    text = "".join(linecache.getline(place.filename, line) for line in lines if place)
    for inputs in re.findall(r"""["']([A-Za-z, ]+)(?:->[A-Za-z ]*)?["']""", text):
        yield tuple(map(tuple, inputs.replace(" ", "").split(",")))


def _fit(words: tuple[Word, ...], known: list[Word | None], ranks: list[int], indices: list[str]) -> bool:
    """The map has its indices in the order in which they first appear."""
    agree = list(map(len, words)) == ranks and all(own in (None, word) for own, word in zip(known, words, strict=True))
    return agree and list(dict.fromkeys(itertools.chain(*words))) == list(indices)


def _completions(
    words: list[Word], known: list[Word | None], ranks: list[int], indices: list[str]
) -> Iterator[tuple[Word, ...]]:
    seen = list(dict.fromkeys(itertools.chain(*words)))
    if seen != list(indices[: len(seen)]):
        return
    if len(words) == len(known):
        yield from [tuple(words)] * (len(seen) == len(indices))
        return
    own = known[len(words)]
    for word in [own] if own else itertools.product(indices, repeat=ranks[len(words)]):
        yield from _completions([*words, word], known, ranks, indices)
