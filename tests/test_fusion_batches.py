"""Maps and loops that become batches or chains, and maps that are recognized as contractions."""

import dace
import numpy as np
import pytest
from counting import executed, our_kernels
from users_programs import CASES

import sdfg_mma
from cases.fused_programs import FUSED, E, K, M, N, P, check_fused, f16, f32, f64, i32
from cases.graphs import nodes_of, snapshot
from cases.oracle import arguments_for, check_call, plain_function
from sdfg_mma import BatchLoop, BatchMap, Emulator, FuseChain, MmaError, MmaTiling, RecognizeContraction, get_arch
from sdfg_mma.nodes import FusedProduct, PatchCopy, ProductChain

SMALL_WGMMA = MmaTiling(instruction=get_arch(90).instruction("float16", (64, 64, 16)))
DIRECT = MmaTiling(instruction=get_arch(80).instruction("float16"), wave_tile=(2, 4))


def compiled(program, arch="sm_90", **options):
    return sdfg_mma.compile(program, arch=arch, device=Emulator(sm_count=1), **options)


# ---- batches


def test_a_map_and_nested_loops_are_one_launch_for_each_product():
    @dace.program
    def batches(A: f16[P, 2, M, K], B: f16[P, N, K], s: f16[P], C: f16[P, 2, M, N], D: f32[2 * P + 1, M, K]):
        for p in range(P):
            for h in range(2):
                C[p, h] = s[p] * (A[p, h] @ B[p].T) + h
        for p in dace.map[1:P]:
            D[2 * p + 1] += (A[p - 1, 1] @ B[0].T) @ B[p]

    run = compiled(batches, tiling=SMALL_WGMMA)
    for count, launches in ((3, 3), (1, 1)):
        check_fused(run, batches, {"P": count, "M": 72, "N": 24, "K": 16})
        assert our_kernels(run) == ["warp_specialized"] * launches and run.counters.launches == launches
    assert all("batch" in entry.fused and "rounding error" in entry.reason for entry in run.report)


@dace.program
def recurrence(A: f32[P, N, N], B: f32[N, N]):
    for p in range(1, P):
        A[p] = A[p - 1] @ B


@dace.program
def last_wins(A: f32[P, N, N], C: f32[N, N]):
    for p in range(P):
        C[:] = A[p] @ A[p]


@dace.program
def carried(A: f32[P, N, N], C: f32[P, N, N]):
    T = np.zeros((N, N), np.float32)
    for p in range(P):
        C[p] = A[p] @ T
        T[:] = A[p] @ A[p]


@dace.program
def scattered(S: f32[8, 8], Q: f32[E, 8, 8], R: f32[P, 8, 8], idx: i32[E]):
    for e in dace.map[0:E]:
        R[idx[e]] += S @ Q[e]


