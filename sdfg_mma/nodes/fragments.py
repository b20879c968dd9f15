"""Fragments as they lie in a register container, and the blocks that work on them."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import dace
import sympy
from dace import data, properties, subsets

from sdfg_mma.arch.fragment_layout import FragmentLayout
from sdfg_mma.arch.instructions import ROLES, MmaInstruction
from sdfg_mma.codegen.printing import in_32_bits
from sdfg_mma.graph.extents import Extent, exact, range_length
from sdfg_mma.nodes.block import Site, Storage, WaveBlock

REGISTERS = Storage.Register(force=True)  # without `force`, DaCe moves longer arrays to global memory


@dataclass(frozen=True)
class Fragments:
    """A grid of fragments in a container of shape (..., down, across, values per thread)."""

    name: str
    desc: data.Data
    start: tuple[sympy.Expr, ...]  # in every dimension but the last
    grid: tuple[int, int]
    instruction: MmaInstruction
    role: str

    @property
    def dtype(self) -> dace.typeclass:
        return self.desc.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """In elements of the matrix."""
        rows, columns = self.instruction.layout(self.role).shape
        return self.grid[0] * rows, self.grid[1] * columns

    def for_instruction(self, other: MmaInstruction) -> "Fragments":
        """The same registers, for a record that lays them out alike."""
        return dataclasses.replace(self, instruction=other)

    def at(self, *index: Extent) -> "Fragments":
        """The same grid at this index of the container's outer dimensions."""
        return dataclasses.replace(self, start=(*map(exact, index), *self.start[len(index) :]))

    @property
    def values(self) -> int:
        """Per thread, in the whole grid."""
        return self.grid[0] * self.grid[1] * int(self.desc.shape[-1])

    @property
    def memlet(self) -> dace.Memlet:
        counts = [1] * (len(self.start) - 2) + [*self.grid, self.desc.shape[-1]]
        ranges = [(first, first + count - 1, 1) for first, count in zip((*self.start, 0), counts, strict=True)]
        return dace.Memlet(data=self.name, subset=subsets.Range(ranges))

    def part(self, first: tuple[Extent, Extent], grid: tuple[int, int]) -> "Fragments":
        start = (*self.start[:-2], self.start[-2] + first[0], self.start[-1] + first[1])
        return dataclasses.replace(self, start=start, grid=grid)

    def element(self, connector: str, value: Extent) -> str:
        """The C++ for this thread's value of the given number, counted through the grid row by row."""
        *strides, _ = self.desc.strides
        index = sympy.Add(*(first * stride for first, stride in zip(self.start, strides, strict=True))) + value
        row_values = self.values // self.grid[0]
        if self.grid[0] > 1:
            index += (strides[-2] - row_values) * (value // row_values)
        return f"{connector}[{in_32_bits(index)}]"


@properties.make_properties
class FragmentBlock(WaveBlock):
    """A block with fragment operands."""

    ordered = False

    def role_at(self, connector: str) -> str | None:
        """The role of the fragments at a connector; None where it takes something else."""
        return str(self.operand)

    def takes_any_type(self, connector: str) -> bool:
        """An epilogue's values lie as accumulators do, whatever their type."""
        return False

    def layout(self, fragments: Fragments) -> FragmentLayout:
        return self.record.layout(self.operand).repeated(*fragments.grid)

    def check(self, site: Site) -> None:
        site.require(self.operand in ROLES, f"its operand role is {self.operand!r}; it must be A, B or Y")
        for connector in (*self.reads, *self.writes):
            if role := self.role_at(connector):
                self._check_fragments(site, connector, role)
        super().check(site)

    def fragments(self, site: Site, connector: str) -> Fragments:
        memlet, desc = site.memlet(connector), site.desc(connector)
        *outer, _ = memlet.subset.ndrange()
        down, across = (int(range_length(*bounds)) for bounds in outer[-2:])
        start = tuple(exact(bounds[0]) for bounds in outer)
        return Fragments(memlet.data, desc, start, (down, across), self.record, self.role_at(connector) or self.operand)

    def _check_fragments(self, site: Site, connector: str, role: str) -> None:
        memlet, desc = site.memlet(connector), site.desc(connector)
        site.require_storage(connector, Storage.Register)
        site.require(
            getattr(desc.storage, "force", False),
            f"{memlet.data} needs storage Register(force=True) to stay in registers",
        )
        if not self.takes_any_type(connector):
            site.require_type(connector, self.record.element_type(role))
        values = self.record.layout(role).values
        sizes = [range_length(*bounds) for bounds in memlet.subset.ndrange()]
        site.require(
            len(sizes) >= 3
            and all(size.is_number for size in sizes)
            and sizes[-1] == desc.shape[-1] == values
            and set(sizes[:-3]) <= {1},
            f"{memlet} has shape {sizes}; {role} fragments of {self.record} have shape (down, across, {values})",
        )
        site.require(
            tuple(desc.strides[-2:]) == (values, 1) and all(step == 1 for _, _, step in memlet.subset.ndrange()),
            f"the layout of {memlet} has gaps; fragments must be dense",
        )
        if connector in self.reads:
            self._check_writers(site, memlet.data, role)

    def writers(self, site: Site, name: str) -> Iterator[tuple["FragmentBlock", str | None]]:
        """Registers carry no tag, so their role and layout are those of the blocks that write them."""
        for edge in (edge for state in site.sdfg.states() for edge in state.edges()):
            if edge.data.data == name and isinstance(edge.src, FragmentBlock):
                yield edge.src, edge.src.role_at(edge.src_conn)

    def _check_writers(self, site: Site, name: str, role: str) -> None:
        for writer, written in (pair for pair in self.writers(site, name) if pair[1]):
            site.require(written == role, f"{name} has role {written} in {writer}; here it must have {role}")
            site.require(
                writer.record.layout(role) == self.record.layout(role),
                f"{name} has the layout of {writer.record}; load it for {self.record}",
            )
