"""Maps between the products: how many kernels they become, and that they stay NumPy's."""

import itertools

import dace
import numpy as np
import pytest
from counting import executed, launched, reasons
from like_numpy import agrees, agrees_at, compiled, normal, values

import sdfg_mma
from cases.graphs import nodes_of
from sdfg_mma import MmaError
from sdfg_mma.nodes import FusedMap

M, N = dace.symbol("M"), dace.symbol("N")
f32, f64 = dace.float32, dace.float64
MAP, REDUCTION = ["map"], ["reduction"]


def broadcasts(a, b, v):
    return (a * v + b[:, :1]).astype(np.float32) - np.where(a > 0, b, 2.0)


def transposes(a, b, v):
    return (a + b).T * 2 + a.T


def reshapes(a, b, v):
    return np.reshape(a * b, (6, 2, 20)) + 1


def reshapes_across(a, b, v):
    return np.reshape(a + b, (20, 12)) * 3


def reverses(a, b, v):
    return (a[::-1] + b[:, ::-1]) * v[::-1]


def stencil(a, b, v):
    b[1:-1] = (a[:-2] + a[2:] - 2 * a[1:-1]) * v


def updates(a, b, v):
    a += b * v
    b[:] = b * 2 - a
    a[:] = a * a


def siblings(a, b, v):
    return a + 1, a * b


def scalars(a, b, v):
    s = v[0] * 2 + v[1]
    return a * s + b / (s * s + 1)


@pytest.mark.parametrize(
    "function", [broadcasts, transposes, reshapes, reshapes_across, reverses, stencil, updates, siblings, scalars]
)
def test_maps_become_one_kernel_without_temporaries(function):
    run = agrees(function, *values((12, 20), (12, 20), 20), rtol=1e-15)
    assert launched(run) == MAP and not run.report.temporaries and not run.report.waits


def shifts(a, b, v):
    t = a * b
    return t[1:] - t[:-1]


def symmetrizes(a, b, v):
    t = a[:, :12] * 2
    b[:, :12] = t + t.T


def divides_by_its_first(a, b, v):
    a /= np.abs(a[0, 0]) + 1


def swaps(a, b, v):
    t = a + 0
    a[:] = b[::-1] * 2
    b[:] = t * 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (shifts, "at more than one place"),
        (symmetrizes, "at more than one place"),
        (divides_by_its_first, "others still read"),
    ],
)
def test_maps_that_would_race_stay_apart(function, reason):
    run = agrees(function, *values((12, 20), (12, 20), 20), rtol=1e-15)
    assert launched(run) == MAP * 2 and reason in reasons(run) and not run.report.waits


def test_a_copy_that_would_race_stays_a_copy():
    run = agrees(swaps, *values((12, 20), (12, 20), 20))
    assert [launch.kind for launch in run.report.launches] == ["map", "copy"] and "others still read" in reasons(run)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64, np.complex128])
def test_a_map_moves_whole_sectors_in_vectors(dtype):
    def axpy(a, b):
        return a * a + b

    run = agrees(axpy, *(aligned(one) for one in values((8, 512), (8, 512), dtype=dtype)))
    counters, width = run.counters, min(16, 8 * np.dtype(dtype).itemsize)
    moved = counters.global_bytes_read + counters.global_bytes_written
    assert moved == 3 * 4096 * np.dtype(dtype).itemsize and executed(run, r"(ld|st)\.global") == moved // (32 * width)


def aligned(array):
    memory = np.empty(array.nbytes + 128, np.uint8)
    twin = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 128)
    twin[...] = array
    return twin


def test_a_transpose_uses_whole_sectors_on_both_sides():
    def transposed(a, b):
        b[:] = a.T + 1

    run = agrees(transposed, *map(aligned, values((128, 64), (64, 128), dtype=np.float32)))
    assert launched(run) == MAP and run.counters.global_sectors * 32 == 2 * 128 * 64 * 4


