"""`tune`: timing the cost model's best candidates, and keeping the winners."""

import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dace
import numpy as np
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.arch.gpus import GpuArch, get_arch, present_compute_capability
from sdfg_mma.arch.integers import positive_integer
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import as_dtype
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.source import Source
from sdfg_mma.graph.scopes import in_outermost_symbols
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import expand_for_call
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.crossover import estimated_gain
from sdfg_mma.planning.ranking import rank
from sdfg_mma.planning.residues import why_no_residues
from sdfg_mma.planning.tilings import Constraints
from sdfg_mma.planning.variants import reads_alike
from sdfg_mma.planning.winners import Winner, size_class, types_and_layout
from sdfg_mma.runtime.clock import Calls, interleaved
from sdfg_mma.runtime.devices import choose_device
from sdfg_mma.runtime.program import compile
from sdfg_mma.runtime.samples import Problem, Samples
from sdfg_mma.runtime.signature import Signature
from sdfg_mma.runtime.sizes import evaluate
from sdfg_mma.runtime.tuning_file import check_writable, store_winners
from sdfg_mma.tables import as_table

Clock = Callable[[Mapping[Any, Calls]], Mapping[Any, list[float]]]
_RESIDUES = "residues in int8"
_USUAL_SIDE, _REACH = 8192, 4  # residues are timed from a quarter of the estimated side on


@dataclass(frozen=True)
class Tuned:
    """The measurements for one product. Prints as a table."""

    name: str
    seconds: dict[MmaTiling, float]  # medians, in the cost model's order
    residue_seconds: float | None = None  # if they were timed

    @property
    def winner(self) -> MmaTiling:
        return min(self.seconds, key=self.seconds.__getitem__)

    @property
    def takes_residues(self) -> bool | None:
        return None if self.residue_seconds is None else self.residue_seconds < self.seconds[self.winner]

    def __repr__(self) -> str:
        times = [(str(one), time, one == self.winner) for one, time in self.seconds.items()]
        if self.residue_seconds is not None:
            times.append((_RESIDUES, self.residue_seconds, bool(self.takes_residues)))
        rows = [(name, f"{time * 1e6:.1f} us", "stored" * is_stored) for name, time, is_stored in times]
        return f"{self.name}\n{as_table(rows)}"


def tune(
    program_or_sdfg: DaceProgram | dace.SDFG,
    /,
    *arguments: Any,
    precision: str = "full",
    candidates: int = 8,
    **named: Any,
) -> list[Tuned]:
    """Times the best tilings for each product of a call, and residues where they might win, and stores the winners.

    The arguments only give the sizes: they are neither read nor written.
    """
    if present_compute_capability() is None:
        raise MmaError("No GPU was found, and tune times kernels on one: without it, compile uses the cost model.")
    return Tuner(get_arch(None), "gpu", interleaved).tune(program_or_sdfg, arguments, named, precision, candidates)


class Tuner:
    def __init__(self, arch: GpuArch, device: Any, clock: Clock) -> None:
        self._arch, self._device, self._clock = arch, device, clock

    def tune(
        self, source: Any, arguments: tuple, named: dict[str, Any], precision: str, candidates: int
    ) -> list[Tuned]:
        from tqdm.auto import tqdm  # slow to import

        count, card = positive_integer("candidates", candidates), choose_device(self._device).card
        found = self._problems(source, arguments, named, precision)
        problems = {(*types_and_layout(one.product, precision), size_class(*one.sizes)): one for one in found}
        rankings = {key: self.candidates(problem)[:count] for key, problem in problems.items()}
        check_writable()
        results = []
        with tqdm(total=sum(map(len, rankings.values())), desc="Tuning", unit="tiling") as bar:
            for key, problem in problems.items():
                results.append(self.measure(problem, rankings[key], bar.update))
                store_winners(card, {key: Winner(results[-1].winner, results[-1].takes_residues)})
        return results

    def candidates(self, problem: Problem) -> list[MmaTiling]:
        return rank(self._arch, problem.product, Constraints(precision=problem.precision)).tilings

    def measure(self, problem: Problem, tilings: Sequence[MmaTiling], tick: Callable[[], Any] = lambda: None) -> Tuned:
        """Only what gives the right result is timed."""
        samples, contenders = Samples(problem, sys.modules["cupy"] if self._device == "gpu" else np), {}

        def enter(name: MmaTiling | str, **options: Any) -> None:
            run = compile(problem.graph(), self._arch, self._device, **options)
            calls = [run.prepare(**operands) for operands in samples.sets]
            if samples.is_right(calls[0]):
                contenders[name] = calls
            else:
                warnings.warn(f"({name}) gave a wrong result at {problem}: please report this.", stacklevel=5)

        for tiling in tilings:
            enter(tiling, tiling=tiling)
            tick()
        if not contenders:
            raise MmaError(f"No tiling gave the right result at {problem}: please report this.")
        if self._might_take_residues(problem):
            enter(_RESIDUES, float32_method="int8", float64_method="int8")
        seconds = {one: statistics.median(times) for one, times in self._clock(contenders).items()}
        residue_seconds = seconds.pop(_RESIDUES, None)
        return Tuned(str(problem), seconds, residue_seconds)

    def _might_take_residues(self, problem: Problem) -> bool:
        product = problem.product
        sums = Arithmetic.of(product).sums
        if Options(arch=self._arch, precision=problem.precision).method_for(sums) == "native":
            return False
        side = self._arch.residue_sides.get(sums.to_string(), _USUAL_SIDE)
        return not why_no_residues(self._arch, product) and estimated_gain(product.whole_extents, side // _REACH) >= 0

    def _problems(self, source: Any, arguments: tuple, named: dict[str, Any], precision: str) -> Iterator[Problem]:
        """The call's products that have tilings to choose among."""
        own = Source(source)
        given, wanted = own.arguments(arguments, named)
        graph = own.graph(wanted, given)
        expand_for_call(sdfg := graph.sdfg, Options.parse(self._arch, precision=precision))
        symbols = sdfg.constants | Signature(sdfg, [], graph.defaults).bind(graph.named(given)).scalars
        for check, state in sdfg.all_nodes_recursive():
            if isinstance(check, ProductCheck) and check.types and check.tilings[0].is_staged and not check.has_lookups:
                extents = (in_outermost_symbols(state.sdfg, extent) for extent in (*check.extents, check.count))
                sizes = [None if extent is None else evaluate(extent, symbols) for extent in extents]
                if None in sizes:
                    warnings.warn(f"{check.subject} is not tuned: its sizes change within a call.", stacklevel=4)
                elif len(known := tuple(size for size in sizes if size and size > 0)) == len(sizes):
                    problem = Problem(tuple(map(as_dtype, check.types)), check.layout, known, precision)
                    if problem.is_checkable and reads_alike(check.tilings[0], self.candidates(problem)[0]):
                        yield problem
