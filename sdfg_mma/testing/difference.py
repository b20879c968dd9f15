"""Saying briefly how two listings differ."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from sdfg_mma.testing.listing import INDENT, Listing, kind_of, names_of, respelled

_MOST_ROWS = 40
_MOST_COLUMNS = 160
_MOST_PLACES = 4  # of the enclosing loops, states and nodes that head a change

Span = tuple[range, range]


def describe_difference(old: Listing, new: Listing) -> str:
    """Empty if they are the same."""
    if old.renumbered() == new.renumbered():
        return ""
    new = numbered_like(old, new)
    spellings = old.spellings | new.spellings
    rows: list[str] = []
    for removed, added in _changes(old.rows, new.rows):
        sides = [old.rows[place] for place in removed], [new.rows[place] for place in added]
        spelled = [[respelled(row, lambda name: spellings.get(name, name)) for row in side] for side in sides]
        rows.append(f"in {_place(new, added.start) if added else _place(old, removed.start)}:")
        rows += _signed(*(sides if spelled[0] == spelled[1] else spelled))
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [f"and {len(rows) - _MOST_ROWS} more lines"]
    return "\n".join(rows)


def numbered_like(old: Listing, new: Listing) -> Listing:
    """`new`, with the numbers that its names have in `old`: one more temporary then changes no other row."""
    masks = [[respelled(row, kind_of) for row in listing.rows] for listing in (old, new)]
    votes: Counter[tuple[str, str]] = Counter()
    for is_equal, (before, after) in _aligned(*masks):
        for one, other in zip(before, after, strict=False):
            for pair in zip(names_of(new.rows[other]), names_of(old.rows[one]), strict=False):
                votes[pair] += 4 if is_equal else 1
    numbers: dict[str, str] = {}
    taken = set()
    for (name, known), _ in votes.most_common():
        if name not in numbers and known not in taken and kind_of(name) == kind_of(known):
            numbers[name] = known
            taken.add(known)
    taken.update(name for row in old.rows for name in names_of(row))
    for name in (name for row in new.rows for name in names_of(row) if name not in numbers):
        candidates = (f"{kind_of(name)}{number}" for number in itertools.count(1))
        numbers[name] = next(candidate for candidate in candidates if candidate not in taken)
        taken.add(numbers[name])
    spellings = {numbers[name]: spelling for name, spelling in new.spellings.items()}
    return Listing([respelled(row, numbers.__getitem__) for row in new.rows], spellings, new.labels)


def _aligned(old: list[str], new: list[str]) -> Iterator[tuple[bool, Span]]:
    """The common ends are cut off first: difflib takes quadratic time over repeated rows."""
    head = _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    yield True, (range(head), range(head))
    matcher = SequenceMatcher(None, old[head:old_end], new[head:new_end], autojunk=old_end - head > 2000)
    for tag, *bounds in matcher.get_opcodes():
        old_start, old_stop, new_start, new_stop = (head + int(bound) for bound in bounds)
        yield tag == "equal", (range(old_start, old_stop), range(new_start, new_stop))
    yield True, (range(old_end, len(old)), range(new_end, len(new)))


def _common_start(old: Sequence[str], new: Sequence[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))


def _changes(old: list[str], new: list[str]) -> list[Span]:
    return [span for is_equal, span in _aligned(old, new) if not is_equal]


def _depth(row: str) -> int:
    return (len(row) - len(row.lstrip())) // len(INDENT)


def _place(listing: Listing, number: int) -> str:
    """What encloses a row, from the outside in."""
    places, depth = [], _depth(listing.rows[number])
    for earlier in reversed(range(number)):
        if _depth(row := listing.rows[earlier]) < depth:
            depth, words = _depth(row), row.split()
            kind = words[2] if words[1:2] == ["="] and words[2:] else "".join(words[:1])
            places.append(f"{kind} {listing.labels.get(earlier, '')}".strip())
    if len(places) > _MOST_PLACES:
        places[_MOST_PLACES:] = ["..."]
    return " > ".join(reversed(places)) or "the graph"


def _signed(removed: list[str], added: list[str]) -> list[str]:
    margin = len(INDENT) * min(map(_depth, removed + added))
    removed, added = ([row[margin:] for row in side] for side in (removed, added))
    return [
        f"  {sign} {_excerpt(row, counterpart)}"
        for sign, own, others in (("-", removed, added), ("+", added, removed))
        for row, counterpart in zip(own, itertools.chain(others, itertools.repeat("")), strict=False)
    ]


def _excerpt(row: str, counterpart: str) -> str:
    """A long row is cut down to where it starts to differ."""
    if len(row) <= _MOST_COLUMNS:
        return row
    start = max(0, _common_start(row, counterpart) - _MOST_COLUMNS // 2)
    stop = start + _MOST_COLUMNS
    return f"{'... ' if start else ''}{row[start:stop]}{' ...' if stop < len(row) else ''}"
