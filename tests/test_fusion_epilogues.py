"""Epilogues and prologues: what moves into a product, what stays apart, and that no answer changes."""

import functools

import dace
import numpy as np
import pytest
from counting import executed, our_kernels
from users_programs import CASES

import sdfg_mma
from cases.fused_programs import FUSED, K, M, N, check_fused, f16, f32, f64
from cases.graphs import nodes_of, snapshot
from cases.oracle import arguments_for
from sdfg_mma import Emulator, FuseEpilogue, FusePrologue, MmaError, MmaTiling, get_arch
from sdfg_mma.nodes import FusedProduct

ALIGNED, RAGGED = {"M": 256, "N": 256, "K": 64}, {"M": 131, "N": 77, "K": 40}
SMALL_WGMMA = MmaTiling(instruction=get_arch(90).instruction("float16", (64, 64, 16)))
DIRECT = MmaTiling(instruction=get_arch(80).instruction("float16"), wave_tile=(2, 4))


@functools.cache
def compiled(name, arch="sm_90"):
    return sdfg_mma.compile(FUSED[name], arch=arch, device=Emulator(sm_count=2))


def fused_graph(program, *steps):
    sdfg = program.to_sdfg()
    sdfg.apply_transformations_repeated(list(steps or (FusePrologue, FuseEpilogue)), validate=True)
    return sdfg


def test_a_layer_is_one_launch_that_writes_only_its_result():
    run = compiled("layer")
    check_fused(run, FUSED["layer"], ALIGNED)
    counters = run.counters
    assert counters.launches == 1 and counters.global_bytes_written == 2 * 256 * 256
    assert executed(run, "stmatrix") and executed(run, r"cp\.async\.bulk\.tensor.*global\.shared")
    assert not executed(run, r"st\.global|ld\.global(\.nc)?\.[bu]16") and counters.bank_conflicts == 0
    assert run.report[0].fused == ("transpose of B", "Add", "maximum") and "rounding error" in run.report[0].reason
    assert not [name for name, desc in run.sdfg.arrays.items() if desc.transient]
    assert any("maximum" in tasklet.label for tasklet in nodes_of(run.sdfg, dace.nodes.Tasklet))
    for kernel in run.kernels:
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0) and "C75" not in kernel.compiler_messages


@pytest.mark.parametrize(
    ("sizes", "kernels"),
    [
        ((131, 77, 40), ["warp_specialized"]),
        ((33, 17, 29), ["direct"]),
        ((70, 3, 96), ["vector"]),
        ((2, 70, 96), ["vector"]),
        ((40, 24, 4096), ["warp_specialized"]),
        ((16, 16, 32768), ["warp_specialized", "split_k_reduce"]),
        ((9, 8, 0), ["direct"]),
    ],
    ids=str,
)
def test_every_variant_runs_the_epilogue(sizes, kernels):
    run = sdfg_mma.compile(FUSED["layer"], arch="sm_90", device=Emulator(sm_count=132))
    check_fused(run, FUSED["layer"], dict(zip("MNK", sizes, strict=True)))
    assert our_kernels(run) == kernels and run.counters.launches == len(kernels)


def test_a_scaled_update_in_float64_is_one_launch():
    run = compiled("scaled")
    for sizes in (RAGGED, ALIGNED):
        check_fused(run, FUSED["scaled"], sizes)
    assert our_kernels(run) == ["warp_specialized"] and run.counters.launches == 1 and "alpha" in run.report[0].fused
    assert run.counters.global_bytes_written == 8 * 256 * 256


def test_a_two_layer_perceptron_is_two_launches():
    run = compiled("mlp")
    check_fused(run, FUSED["mlp"], {}, tolerance=2**-8, scale=1 / 8)
    assert our_kernels(run) == ["warp_specialized"] * 2 and run.counters.launches == 2
    assert run.counters.global_bytes_written == 2 * 136 * (192 + 64)


