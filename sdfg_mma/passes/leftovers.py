"""Products that we could not expand. DaCe's own expansions are silently wrong on too many kinds to be given any."""

import dace

from sdfg_mma.errors import MmaError
from sdfg_mma.passes.decisions import product_nodes
from sdfg_mma.passes.report import Report
from sdfg_mma.product.reading import is_ours


def check_leftovers(sdfg: dace.SDFG, report: Report) -> None:
    """Raises, unless the user has chosen another implementation for each."""
    reasons = [entry.reason for entry in report if not entry.expanded]
    for (_, node), reason in zip(product_nodes(sdfg), reasons, strict=True):
        if is_ours(node):
            raise MmaError(f"{node.label}: {reason} It is not left to DaCe, unless you set its implementation.")
