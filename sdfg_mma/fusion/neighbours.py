"""The order in which a scope's products take in their neighbours."""

from sdfg_mma.fusion.epilogues import fuse_epilogue
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.prologues import fuse_prologue


def fuse_neighbours(flow: Flow) -> None:
    """A map between two products joins the first, where it changes no bit; a transpose joins the second, for free."""
    for product in flow.products:
        fuse_prologue(flow, product, only_moves=True)
    while True:
        moved = [fuse_epilogue(flow, product) for product in flow.products]
        moved += [fuse_prologue(flow, product) for product in flow.products]
        if not any(moved):
            return
