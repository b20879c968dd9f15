"""trmm, symm and symv against SciPy's BLAS."""

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels

import sdfg_mma
from cases.graphs import M, N, nodes_of, product_graph
from cases.oracle import arguments_for, check_call, plain_function
from cases.structured import SYMMS, SYMVS, TRMMS, check_calls, graph_for
from sdfg_mma import MmaError, symm, symv, trmm
from sdfg_mma.nodes import Symm, Symv, Trmm

FACTORS = [{}, {"alpha": 2}, {"alpha": 1 - 2j, "beta": 1j}, {"beta": 1}, {"alpha": -0.5, "beta": 3}]
EVERY_CALL = [call.with_flags(**FACTORS[i % len(FACTORS)]) for i, call in enumerate(TRMMS + SYMMS + SYMVS)]
MMAS = "mma.sync|wgmma.mma_async"


def checked(calls, dtype, side, other, arch="sm_90", sm_count=4, **details):
    """By way of a file, which must keep every flag."""
    graph_for(calls, dtype, side, other, **details).save("calls.sdfg")
    run = sdfg_mma.compile(dace.SDFG.from_file("calls.sdfg"), arch, sdfg_mma.Emulator(sm_count=sm_count))
    check_calls(run, run.sdfg, calls, side, other)
    return run


def test_every_combination_of_flags_in_the_direct_loop():
    run = checked(EVERY_CALL, "complex128", 37, 21)
    assert our_kernels(run) == ["direct"] * 32 + ["symmetric", "split_k_reduce"] * 4 and executed(run, "mma.sync")


def test_every_combination_of_flags_in_the_pure_expansion():
    sdfg = graph_for(EVERY_CALL, "complex128", M, N, storage=dace.StorageType.Default)
    program = sdfg.compile()
    for side, other in ((13, 6), (1, 1)):
        check_calls(program, sdfg, EVERY_CALL, side, other, M=side, N=other)


@pytest.mark.parametrize("call", EVERY_CALL, ids=str)
def test_every_combination_of_flags_in_plain_python(call):
    def run(A0, B0, C0):
        getattr(sdfg_mma, call.kind.__name__.lower())(A0, B0, C0, **call.flags)

    check_calls(run, graph_for([call], "complex64", 7, 5), [call], 7, 5)


