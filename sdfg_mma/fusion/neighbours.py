"""The order in which a scope's statements take in their neighbours."""

from sdfg_mma.fusion.epilogues import fuse_epilogue
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.merging import merge_siblings, merge_with_producers
from sdfg_mma.fusion.prologues import fuse_prologue


def fuse_neighbours(flow: Flow) -> bool:
    """A map between two products joins the first, where it changes no bit; a transpose joins the second, for free."""
    rounds = sum(fuse_prologue(flow, product, only_moves=True) for product in flow.products)
    while True:
        moved = [fuse_epilogue(flow, product) for product in flow.products]
        moved += [fuse_prologue(flow, product) for product in flow.products]
        if not any(moved):
            return rounds > 0
        rounds += 1


def fuse_statements(flow: Flow) -> None:
    """What the products leave merges into as few kernels as it can, and they are offered those again."""
    fuse_neighbours(flow)
    while True:
        for product in flow.products:
            product.refusals.clear()  # the last round changes nothing, so its reasons hold
        moved = [merge_with_producers(flow), fuse_neighbours(flow)]
        if not any(moved) and not merge_siblings(flow):
            return
