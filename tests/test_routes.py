"""Every way to ask for an expansion, and every refusal."""

import os
import re
import sysconfig

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran
from dace.libraries import blas
from dace.libraries.blas.nodes.matmul import MatMul

import sdfg_mma
from cases.graphs import K, M, N, nodes_of, product_graph, snapshot
from cases.programs import PROGRAMS, check_program
from sdfg_mma import GpuMmaExpander, MmaError, MmaTiling, get_arch, toolchain
from sdfg_mma.nodes import FragmentMma, ProductCheck

SIZES = {"M": 70, "N": 48, "K": 40}
K16 = get_arch("sm_80").instruction("float16")


def run_expanded(sdfg, loop, factors=(1, 0)):
    """Builds a graph that holds no product node any more, and checks C = alpha * A @ B + beta * C."""
    assert not nodes_of(sdfg, MatMul | blas.Gemm) and sdfg_mma.k_loops(sdfg)
    run, rng = sdfg_mma.compile(sdfg, device="emulator"), np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((70, 40), (40, 48)))
    c = rng.integers(-3, 4, (70, 48)).astype(np.float32)
    expected = factors[0] * a.astype(float) @ b.astype(float) + factors[1] * c
    run(A=a, B=b, C=c)
    np.testing.assert_array_equal(c, expected)
    assert loop_that_ran(run) == loop
    return run


@pytest.mark.parametrize(
    ("make", "factors"),
    [(lambda: MatMul("matmul"), (1, 0)), (lambda: blas.Gemm("gemm", alpha=2, beta=-1), (2, -1))],
    ids=["MatMul", "Gemm"],
)
def test_the_implementation_name(make, factors):
    sdfg, node = product_graph(make())
    node.implementation = "MMA"
    with dace.config.set_temporary("compiler", "cuda", "cuda_arch", value="90"):
        sdfg.expand_library_nodes(recursive=False)
    run_expanded(sdfg, "warp_specialized", factors)


def test_the_transformation():
    sdfg, _ = product_graph()
    assert sdfg.apply_transformations_repeated(GpuMmaExpander, options={"arch": "sm_80"}) == 1
    run_expanded(sdfg, "pipelined")


def test_hints_and_padding():
    sdfg, _ = product_graph()
    options = {"arch": "sm_90", "block_size_hint": (16, 8, 8), "wave_tile_hint": (1, 2), "k_block_multiple": 3}
    assert sdfg.apply_transformations(GpuMmaExpander, options=options) == 1
    run = run_expanded(sdfg, "pipelined")
    (entry,) = run.report
    assert (entry.instruction.shape, entry.tiling.wave_tile) == ((16, 8, 8), (1, 2))
    assert executed(run, "mma.sync") == executed(run, "mma.sync.aligned.m16n8k8") == 96 * 64 * 96 // (16 * 8 * 8)


def test_optimize_moves_a_host_program_and_reports():
    sdfg = PROGRAMS["mm"].to_sdfg()
    report = sdfg_mma.optimize(sdfg, arch="sm_80", tiling=MmaTiling(instruction=K16))
    (entry,) = report
    assert (entry.expanded, entry.tensor_cores, entry.instruction, entry.fused) == (True, True, K16, ())
    assert K16.ptx in str(report) and "direct 16x8x16" in str(report)
    before = snapshot(sdfg)
    assert list(sdfg_mma.optimize(sdfg, arch="sm_80")) == [entry] and snapshot(sdfg) == before
    run_expanded(sdfg, "direct")


@pytest.mark.parametrize("how", ["wcr", "beta"])
def test_a_sum_with_no_edge_for_the_old_value(how):
    node = MatMul("matmul")
    node.beta = int(how == "beta")
    sdfg, _ = product_graph(node, storage=dace.StorageType.Default, wcr="lambda a, b: a + b" if how == "wcr" else None)
    sdfg_mma.optimize(sdfg, arch="sm_80", tiling=MmaTiling(instruction=K16))
    run_expanded(sdfg, "direct", (1, 1))


