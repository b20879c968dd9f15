"""What a pipeline hands to an accumulator."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Pair


class Stage(Protocol):
    """One K block of each operand. Offsets count from the start of the block's tile of that operand."""

    @property
    def k_block(self) -> Extent: ...

    def load(self, name: str, planes: Sequence[Fragments], offset: Pair) -> None:
        """Fills the fragments of each plane of an operand."""

    def release(self) -> None:
        """The wave has read all that it needs."""


class Pipeline(Protocol):
    def consume(self, work: WorkTile) -> Iterator[Stage]:
        """Writes the K loop. The body of a `for` over this becomes the body of that loop."""
