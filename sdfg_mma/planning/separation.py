"""The user's steps of an attention as formulas, and the rule that separates each sum's term.

A term falls into what changes from key to key, an exponential of the distance to a running extreme, and a late factor
that the whole row shares. When the extreme moves from d to d', the sum r so far is repaired to h(r, d, d'). Both are
proved before they are used.
"""

import dataclasses
from typing import NamedTuple

import sympy

from sdfg_mma.arch.types import holds, is_integer
from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.planning.step_formulas import formula_of
from sdfg_mma.product.attention import Axes
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Reduction, Step
from sdfg_mma.product.writer import ProgramWriter


class Separated(NamedTuple):
    """term = own * exp(rate * (x - d)) * late, where d is the extreme of x."""

    own: sympy.Expr
    rate: sympy.Expr
    late: sympy.Expr


class StepReader:
    """Each symbol of its formulas stands for a value of `writer`, which starts without steps."""

    def __init__(self, program: Elementwise, axes: Axes) -> None:
        self._axes = axes
        self.writer = ProgramWriter(dataclasses.replace(program, steps=()))
        self.types = self.writer.types
        self.producers = {value: step for step in program.steps for value in step.outputs.values()}
        self.varying, self.waiting = varying_of(program, axes), results_of(program, program.reductions)
        self.symbols: dict[sympy.Symbol, int] = {}
        self.constants = _constants(program, axes)
        self._formulas: dict[int, sympy.Expr] = {}
        self.reference = next((step for step in program.reductions if step.code in ("max", "min")), None)

    def exact(self, value: int) -> int:
        """The first of the copies that hold the same number."""
        step = self.producers.get(value)
        if step and len(step.inputs) == 1 and not step.symbols:
            ((name, source),), own = step.inputs.items(), sympy.Dummy(real=True)
            if holds(self.types[value], self.types[source]) and formula_of(step, self.types, {name: own}) == own:
                return self.exact(source)
        return value

    def symbol(self, value: int) -> sympy.Expr:
        value = self.exact(value)
        known = self.constants.get(value, sympy.Dummy())
        if known.is_Rational:
            return known
        facts = {"positive": True} if known.is_positive else {"negative": True} if known.is_negative else {}
        self.symbols[symbol := sympy.Symbol(f"_v{value}", real=True, **facts)] = value
        return symbol

    def read(self, step: Step, inputs: dict[str, sympy.Expr]) -> sympy.Expr | None:
        """Each of the step's own symbols becomes a value."""
        for name, (dtype, _) in step.symbols.items():
            value = self.writer.new(dtype)
            self.writer.steps.append(
                own := Step(name, f"_to = {name}", {}, {"_to": value}, symbols={name: step.symbols[name]})
            )
            self.varying[value] = frozenset(own.counted_indices) & {self._axes.key}
            inputs[name] = self.symbol(value)
        is_whole = all(is_integer(self.types[value]) for value in step.inputs.values()) and step.inputs
        formula = None if is_whole else formula_of(step, self.types, inputs)
        return formula if isinstance(formula, sympy.Expr) else None

    def _formula(self, value: int) -> sympy.Expr:
        """In the values that wait for no reduction, in the reference, and in other values of the whole row."""
        if value not in self._formulas:
            step, formula = self.producers.get(value), None
            if step and value in self.waiting and (self.varying[value] or self._carries_reference(value)):
                formula = self.read(step, {name: self._formula(own) for name, own in step.inputs.items()})
                if formula is None and self.varying[value]:
                    raise UnsupportedProduct(
                        f"its step {step.label} uses a row's reduction in a way that has no repair"
                    )
            self._formulas[value] = self.symbol(value) if formula is None else formula
        return self._formulas[value]

    def _carries_reference(self, value: int) -> bool:
        """Unrounded, and past no other reduction."""
        step, reference = self.producers.get(value), self.reference
        if not (step and reference) or isinstance(step, Reduction):
            return step is reference is not None
        is_exact = holds(self.types[value], self.types[self.exact(reference.source)])
        return is_exact and any(map(self._carries_reference, step.inputs.values()))

    # ---- the rule

    def separated(self, step: Reduction) -> Separated:
        term, reference = self._formula(step.source), self.reference
        x, d = (self.symbol(one) for one in (reference.source, reference.target)) if reference else sympy.symbols("x d")
        own, rate, late = sympy.S.One, sympy.S.Zero, sympy.S.One
        for factor in sympy.Mul.make_args(sympy.powsimp(sympy.factor_terms(term), combine="exp")):
            if not self._waits(factor):
                own *= factor
            elif not self.varies(factor):
                late *= factor
            elif isinstance(factor, sympy.exp) and factor.has(d):
                rate += (slope := -sympy.diff(factor.exp, d))
                late *= sympy.exp(sympy.expand(factor.exp - slope * (x - d)))
            else:
                raise UnsupportedProduct("a sum's terms do not separate into a part for each key and one for the row")
        if self.varies(rate) or self._waits(rate) or self.varies(late) or (rate != 0 and not own.is_polynomial(x)):
            raise UnsupportedProduct("what it exponentiates is not the distance to its own extreme, and could overflow")
        _prove(term, Separated(own, rate, late), x, d)
        return Separated(own, rate, late)

    def varies(self, formula: sympy.Expr) -> bool:
        return any(self.varying[self.symbols[symbol]] for symbol in formula.free_symbols)

    def _waits(self, formula: sympy.Expr) -> bool:
        return any(self.symbols[symbol] in self.waiting for symbol in formula.free_symbols)


