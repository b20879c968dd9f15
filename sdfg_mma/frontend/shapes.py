"""Reshapes, transposes, diagonals and triangles."""

import ast
import math
from typing import Any

import dace
import numpy as np
import sympy
from dace.symbolic import int_floor

from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.reductions import Reductions
from sdfg_mma.graph.extents import exact, provably_equal


class Shapes(Reductions):
    def _reshape(
        self, node: ast.AST, a: str, shape: Any = None, order: Any = "C", newshape: Any = None, **more: Any
    ) -> str:
        given = shape if newshape is None else newshape
        sides = list(map(exact, given if isinstance(given, list | tuple) else [given]))
        old, desc = self.shape_of(a), self.sdfg.arrays[a]
        size = sympy.Mul(*old)
        if -1 in sides:
            rest = -sympy.Mul(*sides)
            whole = sympy.cancel(size / rest)
            sides[sides.index(-1)] = whole if sympy.denom(whole) == 1 else int_floor(size, rest)
        complaint = f"an array of shape {tuple(old)} cannot take the shape {tuple(sides)}"
        self.requires_equal(size, sympy.Mul(*sides), node, complaint)
        if str(order) not in ("C", "F"):
            raise MmaError(f"{self.place(node)}: order={str(order)!r} depends on the layout: pass 'C' or 'F'.")
        way = 1 if str(order) == "C" else -1
        packed = [math.prod(old[::way][axis + 1 :]) for axis in range(len(old))][::way]
        if not more and not all(
            n == 1 or provably_equal(own, wanted) for n, own, wanted in zip(old, desc.strides, packed, strict=False)
        ):
            a = self.stand_in(self.gather(a, old[::way], lambda at: at[::way]), a)
        return str(self.daces("numpy.reshape", a, sides, order, **more))

    def _transpose(self, node: ast.AST, a: str, axes: Any = None) -> str:
        shape = self.shape_of(a)
        order = list(range(len(shape)))[::-1] if axes is None else [int(axis) % len(shape) for axis in axes]
        if order == sorted(order):
            return a
        if 1 not in shape:  # DaCe's node cannot tell which axis that is
            return self.stand_in(self.daces("numpy.transpose", a, None if axes is None else order), a)
        turned = [shape[axis] for axis in order]
        return self.stand_in(self.gather(a, turned, lambda at: [at[i] for i in np.argsort(order)], "transpose"), a)

    def _ravel(self, node: ast.AST, a: str, order: Any = "C") -> str:
        return self._reshape(node, a, [sympy.Mul(*self.shape_of(a))], order)

    def _swapaxes(self, node: ast.AST, a: str, one: int, other: int) -> str:
        order = list(range(len(self.shape_of(a))))
        order[one], order[other] = order[other], order[one]
        return self._transpose(node, a, order)

    def _squeeze(self, node: ast.AST, a: str, axis: Any = None) -> str:
        shape = self.shape_of(a)
        dropped = [place for place in self._axes(a, axis) if axis is not None or shape[place] == 1]
        return self._reshape(node, a, [side for place, side in enumerate(shape) if place not in dropped] or [1])

    def _expand_dims(self, node: ast.AST, a: str, axis: int) -> str:
        shape = self.shape_of(a)
        shape.insert(range(len(shape) + 1)[axis], sympy.S.One)
        return self._reshape(node, a, shape)

    # ---- diagonals and triangles

    def _diagonal(self, node: ast.AST, a: str) -> str:
        rows, columns = self.shape_of(a)
        return self.stand_in(self.gather(a, [sympy.Min(rows, columns)], lambda at: at * 2, "diagonal"), a)

    def _trace(self, node: ast.AST, a: str) -> str:
        return self.reduce("sum", node, self._diagonal(node, a))

    def _diag(self, node: ast.AST, a: str) -> str:
        if len(shape := self.shape_of(a)) != 1:
            return self._diagonal(node, a)
        return self._masked(node, self.gather(a, shape * 2, lambda at: at[:1]), "== 0")

    def _tril(self, node: ast.AST, a: str, k: Any = 0) -> str:
        return self._masked(node, a, f"<= {dace.symbolic.symstr(exact(k))}")

    def _triu(self, node: ast.AST, a: str, k: Any = 0) -> str:
        return self._masked(node, a, f">= {dace.symbolic.symstr(exact(k))}")

    def _masked(self, node: ast.AST, a: str, test: str) -> str:
        """Zeros where an element's distance above the diagonal fails the test."""
        *_, row, column = (f"__i{axis}" for axis in range(len(self.shape_of(a))))
        dtype = self.sdfg.arrays[a].dtype
        code = f"__in1 if {column} - {row} {test} else dace.{dtype.to_string()}(0)"
        return self.elementwise(node, "mask", code, [a], dtype)
