"""Masks that are written on the indices: which keys each query sees, so that whole blocks can be left out."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.arch.types import is_integer
from sdfg_mma.graph.extents import Extent, substitute
from sdfg_mma.planning.online import Online
from sdfg_mma.planning.step_formulas import SELECT, Truth, formula_of
from sdfg_mma.product.attention import Axes
from sdfg_mma.product.elementwise import Elementwise, Step, position

_QUERY, _KEY = sympy.symbols("_query _key", integer=True)


@dataclass(frozen=True)
class Band:
    """A query adds nothing for keys below any of `firsts` or above any of `lasts`. None of these falls as it grows."""

    firsts: tuple[sympy.Expr, ...] = ()
    lasts: tuple[sympy.Expr, ...] = ()
    inside: dict[int, bool] = dataclasses.field(default_factory=dict)  # conditions that are known between the two

    def __bool__(self) -> bool:
        return bool(self.firsts or self.lasts)

    def first_keys(self, query: Extent) -> list[sympy.Expr]:
        return [substitute(bound, {_QUERY.name: query}) for bound in self.firsts]

    def last_keys(self, query: Extent) -> list[sympy.Expr]:
        return [substitute(bound, {_QUERY.name: query}) for bound in self.lasts]

    def with_offsets(self, change: Callable[[sympy.Expr], sympy.Expr]) -> "Band":
        """Each bound is its offset, plus the query or not."""
        firsts, lasts = (
            tuple(one.coeff(_QUERY) * _QUERY + change(one.coeff(_QUERY, 0)) for one in side)
            for side in (self.firsts, self.lasts)
        )
        return dataclasses.replace(self, firsts=firsts, lasts=lasts)

    @property
    def is_triangular(self) -> bool:
        """Whether queries see ever more keys, or ever fewer."""
        return any(one.has(_QUERY) for one in self.firsts) != any(one.has(_QUERY) for one in self.lasts)

    def program_inside(self, program: Elementwise) -> Elementwise:
        def settled(step: Step) -> Step:
            value = next(iter(step.outputs.values()))
            return Step("inside", f"_to = {self.inside[value]}", {}, {"_to": value}) if value in self.inside else step

        return dataclasses.replace(program, steps=tuple(map(settled, program.steps)))


def band_of(online: Online, axes: Axes) -> Band:
    program, firsts, lasts, inside = online.program, [], [], dict[int, bool]()
    formulas = _index_formulas(program, axes)
    conditions = {step.inputs["_holds"] for step in program.steps if step.code == SELECT}
    for value, keeps in ((value, keeps) for value in sorted(conditions & formulas.keys()) for keeps in (True, False)):
        if not _is_idle(online, {value: sympy.sympify(not keeps)}):
            continue
        parts = sympy.And.make_args(sympy.to_nnf(formulas[value] if keeps else ~formulas[value], simplify=False))
        bounds = [_bounds_in(part) for part in parts]
        firsts += [bound for own in bounds for sign, bound in own if sign > 0]
        lasts += [bound for own in bounds for sign, bound in own if sign < 0]
        inside |= {value: keeps} if all(bounds) else {}
    return Band(tuple(dict.fromkeys(firsts)), tuple(dict.fromkeys(lasts)), inside)


def _index_formulas(program: Elementwise, axes: Axes) -> dict[int, sympy.Basic]:
    """Of the integers and the truth values. A truth value that depends on data is a symbol."""
    places, types = {position(axes.query).name: _QUERY, position(axes.key).name: _KEY}, list(program.types)
    found: dict[int, sympy.Basic] = {n: Truth(f"_truth_{n}") for n, one in enumerate(types) if one == dace.bool_}
    for step in program.steps:
        if not all(is_integer(types[value]) for value in step.outputs.values()) or "float" in step.code:
            continue
        names = {name: found[value] for name, value in step.inputs.items() if value in found}
        if step.counted_indices <= {axes.query, axes.key}:
            signed = ((name, one) for name, (dtype, one) in step.symbols.items() if dtype in (dace.int32, dace.int64))
            names |= {
                name: one.xreplace({own: places.get(own.name, own) for own in one.free_symbols}) for name, one in signed
            }
        if step.code == SELECT and all(types[value] == dace.bool_ for value in step.inputs.values()):
            holds = names["_holds"]
            found[step.outputs["_to"]] = (holds & names["_kept"]) | (~holds & names["_other"])
        elif (formula := formula_of(step, types, names)) is not None:
            found |= dict.fromkeys(step.outputs.values(), formula)
    return found


def _is_idle(online: Online, known: dict[int, sympy.Basic]) -> bool:
    """Whatever the data is: Inf and NaN leave no other rule, not even that for a product with 0."""
    types = list(online.program.types)
    for step in online.program.steps:
        names = {name: known[value] for name, value in step.inputs.items() if value in known}
        if (formula := formula_of(step, types, names)) is not None:
            known = dict.fromkeys(step.outputs.values(), formula) | known
    return online.idle is not None and all(known.get(value) == wanted for value, wanted in online.idle.items())


def _bounds_in(condition: sympy.Basic) -> list[tuple[int, sympy.Expr]]:
    """With 1 each that the key must reach, and with -1 each that it must not pass; none unless those say it all."""
    if not isinstance(condition, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        return []
    margin = sympy.expand(condition.gts - condition.lts - int(isinstance(condition, sympy.Gt | sympy.Lt)))
    margins = [margin]
    for distance in margin.atoms(sympy.Abs):
        if margin.coeff(distance) == -1:
            margins = [sympy.expand(margin.xreplace({distance: sign * distance.args[0]})) for sign in (1, -1)]
    bounds = [(sign := one.coeff(_KEY), sympy.expand(_KEY - sign * one)) for one in margins]
    slopes = [bound.diff(_QUERY) for _, bound in bounds]
    is_plain = all(sign in (1, -1) and bound.is_polynomial() and not bound.has(_KEY) for sign, bound in bounds)
    return bounds if is_plain and all(slope in (0, 1) for slope in slopes) else []
