"""The kernel of reductions, with the maps before and after them. It uses no atomics.

A team of threads makes a pass over its elements for each reduction that waits for another, and one for stores that do.
Where few results would leave the GPU idle, several teams share each. Then every pass is a launch of its own, a phase,
which leaves its part of the reduction in workspace and starts by combining the parts of those before.
"""

import contextlib
from collections.abc import Iterator

import dace
import sympy
from dace import data
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS, ROWS
from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.runs import Flat, Registers, RunBuilder
from sdfg_mma.expansions.kernels.elementwise import Values, launch_elementwise, sizes_of
from sdfg_mma.graph.extents import Extent, at_least, at_most
from sdfg_mma.planning.nests import THREADS, Level, NestPlan, plan_nest
from sdfg_mma.product.elementwise import Reduction
from sdfg_mma.product.matrix import Pair
from sdfg_mma.product.nest import Nest


def launch_nest(host: HostBuilder, arch: GpuArch, nest: Nest) -> None:
    plan = plan_nest(nest)
    with host.scope():
        if plan.reduced_axis is None:
            launch_elementwise(host, arch, plan)
        else:
            _Reducer(host, plan, plan.reduced_axis).launch(arch)


class _Reducer:
    def __init__(self, host: HostBuilder, plan: NestPlan, axis: int) -> None:
        self._host, self._plan, self._axis, self._sizes = host, plan, axis, sizes_of(host, plan)
        self._kept, self._reduced = self._sizes[1 - axis], self._sizes[axis]
        lanes = host.evaluate("lanes", plan.lanes(self._kept, self._reduced))
        self._slices = host.evaluate("slices", plan.slices(self._kept, self._reduced, lanes))
        self._team = host.evaluate("team", at_least(1, int_floor(lanes, plan.tile[axis])))
        self._teams = host.evaluate("teams", int_floor(THREADS, self._team))  # of a block
        self._tiles = host.evaluate("tiles", int_ceil(self._kept, plan.tile[1 - axis]), dace.int64)
        self._parts = self._claim_parts() if self._slices != 1 else {}

    def launch(self, arch: GpuArch) -> None:
        host, plan = self._host, self._plan
        is_split, stores_elements = at_most(1, self._slices - 1), plan.storing_pass == plan.passes
        # Other teams would still load what the first one overwrites.
        last = host.evaluate("last_phase", plan.passes + is_split * int(stores_elements and plan.overwrites_kept))
        first = host.evaluate("first_phase", plan.passes * (1 - is_split))
        with host.loop("phase", first, last + 1) if self._parts else contextlib.nullcontext(last) as phase:
            meets_elements = at_most(1, at_least(0, plan.passes + int(stores_elements) - phase))
            items = host.evaluate("items", self._tiles * (1 + (self._slices - 1) * meets_elements), dace.int64)
            self._g = RunBuilder(host, "reduction", arch)
            self._write_body(items, phase, last)
            scalar_blocks = len(plan.stores_at(Level.SCALAR)[:1])
            self._g.launch(at_least(scalar_blocks, int_ceil(items, self._teams)), THREADS)

    def _write_body(self, items: Extent, phase: Extent, last_phase: Extent) -> None:
        g, plan = self._g, self._plan
        self._values = values = Values(g, plan, self._sizes)
        self._scratch: dict[dace.typeclass, Registers] = {}
        self._find_place(items)
        values.do_scalars()
        with contextlib.ExitStack() as later_phases:
            for number in range(plan.passes):
                self._compute_kept(number)
                self._reduce(number, is_own_phase=sympy.Eq(phase, number))
                if self._parts:
                    with g.branch("own_phase", sympy.Eq(phase, number)):
                        self._store_parts(number)
                    later_phases.enter_context(g.otherwise("later_phases"))
            self._compute_kept(plan.passes)
            if plan.storing_pass == plan.passes:
                with g.branch("elements", self._is_live & sympy.Eq(phase, plan.passes)), self._own_elements() as origin:
                    values.compute_and_store(Level.ELEMENT, origin)
            if plan.overwrites_kept:
                g.synchronize("block")
            if plan.stores_at(Level.KEPT):
                with g.branch("results", self._leads & sympy.Eq(self._slice, 0) & sympy.Eq(phase, last_phase)):
                    values.store(Level.KEPT, self._at(0))

    def _find_place(self, items: Extent) -> None:
        """Along columns a team's threads are neighbours; along rows, its neighbours are other teams."""
        g, team, teams = self._g, self._team, self._teams
        if self._axis == COLUMNS:
            member, own_team, self._members = CMod(g.thread, team), int_floor(g.thread, team), team - 1
        else:
            member, own_team, self._members = int_floor(g.thread, teams), CMod(g.thread, teams), THREADS - teams
        self._member, item = g.let("member", member), g.evaluate("item", teams * g.block + own_team, dace.int64)
        self._slice = g.evaluate("slice", int_floor(item, at_least(1, self._tiles))) if self._parts else 0
        first = self._plan.tile[1 - self._axis] * (item - self._slice * self._tiles)
        self._first = g.evaluate("first", first, dace.int64)
        self._is_live = item < items  # the others only come to the barriers
        self._leads = self._is_live & sympy.Eq(self._member, 0)

    def _compute_kept(self, number: int) -> None:
        ready = [value for value in self._values.used_beyond(Level.KEPT) if self._plan.stages[value] == number]
        made = {step.target for step in self._plan.nest.program.reductions}
        self._values.note_reduced(value for value in made if self._plan.stages[value] <= number)
        if set(ready) - made:
            with self._g.branch("live", self._is_live):
                self._values.compute(Level.KEPT, ready, self._at(0))

    def _reduce(self, number: int, is_own_phase: sympy.Basic) -> None:
        g, values, steps = self._g, self._values, self._plan.reductions_of(number)
        accumulators = {step.target: self._tile("accumulators", step) for step in steps}
        for step in steps:
            g.start_reduction(step.code, accumulators[step.target])
        with g.branch("live", self._is_live):
            with g.branch("elements", is_own_phase | sympy.Eq(self._slices, 1)), self._own_elements() as origin:
                stores = self._plan.stores_at(Level.ELEMENT) if number == self._plan.storing_pass else []
                values.compute(Level.ELEMENT, [*(step.source for step in steps), *(one for one, _ in stores)], origin)
                if stores:
                    values.store(Level.ELEMENT, origin)
                for step in steps:
                    g.accumulate(
                        step.code, accumulators[step.target], values[step.source], self._left(origin, self._reduced)
                    )
            if self._parts:
                with g.otherwise("parts"), self._strided(self._member, self._team, self._slices) as origin:
                    for step in steps:
                        g.load_tile(parts := self._tile("parts", step), self._parts[step.target], origin)
                        g.accumulate(step.code, accumulators[step.target], parts, self._left(origin, self._slices))
        for step in steps:
            result = values[step.target]
            g.reduce_in_team(step.code, accumulators[step.target], result, self._scratch_for(result), self._members)

    def _store_parts(self, number: int) -> None:
        with self._g.branch("leader", self._leads):
            for step in self._plan.reductions_of(number):
                self._g.store_tile(self._parts[step.target], self._values[step.target], self._at(self._slice))

    def _own_elements(self) -> contextlib.AbstractContextManager[Pair]:
        return self._strided(self._slice * self._team + self._member, self._slices * self._team, self._reduced)

    @contextlib.contextmanager
    def _strided(self, first_tile: Extent, tiles_apart: Extent, stop: Extent) -> Iterator[Pair]:
        size = self._plan.tile[self._axis]
        with self._g.loop("place", size * first_tile, stop, size * tiles_apart, unroll=1, dtype=dace.int64) as place:
            yield self._at(place)

    def _at(self, place: Extent) -> Pair:
        return (self._first, place) if self._axis == COLUMNS else (place, self._first)

    def _left(self, origin: Pair, stop: Extent) -> Extent:
        """How many of a tile's values count. Columns that repeat the last one are never stored."""
        return stop - origin[COLUMNS] if self._axis == COLUMNS else self._plan.tile[COLUMNS]

    def _tile(self, name: str, step: Reduction) -> Registers:
        return self._g.registers(name, self._plan.nest.program.types[step.target], self._plan.tile)

    def _scratch_for(self, result: Registers) -> Registers:
        if (dtype := result.desc.dtype) not in self._scratch:
            self._scratch[dtype] = Registers(*self._g.shared("scratch", dtype, (result.desc.total_size, THREADS)))
        return self._scratch[dtype]

    def _claim_parts(self) -> dict[int, Flat]:
        """By the value of each reduction. Its parts lie as its elements do, with a slice in the place of each."""
        host, program, parts = self._host, self._plan.nest.program, {}
        count = host.evaluate("parts", at_most(1, self._slices - 1) * self._slices * self._kept, dace.int64)
        room = host.evaluate("parts_bytes", VECTOR_BYTES * count, dace.int64)  # enough for any type, and aligned
        sizes = (self._slices, self._kept) if self._axis == ROWS else (self._kept, self._slices)
        for number, step in enumerate(program.reductions):
            desc = data.ArrayReference(
                program.types[step.target], [at_least(1, count)], storage=dace.StorageType.GPU_Global
            )
            reference = host.transient("partial_results", desc)
            host.workspace("Y", reference, room * len(program.reductions), skipped=room * number)
            rows, columns = [(sizes[ROWS], sizes[COLUMNS])], [(sizes[COLUMNS], 1)]
            parts[step.target] = Flat(dace.Memlet.from_array(*reference), 0, rows, columns)
        return parts
