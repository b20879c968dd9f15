"""Several products that are one kernel."""

import dataclasses
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Member = TypeVar("Member")
MOST_MEMBERS = 4


class Relation(enum.Enum):
    """Each value is what the report says of it."""

    SUM = "one K loop adds up its terms"  # the others have the first one's result, and their alpha as a coefficient
    JOINT = "it shares A and its epilogue"  # the others' sums are further values of the first one's epilogue
    BESIDE = "it shares an operand and its launch"  # each has tiles and a result of its own
    CROSSED = "one pass over the matrix serves both its vectors"


@dataclass(frozen=True)
class Related(Generic[Member]):
    """The products that go with a first one."""

    relation: Relation
    others: tuple[Member, ...]
    values: tuple[int, ...] = ()  # of the epilogue, for each joint one

    @property
    def has_one_result(self) -> bool:
        return self.relation in (Relation.SUM, Relation.JOINT)

    def mapped(self, change: Callable[[Member], Member]) -> "Related[Member]":
        return dataclasses.replace(self, others=tuple(map(change, self.others)))


def numbered(role: str, number: int) -> str:
    """An operand of the product of this number, as a kernel names it: A, B, A1, B1, ..."""
    return f"{role}{number or ''}"