def test_ragged_empty_and_misaligned_sizes():
    def ragged(a: f32[M, N], v: f32[N], b: f32[N, M]):
        b[:] = (a * v).T + b

    calls = [(values((m, n), n, (n, m), dtype=np.float32), {}) for m, n in ((1, 1), (3, 5), (0, 4), (4, 0), (67, 129))]
    calls.append(([values(one.size + 1, dtype=np.float32)[0][1:].reshape(one.shape) for one in calls[-1][0]], {}))
    assert launched(agrees_at(ragged, *calls)) == MAP


def test_a_gather_fuses_and_checks_its_indices():
    def gather(a, picks):
        return a[picks] * 2 + 1

    (a,), picks = values((7, 9)), np.array([6, -7, 0, 3, 3])
    run = agrees(gather, a, picks)
    assert launched(run) == MAP
    with pytest.raises(MmaError):
        run(a, picks + 1)


def test_a_long_run_of_steps_is_cut_into_kernels_of_bounded_size():
    sdfg = dace.SDFG("long_run")
    state, names = sdfg.add_state(), [f"x{number}" for number in range(301)]
    accesses = [
        state.add_access(sdfg.add_array(name, [40], f64, transient=name not in ("x0", "x300"))[0]) for name in names
    ]
    for source, target in itertools.pairwise(accesses):
        ends = {"input_nodes": {source.data: source}, "output_nodes": {target.data: target}, "external_edges": True}
        memlets = {"a": dace.Memlet(f"{source.data}[i]")}, {"b": dace.Memlet(f"{target.data}[i]")}
        state.add_mapped_tasklet("step", {"i": "0:40"}, memlets[0], "b = a + 1", memlets[1], **ends)
    run, result = sdfg_mma.compile(sdfg, "sm_80", "emulator"), np.zeros(40)
    run(x0=np.ones(40), x300=result)
    assert (result == 301).all() and launched(run) == MAP * 3 and "128 steps at most" in reasons(run)


def test_a_temporary_may_be_named_after_the_function_that_fills_it():
    def conjugate(a):
        return a.conj()

    (a,) = values(9, dtype=np.complex128)
    agrees(conjugate, a * (1 + 2j), fuse=False)


def test_a_map_with_a_schedule_of_its_own_stays_daces():
    @dace.program
    def tuned(a: f32[64]):
        return a + 1

    sdfg = tuned.to_sdfg()
    nodes_of(sdfg, dace.nodes.MapEntry)[0].map.gpu_block_size = [64, 1, 1]
    run = sdfg_mma.compile(sdfg, "sm_80", "emulator")
    assert (run(np.ones(64, np.float32)) == 2).all()
    assert [launch.kind for launch in run.report.launches] == ["DaCe"] and "schedule" in reasons(run)
    assert [kernel.name for kernel in run.kernels] == run.counters.kernels and run.kernels[0].registers


def test_arguments_that_share_memory_are_read_before_they_are_written_or_refused():
    def reads_first(a, b):
        b[:] = (a[::-1] + 1) * 2

    def reads_late(a, b, c):
        b[:] = a + 1
        c[:] = a * b

    (a,) = values(50)
    agrees(reads_first, a, a)
    with pytest.raises(MmaError, match="share memory"):
        compiled(reads_late, *values(50, 50, 50))(a, a, a.copy())


def test_the_transformation_leaves_a_node_that_is_saved_and_expanded():
    sdfg = dace.program(plain_softmax).to_sdfg()
    assert sdfg.apply_transformations_repeated(sdfg_mma.FuseMaps) == 4 and len(nodes_of(sdfg, FusedMap)) == 1
    sdfg.save("fused.sdfg")
    run, (x,) = sdfg_mma.compile(dace.SDFG.from_file("fused.sdfg"), "sm_80", "emulator"), normal((5, 30))
    np.testing.assert_allclose(run(x=x), plain_softmax(x), rtol=1e-5)
    assert launched(run) == REDUCTION


def plain_softmax(x: f32[M, N]):
    e = np.exp(x - np.max(x, axis=1)[:, None])
    return e / np.sum(e, axis=1)[:, None]
