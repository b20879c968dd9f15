"""Calls of NumPy's functions and methods: which of them are ours, `out=`, and the elementwise ones."""

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import dace
import numpy as np
from dace.frontend.python import astutils
from dace.frontend.python.replacements.ufunc import ufuncs

from sdfg_mma.arch.types import component_type, is_complex
from sdfg_mma.frontend.products import Products

_PLACE_OF_OUT = {np.dot: 2, np.clip: 3}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "max", "amax": "max", "min": "min", "amin": "min"}
_COMPOSED = ("any", "all", "count_nonzero", "argmax", "argmin", "var", "std")
_OTHERS = (
    "matmul",
    "dot",
    "einsum",
    "tensordot",
    "outer",
    "reshape",
    "ravel",
    "transpose",
    "swapaxes",
    "where",
    "round",
    "real",
    "imag",
    "array",
    "copy",
    "clip",
    "squeeze",
    "expand_dims",
    "diag",
    "diagonal",
    "trace",
    "tril",
    "triu",
)
_METHODS = {
    name: getattr(np, name) for name in (*_REDUCTIONS, *_COMPOSED, *_OTHERS) if callable(getattr(np.ndarray, name, 0))
}
_OWN_METHODS = (*_METHODS, "flatten", "fill")
_MAKERS = ("empty", "zeros", "ones", "full", "ndarray")
_VIEWING = (np.flip, np.rot90)  # of which DaCe makes copies
_VIEWING_ATTRIBUTES = ("T", "real", "imag", "flat")


