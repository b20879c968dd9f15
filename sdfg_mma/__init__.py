"""Tensor-core matrix products as DaCe graphs. Importing registers the implementation "MMA" and changes no default."""

from sdfg_mma.arch import GpuArch, MmaInstruction, MmaTiling, get_arch
from sdfg_mma.blas import symm, symv, trmm
from sdfg_mma.emulator import Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.expansions.blocks import (
    create_eltwise_add_block,
    create_fragment_fill,
    create_fragment_load,
    create_fragment_mma,
    create_fragment_store,
)
from sdfg_mma.expansions.k_loops import k_loops
from sdfg_mma.expansions.standalone import choose_tiling, expand_mma_standalone, rank_tilings
from sdfg_mma.fusion.transformations import (
    BatchLoop,
    BatchMap,
    FuseChain,
    FuseEpilogue,
    FusePrologue,
    RecognizeContraction,
)
from sdfg_mma.passes.expander import GpuMmaExpander
from sdfg_mma.passes.optimize import MmaPass, optimize
from sdfg_mma.product.layout import TensorLayout
from sdfg_mma.runtime.program import compile
from sdfg_mma.runtime.tuning import tune

__all__ = [
    "BatchLoop",
    "BatchMap",
    "Emulator",
    "FuseChain",
    "FuseEpilogue",
    "FusePrologue",
    "GpuArch",
    "GpuMmaExpander",
    "MmaError",
    "MmaInstruction",
    "MmaPass",
    "MmaTiling",
    "RecognizeContraction",
    "TensorLayout",
    "choose_tiling",
    "compile",
    "create_eltwise_add_block",
    "create_fragment_fill",
    "create_fragment_load",
    "create_fragment_mma",
    "create_fragment_store",
    "expand_mma_standalone",
    "get_arch",
    "k_loops",
    "optimize",
    "rank_tilings",
    "symm",
    "symv",
    "trmm",
    "tune",
]
