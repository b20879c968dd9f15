"""Telling whether an elementwise program only multiplies its operands."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import dace
import numpy as np
import sympy

from sdfg_mma.arch.types import holds, is_complex, is_element_type, is_integer
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.product.elementwise import Elementwise, Step, position
from sdfg_mma.product.tensor import Tensor

ArgumentFor = Callable[[str], str | None]  # as `Scope.argument_for`


@dataclass(frozen=True)
class Monomial:
    """factor * tensors[0] * tensors[1] * ..., of which no tensor was narrowed on the way."""

    factor: sympy.Expr = sympy.S.One
    tensors: tuple[Tensor, ...] = ()
    roundings: frozenset[dace.typeclass] = frozenset()  # the types that held a product of a tensor
    conjugated: tuple[bool, ...] = ()  # for each tensor

    def __mul__(self, other: "Monomial") -> "Monomial":
        tensors, conjugated = self.tensors + other.tensors, self.conjugated + other.conjugated
        return Monomial(self.factor * other.factor, tensors, self.roundings | other.roundings, conjugated)

    def conjugate(self) -> "Monomial":
        if not self.factor.is_number and (
            self.factor.has(sympy.I) or any(map(is_complex, symbols_of([self.factor]).values()))
        ):
            raise Unfusable("it conjugates a complex factor")
        flags = (
            is_complex(tensor.dtype) and not flag for tensor, flag in zip(self.tensors, self.conjugated, strict=True)
        )
        return replace(
            self, factor=self.factor.conjugate() if self.factor.is_number else self.factor, conjugated=tuple(flags)
        )

    def as_type(self, dtype: dace.typeclass) -> "Monomial":
        if self.tensors:
            if not all(holds(dtype, tensor.dtype) for tensor in self.tensors):
                raise Unfusable("it narrows an operand")
            is_copy = self.factor == 1 and len(self.tensors) == 1
            return self if is_copy else replace(self, roundings=self.roundings | {dtype})
        if self.factor.is_number:
            plain = int if self.factor.is_Integer else float if self.factor.is_real else complex
            with np.errstate(all="ignore"):
                return Monomial(_number(np.array(plain(self.factor)).astype(dtype.type)))
        if not (holds(dtype, dace.float32) or all(holds(dtype, own) for own in symbols_of([self.factor]).values())):
            raise Unfusable("it narrows a factor")
        return self


def monomial_of(program: Elementwise, argument_for: ArgumentFor) -> Monomial:
    """What the program's first store gets."""
    values = {value: loaded(tensor, argument_for) for value, tensor in program.loads}
    for step in program.steps:
        value, expression = assignment_in(step)
        values[value] = evaluated(expression, step, values).as_type(program.types[value])
    return values[program.stores[0][0]]


def is_zeroing(program: Elementwise) -> bool:
    try:
        return not program.loads and monomial_of(program, lambda _: None) == Monomial(sympy.S.Zero)
    except Unfusable:
        return False


def assignment_in(step: Step) -> tuple[int, ast.expr]:
    """The one value that it sets, and how."""
    match ast.parse(step.code).body if step.language == dace.Language.Python.name else []:
        case [ast.Assign(targets=[ast.Name(id=name)], value=expression)] if name in step.outputs:
            return step.outputs[name], expression
    raise Unfusable("it is no plain product")


def cast_in(expression: ast.expr) -> tuple[dace.typeclass, ast.expr] | None:
    match expression:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="dace"), attr=name), args=[argument], keywords=[]):
            if isinstance(dtype := getattr(dace, name, None), dace.typeclass) and is_element_type(dtype):
                return dtype, argument
    return None


def loaded(tensor: Tensor, argument_for: ArgumentFor) -> Monomial:
    if argument := argument_for(tensor.name):
        return Monomial(dace.symbol(argument, tensor.dtype))
    return Monomial(tensors=(tensor,), conjugated=(False,))


def evaluated(expression: ast.expr, step: Step, values: dict[int, Monomial]) -> Monomial:
    def part(inner: ast.expr) -> Monomial:
        return evaluated(inner, step, values)

    match expression:
        case ast.Constant(value=int() | float() | complex() as number):
            return Monomial(_number(number))
        case ast.Name(id=name) if step.inputs.get(name) in values:
            return values[step.inputs[name]]
        case ast.Name(id=name) if name in step.symbols:
            formula = step.symbols[name][1]
            if not any(own.startswith(position("").name) for own in symbols_of([formula])):
                return Monomial(formula)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return Monomial(sympy.S.NegativeOne) * part(operand)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return part(left) * part(right)
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            top, bottom = part(left), part(right)
            is_floating = top.tensors and not any(is_integer(tensor.dtype) for tensor in top.tensors)
            if is_floating and not bottom.tensors and bottom.factor.is_number and bottom.factor != 0:
                return top * Monomial(_number(1 / complex(bottom.factor)))
        case ast.Call(func=ast.Name(id="conj"), args=[argument], keywords=[]):
            return part(argument).conjugate()
    if cast := cast_in(expression):
        return part(cast[1]).as_type(cast[0])
    raise Unfusable("it is no plain product")


def _number(value: Any) -> sympy.Expr:
    if np.asarray(value).dtype.kind in "biu":
        return sympy.Integer(int(value))
    number = complex(value)
    if not np.isfinite(number):
        raise Unfusable("its factor is not finite")
    real, imaginary = (
        sympy.Integer(int(x)) if x.is_integer() and abs(x) < 2**53 else sympy.Float(x, 17)
        for x in (number.real, number.imag)
    )
    return real + imaginary * sympy.I
