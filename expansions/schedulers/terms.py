"""A sum of products: the K blocks of its terms follow each other."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import sympy

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import at_least, at_most
from sdfg_mma.planning.plan import Plan


class TermWork(NamedTuple):
    plan: Plan
    work: WorkTile  # with K counted within the term
    rescale: sympy.Expr  # what the sums are multiplied by after it, so that each term gets its coefficient


def terms_of(g: DeviceBuilder, plan: Plan, work: WorkTile) -> Iterator[TermWork]:
    """Any other product is its own only term."""
    *others, last = terms = plan.terms
    if not others:
        yield TermWork(plan, work, sympy.S.One)
        return
    coefficients, start = [*(one.product.alpha for one in others), sympy.S.One, sympy.S.One], sympy.S.Zero
    for term, (own, following) in zip(terms, itertools.pairwise(coefficients), strict=True):
        space = term.space
        first, stop = (
            g.evaluate("term_block", at_most(space.k_blocks, at_least(0, end - start))) for end in work.k_blocks
        )
        elements = space.k_depth * first, at_most(space.extents[2], space.k_depth * stop)
        within = dataclasses.replace(
            work, k_blocks=(first, stop), k_elements=elements, may_be_empty=True, goes_on=term is not last
        )
        yield TermWork(term, within, own / following)
        start += space.k_blocks
