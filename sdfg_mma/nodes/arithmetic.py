"""Work on fragments that stays within registers."""

import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import VALUE
from sdfg_mma.codegen.printing import factor, unrolled
from sdfg_mma.nodes.block import Site
from sdfg_mma.nodes.fragments import FragmentBlock


@properties.make_properties
class _Elementwise(FragmentBlock):
    writes = ("_result",)
    on_any_role = False  # of a record without tensor cores, whose operands have the type of its sums

    def formula(self, *operands: str) -> str:
        raise NotImplementedError

    def check(self, site: Site) -> None:
        fits = self.operand == "Y" or (self.on_any_role and not self.record.tensor_cores)
        site.require(fits, f"its operand role is {self.operand!r}; it works on accumulators, role Y")
        super().check(site)
        grids = [self.fragments(site, connector).grid for connector in (*self.reads, *self.writes)]
        site.require(len(set(grids)) == 1, f"its operands have the shapes {grids} in fragments; they must be equal")

    def lower(self, site: Site) -> str:
        result = self.fragments(site, "_result")
        operands = [self.fragments(site, connector).element(connector, VALUE) for connector in self.reads]
        return unrolled(VALUE, result.values, f"{result.element('_result', VALUE)} = {self.formula(*operands)};")

    def _constant(self, value: sympy.Expr) -> str:
        return factor(value, self.record.accumulator_type)


@properties.make_properties
class FragmentFill(_Elementwise):
    """_result = value"""

    value = properties.SymbolicProperty(default=0, desc="What every element becomes")

    def formula(self, *operands: str) -> str:
        return self._constant(self.value)


@properties.make_properties
class FragmentScale(_Elementwise):
    """_result = factor * _fragments"""

    reads = ("_fragments",)
    on_any_role = True
    factor = properties.SymbolicProperty(default=1, desc="What every element is multiplied by")

    def formula(self, *operands: str) -> str:
        return f"sdfg_mma::multiply({self._constant(self.factor)}, {operands[0]})"


@properties.make_properties
class FragmentAdd(_Elementwise):
    """_result = _left + _right"""

    reads = ("_left", "_right")

    component = properties.Property(
        dtype=int, default=None, allow_none=True, desc="A real _right is added to the real (0) or imaginary (1) parts"
    )

    def takes_any_type(self, connector: str) -> bool:
        return connector == "_right" and self.component is not None

    def formula(self, *operands: str) -> str:
        function = "add" if self.component is None else f"add_to_component<{self.component}>"
        return f"sdfg_mma::{function}({', '.join(operands)})"


@properties.make_properties
class FragmentConvert(_Elementwise):
    """_result = _fragments, rounded to nearest in the type of _result."""

    reads = ("_fragments",)

    def takes_any_type(self, connector: str) -> bool:
        return True

    def formula(self, *operands: str) -> str:
        return f"sdfg_mma::convert<std::remove_reference_t<decltype(*_result)>>({operands[0]})"


@properties.make_properties
class FragmentLaneSum(_Elementwise):
    """_result = the sum of _fragments over the lanes that hold the same element, in a fixed order."""

    reads = ("_fragments",)
    ordered = True

    def formula(self, *operands: str) -> str:
        return operands[0]

    def lower(self, site: Site) -> str:
        result = self.fragments(site, "_result")
        own = result.element("_result", VALUE)
        steps = [f"{own} = sdfg_mma::add({own}, sdfg_mma::exchange({own}, {bit}));" for bit in self.record.y.copy_bits]
        return "\n".join([super().lower(site), unrolled(VALUE, result.values, *steps)])


@properties.make_properties
class FragmentDoubt(FragmentBlock):
    """_result = whether this thread holds a sum that may be wrong: not finite, huge or tiny."""

    reads = ("_fragments",)
    writes = ("_result",)

    scale_a = properties.SymbolicProperty(default=1, desc="A factor of A that the sums have yet to get")
    scale_b = properties.SymbolicProperty(default=1, desc="The same of B")

    def role_at(self, connector: str) -> str | None:
        return "Y" if connector == "_fragments" else None

    def lower(self, site: Site) -> str:
        sums = self.fragments(site, "_fragments")
        own, dtype = sums.element("_fragments", VALUE), sums.desc.dtype
        lines = ["_result = 0;", unrolled(VALUE, sums.values, f"_result |= sdfg_mma::is_doubtful({own});")]
        if (self.scale_a, self.scale_b) != (1, 1):
            a, b, both = (factor(one, dtype) for one in (self.scale_a, self.scale_b, self.scale_a * self.scale_b))
            vanishes = f"sdfg_mma::is_zero({both}) && !sdfg_mma::is_zero({a}) && !sdfg_mma::is_zero({b})"
            zeros = unrolled(VALUE, sums.values, f"_result |= sdfg_mma::is_zero({own});")
            lines += [
                f"_result |= sdfg_mma::is_doubtful({both}) || ({vanishes});",
                f"if (sdfg_mma::is_huge({both})) {{",
                zeros,
                "}",
            ]
        return "\n".join(lines)


@properties.make_properties
class FragmentTranspose(FragmentBlock):
    """_result = one fragment, transposed. Its layout is the other's transpose, so no value changes its thread."""

    reads = ("_fragments",)
    writes = ("_result",)

    def role_at(self, connector: str) -> str | None:
        return self.operand if connector == "_result" else None

    def check(self, site: Site) -> None:
        super().check(site)
        source, result = (self.fragments(site, connector) for connector in ("_fragments", "_result"))
        site.require(source.grid == result.grid == (1, 1), "it takes one fragment at a time")
        for writer, role in self.writers(site, source.name):
            is_transpose = role and writer.record.layout(role).transposed() == self.record.layout(self.operand)
            site.require(is_transpose, f"the layout of {source.name} must be the transpose of its own")

    def lower(self, site: Site) -> str:
        source, result = (self.fragments(site, connector) for connector in ("_fragments", "_result"))
        return unrolled(
            VALUE, result.values, f"{result.element('_result', VALUE)} = {source.element('_fragments', VALUE)};"
        )
