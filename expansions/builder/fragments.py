"""The blocks that work on fragments. Fragments know their instruction, so a kernel may mix several."""

from typing import Any

import dace
import sympy
from dace import data

from sdfg_mma.arch.gpus import STMATRIX, GpuArch
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.arch.terms import Flags
from sdfg_mma.arch.types import is_complex
from sdfg_mma.expansions.builder.graph import GraphBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import (
    FragmentAdd,
    FragmentAsOperand,
    FragmentConvert,
    FragmentDoubt,
    FragmentFill,
    FragmentLaneSum,
    FragmentLoad,
    FragmentMma,
    FragmentPrepare,
    FragmentReceive,
    FragmentScale,
    FragmentSend,
    FragmentStore,
    FragmentTranspose,
    RowReduction,
    RowScale,
    RowShift,
    StripReduction,
)
from sdfg_mma.nodes.block import Site
from sdfg_mma.nodes.fragments import REGISTERS, Fragments
from sdfg_mma.product.matrix import Matrix


class FragmentBlocks(GraphBuilder):
    arch: GpuArch

    def fragments(
        self,
        name: str,
        instruction: MmaInstruction,
        role: str,
        grid: tuple[int, int],
        *outer: int,
        dtype: dace.typeclass | None = None,
    ) -> Fragments:
        """New registers. `at` indexes the `outer` dimensions."""
        shape = (*outer, *grid, instruction.layout(role).values)
        desc = data.Array(dtype or instruction.element_type(role), shape, storage=REGISTERS)
        return Fragments(*self.transient(name, desc), (sympy.S.Zero,) * (len(shape) - 1), grid, instruction, role)

    def fragments_like(self, name: str, other: Fragments, dtype: dace.typeclass | None = None) -> Fragments:
        return self.fragments(name, other.instruction, other.role, other.grid, dtype=dtype)

    # ---- arithmetic

    def zero(self, accumulators: Fragments) -> None:
        self.append(FragmentFill("fill_Y", **_of(accumulators)), _result=accumulators)

    def add_into(self, total: Fragments, addend: Fragments, component: int = 0) -> None:
        """`component` tells to which parts of a complex total a real addend goes."""
        block = FragmentAdd("add_Y", component=component if total.dtype != addend.dtype else None, **_of(total))
        self.append(block, _left=total, _right=addend, _result=total)

    def scale(self, label: str, fragments: Fragments, factor: sympy.Expr) -> None:
        if factor != 1:
            self.append(FragmentScale(label, factor=factor, **_of(fragments)), _fragments=fragments, _result=fragments)

    def convert(self, label: str, source: Fragments, result: Fragments) -> None:
        self.append(FragmentConvert(label, **_of(source)), _fragments=source, _result=result)

    def prepare(
        self,
        values: Fragments,
        result: Fragments,
        extents: tuple[Extent, ...],
        *,
        plane: int | None,
        component: int | None,
    ) -> None:
        block = FragmentPrepare(
            f"prepare_{result.role}", extents=extents, plane=plane, component=component, **_of(result)
        )
        self.append(block, _fragments=values, _result=result)

    def transpose(self, source: Fragments, result: Fragments) -> None:
        self.append(FragmentTranspose("transpose", **_of(result)), _fragments=source, _result=result)

    def sum_over_lanes(self, accumulators: Fragments) -> None:
        self.append(FragmentLaneSum("sum_lanes", **_of(accumulators)), _fragments=accumulators, _result=accumulators)

    def is_out_of_range(self, accumulators: Fragments, scales: tuple[sympy.Expr, sympy.Expr]) -> dace.symbol:
        """1 in a thread that holds a sum which is not finite, huge or tiny."""
        block = FragmentDoubt("out_of_range", scale_a=scales[0], scale_b=scales[1], **_of(accumulators))
        return self.result_of(block, _fragments=accumulators)

    def mma(
        self,
        accumulators: Fragments,
        a: Fragments | Matrix,
        b: Fragments | Matrix,
        *,
        k_block: Extent | None = None,
        conjugated: Flags = (False, False),
        negated: bool = False,
        continues: Extent = 1,
        triangle: str = "",
        diagonal: Extent = 0,
    ) -> None:
        """accumulators += a @ b. The rest are FragmentMma's properties."""
        block = FragmentMma("mma", k_block=k_block, negated=negated, continues=continues, **_of(accumulators))
        block.triangle, block.diagonal = triangle, diagonal
        if is_complex(accumulators.instruction.input_type):
            block.conjugate_a, block.conjugate_b = conjugated
        self.append(block, _a=a, _b=b, _accumulators=accumulators, _result=accumulators)

    # ---- rows

    def reduce_rows(
        self,
        kind: str,
        start: Fragments,
        values: Fragments,
        result: Fragments,
        count: Extent | None,
        *,
        across_lanes: bool,
    ) -> None:
        block = RowReduction(f"{kind}_of_rows", kind=kind, count=count, across_lanes=across_lanes, **_of(values))
        self.append(block, _fragments=values, _rows=start, _result=result)

    def scale_rows(self, values: Fragments, factors: Fragments, result: Fragments) -> None:
        self.append(RowScale("scale_rows", **_of(values)), _fragments=values, _rows=factors, _result=result)

    def shift_rows(self, values: Fragments, amounts: Fragments, result: Fragments) -> None:
        self.append(RowShift("shift_rows", **_of(values)), _fragments=values, _rows=amounts, _result=result)

    def as_operand(self, accumulators: Fragments, result: Fragments, count: Extent | None) -> None:
        block = FragmentAsOperand("as_operand", source=accumulators.instruction, count=count, **_of(result))
        self.append(block, _fragments=accumulators, _result=result)

    # ---- memory

    def load(
        self,
        fragments: Fragments,
        window: Matrix,
        *,
        plane: int | None = None,
        component: int | None = None,
        in_vectors: bool = False,
        interleaved: bool = False,
        wide: bool = False,
        as_stored: bool = False,
    ) -> None:
        block = FragmentLoad(f"load_{fragments.role}", plane=plane, component=component, **_of(fragments))
        block.in_vectors, block.interleaved, block.wide = in_vectors, interleaved, wide
        block.as_stored = as_stored
        self._transfer(block, fragments, window)

    def store(
        self,
        label: str,
        fragments: Fragments,
        window: Matrix,
        *,
        in_pairs: bool = False,
        in_vectors: bool = False,
        wide: bool = False,
    ) -> None:
        block = FragmentStore(label, in_pairs=in_pairs, in_vectors=in_vectors, wide=wide, **_of(fragments))
        self._transfer(block, fragments, window)

    def store_strips(self, kind: str, axis: int, fragments: Fragments, window: Matrix, count: Extent) -> None:
        block = StripReduction(f"{kind}_of_strips", kind=kind, axis=axis, count=count, **_of(fragments))
        self.append(block, _fragments=fragments, _matrix=window)

    def send(self, fragments: Fragments, inbox: dace.Memlet, receiver: Extent) -> None:
        self.append(FragmentSend("send_Y", receiver=receiver, **_of(fragments)), _fragments=fragments, _inbox=inbox)

    def take_from(self, inbox: dace.Memlet, fragments: Fragments) -> None:
        self.append(FragmentReceive("receive_Y", **_of(fragments)), _inbox=inbox, _fragments=fragments)

    def _transfer(self, block: FragmentLoad | FragmentStore, fragments: Fragments, window: Matrix) -> None:
        """Writes the path into the block, where a snapshot shows it."""
        self.append(block, _matrix=window, _fragments=fragments)
        block.path = block.fastest_path(Site(block, self._last), has_stmatrix=STMATRIX in self.arch.features)


def _of(fragments: Fragments) -> dict[str, Any]:
    return {"instruction": fragments.instruction, "operand": fragments.role}
