"""From sums to the values that are stored: alpha, beta, and whatever was fused."""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
from dace.symbolic import int_floor

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.expansions.tasklets.fragments import run_steps
from sdfg_mma.graph.extents import is_zero
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.nodes.fused import in_strips
from sdfg_mma.product.elementwise import PRODUCT, STRIP, Elementwise
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.product import AXES, Product

_OTHER_REGISTERS = 56  # what a thread needs here beside its sums and operands
_LINE_FRAGMENTS = 4  # that make up a whole line for a wide load


@dataclass(frozen=True)
class Finisher:
    g: DeviceBuilder
    product: Product
    free_registers: int  # of a thread, beside its accumulators

    def finish(self, tile: WaveTile, work: WorkTile) -> Fragments:
        """Returns what is to be stored in y. Further results need no shared memory, and are stored here."""
        self._apply_alpha_and_beta(tile, work)
        return tile.fragments if self.product.epilogue is None else self._run_fused(self.product.epilogue, tile, work)

    def _apply_alpha_and_beta(self, tile: WaveTile, work: WorkTile) -> None:
        g, product, sums = self.g, self.product, tile.fragments
        g.scale("scale_by_alpha", sums, product.alpha)
        if (
            product.alpha == 0 or not product.alpha.is_number
        ):  # a kernel that could not help reading A and B forgets them
            with g.branch("no_alpha", is_zero(product.alpha)):
                g.zero(sums)
        if product.addend is None:
            return
        # With beta = 0 the addend is not read, even if that only shows at run time.
        with g.branch("beta", ~is_zero(product.beta)):
            addend = g.fragments_like("addend", sums)
            g.load(addend, work.window(product.addend, tile.offset, tile.shape), wide=True)
            g.scale("scale_by_beta", addend, product.beta)
            g.add_into(sums, addend)

    def _run_fused(self, fused: Elementwise, tile: WaveTile, work: WorkTile) -> Fragments:
        g = self.g
        finished = g.fragments_like("finished", tile.fragments, self.product.y.dtype)
        with self._batches(fused, tile) as (first, part):
            own, *further = self._run_on(fused, part, work)
            g.convert("keep_Y", own, finished.part(first, part.fragments.grid))
            for values, output in zip(further, self.product.outputs[1:], strict=True):
                g.store("store_further", values, work.window(output, part.offset, part.shape), wide=True)
        return finished

    def finish_and_store(self, tile: WaveTile, work: WorkTile) -> None:
        """For an epilogue that reduces. All its results leave from registers."""
        g, fused = self.g, self.product.epilogue
        assert fused is not None
        reductions = {step.target: step for step in fused.reductions}
        stores = tuple((reductions[value].source if value in reductions else value, one) for value, one in fused.stores)
        unreduced = dataclasses.replace(fused, stores=stores).pruned()
        self._apply_alpha_and_beta(tile, work)
        with self._batches(unreduced, tile) as (_, part):
            origin = work.row + part.offset[0], work.column + part.offset[1]
            for values, (value, output) in zip(self._run_on(unreduced, part, work), fused.stores, strict=True):
                if step := reductions.get(value):
                    axis = AXES.index(step.over[0])
                    corner = [int_floor(at, STRIP) if side == axis else at for side, at in enumerate(origin)]
                    window = output.window((corner[0], corner[1]), in_strips(part.shape, axis), work.clips)
                    g.store_strips(step.code, axis, values, window, self.product.result_shape[axis] - origin[axis])
                else:
                    g.store("store_further", values, work.window(output, part.offset, part.shape), wide=True)

    @contextlib.contextmanager
    def _batches(self, fused: Elementwise, tile: WaveTile) -> Iterator[tuple[Pair, WaveTile]]:
        """Loops over parts of a tile, each with the place of its first fragment."""
        g, (down, across), grid = self.g, tile.fragments.grid, self._batch_grid(fused, tile.fragments)
        with g.unrolled("batch_row", down // grid[0]) as i, g.unrolled("batch_column", across // grid[1]) as j:
            first = grid[0] * i, grid[1] * j
            yield first, tile.part(first, grid)

    def _batch_grid(self, fused: Elementwise, sums: Fragments) -> tuple[int, int]:
        """As many fragments at once as leave registers for their operands, so that many loads are under way."""
        per_value = max(1, _registers_per_value(fused.loads), _registers_per_value(fused.stores[1:]))
        most = (self.free_registers - _OTHER_REGISTERS) // (sums.instruction.y.values * per_value)
        least = [1, math.gcd(sums.grid[1], _LINE_FRAGMENTS) if sums.instruction.tensor_cores else 1]
        for axis in self.product.strip_axes:
            least[axis] = math.lcm(least[axis], STRIP // math.gcd(STRIP, sums.instruction.y.shape[axis]))
        grids = itertools.product(*map(sympy.divisors, sums.grid))
        fitting = [grid for grid in grids if math.prod(grid) <= most and not any(map(operator.mod, grid, least))]
        return max(fitting, key=math.prod, default=(least[0], least[1]))

    def _run_on(self, fused: Elementwise, tile: WaveTile, work: WorkTile) -> list[Fragments]:
        """Appends the loads and the tasklets. Returns what is to be stored in each output."""
        g = self.g

        def registers(name: str, value: int) -> Fragments:
            return g.fragments_like(name, tile.fragments, fused.types[value])

        held, related = {}, self.product.related
        for value, sums in zip((PRODUCT, *(related.values if related else ())), tile.all_sums, strict=True):
            held[value] = registers("rounded", value)
            g.convert("round_Y", sums, held[value])
        for value, operand in fused.loads:
            if isinstance(operand, Matrix):
                held[value] = registers("operand", value)
                g.load(held[value], work.window(operand, tile.offset, tile.shape), wide=True)
        results = {value: registers("result", value) for value, _ in fused.stores if value not in held}
        if results:
            origin = work.row + tile.offset[0], work.column + tile.offset[1]
            limits = self.product.m if work.row_limit is None else work.row_limit, self.product.n
            run_steps(g, "epilogue", fused, held, results, origin, limits, mask=work.mask)
        return [(held | results)[value] for value, _ in fused.stores]


def _registers_per_value(operands: Iterable[tuple[int, Any]]) -> int:
    """Those that are broadcast take next to none."""
    full = (one for _, one in operands if isinstance(one, Matrix) and 0 not in one.strides)
    return sum(max(1, one.dtype.bytes // REGISTER_BYTES) for one in full)