def test_several_results_and_operands_move_in_whole_sectors():
    tiling = MmaTiling(instruction=get_arch(90).instructions[0], warps=(2, 1))
    run = sdfg_mma.compile(FUSED["several"], arch="sm_90", device="emulator", tiling=tiling)
    for sizes in (RAGGED, {"M": 136, "N": 72, "K": 64}, ALIGNED):
        check_fused(run, FUSED["several"], sizes)
    assert our_kernels(run) == ["warp_specialized"] and run.counters.global_bytes_written == (2 + 4 + 1) * 256 * 256
    assert executed(run, r"ld\.global.*v4") and executed(run, r"st\.global.*v4")
    assert not executed(run, r"(ld|st)\.global.*\.[bus](8|16)$")
    assert all(kernel.spill_bytes == 0 for kernel in run.kernels)


def test_a_maps_own_tasklets_positions_and_conditions():
    """Its names are those of the kernel's own variables."""

    @dace.program
    def handmade(A: f16[2, M, K], B: f16[K, N], C: f32[2, N + 1, 2 * M], D: f32[2, M, N], count: dace.int32[2, M, N]):
        T = A @ B
        for p, row, column in dace.map[0:2, 0:M, 1 : N + 1]:
            with dace.tasklet:
                stage << T[p, row, column - 1]  # noqa: F821
                tile >> C[p, column, 2 * row]  # noqa: F821
                wave >> D(-1)[p, row, column - 1]  # noqa: F821
                thread = float(stage) + 100 * p  # noqa: F821
                tile = thread + 7 * row - column + N  # noqa: F841
                if row > column:
                    wave = thread  # noqa: F841
        for p, i, j in dace.map[0:2, 0:M, 0:N]:
            with dace.tasklet(dace.Language.CPP):
                x << T[p, i, j]  # noqa: F821
                y >> count[p, i, j]  # noqa: F821
                "y = 0; for (int left = 1 + abs(int(float(x))) + i; left != 1; left /= 2) ++y;"

    run = sdfg_mma.compile(handmade, arch="sm_80", device="emulator", tiling=DIRECT)
    given = arguments_for(handmade, {"M": 35, "N": 21, "K": 19})
    c, d, t = given["C"].copy(), given["D"].copy(), given["A"].astype(float) @ given["B"].astype(float)
    p, row, column = np.indices(t.shape)
    c[:, 1:, ::2] = (t + 100 * p + 7 * row - (column + 1) + 21).transpose(0, 2, 1)
    run(**given)
    np.testing.assert_array_equal(given["C"], c)
    np.testing.assert_array_equal(given["D"], np.where(row > column + 1, t + 100 * p, d))
    np.testing.assert_array_equal(given["count"], np.floor(np.log2(1 + abs(t) + row)))
    assert run.counters.launches == 1


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(["T", "T", "R", "bias", "rows", "s", "W", f"{rng.uniform(-2, 2):.3f} * T"])
    one, other = (random_expression(rng, depth - 1) for _ in range(2))
    forms = [
        "({} + {})",
        "({} - {})",
        "({} * {})",
        "({} * {} + T)",
        "({} / (1 + np.abs({} * T)))",
        "np.maximum({} + T, {})",
    ]
    forms += ["(np.tanh({} * T) * {})", "(({} + T).astype(np.float32) * {})", "np.where(T > {}, R, {} * T)"]
    return rng.choice(forms).format(one, other)


