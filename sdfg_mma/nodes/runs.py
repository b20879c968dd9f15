"""Moving a thread's tile of a tensor whose indices are flattened into rows and columns."""

import itertools
from typing import ClassVar

from dace import properties

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.codegen.printing import in_64_bits, unrolled
from sdfg_mma.nodes.block import Block, Site, Storage


@properties.make_properties
class _RunTransfer(Block):
    statement: ClassVar[str]

    start = properties.SymbolicProperty(default=0, desc="Elements from the container's first to the tensor's")
    rows = properties.ShapeProperty(default=(1, 0), desc="The extent and the stride of each index, the slowest first")
    columns = properties.ShapeProperty(default=(1, 0), desc="The same of the columns")
    origin = properties.ShapeProperty(default=(0, 0), desc="The tile's first row and column, which lie inside")
    along = properties.Property(dtype=int, default=COLUMNS, desc="The axis along which elements may move in vectors")

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_tensor", Storage.GPU_Global)
        site.require_storage("_values", Storage.Register)
        site.require_type("_values", site.desc("_tensor").dtype)
        site.require(len(site.desc("_values").shape) == 2, "_values must have a tile's rows and columns")

    def lower(self, site: Site) -> str:
        tile, along, across = site.desc("_values"), self.along, 1 - self.along
        move = self.statement.format(
            form=f"<{tile.shape[along]}, {tile.strides[along]}>",
            values=f"_values + _line * {tile.strides[across]}",
            line=f"_tensor + {in_64_bits(self.start)} + _across.offset",
        )
        cursors = f"const auto _along = {self._cursor(along)};\nauto _across = {self._cursor(across)};"
        lines = unrolled("_line", tile.shape[across], move, "_inside = _across.advance();")
        return "\n".join([cursors, "[[maybe_unused]] bool _inside = true;", lines])

    def _cursor(self, axis: int) -> str:
        sizes = list(map(in_64_bits, (self.rows, self.columns)[axis]))
        modes = itertools.starmap("sdfg_mma::Mode{{{}, {}}}".format, zip(sizes[::2], sizes[1::2], strict=True))
        return f"sdfg_mma::cursor({in_64_bits(self.origin[axis])}, {', '.join(modes)})"


@properties.make_properties
class RunLoad(_RunTransfer):
    """_values = a tile of _tensor. Beyond the last row and the last column, those repeat."""

    reads = ("_tensor",)
    writes = ("_values",)
    statement = "sdfg_mma::load_run{form}({values}, {line}, _along);"


@properties.make_properties
class RunStore(_RunTransfer):
    """A tile of _tensor = _values, as far as it lies inside."""

    reads = ("_values",)
    writes = ("_tensor",)
    statement = "if (_inside) sdfg_mma::store_run{form}({line}, {values}, _along);"