class Functions(Products):
    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr not in _VIEWING_ATTRIBUTES or not self.is_array(source := self._value_of(node.value)):
            return super().visit_Attribute(node)
        if node.attr != "flat":
            return {"T": self._transpose, "real": self._real, "imag": self._imag}[node.attr](node, source)
        return self._as_view_of(source, super().visit_Attribute(self._applied_to(source, node)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if not isinstance(node.op, ast.MatMult):
            return super().visit_BinOp(node)
        return self._matmul(node, self._value_of(node.left), self._value_of(node.right))

    def visit_Call(self, node: ast.Call, create_callbacks: bool = False) -> Any:
        function = self._function_of(node.func)
        method = node.func if function is None and isinstance(node.func, ast.Attribute) else None
        if method and (_root_of(method) is None or method.attr in _OWN_METHODS):
            return self._method(node, method)
        name = getattr(node.func, "id", None)
        if name == "PyMod":  # which DaCe has made of %
            return [self._visit_op(ast.copy_location(ast.BinOp(None, ast.Mod(), None), node), *node.args)]  # type: ignore[arg-type]
        if name in ("max", "min", "round") and function is None and not node.keywords:
            return [self._builtin(node, name)]
        if getattr(function, "__module__", None) not in ("numpy", "numpy.linalg") and not isinstance(
            function, np.ufunc
        ):
            return super().visit_Call(node, create_callbacks)
        out, node = _split_off_out(function, node)
        own = self._own_functions().get(function)
        if _is_plain_ufunc(function, node):
            result = [self.ufunc(node, function, *map(self._parse_function_arg, node.args))]
        elif own is not None:
            named = self._keywords(node)
            result = [own(node, *map(self._parse_function_arg, node.args), **named)]
        elif function in _VIEWING and node.args and self.is_array(source := self._value_of(node.args[0])):
            call = ast.copy_location(
                ast.Call(node.func, [self._name_for(source, node), *node.args[1:]], node.keywords), node
            )
            result = [self._as_view_of(source, super().visit_Call(call)[0])]
        else:
            result = super().visit_Call(node, create_callbacks)
        if out is None:
            return result
        self.store(target := self._value_of(out), result[0], node)
        return [target]

    def get_target_name(self, output_index: int | None = None, default: str | None = None) -> Any:
        """DaCe would warn in a call that is a statement of its own, as one with `out=` is."""
        if self.current_ast_stack:
            return super().get_target_name(output_index, default)
        return default or self.sdfg.temp_data_name()

    def _own_functions(self) -> dict[Any, Callable[..., Any]]:
        own: dict[str, Any] = {name: functools.partial(self.reduce, kind) for name, kind in _REDUCTIONS.items()}
        own |= {name: getattr(self, name) for name in _COMPOSED} | {name: getattr(self, f"_{name}") for name in _OTHERS}
        own |= {name: functools.partial(self._new_array, name) for name in _MAKERS}
        return {getattr(np, name): one for name, one in own.items()} | {
            np.around: self._round,
            np.linalg.norm: self.norm,
        }

    def _function_of(self, node: ast.expr) -> Any:
        if (name := _root_of(node)) in self.closure.callbacks:  # a function that DaCe lacks, under a name of its own
            node = ast.parse(self.closure.callbacks[name][0], mode="eval").body
        if (name := _root_of(node)) in self.globals and name not in self.variables:
            with contextlib.suppress(SyntaxError):
                return astutils.evalnode(node, self.globals)
        return None

    def _method(self, node: ast.Call, method: ast.Attribute) -> Any:
        source = self._value_of(method.value)
        call = ast.copy_location(ast.Call(self._applied_to(source, method), node.args, node.keywords), node)
        if not self.is_array(source) or method.attr not in _OWN_METHODS:
            return super().visit_Call(call if isinstance(source, str) else node)
        if method.attr == "fill":
            self.note_write(source, node)
            return super().visit_Call(call)
        out, node = _split_off_out(None, node)
        given = list(map(self._parse_function_arg, node.args))
        named = self._keywords(node)
        if method.attr == "flatten":
            return [self._ravel(node, self.copy(source), *given, **named)]
        given = [given] if method.attr in ("reshape", "transpose") and len(given) > 1 else given
        result = self._own_functions()[_METHODS[method.attr]](node, source, *given, **named)
        if out is not None:
            self.store(target := self._value_of(out), result, node)
        return [result if out is None else target]

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        return {str(one.arg): self._parse_function_arg(one.value) for one in node.keywords}

    def _name_for(self, value: Any, like: ast.AST) -> ast.Name:
        self.variables[alias := f"{value} itself"] = value
        return ast.copy_location(ast.Name(alias, ast.Load()), like)

    def _applied_to(self, source: Any, node: ast.Attribute) -> ast.Attribute:
        return ast.copy_location(ast.Attribute(self._name_for(source, node), node.attr, ast.Load()), node)

    def _as_view_of(self, source: str, result: Any) -> Any:
        is_copy = self.is_array(result) and result != source and result not in self.views
        return self.stand_in(result, source) if is_copy else result

    # ---- elementwise

    def _where(self, node: ast.AST, test: Any, *sides: Any) -> Any:
        dtype = self.common_type(*sides) if len(sides) == 2 else None
        is_plain = all(self.is_array(one) and self.sdfg.arrays[one].dtype == dtype for one in sides)
        if dtype is None or (is_plain and self.is_array(test)):
            return self.daces("numpy.where", test, *sides)
        a, b = (self.cast_code(place, one, dtype.as_numpy_dtype()) for place, one in enumerate(sides, 1))
        return self.elementwise(node, "_where_", f"{a} if {self.operand_code(0, test)} else {b}", [test, *sides], dtype)

    def _array(self, node: ast.AST, values: Any, dtype: Any = None, **more: Any) -> Any:
        is_literal = not isinstance(values, str) and np.array(values).dtype.kind in "biufc" and np.size(values)
        if is_literal and not more:
            return self.constant_array(np.array(values, getattr(dtype, "type", dtype)))
        return self.daces("numpy.array", values, dtype, **more)

    def _new_array(self, maker: str, node: ast.AST, shape: Any, *more: Any, **named: Any) -> Any:
        sides = shape if isinstance(shape, list | tuple) else [shape]
        if maker != "full" and not more:
            named.setdefault("dtype", dace.float64)
        return self.daces(f"numpy.{maker}", [self.zero() if side == 0 else side for side in sides], *more, **named)

    def _copy(self, node: ast.AST, a: str, order: Any = None) -> str:
        return self.copy(a) if a in self.views else self.daces("numpy.copy", a)

    def _clip(
        self, node: ast.AST, a: str, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None
    ) -> str:
        given = {"max": min if a_min is None else a_min, "min": max if a_max is None else a_max}
        bounds = {name: bound for name, bound in given.items() if bound is not None}
        if (dtype := self.common_type(a, *bounds.values())) is None:
            return str(self.daces("numpy.clip", a, *given.values()))
        code = self.cast_code(0, a, dtype.as_numpy_dtype())
        for place, (name, bound) in enumerate(bounds.items(), 1):
            code = f"{name}({code}, {self.cast_code(place, bound, dtype.as_numpy_dtype())})"
        return self.elementwise(node, "_numpy_clip_", code, [a, *bounds.values()], dtype)

    def _real(self, node: ast.AST, a: str, part: str = "real") -> str:
        dtype = self.sdfg.arrays[a].dtype
        if is_complex(dtype):
            return self.stand_in(self.elementwise(node, part, f"__in1.{part}()", [a], component_type(dtype)), a)
        return a if part == "real" else self.elementwise(node, part, "0", [a], dtype)

    def _imag(self, node: ast.AST, a: str) -> str:
        return self._real(node, a, "imag")

    def _round(self, node: ast.AST, a: Any, decimals: int = 0) -> Any:
        if self._type_of(a).as_numpy_dtype().kind in "biu" and decimals >= 0:  # type: ignore[union-attr]
            return self.copy(a)
        if not decimals:
            return self.ufunc(node, np.rint, a)
        there, back = (np.multiply, np.divide)[:: 1 if decimals > 0 else -1]
        scale = 10.0 ** abs(decimals)
        rounded = self.ufunc(node, back, self.ufunc(node, np.rint, self.ufunc(node, there, a, scale)), scale)
        return self.copy(rounded, self.sdfg.arrays[a].dtype)

    def _builtin(self, node: ast.Call, name: str) -> Any:
        """Python's max and min keep the first of two that do not compare, and its round goes to even."""
        values = list(map(self._parse_function_arg, node.args))
        dtype = self.common_type(*values)
        is_own = any(map(self._is_data, values)) and not any(map(self.shape_of, values))
        if not (is_own and dtype and dtype.as_numpy_dtype().kind == "f"):
            return self.daces(name, *values)
        if name == "round":
            return self._round(node, *values) if values[1:] else self.copy(self._round(node, *values), dace.int64)
        result, order = values[0], ">" if name == "max" else "<"
        for value in values[1:]:
            a, b = (self.cast_code(place, one, dtype.as_numpy_dtype()) for place, one in enumerate((result, value)))
            result = self.elementwise(node, f"__{name}2", f"{b} if {b} {order} {a} else {a}", [result, value], dtype)
        return result


def _root_of(node: ast.expr) -> str | None:
    """The name that a chain of attributes starts from. None for an expression, which DaCe cannot name."""
    return _root_of(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _is_plain_ufunc(function: Any, node: ast.Call) -> bool:
    is_known = isinstance(function, np.ufunc) and function.__name__ in ufuncs and function.nout == 1
    return is_known and len(node.args) == function.nin and not node.keywords


def _split_off_out(function: Any, node: ast.Call) -> tuple[ast.expr | None, ast.Call]:
    named = {one.arg: one.value for one in node.keywords}
    place = function.nin if isinstance(function, np.ufunc) else _PLACE_OF_OUT.get(function, len(node.args))
    out = named.get("out") or (node.args[place] if len(node.args) == place + 1 else None)
    if out is None or "where" in named or getattr(function, "nout", 1) > 1:
        return None, node
    call = ast.Call(node.func, node.args[:place], [one for one in node.keywords if one.arg != "out"])
    out = out.elts[0] if isinstance(out, ast.Tuple) else out
    return None if isinstance(out, ast.Constant) else out, ast.copy_location(call, node)
