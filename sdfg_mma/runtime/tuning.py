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
from sdfg_mma.planning.ranking import rank
from sdfg_mma.planning.tilings import Constraints
from sdfg_mma.planning.variants import reads_alike
from sdfg_mma.planning.winners import size_class, types_and_layout
from sdfg_mma.runtime.clock import Calls, interleaved
from sdfg_mma.runtime.devices import choose_device
from sdfg_mma.runtime.program import compile
from sdfg_mma.runtime.samples import Problem, Samples
from sdfg_mma.runtime.signature import Signature
from sdfg_mma.runtime.sizes import evaluate
from sdfg_mma.runtime.tuning_file import check_writable, store_winners
from sdfg_mma.tables import as_table

Clock = Callable[[Mapping[MmaTiling, Calls]], Mapping[MmaTiling, list[float]]]


@dataclass(frozen=True)
class Tuned:
    """The measurements for one product. Prints as a table."""

    name: str
    seconds: dict[MmaTiling, float]  # medians, in the cost model's order

    @property
    def winner(self) -> MmaTiling:
        return min(self.seconds, key=self.seconds.__getitem__)

    def __repr__(self) -> str:
        rows = [
            (str(one), f"{time * 1e6:.1f} us", "stored" * (one == self.winner)) for one, time in self.seconds.items()
        ]
        return f"{self.name}\n{as_table(rows)}"


def tune(
    program_or_sdfg: DaceProgram | dace.SDFG,
    /,
    *arguments: Any,
    precision: str = "full",
    candidates: int = 8,
    **named: Any,
) -> list[Tuned]:
    """Times the best tilings for each product of a call, and stores the winners for `compile`.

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
                store_winners(card, {key: results[-1].winner})
        return results

    def candidates(self, problem: Problem) -> list[MmaTiling]:
        return rank(self._arch, problem.product, Constraints(precision=problem.precision)).tilings

    def measure(self, problem: Problem, tilings: Sequence[MmaTiling], tick: Callable[[], Any] = lambda: None) -> Tuned:
        """Only tilings that give the right result are timed."""
        samples, contenders = Samples(problem, sys.modules["cupy"] if self._device == "gpu" else np), {}
        for tiling in tilings:
            run = compile(problem.graph(), self._arch, self._device, tiling=tiling)
            calls = [run.prepare(**operands) for operands in samples.sets]
            if samples.is_right(calls[0]):
                contenders[tiling] = calls
            else:
                warnings.warn(f"({tiling}) gave a wrong result at {problem}: please report this.", stacklevel=4)
            tick()
        if not contenders:
            raise MmaError(f"No tiling gave the right result at {problem}: please report this.")
        return Tuned(str(problem), {one: statistics.median(times) for one, times in self._clock(contenders).items()})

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
