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
from sdfg_mma.nodes.cluster import FragmentReceive, FragmentSend
from sdfg_mma.nodes.fragment_memory import FragmentLoad, FragmentStore
from sdfg_mma.nodes.fused import FragmentPrepare, StripReduction
from sdfg_mma.nodes.headings import MapHeading, ProductCheck
from sdfg_mma.nodes.holds import HeldBytes, Hold, MustFill, ReleaseHolds
from sdfg_mma.nodes.host import (
    AlignmentTest,
    Evaluate,
    FaultFlag,
    SmCount,
    TensorMapEncode,
    VariantChoice,
    Workspace,
    WorkspaceOrMatrix,
    WorkspaceTest,
)
from sdfg_mma.nodes.indices import IndexLoad, ReportFault, WarpAny, WarpUniform
from sdfg_mma.nodes.mma import FragmentMma
from sdfg_mma.nodes.packing import TilePack
from sdfg_mma.nodes.patches import PatchCopy
from sdfg_mma.nodes.queues import AsyncCommit, AsyncFence, AsyncWait
from sdfg_mma.nodes.reductions import ReductionStart, ReductionStep, TeamReduction
from sdfg_mma.nodes.residues import AnyByte, ResidueJoin, ResidueSplit
from sdfg_mma.nodes.roles import Elect, GridSize, SetRegisters, WaveIndex
from sdfg_mma.nodes.rows import FragmentAsOperand, RowReduction, RowScale, RowShift
from sdfg_mma.nodes.runs import RunLoad, RunStore
from sdfg_mma.nodes.tile_copies import TileLoad, TileStore
from sdfg_mma.nodes.tma import TensorMapPrefetch, TmaLoad, TmaStore
from sdfg_mma.product.fused import FusedAttention, FusedMap, FusedProduct, GroupedProduct, ProductChain
from sdfg_mma.product.structured import Symm, Symv, Syrk, Trmm

__all__ = [
    "AlignmentTest",
    "AnyByte",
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
    "FaultFlag",
    "FragmentAdd",
    "FragmentAsOperand",
    "FragmentConvert",
    "FragmentDoubt",
    "FragmentFill",
    "FragmentLaneSum",
    "FragmentLoad",
    "FragmentMma",
    "FragmentPrepare",
    "FragmentReceive",
    "FragmentScale",
    "FragmentSend",
    "FragmentStore",
    "FragmentTranspose",
    "FusedAttention",
    "FusedMap",
    "FusedProduct",
    "GridSize",
    "GroupedProduct",
    "HeldBytes",
    "Hold",
    "IndexLoad",
    "MapHeading",
    "MustFill",
    "PatchCopy",
    "ProductChain",
    "ProductCheck",
    "ReductionStart",
    "ReductionStep",
    "ReleaseHolds",
    "ReportFault",
    "ResidueJoin",
    "ResidueSplit",
    "RowReduction",
    "RowScale",
    "RowShift",
    "RunLoad",
    "RunStore",
    "SetRegisters",
    "SmCount",
    "StripReduction",
    "Symm",
    "Symv",
    "Synchronize",
    "Syrk",
    "TeamReduction",
    "TensorMapEncode",
    "TensorMapPrefetch",
    "TileLoad",
    "TilePack",
    "TileStore",
    "TmaLoad",
    "TmaStore",
    "Trmm",
    "VariantChoice",
    "WarpAny",
    "WarpUniform",
    "WaveIndex",
    "Workspace",
    "WorkspaceOrMatrix",
    "WorkspaceTest",
]
