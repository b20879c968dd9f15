"""Printing an outline as canonical text."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from sdfg_mma.testing.outline import Line, Name, Phrase, Text, masked, names_in
from sdfg_mma.testing.ranking import canonical_ranks

INDENT = "  "
_WIDTH = 110  # of a row without its indentation, before details move to the next
_NAME_OR_DOLLAR = re.compile(r"\$\$|\$[a-z]+\d+")
_UNORDERED, _DECLARED, _AFTER, _FIRST_CHILD = 1, 2, 3, 4  # roles of edges

Row = tuple[int, list[str | Name], str]  # depth, words and label


def names_of(row: str) -> list[str]:
    return [name for name in _NAME_OR_DOLLAR.findall(row) if name != "$$"]


def respelled(row: str, spell: Callable[[str], str]) -> str:
    return _NAME_OR_DOLLAR.sub(lambda match: match[0] if match[0] == "$$" else spell(match[0]), row)


def kind_of(name: str) -> str:
    return name.rstrip("0123456789")


@dataclass(frozen=True)
class Listing:
    """Rows of text. Spellings and labels are the graph's own, and only serve messages."""

    rows: list[str]
    spellings: dict[str, str] = field(default_factory=dict)
    labels: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, outline: Line) -> "Listing":
        rows = list(_Printer(outline).rows(outline, 0))
        counts: Counter[str] = Counter()
        numbered: dict[str | Name, str] = {}
        for name in dict.fromkeys(word for _, words, _ in rows for word in words if isinstance(word, Name)):
            counts[name.kind] += 1
            numbered[name] = f"${name.kind}{counts[name.kind]}"
        texts = [
            INDENT * depth + "".join(numbered.get(word) or masked(word) for word in words) for depth, words, _ in rows
        ]
        spellings = {text: name.spelling for name, text in numbered.items() if isinstance(name, Name) and name.spelling}
        labels = {number: label for number, (_, _, label) in enumerate(rows) if label}
        return cls([text.rstrip() for text in texts], spellings, labels)

    def renumbered(self) -> list[str]:
        """The rows, with names that count up as they first appear."""
        numbers: dict[str, int] = {}
        return [
            respelled(row, lambda name: f"{kind_of(name)}{numbers.setdefault(name, len(numbers))}") for row in self.rows
        ]


def _structure(outline: Line) -> nx.MultiDiGraph:
    """A vertex for each line and name, and for the phrases whose order depends on names."""
    graph = nx.MultiDiGraph()

    def link(owner: Any, text: Text, role: int) -> int:
        """Returns the next free role."""
        if isinstance(text, Name):
            graph.add_node(text, label=masked(text))
            graph.add_edge(owner, text, role=role)
        elif isinstance(text, Phrase) and text.is_ambiguous:
            for part in filter(names_in, text.parts):
                if part not in graph:
                    graph.add_node(part, label=masked(part))
                    if isinstance(part, Phrase):
                        link(part, part, _FIRST_CHILD)
                graph.add_edge(owner, part, role=role)
        elif isinstance(text, Phrase):
            for part in filter(names_in, text.parts):
                role = link(owner, part, role)
        return role + 1

    for line in outline.walk():
        graph.add_node(line, label=line.text.mask)
        for place, child in enumerate(line.body):
            graph.add_edge(line, child, role=_UNORDERED if line.unordered else _FIRST_CHILD + place)
        graph.add_edges_from(((line, child) for child in line.declarations), role=_DECLARED)
        graph.add_edges_from(((line, sibling) for sibling in dict.fromkeys(line.after)), role=_AFTER)
        link(line, line.text, _FIRST_CHILD + len(line.body))
    return graph


class _Printer:
    """Orders by text and by earlier names where it can, since an edit anywhere may change the ranks."""

    def __init__(self, outline: Line) -> None:
        self._ranks = canonical_ranks(_structure(outline))
        self._seen: dict[Name, int] = {}

    def rows(self, line: Line, depth: int) -> Iterator[Row]:
        if line.head:
            yield from self._own_rows(line, depth)
            depth += 1
        children = self._in_dependency_order(line.body) if line.unordered else line.body
        body = [row for child in children for row in self.rows(child, depth)]
        for declaration in sorted(line.declarations, key=self._declaration_key):
            yield from self.rows(declaration, depth)
        yield from body

    def _own_rows(self, line: Line, depth: int) -> Iterator[Row]:
        head, *details = line.text.parts
        row, width = (depth, list(self._words(head)), line.label), len(masked(head))
        for detail in details:
            width += 1 + len(masked(detail))
            if width > _WIDTH:
                yield row
                row, width = (depth + 1, ["..."], ""), 4 + len(masked(detail))
            row[1].extend((" ", *self._words(detail)))
        yield row

    def _words(self, text: Text) -> Iterator[str | Name]:
        if isinstance(text, Phrase) and text.names:
            for place, part in enumerate(sorted(text.parts, key=self._key) if text.is_ambiguous else text.parts):
                yield text.separator if place else ""
                yield from self._words(part)
        elif isinstance(text, Phrase):
            yield text.mask.replace("$$", "$")
        else:
            if isinstance(text, Name):
                self._seen.setdefault(text, len(self._seen))
            yield text

    def _ages(self, text: Text) -> list[float]:
        return sorted(self._seen.get(name, math.inf) for name in names_in(text))

    def _key(self, text: Text) -> tuple[Any, ...]:
        return masked(text), self._ages(text), self._ranks.get(text, 0)

    def _line_key(self, line: Line) -> tuple[Any, ...]:
        return line.sort_key.mask, self._ages(line.sort_key), line.text.mask, self._ages(line.text), self._ranks[line]

    def _declaration_key(self, line: Line) -> tuple[Any, ...]:
        return self._ages(line.sort_key), *self._line_key(line)

    def _in_dependency_order(self, lines: list[Line]) -> list[Line]:
        """Each result comes right after what it needs."""
        if len(lines) < 2:
            return lines
        keys = {line: self._line_key(line) for line in lines}
        needed = {earlier for line in lines for earlier in line.after}
        needs = nx.DiGraph()
        needs.add_edges_from(("all", line) for line in sorted(lines, key=lambda line: (line in needed, keys[line])))
        needs.add_edges_from((line, earlier) for line in lines for earlier in sorted(line.after, key=keys.__getitem__))
        return list(nx.dfs_postorder_nodes(needs, "all"))[:-1]
