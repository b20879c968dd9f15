"""Work on the rows of accumulators, and accumulators as the next product's operand.

Row values have the layout of `on_rows`: each thread holds one for each of its rows, from the top.
"""

import functools

import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import COLUMNS, LANE, ROWS, FragmentLayout
from sdfg_mma.arch.instructions import WARP, instruction_named
from sdfg_mma.codegen.labels import text_property
from sdfg_mma.codegen.printing import in_32_bits
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.fragments import FragmentBlock, Fragments
from sdfg_mma.nodes.reductions import kind_property, kind_tag

_QUAD = 4  # lanes that share a row
_ALL_LANES = "0xffffffff"


@functools.cache
def _positions(layout: FragmentLayout, lane: int) -> list[tuple[int, int]]:
    return [(int(row), int(column)) for row, column in (layout.position(lane, n) for n in range(layout.values))]


@functools.cache
def _grid_positions(layout: FragmentLayout, grid: tuple[int, int], lane: int) -> list[tuple[int, int]]:
    (down, across), (rows, columns), own = grid, layout.shape, _positions(layout, lane)
    return [(rows * i + row, columns * j + column) for i in range(down) for j in range(across) for row, column in own]


def positions_in(fragments: Fragments, lane: int = 0) -> list[tuple[int, int]]:
    """Of each of a lane's values."""
    return _grid_positions(fragments.instruction.layout(fragments.role), fragments.grid, lane)


def _within(count: sympy.Expr | None, fragments: Fragments, value: int) -> str:
    """The test that a value lies in the first `count` columns; empty if all do."""
    first = fragments.instruction.layout(fragments.role).position(LANE, 0)[COLUMNS]
    shift = positions_in(fragments)[value][COLUMNS]
    return "" if count is None else f"{shift} < int{in_32_bits(count)} - int{in_32_bits(first)}"


@properties.make_properties
class _RowBlock(FragmentBlock):
    reads = ("_fragments", "_rows")
    writes = ("_result",)

    def role_at(self, connector: str) -> str | None:
        return None if connector == "_rows" else "Y"

    def takes_any_type(self, connector: str) -> bool:
        return True

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_rows", Storage.Register)
        rows = len(self._by_row(site))
        site.require(site.desc("_rows").total_size == rows, f"_rows must have {rows} values, one for each row")

    def _by_row(self, site: Site) -> list[list[int]]:
        """The numbers of a thread's values."""
        places = positions_in(self.fragments(site, "_fragments"))
        rows = sorted({place[ROWS] for place in places})
        return [[value for value, place in enumerate(places) if place[ROWS] == row] for row in rows]


@properties.make_properties
class RowReduction(_RowBlock):
    """_result = _rows, combined with each row of _fragments. Both are row values."""

    ordered = True
    kind = kind_property()
    count = properties.SymbolicProperty(default=None, allow_none=True, desc="The columns that count, unless all do")
    across_lanes = properties.Property(dtype=bool, default=True, desc="If not, each lane keeps its own part")

    def role_at(self, connector: str) -> str | None:
        return "Y" if connector == "_fragments" else None

    def lower(self, site: Site) -> str:
        fragments, combine = self.fragments(site, "_fragments"), f"sdfg_mma::combine_in_row<{kind_tag(self.kind)}>"
        lines, ctype = [self.declare_lane()] * (self.count is not None), site.desc("_rows").dtype.ctype
        for row, values in enumerate(self._by_row(site)):
            lines += ["{", f"auto _part = _rows[{row}];"]
            for value in values:
                element = f"sdfg_mma::convert<{ctype}>({fragments.element('_fragments', value)})"
                inside = _within(self.count, fragments, value)
                lines.append(f"{inside and f'if ({inside}) '}_part = {combine}(_part, {element});")
            lines += [f"_part = {combine}(_part, sdfg_mma::exchange(_part, {n}));" for n in (1, 2) * self.across_lanes]
            lines += [f"_result[{row}] = _part;", "}"]
        return "\n".join(lines)


@properties.make_properties
class RowScale(_RowBlock):
    """_result = _fragments, each row times its value in _rows."""

    def lower(self, site: Site) -> str:
        source, result = self.fragments(site, "_fragments"), self.fragments(site, "_result")
        return "\n".join(
            f"{result.element('_result', value)} = {source.element('_fragments', value)} * _rows[{row}];"
            for row, values in enumerate(self._by_row(site))
            for value in values
        )


