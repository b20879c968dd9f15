"""Operators and ufuncs. NumPy says in which types each computes; DaCe's own stays wherever it agrees."""

import ast
import math
import numbers
import re
from typing import Any

import dace
import numpy as np
import sympy
from dace.frontend.common import op_repository
from dace.frontend.python.replacements.operators import result_type
from dace.frontend.python.replacements.ufunc import ufuncs
from dace.frontend.python.replacements.utils import sym_type

from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.elementwise import Elementwise

_OPERATORS = {
    **{"Add": np.add, "Sub": np.subtract, "Mult": np.multiply, "Div": np.divide, "FloorDiv": np.floor_divide},
    **{"Mod": np.remainder, "Pow": np.power, "USub": np.negative, "Invert": np.invert},
    **{"BitAnd": np.bitwise_and, "BitOr": np.bitwise_or, "BitXor": np.bitwise_xor},
    **{"LShift": np.left_shift, "RShift": np.right_shift, "Eq": np.equal, "NotEq": np.not_equal},
    **{"Lt": np.less, "LtE": np.less_equal, "Gt": np.greater, "GtE": np.greater_equal},
}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_FLOAT_REST = "fmod(a, b)"
_FLOAT_WRAPS = f"({_FLOAT_REST} != 0 and ({_FLOAT_REST} < 0) != (b < 0))"
_INTEGER_WRAPS = "(CMod(a, b) != 0 and (a < 0) != (b < 0))"
_FORMULAS: dict[tuple[np.ufunc, str], str] = {  # by the kinds of type for which DaCe's is wrong or does not build
    (np.invert, "b"): "not a",
    (np.rint, "f"): "rint(a)",
    (np.floor, "biu"): "a",
    (np.ceil, "biu"): "a",
    (np.trunc, "biu"): "a",
    (np.absolute, "bu"): "a",
    (np.heaviside, "f"): "a if a != a else b if a == 0 else (a > 0)",
    (np.logaddexp, "f"): f"a + {math.log(2)} if a == b else (a if a > b else b) + log1p(exp(-abs(a - b)))",
    (np.logaddexp2, "f"): "a + 1 if a == b else (a if a > b else b) + log2(1 + exp2(-abs(a - b)))",
    (np.floor_divide, "iu"): f"0 if b == 0 else a / b - {_INTEGER_WRAPS}",
    (np.floor_divide, "f"): f"a / b if b == 0 else rint((a - {_FLOAT_REST}) / b) - {_FLOAT_WRAPS}",
    (np.remainder, "iu"): f"0 if b == 0 else CMod(a, b) + (b if {_INTEGER_WRAPS} else 0)",
    (np.remainder, "f"): f"{_FLOAT_REST} + b if {_FLOAT_WRAPS} else {_FLOAT_REST}",
    (np.fmod, "iu"): "0 if b == 0 else CMod(a, b)",
    (np.fmod, "f"): _FLOAT_REST,
    (np.isnan, "biu"): "False",
    (np.isinf, "biu"): "False",
    (np.isfinite, "biu"): "True",
    (np.spacing, "f"): "nextafter(a, type(-inf if a < 0 else inf)) - a",
    (np.divide, "c"): "a / b if b != type(0) else type(a.real() / abs(b), a.imag() / abs(b))",
    (np.power, "c"): "pow(a, b) if b != type(0) else type(1)",
    (np.power, "iu"): "ipow(a, b) if b >= 0 else 0",
}


