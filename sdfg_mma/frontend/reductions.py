"""Reductions. Those that DaCe lacks, or cannot build for a GPU, are made of sums and extremes."""

import ast
import math
from typing import Any

import dace
import numpy as np
import sympy

from sdfg_mma.arch.types import component_type
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.variables import Variables


class Reductions(Variables):
    def reduce(
        self,
        kind: str,
        node: ast.AST,
        a: str,
        axis: Any = None,
        *,
        keepdims: bool = False,
        dtype: Any = None,
        **more: Any,
    ) -> str:
        """sum, mean, prod, max or min."""
        shape, own, axes = self.shape_of(a), self.sdfg.arrays[a].dtype, self._axes(a, axis)
        numpys = own.as_numpy_dtype()
        wanted = dace.typeclass(getattr(dtype, "type", dtype) or getattr(np, kind)(np.zeros(1, numpys)).dtype.type)
        # DaCe has no atomics for narrow types, and would round a sum of halves at every step.
        is_float = wanted.as_numpy_dtype().kind not in "biu"
        working = wanted if wanted.bytes >= 4 else dace.float32 if is_float else dace.int32
        # A product that is converted keeps its wide sums, whose extreme is not that of the wrapped ones.
        is_integer_extreme = kind in ("max", "min") and not is_float
        source = a if working == own or is_integer_extreme else self.copy(a, working)
        if kind == "prod":
            result = self.daces("dace.reduce", "lambda a, b: a * b", source, None, axes, 1, **more)
        elif kind == "mean":  # DaCe's adds states outside the loop that it is in
            count = f"dace.{component_type(working).to_string()}({dace.symbolic.symstr(self._count(a, axis))})"
            result = self.elementwise(
                node, "mean", f"__in1 / {count}", [self.daces("numpy.sum", source, axis, **more)], working
            )
        elif is_integer_extreme:
            neutral = dace.dtypes.min_value(working) if kind == "max" else dace.dtypes.max_value(working)
            result = self.daces(f"numpy.{kind}", source, axis, **{"initial": neutral} | more)
            self.sdfg.arrays[result].dtype = working
        else:
            result = self.daces(f"numpy.{kind}", source, axis, **more)
        result = result if working == wanted else self.copy(result, wanted)
        if kind in ("max", "min") and not more:
            self.requires(self._count(a, axis) - 1, node, f"an empty array has no {kind}imum")
        kept = [sympy.S.One if place in axes else n for place, n in enumerate(shape) if keepdims or place not in axes]
        return self.with_shape(result, kept) if kept else str(result)

    def any(self, node: ast.AST, a: str, axis: Any = None, *, keepdims: bool = False) -> str:
        return self.ufunc(node, np.greater, self.count_nonzero(node, a, axis, keepdims=keepdims), 0)

    def all(self, node: ast.AST, a: str, axis: Any = None, *, keepdims: bool = False) -> str:
        zeros = self.reduce("sum", node, self.ufunc(node, np.equal, a, 0), axis, keepdims=keepdims)
        return self.ufunc(node, np.equal, zeros, 0)

    def count_nonzero(self, node: ast.AST, a: str, axis: Any = None, *, keepdims: bool = False) -> str:
        return self.reduce("sum", node, self.ufunc(node, np.not_equal, a, 0), axis, keepdims=keepdims)

    def argmax(self, node: ast.AST, a: str, axis: Any = None, *, keepdims: bool = False, kind: str = "max") -> str:
        """The first place of the extreme, which a NaN is."""
        shape, axes = self.shape_of(a), self._axes(a, axis)
        extreme = self.reduce(kind, node, a, axis, keepdims=True)
        place = sum(dace.symbol(f"__i{one}") * math.prod(shape[n] for n in axes if n > one) for one in axes)
        code = "dace.int64({}) if __in1 == __in2 or __in1 != __in1 else dace.int64({})"
        code = code.format(*map(dace.symbolic.symstr, (place, self._count(a, axis))))
        places = self.elementwise(node, f"arg{kind}", code, [a, extreme], dace.int64)
        return self.reduce("min", node, places, axis, keepdims=keepdims)

    def argmin(self, node: ast.AST, a: str, axis: Any = None, *, keepdims: bool = False) -> str:
        return self.argmax(node, a, axis, keepdims=keepdims, kind="min")

    def var(self, node: ast.AST, a: str, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> str:
        deviations = self.ufunc(node, np.subtract, a, self.reduce("mean", node, a, axis, keepdims=True))
        count = self._count(a, axis) - ddof
        return self.ufunc(
            node, np.divide, self._squares(node, deviations, axis, keepdims), int(count) if count.is_number else count
        )

    def std(self, node: ast.AST, *arguments: Any, **named: Any) -> str:
        return self.ufunc(node, np.sqrt, self.var(node, *arguments, **named))

    def norm(self, node: ast.AST, a: str, ord: Any = None, axis: Any = None, keepdims: bool = False) -> str:
        if ord is not None and (str(ord), len(self._axes(a, axis))) not in (("2", 1), ("fro", 2)):
            raise MmaError(f"{self.place(node)}: only the Euclidean norm is supported: write this one with np.sum.")
        is_integer = self.sdfg.arrays[a].dtype.as_numpy_dtype().kind in "biu"
        return self.ufunc(
            node, np.sqrt, self._squares(node, self.copy(a, dace.float64) if is_integer else a, axis, keepdims)
        )

    def _squares(self, node: ast.AST, a: str, axis: Any, keepdims: bool) -> str:
        a = self.ufunc(node, np.absolute, a) if self.sdfg.arrays[a].dtype.as_numpy_dtype().kind == "c" else a
        return self.reduce("sum", node, self.ufunc(node, np.square, a), axis, keepdims=keepdims)

    def _axes(self, a: str, axis: Any) -> list[int]:
        rank = len(self.shape_of(a))
        return list(range(rank)) if axis is None else [range(rank)[int(one)] for one in np.atleast_1d(axis)]

    def _count(self, a: str, axis: Any) -> sympy.Expr:
        return sympy.Mul(*(self.shape_of(a)[one] for one in self._axes(a, axis)))
