"""The workspace of a product by residues: how large its panels are in a call, and where each array lies."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import dace
import sympy
from dace import data
from dace.symbolic import int_ceil, int_floor

from sdfg_mma.expansions.builder.graph import Container
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.graph.extents import Extent, at_least, at_most, round_up
from sdfg_mma.nodes import HeldBytes, Hold, MustFill
from sdfg_mma.planning import residues
from sdfg_mma.planning.residues import CELL, ResiduePlan, flag_bytes, flag_count, pitch_of

_SLOT = "residues"


class _Room(NamedTuple):
    """For the lines of one factor: a panel of them, or all if they are held."""

    is_held: Extent  # 1 or 0
    start: Extent  # in bytes, if they are held
    all_lines: Extent


class Panels:
    """The workspace has the factors that loops hold, then the flags, the result's residues, and the other lines."""

    def __init__(self, host: HostBuilder, plan: ResiduePlan, pays: Extent) -> None:
        """`pays` is 1 or 0."""
        self._host, self._plan = host, plan
        self._product = product = plan.native.fallback.product
        self.runs = host.evaluate("runs", at_least(1, int_ceil(product.k, residues.LONGEST_RUN)))
        self._pitch = self._wide("k_pitch", pitch_of(product.k))
        self._line = self._wide("line_bytes", plan.line_bytes(self._pitch))
        self._rooms = {"A": self._room("A", product.m, pays), "B": self._room("B", product.n, pays)}
        self._flags_start = host.result_of(HeldBytes("held_bytes"), dace.int64)
        self._result_start = self._wide("result_start", self._flags_start + flag_bytes(product))

        free, each = self._wide("free_bytes", at_least(0, plan.workspace_limit - self._result_start)), plan.planes
        row, column = (self._line * (1 - room.is_held) for room in self._rooms.values())
        in_half = int_floor(int_floor(free, 2), column + each * CELL)
        columns = self._panel("panel_columns", product.n, at_least(CELL, in_half))
        rows = self._panel(
            "panel_rows", product.m, int_floor(at_least(0, free - columns * column), at_least(1, row + each * columns))
        )
        self.shape = rows, columns
        a_start = self._wide("a_start", self._result_start + each * rows * columns)
        self._starts = {"A": a_start, "B": self._wide("b_start", a_start + rows * row)}

        # A is converted for each panel of columns; with several runs of K, B for each panel of rows too.
        down = at_most(product.m, rows + product.m * as_flag(1 - self.runs))
        gain = plan.crossover.gain(
            product, (down, at_most(product.n, columns), at_most(product.k, residues.LONGEST_RUN))
        )
        margin = self._wide("margin", functools.reduce(at_most, (gain, pays - 1, rows - 1, columns - 1)))
        self._bytes = self._wide("residue_bytes", as_flag(margin) * (self._starts["B"] + columns * column))

    def can_be_had(self) -> sympy.Basic:
        return sympy.Ne(self._host.has_workspace(_SLOT, self._bytes), 0)

    def must_convert(self, role: str) -> sympy.Basic:
        """False where an earlier pass of a loop has. To be asked once, and after the workspace has been had."""
        if role not in self._plan.owners:
            return sympy.true
        return sympy.Ne(self._host.result_of(MustFill("must_fill", owner=self._plan.owners[role])), 0)

    def flags(self) -> Container:
        """With a spare one, since DaCe passes an array of one element by value."""
        return self._at(self._flags_start, "failed_cells", dace.int32, [flag_count(self._product) + 1])

    def result(self) -> Container:
        return self._at(self._result_start, "residues", dace.uint8, [self._plan.planes, *self.shape])

    def lines(self, role: str, matrix: Extent, first: Extent) -> tuple[Container, Container, Container, Container]:
        """Planes, scales and errors of the panel from a line of a matrix on; and those errors, as a matrix."""
        side, room, name = "AB".index(role), self._rooms[role], role.lower()
        panel, side_lines = self.shape[side], round_up(self._product.whole_extents[side], CELL)
        lines = self._wide("room_lines", room.is_held * room.all_lines + (1 - room.is_held) * panel)
        skipped = self._wide("skipped_lines", room.is_held * (matrix * side_lines + first))
        start = self._wide("room_start", room.is_held * room.start + (1 - room.is_held) * self._starts[role])
        planes, pitch, real = self._plan.planes, self._pitch, self._plan.system.real_type
        strides = self._wide("plane_stride", lines * pitch), pitch, 1
        scales = start + planes * lines * pitch
        errors = scales + lines * real.bytes + skipped * dace.float32.bytes
        return (
            self._at(start + skipped * pitch, f"{name}_planes", dace.int8, [planes, panel, pitch], strides),
            self._at(scales + skipped * real.bytes, f"{name}_scales", real, [panel]),
            self._at(errors, f"{name}_errors", dace.float32, [panel]),
            self._at(errors, f"{name}_errors_spread", dace.float32, self.shape, (1 - side, side)),
        )

    def _room(self, role: str, extent: Extent, pays: Extent) -> _Room:
        """Holds take half of the limit at most, if a panel fits the other half. None is for several runs of K."""
        if role not in self._plan.owners:
            return _Room(0, 0, 0)
        lines = self._wide("all_lines", self._product.operand(role).count * round_up(extent, CELL))
        half = self._plan.workspace_limit // 2
        spare = self._wide(
            "spare_bytes", half - flag_bytes(self._product) - CELL * (self._line + self._plan.planes * CELL)
        )
        wanted = pays * as_flag(1 - self.runs) * as_flag(spare) * lines * self._line
        hold = Hold("held_at", owner=self._plan.owners[role], bytes=wanted, limit=half)
        start = self._host.result_of(hold, dace.int64)
        return _Room(self._wide("is_held", as_flag(start)), start, lines)

    def _at(
        self, start: Extent, name: str, dtype: dace.typeclass, shape: Sequence[Extent], strides: Sequence[Extent] = ()
    ) -> Container:
        """Without __restrict__, or a kernel's loads might move ahead of its wait for the one before."""
        strides = strides or [self._wide("stride", math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        desc = data.ArrayReference(dtype, shape, strides=strides, storage=dace.StorageType.GPU_Global, may_alias=True)
        self._host.workspace(_SLOT, reference := self._host.transient(name, desc), self._bytes, skipped=start)
        return reference

    def _wide(self, name: str, value: Extent) -> sympy.Expr:
        return self._host.evaluate(name, value, dace.int64)

    def _panel(self, name: str, extent: Extent, most: Extent) -> sympy.Expr:
        whole_cells = CELL * int_floor(self._wide("most_lines", most), CELL)
        return self._host.evaluate(name, at_most(round_up(extent, CELL), whole_cells))


def as_flag(margin: Extent) -> sympy.Expr:
    """1 unless it is negative, else 0."""
    return at_most(1, at_least(0, margin + 1))
