"""Hardware as data: instructions, fragment layouts, swizzles, GPUs and tilings."""

from sdfg_mma.arch.fragment_layout import LANE, VALUE, FragmentLayout
from sdfg_mma.arch.gpus import KNOWN_ARCHS, SM_80, SM_90, GpuArch, get_arch
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.arch.tiling import MmaTiling

__all__ = [
    "KNOWN_ARCHS",
    "LANE",
    "SM_80",
    "SM_90",
    "VALUE",
    "FragmentLayout",
    "GpuArch",
    "MmaInstruction",
    "MmaTiling",
    "get_arch",
]
