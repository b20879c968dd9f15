"""The tilings that a graph carries for one product, and the rule by which each call picks one."""

import dataclasses
import math
from dataclasses import dataclass

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.planning.cost import Size, best_estimate, estimate, parts_that_fill, parts_that_fit
from sdfg_mma.planning.formulas import Formula, Number
from sdfg_mma.planning.ranking import LARGE_PROBE, Ranking, size_of
from sdfg_mma.planning.tilings import FEW, LARGE, Constraints, legal_tilings, vector_tiling
from sdfg_mma.planning.winners import SizeClass, Winners, size_class, types_and_layout
from sdfg_mma.product.product import Product

_MOST_VARIANTS = 4  # each costs about a second of every build
_LEAST_GAIN = 1.1  # at some size, for one more to be worth that
_PROBES = (
    LARGE_PROBE,
    (LARGE, LARGE, 512, 1),
    (LARGE, 1152, 512, 1),
    *((side, side, side, 1) for side in (4200, 2048, 1024, 512)),
    (16, LARGE, LARGE, 1),
    (128, 128, 65536, 1),
    (128, 128, 128, 1024),
)
_INPUTS = ("m", "n", "k", "count", "input_bytes", "sms")  # as a VariantChoice names them, less an underscore


@dataclass(frozen=True)
class Variants:
    """The first tiling serves large sizes. `rule` is the code of a VariantChoice; without one there is no choice."""

    tilings: tuple[MmaTiling, ...]
    rule: str = ""
    explanation: str = "The tiling was given."


def choose_variants(arch: GpuArch, product: Product, constraints: Constraints, winners: Winners) -> Variants:
    legal, sizes = legal_tilings(arch, product, constraints), [size_of(arch, product, probe) for probe in _PROBES]
    sizes = list(dict.fromkeys(sizes[:1] if constraints.has_hints else sizes))
    measured = {} if constraints.has_hints else _applicable(product, constraints, winners, legal)
    rule = _Rule(arch, product.result_type.bytes)
    is_constant = all(extent.is_number for extent in _extents(product))
    if not (is_constant and measured):
        for tiling in _most_useful(arch, legal, sizes):
            rule.offer(tiling)
    explanations = [repr(Ranking(arch, legal, sizes[0]))]
    explanations += [repr(Ranking(arch, rule.tilings, size)) for size in sizes[1:] if len(rule.tilings) > 1]
    for bounds, tiling in measured.items():
        rule.prescribe(tiling, bounds)
        explanations.insert(0, "Measured to be fastest up to {} x {} x {}, {} times: {}".format(*bounds, tiling))
    if constraints.allow_vector_loop and legal[0].is_staged:
        for role, name, few in (("B", "m", product.m), ("A", "n", product.n)):
            if not few.is_number:
                rule.offer_only(vector_tiling(product, role), where=f"_{name} <= {FEW}")
    has_choice = len(rule.tilings) > 1 or rule.tilings[0].k_parts > 1
    return Variants(tuple(rule.tilings), "\n".join(rule.lines) if has_choice else "", "\n\n".join(explanations))


def _extents(product: Product) -> tuple:
    return product.m, product.n, product.k, product.count


def _applicable(
    product: Product, constraints: Constraints, winners: Winners, legal: list[MmaTiling]
) -> dict[SizeClass, MmaTiling]:
    """Those that a call might fall under, and that read the same packed operands as the model's tilings."""
    known = [size_class(int(extent))[0] if extent.is_number else None for extent in _extents(product)]
    kind, instructions = (
        types_and_layout(product, constraints.precision),
        {(one.instruction, one.planes) for one in legal},
    )
    return {
        bounds: tiling
        for (types, layout, bounds), tiling in sorted(winners.items(), key=lambda entry: entry[0])
        if (types, layout) == kind
        and all(own in (None, bound) for own, bound in zip(known, bounds, strict=True))
        and (tiling.instruction, tiling.planes) in instructions
        and tiling.main_loop == legal[0].main_loop
    }


def _most_useful(arch: GpuArch, legal: list[MmaTiling], sizes: list[Size]) -> list[MmaTiling]:
    """The best for the first size, then whichever gains most over all sizes. Each may cut K if some size wants it."""
    table = [[best_estimate(arch, tiling, size) for size in sizes] for tiling in legal]
    chosen = [min(table, key=lambda row: row[0].cycles)]
    while True:
        fastest = [min(column, key=lambda one: one.cycles) for column in zip(*chosen, strict=True)]
        gains = [[max(1, best.cycles / one.cycles) for best, one in zip(fastest, row, strict=True)] for row in table]
        gain = max(gains, key=math.prod)
        if len(chosen) == _MOST_VARIANTS or max(gain) < _LEAST_GAIN:
            break
        chosen.append(table[gains.index(gain)])
    tilings = []
    for tiling in (row[0].tiling for row in chosen):
        parts = max((one.parts for one in fastest if one.tiling is tiling), default=1)
        tilings.append(tiling if parts > 1 and len(sizes) > 1 else dataclasses.replace(tiling, k_parts=parts))
    return tilings


class _Rule:
    """Writes the statements that set _variant and _parts. Later ones overrule earlier ones."""

    def __init__(self, arch: GpuArch, result_element_bytes: int) -> None:
        self.tilings: list[MmaTiling] = []
        self.lines = ["_variant = 0", "_parts = 1", f"_fastest = int64_t({2**63 - 1})"]
        inputs = {name: Formula(f"_{name}") for name in _INPUTS}
        self._arch, self._size, self._names = arch, Size(**inputs, result_element_bytes=result_element_bytes), 0

    def offer(self, tiling: MmaTiling) -> None:
        """Taken where the model finds it the fastest."""
        variant = self._number(tiling)
        for parts in [1, self._let("parts", parts_that_fill(tiling, self._size))] if tiling.k_parts > 1 else [1]:
            cycles = self._let("cycles", estimate(self._arch, tiling, self._size, parts, self._let).cycles)
            self._take(f"{cycles} < _fastest", variant, parts, f"_fastest = {cycles}")

    def offer_only(self, tiling: MmaTiling, where: str) -> None:
        before, self.lines = self.lines, [f"_fastest = int64_t({2**63 - 1})"]
        self.offer(tiling)
        self.lines = [*before, f"if {where}:", *(f"    {line}" for line in self.lines)]

    def prescribe(self, tiling: MmaTiling, bounds: SizeClass) -> None:
        tests = (f"{bound // 2} < _{name} and _{name} <= {bound}" for name, bound in zip(_INPUTS, bounds, strict=False))
        self._take(" and ".join(tests), self._number(tiling), parts_that_fit(tiling, self._size, tiling.k_parts))

    def _take(self, condition: str, variant: int, parts: Number, *more: str) -> None:
        statements = f"_variant = {variant}", f"_parts = {parts}", *more
        self.lines += [f"if {condition}:", *(f"    {statement}" for statement in statements)]

    def _number(self, tiling: MmaTiling) -> int:
        """Tilings that differ only in their parts of K share a kernel."""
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
