"""Tensor-core matrix products as DaCe graphs. Importing registers the implementation "MMA" and changes no default."""

import importlib
from typing import TYPE_CHECKING, Any

from sdfg_mma.arch import GpuArch, MmaInstruction, MmaTiling, get_arch
from sdfg_mma.blas import symm, symv, syrk, trmm
from sdfg_mma.errors import MmaError
from sdfg_mma.expansions.blocks import (
    create_eltwise_add_block,
    create_fragment_fill,
    create_fragment_load,
    create_fragment_mma,
    create_fragment_store,
)
from sdfg_mma.expansions.choosing import choose_tiling, rank_tilings
from sdfg_mma.expansions.k_loops import k_loops
from sdfg_mma.expansions.standalone import expand_mma_standalone
from sdfg_mma.fusion.transformations import (
    BatchLoop,
    BatchMap,
    FuseChain,
    FuseEpilogue,
    FuseMaps,
    FusePrologue,
    RecognizeContraction,
)
from sdfg_mma.passes.expander import GpuMmaExpander
from sdfg_mma.passes.optimize import MmaPass, optimize
from sdfg_mma.product.layout import TensorLayout

if TYPE_CHECKING:
    from sdfg_mma import display, testing
    from sdfg_mma.emulator import Emulator
    from sdfg_mma.runtime.program import compile
    from sdfg_mma.runtime.tuning import tune

# These register nothing with DaCe, and would double the time that importing takes.
_ON_FIRST_USE = {"Emulator": "emulator", "compile": "runtime.program", "tune": "runtime.tuning"}
_SUBPACKAGES = ("display", "testing")

__all__ = [
    "BatchLoop",
    "BatchMap",
    "Emulator",
    "FuseChain",
    "FuseEpilogue",
    "FuseMaps",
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
    "display",
    "expand_mma_standalone",
    "get_arch",
    "k_loops",
    "optimize",
    "rank_tilings",
    "symm",
    "symv",
    "syrk",
    "testing",
    "trmm",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
