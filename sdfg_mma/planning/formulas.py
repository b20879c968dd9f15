"""Integer arithmetic that gives a number for numbers, and the code that computes it for anything else."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Number: TypeAlias = Any  # an int or a Formula


def _operator(form: str) -> Any:
    return lambda self, other: Formula(form.format(self, other))


@dataclass(frozen=True)
class Formula:
    """An expression of a Python tasklet. Nothing in it is negative."""

    text: str

    def __str__(self) -> str:
        return self.text

    __add__ = __radd__ = _operator("({} + {})")
    __mul__ = __rmul__ = _operator("({} * {})")
    __floordiv__, __rfloordiv__ = _operator("int_floor({}, {})"), _operator("int_floor({1}, {0})")


def least(*values: Number) -> Number:
    return _extreme(min, values)


def most(*values: Number) -> Number:
    return _extreme(max, values)


def rounded_up(top: Number, bottom: Number) -> Number:
    """top / bottom"""
    return (top + (bottom + -1)) // bottom


def _extreme(pick: Any, values: tuple[Number, ...]) -> Number:
    numbers = [value for value in values if not isinstance(value, Formula)]
    formulas = [str(value) for value in values if isinstance(value, Formula)]
    if not formulas:
        return pick(numbers)
    constant = [f"int64_t({pick(numbers)})"] if numbers else []
    return Formula(f"{pick.__name__.title()}({', '.join(formulas + constant)})")
