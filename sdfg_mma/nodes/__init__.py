"""The library nodes of an expanded product. Saved graphs refer to each by its name in this module."""

from sdfg_mma.nodes.arithmetic import (
    FragmentAdd,
    FragmentConvert,
    FragmentDoubt,
    FragmentFill,
    FragmentLaneSum,
    FragmentScale,
    FragmentTranspose,
)
from sdfg_mma.nodes.barriers import (
    AwaitPreviousKernel,
    BarrierArrive,
    BarrierExpect,
    BarrierInit,
    BarrierWait,
    Synchronize,
)
from sdfg_mma.nodes.block import Block
from sdfg_mma.nodes.fragment_memory import FragmentLoad, FragmentStore
from sdfg_mma.nodes.host import (
    AlignmentTest,
    Evaluate,
    SmCount,
    TensorMapEncode,
    VariantChoice,
    Workspace,
    WorkspaceOrMatrix,
)
from sdfg_mma.nodes.mma import FragmentMma
from sdfg_mma.nodes.packing import TilePack
from sdfg_mma.nodes.patches import IndexLoad, PatchCopy
from sdfg_mma.nodes.product_check import ProductCheck
from sdfg_mma.nodes.queues import AsyncCommit, AsyncFence, AsyncWait
from sdfg_mma.nodes.roles import Elect, SetRegisters, WaveIndex
from sdfg_mma.nodes.tile_copies import TileLoad, TileStore
from sdfg_mma.nodes.tma import TensorMapPrefetch, TmaLoad, TmaStore
from sdfg_mma.product.fused import FusedProduct, ProductChain
from sdfg_mma.product.structured import Symm, Symv, Trmm

__all__ = [
    "AlignmentTest",
    "AsyncCommit",
    "AsyncFence",
    "AsyncWait",
    "AwaitPreviousKernel",
    "BarrierArrive",
    "BarrierExpect",
    "BarrierInit",
    "BarrierWait",
    "Block",
    "Elect",
    "Evaluate",
    "FragmentAdd",
    "FragmentConvert",
    "FragmentDoubt",
    "FragmentFill",
    "FragmentLaneSum",
    "FragmentLoad",
    "FragmentMma",
    "FragmentScale",
    "FragmentStore",
    "FragmentTranspose",
    "FusedProduct",
    "IndexLoad",
    "PatchCopy",
    "ProductChain",
    "ProductCheck",
    "SetRegisters",
    "SmCount",
    "Symm",
    "Symv",
    "Synchronize",
    "TensorMapEncode",
    "TensorMapPrefetch",
    "TileLoad",
    "TilePack",
    "TileStore",
    "TmaLoad",
    "TmaStore",
    "Trmm",
    "VariantChoice",
    "WaveIndex",
    "Workspace",
    "WorkspaceOrMatrix",
]
