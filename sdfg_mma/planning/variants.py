"""The tilings that a graph carries for one product, and the rule by which each call picks one."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.planning.cost import Estimate, Size, best_estimate, estimate, slices_that_fill, slices_that_fit
from sdfg_mma.planning.formulas import Formula, Number
from sdfg_mma.planning.in_load import in_load_conditions, in_load_tiling
from sdfg_mma.planning.ranking import LARGE_PROBE, Ranking, size_of
from sdfg_mma.planning.tilings import FEW, LARGE, Constraints, holds_strips, legal_tilings, vector_tiling
from sdfg_mma.planning.winners import SizeClass, Winners, winners_for
from sdfg_mma.product.product import Product

_MOST_VARIANTS = 6  # each lengthens every expansion, though only those that are launched are built
_LEAST_GAIN = 1.1  # at some size, for one more to be worth that
_PROBES = (
    LARGE_PROBE,
    (LARGE, LARGE, 512, 1),
    (LARGE, 1152, 512, 1),
    *((side, side, side, 1) for side in (4200, 2048, 1536, 1024, 512)),
    (16, LARGE, LARGE, 1),
    (128, 128, 65536, 1),
    (128, 256, LARGE, 1),
    (128, 128, 128, 1024),
)
_GROUP_PROBES = (LARGE_PROBE, (LARGE, 1408, 2048, 64), (512, 4096, 4096, 64), (1024, 256, 256, 16))  # by their count
_FOLDED_PROBES = (LARGE_PROBE, (200_000, 64, 576, 1), (50_000, 256, 2304, 1), (576, 64, 200_000, 1))
_INPUTS = ("m", "n", "k", "count", "input_bytes", "sms")  # as a VariantChoice names them, less an underscore


@dataclass(frozen=True)
class Variants:
    """The first tiling serves large sizes. `rule` is the code of a VariantChoice; without one there is no choice."""

    tilings: tuple[MmaTiling, ...]
    rule: str = ""
    explanation: str = "The tiling was given."

    def with_stand_in(self, direct: MmaTiling, staged: int) -> "Variants":
        """The direct tiling takes the place of the staged ones, which come first."""
        if staged == len(self.tilings):
            return Variants((direct,), explanation=self.explanation)
        renumbering = f"if _variant < {staged}:\n    _variant = 0\n    _parts = 1\nelse:\n    _variant -= {staged - 1}"
        return Variants((direct, *self.tilings[staged:]), f"{self.rule}\n{renumbering}", self.explanation)


def choose_variants(arch: GpuArch, product: Product, constraints: Constraints, winners: Winners) -> Variants:
    legal = legal_tilings(arch, product, constraints)
    in_load = in_load_tiling(arch, product) if legal[0].is_staged and not constraints.has_hints else None
    conditions = in_load_conditions(product) if in_load else None
    if in_load and conditions == []:
        return Variants((in_load,), explanation="With so few rows, the prologue runs where its operand is loaded.")
    probes = _GROUP_PROBES if product.groups else _FOLDED_PROBES if product.has_folded_factor else _PROBES
    sizes = [size_of(arch, product, probe) for probe in probes]
    sizes = list(dict.fromkeys(sizes[:1] if constraints.has_hints else sizes))
    is_special = (
        constraints.has_hints or product.lookups or product.has_folded_factor or product.half or product.related
    )
    measured = {} if is_special else _applicable(product, constraints, winners, legal)
    rule = _Rule(arch, product)
    is_constant = all(extent.is_number for extent in (*product.whole_extents, product.count))
    if not (is_constant and measured):
        for tiling in _most_useful(arch, tuple(legal), tuple(sizes)):
            rule.offer(tiling)
    explanations = [repr(Ranking(arch, legal, sizes[0]))]
    explanations += [repr(Ranking(arch, rule.tilings, size)) for size in sizes[1:] if len(rule.tilings) > 1]
    for bounds, tiling in measured.items():
        rule.prescribe(tiling, bounds)
        explanations.insert(0, "Measured to be fastest up to {} x {} x {}, {} times: {}".format(*bounds, tiling))
    if in_load and conditions:
        rule.offer_only(in_load, where=" and ".join(conditions))
    if constraints.allow_plain_loops and legal[0].is_staged and not (product.lookups or product.strip_axes):
        for role, name, few in zip("BA", "mn", product.whole_extents, strict=False):
            if not few.is_number:
                rule.offer_only(vector_tiling(product, role), where=f"_{name} <= {FEW}")
    has_choice = len(rule.tilings) > 1 or rule.tilings[0].k_parts > 1
    return Variants(tuple(rule.tilings), "\n".join(rule.lines) if has_choice else "", "\n\n".join(explanations))


def _applicable(
    product: Product, constraints: Constraints, winners: Winners, legal: list[MmaTiling]
) -> dict[SizeClass, MmaTiling]:
    """Those that read the same packed operands as the model's tilings."""
    return {
        bounds: tiling
        for bounds, (tiling, _) in winners_for(product, constraints.precision, winners).items()
        if any(reads_alike(tiling, one) for one in legal) and holds_strips(product, tiling)
    }


