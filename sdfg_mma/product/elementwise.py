"""Tasklets that are applied to one element at a time: an epilogue, or the body of an elementwise map."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy

from sdfg_mma.graph.extents import substitute, symbols_of
from sdfg_mma.product.tensor import Parts, Tensor

PRODUCT = 0  # an epilogue's first value: the product, rounded to the type of its temporary
KINDS = "sum", "prod", "max", "min"  # of reductions
MIXING = "product"  # the reduction that is attention's second product: it sums _from times _with
STRIP = 16  # neighbours that a reduction in an epilogue combines; a warp holds as many rows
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

    @property
    def counted_indices(self) -> set[str]:
        """Those along which it uses the position."""
        names = symbols_of(formula for _, formula in self.symbols.values()) if self.symbols else ()
        return {name.removeprefix(_POSITION) for name in names if name.startswith(_POSITION)}


@dataclass(frozen=True)
class Reduction(Step):
    """Combines the values of its input along some indices. Its code is MIXING, or one of KINDS with equal types.

    The order of a sum follows from these fields and the extents, and not from what is fused with it.
    """

    over: tuple[str, ...] = ()  # the slowest first
    is_innermost: bool = True  # whether neighbouring threads share a result, or hold neighbouring ones

    @classmethod
    def of(cls, kind: str, source: int, target: int, over: Iterable[str], *, is_innermost: bool) -> "Reduction":
        return cls(kind, kind, {"_from": source}, {"_to": target}, over=tuple(over), is_innermost=is_innermost)

    @property
    def source(self) -> int:
        return self.inputs["_from"]

    @property
    def target(self) -> int:
        return self.outputs["_to"]


def conversion(source: int, target: int) -> Step:
    return Step("convert", "_to = _from", {"_from": source}, {"_to": target})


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
        mentioned = symbols_of(formula for step in self.steps for _, formula in step.symbols.values())
        return {name: dtype for name, dtype in mentioned.items() if not name.startswith(_POSITION)}

    @property
    def counted_indices(self) -> set[str]:
        return {index for step in self.steps for index in step.counted_indices}

    @property
    def reductions(self) -> list[Reduction]:
        return [step for step in self.steps if isinstance(step, Reduction)]

    @property
    def mixing(self) -> Reduction | None:
        return next((step for step in self.reductions if step.code == MIXING), None)

    def mapped(self, change: Callable[[Operand], Operand]) -> "Elementwise":
        return self.with_operands({role: change(operand) for role, operand in self.operands.items()})

    def split(self, parts: Parts) -> "Elementwise":
        """As `Tensor.split`, for all indices at once."""

        def place(own: list[tuple[str, sympy.Expr]]) -> sympy.Expr:
            return functools.reduce(lambda before, part: before * part[1] + position(part[0]), own, sympy.S.Zero)

        program = self.mapped(lambda tensor: tensor.split(parts))
        program = program.substituted({position(index).name: place(own) for index, own in parts.items()})
        return program.reducing_over({index: [name for name, _ in own] for index, own in parts.items()})

    def reducing_over(self, others: dict[str, list[str]]) -> "Elementwise":
        """With other indices in the place of some that it reduces over."""

        def changed(step: Reduction) -> Reduction:
            over = dict.fromkeys(new for index in step.over for new in others.get(index, [index]))
            return dataclasses.replace(step, over=tuple(over))

        steps = tuple(changed(step) if isinstance(step, Reduction) else step for step in self.steps)
        return dataclasses.replace(self, steps=steps)

    def needed_for(self, values: Iterable[int]) -> set[int]:
        """Those values, and all that they are computed from."""
        needed = set(values)
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs.values()):
                needed.update(step.inputs.values())
        return needed

    def pruned(self) -> "Elementwise":
        """Without the loads and the steps that no store needs."""
        needed = self.needed_for(value for value, _ in self.stores)
        steps = tuple(step for step in self.steps if not needed.isdisjoint(step.outputs.values()))
        return dataclasses.replace(self, loads=tuple(load for load in self.loads if load[0] in needed), steps=steps)

    def adopting(self, other: "Elementwise", shared: dict[int, int]) -> "Elementwise":
        """The other program, numbered after this one's values; `shared` says which of its values are ours."""

        def number(value: int) -> int:
            return shared.get(value, len(self.types) + value)

        loads, stores = (tuple((number(value), one) for value, one in side) for side in (other.loads, other.stores))
        steps = tuple(step.renumbered(number) for step in other.steps)
        return Elementwise(self.types + other.types, loads, steps, stores)


def transposed(program: Elementwise) -> Elementwise:
    """Of a program on matrices, whose indices are "row" and "column"."""
    other = {"row": "column", "column": "row"}
    program = program.mapped(lambda one: one.renamed(other) if isinstance(one, Tensor) else one.transposed())
    program = program.substituted({position(index).name: position(new) for index, new in other.items()})
    return program.reducing_over({index: [new] for index, new in other.items()})
