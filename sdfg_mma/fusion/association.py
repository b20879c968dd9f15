"""(A @ B) @ C as A @ (B @ C), where that is far less work. It changes what overflows, so the user has to allow it."""

import dataclasses
import math

from dace import nodes

from sdfg_mma.arch.types import holds, is_integer
from sdfg_mma.fusion.alignment import common_parts, new_indices
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import ProductStatement
from sdfg_mma.planning.tilings import likely
from sdfg_mma.product.contraction import UNSCALED, Contraction
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.tensor import Tensor

_LEAST_GAIN = 2


def reassociate(flow: Flow, *, is_allowed: bool) -> bool:
    """One pair at a time. Returns whether it has changed any."""
    for second in reversed(flow.products):
        for outer in (second.work, second.work.commuted()) * _is_plain(second.work):
            try:
                first, inner = _producer(flow, second, outer)
                inner, gain = max(
                    ((one, _gain(one, outer)) for one in (inner, inner.commuted())), key=lambda way: way[1]
                )
                if gain >= _LEAST_GAIN and is_allowed:
                    return _reorder(flow, first, second, inner, outer)
            except Unfusable:
                continue
            if gain >= _LEAST_GAIN:
                offer = f"multiplying {inner.b.name} and {outer.b.name} first would take less work"
                second.refusals[first] = f"{offer}; reassociate=True allows that"
    return False


def _is_plain(work: Contraction) -> bool:
    has_form = work.related or work.half or any(work.prologues + work.triangles)
    return not has_form and work.scales == UNSCALED and not any(map(is_integer, work.operand_types))


def _producer(flow: Flow, second: ProductStatement, outer: Contraction) -> tuple[ProductStatement, Contraction]:
    """That of `outer`'s left factor, with its work in the same indices."""
    link, refusal = outer.a, Unfusable("no product alone gives its factor")
    first, *others = flow.graph.pred[link.access] or [None]
    uses = [source for source in second.sources if source.access is link.access]
    if others or first not in flow.products or uses[1:] or list(flow.graph.succ[link.access]) != [second]:
        raise refusal
    inner, names = first.work, new_indices({*first.work.extents, *outer.extents})
    if not _is_plain(inner) or inner.epilogue or inner.addend or inner.alpha != 1 or outer.conjugated[0]:
        raise refusal
    inner = inner.split({index: [(next(names), extent)] for index, extent in inner.extents.items()})
    parts = common_parts(link, inner.y, names)
    if not flow.is_private(link.access) or parts is None or any(own[1:] for side in parts for own in side.values()):
        raise refusal
    return first, inner.split(parts[1])


def _kept(inner: Contraction, outer: Contraction) -> list[str]:
    """The indices of the product of the two right factors."""
    needed = {*inner.a.own_indices, *outer.y.own_indices}
    return [index for index in dict.fromkeys(inner.b.own_indices + outer.b.own_indices) if index in needed]


def _gain(inner: Contraction, outer: Contraction) -> float:
    extents = inner.extents | outer.extents

    def work(*words: list[str]) -> int:
        return math.prod(max(1, likely(extents[index])) for index in set().union(*words))

    a, b, c, link = (tensor.own_indices for tensor in (inner.a, inner.b, outer.b, outer.a))
    return (work(a, b) + work(link, c)) / (work(b, c) + work(a, _kept(inner, outer)))


def _reorder(
    flow: Flow, first: ProductStatement, second: ProductStatement, inner: Contraction, outer: Contraction
) -> bool:
    flow.check_unchanged(inner.a, until=second, vanishing=None)
    if flow.is_before(first, outer.b.access) or clash_in(dataclasses.replace(outer, a=inner.a)):
        raise Unfusable("its last factor comes later, or it would overwrite its first")
    sdfg, old, kept, extents = flow.state.sdfg, outer.a, _kept(inner, outer), inner.extents | outer.extents
    dtype = old.dtype if holds(old.dtype, outer.b.dtype) else outer.result_type
    name, desc = sdfg.add_transient(
        "link", [extents[one] for one in kept] or [1], dtype, old.desc.storage, find_new_name=True
    )
    link = dataclasses.replace(
        Tensor.of(name, desc, (*kept,) or (None,)), access=nodes.AccessNode(name), root=(sdfg, name)
    )
    flags = inner.conjugated[1], outer.conjugated[1]
    flow.update(
        first, dataclasses.replace(inner, a=inner.b, b=outer.b, y=link, conjugated=flags, accumulator_type=None)
    )
    work = dataclasses.replace(
        outer, a=dataclasses.replace(inner.a, late=True), b=link, conjugated=(inner.conjugated[0], False)
    )
    flow.update(second, work.noting("reassociated", remark=REORDERS))
    return True
