"""Elementwise steps and reductions over one space of indices: the work of a kernel between the products."""

import dataclasses
import functools
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.arch.types import is_integer
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.product.elementwise import Elementwise, Reduction
from sdfg_mma.product.tensor import Parts, Tensor


@dataclass(frozen=True)
class Nest:
    """The program runs for each value of the indices, none of which has an extent of 1.

    All its reductions run over the same indices, and later steps see their results broadcast along those.
    """

    program: Elementwise
    extents: dict[str, sympy.Expr]
    fused: tuple[str, ...]  # the statements that it is made of
    debuginfo: dace.DebugInfo | None = None

    @property
    def label(self) -> str:
        reductions = self.program.reductions
        return reductions[-1].code if reductions else self.fused[-1]

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.loads]

    @property
    def results(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.stores]

    @functools.cached_property
    def reduced(self) -> frozenset[str]:
        return frozenset(index for step in self.program.reductions for index in step.over)

    @property
    def kept(self) -> frozenset[str]:
        return frozenset(self.extents) - self.reduced

    @functools.cached_property
    def varying(self) -> dict[int, frozenset[str]]:
        """The indices along which each value changes."""
        found = {value: frozenset(tensor.own_indices) for value, tensor in self.program.loads}
        for step in self.program.steps:
            own = frozenset(step.counted_indices).union(*(found[value] for value in step.inputs.values()))
            found |= dict.fromkeys(step.outputs.values(), self.kept if isinstance(step, Reduction) else own)
        return found

    @functools.cached_property
    def stages(self) -> dict[int, int]:
        """How many reductions each value has to wait for, one after the other."""
        found = {value: 0 for value, _ in self.program.loads}
        for step in self.program.steps:
            stage = max((found[value] for value in step.inputs.values()), default=0) + isinstance(step, Reduction)
            found |= dict.fromkeys(step.outputs.values(), stage)
        return found

    @property
    def rounding_types(self) -> list[dace.typeclass]:
        """Of the reductions whose results depend on their order."""
        types = (self.program.types[step.target] for step in self.program.reductions if step.code in ("sum", "prod"))
        return [dtype for dtype in types if not is_integer(dtype)]

    @property
    def has_tables(self) -> bool:
        return any(tensor.is_table for tensor in self.sources)

    @property
    def symbols(self) -> dict[str, dace.typeclass]:
        sizes = (size for tensor in self.program.operands.values() for size in tensor.sizes)
        return symbols_of([*sizes, *self.extents.values()]) | self.program.symbols

    def with_program(self, program: Elementwise) -> "Nest":
        return dataclasses.replace(self, program=program)

    def split(self, parts: Parts) -> "Nest":
        """An index with a single part is renamed."""
        extents = dict(part for item in self.extents.items() for part in parts.get(item[0], [item]))
        return dataclasses.replace(self, program=self.program.split(parts), extents=extents)

    def can_join(self, indices: list[str]) -> bool:
        """Whether a single index could stand for these, the last of which is the fastest."""
        if self.program.counted_indices & set(indices) or len({index in self.reduced for index in indices}) > 1:
            return False
        runs = (
            step.over[start : start + len(indices)]
            for step in self.program.reductions[:1]
            for start in range(len(step.over))
        )
        if self.has_tables or (indices[0] in self.reduced and tuple(indices) not in runs):
            return False
        return all(tensor.runs_as_one(indices, self.extents) for tensor in self.program.operands.values())

    def joined(self, indices: list[str], into: str) -> "Nest":
        program = self.program.mapped(lambda tensor: tensor.joined(indices, into))
        extents = {index: extent for index, extent in self.extents.items() if index not in indices}
        extents[into] = sympy.Mul(*(self.extents[index] for index in indices))
        program = program.reducing_over({index: [into] for index in indices})
        return dataclasses.replace(self, program=program, extents=extents)
