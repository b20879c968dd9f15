"""What a graph takes for granted about its indices, so that they stay simple. A call that breaks it gets another."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import dace
import sympy

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import canonical, exact

Site = tuple[Any, ...]  # a place in the source, and what is assumed there
NEGATIVE = "negative"  # ends the site of an index that is taken not to wrap
_FUNCTIONS = {"CMod": lambda a, b: a % b, "py_mod": lambda a, b: a % b, "py_floor": lambda a, b: a // b}


@dataclass(frozen=True)
class Loop:
    variable: sympy.Symbol
    bounds: tuple[sympy.Expr, ...]  # as `range` takes them


Frame: TypeAlias = Loop | sympy.Basic | None  # a loop, a branch's condition, or control flow that depends on data


@dataclass(frozen=True)
class Assumption:
    """That `margin` is not negative in any iteration of the frames around it, the outermost first."""

    site: Site
    margin: sympy.Expr
    frames: tuple[Frame, ...]
    refusal: str = ""  # if NumPy too would refuse what breaks it

    @functools.cached_property
    def needs(self) -> set[str]:
        """The symbols whose values decide it."""
        names = _names(self.margin)
        for frame in reversed(self.frames):
            if isinstance(frame, Loop):
                names = (names - {frame.variable.name}).union(*map(_names, frame.bounds))
            elif frame is not None:
                names |= _names(frame)
        return names

    def substituted(self, values: Mapping[str, Any]) -> "Assumption":
        def change(part: sympy.Basic) -> sympy.Basic:
            return part.xreplace({one: canonical(values[one.name]) for one in part.free_symbols if one.name in values})

        frames = (
            Loop(one.variable, tuple(map(change, one.bounds))) if isinstance(one, Loop) else one and change(one)
            for one in self.frames
            if one is not sympy.true
        )
        return replace(self, margin=change(self.margin), frames=tuple(frames))

    def holds(self, values: Mapping[str, Any]) -> bool:
        return self._holds_within(0, dict(values))

    def _holds_within(self, depth: int, values: dict[str, Any]) -> bool:
        if depth == len(self.frames):
            return bool(_value(self.margin, values) >= 0)
        if not isinstance(frame := self.frames[depth], Loop):
            return (frame is not None and not _value(frame, values)) or self._holds_within(depth + 1, values)
        steps = range(*(int(_value(bound, values)) for bound in frame.bounds))
        if self._ends_decide[depth]:
            steps = steps[:: max(1, len(steps) - 1)]
        return all(self._holds_within(depth + 1, values | {frame.variable.name: step}) for step in steps)

    @functools.cached_property
    def _ends_decide(self) -> list[bool]:
        """For each frame, whether it is a loop of which the first and the last iteration tell all."""
        return [
            isinstance(frame, Loop)
            and _is_linear(self.margin, frame.variable)
            and frame.variable.name not in Assumption((), sympy.S.Zero, self.frames[depth + 1 :]).needs
            for depth, frame in enumerate(self.frames)
        ]


def broken_sites(assumptions: list[Assumption], values: Mapping[str, Any]) -> frozenset[Site]:
    """Of those that these values decide."""
    broken = [one for one in assumptions if one.needs <= values.keys() and not one.holds(values)]
    if sites := frozenset(one.site for one in broken if not one.refusal):
        return sites
    for one in broken:
        given = ", ".join(f"{name} = {values[name]}" for name in sorted(one.needs))
        raise MmaError(f"{one.refusal}{f' with {given}' if given else ''}: correct the program or its sizes.")
    return frozenset()


def always_wrapping(assumptions: list[Assumption]) -> frozenset[Site]:
    """The indices that are negative at small and at large sizes. DaCe would refuse a graph that assumes otherwise."""
    own = (one for one in assumptions if one.site[-1] == NEGATIVE)
    return frozenset(one.site for one in own if not any(one.holds(dict.fromkeys(one.needs, n)) for n in (8, 64)))


@dataclass
class Parsing:
    """What one attempt to parse a program shares with those that it calls."""

    clamped: frozenset[Site]
    scalar_types: dict[Site, dace.typeclass]  # of variables that later take wider values than their first
    depth: int = 0  # 1 in the program itself, and more in those that it calls
    assumptions: list[Assumption] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    definitions: dict[str, sympy.Expr] = field(default_factory=dict)  # of scalars, in symbols
    arguments: set[str] = field(default_factory=set)  # the containers that a call gives; none in a helper
    fixed: set[str] = field(default_factory=set)  # the symbols and scalars that a call gives

    @contextlib.contextmanager
    def within(self, *frames: Frame) -> Iterator[None]:
        outer, self.frames = self.frames, [*self.frames]
        for frame in frames:
            parts = frame.bounds if isinstance(frame, Loop) else [frame]
            self.frames.append(frame if frame is not None and all(map(self.is_known, parts)) else None)
        yield
        self.frames = outer

    def resolved(self, value: Any) -> sympy.Expr:
        """In the symbols of the call and the loops, as far as scalars are made of those."""
        plain = canonical(value)
        return plain.xreplace({one: self.definitions.get(one.name, one) for one in plain.free_symbols})

    def is_known(self, value: sympy.Basic) -> bool:
        loops = {frame.variable.name for frame in self.frames if isinstance(frame, Loop)}
        functions = {type(call).__name__ for call in value.atoms(sympy.Function)}
        return _names(value) <= self.fixed | loops and functions <= {"floor", "ceiling", "Mod", "Abs", *_FUNCTIONS}


PARSING: ContextVar[Parsing] = ContextVar("parsing")


def is_never_negative(margin: sympy.Expr, sizes: set[str]) -> bool:
    natural = {one: sympy.Symbol(one.name, integer=True, nonnegative=True) for one in margin.free_symbols}
    return bool(margin.xreplace({one: own for one, own in natural.items() if one.name in sizes}).is_nonnegative)


def _names(value: sympy.Basic) -> set[str]:
    return {symbol.name for symbol in value.free_symbols}


def _is_linear(value: sympy.Expr, variable: sympy.Symbol) -> bool:
    return variable not in value.free_symbols or (value.is_polynomial(variable) and sympy.degree(value, variable) < 2)


def _value(formula: sympy.Basic, values: dict[str, Any]) -> Any:
    names, function = _compiled(formula)
    return function(*(values[name] for name in names))


@functools.lru_cache(maxsize=4096)
def _compiled(formula: sympy.Basic) -> tuple[list[str], Callable[..., Any]]:
    symbols = list(exact(formula).free_symbols)
    return [one.name for one in symbols], sympy.lambdify(symbols, formula, [_FUNCTIONS, "math"], dummify=True)
