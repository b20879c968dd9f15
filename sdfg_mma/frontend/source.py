"""What `compile` was given, as it was then. Each kind of call can get a graph of its own from it."""

import copy
import dataclasses
import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.assumptions import Assumption, Site, always_wrapping, broken_sites
from sdfg_mma.frontend.indexing import ZERO
from sdfg_mma.frontend.program import Program, parse
from sdfg_mma.passes.constants import fix_symbols
from sdfg_mma.passes.names import rename_reserved
from sdfg_mma.passes.wide import Sizes, widen_symbols


@dataclass(frozen=True)
class Specialization:
    """How a graph differs from the usual one."""

    kinds: tuple[tuple[str, Hashable], ...] = ()  # of the values that replace defaults which have no type
    clamped: frozenset[Site] = frozenset()  # where NumPy's rules for bounds outside an array are spelled out
    wide: bool = False  # whether all indices have 64 bits
    large: bool = False  # whether products of symbolic size may take residues


@dataclass
class Graph:
    """A private graph, and what a call of it must know."""

    sdfg: dace.SDFG
    specialization: Specialization
    defaults: dict[str, Any]  # also of what the program has captured
    assumptions: list[Assumption]
    sizes: Sizes
    renamed: dict[str, str] = field(default_factory=dict)

    def named(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments, by the graph's names."""
        return {self.renamed.get(name, name): value for name, value in given.items()}

    def needed_for(self, values: Mapping[str, Any]) -> Specialization:
        """The specialization that serves these values of its symbols and scalars."""
        own, values = (
            self.specialization,
            {**values, **{old: values[new] for old, new in self.renamed.items() if new in values}},
        )
        if sites := broken_sites(self.assumptions, values):
            return dataclasses.replace(own, clamped=own.clamped | sites)
        return dataclasses.replace(own, wide=own.wide or self.sizes.need_64_bits(values))


class Source:
    def __init__(self, source: Any, example: Any = None, symbols: Any = None) -> None:
        if not isinstance(source, dace.SDFG | DaceProgram):
            raise MmaError(
                f"compile takes a dace.program or an SDFG, not a {type(source).__name__}: decorate the function."
            )
        if isinstance(source, dace.SDFG) and example is not None:
            raise MmaError(f"{source.name} is an SDFG, whose arguments have their types: drop `example`.")
        if not isinstance(example, tuple | list | Mapping | None):
            raise MmaError(
                f"example is a {type(example).__name__}: pass a call's arguments as a tuple or a dictionary."
            )
        self.name, self._symbols = source.name, symbols
        self._source = copy.deepcopy(source) if isinstance(source, dace.SDFG) else Program.like(source)
        self._names = list(source.arg_names if isinstance(source, dace.SDFG) else source.argnames)
        self._defaults: dict[str, Any] = dict(getattr(source, "default_args", {}))
        self.example = self._by_name((), example) if isinstance(example, Mapping) else self._by_name(example or (), {})
        self._fixed: dict[str, Any] = {
            name: (self._defaults | self.example).get(name) for name in getattr(source, "constant_args", ())
        }
        self._untyped = {name for name in self._defaults.keys() - self._fixed.keys() if not self._stays_open(name)}

    def arguments(
        self, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Specialization]:
        """A call's arguments by name, and the first specialization that may serve them."""
        given = self._by_name(positional, keywords)
        for name in given.keys() & self._fixed.keys():
            if not np.array_equal(value := given.pop(name), self._fixed[name]):
                raise MmaError(
                    f"{name} is {value!r}, but it was fixed at {self._fixed[name]!r}: compile for that value."
                )
        kinds = [(name, self._kind(name, given[name])) for name in sorted(given.keys() & self._untyped)]
        return given, Specialization(
            tuple((name, kind) for name, kind in kinds if kind != self._kind(name, self._defaults[name]))
        )

    def graph(self, wanted: Specialization | None = None, given: Mapping[str, Any] | None = None) -> Graph:
        """By default the example's. It has whatever else its constants need."""
        if wanted is None:
            given, wanted = self.arguments((), self.example)
        while True:
            graph = self._graph(wanted, {name: (given or {})[name] for name, _ in wanted.kinds})
            needed = graph.needed_for(graph.sdfg.constants | {ZERO.name: 0})
            needed = dataclasses.replace(needed, clamped=needed.clamped | always_wrapping(graph.assumptions))
            if needed == wanted:
                return graph
            wanted = needed

    def _graph(self, wanted: Specialization, values: dict[str, Any]) -> Graph:
        if isinstance(self._source, dace.SDFG):
            sdfg, defaults, assumptions = copy.deepcopy(self._source), dict[str, Any](), list[Assumption]()
        else:
            sdfg, defaults, assumptions = self._parsed(wanted, values)
        if ZERO.name in sdfg.free_symbols:
            defaults[ZERO.name] = 0
        if self._symbols is not None:
            fix_symbols(sdfg, self._symbols)
        sizes, renamed = Sizes.of(sdfg), rename_reserved(sdfg)
        if wanted.wide:
            wide = widen_symbols(sdfg)
            renamed = wide | {old: wide.get(new, new) for old, new in renamed.items()}
        defaults = {renamed.get(name, name): value for name, value in defaults.items()}
        return Graph(sdfg, wanted, defaults, assumptions, sizes, renamed)

    def _parsed(
        self, wanted: Specialization, values: dict[str, Any]
    ) -> tuple[dace.SDFG, dict[str, Any], list[Assumption]]:
        constants = {name: value for name, value in values.items() if _is_constant(value) and not self._has_type(name)}
        constants |= {name: None for name, value in values.items() if value is None}
        program = self._source.with_defaults(self._defaults | constants)
        named = {name: value for name, value in self.example.items() if name not in self._untyped}
        named |= {name: value for name, value in self._defaults.items() if name not in self._untyped | named.keys()}
        named |= {name: value for name, value in values.items() if name not in constants}
        sdfg, assumptions = parse(program, (), {name: _parsable(one) for name, one in named.items()}, wanted.clamped)
        captured = program.__sdfg_closure__()
        captured |= {name: captured[known] for name, known in sdfg.callback_mapping.items()}
        return copy.deepcopy(sdfg), program.default_args | captured, assumptions

    def _by_name(self, positional: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        if len(positional) > len(names := self._names):
            raise MmaError(f"{self.name} takes {len(names)} arguments by position, not {len(positional)}: {names}.")
        given = dict(zip(names, positional, strict=False))
        if twice := given.keys() & keywords.keys():
            raise MmaError(f"Argument {min(twice)} is given by position and by name: drop one.")
        return given | dict(keywords)

    def _has_type(self, name: str) -> bool:
        return self._source.signature.parameters[name].annotation is not inspect.Parameter.empty

    def _stays_open(self, name: str) -> bool:
        """Whether a parameter with a default is one of the graph's. DaCe would make a constant of each."""
        return self._defaults[name] is not None and self._has_type(name)

    def _kind(self, name: str, value: Any) -> Hashable:
        """All that the graph depends on."""
        if value is self._defaults[name] and not _is_constant(value):
            return "the default"
        if value is not None and self._has_type(name):
            return "given"
        if _is_constant(value):
            return type(value).__name__, repr(value)
        return str(dace.data.create_datadescriptor(value).dtype), tuple(value.shape)


def _parsable(example: Any) -> Any:
    """DaCe has no array whose size is a literal zero."""
    if isinstance(example, dace.data.Data) or 0 not in getattr(example, "shape", ()):
        return example
    desc = dace.data.create_datadescriptor(example)
    return dace.data.Array(desc.dtype, [side or dace.symbol("mma_empty") for side in desc.shape], storage=desc.storage)


def _is_constant(value: Any) -> bool:
    return isinstance(value, np.generic) or not hasattr(value, "shape")
