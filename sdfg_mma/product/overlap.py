"""Whether operands may share memory."""

import itertools

from dace import data, subsets

from sdfg_mma.graph.extents import canonical
from sdfg_mma.product.contraction import Contraction, factor_of
from sdfg_mma.product.tensor import Tensor


def may_overlap(one: Tensor, other: Tensor) -> bool:
    if None in (one.root, other.root):  # a temporary that has no container yet
        return one.name == other.name
    if one.root != other.root:
        roots = [owner.arrays[name] for owner, name in (one.root, other.root)]
        may_alias = not any(desc.transient for desc in roots) and any(getattr(d, "may_alias", False) for d in roots)
        return may_alias or any(isinstance(desc, data.Reference) for desc in roots)
    if one.name != other.name:
        return True
    for own, others in zip(one.ranges, other.ranges, strict=True):
        gaps = canonical(others[0] - own[1]), canonical(own[0] - others[1])
        if any(gap.is_number and gap > 0 for gap in gaps):
            return False
    return subsets.intersects(one.memlet.subset, other.memlet.subset) is not False


def _have_one_owner(work: Contraction, role: str, result: Tensor) -> bool:
    return any(own is result for own in work.members[int(role.partition("_of_")[2] or 0)].results)


def clash_in(work: Contraction) -> Tensor | None:
    """An operand of which one block could overwrite what another has yet to read, or has written."""
    for result in work.results:
        for role, source in work.sources.items():
            # Each element is read by its writer.
            in_place = not factor_of(role) and source.is_same(result) and _have_one_owner(work, role, result)
            if not in_place and may_overlap(source, result):
                return source
    return next((one for one, other in itertools.combinations(work.results, 2) if may_overlap(one, other)), None)
