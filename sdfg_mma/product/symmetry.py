"""Telling a product whose factors are each other's transpose, so that one triangle of it gives the other."""

import dataclasses

import sympy

from sdfg_mma.arch.types import is_complex
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.forms import OTHER_SQUARE, SQUARE, Triangle


def with_symmetry(work: Contraction) -> Contraction:
    """Any other product stays as it is."""
    a, b, y = (set(tensor.own_indices) for tensor in (work.a, work.b, work.y))
    sides = [*(a - b), *(b - a)]
    is_plain = not (work.half or work.related or work.lookups or any(work.prologues + work.triangles))
    if not is_plain or len(sides) != 2 or len(a) != len(b) or not y.issuperset(sides) or work.extents[sides[0]] == 1:
        return work
    if not work.a.renamed({sides[0]: sides[1]}).is_same(work.b) or any(one.reductions for one in work.programs):
        return work
    is_hermitian = is_complex(work.a.dtype) and work.conjugated[0] != work.conjugated[1]
    types = symbols_of(work.scales) | work.symbol_types
    has_complex_scale = any(one.has(sympy.I) for one in work.scales) or any(
        is_complex(types[name]) for name in symbols_of(work.scales)
    )
    if is_hermitian and has_complex_scale:
        return work
    parts = {index: [(name, work.extents[index])] for index, name in zip(sides, (SQUARE, OTHER_SQUARE), strict=True)}
    return dataclasses.replace(work.split(parts), half=Triangle(lower=True, mirrored=True, hermitian=is_hermitian))