def _prove(term: sympy.Expr, parts: Separated, x: sympy.Expr, d: sympy.Expr) -> None:
    """The parts make up the term. The repair turns g(x, d) into g(x, d'), and distributes over sums."""
    moved, r, s = sympy.symbols("moved r s", real=True)
    g = parts.own * sympy.exp(parts.rate * (x - d))
    ratio = sympy.powsimp(sympy.expand(sympy.exp(parts.rate * (x - moved)) / sympy.exp(parts.rate * (x - d))))
    h = sympy.Lambda(r, r * ratio)
    claims = term - g * parts.late, h(g) - g.xreplace({d: moved}), h(r + s) - h(r) - h(s)
    if ratio.has(x) or any(sympy.expand(claim) != 0 and sympy.simplify(claim) != 0 for claim in claims):
        raise UnsupportedProduct("the repair of a sum could not be proved")


def varying_of(
    program: Elementwise, axes: Axes, given: dict[int, frozenset[str]] | None = None
) -> dict[int, frozenset[str]]:
    inner = {axes.key, axes.column}
    found = (
        dict.fromkeys(range(len(program.types)), frozenset[str]()) | {PRODUCT: frozenset([axes.key])} | (given or {})
    )
    found |= {value: frozenset(tensor.own_indices) & inner for value, tensor in program.loads}
    for step in program.steps:
        own = frozenset(step.counted_indices & inner).union(*(found[value] for value in step.inputs.values()))
        found |= dict.fromkeys(step.outputs.values(), own - set(getattr(step, "over", ())))
    return found


def results_of(program: Elementwise, steps: list[Reduction], values: list[int] | None = None) -> set[int]:
    """All that is computed from these."""
    found = {*(step.target for step in steps), *(values or ())}
    for step in program.steps:
        if not found.isdisjoint(step.inputs.values()):
            found.update(step.outputs.values())
    return found


def _constants(program: Elementwise, axes: Axes) -> dict[int, sympy.Basic]:
    """The values that are numbers, or formulas of the head sizes, which count as positive."""
    heads = {head.name: sympy.Symbol(head.name, positive=True, integer=True) for head in axes.heads if head.is_Symbol}
    found: dict[int, sympy.Basic] = {}
    for step in program.steps:
        names = {name: found[value] for name, value in step.inputs.items() if value in found}
        names |= {name: heads[str(own)] for name, (_, own) in step.symbols.items() if str(own) in heads}
        if isinstance(formula := formula_of(step, list(program.types), names), sympy.Expr):
            found |= dict.fromkeys(step.outputs.values(), formula)
    return found
