"""Grouped products: one launch, whatever the offsets and indices, and an error for bad ones."""

import functools

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels

import sdfg_mma
from cases.graphs import snapshot
from cases.grouped import (
    BLOCK,
    D,
    E,
    F,
    G,
    S,
    by_blocks,
    by_offsets,
    check_blocks,
    check_offsets,
    uneven_offsets,
    values,
)
from cases.oracle import check_like_numpy, plain_function
from sdfg_mma import MmaError, MmaTiling, get_arch
from sdfg_mma.nodes import GroupedProduct

f16, f32, i32 = dace.float16, dace.float32, dace.int32
H = dace.symbol("H")
LOOPS = {"sm_80": "pipelined", "sm_90": "warp_specialized", "sm_120": "warp_specialized"}
WGMMA = MmaTiling(instruction=get_arch(90).instruction("float16", (64, 64, 16)))
OFFSETS = [3, 10, 10, 210, 210, 211, 290]


@functools.cache
def compiled(program, arch="sm_90", **options):
    return sdfg_mma.compile(program, arch, "emulator", **options)


def like_numpy(program, *arguments, **sizes):
    check_like_numpy(run := compiled(program, tiling=WGMMA), plain_function(program, sizes), *arguments)
    return run


@pytest.mark.parametrize("arch", LOOPS)
def test_groups_are_one_launch_of_a_staged_loop_and_the_host_never_waits(arch):
    run, rng = compiled(by_offsets(), arch), np.random.default_rng(0)
    cuts = [sorted(rng.integers(0, 301, count)) for count in (2, 9, 40)]
    for offsets in (OFFSETS, [0, 300], [0, 0, 0], [300, 300], [0, 128, 256], *cuts):
        check_offsets(run, offsets, 300, 32, 40)
        assert our_kernels(run) == [LOOPS[arch]] and run.counters.launches == 1
    assert loop_that_ran(run) == LOOPS[arch] and run.counters.host_waits == run.counters.allocations == 0
    assert "E groups" in run.report[0].reason


@pytest.mark.parametrize("arch", LOOPS)
def test_picked_matrices_are_one_launch_of_a_staged_loop(arch):
    run = compiled(by_blocks(), arch)
    for experts in ([0], [1, -1, 0, -3, 1]):
        check_blocks(run, experts, 3, 32, 40)
        assert our_kernels(run) == [loop_that_ran(run)] == [LOOPS[arch]] and run.counters.launches == 1
    assert run.counters.host_waits == 0


@pytest.mark.parametrize(
    ("dtype", "result", "packs"),
    [("bfloat16", None, False), ("float64", None, False), ("complex128", None, False), ("int64", None, False)]
    + [(dtype, result, True) for dtype, result in (("float32", None), ("complex64", None), ("int8", "int32"))]
    + [("float8_e4m3fn", "float32", True)],
)
def test_every_type(dtype, result, packs):
    """What the loop cannot read where it lies is packed first, as for any product."""
    run = compiled(by_offsets(dtype, result))
    check_offsets(run, [0, 70, 70, 200], 203, 128, 96)
    assert our_kernels(run) == ["pack"] * packs + [run.report[0].tiling.main_loop] and run.report[0].tiling.is_staged
    run = compiled(by_blocks(dtype, result))
    check_blocks(run, [1, 0], 2, 128, 64)
    assert our_kernels(run) == ["pack"] * packs + [run.report[0].tiling.main_loop] and run.report[0].tiling.is_staged


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_each_variant_is_exact_and_neither_spills_nor_meets_a_bank_conflict(arch):
    for tiling in compiled(by_offsets(), arch).report[0].variants:
        run = compiled(by_offsets(), arch, tiling=tiling)
        check_offsets(run, [1, 300, 300, 333], 340, 72, 264)
        (kernel,) = (one for one in run.kernels if one.name in run.counters.kernels)
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0) and "C75" not in kernel.compiler_messages
        assert loop_that_ran(run) == tiling.main_loop and run.counters.bank_conflicts == 0


def test_only_the_tiles_of_groups_are_multiplied_and_only_their_rows_written():
    run = compiled(by_offsets(), tiling=WGMMA)
    check_offsets(run, OFFSETS, 300, 64, 64)
    assert executed(run, "wgmma.mma_async") == (1 + 4 + 1 + 2) * 4 * 4  # tiles, steps of K, warps
    assert run.counters.global_bytes_written == (290 - 3) * 64 * 2
    assert executed(run, "cp.async.bulk.tensor.2d.global") == 3 + 1  # the tiles that are full