@properties.make_properties
class RowShift(_RowBlock):
    """_result = _fragments, each row less its value in _rows. That costs nothing where all of a warp's are 0."""

    ordered = True

    def lower(self, site: Site) -> str:
        source, result, rows = self.fragments(site, "_fragments"), self.fragments(site, "_result"), self._by_row(site)
        any_shift = " || ".join(f"_rows[{row}] != 0" for row in range(len(rows)))
        return "\n".join(
            [
                *(f"{result.element('_result', n)} = {source.element('_fragments', n)};" for n in range(source.values)),
                f"if (__builtin_expect(__any_sync({_ALL_LANES}, {any_shift}), 0)) {{",
                *(f"{result.element('_result', n)} -= _rows[{row}];" for row, own in enumerate(rows) for n in own),
                "}",
            ]
        )


@properties.make_properties
class FragmentAsOperand(FragmentBlock):
    """_result = accumulators of another instruction, as fragments of A. Values change lanes only if they must."""

    reads = ("_fragments",)
    writes = ("_result",)
    ordered = True

    source = text_property("The name of the record that lays out _fragments")
    count = properties.SymbolicProperty(default=None, allow_none=True, desc="Columns from this one on become 0")

    def role_at(self, connector: str) -> str | None:
        return "A" if connector == "_result" else None

    def takes_any_type(self, connector: str) -> bool:
        return True

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_fragments", Storage.Register)
        shapes = self._accumulators(site).shape, self.fragments(site, "_result").shape
        site.require(shapes[0] == shapes[1], f"its operands have the shapes {shapes}; they must be equal")

    def lower(self, site: Site) -> str:
        source, result = self._accumulators(site), self.fragments(site, "_result")
        holders = {place: (lane, n) for lane in range(_QUAD) for n, place in enumerate(positions_in(source, lane))}
        wide = "double" if result.dtype.bytes > 4 or source.dtype.bytes > 4 else "float"
        lines = [f"[[maybe_unused]] {self.declare_lane()}", f"{wide} _values[{result.values}];"]

        def held(value: int) -> str:
            element = f"sdfg_mma::convert<{wide}>({source.element('_fragments', value)})"
            inside = _within(self.count, source, value)
            return f"({inside} ? {element} : 0)" if inside else element

        for value in range(result.values):
            lanes, numbers = zip(*(holders[positions_in(result, lane)[value]] for lane in range(_QUAD)), strict=True)
            fetched = {number: held(number) for number in numbers}
            if lanes != tuple(range(_QUAD)):
                holder = f"_lane % {WARP} / {_QUAD} * {_QUAD} + {_by_lane([*map(str, lanes)])}"
                lines += [
                    f"const auto _from_{value}_{n} = __shfl_sync({_ALL_LANES}, {one}, {holder});"
                    for n, one in fetched.items()
                ]
                fetched = {number: f"_from_{value}_{number}" for number in numbers}
            lines.append(f"_values[{value}] = {_by_lane([fetched[number] for number in numbers])};")
        ctype = result.dtype.ctype
        if result.dtype.bytes == 2:
            pairs = ((n, f"sdfg_mma::convert_pair<{ctype}>(_values + {n})") for n in range(0, result.values, 2))
            lines += [
                f"sdfg_mma::unpack(sdfg_mma::pack({pair}), &{result.element('_result', n)});" for n, pair in pairs
            ]
        else:
            lines += [f"{result.element('_result', n)} = _values[{n}];" for n in range(result.values)]
        return "\n".join(lines)

    def _accumulators(self, site: Site) -> Fragments:
        own = self.fragments(site, "_fragments")
        return Fragments(own.name, own.desc, own.start, own.grid, instruction_named(self.source), "Y")


def _by_lane(options: list[str]) -> str:
    """One for each lane of a quad."""
    if len(set(options)) == 1:
        return options[0]
    return "(" + "".join(f"_lane % {_QUAD} == {n} ? {one} : " for n, one in enumerate(options[:-1])) + f"{options[-1]})"
