"""Every GPU descriptor, and one of a user's own."""

import dataclasses

import dace
import numpy as np
import pytest
from counting import executed, our_kernels
from dace.libraries.blas.nodes.matmul import MatMul

import sdfg_mma
from cases.graphs import K, M, N, graph_of, product_graph, snapshot
from cases.oracle import array_for, check_call
from sdfg_mma import GpuArch, MmaError, get_arch
from sdfg_mma.arch import KNOWN_ARCHS

TYPES = ("float16", "int8", "float32", "float64")


@pytest.mark.parametrize("arch", KNOWN_ARCHS, ids=str)
def test_each_gpu_multiplies_each_kind_of_type(arch):
    results = {"int8": "int32", "float16": "float32"}
    arrays, products, options = {}, [], {"strict": arch.name != "sm_75"}
    for dtype in TYPES:
        arrays |= {
            f"A_{dtype}": ((M, K), dtype),
            f"B_{dtype}": ((K, N), dtype),
            f"C_{dtype}": ((M, N), results.get(dtype, dtype)),
        }
        products.append((MatMul(dtype), {"_a": f"A_{dtype}", "_b": f"B_{dtype}"}, {"_c": f"C_{dtype}"}))
    run, rng = (
        sdfg_mma.compile(graph_of(arrays, products), arch=arch, device="emulator", **options),
        np.random.default_rng(0),
    )
    arguments = {name: array_for(run.sdfg.arrays[name], {"M": 48, "N": 80, "K": 560}, rng) for name in arrays}

    def oracle(**given):
        for dtype in TYPES:
            given[f"C_{dtype}"][...] = given[f"A_{dtype}"] @ given[f"B_{dtype}"]

    check_call(run, oracle, arguments)
    assert "direct" not in our_kernels(run)
    for entry in run.report:
        assert entry.tensor_cores == (arch.name != "sm_75" or entry.name in ("float16", "int8"))
        assert any(run.counters.instructions[tiling.instruction.ptx] for tiling in entry.variants)
    assert bool(executed(run, "cp.async")) == arch.async_copies
    for kernel in run.kernels:
        assert f".target sm_{arch.target}" in kernel.ptx
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0) and "C75" not in kernel.compiler_messages


def test_a_users_own_descriptor_survives_saving():
    instructions = [get_arch("sm_80").instruction("float16", (16, 8, 8))]
    own = GpuArch(name="tiny", compute_capability=86, target="86", instructions=instructions, shared_bytes=32 * 1024)
    sdfg, _ = product_graph()
    (entry,) = sdfg_mma.optimize(sdfg, own)
    assert entry.instruction == instructions[0] and entry.tiling.shared_bytes <= 32 * 1024
    run, c = sdfg_mma.compile(dace.SDFG.from_json(snapshot(sdfg)), device="emulator"), np.zeros((9, 8), np.float32)
    run(np.ones((9, 16), np.float16), np.ones((16, 8), np.float16), c)
    assert (c == 16).all() and our_kernels(run) == ["pipelined"] and ".target sm_86" in run.kernels[0].ptx


@pytest.mark.parametrize("kind", [sdfg_mma.GpuMmaExpander, sdfg_mma.FuseChain])
def test_a_transformation_saves_a_users_own_descriptor(kind):
    own = dataclasses.replace(get_arch("sm_80"), name="own")
    assert kind.arch.from_json(kind.arch.to_json(own)) == own


@pytest.mark.parametrize(
    "change", [{"target": "sm_80"}, {"instructions": ["mma"]}, {"warp_size": 64}, {"sm_count": 0}], ids=str
)
def test_a_bad_descriptor(change):
    with pytest.raises(MmaError, match=next(iter(change))):
        dataclasses.replace(get_arch("sm_80"), **change)


def test_two_instructions_may_not_share_a_name():
    with pytest.raises(MmaError, match="a name of its own"):
        dataclasses.replace(get_arch("sm_80").instruction("float16"), threads=64)


@pytest.mark.parametrize("arch", KNOWN_ARCHS[1:], ids=str)
def test_each_gpu_gets_its_fastest_way_and_the_report_tells_the_truth(arch):
    def entry(dtype, **options):
        return sdfg_mma.optimize(product_graph(types=[dtype] * 3, shapes=[(256, 256)] * 3)[0], arch, **options)[0]

    has_few = arch.name in ("sm_86", "sm_89", "sm_120")
    for dtype in ("float32", "complex64"):
        assert entry(dtype).tensor_cores != has_few == ("plain multiply-adds are faster" in entry(dtype).reason)
    assert entry("float32", strict=True).tensor_cores and entry("float32", precision="fast").tensor_cores
    assert ("next to no units for float64" in entry("float64").reason) == has_few
