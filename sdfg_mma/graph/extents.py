"""Exact, possibly symbolic sizes, and what SymPy can prove about them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import dace
import sympy
from dace.symbolic import CMod, SymExpr, int_ceil, int_floor, pystr_to_symbolic

Extent: TypeAlias = sympy.Expr | int
_LARGE = 1009  # stands for any symbol where strides are ordered


def exact(value: Any) -> sympy.Expr:
    """As a SymPy expression; of DaCe's pair of exact and over-approximated value, the exact one."""
    return value.expr if isinstance(value, SymExpr) else sympy.sympify(pystr_to_symbolic(value))


def range_length(start: Any, last: Any, step: Any) -> sympy.Expr:
    """The length of a DaCe range. Unlike `Range.size()` it never over-approximates."""
    return int_ceil(exact(last) + 1 - exact(start), exact(step))


def forwards(start: sympy.Expr, last: sympy.Expr, step: sympy.Expr) -> tuple[sympy.Expr, ...]:
    """A range with a negative step, from its other end. An empty one stays empty, though C rounds toward zero."""
    count = start - last + 1 if step == -1 else int_floor(sympy.Max(0, start - last - step), -step)
    return start + step * (count - 1), start, -step


def provably_equal(left: Extent, right: Extent) -> bool:
    return bool(canonical(exact(left) - exact(right)) == 0)


def provably_multiple(value: Extent, unit: int) -> bool:
    return bool(sympy.expand(canonical(value) / unit).is_integer)


def canonical(value: Extent) -> sympy.Expr:
    """A form in which equal sizes compare equal: DaCe tells apart symbols of one name and two types."""
    expression = exact(value)
    if expression.is_number:
        return expression
    by_name = {symbol: sympy.Symbol(symbol.name, integer=True) for symbol in expression.free_symbols}
    expression = expression.xreplace(by_name)
    expression = expression.replace(lambda part: isinstance(part, int_floor), lambda part: part.args[0] // part.args[1])
    expression = expression.replace(int_ceil, lambda top, bottom: sympy.ceiling(top / bottom))
    return sympy.expand(expression.replace(sympy.Min, _min_without_common_part))


@functools.lru_cache(maxsize=4096)
def typical(size: sympy.Expr) -> float:
    """A number to order sizes by."""
    return float(canonical(size).xreplace(dict.fromkeys(canonical(size).free_symbols, sympy.Integer(_LARGE))))


def _min_without_common_part(*options: sympy.Expr) -> sympy.Expr:
    """Makes `Min(i + 64, M) - i` and `Min(64, M - i)` alike, by pulling out an option chosen by differences alone."""
    pivot = min(options, key=lambda option: sympy.default_sort_key(sympy.expand(sum(options) - len(options) * option)))
    return pivot + sympy.Min(*(sympy.expand(option - pivot) for option in options))


def upper_bound(value: Extent) -> int | None:
    """A constant that a size built from `Min`, sums and products never exceeds."""
    expression = exact(value)
    if expression.is_number:
        return int(expression)
    if isinstance(expression, sympy.Min):
        return min((bound for bound in map(upper_bound, expression.args) if bound is not None), default=None)
    if isinstance(expression, sympy.Add):
        for term in expression.args:
            if isinstance(term, sympy.Min):
                return upper_bound(sympy.Min(*(canonical(option + expression - term) for option in term.args)))
    if isinstance(expression, sympy.Mul | sympy.Pow | sympy.Add | sympy.Max):
        bounds = [upper_bound(part) for part in expression.args]
        if all(bound is not None and bound >= 0 for bound in bounds):
            return int(expression.func(*bounds))
    return None


def substitute(value: Any, values: dict[str, Any]) -> sympy.Expr:
    """Replaces symbols by name, all at once."""
    expression = exact(value)
    known = {symbol: exact(values[symbol.name]) for symbol in expression.free_symbols if symbol.name in values}
    return expression.xreplace(known)


def symbols_of(values: Iterable[Any]) -> dict[str, dace.typeclass]:
    """The name and type of every symbol in the given expressions."""
    symbols = {symbol for value in values for symbol in exact(value).free_symbols}
    return {symbol.name: getattr(symbol, "dtype", dace.int32) for symbol in sorted(symbols, key=str)}


def unravel(number: Extent, extents: Sequence[Extent]) -> list[sympy.Expr]:
    """The indices of the element of this number, counted in row-major order."""
    indices = []
    for place, extent in reversed(list(enumerate(extents))):
        indices.append(exact(0 if extent == 1 else CMod(number, extent) if place else number))
        number = int_floor(number, extent)
    return indices[::-1]


def is_zero(factor: sympy.Expr) -> sympy.Basic:
    """A condition on alpha or beta. DaCe would divide integers in it, and cannot write the imaginary unit."""
    if factor.is_number:
        return sympy.Eq(factor, 0)
    numerator = sympy.together(factor).as_numer_denom()[0]
    rest = numerator.as_independent(*numerator.free_symbols, as_Add=False)[1]
    if not rest.has(sympy.I):
        return sympy.Eq(rest, 0)
    # Complex symbols may also cancel each other, and the operands are then read as for any other factor.
    return sympy.And(*(sympy.Eq(part, 0) for part in (rest.subs(sympy.I, 0), rest.expand().coeff(sympy.I))))


def at_least(floor: Extent, value: Extent) -> sympy.Expr:
    """Max, without SymPy's slow attempts to order symbolic sizes."""
    return sympy.Max(floor, value, evaluate=not symbols_of([floor, value]))


def at_most(ceiling: Extent, value: Extent) -> sympy.Expr:
    return sympy.Min(ceiling, value, evaluate=not symbols_of([ceiling, value]))


def round_up(value: Extent, unit: int) -> sympy.Expr:
    return unit * int_ceil(value, unit)


def bit_length(value: Extent) -> sympy.Expr:
    """0 for what is not positive."""
    value = exact(value)
    return exact(max(0, int(value)).bit_length()) if value.is_number else sympy.Function("sdfg_mma_bit_length")(value)


def power_of_two(exponent: Extent) -> sympy.Expr:
    exponent = exact(exponent)
    return 2**exponent if exponent.is_number else sympy.Function("sdfg_mma_power_of_two")(exponent)
