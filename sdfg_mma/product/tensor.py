"""Operands as a source node has them: any number of dimensions, each named by an index as in einsum."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dace
import sympy
from dace import data, subsets

from sdfg_mma.arch.terms import Flags
from sdfg_mma.product.elementwise import PRODUCT, Elementwise
from sdfg_mma.product.extents import Extent, canonical, exact, provably_equal, range_length, substitute, symbols_of
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.graph_edits import point

Indices = tuple[str | None, ...]  # None for a dimension of extent 1 that no index runs over

Scales = tuple[sympy.Expr, sympy.Expr]
UNSCALED: Scales = sympy.S.One, sympy.S.One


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


@dataclass(frozen=True)
class Contraction:
    """y = alpha * a * b + beta * addend, summed over the indices that y lacks.

    With an epilogue, that value is rounded and goes there instead; y is then the first of what the epilogue stores.
    """

    label: str
    a: Tensor
    b: Tensor
    y: Tensor
    addend: Tensor | None
    alpha: sympy.Expr
    beta: sympy.Expr
    accumulator_type: dace.typeclass | None
    debuginfo: dace.DebugInfo | None
    symbol_types: dict[str, dace.typeclass]
    epilogue: Elementwise | None = None
    fused: tuple[str, ...] = ()  # what has moved into it
    remarks: tuple[str, ...] = ()
    conjugated: Flags = (False, False)
    triangles: tuple[Triangle | None, Triangle | None] = (None, None)  # of a along (SQUARE, k), of b along (k, SQUARE)
    scales: Scales = UNSCALED  # of a and of b. Unlike alpha they count as applied first, and a zero keeps a NaN

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By role."""
        own = {"a": self.a, "b": self.b, "y": self.y} | ({"addend": self.addend} if self.addend else {})
        return own | (self.epilogue.operands if self.epilogue else {})

    @property
    def sources(self) -> dict[str, Tensor]:
        return {role: tensor for role, tensor in self.tensors.items() if not is_result(role)}

    @property
    def results(self) -> list[Tensor]:
        return [tensor for role, tensor in self.tensors.items() if is_result(role)]

    @property
    def result_type(self) -> dace.typeclass:
        """What the sums are rounded to."""
        return self.epilogue.types[PRODUCT] if self.epilogue else self.y.dtype

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Contraction":
        own: dict[str, Any] = {role: tensors.get(role) for role in ("a", "b", "y", "addend")}
        return dataclasses.replace(self, epilogue=self.epilogue and self.epilogue.with_operands(tensors), **own)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Contraction":
        return self.with_tensors({role: change(tensor) for role, tensor in self.tensors.items()})

    def with_epilogue(self, epilogue: Elementwise) -> "Contraction":
        is_idle = [value for value, _ in epilogue.stores] == [PRODUCT] and not epilogue.steps
        return dataclasses.replace(self, y=epilogue.stores[0][1], epilogue=None if is_idle else epilogue)

    def substituted(self, values: dict[str, Any]) -> "Contraction":
        """In ranges, factors and formulas, though not in the containers' descriptors."""
        alpha, beta = substitute(self.alpha, values), substitute(self.beta, values)
        work = self.mapped(lambda tensor: tensor.substituted(values))
        epilogue = work.epilogue and work.epilogue.substituted(values)
        scales = substitute(self.scales[0], values), substitute(self.scales[1], values)
        return dataclasses.replace(work, alpha=alpha, beta=beta, scales=scales, epilogue=epilogue)

    def noting(self, fused: str = "", remark: str = "") -> "Contraction":
        remarks = tuple(dict.fromkeys(filter(None, (*self.remarks, remark))))
        return dataclasses.replace(self, fused=tuple(filter(None, (*self.fused, fused))), remarks=remarks)

    @property
    def symbols(self) -> dict[str, dace.typeclass]:
        """All that the operands, the factors and the epilogue mention."""
        sizes = (size for tensor in self.tensors.values() for size in tensor.sizes)
        return symbols_of([*sizes, self.alpha, self.beta, *self.scales]) | (
            self.epilogue.symbols if self.epilogue else {}
        )

    @property
    def extents(self) -> dict[str, sympy.Expr]:
        """Of each index, as the first operand that has it says."""
        tensors = reversed(self.tensors.values())
        return {index: tensor.extent(index) for tensor in tensors for index in tensor.own_indices}


def is_result(role: str) -> bool:
    return role == "y" or role.startswith("out_")
