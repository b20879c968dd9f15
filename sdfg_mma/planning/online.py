"""Deriving the online form of an attention: the user's steps, rearranged to take one block of keys at a time.

The late factor of each separated term moves behind its sum, and the sum is repaired whenever the extreme moves.
"""

from dataclasses import dataclass
from typing import NamedTuple

import dace
import numpy as np
import sympy

from sdfg_mma.arch.types import can_leave_range, common_type, holds, is_real_float
from sdfg_mma.codegen.guards import is_straight
from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.planning.separation import Separated, StepReader, results_of, varying_of
from sdfg_mma.planning.step_formulas import SELECT, as_cuda, with_plain_selections
from sdfg_mma.product.attention import Axes
from sdfg_mma.product.elementwise import MIXING, Elementwise, Reduction, Step

NEUTRAL = {"max": -sympy.oo, "min": sympy.oo, "sum": sympy.S.Zero, MIXING: sympy.S.Zero}
# Below this, one multiply-add gives exp2's argument within 2^-16. A larger maximum is subtracted first.
_LARGEST_OFFSET = 256
_POWER_OF_TWO = "ldexpf(1, int({}))"


class Extreme(NamedTuple):
    """A running maximum or minimum. Like all that follows, it names values of the program by their numbers."""

    kind: str
    source: int
    before: int  # a block of keys
    after: int


class Shift(NamedTuple):
    source: int
    amount: int
    result: int


class Magnitude(NamedTuple):
    """Terms that may have any size are divided by the largest so far, so that they fit the type that takes them."""

    size: int  # of each term
    before: int
    decayed: int  # the same, repaired
    after: int
    inverse: int


class Sum(NamedTuple):
    term: int
    total: int  # so far; of the second product, its accumulators
    repair: int | None  # what that is multiplied by before a block's terms are added
    magnitude: Magnitude | None
    factor: int  # what it is multiplied by in the end
    is_mixing: bool
    shrink: int | None = None  # what its terms are multiplied by, last of all


@dataclass(frozen=True)
class Online:
    program: Elementwise  # without reductions. The values that no step sets are loaded, or named below
    varying: dict[int, frozenset[str]]  # which of the key and the column each value changes along
    scores: tuple[int, ...]  # what a block's terms need that waits for no reduction
    extremes: tuple[Extreme, ...]
    shift: Shift | None
    sums: tuple[Sum, ...]
    starts: dict[int, int]  # for each value that goes from block to block, its first
    idle: dict[int, sympy.Expr] | None  # a key adds nothing if these values are such; None if we know of none


def derive(program: Elementwise, axes: Axes) -> Online:
    """Raises UnsupportedProduct, with the reason, where there is no online form that we can prove."""
    for step in program.steps:
        if not isinstance(step, Reduction) and not is_straight(step):
            raise UnsupportedProduct(f"its step {step.label} checks an index, loops, or is C++")
    return _Derivation(with_plain_selections(program), axes).online()


