"""Operands as a source node has them: any number of dimensions, each named by an index as in einsum."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import Any

import dace
import sympy
from dace import data, subsets

from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, canonical, exact, provably_equal, range_length, substitute

Indices = tuple[str | None, ...]  # None for a dimension of extent 1 that no index runs over


@dataclass(frozen=True)
class Tensor:
    """The part of container `name` that `ranges` cover."""

    name: str
    desc: data.Data
    ranges: tuple[tuple[sympy.Expr, sympy.Expr, sympy.Expr], ...]
    indices: Indices
    access: Any = None  # the node through which it is read or written
    root: Any = None  # the graph and the name of the container that owns its memory
    late: bool = False  # whether the program reads it after it has written a result of the same product

    @classmethod
    def of(cls, name: str, desc: data.Data, indices: Indices, subset: subsets.Range | None = None) -> "Tensor":
        bounds = (subset or subsets.Range.from_array(desc)).ndrange()
        return cls(name, desc, tuple((exact(a), exact(b), exact(c)) for a, b, c in bounds), indices)

    @property
    def dtype(self) -> dace.typeclass:
        return self.desc.dtype

    @property
    def is_by_value(self) -> bool:
        """Whether a kernel gets it as an argument rather than through a pointer."""
        on_gpu = self.desc.storage in (dace.StorageType.GPU_Global, dace.StorageType.GPU_Shared)
        return type(self.desc) is data.Scalar and not on_gpu

    @property
    def lengths(self) -> list[sympy.Expr]:
        return [length for _, length, _ in _measured(self.ranges)]

    @property
    def canonical_ranges(self) -> tuple:
        """Equal for ranges that provably are."""
        return _canonical(self.ranges)

    @property
    def sizes(self) -> list[sympy.Expr]:
        """All expressions that describe it."""
        return [*itertools.chain(*self.ranges), *self.desc.free_symbols]

    @property
    def own_indices(self) -> list[str]:
        return [index for index in dict.fromkeys(self.indices) if index is not None]

    @property
    def memlet(self) -> dace.Memlet:
        return dace.Memlet(data=self.name, subset=subsets.Range(list(self.ranges)))

    def axes(self, index: str) -> list[int]:
        return [axis for axis, own in enumerate(self.indices) if own == index]

    def extent(self, index: str) -> sympy.Expr:
        return self.lengths[self.indices.index(index)]

    def stride(self, index: str) -> sympy.Expr:
        """0 for an index that it lacks; along a diagonal, the sum."""
        return sympy.Add(*(self.ranges[axis][2] * exact(self.desc.strides[axis]) for axis in self.axes(index)))

    def position(self, values: dict[str, Extent]) -> tuple[sympy.Expr, ...]:
        """The container's index for given values of ours; those not given are 0."""
        along = zip(self.ranges, self.indices, strict=True)
        return tuple(start + step * values.get(index or "", 0) for (start, _, step), index in along)

    def element(self, values: dict[str, Extent]) -> dace.Memlet:
        return dace.Memlet(data=self.name, subset=point(self.position(values)))

    def without(self, indices: set[str]) -> "Tensor":
        return dataclasses.replace(self, indices=tuple(None if index in indices else index for index in self.indices))

    def renamed(self, indices: dict[str, str]) -> "Tensor":
        return dataclasses.replace(self, indices=tuple(index and indices.get(index, index) for index in self.indices))

    def substituted(self, values: dict[str, Any]) -> "Tensor":
        ranges = ((substitute(a, values), substitute(b, values), substitute(c, values)) for a, b, c in self.ranges)
        return dataclasses.replace(self, ranges=tuple(ranges))

    def covers_the_same(self, other: "Tensor") -> bool:
        return self.name == other.name and self.canonical_ranges == other.canonical_ranges

    def is_same(self, other: "Tensor") -> bool:
        return self.indices == other.indices and self.covers_the_same(other)

    def axes_of_slice(self, view: data.Data) -> list[int | None] | None:
        """The view's dimension that runs along each of ours; None unless it is a plain slice that covers us."""
        left, axes = [axis for axis, extent in enumerate(view.shape) if extent != 1], list[int | None]()
        for length, (_, _, step), stride in zip(self.lengths, self.ranges, self.desc.strides, strict=True):
            alike = (axis for axis in left if provably_equal(view.shape[axis], length))
            fitting = (axis for axis in alike if provably_equal(view.strides[axis], stride * step))
            axes.append(axis := None if length == 1 else next(fitting, None))
            if axis is not None:
                left.remove(axis)
            elif length != 1:
                return None
        return axes if not left and view.dtype == self.dtype else None

    def within(self, outer: "Tensor", axes: list[int | None]) -> "Tensor":
        """Where its elements lie if its container is `outer`, each of whose dimensions runs along one of `axes`."""
        ranges = []
        for (start, end, step), axis in zip(outer.ranges, axes, strict=True):
            if axis is None:
                ranges.append((start, end, step))
            else:
                first, last, own_step = self.ranges[axis]
                ranges.append((start + step * first, start + step * last, step * own_step))
        indices = tuple(None if axis is None else self.indices[axis] for axis in axes)
        return dataclasses.replace(outer, ranges=tuple(ranges), indices=indices, late=self.late)

    def runs_as_one(self, indices: list[str], extents: dict[str, sympy.Expr]) -> bool:
        """Whether these indices, the last fastest, step through memory like a single one."""
        neighbours = itertools.pairwise(indices)
        return all(provably_equal(self.stride(slow), self.stride(fast) * extents[fast]) for slow, fast in neighbours)


@functools.lru_cache(maxsize=4096)
def _measured(ranges: tuple) -> tuple:
    return tuple((start, range_length(start, end, step), step) for start, end, step in ranges)


@functools.lru_cache(maxsize=4096)
def _canonical(ranges: tuple) -> tuple:
    return tuple(
        (canonical(start), canonical(n), 1 if n == 1 else canonical(step)) for start, n, step in _measured(ranges)
    )
