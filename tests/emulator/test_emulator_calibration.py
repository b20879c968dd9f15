"""The emulator runs other people's kernels exactly, and those kernels would expose a misreading of the ISA."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from emulator_harness import HERE
from emulator_references import REFERENCES, counters_of

import sdfg_mma

PACKAGE = Path(sdfg_mma.__file__).parent
TMA, MN_MAJOR, AMPERE, CUTLASS = "tma-fp16-fp16-64x64x64-nt", "64x256x64-nn", "sm80-pointers-fp16-fp32", "cutlass"

# Each misreading: the file, what it says, what it would say instead, and a reference that exposes it.
MISREADINGS = {
    "swizzle by 256-byte rows": ("swizzle.py", "addresses >> 3", "addresses >> 4", "sm90-pointers"),
    "swizzle before adding the start": (
        "wgmma.py",
        "swizzled((start + offsets).ravel().astype(np.uint64), swizzle_bytes)",
        "swizzled(offsets.ravel().astype(np.uint64), swizzle_bytes) + start",
        TMA,
    ),
    "swizzle codes in rising order": ("wgmma.py", "(0, 128, 64, 32)", "(0, 32, 64, 128)", TMA),
    "32- and 64-byte swizzle codes swapped": ("wgmma.py", "(0, 128, 64, 32)", "(0, 128, 32, 64)", "64x128x32"),
    "TMA does not swizzle": ("tensor_copy.py", "chunks.ravel(), self.swizzle_bytes", "chunks.ravel(), 0", TMA),
    "LBO and SBO swapped for MN-major": (
        "wgmma.py",
        "(leading, stride) if swizzle_bytes",
        "(leading, stride) if 0",
        MN_MAJOR,
    ),
    "LBO and SBO swapped for K-major": ("wgmma.py", "down = leading, stride", "down = stride, leading", TMA),
    "transpose flags swapped": ("wgmma.py", "a_transposed, b_transposed =", "b_transposed, a_transposed =", MN_MAJOR),
    "scale-d ignored": ("wgmma.py", "if not accumulates(warp)", "if False", "wgmma_unswizzled"),
    "fragments step right before down": (
        "tensor_core.py",
        "(row // 8 + rows // 8 * (column // (4 * run)))",
        "(row // 8 * (columns // (4 * run)) + column // (4 * run))",
        AMPERE,
    ),
    "lanes run down a column": (
        "tensor_core.py",
        "4 * (row % 8) + column // run % 4",
        "row % 8 + column // run % 4 * 8",
        AMPERE,
    ),
    "ldmatrix ignores .trans": ("matrix_moves.py", "_transpose(data) if transposed", "_transpose(data) if 0", AMPERE),
    "stmatrix ignores .trans": (
        "matrix_moves.py",
        "(registers) if transposed",
        "(registers) if 0",
        "f16_x4_transposed",
    ),
    "parity names the running phase": (
        "mbarrier.py",
        "(barrier.phase ^ phase) & 1",
        "~(barrier.phase ^ phase) & 1",
        TMA,
    ),
    "zero fill is not counted": ("tensor_copy.py", "(warp, data.size)", "(warp, int(rows.sizes.sum()))", TMA),
    "out-of-bounds fill is not zero": (
        "tensor_copy.py",
        "np.roll(data,",
        "np.roll(data + np.uint8(60) * (np.arange(rows.width) >= rows.sizes[:, None]),",
        TMA,
    ),
    "multicast reaches one block": ("tensor_copy.py", "for rank in ranks:", "for rank in ranks[:1]:", CUTLASS),
    "mapa stays at home": ("moves.py", "address & others | rank << RANK_SHIFT", "address", "exchange"),
    "unswizzled atoms lie as swizzled ones": (
        "wgmma.py",
        "if swizzle_bytes else (stride, leading)",
        "",
        "unswizzled_transposed",
    ),
    "wait_group leaves one more": (
        "async_copy.py",
        "wait(warp.active, may_remain)",
        "wait(warp.active, may_remain + 1)",
        AMPERE,
    ),
    "all bytes are signed": ("tensor_core.py", "kind[0] == 's'", "True", "cute-S8U8_k32"),
    "outer strides run outside in": ("tensor_copy.py", "strides[axis - 1]", "strides[-axis]", "copy-i8-5d"),
    "the packed pair is swapped": ("convert.py", "column_stack((low, high))", "column_stack((high, low))", TMA),
}

CHECK_REFERENCES = """
import sys
import sdfg_mma
from emulator_references import REFERENCES
from sdfg_mma.errors import MmaError

assert sdfg_mma.__file__.startswith(sys.argv[1])
try:
    for name in sys.argv[2:]:
        next(reference for reference in REFERENCES if name in str(reference)).check()
except (AssertionError, MmaError):
    print("exposed")
else:
    print("exact")
"""


@pytest.mark.parametrize("reference", REFERENCES, ids=str)
def test_reference_is_exact(reference):
    assert any("mma" in mode or "TMA" in mode or "mapa" in mode for mode in counters_of(reference).modes)


@pytest.fixture
def package_copy(tmp_path) -> Path:
    shutil.copytree(PACKAGE / "emulator", tmp_path / "sdfg_mma/emulator", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("cache.py", "errors.py", "toolchain.py"):
        shutil.copy(PACKAGE / name, tmp_path / "sdfg_mma")
    (tmp_path / "sdfg_mma/__init__.py").touch()
    return tmp_path


def verdict(package_copy: Path, *references: str) -> str:
    environment = os.environ | {"PYTHONPATH": f"{package_copy}{os.pathsep}{HERE}"}
    command = [sys.executable, "-c", CHECK_REFERENCES, package_copy, *references]
    done = subprocess.run(command, cwd=package_copy, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_an_unchanged_copy_is_exact(package_copy):
    assert verdict(package_copy, *{reference for *_, reference in MISREADINGS.values()}) == "exact"


@pytest.mark.parametrize("misreading", MISREADINGS)
def test_a_planted_misreading_is_exposed(misreading, package_copy):
    name, right, wrong, reference = MISREADINGS[misreading]
    path = package_copy / "sdfg_mma/emulator/instructions" / name
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    assert verdict(package_copy, reference) == "exposed"