@pytest.mark.parametrize(("seed", "dtype", "tiling"), [(0, "f16", SMALL_WGMMA), (1, "f32", DIRECT)], ids=["0", "1"])
def test_random_expressions_give_the_same_bits_fused_and_unfused(seed, dtype, tiling, tmp_path):
    rng, names = np.random.default_rng(seed), {"dace": dace, "np": np, "f16": f16, "f32": f32}
    lines = ["T = A @ B" if dtype == "f16" else "T = np.ndarray((72, 88), np.float32)\n    T[:] = A @ B"]
    lines += [f"{result}[:] = T + {random_expression(rng, 2)}" for result in "XYZ"]
    lines += ["for i, j in dace.map[0:72, 0:88]:\n        W[i, j] = W[i, j] * X[i, j] + s * Y[i, j]"]
    operands = f"R: {dtype}[72, 88], bias: {dtype}[88], rows: f32[72, 1], s: f32, W: f32[72, 88]"
    head = f"def sample(A: f16[72, 64], B: f16[64, 88], {operands}, X: f32[72, 88], Y: f32[72, 88], Z: f16[72, 88]):"
    (file := tmp_path / "sample.py").write_text("\n    ".join([head, *lines]) + "\n")
    exec(compile(file.read_text(), file, "exec"), names)
    program, results = dace.program(names["sample"]), []
    for fuse in (True, False):
        run = sdfg_mma.compile(program, arch="sm_90", device="emulator", tiling=tiling, fuse=fuse)
        values = np.random.default_rng(seed)
        given = arguments_for(program, {})
        for array in filter(np.ndim, given.values()):
            array[...] = values.standard_normal(array.shape)
        run(**given)
        results.append({name: given[name].tobytes() for name in "WXYZ"})
        assert (run.counters.launches == 1) == fuse and np.isfinite(given["X"]).all(), run.report[0].reason
    assert results[0] == results[1]


@dace.program
def broadcast_up(A: f32[M, K], B: f32[K, N], D: f32[3, M, N]):
    return A @ B + D


@dace.program
def used_by_a_product(A: f32[N, K], B: f32[K, N]):
    T = A @ B
    return (T + 1) @ T


@dace.program
def shifted(A: f32[M, K], B: f32[K, N], C: f32[M + 1, N]):
    C[1:] = A @ B + C[:-1]


@dace.program
def summed(A: f32[M, K], B: f32[K, N], c: f32[M]):
    T = A @ B
    for i, j in dace.map[0:M, 0:N]:
        c[i] += T[i, j]


@dace.program
def narrowed(A: f32[M, K], B: f16[K, N]):
    return A.astype(np.float16) @ B


