"""The legal tilings of a product, in the cost model's order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.cost import Estimate, Size, best_estimate
from sdfg_mma.planning.gathering import gathering_costs
from sdfg_mma.planning.tilings import LARGE, Constraints, legal_tilings, likely
from sdfg_mma.product.product import Product
from sdfg_mma.tables import Rows, as_html_table, as_table

Probe = tuple[int, int, int, int]  # stand-ins for a symbolic M, N, K and count
LARGE_PROBE = (LARGE, LARGE, LARGE, 1)
_FEWEST_GROUPS = 8  # that a symbolic count of them is taken to be
_MOST_ROWS = 24


class Ranking(Sequence[Estimate]):
    """The fastest first. Prints as a table of the figures that decide."""

    def __init__(self, arch: GpuArch, tilings: Sequence[MmaTiling], size: Size) -> None:
        self.size = size
        self._estimates = sorted((best_estimate(arch, one, size) for one in tilings), key=lambda one: one.cycles)

    def __getitem__(self, index: Any) -> Any:
        return self._estimates[index]

    def __len__(self) -> int:
        return len(self._estimates)

    @property
    def tilings(self) -> list[MmaTiling]:
        """Each with the slices of K that it takes at this size."""
        return [dataclasses.replace(one.tiling, k_parts=one.slices) for one in self]

    def __repr__(self) -> str:
        return f"{self._title()}\n{as_table(self._rows())}"

    def _repr_html_(self) -> str:
        return as_html_table(self._rows(), self._title())

    def _title(self) -> str:
        size = self.size
        times = f", {size.count} times," if size.count != 1 else ""
        cut = f": the best {_MOST_ROWS} of {len(self)} tilings" if len(self) > _MOST_ROWS else ""
        return f"{size.m} x {size.n} x {size.k}{times} on {size.sms} SMs{cut}"

    def _rows(self) -> Rows:
        rows = [("tiling", "blocks", "rounds", "wave efficiency", "loads", "modelled time")]
        for tiling, one in zip(self.tilings[:_MOST_ROWS], self, strict=False):
            figures = f"{one.wave_efficiency:.0%}", f"{one.loaded_bytes / 1e6:.1f} MB"
            slowdown = f"{one.cycles / max(1, self[0].cycles):.2f}"
            rows.append((str(tiling), str(one.blocks), str(one.rounds), *figures, slowdown))
        return rows


def size_of(arch: GpuArch, product: Product, probe: Probe = LARGE_PROBE) -> Size:
    """On the flagship card, with the probe's values for whatever has no constant bound."""
    m, n, k, count = map(likely, (*product.whole_extents, product.count), probe)
    n = m if product.half else n
    groups = likely(product.groups.count, max(probe[3], _FEWEST_GROUPS)) if product.groups else 0
    a, b = (likely(one.count, max(count, groups)) * one.dtype.bytes for one in (product.a, product.b))
    size = Size(
        m,
        n,
        k,
        count,
        int((a * m + b * n * product.factors) * k),
        arch.sm_count,
        product.result_type.bytes,
        groups,
        bool(product.half),
    )
    if not product.has_folded_factor:
        return size
    fastest = Arithmetic.of(product).fastest(arch)
    return dataclasses.replace(size, **gathering_costs(product, MmaTiling(instruction=fastest)))


def rank(arch: GpuArch, product: Product, constraints: Constraints, *, only_direct: bool = False) -> Ranking:
    """Symbolic sizes are taken to be large."""
    tilings = legal_tilings(arch, product, constraints, only_direct=only_direct)
    return Ranking(arch, tilings, size_of(arch, product))


def direct_tiling(arch: GpuArch, product: Product, precision: str = "full", *, strict: bool = False) -> MmaTiling:
    """Serves any sizes and strides."""
    return rank(arch, product, Constraints(precision=precision, strict=strict), only_direct=True).tilings[0]
