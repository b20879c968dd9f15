"""Blocks that may read an operand through its form, and the C++ that gives its value at (_row, _column)."""

import dataclasses

from dace import properties

from sdfg_mma.codegen.printing import in_32_bits, in_64_bits
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes.addressing import COLUMN, ROW, Addressing, MatrixBlock
from sdfg_mma.nodes.block import Site
from sdfg_mma.product.forms import Formed, Triangle, form_from_json
from sdfg_mma.product.matrix import Matrix


class FormedAddressing(Addressing):
    matrix: Formed

    def declare(self) -> str:
        top, left = map(in_32_bits, self.matrix.corner)
        return f"{super().declare()}\nconst int _top = {top}, _left = {left};"

    @property
    def element(self) -> str:
        form, strides = self.matrix.form, ", ".join(map(in_64_bits, self.matrix.strides))
        arguments = f"{self.connector}_corner, {strides}, _top + {ROW}, _left + {COLUMN}"
        if isinstance(form, Triangle):
            flags = ", ".join(str(int(flag)) for flag in dataclasses.astuple(form))
            return f"sdfg_mma::triangle_element<{flags}>({arguments})"
        if form.paired_axis is None:
            return f"sdfg_mma::nibble<{form.axis}, {int(form.signed)}>({arguments})"
        depth = in_32_bits(self.matrix.extents[form.paired_axis])
        return f"sdfg_mma::nibble_pair<{form.axis}, {form.paired_axis}>({arguments}, {depth})"


@properties.make_properties
class FormedRead(MatrixBlock):
    """With a form, _matrix is the whole stored operand, and the window starts at `corner`."""

    form = properties.Property(dtype=str, default="", desc="How values follow from the stored elements, as JSON")
    corner = properties.ShapeProperty(default=(), desc="Where the window starts, if there is a form")
    extents = properties.ShapeProperty(default=(), desc="The operand's own rows and columns, if there is a form")

    def matrix(self, site: Site) -> Matrix:
        stored = super().matrix(site)
        if not self.form:
            return stored
        (top, left), (rows, columns) = map(exact, self.corner), map(exact, self.extents)
        whole = Formed.over(stored, form_from_json(self.form), (rows, columns))
        return whole.window((top, left), (whole.shape[0] - top, whole.shape[1] - left))

    def check_window(self, site: Site, shape: tuple[int, int]) -> None:
        if self.form:
            site.require(len(self.corner) == len(self.extents) == 2, "it has a form; give it a corner and extents")
        else:
            super().check_window(site, shape)

    def addressing(self, site: Site) -> Addressing:
        return (FormedAddressing if self.form else Addressing)("_matrix", self.matrix(site))
