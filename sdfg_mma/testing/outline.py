"""A graph as a tree of lines, in which the spelling of names and the order of unordered things are still open."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(eq=False)
class Name:
    """Something whose spelling does not matter. It is printed as $, its kind and a number."""

    kind: str
    spelling: str = ""
    same_as: "Name | str | None" = None  # set when it turns out to be no variable of its own


class Phrase:
    """Parts that are printed in a row. Those of an unordered phrase, such as a sum, may come in any order."""

    def __init__(self, *parts: "Text", separator: str = "", unordered: bool = False) -> None:
        self.given_parts, self.separator, self.unordered = parts, separator, unordered

    @cached_property
    def parts(self) -> list["Text"]:
        """To be read only once the outline is complete."""
        parts = [part.same_as or part if isinstance(part, Name) else part for part in self.given_parts]
        return sorted(parts, key=masked) if self.unordered else parts

    @cached_property
    def mask(self) -> str:
        return self.separator.join(map(masked, self.parts))

    @cached_property
    def names(self) -> list[Name]:
        return [name for part in self.parts for name in names_in(part)]

    @cached_property
    def is_ambiguous(self) -> bool:
        """Whether only the names can decide the order of its parts."""
        masks = [masked(part) for part in self.parts if names_in(part)] if self.unordered else []
        return len(set(masks)) < len(masks)


Text = str | Name | Phrase


def masked(text: Text) -> str:
    """With only the kind of each name."""
    if isinstance(text, Phrase):
        return text.mask
    return f"${text.kind}" if isinstance(text, Name) else text.replace("$", "$$")


def names_in(text: Text) -> list[Name]:
    return text.names if isinstance(text, Phrase) else [text] if isinstance(text, Name) else []


def identity(text: Text) -> Hashable:
    """Equal for texts that say the same of the same names. It may be taken while the outline grows."""
    if not isinstance(text, Phrase):
        return text
    parts = tuple(map(identity, text.given_parts))
    return text.separator, frozenset(Counter(parts).items()) if text.unordered else parts


def listed(parts: Iterable[Text], brackets: str = "", unordered: bool = False) -> Phrase:
    return Phrase(brackets[:1], Phrase(*parts, separator=", ", unordered=unordered), brackets[1:])


@dataclass(eq=False)
class Line:
    """A line and what is indented under it. One without a head only groups its body."""

    head: Text = ""
    details: list[Text] = field(default_factory=list)  # these follow the head, on as many rows as they need
    body: list["Line"] = field(default_factory=list)
    unordered: bool = False  # of the body
    declarations: list["Line"] = field(default_factory=list)  # printed before the body, in the order of first use
    after: list["Line"] = field(default_factory=list)  # the siblings that it depends on
    sort_key: Phrase = field(default_factory=Phrase)  # outranks the text, so that an edit seldom moves the line
    label: str = ""  # helps to find it in the graph, and is not compared

    @cached_property
    def text(self) -> Phrase:
        return Phrase(self.head, *self.details, separator=" ")

    def walk(self) -> Iterator["Line"]:
        yield self
        for line in (*self.declarations, *self.body):
            yield from line.walk()


def in_any_order(lines: Iterable[Line]) -> Line:
    return Line(body=list(lines), unordered=True)