@dace.program
def wrapping(A: dace.int8[M, K], B: dace.int8[K, N], C: dace.int32[M, N]):
    C[:] = (A * 100) @ B


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (CASES["residual_inplace"], "would overwrite X"),
        (CASES["symmetrise"], "at more than one place"),
        (broadcast_up, "broadcasts the product to a larger shape"),
        (used_by_a_product, "T is written, since something else reads it"),
        (shifted, "would overwrite C"),
        (summed, "sums over the product"),
        (narrowed, "narrows an operand"),
        (wrapping, "scales integers"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_report_says_why_a_neighbour_stays_apart(program, reason):
    assert reason in sdfg_mma.optimize(program.to_sdfg(), "sm_80", block_size_hint=(16, 8, 1))[0].reason


def test_what_stays_apart_is_right_over_many_tiles():
    @dace.program
    def hazards(A: f16[136, 64], B: f16[64, 136], D: f16[3, 136, 136], C: f16[137, 136], U: f16[136, 136]):
        D += A @ B
        C[1:] = A @ B + C[:-1]
        flipped = np.copy(U.T)
        U[:] = 1
        D[0] = flipped @ C[1:]

    run = sdfg_mma.compile(hazards, arch="sm_90", device="emulator", tiling=DIRECT)
    check_fused(run, hazards, {})


def test_arguments_on_the_gpu_need_no_temporary():
    gpu = dace.StorageType.GPU_Global

    @dace.program
    def placed(A: f16[M, K] @ gpu, B: f16[N, K] @ gpu, v: f16[N] @ gpu, C: f16[M, N] @ gpu):
        C[:] = np.maximum(A @ B.T + v, 0)

    sdfg = placed.to_sdfg()
    sdfg.apply_transformations_repeated(sdfg_mma.GpuMmaExpander, options={"arch": "sm_80", "tiling": DIRECT})
    assert sorted(sdfg.arrays) == ["A", "B", "C", "v"]


def test_disjoint_blocks_of_one_array_fuse():
    sdfg = fused_graph(CASES["lu_trailing"])
    assert not nodes_of(sdfg, dace.nodes.MapEntry) and list(sdfg.arrays) == ["A"]
    (entry,) = sdfg_mma.optimize(sdfg, "sm_80", tiling=MmaTiling(instruction=get_arch(80).instruction("bfloat16")))
    assert entry.fused == ("augassign",) and "temporary" not in entry.reason


def test_prologues_become_strides_alpha_and_nothing():
    @dace.program
    def prepared(A: f16[64, 136], B: dace.int8[2, 72, 64], C: f32[2, 72, 136]):
        left = -A.T.astype(np.float32) / 4
        C[:] = np.transpose(left @ np.transpose(B.astype(np.float32), (0, 2, 1)), (0, 2, 1))

    run = sdfg_mma.compile(prepared, arch="sm_90", device="emulator")
    check_fused(run, prepared, {})
    assert run.counters.launches == 1 and run.report[0].instruction.input_type == f16
    assert {"alpha", "transpose of A", "transpose of B", "cast of B", "transpose"} <= set(run.report[0].fused)


def test_a_dropped_widening_keeps_the_wide_sums():
    @dace.program
    def precise(A: f32[8, 16], B: f32[16, 8]):
        return A.astype(np.float64) @ B.astype(np.float64)

    (entry,) = sdfg_mma.optimize(precise.to_sdfg(), "sm_90")
    assert entry.fused == ("cast of A", "cast of B") and entry.instruction.accumulator_type == f64


def test_each_step_alone_is_idempotent_and_survives_saving_and_renaming():
    @dace.program
    def stepwise(A: f16[M, 32], B: f16[24, 32], C: f16[M, 24]):
        C[:] = (0.1 * A) @ B.T * M + C

    only_before, only_after = (fused_graph(stepwise, step) for step in (FusePrologue, FuseEpilogue))
    assert [len(nodes_of(sdfg, dace.nodes.MapEntry)) for sdfg in (only_before, only_after)] == [2, 1]
    sdfg = dace.SDFG.from_json(snapshot(fused_graph(stepwise)))
    (node,) = nodes_of(sdfg, dace.nodes.CodeNode)
    assert type(node) is FusedProduct and float(np.float16(0.1)) in map(
        float, filter(lambda term: term.is_number, node.terms)
    )
    assert sdfg.apply_transformations_repeated([FusePrologue, FuseEpilogue]) == 0
    sdfg.replace("M", "rows")
    sdfg.simplify()
    sdfg_mma.optimize(sdfg, "sm_80", tiling=DIRECT)
    once = snapshot(sdfg)
    assert sdfg_mma.optimize(sdfg, "sm_80")[0].fused and snapshot(sdfg) == once
    run = sdfg_mma.compile(dace.SDFG.from_json(once), device="emulator")
    check_fused(run, stepwise, {"M": 5}, tolerance=2**-9)
    assert run.counters.launches == 1


def test_a_refusal_and_fuse_false_leave_the_neighbours():
    before = snapshot(sdfg := CASES["gemm"].to_sdfg())
    with pytest.raises(MmaError, match="strict"):
        sdfg_mma.optimize(sdfg, "sm_75", strict=True)
    assert snapshot(sdfg) == before
    assert sdfg_mma.optimize(sdfg, "sm_75", fuse=False)[0].fused == ()


def test_an_argument_that_is_read_after_its_alias_is_written_is_refused():
    @dace.program
    def in_turn(A: f16[24, 24], B: f16[24, 24], X: f16[24, 24], C: f16[24, 24], D: f16[24, 24]):
        C[:] = A @ B
        D[:] = C + X

    run, given = sdfg_mma.compile(in_turn, arch="sm_80", device="emulator", tiling=DIRECT), arguments_for(in_turn, {})
    with pytest.raises(MmaError, match="share"):
        run(**given | {"X": given["C"]})
    expected = given["C"] @ given["B"] + given["X"]
    run(**given | {"A": given["C"]})
    assert (given["D"] == expected).all() and run.counters.launches == 1
