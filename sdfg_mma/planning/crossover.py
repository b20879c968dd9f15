"""The sizes at which residues are faster than the native kernel: as measured by `tune`, else as estimated."""

from dataclasses import dataclass, field

import sympy
from dace.symbolic import int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.graph.extents import Extent, at_least, at_most, upper_bound
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.winners import SizeClass, Winners, winners_for
from sdfg_mma.product.product import Product

Extents = tuple[Extent, Extent, Extent]
_ANY_EXTENT = 2**31
_WEIGHTS, _ONE = (1, 1, 3), 1024  # of M, N and K in what is not products


@dataclass(frozen=True)
class Crossover:
    side: int | None  # of the least cube for which they pay; 0 if they are wanted at any size, None if at none
    measured: dict[SizeClass, bool] = field(default_factory=dict)  # whether they won

    @classmethod
    def of(cls, arch: GpuArch, product: Product, precision: str, winners: Winners) -> "Crossover":
        side = arch.residue_sides.get(Arithmetic.of(product).sums.to_string())
        m, n, k = (_ANY_EXTENT if (bound := upper_bound(n)) is None else bound for n in product.whole_extents)
        timed = {} if product.half else winners_for(product, precision, winners)
        measured = {bounds: won for bounds, (_, won) in timed.items() if won is not None}
        return cls(side if side and estimated_gain((m, n, k), side) >= 0 else None, measured)

    def __str__(self) -> str:
        estimated = {0: "at any size", None: ""}.get(self.side, f"from about {self.side} cubed on")
        measured = (
            "{}up to {} x {} x {}, {} times, as measured".format("" if won else "not ", *bounds)
            for bounds, won in self.measured.items()
        )
        return ", and ".join(filter(None, [estimated, *measured]))

    def is_ever_reached(self, product: Product) -> bool:
        gain = self.gain(product)
        return bool(gain >= 0) if gain.is_number else self.side is not None or any(self.measured.values())

    def gain(self, product: Product, panel: Extents | None = None) -> sympy.Expr:
        """Not negative where they pay. `panel` is the part of the product that one conversion serves."""
        m, n, k = panel or product.whole_extents
        if product.half:  # as much is converted for half the products
            m, n = int_floor(m, 2), int_floor(n, 2)
        gain = sympy.Integer(-1) if self.side is None else estimated_gain((m, n, k), self.side)
        for bounds, won in self.measured.items():
            depth = _depth_within(bounds, (*product.whole_extents, product.count))
            gain = at_least(gain, depth) if won else at_most(gain, -1 - depth)
        return gain


def estimated_gain(extents: Extents, side: int) -> sympy.Expr:
    """Converting costs as 1/M + 1/N of the products, and reconstructing as 3/K."""
    costs = (int_floor(weight * _ONE * side, at_least(1, n)) for weight, n in zip(_WEIGHTS, extents, strict=True))
    return sympy.sympify(sum(_WEIGHTS) * _ONE - sum(costs) if side else 0)


def _depth_within(bounds: SizeClass, sizes: tuple[Extent, ...]) -> sympy.Expr:
    """Negative outside of the class."""
    depth: Extent = _ANY_EXTENT - 1
    for bound, size in zip(bounds, sizes, strict=True):
        depth = at_most(depth, at_most(size - bound // 2 - 1, bound - size))
    return depth
