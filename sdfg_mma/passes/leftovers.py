"""Products that we could not expand. DaCe's own expansions are silently wrong on too many kinds to be given any."""

from collections.abc import Mapping

from dace import nodes

from sdfg_mma.errors import MmaError
from sdfg_mma.product.reading import is_ours, is_product


def check_leftovers(refusals: Mapping[nodes.Node, str]) -> None:
    """Raises, unless the user has chosen another implementation for each."""
    for node, reason in refusals.items():
        if is_product(node) and is_ours(node):
            raise MmaError(f"{node.label}: {reason} It is not left to DaCe, unless you set its implementation.")
