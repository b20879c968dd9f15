"""Whether two graphs have the same structure."""

import dace

from sdfg_mma.testing.control_flow import outline_of
from sdfg_mma.testing.difference import describe_difference
from sdfg_mma.testing.listing import Listing


def listing_of(sdfg: dace.SDFG) -> Listing:
    """The canonical text: two graphs have the same one only if they have the same structure."""
    return Listing.of(outline_of(sdfg))


def assert_same_graph(a: dace.SDFG, b: dace.SDFG) -> None:
    """Raises an AssertionError that shows the difference, unless the graphs differ only in ids, order and own names."""
    __tracebackhide__ = True
    if difference := describe_difference(listing_of(a), listing_of(b)):
        raise AssertionError(f"The graphs differ (- first, + second):\n{difference}")