class Arithmetic(Elementwise):
    def _visit_op(self, node: Any, left: Any, right: Any) -> Any:
        name = type(node.op).__name__
        parsed = [self._gettype(one) for one in (left, right) if one is not None]
        values = [one[0][0] if len(one) == 1 else tuple(value for value, _ in one) for one in parsed]
        values = list(map(_as_python_number, values))
        own = name in _OPERATORS and self._own(node, _OPERATORS[name], values, name, f"_{name}_")
        return own or super()._visit_op(node, *[*values, None][:2])

    def ufunc(self, node: ast.AST, function: np.ufunc, *values: Any) -> Any:
        name, values = function.__name__, tuple(map(_as_python_number, values))
        if own := self._own(node, function, list(values), ufuncs[name]["operator"], f"_numpy_{name}_"):
            return own
        replacement = op_repository.Replacements.get_ufunc(None)
        with self.new_state(name) as state:
            return replacement(self, node, self.sdfg, state, name, list(values), {})[0]

    def numpy_type(self, value: Any) -> Any:
        """Python's own type for its numbers and for symbols, which adapt to an array. None if NumPy has none."""
        if isinstance(value, str):
            dtype = self.sdfg.arrays[value].dtype if value in self.sdfg.arrays else None
            is_numpys = type(dtype) is dace.typeclass and issubclass(dtype.type, np.number | np.bool_)  # type: ignore[union-attr]
            return dtype.as_numpy_dtype() if is_numpys else None  # type: ignore[union-attr]
        if isinstance(value, sympy.Expr):
            return type(sym_type(value).as_numpy_dtype().type(0).item())
        if isinstance(value, np.generic | bool):
            return np.asarray(value).dtype
        return type(value) if isinstance(value, int | float | complex) else None

    def common_type(self, *values: Any) -> dace.typeclass | None:
        types = list(map(self.numpy_type, values))
        if any(one is None for one in types):
            return None
        return dace.typeclass(np.result_type(*(one if isinstance(one, np.dtype) else one(0) for one in types)).type)

    def _own(
        self, node: ast.AST, function: np.ufunc, values: list[Any], operator: str | None, label: str
    ) -> str | None:
        """The result, or None if DaCe's is right."""
        given = list(map(self.numpy_type, values))
        if any(one is None for one in given) or not any(isinstance(value, str) for value in values):
            return None
        has_array = any(map(self.shape_of, values))
        # Scalars may be Python's own integers, which have negative powers, and DaCe makes indices of them.
        if not has_array and function is np.power and not (isinstance(values[1], int) and values[1] >= 0):
            return None
        if not has_array or function in _COMPARISONS:
            given = [self._firm_type(value, one, given) for value, one in zip(values, given, strict=True)]
        *types, result = function.resolve_dtypes((*given, None))
        for value, wanted in zip(values, types, strict=True):
            if isinstance(value, int):
                wanted.type(value)  # raises NumPy's complaint if it does not fit
        formula = next(
            (text for (one, kinds), text in _FORMULAS.items() if one is function and types[0].kind in kinds), ""
        )
        if not has_array and types[0].kind in "iu" and function in (np.floor_divide, np.remainder):
            formula = ""
        # DaCe would make symbols of such scalars, and C computes those in 32 bits.
        wraps = not has_array and result.kind in "iu" and result.itemsize < 4
        if not formula and not wraps and self._is_right_in_dace(values, operator, types, result):
            return None
        casts = [
            self.cast_code(place, value, dtype) for place, (value, dtype) in enumerate(zip(values, types, strict=True))
        ]
        if function in (np.nextafter, np.spacing) and types[0] == np.float16:
            raise MmaError(f"{self.place(node)}: DaCe lacks {function.__name__} for float16: convert to float32.")
        formula = formula.replace("type(", f"dace.{dace.typeclass(result.type).to_string()}(")
        if formula and types[0] == np.float16:
            casts = [f"dace.float32({cast})" for cast in casts]
        formula = formula or ufuncs[function.__name__]["code"].removeprefix("__out = ")
        code = re.sub(r"\b(a|__in1)\b|\b(b|__in2)\b", lambda name: casts[name[1] is None], formula)
        dtype = dace.typeclass(result.type)
        return self.elementwise(node, label, f"dace.{dtype.to_string()}({code})" if wraps else code, values, dtype)

    def _firm_type(self, value: Any, own: Any, given: list[Any]) -> Any:
        """An integer that the other operand's type may not hold."""
        if own is not int or any(np.dtype(one).kind in "fc" for one in given):
            return own
        if isinstance(value, sympy.Expr):
            return sym_type(value).as_numpy_dtype()
        return (
            own
            if all(np.can_cast(np.min_scalar_type(value), one) or _holds(one, value) for one in given)
            else np.dtype(int)
        )

    def _is_right_in_dace(
        self, values: list[Any], operator: str | None, types: list[np.dtype], result: np.dtype
    ) -> bool:
        dtype, casts = result_type([self.sdfg.arrays[one] if isinstance(one, str) else one for one in values], operator)
        return dtype.type == result.type and all(
            cast or self.numpy_type(value) is wanted or _holds(wanted, value)
            for value, cast, wanted in zip(values, casts, types, strict=True)
        )

    def cast_code(self, place: int, value: Any, dtype: np.dtype) -> str:
        text, wanted = self.operand_code(place, value), dace.typeclass(dtype.type)
        if isinstance(value, str) and self.sdfg.arrays[value].dtype == wanted:
            return text
        return f"dace.{wanted.to_string()}({text})"


def _as_python_number(value: Any) -> Any:
    """Symbols may cancel, and DaCe knows no type for SymPy's numbers."""
    return int(value) if isinstance(value, sympy.Integer) else value


def _holds(dtype: Any, value: Any) -> bool:
    with np.errstate(all="ignore"):
        return isinstance(value, numbers.Number) and np.asarray(value).astype(dtype).item() == value
