"""Reading each value of an elementwise program as a sum of monomials. What is none counts as one more tensor."""

import ast
import dataclasses
from collections.abc import Iterator

import dace
import sympy
from dace import data

from sdfg_mma.fusion.monomials import ArgumentFor, Monomial, assignment_in, cast_in, evaluated, loaded
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.product.elementwise import Elementwise, Step
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor

_MINUS = Monomial(sympy.S.NegativeOne)


def temporary(name: str, dtype: dace.typeclass, extents: dict[str, sympy.Expr]) -> Tensor:
    """One that has no container yet. The dot keeps its name apart from all that do."""
    return Tensor.of(f"{name}.", data.Array(dtype, [*extents.values()] or [1], transient=True), (*extents,) or (None,))


def is_temporary(tensor: Tensor) -> bool:
    return tensor.name.endswith(".")


class Polynomials:
    def __init__(self, nest: Nest, argument_for: ArgumentFor, names: Iterator[str]) -> None:
        self._nest, self._names = nest, names
        self.computed: dict[str, int] = {}  # the value that each of our own tensors stands for
        self.refusals: dict[int, str] = {}  # why a value is no sum of monomials
        self._leaves: dict[int, Monomial] = {}
        self._terms = {value: [loaded(tensor, argument_for)] for value, tensor in nest.program.loads}
        self._terms |= {value: [self._leaf(value)] for value, tensor in nest.program.loads if tensor.is_table}
        for step in nest.program.steps:
            try:
                value, expression = assignment_in(step)
                self._terms[value] = [one.as_type(nest.program.types[value]) for one in self._sum(expression, step)]
            except Unfusable as refusal:
                self._terms |= {value: [self._leaf(value)] for value in step.outputs.values()}
                self.refusals |= dict.fromkeys(step.outputs.values(), str(refusal))

    def __getitem__(self, value: int) -> list[Monomial]:
        return self._terms[value]

    def uses(self, term: Monomial, load: int) -> int:
        """How often a loaded value is a factor; more than once if it is hidden in one."""
        program = self._nest.program
        hidden = [self.computed[one.name] for one in term.tensors if one.name in self.computed]
        return sum(one is dict(program.loads)[load] for one in term.tensors) + 2 * (load in program.needed_for(hidden))

    def nest_for(self, tensor: Tensor) -> Nest:
        """The work that fills one of our own tensors."""
        program = dataclasses.replace(self._nest.program, stores=((self.computed[tensor.name], tensor),)).pruned()
        extents = {index: tensor.extent(index) for index in tensor.own_indices}
        return Nest(program, extents, ("operand",), self._nest.debuginfo)

    def _sum(self, expression: ast.expr, step: Step) -> list[Monomial]:
        match expression:
            case ast.Name(id=name) if name in step.inputs:
                return self._terms[step.inputs[name]]
            case ast.BinOp(left=left, op=ast.Add()):
                return self._sum(left, step) + self._sum(expression.right, step)
            case ast.BinOp(left=left, op=ast.Sub()):
                return self._sum(left, step) + [_MINUS * one for one in self._sum(expression.right, step)]
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                sides = self._sum(left, step), self._sum(right, step)
                if any(len(side) == 1 and not side[0].tensors for side in sides):
                    return [one * other for one in sides[0] for other in sides[1]]
        if cast := cast_in(expression):
            return [one.as_type(cast[0]) for one in self._sum(cast[1], step)]
        factors = {value: self._factor(value) for value in step.inputs.values()}
        if (product := evaluated(expression, step, factors)).tensors[2:]:
            product = evaluated(expression, step, {value: self._grouped(value, one) for value, one in factors.items()})
        return [product]

    def _factor(self, value: int) -> Monomial:
        term, *others = self._terms[value]
        return self._leaf(value) if others else term

    def _grouped(self, value: int, term: Monomial) -> Monomial:
        """A[i, k] * d[k] is no larger than A, so it may as well be one operand."""
        is_no_larger = any(len(one.own_indices) == len(self._nest.varying[value]) for one in term.tensors)
        return self._leaf(value) if term.tensors[1:] and is_no_larger else term

    def _leaf(self, value: int) -> Monomial:
        if value not in self._leaves:
            nest, needed = self._nest, self._nest.program.needed_for([value])
            sources = sorted((one for own, one in nest.program.loads if own in needed), key=lambda one: -len(one.modes))
            order = [*(mode.index for source in sources for mode in source.by_stride), *nest.extents]
            extents = {index: nest.extents[index] for index in order if index in nest.varying[value]}
            tensor = temporary(f"operand_{next(self._names)}", nest.program.types[value], extents)
            self.computed[tensor.name] = value
            self._leaves[value] = Monomial(tensors=(tensor,), conjugated=(False,))
        return self._leaves[value]


def in_single_assignments(program: Elementwise) -> Elementwise:
    """DaCe's backward pass computes several gradients in one tasklet."""
    return dataclasses.replace(program, steps=tuple(one for step in program.steps for one in _single_steps(step)))


def _single_steps(step: Step) -> list[Step]:
    body = ast.parse(step.code).body if step.language == dace.Language.Python.name else []
    values: dict[str, ast.expr] = {}
    for statement in body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name not in values:
                values[name] = value
            case ast.AnnAssign(value=None):
                pass
            case _:
                return [step]
    reads = {name: {one.id for one in ast.walk(value) if isinstance(one, ast.Name)} for name, value in values.items()}
    if len(body) < 2 or step.outputs.keys() - values.keys() or any(own & values.keys() for own in reads.values()):
        return [step]
    return [
        dataclasses.replace(
            step,
            code=f"{name} = {ast.unparse(values[name])}",
            inputs={own: value for own, value in step.inputs.items() if own in reads[name]},
            outputs={name: output},
        )
        for name, output in step.outputs.items()
    ]
