"""Steps as SymPy formulas over the real numbers, and formulas as steps."""

import ast
import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import dace
import numpy as np
import sympy
from sympy.codegen.ast import float32, float64, real
from sympy.logic.boolalg import BooleanAtom, BooleanFunction

from sdfg_mma.arch.types import is_complex, is_element_type, is_integer
from sdfg_mma.product.elementwise import Elementwise, Reduction, Step
from sdfg_mma.product.writer import ProgramWriter

SELECT = "_to = _kept if _holds else _other"
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos},
    **{ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge},
}
_LOGIC = {ast.BitAnd: sympy.And, ast.And: sympy.And, ast.BitOr: sympy.Or, ast.Or: sympy.Or, ast.Not: sympy.Not}
_FUNCTIONS = {"exp": sympy.exp, "log": sympy.log, "sqrt": sympy.sqrt, "tanh": sympy.tanh, "abs": sympy.Abs}
_FUNCTIONS |= {"exp2": lambda x: sympy.exp(sympy.log(2) * x), "log2": lambda x: sympy.log(x) / sympy.log(2)}
_FUNCTIONS |= {"max": sympy.Max, "min": sympy.Min, "pow": operator.pow}


class Truth(sympy.Symbol):
    """Stands for a truth value."""


def is_truth(formula: sympy.Basic) -> bool:
    return isinstance(formula, Truth | BooleanAtom | BooleanFunction | sympy.Rel)


def formula_of(step: Step, types: list[dace.typeclass], names: Mapping[str, sympy.Basic]) -> sympy.Basic | None:
    """Of its one result, given its inputs and its symbols; None if it does more than we can tell.

    Only numbers are rounded.
    """
    match ast.parse(step.code).body if step.language == "Python" and not isinstance(step, Reduction) else []:
        case [ast.Assign(targets=[ast.Name(id=name)], value=expression)] if name in step.outputs:
            dtype = types[step.outputs[name]]
            try:
                return _cast(_Reader(names, dtype).read(expression), dtype)
            except (KeyError, TypeError, ValueError):  # SymPy refuses NaN in a comparison, and truth in arithmetic
                return None
    return None


@dataclasses.dataclass(frozen=True)
class _Reader:
    names: Mapping[str, sympy.Basic]
    result_type: dace.typeclass

    def read(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=bool() | int() | float() as number):
                return _number(number)
            case ast.Name(id=name):
                return {"inf": sympy.oo, **self.names}[name]
            case ast.BinOp(left=left, op=op, right=right):
                return self._apply(op, left, right)
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return self._apply(comparison, left, right)
            case ast.UnaryOp(op=sign, operand=operand):
                return self._apply(sign, operand)
            case ast.BoolOp(op=connective, values=values):
                return self._apply(connective, *values)
            case ast.IfExp(test=test, body=body, orelse=other):
                return self.read({sympy.true: body, sympy.false: other}[_cast(self.read(test), dace.bool_)])
            case ast.Call(func=ast.Call(func=ast.Name(id="decltype")), args=[argument]):
                return _cast(self.read(argument), self.result_type)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="dace"), attr=name), args=[argument]):
                return _cast(self.read(argument), vars(dace)["bool_" if name == "bool" else name])
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return _FUNCTIONS[name](*map(self.read, arguments))
        raise ValueError

    def _apply(self, op: ast.AST, *operands: ast.expr) -> Any:
        values = list(map(self.read, operands))
        if all(map(is_truth, values)):
            return _LOGIC[type(op)](*values)
        if any(map(is_truth, values)) or (isinstance(op, ast.Div) and self._divides_integers(operands, values)):
            raise ValueError
        return _OPERATORS[type(op)](*values)

    def _divides_integers(self, operands: tuple[ast.expr, ...], values: list[Any]) -> bool:
        """C would cut the quotient off."""
        is_marked = any(mark in ast.unparse(one) for one in operands for mark in ("float", "."))
        return all(value.is_integer for value in values) and not is_marked


def _number(value: float) -> sympy.Basic:
    return sympy.sympify(value) if isinstance(value, int) or not np.isfinite(value) else sympy.Rational(value)


def _cast(formula: Any, dtype: Any) -> sympy.Basic:
    if not is_element_type(dtype) or is_complex(dtype):
        raise ValueError
    if dtype == dace.bool_:
        return formula if is_truth(formula) else sympy.Ne(formula, 0)
    if is_truth(formula):
        return {sympy.true: sympy.S.One, sympy.false: sympy.S.Zero}[formula]
    if is_integer(dtype) and not (formula.is_integer and dtype in (dace.int32, dace.int64)):
        raise ValueError
    if formula.is_number and not is_integer(dtype):
        with np.errstate(over="ignore"):
            return _number(float(np.array(float(formula)).astype(dtype.type)))
    return formula


def with_plain_selections(program: Elementwise) -> Elementwise:
    """Each step that chooses between two values becomes SELECT, after a step for each of its three inputs."""
    writer = ProgramWriter(dataclasses.replace(program, steps=()))
    for step in program.steps:
        if (parts := _selection_in(step)) is None:
            writer.steps.append(step)
            continue
        (target,), inputs = step.outputs.values(), {}
        for name, part in zip(("_holds", "_kept", "_other"), parts, strict=True):
            used = {one.id for one in ast.walk(part) if isinstance(one, ast.Name)}
            reads = {own: value for own, value in step.inputs.items() if own in used}
            symbols = {own: symbol for own, symbol in step.symbols.items() if own in used}
            inputs[name] = writer.new(dace.bool_ if name == "_holds" else program.types[target])
            outputs = dict.fromkeys(step.outputs, inputs[name])
            code = f"{next(iter(outputs))} = {ast.unparse(part)}"
            writer.steps.append(Step(step.label, code, reads, outputs, symbols=symbols))
        writer.steps.append(Step(step.label, SELECT, inputs, {"_to": target}))
    return writer.program


def _selection_in(step: Step) -> tuple[ast.expr, ast.expr, ast.expr] | None:
    match ast.parse(step.code).body if step.language == "Python" and len(step.outputs) == 1 else []:
        case [ast.Assign(targets=[ast.Name(id=name)], value=ast.IfExp() as choice)] if name in step.outputs:
            return choice.test, choice.body, choice.orelse
        case [ast.Assign(value=ast.Name() as before), ast.If(test=test, body=[ast.Assign(value=after)], orelse=[])]:
            return (test, after, before) if step.outputs.keys().isdisjoint(_names_in(test, after)) else None
    return None


def _names_in(*expressions: ast.expr) -> set[str]:
    return {one.id for expression in expressions for one in ast.walk(expression) if isinstance(one, ast.Name)}


def as_cuda(formula: sympy.Expr, dtype: dace.typeclass) -> str:
    """Its symbols must have this type, which is float32 or float64."""
    return str(sympy.ccode(formula, type_aliases={real: float32 if dtype == dace.float32 else float64}, math_macros={}))
