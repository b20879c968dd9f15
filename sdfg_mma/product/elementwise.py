"""Tasklets that are applied to one element at a time: an epilogue, or the body of an elementwise map."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy

from sdfg_mma.graph.extents import substitute, symbols_of

PRODUCT = 0  # an epilogue's first value: the product, rounded to the type of its temporary
_POSITION = "_at_"
Operand = Any  # a Tensor, or once flattened a Matrix


def position(index: str) -> dace.symbol:
    """Stands for an element's place along an index, counted from 0."""
    return dace.symbol(f"{_POSITION}{index}")


@dataclass(frozen=True)
class Step:
    """A tasklet. Its connectors lead to numbered values, and each symbol in its code has a type and a formula."""

    label: str
    code: str
    inputs: dict[str, int]
    outputs: dict[str, int]
    language: str = "Python"
    symbols: dict[str, tuple[dace.typeclass, sympy.Expr]] = field(default_factory=dict)

    def renumbered(self, number: Callable[[int], int]) -> "Step":
        inputs, outputs = ({name: number(value) for name, value in own.items()} for own in (self.inputs, self.outputs))
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)

    def substituted(self, values: dict[str, Any]) -> "Step":
        symbols = {name: (dtype, substitute(formula, values)) for name, (dtype, formula) in self.symbols.items()}
        return dataclasses.replace(self, symbols=symbols)


@dataclass(frozen=True)
class Elementwise:
    """All loads, then the steps, then all stores. A value is set once, and has the type of what it is stored in."""

    types: tuple[dace.typeclass, ...]
    loads: tuple[tuple[int, Operand], ...]
    steps: tuple[Step, ...]
    stores: tuple[tuple[int, Operand], ...]

    @classmethod
    def storing(cls, result: Operand) -> "Elementwise":
        """The epilogue that does nothing."""
        return cls((result.dtype,), (), (), ((PRODUCT, result),))

    @property
    def operands(self) -> dict[str, Operand]:
        """By role: in_0, in_1, ..., and y, out_1, ..."""
        loads = {f"in_{number}": operand for number, (_, operand) in enumerate(self.loads)}
        return loads | {f"out_{number}" if number else "y": one for number, (_, one) in enumerate(self.stores)}

    def with_operands(self, operands: dict[str, Operand]) -> "Elementwise":
        new = iter([operands[role] for role in self.operands])
        loads, stores = (tuple((value, next(new)) for value, _ in side) for side in (self.loads, self.stores))
        return dataclasses.replace(self, loads=loads, stores=stores)

    def substituted(self, values: dict[str, Any]) -> "Elementwise":
        """In the steps' formulas."""
        return dataclasses.replace(self, steps=tuple(step.substituted(values) for step in self.steps))

    @property
    def symbols(self) -> dict[str, dace.typeclass]:
        return {name: dtype for name, dtype in self._mentioned.items() if not name.startswith(_POSITION)}

    @property
    def counted_indices(self) -> set[str]:
        """Those along which a step uses the position."""
        return {name.removeprefix(_POSITION) for name in self._mentioned if name.startswith(_POSITION)}

    @property
    def _mentioned(self) -> dict[str, dace.typeclass]:
        return symbols_of(formula for step in self.steps for _, formula in step.symbols.values())

    def adopting(self, other: "Elementwise", shared: dict[int, int]) -> "Elementwise":
        """The other program, numbered after this one's values; `shared` says which of its values are ours."""

        def number(value: int) -> int:
            return shared.get(value, len(self.types) + value)

        loads, stores = (tuple((number(value), one) for value, one in side) for side in (other.loads, other.stores))
        steps = tuple(step.renumbered(number) for step in other.steps)
        return Elementwise(self.types + other.types, loads, steps, stores)
