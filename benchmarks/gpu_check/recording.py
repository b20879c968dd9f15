"""Small results on real-valued data, whose every bit CI then asks of the emulator."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import sdfg_mma
from benchmarks.gpu_check import ROOT, compile_whole
from cases.configurations import CONFIGURATIONS, Operands

KEPT = ROOT / "cases" / "hardware_results"
_RECORDED = (
    *("direct", "direct_one_warp", "pipelined_deep", "specialized_k_major", "specialized_wide"),
    *("float64", "float32", "tf32", "fp8", "vector_along_k"),
)
_REHEARSED = ("specialized_k_major",)


def arch_of(device: str) -> sdfg_mma.GpuArch:
    return sdfg_mma.get_arch(None if device == "gpu" else "sm_90")


def recorded_names(device: str) -> list[str]:
    """Those whose instruction this GPU has."""
    arch = arch_of(device)
    instructions = {
        name: CONFIGURATIONS[name].tiling.instruction for name in (_RECORDED if device == "gpu" else _REHEARSED)
    }
    return [name for name, one in instructions.items() if one in arch.instructions or not one.tensor_cores]


def compile_recorded(name: str, arch: str, device: str) -> Any:
    """For the GPU that records, since each generation adds up in its own way."""
    return compile_whole(dataclasses.replace(CONFIGURATIONS[name], arch=arch).expand(), device)


def record(folder: Path, device: str) -> dict[str, Any]:
    """Stores what the device computes, and asks the same of the emulator. A GPU's results are kept for CI."""
    arch = arch_of(device).name
    results: dict[str, Any] = {name: _result_bits(name, arch, device) for name in recorded_names(device)}
    np.savez_compressed(file := folder / f"{arch}.npz", **results)
    if device == "gpu":
        shutil.copy(file, KEPT)
    differing = replay(file)
    assert not any(differing.values()), f"the emulator differs in this many elements: {differing}"
    return {"kernels": len(results)}


def replay(file: Path) -> dict[str, int]:
    """For each kernel of a recording, the elements in which the emulator differs."""
    with np.load(file) as results:
        return {name: int((bits != _result_bits(name, file.stem, "emulator")).sum()) for name, bits in results.items()}


def operands_of(name: str) -> Operands:
    """The inputs come from RandomState, whose stream NumPy never changes."""
    legacy, configuration = np.random.RandomState(1), CONFIGURATIONS[name]

    def values(shape: tuple[int, int]) -> np.ndarray:
        return legacy.standard_normal(shape) * 2.0 ** legacy.randint(-6, 4, shape)

    sizes = (40, 48, 1104) if configuration.packs else (24, 40, 136)
    return Operands(configuration, sizes, np.random.default_rng(0), values=values)


def _result_bits(name: str, arch: str, device: str) -> np.ndarray:
    operands = operands_of(name)
    compile_recorded(name, arch, device)(**operands.arguments)
    result = np.ascontiguousarray(operands.matrices["Y"])
    return result.view(f"u{result.itemsize}")
