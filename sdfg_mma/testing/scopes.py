"""What each name in a graph refers to."""

from collections.abc import Collection, Mapping

import dace
from dace import nodes
from dace.sdfg.state import LoopRegion

from sdfg_mma.testing.outline import Name, Phrase, Text


class Scope:
    """Names that a map, a loop or a piece of code binds, in front of those around it."""

    def __init__(self, graph: "GraphScope", bound: Mapping[str, Text]) -> None:
        self.graph, self.bound = graph, bound

    def __getitem__(self, name: str) -> Text:
        root, dot, member = name.partition(".")
        found = self.bound[root] if root in self.bound else self.graph.look_up(root)
        return Phrase(found, dot, member) if dot else found

    def binding(self, names: Mapping[str, Text]) -> "Scope":
        return Scope(self.graph, {**self.bound, **names})

    def with_parameters(self, names: list[str]) -> "Scope":
        """One that sizes a container is known to the whole graph."""
        return self.binding({name: Name("i", name) for name in names if name not in self.graph.sizing_parameters})

    def with_loop_variable(self, name: str) -> "Scope":
        if name in self.bound:
            return self
        self.graph.loop_variables.append(variable := Name("i", name))
        return self.binding({name: variable})


class GraphScope:
    """The containers and symbols of one SDFG.

    The outermost graph's arguments keep their names. A nested graph's take the names that they have outside.
    """

    def __init__(
        self,
        sdfg: dace.SDFG,
        outer: Scope | None = None,
        passed: Mapping[str, str] | None = None,
        mapped: Collection[str] = (),
    ) -> None:
        """`passed` has the outer names of what is handed in as it is, and `mapped` all symbols that get a value."""
        self.sdfg, self.outer, self._mapped = sdfg, outer, mapped
        self.used: dict[str, Text] = {}
        self.loop_variables: list[Name] = []
        sizes = {str(symbol) for desc in sdfg.arrays.values() if desc.transient for symbol in desc.free_symbols}
        self.sizing_parameters = sizes & _map_parameters(sdfg)
        self._variables = _assigned_symbols(sdfg) | self.sizing_parameters
        self.passed = {inner: name for inner, name in (passed or {}).items() if inner not in self._variables}
        if outer is None and self._variables:
            self._variables -= {*sdfg.arg_names, *sdfg.used_symbols(all_symbols=False)}

    def look_up(self, name: str) -> Text:
        if name not in self.used:
            self.used[name] = self._meaning(name)
        return self.used[name]

    def merge_escaping_loop_variables(self) -> None:
        """A variable that is also used outside its loops is one variable for all of them."""
        for variable in self.loop_variables:
            if isinstance(shared := self.used.get(variable.spelling), Name | str):
                variable.same_as = shared

    def _meaning(self, name: str) -> Text:
        sdfg = self.sdfg
        if self.outer is None:
            if name in sdfg.arrays:
                return Name("t", name) if sdfg.arrays[name].transient else name
            return Name("s", name) if name in self._variables else name
        if name in self.passed:
            return self.outer[self.passed[name]]
        if name in sdfg.arrays or name in sdfg.constants_prop:
            return Name("t", name)
        if name in self._variables or name in self._mapped:
            return Name("s", name)
        return self.outer.graph.look_up(name) if name in sdfg.constants else name


def _assigned_symbols(sdfg: dace.SDFG) -> set[str]:
    loops = (region for region in sdfg.all_control_flow_regions() if isinstance(region, LoopRegion))
    on_edges = {name for edge in sdfg.all_interstate_edges() for name in edge.data.assignments}
    return on_edges | {loop.loop_variable for loop in loops if loop.loop_variable}


def _map_parameters(sdfg: dace.SDFG) -> set[str]:
    entries = (node for state in sdfg.states() for node in state.nodes() if isinstance(node, nodes.MapEntry))
    return {name for entry in entries for name in entry.map.params}
