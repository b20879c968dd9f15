"""The blocks of a kernel without a product: it moves tiles of flattened tensors, and reduces them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import dace
import sympy
from dace import data

from sdfg_mma.arch.fragment_layout import COLUMNS, ROWS
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import ReductionStart, ReductionStep, RunLoad, RunStore, TeamReduction
from sdfg_mma.nodes.fragments import REGISTERS
from sdfg_mma.product.matrix import Pair, coalesced

Modes = Sequence[tuple[Extent, Extent]]  # an extent and a stride for each index, the slowest first


class Registers(NamedTuple):
    name: str
    desc: data.Data

    @property
    def memlet(self) -> dace.Memlet:
        return dace.Memlet.from_array(self.name, self.desc)


class Flat(NamedTuple):
    """A tensor as rows and columns."""

    memlet: dace.Memlet
    start: Extent
    rows: Modes
    columns: Modes


class RunBuilder(KernelBuilder):
    def registers(self, name: str, dtype: dace.typeclass, shape: tuple[int, int]) -> Registers:
        return Registers(*self.transient(name, data.Array(dtype, shape, storage=REGISTERS)))

    def load_tile(self, values: Registers, tensor: Flat, origin: Pair) -> None:
        self.append(RunLoad("load", **_placed(tensor, values, origin)), _tensor=tensor, _values=values)

    def store_tile(self, tensor: Flat, values: Registers, origin: Pair) -> None:
        self.append(RunStore("store", **_placed(tensor, values, origin)), _values=values, _tensor=tensor)

    def start_reduction(self, kind: str, accumulators: Registers) -> None:
        self.append(ReductionStart(f"start_{kind}", kind=kind), _result=accumulators)

    def accumulate(self, kind: str, accumulators: Registers, values: Registers, count: Extent) -> None:
        block = ReductionStep(kind, kind=kind, count=count)
        self.append(block, _accumulators=accumulators, _values=values, _result=accumulators)

    def reduce_in_team(
        self, kind: str, accumulators: Registers, result: Registers, scratch: Registers, members: Extent
    ) -> None:
        block = TeamReduction(f"{kind}_of_team", kind=kind, members=members)
        self.append(block, _accumulators=accumulators, _result=result, _scratch=scratch)


def _placed(tensor: Flat, values: Registers, origin: Pair) -> dict[str, Any]:
    rows, columns = _coalesced(tensor.rows), _coalesced(tensor.columns)
    is_crosswise = values.desc.shape[ROWS] > 1 and rows[-1] == 1 != columns[-1]
    along = ROWS if is_crosswise else COLUMNS
    return {"start": tensor.start, "rows": rows, "columns": columns, "origin": origin, "along": along}


def _coalesced(modes: Modes) -> tuple[Extent, ...]:
    return tuple(size for mode in coalesced(modes) for size in mode) or (sympy.S.One, sympy.S.Zero)
