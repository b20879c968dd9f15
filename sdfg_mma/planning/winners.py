"""Tilings that were measured to be the fastest, and the products that they apply to."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.product.product import Product

SizeClass: TypeAlias = tuple[int, ...]  # M, N, K and the count, each rounded up to a power of two


class Winner(NamedTuple):
    tiling: MmaTiling
    takes_residues: bool | None = None  # whether they were faster still; None if they were not timed


Winners: TypeAlias = Mapping[tuple[str, str, SizeClass], Winner]  # by types, layout and size class


def size_class(*extents: int) -> SizeClass:
    return tuple(1 << max(0, extent - 1).bit_length() for extent in extents)


def types_and_layout(product: Product, precision: str) -> tuple[str, str]:
    return "{} x {} -> {}, {}".format(*product.type_names, precision), product.majors


def winners_for(product: Product, precision: str, winners: Winners) -> dict[SizeClass, Winner]:
    """Those that a call might fall under."""
    known = [size_class(int(n))[0] if n.is_number else None for n in (*product.whole_extents, product.count)]
    return {
        bounds: winners[types, layout, bounds]
        for types, layout, bounds in sorted(winners)
        if (types, layout) == types_and_layout(product, precision)
        and all(own in (None, bound) for own, bound in zip(known, bounds, strict=True))
    }
