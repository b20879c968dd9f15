"""The kernel of elementwise maps, and what that of reductions shares with it: loads, tasklets and stores by level."""

from collections.abc import Iterable
from typing import Any

import dace
import sympy
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS, ROWS
from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.runs import Flat, Registers, RunBuilder
from sdfg_mma.expansions.tasklets.steps import Place, append_steps
from sdfg_mma.graph.extents import Extent, at_least, at_most, unravel
from sdfg_mma.planning.nests import THREADS, Level, NestPlan
from sdfg_mma.product.elementwise import Step, position
from sdfg_mma.product.matrix import Pair
from sdfg_mma.product.tensor import Tensor


def launch_elementwise(host: HostBuilder, arch: GpuArch, plan: NestPlan) -> None:
    sizes, (height, width), across = sizes_of(host, plan), plan.tile, plan.threads_across
    down = THREADS // across
    blocks_across = host.evaluate("blocks_across", at_least(1, int_ceil(sizes[COLUMNS], across * width)), dace.int64)
    g = RunBuilder(host, "map", arch)
    values = Values(g, plan, sizes)

    values.do_scalars()
    if plan.groups[ROWS]:
        row = height * (down * int_floor(g.block, blocks_across) + int_floor(g.thread, across))
        column = width * (across * CMod(g.block, blocks_across) + CMod(g.thread, across))
    else:
        row, column = 0, width * (THREADS * g.block + g.thread)
    origin = g.evaluate("row", row, dace.int64), g.evaluate("column", column, dace.int64)
    with g.branch("inside", sympy.And(origin[ROWS] < sizes[ROWS], origin[COLUMNS] < sizes[COLUMNS])):
        values.compute_and_store(Level.ELEMENT, origin)
    blocks = int_ceil(sizes[ROWS], down * height) * blocks_across * at_most(1, sizes[COLUMNS])
    g.launch(at_least(len(plan.stores_at(Level.SCALAR)[:1]), blocks), THREADS)


def sizes_of(host: HostBuilder, plan: NestPlan) -> Pair:
    return host.evaluate("rows", plan.size(ROWS), dace.int64), host.evaluate("columns", plan.size(COLUMNS), dace.int64)


class Values:
    """A thread's values. Those of single elements are computed anew wherever they are needed; the others once."""

    def __init__(self, g: RunBuilder, plan: NestPlan, sizes: Pair) -> None:
        self._g, self._plan, self._sizes, self._program = g, plan, sizes, plan.nest.program
        self._registers: dict[int, Registers] = {}
        self._whole = {value: one for value, one in self._program.loads if one.is_by_value or one.is_table}
        self._known = set(self._whole)

    def __getitem__(self, value: int) -> Registers:
        if value not in self._registers:
            shape = self._plan.shape(self._plan.levels[value])
            self._registers[value] = self._g.registers(f"values_{value}", self._program.types[value], shape)
        return self._registers[value]

    def note_reduced(self, values: Iterable[int]) -> None:
        self._known.update(values)

    def do_scalars(self) -> None:
        g, stores = self._g, self._plan.stores_at(Level.SCALAR)
        self.compute(Level.SCALAR, self.used_beyond(Level.SCALAR), (0, 0))
        if stores:
            with g.branch("first_thread", sympy.Eq(g.block, 0) & sympy.Eq(g.thread, 0)):
                self.store(Level.SCALAR, (0, 0))

    def used_beyond(self, level: Level) -> list[int]:
        """The values of a level that a store or a later level takes."""
        levels, steps = self._plan.levels, self._program.steps
        used = [value for value, _ in self._program.stores]
        used += [
            v
            for step in steps
            if max(map(levels.__getitem__, step.outputs.values())) > level
            for v in step.inputs.values()
        ]
        return [value for value in dict.fromkeys(used) if levels[value] == level]

    def compute_and_store(self, level: Level, origin: Pair) -> None:
        self.compute(level, [value for value, _ in self._plan.stores_at(level)], origin)
        self.store(level, origin)

    def store(self, level: Level, origin: Pair) -> None:
        for value, tensor in self._plan.stores_at(level):
            self._g.store_tile(self._flat(tensor, level), self[value], origin)

    def compute(self, level: Level, wanted: Iterable[int], origin: Pair) -> None:
        """What they need of earlier levels, and of reductions, must be in its registers."""
        wanted, steps = set(wanted) - self._known, list[Step]()
        needed = set(wanted)
        for step in reversed(self._program.steps):
            if not needed.isdisjoint(step.outputs.values()):
                steps.insert(0, step)
                needed.update(value for value in step.inputs.values() if value not in self._known)
        for value, tensor in self._program.loads:
            if value in needed:
                self._g.load_tile(self[value], self._flat(tensor, level), origin)
        made = {value for step in steps for value in step.outputs.values()}
        if steps:
            read = sorted({value for step in steps for value in step.inputs.values()} - made)
            inputs: dict[int, Any] = {value: self._whole.get(value) or self[value] for value in read}
            outputs = {value: self[value] for value in sorted(made & wanted)}
            held, (height, width) = [*(inputs.keys() - self._whole.keys()), *outputs], self._plan.shape(level)

            def place_of(number: Extent) -> Place:
                return self._place(held, origin, (int_floor(number, width) if height > 1 else 0, CMod(number, width)))

            append_steps(self._g, "steps", steps, self._program.types, (inputs, outputs), height * width, place_of)
        if level != Level.ELEMENT:
            self._known |= wanted

    def _place(self, held: list[int], origin: Pair, own: Pair) -> Place:
        indices = {
            value: [at if n > 1 else 0 for at, n in zip(own, self[value].desc.shape, strict=True)] for value in held
        }
        positions: dict[str, Extent] = {}
        for axis, group in enumerate(self._plan.groups):
            number = at_most(self._sizes[axis] - 1, origin[axis] + own[axis])
            along = unravel(number, [self._plan.nest.extents[index] for index in group])
            positions |= {position(index).name: at for index, at in zip(group, along, strict=True)}
        return Place(indices, positions)

    def _flat(self, tensor: Tensor, level: Level) -> Flat:
        plan = self._plan
        rows, columns = (
            [(plan.nest.extents[index], tensor.stride(index)) for index in group]
            if level == Level.ELEMENT or (level == Level.KEPT and axis != plan.reduced_axis)
            else []
            for axis, group in enumerate(plan.groups)
        )
        return Flat(tensor.memlet, tensor.start, rows, columns)
