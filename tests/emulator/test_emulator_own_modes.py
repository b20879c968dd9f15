"""The package's own kernels use only modes that a reference pins, or that docs/emulator.md lists as exceptions."""

import re

import dace
import numpy as np
import pytest
from emulator_harness import HERE, aligned
from emulator_references import REFERENCES, counters_of, pinned_modes

import sdfg_mma
from cases.configurations import CONFIGURATIONS, Operands
from sdfg_mma.arch.gpus import KNOWN_ARCHS
from sdfg_mma.emulator import Counters

M, N, K = (dace.symbol(name) for name in "MNK")
RECORDS = sorted({record.ptx for arch in KNOWN_ARCHS for record in arch.instructions if "mma" in record.ptx})
NEEDS_A_MODE = re.compile(r"\b(?:mma|wgmma|ldmatrix|stmatrix|cp|mbarrier|bar|barrier|fence|mapa)\.[\w.:]+")


@dace.program
def default_product(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.float16[M, N]):
    C[:] = A @ B


def documented_exceptions() -> set[str]:
    """The first column of the table, which counts only where the second gives a reason."""
    manual = (HERE.parents[1] / "docs/emulator.md").read_text()
    (section,) = re.findall(r"^### Modes without a reference\n(.*?)^#", manual, re.M | re.S)
    return set(re.findall(r"^\| `(.+?)` \| \w", section, re.M))


def check_modes(run, calls: list[Counters], tensor_cores: bool = True) -> None:
    present = {opcode for kernel in run.kernels for opcode in NEEDS_A_MODE.findall(kernel.ptx)}
    assert any("mma" in opcode for opcode in present) == tensor_cores
    assert not present - {opcode for call in calls for opcode in call.instructions}, "these never ran"
    modes = {mode for call in calls for mode in call.modes}
    assert any("mma" in mode for mode in modes) == tensor_cores
    assert not modes - pinned_modes() - documented_exceptions(), "add a reference, or an exception to the docs"


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_configurations_use_pinned_modes(name):
    configuration, calls = CONFIGURATIONS[name], []
    run, tiling = sdfg_mma.compile(configuration.expand(), device="emulator"), configuration.tiling
    ragged = (*(side + 8 for side in tiling.result_tile), tiling.k_depth * (tiling.stages + 1) + 8)
    ragged = tuple(max(size, 144 * configuration.packs) for size in ragged)  # or packing would not pay
    cases = [(ragged, (0, 0, 0)), ((33, 17, 29), (0, 0, 1)), ((33, 17, 29), (1, 1, 1))]
    cases += [((264, 264, tiling.k_depth), (0, 0, 0))] * (tiling.k_parts > 1)  # too short a K to be split
    for sizes, skews in cases:
        operands = Operands(configuration, sizes, np.random.default_rng(0), skews)
        run(**operands.arguments)
        operands.check()
        calls.append(run.counters)
    check_modes(run, calls, tiling.instruction.ptx in RECORDS)


@pytest.mark.parametrize("arch", KNOWN_ARCHS, ids=str)
def test_default_kernels_use_pinned_modes(arch):
    random = np.random.default_rng(0)
    for tiling in sdfg_mma.optimize(default_product.to_sdfg(), arch)[0].variants:
        run, calls = sdfg_mma.compile(default_product, arch, sdfg_mma.Emulator(sm_count=2), tiling=tiling), []
        rows, columns = tiling.result_tile
        whole = rows + 8, columns + 8, tiling.k_depth * (tiling.stages + 1) + 8
        for m, n, k in (whole, (33, 17, 29), (rows + 8, columns + 8, tiling.k_depth)):
            a, b = (aligned(random.integers(-2, 3, shape).astype("e")) for shape in ((m, k), (k, n)))
            c = aligned(np.full((m, n), np.nan, "e"))
            run(A=a, B=b, C=c)
            np.testing.assert_array_equal(c, (a.astype(float) @ b.astype(float)).astype("e"))
            calls.append(run.counters)
        check_modes(run, calls, tiling.instruction.tensor_cores)


@pytest.mark.parametrize("opcode", RECORDS)
def test_a_reference_runs_every_instruction_record(opcode):
    """For wgmma, one runs it in some width, and one runs its width."""
    executed = {one for reference in REFERENCES for one in counters_of(reference).instructions}
    if opcode.startswith("wgmma"):
        width = re.search(r"n\d+k", opcode)[0]
        assert any(re.sub(r"n\d+k", width, one) == opcode for one in executed)
        assert any(one.startswith("wgmma.mma_async") and width in one for one in executed)
    else:
        assert opcode in executed


def test_references_pin_the_layouts_that_other_tilings_can_choose():
    swizzles = [f"{size}-byte swizzle" for size in (32, 64, 128)]
    wanted = {
        *(f"wgmma {role} {major}-major, 16-bit, {s}" for role in "AB" for major in ("K", "MN") for s in swizzles),
        *(f"{way}matrix x{count}{trans}" for way in ("ld", "st") for count in (1, 2, 4) for trans in ("", " trans")),
        *(f"wgmma {role} K-major, {bits}-bit, {s}" for role in "AB" for bits in (8, 32) for s in swizzles),
        *(f"TMA {way}, {n}-byte elements, {s}" for way in ("load", "store") for n in (1, 2, 4, 8) for s in swizzles),
        *(f"TMA {way}, {rank}d" for way in ("load", "store") for rank in (2, 3, 4, 5)),
        *("wgmma without accumulation", "wgmma A in registers, 16-bit", "barrier.cluster", "barrier.cluster relaxed"),
    }
    assert not wanted - pinned_modes()


def test_no_exception_has_a_reference():
    assert documented_exceptions(), "the table was not understood"
    assert not documented_exceptions() & pinned_modes()
