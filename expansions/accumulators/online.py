"""The running state of an attention's rows: extremes, sums, and the accumulators of the second product."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import dace
import sympy
from dace.symbolic import CMod

from sdfg_mma.arch.instructions import MmaInstruction, on_rows, scalar
from sdfg_mma.arch.types import common_type
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.expansions.tasklets.fragments import run_steps
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.attention import AttentionPlan, Tiles
from sdfg_mma.planning.online import Extreme, Magnitude, Sum
from sdfg_mma.product.elementwise import PRODUCT, Elementwise
from sdfg_mma.product.matrix import Matrix

Held = dict[int, Fragments]  # by the number of each value
_COLUMNS_AT_ONCE = 8  # fragments that are finished together
_QUAD = 4


class OnlineRows:
    """One wave's, for one tile. `mixed` holds the second product; None if the values are a vector."""

    def __init__(self, g: DeviceBuilder, plan: AttentionPlan, tiles: Tiles, work: WorkTile, wave: Extent) -> None:
        self.g, self._online, self._band, self._work = g, plan.online, plan.band, work
        self._program, self._record, self._height = (
            plan.online.program,
            tiles.scores.instruction,
            tiles.scores.wave_shape[0],
        )
        self.row = g.let("wave_row", work.row + self._height * wave)
        self._mixing = next((one for one in plan.online.sums if one.is_mixing), None)
        self.mixed: Fragments | None = None
        if tiles.mixing:
            self.mixed = g.fragments("mixed", tiles.mixing.instruction, "Y", tiles.mixing.fragment_grid("Y"))
            g.zero(self.mixed)
        self._rows: Held = {}
        for value, operand in self._program.loads:
            if isinstance(operand, Matrix) and not plan.online.varying[value]:
                self._rows[value] = self.load_rows(operand, 0, operand.dtype)
        firsts = self._for_rows("start", plan.online.starts.values(), {})
        self.state: Held = {value: firsts[first] for value, first in plan.online.starts.items()}
        self._repair: Fragments | None = None

    # ---- a block of keys

    def load_operands(self, scores: Fragments, key: Extent, count: Extent | None) -> Held:
        """Those that have an element for each score. `count` is the keys that are left, if they may be too few."""
        needed = self._program.needed_for([*self._online.scores, *(one.term for one in self._online.sums)])
        return self._load_tiles(needed, scores, key, count is not None)

    def take_in(self, scores: Fragments, operands: Held, key: Extent, count: Extent | None) -> Fragments | None:
        """Updates all but the second product, and returns its weights."""
        g, online, weights = self.g, self._online, None
        held = self._score(operands | {PRODUCT: scores}, key) | self.state
        for extreme in online.extremes:
            held[extreme.after] = self._reduced(extreme.kind, held[extreme.before], held[extreme.source], count)
        wanted = [*map(_first_repair, online.sums), online.shift and online.shift.amount]
        held |= self._for_rows("repairs", [*filter(None, wanted), *self._row_inputs(held)], held)
        if shift := online.shift:
            held[shift.result] = g.fragments_like("shifted", scores)
            g.shift_rows(held[shift.source], held[shift.amount], held[shift.result])
        terms = [*(one.term for one in online.sums), *(one.magnitude.size for one in online.sums if one.magnitude)]
        held |= self._compute("terms", scores, terms, held, key)
        for one in online.sums:
            terms_of_sum = self._within_range(one, held, count)
            if one.shrink:
                whole, terms_of_sum = terms_of_sum, g.fragments_like("shrunk", terms_of_sum, terms_of_sum.dtype)
                g.scale_rows(whole, self._for_rows("shrink", [one.shrink], held)[one.shrink], terms_of_sum)
            if one.is_mixing:
                weights, self._repair = terms_of_sum, held.get(one.repair or -1)
                continue
            if one.repair:
                g.scale_rows(held[one.total], held[one.repair], held[one.total])
            g.reduce_rows("sum", held[one.total], terms_of_sum, held[one.total], count, across_lanes=False)
        self._move_on(held)
        return weights

    def repair_mixed(self) -> None:
        """For the block that was taken in last, before its weights are added."""
        if self.mixed and self._repair:
            self.g.scale_rows(self.mixed, self._repair, self.mixed)

    def _score(self, held: Held, key: Extent) -> Held:
        """The user's score function. Only blocks at the edge of a band evaluate its masks."""
        g, band, scores = self.g, self._band, held[PRODUCT]
        results = self._allocate("scored", scores, self._online.scores, held)
        if not band.inside:
            self._run("scores", self._program, results, held, key)
            return held | results
        inside = [key >= bound for bound in band.first_keys(self.row + self._height - 1)]
        inside += [key + scores.shape[1] - 1 <= bound for bound in band.last_keys(self.row)]
        with g.branch("inside_band", sympy.And(*inside)):
            self._run("scores", band.program_inside(self._program), results, held, key)
        with g.otherwise("at_edge"):
            self._run("masked_scores", self._program, results, held, key)
        return held | results

    def _row_inputs(self, held: Held) -> list[int]:
        """What the terms take from the whole row, and is not to be computed for each."""
        steps = _steps_for(self._program, [one.term for one in self._online.sums], held).steps
        varying = self._online.varying
        wide = (step for step in steps if any(varying[value] for value in step.outputs.values()))
        scalars = {value for value, one in self._program.loads if not isinstance(one, Matrix)}
        return [value for step in wide for value in step.inputs.values() if not varying[value] and value not in scalars]

    def _within_range(self, one: Sum, held: Held, count: Extent | None) -> Fragments:
        """Its terms. Its repair is held afterwards."""
        if (magnitude := one.magnitude) is None:
            return held[one.term]
        held[magnitude.after] = self._reduced("max", held[magnitude.decayed], held[magnitude.size], count)
        held |= self._for_rows("rescaling", [magnitude.inverse, one.repair or magnitude.inverse], held)
        scaled = self.g.fragments_like("scaled", held[one.term], held[one.term].dtype)
        self.g.scale_rows(held[one.term], held[magnitude.inverse], scaled)
        return scaled

    def _reduced(self, kind: str, start: Fragments, values: Fragments, count: Extent | None) -> Fragments:
        result = self.new_rows(f"new_{kind}", start.dtype)
        self.g.reduce_rows(kind, start, values, result, count, across_lanes=True)
        return result

    def _move_on(self, held: Held) -> None:
        running: list[Extreme | Magnitude] = [own.magnitude for own in self._online.sums if own.magnitude]
        running += self._online.extremes
        for one in running:
            self.g.convert("keep", held[one.after], self.state[one.before])

    # ---- after the last block

    def add_up_lanes(self) -> None:
        for one in (own for own in self._online.sums if not own.is_mixing):
            self.g.sum_over_lanes(self.state[one.total])

    def merge(self, state: Held, mixed: Fragments | None) -> None:
        """Takes in what other keys have left, by the repairs that a block of them would need."""
        g, online = self.g, self._online
        sides, totals = (dict(self.state), dict(state)), (self.mixed, mixed)

        def combine(kind: str, source: int, target: int) -> None:
            both = self.new_rows("merged", self._program.types[target])
            g.reduce_rows(kind, sides[0][source], sides[1][source], both, None, across_lanes=False)
            sides[0][target] = sides[1][target] = both

        for extreme in online.extremes:
            combine(extreme.kind, extreme.before, extreme.after)
        for side in sides:
            side |= self._for_rows("repairs", filter(None, map(_first_repair, online.sums)), side)
        for one in online.sums:
            if one.magnitude:
                combine("max", one.magnitude.decayed, one.magnitude.after)
            parts = [own if one.is_mixing and own else side[one.total] for side, own in zip(sides, totals, strict=True)]
            for side, part in zip(sides, parts, strict=True) if one.repair else ():
                g.scale_rows(part, self._for_rows("repair", [one.repair or 0], side)[one.repair or 0], part)
            g.add_into(parts[0], parts[1])
        self._move_on(sides[0])

    def store_results(self) -> None:
        g, varying = self.g, self._online.varying
        wide = [(value, result) for value, result in self._program.stores if varying[value]]
        narrow = [(value, result) for value, result in self._program.stores if not varying[value]]
        held = self.state | self._for_rows(
            "results", [*(value for value, _ in narrow), *(one.factor for one in self._online.sums)], self.state
        )
        if self.mixed and self._mixing and wide:
            down, across = self.mixed.grid
            width = math.gcd(across, _COLUMNS_AT_ONCE)
            with g.unrolled("part", across // width) as part:
                sums = g.fragments("sums", self.mixed.instruction, "Y", (down, width))
                g.convert("take_sums", self.mixed.part((0, width * part), sums.grid), sums)
                column, values = self._work.column + sums.shape[1] * part, [value for value, _ in wide]
                operands = self._load_tiles(
                    self._program.needed_for(values), sums, column, self._work.clips[1], after=True
                )
                results = self._compute("finish", sums, values, held | operands | {self._mixing.total: sums}, column)
                for value, result in wide:
                    g.store(
                        "store_Y",
                        results[value],
                        result.window((self.row, column), sums.shape, self._work.clips),
                        wide=True,
                    )
        self.store_rows([(held[value], result, 0) for value, result in narrow])

    # ---- row values

    def new_rows(self, name: str, dtype: dace.typeclass) -> Fragments:
        record = self._rows_record(dtype)
        return self.g.fragments(name, record, "Y", (self._height // record.m, 1), dtype=dtype)

    def load_rows(self, matrix: Matrix, column: Extent, dtype: dace.typeclass) -> Fragments:
        rows = self.new_rows("row_values", dtype)
        self.g.load(rows, self._column_of(matrix, column))
        return rows

    def store_rows(self, stores: list[tuple[Fragments, Matrix, Extent]]) -> None:
        """Each into a column of a matrix, by one of its holders."""
        g, is_first = self.g, sympy.Eq(CMod(self.g.thread, _QUAD), 0) & sympy.Eq(self._work.column, 0)
        if stores:
            with g.branch("first_holder", is_first):
                for rows, matrix, column in stores:
                    g.store("store_rows", rows, self._column_of(matrix, column))

    def _column_of(self, matrix: Matrix, column: Extent) -> Matrix:
        return matrix.window((self.row, column), (self._height, 1), (self._work.clips[0], False))

    def _rows_record(self, dtype: dace.typeclass) -> MmaInstruction:
        return on_rows(scalar(common_type(dace.float32, dtype), self._record.threads, self._record.m))

    # ---- steps

    def _load_tiles(
        self, needed: set[int], like: Fragments, column: Extent, clips: bool, *, after: bool = False
    ) -> Held:
        """Those that run along the keys; if `after`, along the columns."""
        varying, held = self._online.varying, {}
        along = varying[self._mixing.total] if after and self._mixing else varying[PRODUCT]
        for value, operand in self._program.loads:
            if value in needed and varying[value] == along:
                held[value] = self.g.fragments_like("operand", like, operand.dtype)
                window = operand.window((self.row, column), like.shape, (self._work.clips[0], clips))
                self.g.load(held[value], window, wide=True)
        return held

    def _for_rows(self, label: str, values: Iterable[int], held: Held) -> Held:
        wanted, held = list(values), self._rows | held
        results = {n: self.new_rows(label, self._program.types[n]) for n in dict.fromkeys(wanted) if n not in held}
        self._run(label, self._program, results, held, 0)
        return {value: (held | results)[value] for value in wanted}

    def _compute(self, label: str, like: Fragments, values: list[int], held: Held, column: Extent) -> Held:
        self._run(label, self._program, results := self._allocate(label, like, values, held), held, column)
        return held | results

    def _allocate(self, name: str, like: Fragments, values: Iterable[int], held: Held) -> Held:
        missing = (value for value in dict.fromkeys(values) if value not in held)
        return {value: self.g.fragments_like(name, like, self._program.types[value]) for value in missing}

    def _run(self, label: str, program: Elementwise, results: Held, held: Held, column: Extent) -> None:
        if results:
            held, origin = self._rows | held, (self.row, column)
            program = _steps_for(program, results, held)
            used = {value for step in program.steps for value in step.inputs.values()}
            run_steps(
                self.g,
                label,
                program,
                {value: one for value, one in held.items() if value in used},
                results,
                origin,
                None,
            )


def _first_repair(one: Sum) -> int | None:
    """The part that needs only the extremes."""
    return one.magnitude.decayed if one.magnitude else one.repair


def _steps_for(program: Elementwise, values: Iterable[int], held: Mapping[int, Fragments]) -> Elementwise:
    steps = tuple(step for step in program.steps if not held.keys() >= set(step.outputs.values()))
    return dataclasses.replace(program, steps=steps, stores=tuple((value, None) for value in values)).pruned()
