"""A matrix as it lies in a data container of a graph."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import dace
import sympy
from dace import data, subsets

from sdfg_mma.arch.swizzle import VECTOR_BYTES, SwizzledTile
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import Extent, exact, provably_equal, range_length, substitute, symbols_of
from sdfg_mma.product.layout import TensorLayout

SWIZZLE_KEY, ATOM_KEY = "swizzle", "swizzle_atom"  # in the `location` of a shared-memory container
Pair = tuple[Extent, Extent]
Clips = tuple[bool, bool]
Batch = tuple[tuple[dace.symbol, sympy.Expr], ...]  # indices, each with its extent
Fold = tuple[tuple[sympy.Expr, sympy.Expr], ...]  # the extent and the stride of each index of a side, the slowest first
_NOT_UNIT = sympy.Integer(2)


class Mask(NamedTuple):
    """Only the elements that lie at least `distance` below a diagonal count, or that far above it."""

    lower: bool
    distance: Extent

    def at(self, corner: Pair) -> "Mask":
        """For a window that starts there."""
        return Mask(self.lower, self.distance + (corner[1] - corner[0]) * (1 if self.lower else -1))

    def keeps(self, row: Extent, column: Extent) -> sympy.Basic:
        return sympy.Ge(row - column if self.lower else column - row, self.distance)


def coalesced(modes: Iterable[tuple[Extent, Extent]]) -> Fold:
    """Indices that step through memory like a single one cost no division."""
    merged: list[tuple[sympy.Expr, sympy.Expr]] = []
    for extent, stride in modes:
        if merged and provably_equal(merged[-1][1], extent * stride):
            extent *= merged.pop()[0]
        merged.append((exact(extent), exact(stride)))
    return tuple(merged)


@dataclass(frozen=True)
class Matrix:
    """The part of container `name` that starts at index `start` and extends along its dimensions `axes`.

    If `start` depends on the indices in `batch`, it stands for one matrix for each of their values.
    A side with a fold is several indices of a tensor. Its dimension of the container only counts, and has no stride.
    """

    name: str
    desc: data.Data
    start: tuple[sympy.Expr, ...]
    axes: tuple[int, int]
    shape: tuple[sympy.Expr, sympy.Expr]
    steps: tuple[sympy.Expr, sympy.Expr]
    clips: Clips = (False, False)  # whether the rows, and the columns, may be fewer than were asked of `window`
    batch: Batch = ()
    folds: tuple[Fold, Fold] = ((), ())
    mask: Mask | None = None  # of a window, which is then clipped too

    @classmethod
    def of(
        cls, sdfg: dace.SDFG, memlet: dace.Memlet, axes: tuple[int, int] | None = None, *, first: bool = False
    ) -> "Matrix":
        """What a memlet covers; by default along its last two dimensions. `first` takes the first of a batch."""
        ranges = list(memlet.subset.ndrange())
        rows, columns = axes or (len(ranges) - 2, len(ranges) - 1)
        lengths = [range_length(*bounds) for bounds in ranges]
        is_batch = any(length != 1 for axis, length in enumerate(lengths) if axis not in (rows, columns))
        if min(rows, columns) < 0 or max(rows, columns) >= len(ranges) or (is_batch and not first):
            raise MmaError(f"{memlet} is not a matrix: it must extend along two dimensions and index the others.")
        start = tuple(exact(bounds[0]) for bounds in ranges)
        shape, steps = (lengths[rows], lengths[columns]), (exact(ranges[rows][2]), exact(ranges[columns][2]))
        return cls(memlet.data, sdfg.arrays[memlet.data], start, (rows, columns), shape, steps)

    @classmethod
    def whole(cls, name: str, desc: data.Data, *index: Extent) -> "Matrix":
        """The last two dimensions of a container, at the given index of the others."""
        start, one = tuple(map(exact, (*index, 0, 0))), sympy.Integer(1)
        shape = exact(desc.shape[-2]), exact(desc.shape[-1])
        return cls(name, desc, start, (len(index), len(index) + 1), shape, (one, one))

    @property
    def dtype(self) -> dace.typeclass:
        return self.desc.dtype

    @property
    def stored(self) -> "Matrix":
        """The container's elements that its values come from."""
        return self

    @property
    def origin(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.start[self.axes[0]], self.start[self.axes[1]]

    @property
    def strides(self) -> tuple[sympy.Expr, sympy.Expr]:
        """Of a folded side, only whether neighbours may be contiguous."""
        down, across = (
            (sympy.S.One if fold[-1][1] == 1 else _NOT_UNIT) if fold else exact(self.desc.strides[axis]) * step
            for axis, step, fold in zip(self.axes, self.steps, self.folds, strict=True)
        )
        return down, across

    def vector_sizes(self, axis: int) -> list[sympy.Expr]:
        """What a vector's width must divide, so that all vectors along an axis are aligned alike and cross no fold."""
        along, across = self.folds[axis], self.folds[1 - axis] or ((self.shape[1 - axis], self.strides[1 - axis]),)
        return [*(stride for _, stride in (*across, *along[:-1])), *(extent for extent, _ in along[-1:])]

    @property
    def offset(self) -> sympy.Expr:
        """Elements from the container's first to the matrix's first."""
        return sympy.Add(*(index * exact(step) for index, step in zip(self.start, self.desc.strides, strict=True)))

    @property
    def batch_axes(self) -> list[int]:
        """The dimensions in which the matrices of the batch differ, the last first."""
        names = {index.name for index, _ in self.batch}
        return [axis for axis, index in enumerate(self.start) if names & symbols_of([index]).keys()][::-1]

    @property
    def count(self) -> sympy.Expr:
        return sympy.Mul(*(extent for _, extent in self.batch))

    @property
    def bytes(self) -> sympy.Expr:
        """Of its elements, over the whole batch."""
        return self.count * self.shape[0] * self.shape[1] * self.dtype.bytes

    @property
    def number(self) -> sympy.Expr:
        """Which of its batch a matrix is, counting the last index fastest."""
        return functools.reduce(lambda before, entry: before * entry[1] + entry[0], self.batch, sympy.S.Zero)

    @property
    def first(self) -> "Matrix":
        return self.at({index.name: 0 for index, _ in self.batch})

    @property
    def layout(self) -> TensorLayout:
        return TensorLayout(
            [extent if not extent.is_negative else 0 for extent in self.shape], self.strides, self.offset
        )

    @property
    def swizzled(self) -> SwizzledTile | None:
        """The arrangement of the shared-memory tile that this is a part of, if it is swizzled."""
        if SWIZZLE_KEY not in self.desc.location:
            return None
        rows, columns = (int(self.desc.shape[axis]) for axis in self.axes)
        swizzle, atom = (int(self.desc.location.get(key, VECTOR_BYTES)) for key in (SWIZZLE_KEY, ATOM_KEY))
        return SwizzledTile((rows, columns), int(self.strides[1] == 1), self.dtype.bytes, swizzle, atom)

    @property
    def memlet(self) -> dace.Memlet:
        last = self.at({index.name: extent - 1 for index, extent in self.batch})
        ranges = [(*ends, sympy.Integer(1)) for ends in zip(self.first.start, last.start, strict=True)]
        for axis, extent, step in zip(self.axes, self.shape, self.steps, strict=True):
            ranges[axis] = (self.start[axis], self.start[axis] + (extent - 1) * step, step)
        return dace.Memlet(data=self.name, subset=subsets.Range(ranges))

    def at(self, indices: dict[str, Extent]) -> "Matrix":
        """With some indices of the batch fixed."""
        if not indices:
            return self
        batch = tuple(entry for entry in self.batch if entry[0].name not in indices)
        return dataclasses.replace(self, start=tuple(substitute(index, indices) for index in self.start), batch=batch)

    def transposed(self) -> "Matrix":
        swapped: dict[str, Any] = {name: getattr(self, name)[::-1] for name in ("axes", "shape", "steps", "clips")}
        return dataclasses.replace(self, folds=(self.folds[1], self.folds[0]), **swapped)

    def substituted(self, values: dict[str, dace.symbol]) -> "Matrix":
        sizes = {name: getattr(self, name) for name in ("start", "shape", "steps")}
        changed: dict[str, Any] = {name: tuple(substitute(n, values) for n in own) for name, own in sizes.items()}
        batch = tuple((index, substitute(extent, values)) for index, extent in self.batch)
        changed["folds"] = tuple(
            tuple((substitute(n, values), substitute(stride, values)) for n, stride in fold) for fold in self.folds
        )
        return dataclasses.replace(self, batch=batch, **changed)

    def window(self, corner: Pair, shape: Pair, clips: Clips = (False, False)) -> "Matrix":
        """The part of this shape at `corner`, cut off at the matrix's edge along the axes that `clips` names.

        Of a batch it is the part of one matrix, so the indices must have values where it is used.
        """
        start, extents = list(self.start), [exact(extent) for extent in shape]
        for side, axis in enumerate(self.axes):
            start[axis] += corner[side] * self.steps[side]
            if clips[side]:
                left = self.shape[side] - corner[side]
                extents[side] = sympy.Min(extents[side], left, evaluate=left.is_number)
        return dataclasses.replace(self, start=tuple(start), shape=(extents[0], extents[1]), clips=clips, batch=())
