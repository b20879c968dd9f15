"""Iterations that each take the rows between two offsets, as all of one product's groups."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import dace
import sympy
from dace import data

from sdfg_mma.fusion.scope import Axis, Unfusable, over_iterations
from sdfg_mma.graph.extents import canonical, exact
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.indirection import Groups
from sdfg_mma.product.overlap import clash_in, may_overlap
from sdfg_mma.product.tensor import Tensor


@dataclass(frozen=True)
class RowSlice:
    """A slice from one symbol up to another, both of which are read from an array."""

    start: str
    stop: str

    @classmethod
    def find(cls, links: Sequence[Contraction], picks: Collection[str]) -> "RowSlice | None":
        for tensor in (tensor for link in links for tensor in link.tensors.values()):
            for first, last, _ in tensor.ranges:
                start, stop = str(canonical(first)), str(canonical(last + 1))
                if start in picks and stop in picks:
                    return cls(start, stop)
        return None

    def axes_in(self, tensor: Tensor, *, is_temporary: bool) -> list[int]:
        """A temporary holds only the slice's rows."""
        start, stop = dace.symbol(self.start), dace.symbol(self.stop)
        wanted = canonical(0 if is_temporary else start), canonical(stop - start), 1
        return [axis for axis, bounds in enumerate(tensor.canonical_ranges) if bounds == wanted]


class Grouping:
    """Turns one iteration's links into those of all groups."""

    def __init__(
        self,
        rows: RowSlice,
        links: Sequence[Contraction],
        picks: dict[str, Tensor],
        temporaries: Collection[str],
        axes: dict[str, Axis],
    ) -> None:
        self._slice, self._temporaries = rows, temporaries
        if len(axes) > 1 or picks.keys() != {rows.start, rows.stop}:
            raise Unfusable("it depends on more than the two ends of one slice")
        ((variable, axis),) = axes.items()
        following = picks[rows.start].substituted({variable: dace.symbol(variable) + axis.step})
        if axis.count == 1 or not following.covers_the_same(picks[rows.stop]):
            raise Unfusable(
                "its slices may overlap; take them from one array of offsets, as in start[e] : start[e + 1]"
            )
        self._variable, self._axes, self._bounds = variable, axes, (picks[rows.start], picks[rows.stop])
        outer = [one for link in links for one in link.tensors.values() if one.name not in temporaries]
        # The offsets must lie within each array that they slice.
        self._extent = sympy.Min(*(exact(one.desc.shape[axis]) for one in outer for axis in self._sliced_axes(one)))

    def row_index(self, link: Contraction) -> str:
        """The one that runs over the slice."""
        tensors = link.tensors.values()
        sliced = {tensor.indices[axis] for tensor in tensors for axis in self._sliced_axes(tensor)}
        index = next(iter(sliced), None)
        if len(sliced) != 1 or index is None or any(one.axes(index) != self._sliced_axes(one) for one in tensors):
            raise Unfusable(f"the operands of {link.label} are not all cut at the same rows")
        if len(link.y.axes(index)) != 1 or len(link.a.axes(index) + link.b.axes(index)) != 1:
            raise Unfusable(f"the slice is not one side of {link.label}'s result")
        if any(link.triangles + link.prologues) or (link.epilogue and index in link.epilogue.counted_indices):
            raise Unfusable(f"{link.label} depends on a row's place in its slice")
        return index

    def with_all_rows(self, tensor: Tensor) -> Tensor:
        sliced, whole = self._sliced_axes(tensor), (sympy.S.Zero, self._extent - 1, sympy.S.One)
        ranges = tuple(whole if axis in sliced else own for axis, own in enumerate(tensor.ranges))
        tensor = dataclasses.replace(tensor, ranges=ranges)
        if sliced and tensor.name in self._temporaries:
            return dataclasses.replace(tensor, desc=data.Array(tensor.dtype, tensor.lengths, transient=True))
        return tensor

    def grouped(self, links: Sequence[Contraction], rows: Sequence[str], index: str) -> list[Contraction]:
        """The links have all rows by now, and `index` for the iterations."""
        starts, stops = (over_iterations(one, self._axes, {self._variable: index}) for one in self._bounds)
        starts, stops = (dataclasses.replace(one, late=True) for one in (starts, stops))
        grouped = [
            dataclasses.replace(
                link if own in link.a.indices else link.commuted(), groups=Groups(index, own, starts, stops)
            )
            for link, own in zip(links, rows, strict=True)
        ]
        self._check_independent(grouped)
        return grouped

    def _sliced_axes(self, tensor: Tensor) -> list[int]:
        return self._slice.axes_in(tensor, is_temporary=tensor.name in self._temporaries)

    def _check_independent(self, links: Sequence[Contraction]) -> None:
        """Whatever touches a result does so in the rows of the one group that writes them."""
        results, others = list[tuple[Tensor, list[int]]](), list[tuple[Tensor, list[int]]]()
        for link in links:
            assert link.groups is not None
            if clash := clash_in(link):
                raise Unfusable(f"it overwrites {clash.name} while it reads it")
            if any(link.groups.index in result.indices for result in link.results):
                raise Unfusable("each iteration has a result of its own")
            results += [(one, one.axes(link.groups.rows)) for one in link.results]
            others += [(one, one.axes(link.groups.rows)) for one in link.tensors.values()]
        for (result, rows), (other, other_rows) in itertools.product(results, others):
            if may_overlap(result, other) and (result.name, rows) != (other.name, other_rows):
                raise Unfusable(f"its iterations may meet in {result.name}")
