"""What the pictures accept."""

from collections.abc import Sequence
from typing import Any, TypeVar

import dace

from sdfg_mma.arch.integers import is_whole_number
from sdfg_mma.errors import MmaError
from sdfg_mma.runtime.program import CompiledProgram

Choice = TypeVar("Choice")


def graph_of(source: Any, alternative: str = "") -> dace.SDFG:
    """`alternative` is what else the caller would have taken."""
    if isinstance(source, CompiledProgram):
        return source.sdfg
    if not isinstance(source, dace.SDFG):
        wanted = ", ".join(filter(None, [alternative, "an SDFG or what sdfg_mma.compile returns"]))
        raise MmaError(f"There is no such picture of a {type(source).__name__}: pass {wanted}.")
    return source


def picked(name: str, number: Any, choices: Sequence[Choice]) -> Choice:
    if not is_whole_number(number) or int(number) not in range(len(choices)):
        raise MmaError(f"{name} is {number!r}: pass a number from 0 to {len(choices) - 1}.")
    return choices[int(number)]