@pytest.mark.parametrize(
    ("arch", "dtype", "calls"),
    [
        ("sm_90", "float16", TRMMS[0::7]),
        ("sm_80", "bfloat16", TRMMS[2::7]),
        ("sm_90", "float32", [TRMMS[12], SYMMS[2]]),
        ("sm_90", "float64", [TRMMS[9], SYMMS[4]]),
        ("sm_90", "complex64", [TRMMS[22], SYMMS[1]]),
        ("sm_80", "complex128", [TRMMS[5], SYMMS[7]]),
        ("sm_89", "float8_e4m3fn", [TRMMS[1], SYMMS[6]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_tuned_loops_take_every_floating_type(arch, dtype, calls):
    run = checked(calls, dtype, 267 if dtype.endswith("16") else 171, 75, arch)
    assert our_kernels(run).count("pack") == len(calls)
    assert loop_that_ran(run) == run.report[0].tiling.main_loop != "direct"
    assert all(
        "triangular" in one.reason or "symmetric" in one.reason or "Hermitian" in one.reason for one in run.report
    )


@pytest.mark.parametrize("call", [TRMMS[12].with_flags(beta=2), TRMMS[18], SYMMS[4]], ids=str)
def test_one_binary_serves_any_sizes(call):
    run = sdfg_mma.compile(
        graph_for([call], "float16", M, N, result="float32"), "sm_90", sdfg_mma.Emulator(sm_count=12)
    )
    loops = set()
    for side, other in ((1, 1), (1, 9), (33, 17), (300, 2), (530, 136), (1100, 8), (257, 520)):
        check_calls(run, run.sdfg, [call], side, other)
        loops |= set(our_kernels(run))
    assert loops >= {"direct", "vector", "warp_specialized"}


@pytest.mark.parametrize(("arch", "call"), [("sm_90", TRMMS[12]), ("sm_90", TRMMS[18]), ("sm_80", TRMMS[0])], ids=str)
def test_trmm_skips_the_blocks_of_zeros(arch, call):
    run = checked([call], "float16", 1024, 128, arch, sm_count=132)
    instruction = run.report[0].instruction
    full = 1024 * 1024 * 128 // np.prod(instruction.shape) * (instruction.threads // 32)
    assert full / 2 < executed(run, MMAS) <= 0.65 * full


def test_trmm_skips_them_in_the_largest_tiles_too():
    run = sdfg_mma.compile(graph_for([TRMMS[12]], "float16", M, N), "sm_90", "emulator", wave_tile_hint=(1, 1))
    full = sdfg_mma.compile(product_graph()[0], "sm_90", "emulator", tiling=run.report[0].tiling)
    check_calls(run, run.sdfg, [TRMMS[12]], 1024, 256)
    full(np.ones((1024, 1024), "e"), np.ones((1024, 256), "e"), np.empty((1024, 256), "f"))
    assert run.report[0].tiling.cluster_shape == (256, 256) and executed(run, MMAS) <= 0.65 * executed(full, MMAS)


@pytest.mark.parametrize(
    ("dtype", "call", "a_strides"),
    [
        ("float32", SYMVS[2], ()),
        ("float16", SYMVS[0].with_flags(alpha=2, beta=-1), ()),
        ("complex64", SYMVS[3], [(1, M)]),
    ],
    ids=str,
)
def test_symv_at_any_size(dtype, call, a_strides):
    run = sdfg_mma.compile(graph_for([call], dtype, M, 1, a_strides=a_strides), "sm_90", "emulator")
    for side in (1, 128, 129, 392, 515):
        check_calls(run, run.sdfg, [call], side, 1)
        assert our_kernels(run) == ["symmetric", "split_k_reduce"]
    assert not any(kernel.spill_bytes or kernel.stack_bytes for kernel in run.kernels)


def test_symv_reads_each_stored_element_once_and_adds_in_a_fixed_order():
    side, rng, results = 1024, np.random.default_rng(0), []
    a, x = rng.standard_normal((side, side)), rng.standard_normal(side)
    for seed in (0, 1):
        run = sdfg_mma.compile(graph_for([SYMVS[2]], "float64", side, 1), "sm_90", sdfg_mma.Emulator(seed=seed))
        results.append(np.empty(side))
        run(A0=a, B0=x, C0=results[-1])
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], SYMVS[2].expected(a, x, x), atol=1e-12)
    tiling = run.report[0].tiling
    rows = side // tiling.k_depth
    copies_of_x = tiling.waves * tiling.instruction.m + 32 // tiling.instruction.m  # for a tile, and for its image
    of_x, of_partial_sums = rows * (rows + 1) // 2 * copies_of_x * tiling.k_depth, (rows + 1) * side
    assert run.counters.global_bytes_read // 8 - of_x - of_partial_sums == side * (side + 1) // 2


@dace.program
def in_place(A: dace.float16[136, 136], B: dace.float16[136, 200]):
    sdfg_mma.trmm(A, B, B, lower=True)


@dace.program
def with_epilogue(A: dace.float32[40, 40], B: dace.float32[24, 40], bias: dace.float32[40], alpha: dace.float32):
    T = np.empty((24, 40), np.float32)
    symm(A, B, T, lower=False, side="right", alpha=alpha)
    return np.maximum(T + bias, 0)


@dace.program
def on_slices(A: dace.float64[40, 44], X: dace.float64[50, 30], y: dace.float64[60]):
    trmm(A[2:22, 4:24], X[:20, 3:12], X[30:50, 10:19], lower=True, trans="T", unit_diagonal=True, beta=1)
    symv(A[10:40, 1:31], X[25], y[::2], lower=True, alpha=2.0)


@dace.program
def in_a_map(
    A: dace.float32[3, 20, 20], B: dace.float32[3, 20, 12], C: dace.float32[3, 20, 12], y: dace.float32[3, 20]
):
    for e in dace.map[0:3]:
        trmm(A[e], B[e], C[e], lower=False)
    for e in dace.map[0:3]:
        symv(A[e], B[e, :, 0], y[e], lower=True)


@pytest.mark.parametrize(
    ("program", "kernels"),
    [
        (in_place, ["pack", "warp_specialized"]),
        (with_epilogue, ["direct"]),
        (on_slices, ["direct", "symmetric", "split_k_reduce"]),
        (in_a_map, ["direct", "symmetric", "split_k_reduce"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_programs(program, kernels):
    run = sdfg_mma.compile(program, "sm_90", "emulator")
    check_call(run, plain_function(program, {}), arguments_for(program, {}))
    assert our_kernels(run) == kernels and run.counters.launches == len(kernels) + (program is in_place)


@pytest.mark.parametrize("program", [in_place, with_epilogue, on_slices], ids=lambda program: program.name)
def test_without_us_a_program_runs_its_pure_expansions(program):
    assert nodes_of(program.to_sdfg(), Trmm | Symm)
    with dace.config.set_temporary("compiler", "allow_view_arguments", value=True):
        check_call(program, plain_function(program, {}), arguments_for(program, {}))


@pytest.mark.parametrize("function", [trmm, symm])
def test_a_matrix_that_is_not_square_is_refused(function):
    @dace.program
    def oblong(A: dace.float32[8, 9], B: dace.float32[9, 4], C: dace.float32[8, 4]):
        function(A, B, C, lower=True)

    with pytest.raises(MmaError, match="not square"):
        oblong.to_sdfg()
    with pytest.raises(MmaError, match="not square"):
        function(np.ones((8, 9)), np.ones((9, 4)), np.ones((8, 4)), lower=True)


def test_symbolic_sides_are_compared_in_each_call():
    @dace.program
    def oblong(A: dace.float32[M, N], x: dace.float32[N], y: dace.float32[M]):
        symv(A, x, y, lower=True)

    run, y = sdfg_mma.compile(oblong, "sm_80", "emulator"), np.zeros(8, "f")
    with pytest.raises(MmaError, match="not square"):
        run(np.ones((8, 9), "f"), np.ones(9, "f"), y)
    assert not y.any()
    run(np.ones((8, 8), "f"), np.ones(8, "f"), y)
    assert (y == 8).all()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(Trmm, {"side": "top"}), (Trmm, {"trans": "X"}), (Symm, {"lower": "no"}), (Symv, {"alpha": [1]})],
)
def test_a_bad_flag_is_named(kind, flags):
    with pytest.raises(MmaError, match=f"{next(iter(flags))} is"):
        kind("call", **flags)


@dace.program
def thin_slices(A: dace.float64[6, 6], B: dace.float64[6, 6], C: dace.float64[6, 6]):
    trmm(A, B[:, 0:1], C[:, 2:3], lower=True, beta=1)
    symm(A, B[4:5], B[4:5], lower=False, side="right")
    T = C.T.copy()
    trmm(A, B[:, 1], T[3], lower=True)
    return T


@dace.program
def run_time_factors(
    A: dace.complex128[N, N], B: dace.complex128[N, 4], C: dace.complex128[N, 4], b: dace.complex128[1]
):
    trmm(A, B, C, lower=True, alpha=1j * N, beta=b[0])


def by_both_routes(sdfg):
    with dace.config.set_temporary("compiler", "allow_view_arguments", value=True):
        yield sdfg_mma.compile(sdfg, "sm_80", "emulator", wave_tile_hint=(1, 1))
        yield sdfg.compile()


def test_a_slice_may_be_one_column_or_one_row():
    for run in by_both_routes(thin_slices.to_sdfg()):
        check_call(run, plain_function(thin_slices, {}), arguments_for(thin_slices, {}))


def test_complex_factors_at_run_time():
    for run in by_both_routes(run_time_factors.to_sdfg()):
        for beta, before, expected in ((2j, 1, 7j), (0j, np.nan, 5j)):
            c = np.full((5, 4), before, complex)
            run(A=np.eye(5, dtype=complex), B=np.ones((5, 4), complex), C=c, b=np.array([beta]), N=5)
            assert (c == expected).all()


def test_a_symbolic_factor_is_not_divided_as_an_integer():
    sdfg = graph_for([TRMMS[0].with_flags(alpha=N / 2, beta=1 / N)], "float64", N, 2, storage=dace.StorageType.Default)
    for run in by_both_routes(sdfg):
        c = np.full((5, 2), 5.0)
        run(A0=np.eye(5), B0=np.ones((5, 2)), C0=c, N=5)
        assert (c == 3.5).all()


def test_a_fraction_of_a_symbol_is_not_taken_for_zero():
    sdfg = graph_for([TRMMS[0].with_flags(alpha=N / 2, beta=N / 4)], "float64", N, 2, storage=dace.StorageType.Default)
    sdfg_mma.compile(sdfg, "sm_80", "emulator")(A0=np.eye(1), B0=np.ones((1, 2)), C0=(c := np.full((1, 2), 8.0)), N=1)
    assert (c == 2.5).all()


def test_a_result_that_dace_would_copy_is_refused():
    @dace.program
    def transposed(A: dace.float64[6, 6], C: dace.float64[6, 6]):
        trmm(A, A, C.T, lower=True)

    @dace.program
    def slice_of_a_transpose(A: dace.float64[6, 6], C: dace.float64[6, 6]):
        symm(A, A[:, :3], np.transpose(C)[:, 3:], lower=True)

    for program in (transposed, slice_of_a_transpose):
        with pytest.raises(MmaError, match="copy of its result"):
            program.to_sdfg()
