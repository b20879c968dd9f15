"""The blocks at the ends of what is fused: a prologue's values become an operand, and an epilogue's become strips."""

import collections

import dace
import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import LANE, VALUE
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits, unrolled
from sdfg_mma.nodes.addressing import POSITION, MatrixBlock, declare_position
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.fragment_memory import split_into_plane
from sdfg_mma.nodes.fragments import FragmentBlock
from sdfg_mma.nodes.reductions import kind_property, kind_tag
from sdfg_mma.product.elementwise import STRIP


@properties.make_properties
class FragmentPrepare(FragmentBlock):
    """_result = _fragments as FragmentLoad would give them from memory: converted or split, and zero beyond an edge."""

    reads = ("_fragments",)
    writes = ("_result",)

    plane = properties.Property(dtype=int, default=None, allow_none=True, desc="Which bfloat16 term of each value")
    component = properties.Property(dtype=int, default=None, allow_none=True, desc="Real (0) or imaginary (1) parts")
    extents = properties.ShapeProperty(default=(), desc="The rows and the columns that lie inside, unless all do")

    def takes_any_type(self, connector: str) -> bool:
        return connector == "_fragments"

    def check(self, site: Site) -> None:
        super().check(site)
        grids = {self.fragments(site, connector).grid for connector in ("_fragments", "_result")}
        site.require(len(grids) == 1, f"its operands have the shapes {grids} in fragments; they must be equal")
        if self.plane is not None:
            site.require_type("_result", dace.bfloat16)

    def lower(self, site: Site) -> str:
        source, result = (self.fragments(site, connector) for connector in ("_fragments", "_result"))
        element = source.element("_fragments", VALUE)
        if self.extents:
            inside = " && ".join(f"{at} < {in_64_bits(n)}" for at, n in zip(POSITION, self.extents, strict=True))
            element = f"({inside} ? {element} : sdfg_mma::zero<{source.dtype.ctype}>())"
        if self.component is not None:
            element = f"sdfg_mma::component({element}, {self.component})"
        position = declare_position(*self.layout(result).position(LANE, VALUE))
        if self.plane is not None:
            return "\n".join([self.declare_lane(), split_into_plane(result, "_result", self.plane, position, element)])
        converted = f"{result.element('_result', VALUE)} = sdfg_mma::convert<{result.dtype.ctype}>({element});"
        return "\n".join([self.declare_lane(), unrolled(VALUE, result.values, position, converted)])


@properties.make_properties
class StripReduction(FragmentBlock, MatrixBlock):
    """_matrix = _fragments, with each STRIP neighbours along an axis combined into one. Whole warps take part."""

    reads = ("_fragments",)
    writes = ("_matrix",)
    ordered = True

    kind = kind_property()
    axis = properties.Property(dtype=int, default=1, desc="0 to combine rows, 1 to combine columns")
    count = properties.SymbolicProperty(default=STRIP, desc="How many of those lie inside")

    def takes_any_type(self, connector: str) -> bool:
        return True

    def role_at(self, connector: str) -> str | None:
        return "Y" if connector == "_fragments" else None

    def check(self, site: Site) -> None:
        super().check(site)
        fragments = self.fragments(site, "_fragments")
        site.require_storage("_matrix", Storage.GPU_Global)
        site.require_type("_matrix", fragments.dtype)
        is_whole = fragments.shape[self.axis] % STRIP == 0 and self.record.y.copies == 1
        site.require(
            is_whole, f"its fragments have the shape {fragments.shape}; they must hold whole strips of {STRIP}"
        )
        rows, columns = in_strips(fragments.shape, self.axis)
        self.check_window(site, (int(rows), int(columns)))

    def lower(self, site: Site) -> str:
        fragments, memory = self.fragments(site, "_fragments"), self.addressing(site)
        layout, axis, tag = self.layout(fragments), self.axis, kind_tag(self.kind)
        bits = (1 << shift for shift in range(layout.threads.bit_length() - 1))
        lanes = sum(bit for bit in bits if 0 < layout.position(bit, 0)[axis] < STRIP)
        strips = collections.defaultdict(list)
        for value in range(layout.values):
            strips[in_strips(layout.position(0, value), axis)].append(value)

        neutral = f"sdfg_mma::neutral<{tag}, {fragments.dtype.ctype}>()"
        lines = [self.declare_lane(), memory.declare(), self.declare_extents(memory.matrix)]
        lines.append(f"const int _count = {in_32_bits(self.count)};")
        for values in strips.values():
            lines += ["{", f"auto _part = {neutral};"]
            for value in values:
                combined = f"sdfg_mma::combine<{tag}>(_part, {fragments.element('_fragments', value)})"
                lines.append(f"if (int({in_32_bits(layout.position(LANE, value)[axis])}) < _count) _part = {combined};")
            lines.append(f"_part = sdfg_mma::over_lanes<{tag}>(_part, {lanes});")
            lines.append(declare_position(*in_strips(layout.position(LANE, values[0]), axis)))
            lines += [f"if (!(_lane & {lanes})) {self.masked(f'{memory.element} = _part;')}", "}"]
        return "\n".join(lines)


def in_strips(pair: tuple[sympy.Expr | int, ...], axis: int) -> tuple[sympy.Expr, sympy.Expr]:
    """A position or a shape, counted in strips along one axis."""
    row, column = (sympy.sympify(n) // STRIP if side == axis else sympy.sympify(n) for side, n in enumerate(pair))
    return row, column
