"""Checking and rounding plain integers."""

import numbers
from typing import Any

from sdfg_mma.errors import MmaError


def is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def positive_integer(name: str, value: Any) -> int:
    if not is_whole_number(value) or int(value) < 1:
        raise MmaError(f"{name} is {value!r}: pass a positive integer.")
    return int(value)


def positive_integers(name: str, values: Any, count: int) -> tuple[int, ...]:
    if not isinstance(values, tuple | list) or len(values) != count:
        raise MmaError(f"{name} is {values!r}: pass {count} positive integers.")
    return tuple(positive_integer(f"An entry of {name}={values!r}", value) for value in values)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def round_down(value: int, unit: int) -> int:
    return value // unit * unit
