"""Tilings that were measured to be the fastest, and the products that they apply to."""

from collections.abc import Mapping
from typing import TypeAlias

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.product.product import Product

SizeClass: TypeAlias = tuple[int, ...]  # M, N, K and the count, each rounded up to a power of two
Winners: TypeAlias = Mapping[tuple[str, str, SizeClass], MmaTiling]  # by types, layout and size class


def size_class(*extents: int) -> SizeClass:
    return tuple(1 << max(0, extent - 1).bit_length() for extent in extents)


def types_and_layout(product: Product, precision: str) -> tuple[str, str]:
    return "{} x {} -> {}, {}".format(*product.type_names, precision), product.majors