def test_sixty_four_uneven_groups_keep_every_sm_busy():
    fixed = {"S": 8192, "D": 2048, "F": 1408, "E": 64}
    (tiling,) = sdfg_mma.compile(by_offsets("bfloat16"), "sm_90", "emulator", symbols=fixed).report[0].variants
    rows, columns = tiling.result_tile
    tiles = sum(-(-np.diff(uneven_offsets(8192, 64)) // rows)) * -(-1408 // columns)
    slots = 132 // tiling.cluster_size
    assert tiles * tiling.cluster_size / -(-tiles // slots) >= 112


def test_odd_sizes_and_no_groups():
    run = compiled(by_offsets())
    check_offsets(run, [0, 4, 9], 11, 5, 3)
    assert our_kernels(run) == ["direct"]
    for offsets, *sizes in (([0], 8, 8, 8), ([0, 0], 0, 8, 8), ([0, 3, 8], 8, 0, 8), ([0, 3, 8], 8, 8, 0)):
        check_offsets(run, offsets, *sizes)


@pytest.mark.parametrize(
    ("index", "offsets"),
    [("int32", bad) for bad in ([-1, 5, 9], [0, 5, 41], [0, 30, 20, 40], [0, 2**31 - 1, 40], [*range(40), 3])]
    + [("int64", [0, 2**32 + 5, 2**32 + 9]), ("int64", [0, 5, -(2**40)])],
    ids=str,
)
@pytest.mark.parametrize("depth", [5, 32], ids=["direct", "staged"])
def test_bad_offsets_raise_and_nothing_is_written(index, offsets, depth):
    run = compiled(by_offsets(index=index), tiling=WGMMA)
    x, w, y = values((40, depth), "e"), values((len(offsets) - 1, depth, 8), "e"), np.full((40, 8), 7, "e")
    with pytest.raises(MmaError, match="offsets of its groups must not fall"):
        run(x, w, np.array(offsets, index), y)
    assert (y == 7).all() and run.counters.global_bytes_read < 2**16
    run.wait()
    check_offsets(run, [0, 9, 40], 40, depth, 8)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("bad", "count"), [(2, 2), (-3, 2), (2**31 - 1, 2), (0, 0)])
def test_a_bad_index_raises_and_its_block_is_left_alone(arch, bad, count):
    run = compiled(by_blocks(), arch)
    x, w, y = values((2, BLOCK, 32), "e"), values((count, 32, 8), "e"), np.full((2, BLOCK, 8), 7, "e")
    with pytest.raises(MmaError, match="lies outside its axis"):
        run(x, w, np.array([0, bad], np.int32), y)
    assert (y[1] == 7).all()
    check_blocks(run, [1, 0], 2, 32, 8)


def test_the_offsets_are_not_read_ahead_of_the_wait_for_the_previous_kernel():
    (kernel,) = (one for one in compiled(by_offsets(), tiling=WGMMA).kernels if "warp_specialized" in one.name)
    assert "griddepcontrol.wait" in kernel.ptx and "ld.global" in kernel.ptx and "ld.global.nc" not in kernel.ptx


# ---- other spellings


@dace.program
def gated(X: f16[S, D], W: f16[E, F, D], start: i32[E + 1], bias: f16[E, F], gate: f16[S], Y: f16[S, F]):
    for e in dace.map[0:E]:
        hidden = X[start[e] : start[e + 1]] @ W[e].T + bias[e]
        Y[start[e] : start[e + 1]] += np.maximum(hidden, 0) * gate[start[e] : start[e + 1], None]


@dace.program
def two_layers(X: f16[S, D], W: f16[E, D, H], V: f16[E, H, F], start: i32[E + 1], Y: f16[S, F]):
    for e in range(E):
        lo = start[e]
        hi = start[e + 1]
        Y[lo:hi] = np.maximum(X[lo:hi] @ W[e], 0) @ V[e]


@dace.program
def by_columns(X: f16[D, S], W: f16[E, F, D], start: i32[E + 1], Y: f16[F, S]):
    for e in range(E - 1, 0, -1):
        Y[:, start[e] : start[e + 1]] = W[e] @ X[:, start[e] : start[e + 1]]


@dace.program
def then_more(X: f16[S, D], W: f16[E, D, F], start: i32[E + 1]):
    Y = np.ones((S, F), np.float16)
    for e in range(E):
        lo = start[e]
        hi = start[e + 1]
        Y[lo:hi] = X[lo:hi] @ W[e]
    return Y + 2


@dace.program
def picked_in_a_loop(X: f16[G, 70, D], W: f16[E, D, F], bias: f16[E, F], expert: dace.int64[G], Y: f16[G, 70, F]):
    for g in range(G):
        Y[g] = X[g] @ W[expert[g]] + bias[expert[g]]


START = np.array([8, 8, 99, 170], np.int32)


def test_an_epilogue_with_operands_by_group_and_by_row():
    x, w, bias, gate, y = (values(shape, "e") for shape in ((176, 32), (3, 24, 32), (3, 24), 176, (176, 24)))
    run = like_numpy(gated, x, w, START, bias, gate, y, E=3)
    assert our_kernels(run) == ["warp_specialized"] and run.counters.launches == 1


def test_two_layers_are_two_launches():
    x, w, v, y = (values(shape, "e") for shape in ((176, 16), (3, 16, 24), (3, 24, 8), (176, 8)))
    run = like_numpy(two_layers, x, w, v, START, y, E=3)
    assert our_kernels(run) == ["warp_specialized"] * 2 and run.counters.launches == 2


def test_groups_of_columns_in_a_loop_that_runs_backwards():
    x, w, y = (values(shape, "e") for shape in ((128, 176), (3, 104, 128), (104, 176)))
    assert our_kernels(like_numpy(by_columns, x, w, START, y, E=3)) == ["pack", "warp_specialized"]


def test_what_follows_sees_the_rows_outside_all_groups():
    run = like_numpy(then_more, values((176, 16), "e"), values((3, 16, 8), "e"), START, E=3, S=176, F=8)
    assert our_kernels(run) == ["warp_specialized"]


def test_one_index_picks_a_matrix_and_its_bias():
    x, w, bias, y = (values(shape, "e") for shape in ((3, 70, 16), (2, 16, 8), (2, 8), (3, 70, 8)))
    run = like_numpy(picked_in_a_loop, x, w, bias, np.array([1, -2, -1]), y, G=3)
    assert our_kernels(run) == ["warp_specialized"] and run.counters.launches == 1


# ---- near misses, which stay loops


@dace.program
def overlapping(X: f16[S, D], W: f16[E, D, D], start: i32[E + 1], Y: f16[S, D]):
    for e in range(E - 1):
        Y[start[e] : start[e + 2]] = X[start[e] : start[e + 2]] @ W[e]


@dace.program
def summed_over_rows(X: f16[S, D], W: f16[E, D, D], start: i32[E + 1], Y: f16[S, D]):
    for e in range(E):
        W[e] = X[start[e] : start[e + 1]].T @ Y[start[e] : start[e + 1]]


@dace.program
def in_place(X: f16[S, D], W: f16[E, D, D], start: i32[E + 1], Y: f16[S, D]):
    for e in range(E):
        Y[start[e] : start[e + 1]] = Y[start[e] : start[e + 1]] @ W[e]


@dace.program
def from_the_first_rows(X: f16[S, D], W: f16[E, D, D], start: i32[E + 1], Y: f16[S, D]):
    for e in range(E):
        lo = start[e]
        hi = start[e + 1]
        Y[lo:hi] = X[0 : hi - lo] @ W[e]


@dace.program
def reading_another_group(X: f16[S, D], W: f16[E, D, D], start: i32[E + 1], Y: f16[S, D]):
    for e in range(E):
        Y[start[e] : start[e + 1]] = X[start[e] : start[e + 1]] @ W[e] + Y[9]


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (overlapping, "may overlap"),
        (summed_over_rows, "not one side"),
        (in_place, "not batched"),
        (from_the_first_rows, "not all cut at the same rows"),
        (reading_another_group, "not batched"),
    ],
    ids=lambda one: getattr(one, "name", ""),
)
def test_a_near_miss_stays_a_loop_and_the_report_says_why(program, reason):
    x, w, y = values((176, 8), "e"), values((3, 8, 8), "e", 1), values((176, 8), "e", 2)
    run = like_numpy(program, x, w, START, y, E=3)
    assert reason in run.report[0].reason and len(our_kernels(run)) >= 2


# ---- the other routes


def test_optimize_keeps_the_rows_of_a_result_on_the_host_and_the_graph_survives_saving():
    sdfg = by_offsets().to_sdfg()
    assert sdfg.apply_transformations(sdfg_mma.BatchLoop) == 1
    sdfg = dace.SDFG.from_json(snapshot(sdfg))
    assert any(isinstance(node, GroupedProduct) for node, _ in sdfg.all_nodes_recursive())
    sdfg_mma.optimize(sdfg, "sm_90", tiling=WGMMA)
    run = sdfg_mma.compile(dace.SDFG.from_json(snapshot(sdfg)), device="emulator")
    check_offsets(run, OFFSETS, 300, 32, 40)
    assert our_kernels(run) == ["warp_specialized"]


@pytest.mark.parametrize("field", [{"k_parts": 2}, {"cluster_k": 2}, {"swapped": True}], ids=str)
def test_a_tiling_that_groups_cannot_take(field):
    with pytest.raises(MmaError, match=next(iter(field))):
        compiled(by_offsets(), tiling=MmaTiling(instruction=WGMMA.instruction, **field))
