"""Operands as a source node has them: any number of dimensions, each named by an index as in einsum."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import dace
import sympy
from dace import data, subsets

from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, canonical, exact, provably_equal, range_length, substitute, typical

Indices = tuple[str | None, ...]  # None for a dimension that no index runs over
Parts = dict[str, list[tuple[str, sympy.Expr]]]  # the indices that an index is split into, the slowest first


class Mode(NamedTuple):
    """How one index steps through memory, in elements."""

    index: str  # type: ignore[assignment]  # hides a method of tuples
    extent: sympy.Expr
    stride: sympy.Expr


class Affine(NamedTuple):
    """Addresses that do not follow the container's dimensions: of a reshape, a reversal or a sliding window."""

    offset: sympy.Expr  # from the first corner of the ranges
    modes: tuple[Mode, ...]


@dataclass(frozen=True)
class Tensor:
    """The part of container `name` that `ranges` cover; with `affine`, some elements of that part."""

    name: str
    desc: data.Data
    ranges: tuple[tuple[sympy.Expr, sympy.Expr, sympy.Expr], ...]
    indices: Indices
    access: Any = None  # the node through which it is read or written
    root: Any = None  # the graph and the name of the container that owns its memory
    late: bool = False  # whether the program reads it after it has written a result of the same kernel
    affine: Affine | None = None  # takes the place of `indices`, which are then all None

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
        own = [self.affine.offset, *(size for mode in self.affine.modes for size in mode[1:])] if self.affine else []
        return [*itertools.chain(*self.ranges), *self.desc.free_symbols, *own]

    @property
    def own_indices(self) -> list[str]:
        if self.affine:
            return [mode.index for mode in self.affine.modes]
        return [index for index in dict.fromkeys(self.indices) if index is not None]

    @functools.cached_property
    def modes(self) -> dict[str, Mode]:
        if self.affine:
            return {mode.index: mode for mode in self.affine.modes}
        steps = [step * exact(stride) for (_, _, step), stride in zip(self.ranges, self.desc.strides, strict=True)]
        return {
            index: Mode(
                index, self.lengths[self.indices.index(index)], sympy.Add(*(steps[n] for n in self.axes(index)))
            )
            for index in self.own_indices
        }

    @property
    def by_stride(self) -> list[Mode]:
        """The slowest first."""
        return sorted(self.modes.values(), key=lambda mode: -abs(typical(mode.stride)))

    @property
    def corner(self) -> sympy.Expr:
        """Elements from the container's first to the first of the ranges."""
        along = zip(self.ranges, self.desc.strides, strict=True)
        return sympy.Add(*(start * exact(stride) for (start, _, _), stride in along))

    @property
    def start(self) -> sympy.Expr:
        """Elements from the container's first to where all indices are 0."""
        return self.corner + (self.affine.offset if self.affine else 0)

    @property
    def is_table(self) -> bool:
        """Whether a tasklet gets whole dimensions of it, and picks the elements itself."""
        along = zip(self.indices, self.lengths, strict=True)
        return not self.affine and any(index is None and length != 1 for index, length in along)

    @property
    def has_gaps(self) -> bool:
        """Whether it may leave out elements of its ranges."""
        extents = (mode.extent for mode in self.modes.values())
        return not provably_equal(sympy.Mul(*extents), sympy.Mul(*self.lengths))

    @property
    def memlet(self) -> dace.Memlet:
        return dace.Memlet(data=self.name, subset=subsets.Range(list(self.ranges)))

    def axes(self, index: str) -> list[int]:
        return [axis for axis, own in enumerate(self.indices) if own == index]

    def extent(self, index: str) -> sympy.Expr:
        return self.modes[index].extent

    def stride(self, index: str) -> sympy.Expr:
        """0 for an index that it lacks; along a diagonal, the sum."""
        return self.modes[index].stride if index in self.modes else sympy.S.Zero

    def position(self, values: dict[str, Extent]) -> tuple[sympy.Expr, ...]:
        """The container's index for given values of ours; those not given are 0."""
        along = zip(self.ranges, self.indices, strict=True)
        place = [start + step * values.get(index or "", 0) for (start, _, step), index in along]
        if self.affine:  # the address is right, though the index may pass the end of its line
            shift = sum(mode.stride * values.get(mode.index, 0) for mode in self.affine.modes)
            place[list(self.desc.strides).index(1)] += self.affine.offset + shift
        return tuple(place)

    def region(self, values: dict[str, Extent]) -> list[tuple[sympy.Expr, ...]]:
        """What is left of a table for given values of its indices."""
        along = zip(self.position(values), self.indices, self.ranges, strict=True)
        return [(at, at, sympy.S.One) if index else whole for at, index, whole in along]

    def element(self, values: dict[str, Extent]) -> dace.Memlet:
        return dace.Memlet(data=self.name, subset=point(self.position(values)))

    def without(self, indices: set[str]) -> "Tensor":
        if self.affine:
            return self.with_modes(mode for mode in self.affine.modes if mode.index not in indices)
        return dataclasses.replace(self, indices=tuple(None if index in indices else index for index in self.indices))

    def with_modes(self, modes: Iterable[Mode], shift: Extent = 0) -> "Tensor":
        """Other elements of the same ranges. They start `shift` after ours."""
        if 1 not in self.desc.strides:
            raise UnsupportedProduct(f"{self.name} has no contiguous dimension")
        affine = Affine(exact(shift) + (self.affine.offset if self.affine else 0), tuple(modes))
        return dataclasses.replace(self, indices=(None,) * len(self.ranges), affine=affine)

    def renamed(self, indices: dict[str, str]) -> "Tensor":
        if self.affine:
            return self.with_modes(one._replace(index=indices.get(one.index, one.index)) for one in self.affine.modes)
        return dataclasses.replace(self, indices=tuple(index and indices.get(index, index) for index in self.indices))

    def split(self, parts: Parts) -> "Tensor":
        """An index with a single part is renamed."""
        if all(len(parts[index]) == 1 for index in self.own_indices if index in parts):
            return self.renamed({index: own[0][0] for index, own in parts.items()})
        modes = []
        for mode in self.modes.values():
            own = parts.get(mode.index, [mode[:2]])
            for place, (index, extent) in enumerate(own, 1):
                modes.append(Mode(index, extent, mode.stride * sympy.Mul(*(inner for _, inner in own[place:]))))
        return self.with_modes(modes)

    def joined(self, indices: list[str], into: str) -> "Tensor":
        """For indices that run as one."""
        if indices[-1] not in self.modes:
            return self
        whole = Mode(into, sympy.Mul(*map(self.extent, indices)), self.stride(indices[-1]))
        modes = self.modes | {indices[-1]: whole}
        return self.with_modes(mode for index, mode in modes.items() if index not in indices[:-1])

    def substituted(self, values: dict[str, Any]) -> "Tensor":
        ranges = ((substitute(a, values), substitute(b, values), substitute(c, values)) for a, b, c in self.ranges)
        affine = self.affine and Affine(
            substitute(self.affine.offset, values),
            tuple(Mode(index, substitute(n, values), substitute(step, values)) for index, n, step in self.affine.modes),
        )
        return dataclasses.replace(self, ranges=tuple(ranges), affine=affine)

    def covers_the_same(self, other: "Tensor") -> bool:
        return self.name == other.name and self.canonical_ranges == other.canonical_ranges

    def is_same(self, other: "Tensor") -> bool:
        """Whether equal values of the indices lead to the same element."""
        if not (self.affine or other.affine):
            return self.indices == other.indices and self.covers_the_same(other)
        if self.name != other.name or self.modes.keys() != other.modes.keys() or self.is_table or other.is_table:
            return False
        sizes = (
            pair for index, own in self.modes.items() for pair in zip(own[1:], other.modes[index][1:], strict=True)
        )
        return all(provably_equal(*pair) for pair in ((self.start, other.start), *sizes))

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