@dace.program
def too_large(S: f64[128, 128], Q: f64[E, 128, 128], F: f64[E, 128, 128], R: f64[E, 128, 128]):
    for e in dace.map[0:E]:
        R[e] += S @ Q[e] @ F[e]


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (recurrence, "iterations may meet in A"),
        (last_wins, "iterations may meet in C"),
        (carried, "iterations may meet in T"),
        (scattered, "iterations may meet in R"),
        (too_large, "bytes of shared memory"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_report_says_why_iterations_stay_apart(program, reason):
    entry = sdfg_mma.optimize(program.to_sdfg(), "sm_80")[0]
    assert reason in entry.reason and "chain" not in entry.fused


def test_a_chain_too_large_for_shared_memory_is_two_batches():
    run = compiled(too_large)
    check_fused(run, too_large, {"E": 2})
    assert our_kernels(run) == ["warp_specialized"] * 2 and run.counters.launches == 2


def test_a_result_that_a_later_product_of_the_body_reads_and_a_copy_beside_them():
    @dace.program
    def staged(A: f16[P, M, M], C: f16[P, M, M], D: f16[P, M, M]):
        for p in dace.map[0:P]:
            C[p] = A[p] @ A[p]
            D[p] = C[p] @ A[p]
        D += C

    @dace.program
    def with_a_copy(A: f16[P, 8, 8], C: f16[P, 8, 8], D: f16[P, 8, 8]):
        for p in dace.map[0:P]:
            C[p] = A[p] @ A[p]
            D[p] = A[p]

    sdfg_mma.optimize(on_host := staged.to_sdfg(), "sm_80", tiling=DIRECT)
    check_fused(run := compiled(on_host, "sm_80"), staged, {"P": 3, "M": 9})
    assert our_kernels(run) == ["direct"] * 2
    assert "more than products" in sdfg_mma.optimize(with_a_copy.to_sdfg(), "sm_80")[0].reason


def test_a_scalar_argument_may_bound_a_map_or_a_loop():
    @dace.program
    def bounded(A: f16[4, 64, 64], C: f16[4, 64, 64], Q: f16[4, 8, 8], R: f16[4, 8, 8], n: i32):
        for p in range(n):
            C[p] = A[p] @ A[0]
        for e in dace.map[0:n]:
            R[e] += Q[e] @ Q[e] + n

    run = compiled(bounded, "sm_80")
    given = arguments_for(bounded, {}) | {"n": 3}
    check_call(run, plain_function(bounded, {}), given)
    assert our_kernels(run) == ["pipelined", "chain"] and run.counters.launches == 2


def test_a_loop_whose_arguments_overlap_is_refused():
    @dace.program
    def looped(A: f16[P, 8, 8], B: f16[8, 8], C: f16[P, 8, 8]):
        for p in range(P):
            C[p] = A[p] @ B

    memory = np.ones((4, 8, 8), np.float16)
    with pytest.raises(MmaError, match="share"):
        compiled(looped)(memory[:-1], memory[0].copy(), memory[1:])


# ---- chains


@pytest.mark.parametrize(
    ("name", "arch"), [("chain_float32", "sm_90"), ("chain_float64", "sm_90"), ("picked", "sm_80")]
)
def test_a_chain_is_one_kernel_that_reads_each_operand_once_and_writes_only_its_result(name, arch):
    run = compiled(FUSED[name], arch)
    for count in (0, 1, 29):
        given = check_fused(run, FUSED[name], {"E": count, "P": 3})
    counters, per_element = run.counters, given["R"].nbytes + given["R"].nbytes + given["F"].nbytes
    assert our_kernels(run) == ["chain"] and counters.launches == 1 and executed(run, "mma.sync")
    assert counters.global_bytes_written == given["R"].nbytes
    assert counters.global_bytes_read == given["S"].nbytes + per_element + 29 * 32 * 4 * (name == "picked")
    assert [("chain" in entry.fused, entry.tensor_cores) for entry in run.report] == [(True, True)] * 2
    assert (run.kernels[0].spill_bytes, run.kernels[0].stack_bytes) == (0, 0)


def test_a_float32_chain_is_accurate_and_survives_extreme_values():
    run, rng = compiled(FUSED["chain_float32"]), np.random.default_rng(0)
    s, q, f = (rng.standard_normal(shape).astype(np.float32) for shape in ((56, 56), (3, 56, 9), (3, 9, 9)))
    q[1] *= 1e-35
    q[2, 5, 5], f[2] = np.inf, abs(f[2])
    run(s, q, f, r := np.zeros_like(q))
    expected = s.astype(float) @ q @ f
    for found, wanted in zip(r[:2], expected, strict=False):
        assert abs(found - wanted).max() <= 2**-21 * abs(wanted).max()
    assert (r[2] == expected[2]).all()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_padded_strided_and_transposed_operands_in_a_loop(arch):
    @dace.program
    def padded(
        S: f16[20, 12], Q: f16[E, 22, 10], F: f16[E, 18, 64], x: f32[7, E], s: f32, R: f32[E, 12, 8], y: f32[E, 12]
    ):
        for e in range(E):
            R[e, :, :7] += s * np.maximum(S.T @ Q[e, :20, :9] @ F[e, ::2, 3:10], 0) + x[:, e] + e
            y[e] = R[e, :, :7] @ x[:, e]

    run = compiled(padded, arch)
    check_fused(run, padded, {"E": 51})
    assert our_kernels(run) == ["chain"] and run.counters.global_bytes_written == 51 * 4 * (12 * 7 + 12)
    spans = {(copy.label, copy.as_span) for copy in nodes_of(run.sdfg, PatchCopy)}
    assert spans == {(label, as_span) for label in ("load_operand", "store_result") for as_span in (True, False)}


def test_large_elements_get_a_whole_block_and_temporaries_share_memory():
    @dace.program
    def long_chain(A: f64[E, 2, 56, 56], B: f64[E, 56, 56], C: f64[E, 2, 56, 56]):
        for e, h in dace.map[0:E, 0:2]:
            C[e, h] = A[e, h] @ B[e] @ B[e].T @ B[e] @ B[e]

    run = compiled(long_chain)
    check_fused(run, long_chain, {"E": 2})
    assert our_kernels(run) == ["chain"] and run.kernels[0].shared_bytes <= 3 * 56 * 60 * 8
    assert "works on 1 of" in run.report[0].explanation


def test_updates_that_subtract_scale_and_pick_on_the_gpu():
    gpu = dace.StorageType.GPU_Global

    @dace.program
    def updates(
        S: f64[9, 9] @ gpu, Q: f64[P, 9, 5] @ gpu, w: f64[E] @ gpu, a: f64, R: f64[E, 9, 5] @ gpu, idx: i32[E] @ gpu
    ):
        for e in dace.map[0:E]:
            R[e] -= a * S @ Q[idx[e]]
            R[e] += w[e] * (S @ S @ Q[1])

    run = compiled(updates)
    check_fused(run, updates, {"E": 14, "P": 3})
    assert our_kernels(run) == ["chain"] and run.counters.launches == 1, run.report[0].reason


def test_an_operand_scaled_from_memory_stays_in_the_users_kernel_beside_its_index_and_its_condition():
    gpu = dace.StorageType.GPU_Global

    @dace.program
    def updates(S: f64[9, 9] @ gpu, Q: f64[P, 9, 5] @ gpu, w: f64[E] @ gpu, R: f64[E, 9, 5] @ gpu, idx: i32[E] @ gpu):
        for e in dace.map[0:E]:
            R[e] += w[e] * S @ Q[idx[e]]
            if w[e] * 2 > 1:
                R[e] += S @ Q[0]

    run = compiled(updates)
    check_fused(run, updates, {"E": 6, "P": 3})
    assert executed(run, "mma.sync") and run.counters.launches == 1 and "inside a GPU map" in run.report[0].reason


def test_tiny_products_share_a_block():
    @dace.program
    def tiny(A: dace.int8[E, 9, 5], B: dace.int8[E, 5, 3], C: i32[E, 9, 3]):
        for e in dace.map[0:E]:
            C[e] = A[e] @ B[e]

    run = compiled(tiny, "sm_80")
    check_fused(run, tiny, {"E": 100})
    assert our_kernels(run) == ["chain"] and executed(run, "mma.sync") == 100 and "12 of" in run.report[0].explanation


# ---- contractions


def test_an_einsum_that_dace_lowers_to_a_map_is_one_launch():
    run = compiled(FUSED["heads"].to_sdfg(), tiling=DIRECT)
    given = check_fused(run, FUSED["heads"], {"P": 2, "M": 72, "N": 40, "K": 64})
    assert our_kernels(run) == ["direct"] and run.counters.launches == 1
    assert run.counters.global_bytes_written == 2 * 2 * 72 * 40 * given["Q"].itemsize
    assert run.report[0].fused == ("contraction",) and "rounding error" in run.report[0].reason


def test_nested_maps_with_offsets_steps_and_a_factor():
    @dace.program
    def handwritten(A: f16[K + 1, M], B: f16[N, 2 * K], s: f32, C: f32[N, M + 2]):
        for i, j in dace.map[2 : M + 2, 0:N]:
            for k in dace.map[0:K]:
                C[j, i] -= s * A[k + 1, i - 2] * B[j, 2 * k]

    run = compiled(handwritten, "sm_80", tiling=DIRECT)
    check_fused(run, handwritten, {"M": 19, "N": 21, "K": 17})
    assert our_kernels(run) == ["direct"] and run.counters.launches == 1


def contraction(statement, a=f32, c=f32):
    sdfg = dace.SDFG("contraction")
    for name, dtype in zip("ABC", (a, a, c), strict=True):
        sdfg.add_array(name, (N, N), dtype)
    left, right, result, code = statement.split(" | ")
    sdfg.add_state().add_mapped_tasklet(
        "sum",
        dict.fromkeys("ijk", "0:N"),
        {"x": dace.Memlet(left), "y": dace.Memlet(right)},
        code,
        {"z": dace.Memlet(result, wcr="lambda a, b: a + b")},
        external_edges=True,
    )
    return sdfg


@pytest.mark.parametrize(
    ("statement", "types", "recognized"),
    [
        ("A[i, k] | B[k, j] | C[i, j] | z = x * y", {}, True),
        ("A[i, k] | B[k, j] | C[i, j] | z = x * y", {"a": dace.int8, "c": i32}, True),
        ("A[i, k] | B[k, j] | C[i, j] | z = dace.int8(x * y)", {"a": dace.int8, "c": i32}, False),
        ("A[i, k] | B[k, j] | C[i, j] | z = x * y", {"c": i32}, False),
        ("A[i, k] | B[k, j] | C[i, j] | z = x + y", {}, False),
        ("A[i, k] | B[k, j] | C[i, j] | z = x * y * k", {}, False),
        ("A[i, k] | B[k, j] | C[i, j] | z = dace.float16(x) * y", {}, False),
        ("A[i, k] | B[N - 1 - k, j] | C[i, j] | z = x * y", {}, True),
        ("A[i, k] | C[k, j] | C[i, j] | z = x * y", {}, False),
        ("A[i, k] | B[0, j] | C[i, j] | z = x * y", {}, False),
    ],
)
def test_only_true_contractions_are_recognized(statement, types, recognized):
    assert contraction(statement, **types).apply_transformations(RecognizeContraction) == recognized


# ---- the steps alone


@pytest.mark.parametrize(
    ("program", "step", "kind"),
    [
        (CASES["in_map"], BatchMap, FusedProduct),
        (CASES["loop_batch"], BatchLoop, FusedProduct),
        (CASES["handwritten"], RecognizeContraction, FusedProduct),
        (FUSED["picked"], FuseChain, ProductChain),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_step_alone_leaves_one_node_that_can_be_saved(program, step, kind):
    sdfg = program.to_sdfg()
    assert sdfg.apply_transformations_repeated(step, validate=True) == 1
    loaded = dace.SDFG.from_json(snapshot(sdfg))
    assert [type(node) for node in nodes_of(loaded, dace.nodes.CodeNode | dace.nodes.MapEntry)] == [kind]
    assert loaded.free_symbols == program.to_sdfg().free_symbols
    assert all(entry.expanded and entry.fused for entry in sdfg_mma.optimize(loaded, "sm_80"))
    loaded.validate()