def reads_alike(one: MmaTiling, other: MmaTiling) -> bool:
    """Whether two tilings have one arithmetic, and take their operands in one form."""

    def form(tiling: MmaTiling) -> tuple:
        instruction, planes = tiling.instruction, tiling.planes[::-1] if tiling.swapped else tiling.planes
        kind = instruction.threads, instruction.k, instruction.tensor_cores, instruction.accumulator_type
        return *kind, tiling.operand_types, planes, tiling.is_staged, tiling.gathers

    return form(one) == form(other)


@functools.lru_cache(maxsize=256)
def _most_useful(arch: GpuArch, legal: tuple[MmaTiling, ...], sizes: tuple[Size, ...]) -> list[MmaTiling]:
    """The best for the first size, and whichever gain most over all sizes. Each may cut K if some size wants it."""
    table = {tiling: [best_estimate(arch, tiling, size) for size in sizes] for tiling in legal}

    def fastest(tilings: Sequence[MmaTiling]) -> list[Estimate]:
        columns = zip(*(table[tiling] for tiling in tilings), strict=True)
        return [min(column, key=lambda one: one.cycles) for column in columns]

    def best_beside(others: Sequence[MmaTiling]) -> tuple[MmaTiling, float]:
        """Also its largest gain at any size."""
        times = [one.cycles for one in fastest(others)]
        gains = {
            tiling: [max(1, time / one.cycles) for time, one in zip(times, row, strict=True)]
            for tiling, row in table.items()
        }
        best = max(gains, key=lambda tiling: math.prod(gains[tiling]))
        return best, max(gains[best])

    chosen = [min(legal, key=lambda tiling: table[tiling][0].cycles)]
    while len(chosen) < _MOST_VARIANTS and (found := best_beside(chosen))[1] >= _LEAST_GAIN:
        chosen.append(found[0])
    for place in range(1, len(chosen)):  # an early choice was a compromise for sizes that later ones serve
        chosen[place], _ = best_beside(chosen[:place] + chosen[place + 1 :])

    tilings = []
    for tiling in dict.fromkeys(chosen):
        slices = max((one.slices for one in fastest(chosen) if one.tiling == tiling), default=1)
        tilings.append(tiling if slices > 1 and len(sizes) > 1 else dataclasses.replace(tiling, k_parts=slices))
    return tilings


class _Rule:
    """Writes the statements that set _variant and _parts. Later ones overrule earlier ones."""

    def __init__(self, arch: GpuArch, product: Product) -> None:
        self.tilings: list[MmaTiling] = []
        self.lines = ["_variant = 0", "_parts = 1", f"_fastest = int64_t({2**63 - 1})"]
        inputs: dict[str, Number] = {name: Formula(f"_{name}") for name in _INPUTS}
        if product.groups:
            inputs["groups"] = Formula("_groups")
        self._size = dataclasses.replace(size_of(arch, product), **inputs)
        self._arch, self._names = arch, 0

    def offer(self, tiling: MmaTiling) -> None:
        """Taken where the model finds it the fastest."""
        variant = self._number(tiling)
        for slices in [1, self._let("slices", slices_that_fill(tiling, self._size))] if tiling.k_parts > 1 else [1]:
            cycles = self._let("cycles", estimate(self._arch, tiling, self._size, slices, self._let).cycles)
            self._take(f"{cycles} < _fastest", variant, slices, f"_fastest = {cycles}")

    def offer_only(self, tiling: MmaTiling, where: str) -> None:
        before, self.lines = self.lines, [f"_fastest = int64_t({2**63 - 1})"]
        self.offer(tiling)
        self.lines = [*before, f"if {where}:", *(f"    {line}" for line in self.lines)]

    def prescribe(self, tiling: MmaTiling, bounds: SizeClass) -> None:
        tests = (f"{bound // 2} < _{name} and _{name} <= {bound}" for name, bound in zip(_INPUTS, bounds, strict=False))
        self._take(" and ".join(tests), self._number(tiling), slices_that_fit(tiling, self._size, tiling.k_parts))

    def _take(self, condition: str, variant: int, slices: Number, *more: str) -> None:
        statements = f"_variant = {variant}", f"_parts = {slices}", *more
        self.lines += [f"if {condition}:", *(f"    {statement}" for statement in statements)]

    def _number(self, tiling: MmaTiling) -> int:
        """Tilings that differ only in their slices of K share a kernel."""
        for number, other in enumerate(self.tilings):
            if dataclasses.replace(other, k_parts=tiling.k_parts) == tiling:
                self.tilings[number] = max(other, tiling, key=lambda one: one.k_parts)
                return number
        self.tilings.append(tiling)
        return len(self.tilings) - 1

    def _let(self, name: str, value: Number) -> Number:
        self._names += 1
        self.lines.append(f"_{name}_{self._names} = int64_t({value})")
        return Formula(f"_{name}_{self._names}")