class _Derivation:
    def __init__(self, program: Elementwise, axes: Axes) -> None:
        self._program, self._axes, self._steps = program, axes, StepReader(program, axes)
        self._writer, self._types, self._reference = self._steps.writer, self._steps.types, self._steps.reference
        self._computed: dict[tuple, int] = {}
        self._starts: dict[int, int] = {}
        self._idle: dict[int, sympy.Expr] | None = {}
        self._extremes: dict[int, Extreme] = {}
        self._shift: Shift | None = None
        reduced = [self._types[self._steps.exact(step.source)] for step in program.reductions]
        if not all(is_real_float(self._types[step.target]) for step in program.reductions):
            raise UnsupportedProduct("it reduces integers or complex numbers")
        self._type = common_type(dace.float32, *(self._types[step.target] for step in program.reductions), *reduced)
        self._is_narrow = bool(axes.column) and self._types[program.mixing.source].bytes <= 2  # type: ignore[union-attr]

    def online(self) -> Online:
        program, writer = self._program, self._writer
        writer.steps += [step for step in program.steps if self._steps.waiting.isdisjoint(step.outputs.values())]
        terms = {
            step.target: self._steps.separated(step) for step in program.reductions if step.code in ("sum", MIXING)
        }
        self._key_bits = self._room_for(program.mixing, terms)
        self._prepare_reference([one.rate for one in terms.values() if one.rate != 0])
        sums = []
        for step in program.steps:
            if not isinstance(step, Reduction):
                writer.steps += [step] * (not self._steps.waiting.isdisjoint(step.outputs.values()))
            elif step.target in terms:
                sums.append(self._sum(step, terms[step.target]))
            else:
                self._finish_extreme(step)
        return self._summary(tuple(sums))

    def _summary(self, sums: tuple[Sum, ...]) -> Online:
        program, extremes = self._writer.program, tuple(self._extremes.values())
        given = {one.total: frozenset([self._axes.column]) for one in sums if one.is_mixing}
        given |= {self._shift.result: frozenset([self._axes.key])} if self._shift else {}
        varying = varying_of(program, self._axes, given)
        running = [*(one.after for one in extremes), *self._starts, *given]
        waiting = results_of(program, [], running)
        terms = [*(one.term for one in sums), *(one.source for one in extremes)]
        needed = program.needed_for(terms)
        inputs = (
            step.inputs.values() for step in program.steps if not (needed & waiting).isdisjoint(step.outputs.values())
        )
        used = dict.fromkeys([*terms, *(value for own in inputs for value in own)])
        scores = tuple(value for value in used if value not in waiting and (value in terms or varying.get(value)))
        return Online(program, varying, scores, extremes, self._shift, sums, self._starts, self._idle)

    def _compute(self, label: str, code: str, *formulas: sympy.Expr, dtype: dace.typeclass | None = None) -> int:
        """`code` is CUDA, with a place for each formula."""
        dtype, writer = dtype or self._type, self._writer
        if (key := (code, formulas, dtype)) not in self._computed:
            symbols = sorted({symbol for formula in formulas for symbol in formula.free_symbols}, key=str)
            inputs = {one.name: writer.as_type(self._steps.symbols[one], self._type) for one in symbols}
            text = code.format(*(f"{self._type.ctype}({as_cuda(one, self._type)})" for one in formulas))
            self._computed[key] = writer.new(dtype)
            writer.steps.append(Step(label, f"_to = {text};", inputs, {"_to": self._computed[key]}, "CPP"))
        return self._computed[key]

    def _named(self, label: str, code: str, *formulas: sympy.Expr) -> sympy.Expr:
        return self._steps.symbol(self._compute(label, code, *formulas))

    def _carried(self, start: sympy.Expr) -> int:
        number = repr(float(start))
        first = self._writer.compute("start", f"dace.{self._type.to_string()}({number})", self._type)
        self._starts[value := self._writer.new(self._type)] = first
        return value

    def _extreme(self, step: Reduction, source: int) -> Extreme:
        if step.source in self._steps.waiting or step.code == "prod":
            raise UnsupportedProduct(f"its {step.code} along the keys has no repair")
        if self._idle is not None:
            self._idle[step.source] = NEUTRAL[step.code]
        before = self._carried(NEUTRAL[step.code])
        self._extremes[step.target] = Extreme(step.code, source, before, self._writer.new(self._type))
        return self._extremes[step.target]

    def _room_for(self, mixing: Reduction | None, terms: dict[int, Separated]) -> sympy.Expr:
        """The bits by which weights must shrink, lest their sum with the values overflow before it is divided."""
        assert mixing is not None
        if not (self._axes.column and can_leave_range(self._types[mixing.inputs["_with"]])):
            return sympy.S.Zero
        if terms[mixing.target].late.is_number:
            return sympy.S.Zero
        bits, keys = self._writer.new(dace.int32), {"_keys": (dace.int32, self._axes.size(self._axes.key))}
        self._writer.steps.append(
            Step("key_bits", "_to = 32 - __clz(max(_keys, 1) - 1);", {}, {"_to": bits}, "CPP", keys)
        )
        return self._steps.symbol(bits)

    def _prepare_reference(self, rates: list[sympy.Expr]) -> None:
        """Sets what the exponentials and the repairs are made of."""
        self._scale, self._offset = sympy.S.One, None
        if (step := self._reference) is None or not rates:
            return
        source = step.source
        is_quick = self._is_narrow and step.code == "max" and len(set(rates)) == 1 and rates[0].is_positive
        if is_quick and self._is_single(unscaled := self._unscaled(source)):
            (source, self._scale), self._type = unscaled, dace.float32
        else:
            is_quick = False
        extreme = self._extreme(step, source)
        self._x, self._before, after = (self._steps.symbol(one) for one in (source, extreme.before, extreme.after))
        # While all keys so far are masked, their terms are 0 and not NaN.
        self._guarded = (
            self._named("guard", "isinf({0}) ? 0 : {0}", after)
            if is_quick
            else self._named(
                "guard", f"isinf({{0}}) && {{0}} {'<' if step.code == 'max' else '>'} 0 ? 0 : {{0}}", after
            )
        )
        if is_quick:
            self._slope = self._named("slope", "{}", rates[0] * self._scale / sympy.log(2))
            is_small, product = f"fabsf({{0}}) <= {_LARGEST_OFFSET}", self._guarded * self._slope
            self._offset = self._named("offset", f"({is_small} ? {{0}} : 0) + {{1}}", product, self._key_bits)
            amount = self._compute("shift", f"{is_small} ? 0 : {{1}}", product, self._guarded)
            self._writer.steps = list(map(self._without_division, self._writer.steps))
            self._shift = Shift(source, amount, self._writer.new(self._type))

    def _without_division(self, step: Step) -> Step:
        """A score's last bit is lost in its weight, and a division takes ten instructions."""
        sources = [value for value in step.inputs.values() if self._steps.varying.get(value)]
        types = {self._types[value] for value in (*sources, *step.outputs.values())}
        if "/" not in step.code or len(sources) != 1 or step.symbols or types != {dace.float32}:
            return step
        formula = self._steps.read(step, {name: self._steps.symbol(value) for name, value in step.inputs.items()})
        factor = sympy.nan if formula is None else formula / self._steps.symbol(sources[0])
        if not (factor.is_Rational and 2**-64 < abs(factor) < 2**64):
            return step
        (target,) = step.outputs.values()
        return Step(
            step.label, f"_to = _from * dace.float32({float(factor)!r})", {"_from": sources[0]}, {"_to": target}
        )

    def _is_single(self, unscaled: tuple[int, sympy.Expr]) -> bool:
        """Whether float32 serves: only the scaling, which it then leaves out, may have been in float64."""
        others = (step for step in self._program.reductions if step is not self._reference)
        return self._types[unscaled[0]] == dace.float32 and all(step.source in self._steps.waiting for step in others)

    def _unscaled(self, value: int) -> tuple[int, sympy.Expr]:
        """Another value, and the positive factor that leads from it to this one. The two have their maximum alike."""
        value, writer = self._steps.exact(value), self._writer
        step = self._steps.producers.get(value)
        if step and step.code == SELECT:
            for kept, other in (("_kept", "_other"), ("_other", "_kept")):
                if self._steps.constants.get(step.inputs[other]) == -sympy.oo:
                    inner, factor = self._unscaled(step.inputs[kept])
                    inputs = step.inputs | {kept: inner, other: writer.as_type(step.inputs[other], self._types[inner])}
                    writer.steps.append(Step(step.label, SELECT, inputs, {"_to": writer.new(self._types[inner])}))
                    return len(self._types) - 1, factor
        sources = [own for own in step.inputs.values() if self._steps.varying[own]] if step else []
        if step and len(sources) == 1 and holds(self._types[value], common_type(dace.float32, self._types[sources[0]])):
            formula = self._steps.read(step, {name: self._steps.symbol(own) for name, own in step.inputs.items()})
            factor = sympy.nan if formula is None else formula / self._steps.symbol(sources[0])
            if factor.is_positive and not self._steps.varies(factor):
                inner, further = self._unscaled(sources[0])
                return inner, factor * further
        return writer.as_type(value, common_type(dace.float32, self._types[value])), sympy.S.One

    def _exponential(self, rate: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        """That of a term, and the repair."""
        if self._shift is None:
            moved = sympy.exp(rate * (self._before - self._guarded))
            term = self._named("exp", "{}", sympy.exp(rate * (self._x - self._guarded)))
            return term, self._named("repair", "isinf({0}) ? 1 : {1}", self._before, moved)
        shifted, code = (
            self._steps.symbol(self._shift.result),
            "sdfg_mma::quick_exp2(sdfg_mma::multiply_add({}, {}, -{}))",
        )
        term = self._named("exp2", code, shifted, self._slope, self._offset)
        return term, self._named("repair", "sdfg_mma::quick_exp2({} * {})", self._before - self._guarded, self._slope)

    def _sum(self, step: Reduction, parts: Separated) -> Sum:
        (own, rate, late), repair, magnitude = parts, sympy.S.One, None
        is_mixing = step.code == MIXING and bool(self._axes.column)
        self._note_when_idle(step, parts)
        own *= self._steps.symbol(step.inputs["_with"]) if step.code == MIXING and not is_mixing else 1
        if own.is_number and rate != 0:
            own, late = sympy.S.One, own * late
        is_bounded = own == 1 and self._decays(rate)
        if rate != 0:
            exponential, repair = self._exponential(rate)
            own *= exponential
        term = self._steps.symbols[own] if own in self._steps.symbols else self._compute("term", "{}", own)
        if (rate != 0 or late != 1) and not is_bounded:
            term = self._writer.as_type(term, self._type)
            magnitude = self._magnitude(own, repair)
            repair = self._steps.symbol(magnitude.decayed) / self._steps.symbol(magnitude.after)
            late *= self._steps.symbol(magnitude.before)
        total = self._writer.new(self._types[step.target]) if is_mixing else self._carried(sympy.S.Zero)
        if rate != 0:  # NumPy's terms are NaN where the extreme is not finite
            extreme = self._steps.symbol(self._reference.target)  # type: ignore[union-attr]
            factor = self._compute("factor", '{0} - {0} == 0 ? {1} : nanf("")', extreme, late)
        else:
            factor = self._compute("factor", "{}", late)
        is_shrunk = rate != 0 and self._shift is not None  # by the exponential's offset, for free
        shrinks = self._key_bits != 0 and is_mixing and (magnitude is not None or not is_shrunk)
        shrink = self._compute("shrink", _POWER_OF_TWO, -self._key_bits) if shrinks else None
        inputs = {"_sum": total, "_by": factor}
        if (bits := self._key_bits * (is_shrunk + shrinks)) != 0:
            inputs["_growth"] = self._compute("growth", _POWER_OF_TWO, bits)
        self._writer.steps.append(Step("total", f"_to = {' * '.join(inputs)}", inputs, step.outputs))
        repaired_by = None if repair == 1 else self._compute("repair", "{}", repair)
        return Sum(term, total, repaired_by, magnitude, factor, is_mixing, shrink)

    def _decays(self, rate: sympy.Expr) -> bool:
        """Whether the exponential is at most 1."""
        return bool(self._reference and (rate if self._reference.code == "max" else -rate).is_positive)

    def _note_when_idle(self, step: Reduction, parts: Separated) -> None:
        if self._idle is None or (parts.own.is_number and self._decays(parts.rate)):
            return
        own = parts.own.as_coeff_Mul()[1]
        if parts.rate == 0 and own in self._steps.symbols:
            self._idle[self._steps.symbols[own]] = sympy.S.Zero
        else:
            self._idle = None

    def _magnitude(self, term: sympy.Expr, repair: sympy.Expr) -> Magnitude:
        least = sympy.Rational(float(np.finfo(self._type.type).tiny))
        before, after = self._carried(least), self._writer.new(self._type)
        decayed = self._compute(
            "decayed", f"fmax({{}}, {self._type.ctype}({float(least)!r}))", self._steps.symbol(before) * repair
        )
        inverse = self._compute("inverse", "{}", 1 / self._steps.symbol(after))
        return Magnitude(self._compute("size", "fabs({})", term), before, decayed, after, inverse)

    def _finish_extreme(self, step: Reduction) -> None:
        extreme = self._extremes.get(step.target) or self._extreme(step, step.source)
        whole = self._steps.symbol(extreme.before) * (self._scale if step is self._reference else 1)
        self._writer.steps.append(
            Step(step.code, "_to = _from", {"_from": self._compute("extreme", "{}", whole)}, step.outputs)
        )
