"""The order in which a scope's statements take in their neighbours."""

from collections.abc import Callable

from sdfg_mma.fusion.epilogues import fuse_epilogue, fuse_start
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.merging import merge_siblings, merge_with_producers
from sdfg_mma.fusion.operands import fuse_operands
from sdfg_mma.fusion.prologues import fuse_prologue
from sdfg_mma.fusion.strips import fuse_reductions
from sdfg_mma.fusion.target import Target


def fuse_neighbours(flow: Flow) -> bool:
    """A map between two products joins the first, where it changes no bit; a transpose joins the second, for free."""
    rounds = sum(fuse_prologue(flow, product, only_moves=True) + fuse_start(flow, product) for product in flow.products)
    while True:
        moved = [fuse_epilogue(flow, product) for product in flow.products]
        moved += [fuse_prologue(flow, product) for product in flow.products]
        if not any(moved):
            return rounds > 0
        rounds += 1


def fuse_statements(flow: Flow, target: Target | None) -> None:
    """What the products leave merges into as few kernels as it can, and they are offered those again.

    Reductions and computed operands bind a product to some tilings, so they move only where it may choose one.
    """
    rounds: list[Callable[[Flow], bool]] = [fuse_neighbours, merge_with_producers]
    if target is not None:
        rounds.append(lambda _: any([fuse_reductions(flow, product, target) for product in flow.products]))
        rounds.append(lambda _: any([fuse_operands(flow, product, target) for product in flow.products]))
    rounds.append(merge_siblings)
    while True:
        for product in flow.products:
            product.refusals.clear()  # the last round changes nothing, so its reasons hold
        if not any(step(flow) for step in rounds):
            return
