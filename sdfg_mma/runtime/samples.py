"""A bare product on random operands, to time and to check."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import dace
import numpy as np
from dace.libraries.blas.nodes.matmul import MatMul

from sdfg_mma.arch.types import common_type, is_complex, is_integer, significant_bits
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product

_ROTATED_BYTES, _MOST_SETS = 200 * 2**20, 64  # four times an H100's L2
_DRAWN_VALUES = 1_000_003  # a prime, so that no two lines of an operand are alike
_CHECKED_LINES = 128
_SHAPES = {"A": "MK", "B": "KN", "Y": "MN"}


@dataclass(frozen=True)
class Problem:
    """Y = A @ B on dense operands. `layout` has R or C for each of A, B and Y."""

    types: tuple[dace.typeclass, ...]
    layout: str
    sizes: tuple[int, ...]  # M, N, K and the count
    precision: str = "full"

    def __str__(self) -> str:
        return " x ".join(map(str, self.sizes[:3])) + (f", {self.sizes[3]} times" if self.sizes[3] != 1 else "")

    @property
    def is_checkable(self) -> bool:
        """Fractions that are cut off to integers are not: any rounding error may change them."""
        return not is_integer(self.types[2]) or all(map(is_integer, self.types))

    def graph(self, constant: str = "") -> dace.SDFG:
        """One MatMul node. Only the extents that `constant` names are not symbols, so that builds are shared."""
        known = zip("MNKP", self.sizes, strict=True)
        extents = {name: size if name in constant else dace.symbol(name) for name, size in known}
        sdfg, node = dace.SDFG("sample"), MatMul("product")
        for (name, sides), dtype, major in zip(_SHAPES.items(), self.types, self.layout, strict=True):
            rows, columns = (extents[side] for side in sides)
            shape, strides = [rows, columns], [columns, 1] if major == "R" else [1, rows]
            if self.sizes[3] != 1:
                shape, strides = [extents["P"], *shape], [rows * columns, *strides]
            sdfg.add_array(name, shape, dtype, dace.StorageType.GPU_Global, strides=strides)
        state = sdfg.add_state()
        for name in "AB":
            state.add_edge(state.add_read(name), None, node, f"_{name.lower()}", sdfg.make_array_memlet(name))
        state.add_edge(node, "_c", state.add_write("Y"), None, sdfg.make_array_memlet("Y"))
        return sdfg

    @property
    def product(self) -> Product:
        """At its own sizes, for the cost model."""
        batch = ((dace.symbol("matrix"), dace.symbolic.pystr_to_symbolic(self.sizes[3])),) if self.sizes[3] != 1 else ()
        arrays, indices = self.graph(constant="MNKP").arrays, [index for index, _ in batch]
        a, b, y = (dataclasses.replace(Matrix.whole(name, arrays[name], *indices), batch=batch) for name in _SHAPES)
        return Product(str(self), a, b, y)


class Samples:
    """Equal sets of a problem's operands, in arrays of NumPy or CuPy. Used in turn, they never lie in L2."""

    def __init__(self, problem: Problem, library: ModuleType, form_of_a: Callable[[Any], Any] = np.asarray) -> None:
        self._problem, rng = problem, np.random.default_rng(0)
        extents = dict(zip("MNKP", problem.sizes, strict=True))
        self._stored = {}  # the last axis is the contiguous one
        for (name, sides), dtype, major in zip(_SHAPES.items(), problem.types, problem.layout, strict=True):
            shape = [extents[side] for side in ("P" * (extents["P"] != 1) + (sides if major == "R" else sides[::-1]))]
            self._stored[name] = np.resize(_draw(rng, dtype, problem, min(_DRAWN_VALUES, math.prod(shape))), shape)
        self._stored["A"] = form_of_a(self._stored["A"])
        wanted = -(-_ROTATED_BYTES // sum(array.nbytes for array in self._stored.values()))
        count = 1 if library is np else min(_MOST_SETS, max(2, wanted))
        # As bytes, since CuPy can hold types that it cannot convert.
        self._bytes = [
            {name: library.array(one.view("u1")) for name, one in self._stored.items()} for _ in range(count)
        ]
        self.sets = [{name: self._matrix(name, raw) for name, raw in one.items()} for one in self._bytes]

    def is_right(self, call: Any) -> bool:
        """Whether a call on the first set gives the float64 result, in rows and columns from all over it."""
        raw = self._bytes[0]["Y"]
        raw[...] = 0xFF
        call()
        a, b = (self._matrix(name, self._stored[name].view("u1")) for name in "AB")
        y = self._matrix("Y", raw if isinstance(raw, np.ndarray) else raw.get())
        rows, columns = (np.unique(np.linspace(0, size - 1, _CHECKED_LINES).astype(int)) for size in y.shape[-2:])
        wide = np.complex128 if any(map(is_complex, self._problem.types)) else np.float64
        expected, found = a[..., rows, :].astype(wide) @ b[..., columns].astype(wide), y[..., rows, :][..., columns]
        if all(map(is_integer, self._problem.types)):
            return bool((found == expected.astype(np.int64).astype(found.dtype)).all())
        return bool(np.abs(found.astype(wide) - expected).max() <= self._tolerance * np.abs(expected).max())

    @property
    def _tolerance(self) -> float:
        """One rounding of the result, and the error of a sum that is truncated after every 16 products."""
        a, b, y = self._problem.types
        sum_bits = 8 if self._problem.precision == "fast" else significant_bits(common_type(a, b)) - 11
        length = 1 if self._problem.precision == "fast" else max(1, self._problem.sizes[2] / 2**14)
        return 2.0 ** -significant_bits(y) + length * 2.0**-sum_bits

    def _matrix(self, name: str, raw: Any) -> Any:
        array = raw.view(self._stored[name].dtype)
        return array if self._problem.layout["ABY".index(name)] == "R" else array.swapaxes(-1, -2)


def _draw(rng: np.random.Generator, dtype: dace.typeclass, problem: Problem, count: int) -> np.ndarray:
    """Normal values, scaled so that a floating result stays small, and an integer one exact in float64."""
    values: Any = rng.standard_normal(count) + (1j * rng.standard_normal(count) if is_complex(dtype) else 0)
    scale = problem.sizes[2] ** -0.25
    if not is_integer(dtype):
        return np.asarray(values * scale).astype(dtype.as_numpy_dtype())
    values = ((25 if is_integer(problem.types[2]) else 8 * scale) * values).clip(-127, 127).astype(np.int8)
    return np.asarray(values if dtype.as_numpy_dtype().kind == "i" else abs(values)).astype(dtype.as_numpy_dtype())