def test_compile_leaves_its_argument_alone():
    sdfg = PROGRAMS["mm"].to_sdfg()
    before = snapshot(sdfg)
    check_program(sdfg_mma.compile(sdfg, arch="sm_90", device="emulator"), "mm", SIZES)
    assert snapshot(sdfg) == before


def test_blocks_carry_the_source_nodes_debug_info():
    sdfg, node = product_graph()
    node.debuginfo = dace.DebugInfo(41, 2, 41, 9, "solver.py")
    sdfg_mma.optimize(sdfg, arch="sm_90")
    assert {(block.debuginfo.filename, block.debuginfo.start_line) for block in nodes_of(sdfg)} == {("solver.py", 41)}


@pytest.mark.parametrize(("name", "opcodes"), [("mm", ("HGMMA", "HMMA")), ("tiles", ("HMMA",))])
def test_plain_sdfg_compile_builds(name, opcodes, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # as in an activated environment
    sdfg = PROGRAMS[name].to_sdfg()
    sdfg.apply_gpu_transformations() if name == "mm" else None
    nodes_of(sdfg, MatMul)[0].implementation = "MMA"
    with (
        dace.config.set_temporary("compiler", "cuda", "backend", value="cuda"),
        dace.config.set_temporary("compiler", "cuda", "cuda_arch", value="90"),
    ):
        sdfg.compile(return_program_handle=False)
    library = dace.codegen.compiler.get_binary_name(sdfg.build_folder, sdfg.name)
    sass = toolchain.run_tool("cuobjdump", "-sass", library)
    assert all(opcode in sass for opcode in opcodes)


def test_plain_sdfg_compile_builds_maps_reductions_and_prologues(monkeypatch):
    @dace.program
    def whole(X: dace.float16[16, 64], W: dace.int8[64, 64], y: dace.float16[20000, 3]):
        return X @ (W.astype(np.float16) + 1), y / np.max(y)

    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    sdfg_mma.optimize(sdfg := whole.to_sdfg(), "sm_90")
    with (
        dace.config.set_temporary("compiler", "cuda", "backend", value="cuda"),
        dace.config.set_temporary("compiler", "cuda", "cuda_arch", value="90"),
    ):
        sdfg.compile(return_program_handle=False)
    sass = toolchain.run_tool("cuobjdump", "-sass", dace.codegen.compiler.get_binary_name(sdfg.build_folder, sdfg.name))
    assert "HMMA" in sass and "SHFL" in sass and "ATOM" not in sass


def test_a_subclass_narrows_the_choice():
    class OnlyMarked(GpuMmaExpander):
        def matches_possible_mma_pattern(self, state, node):
            return node.label == "marked"

    for label, count in (("other", 0), ("marked", 1)):
        sdfg, _ = product_graph(MatMul(label))
        assert sdfg.apply_transformations(OnlyMarked, options={"arch": "sm_80"}) == count
        assert bool(nodes_of(sdfg, FragmentMma)) == bool(count)


UNSUPPORTED = {
    "in GPU_Shared storage": {"storage": dace.StorageType.GPU_Shared},
    "is combined by": {"wcr": "lambda a, b: max(a, b)"},
    "does not fit float32": {"types": ("complex64", "float16", "float32")},
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_the_transformation_says_why_not(reason):
    sdfg, node = product_graph(**UNSUPPORTED[reason])
    before, expander = snapshot(sdfg), GpuMmaExpander(arch="sm_80")
    assert reason in expander.why_not(sdfg.start_state, node)
    expander.setup_match(sdfg, sdfg.cfg_id, 0, {GpuMmaExpander.product: sdfg.start_state.node_id(node)}, 0)
    assert not expander.can_be_applied(sdfg.start_state, 0, sdfg) and reason in expander.reason
    assert sdfg.apply_transformations(GpuMmaExpander) == 0
    assert snapshot(sdfg) == before


@pytest.mark.parametrize("reason", list(UNSUPPORTED)[1:])
def test_what_cannot_be_done_is_reported_unless_it_was_asked_for(reason):
    sdfg, node = product_graph(**UNSUPPORTED[reason], storage=dace.StorageType.Default)
    before = snapshot(sdfg)
    (entry,) = sdfg_mma.optimize(sdfg)
    assert not entry.expanded and not entry.tensor_cores and reason in entry.reason
    with pytest.raises(MmaError, match=reason):
        sdfg_mma.optimize(sdfg, strict=True)
    assert snapshot(sdfg) == before
    node.implementation = "MMA"
    for ask in (sdfg_mma.optimize, dace.SDFG.expand_library_nodes):
        with pytest.raises(MmaError, match=f"matmul: .*{reason}"):
            ask(sdfg)


def test_a_product_that_dace_may_get_wrong_is_not_handed_back():
    with pytest.raises(MmaError, match="not left to DaCe"):
        sdfg_mma.compile(product_graph(**UNSUPPORTED["is combined by"])[0], device="emulator")


@pytest.mark.parametrize(
    ("graph", "options", "complaint"),
    [
        ({}, {"arch": "sm_1"}, "Unknown GPU"),
        ({}, {"block_size_hint": (16, 16, 16)}, r"no instruction of shape \(16, 16, 16\)"),
        ({}, {"block_size_hint": (16, 8, 32)}, r"no float16 instruction of shape \(16, 8, 32\)"),
        ({}, {"wave_tile_hint": (16, 16)}, "No tiling honours"),
        ({}, {"wave_tile_hint": 2}, "pass 2 positive integers"),
        ({}, {"tiling": MmaTiling(instruction=K16), "wave_tile_hint": (1, 1)}, "drop one"),
        ({}, {"precision": "low"}, "precision is"),
        ({}, {"tile": 64}, "no option 'tile'"),
        ({"shapes": ((M, 32), (48, N), (M, N))}, {}, r"K differs.*\(32 against 48\)"),
        ({"shapes": ((M, K), (K, N), (M + 1, N))}, {}, "M differs"),
    ],
)
def test_a_refusal_leaves_the_graph_unchanged(graph, options, complaint):
    sdfg, _ = product_graph(**graph, storage=dace.StorageType.Default)
    before = snapshot(sdfg)
    with pytest.raises(MmaError, match=complaint):
        sdfg_mma.optimize(sdfg, **options)
    assert snapshot(sdfg) == before


def test_extents_that_may_differ_are_checked_in_every_call():
    sdfg, _ = product_graph(shapes=((M, K), (dace.symbol("L"), N), (M, N)))
    sdfg_mma.optimize(sdfg, arch="sm_80", tiling=MmaTiling(instruction=K16))
    assert len(nodes_of(sdfg, ProductCheck)[0].requirements) == 1
    run, c = run_expanded(sdfg, "direct"), np.full((4, 4), 7, np.float32)
    with pytest.raises(MmaError, match=r"K differs.*\(5 against 6\)"):
        run(A=np.ones((4, 5), np.float16), B=np.ones((6, 4), np.float16), C=c)
    assert (c == 7).all()


def test_equal_products_each_follow_the_stream_of_their_operands():
    """Plain DaCe gives independent branches a stream each, and equal nested graphs one function."""

    @dace.program
    def twins(A: dace.float16[M, K], X: dace.float16[M, K], B: dace.float16[K, N], Y: dace.float16[K, N]):
        return (A + 1) @ B, (X + 2) @ Y

    sdfg_mma.optimize(sdfg := twins.to_sdfg(), "sm_80", strict=True)
    with dace.config.set_temporary("compiler", "cuda", "backend", value="cuda"):
        host = next(code.clean_code for code in sdfg.generate_code() if code.title == "Frame")
    pattern = r"launch_\w+_pipelined_128x256_\d+\((\S+streams\[\d\]),(?:(?!launch_).)*?StreamSynchronize\(\1"
    launches = re.findall(pattern, host, re.DOTALL)
    assert len(set(launches)) == 2  # and each has finished with the shared workspace when it returns
