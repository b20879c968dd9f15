"""Maps, reductions and loops between the products: how many kernels they become, and that they stay NumPy's."""

import itertools

import dace
import ml_dtypes
import numpy as np
import pytest
from counting import executed, launched
from like_numpy import agrees, agrees_at, compiled, values

import sdfg_mma
from cases.graphs import nodes_of
from sdfg_mma import Emulator, MmaError
from sdfg_mma.nodes import FusedMap

M, N = dace.symbol("M"), dace.symbol("N")
f16, f32, f64 = dace.float16, dace.float32, dace.float64
MAP, REDUCTION = ["map"], ["reduction"]


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def reasons(run):
    return "; ".join(launch.reason for launch in run.report.launches)


# ---- maps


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


# ---- reductions


def of_all_kinds(a):
    return np.sum(a, axis=AXES), np.max(a, axis=AXES), np.min(a, axis=AXES), np.mean(a, axis=AXES)


AXES = None


@pytest.mark.parametrize("axes", [None, 0, 1, 2, (0, 2), (0, 1), (1, 2)])
def test_reductions_over_any_axes_are_one_kernel(axes, monkeypatch):
    monkeypatch.setitem(globals(), "AXES", axes)
    assert launched(agrees(of_all_kinds, *values((5, 7, 70)), rtol=1e-15)) == REDUCTION


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint8, np.int32, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32]
)
def test_reductions_of_every_type(dtype):
    def extremes_and_sums(a):
        return np.max(a, axis=1), np.min(a, axis=0), np.sum(a, axis=1), np.prod(a[:3], axis=0)

    assert set(launched(agrees(extremes_and_sums, *values((9, 45), dtype=dtype)))) == {"reduction"}


def test_complex_sums_and_products():
    def reduced(a):
        return np.sum(a, axis=1), np.prod(a[:4], axis=0)

    assert set(launched(agrees(reduced, values((9, 45), dtype=np.complex64)[0] * (1 - 1j)))) == {"reduction"}


def softmax(x: f32[M, N]):
    e = np.exp(x - np.max(x, axis=1, keepdims=True))
    return e / np.sum(e, axis=1, keepdims=True)


def layer_norm(x: f32[M, N]):
    centred = x - np.mean(x, axis=1)[:, None]
    return centred / np.sqrt(np.mean(centred * centred, axis=1) + 1e-5)[:, None]


def column_norm(x: f32[M, N]):
    return x / np.sqrt(np.sum(x * x, axis=0))


def normalizes_in_place(x: f32[M, N]):
    x /= np.max(np.abs(x))


@pytest.mark.parametrize("function", [softmax, layer_norm, column_norm, normalizes_in_place])
def test_a_norm_is_one_kernel_and_has_the_bits_of_its_steps(function):
    fused, apart = compiled(function), compiled(function, fuse=False)
    for shape, is_split in (
        ((1, 1), False),
        ((33, 70), False),
        ((5, 1500), False),
        ((1, 40000), True),
        ((9000, 3), True),
    ):
        (x,) = normal(shape)
        results = []
        for run in (fused, apart, function):
            own = x.copy() if run is not function else x.astype(np.float64)
            results.append(own if (returned := run(own)) is None else returned)
        np.testing.assert_array_equal(results[0], results[1])
        np.testing.assert_allclose(results[0], results[2], rtol=2e-4, atol=2e-6)
        assert set(launched(fused)) == {"reduction"} and (is_split or fused.counters.launches == 1)
    (kernel,) = fused.kernels
    assert not (fused.report.temporaries or kernel.spill_bytes or kernel.stack_bytes)


@pytest.mark.parametrize(("shape", "axis"), [((70000,), 0), ((3, 50000), 1), ((6000, 5), 0)])
def test_a_long_sum_is_split_and_gives_the_same_bits_on_every_gpu(shape, axis):
    @dace.program
    def total(a):
        return np.sum(a * a, axis=axis)

    (a,), results = normal(shape), set()
    for seed, (arch, sms) in enumerate((("sm_75", 2), ("sm_90", 132), ("sm_90", 7))):
        run = sdfg_mma.compile(total, arch, Emulator(sm_count=sms, seed=seed), example=(a,))
        results.add((found := run(a)).tobytes())
        assert launched(run) == REDUCTION * 2 and run.counters.global_bytes_read < 1.1 * a.nbytes
    assert len(results) == 1
    np.testing.assert_allclose(found, np.sum(a.astype(np.float64) ** 2, axis), rtol=1e-6)


def test_an_update_beside_a_sum_reads_its_arrays_once():
    def step(x, p):
        x -= 2 * p
        return np.dot(x, x)

    run = agrees(step, *values(40000, 40000))
    assert launched(run) == REDUCTION * 2 and run.counters.global_bytes_read < 1.05 * 2 * 40000 * 8


def test_halves_are_summed_in_float32_in_a_graph_of_daces_too():
    @dace.program
    def total(a: f16[5000], result: f16[1]):
        result[0] = np.sum(a)

    for fuse in (True, False):
        result = np.zeros(1, np.float16)
        sdfg_mma.compile(total.to_sdfg(), "sm_80", "emulator", fuse=fuse)(np.ones(5000, np.float16), result)
        assert result[0] == 5000


def test_nan_infinities_and_empty_axes():
    def extremes(a):
        return np.max(a, axis=1), np.min(a, axis=1), np.sum(a, axis=1), np.max(a, axis=0)

    def sums(a: f64[M, N]):
        return np.sum(a, axis=1) + 1, np.mean(a, axis=0), np.sum(a)

    (a,) = values((4, 100))
    a[0, 97], a[1], a[2, 5], a[3] = np.nan, -np.inf, np.inf, np.inf
    agrees(extremes, a)
    with np.testing.suppress_warnings() as ignored:
        ignored.filter(RuntimeWarning)
        agrees_at(sums, *((values(shape), {}) for shape in ((3, 0), (0, 3), (0, 0))))


def test_a_reduction_may_start_from_a_value_or_from_its_result():
    @dace.program
    def started(a: f64[6, 50], high: f64[6], low: f64[50]):
        dace.reduce(lambda x, y: max(x, y), a, high, axis=1, identity=2.5)
        dace.reduce(lambda x, y: x + y, a, low, axis=0)

    a, high, low = values((6, 50), 6, 50)
    a[0], before = -1, low.copy()
    (run := sdfg_mma.compile(started, "sm_80", "emulator"))(a, high, low)
    assert (high == a.max(1, initial=2.5)).all() and (low == before + a.sum(0)).all() and launched(run) == REDUCTION * 2


def test_a_map_that_adds_up_takes_no_atomics():
    def histogram_of_rows(a: f64[M, N], rows: f64[M], total: f64[1]):
        for i, j in dace.map[0:M, 0:N]:
            rows[i] += abs(a[i, j])
        for i in dace.map[0:M]:
            total[0] -= rows[i]

    assert launched(agrees_at(histogram_of_rows, (values((9, 70), 9, 1), {"M": 9, "N": 70}))) == REDUCTION * 2


def test_reductions_along_different_axes_stay_apart():
    def centred(a):
        return a - np.sum(a, axis=0) - np.sum(a, axis=1)[:, None]

    run = agrees(centred, *values((30, 40)))
    assert launched(run) == REDUCTION * 2 and "different axes" in reasons(run)


def counts(a, picks):
    positive = np.count_nonzero(a > 0) + 1
    return a * positive, np.all(a > -4), picks + (np.argmax(a[0]) * 2 + picks[1])


def counts_in_a_loop(a, picks):
    total = 0
    for _step in range(3):
        a -= 1
        total = total + np.count_nonzero(a)
    return picks * total


@pytest.mark.parametrize("function", [counts, counts_in_a_loop])
def test_integers_that_the_gpu_computes_stay_there(function):
    run = agrees(function, *values((12, 20)), np.arange(5))
    assert not run.report.waits and launched(run)


# ---- loops


def max_pool(x: f64[3, 2 * M, 2 * N, 5], y: f64[3, M, N, 5]):
    for i in range(M):
        for j in range(N):
            y[:, i, j, :] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, :], axis=(1, 2))


def sliding_mean(x: f64[M + 1, N + 1], y: f64[M, N]):
    for i in range(M):
        for j in range(N):
            y[i, j] = np.mean(x[i : i + 2, j : j + 2]) + i


def row_by_row(x: f64[M, N], y: f64[M, N]):
    for i in range(M - 1, -1, -1):
        centred = x[M - 1 - i] - np.sum(x[M - 1 - i])
        y[i] += centred * centred


def mapped_rows(x: f64[M, N], y: f64[M, N]):
    for i in dace.map[0:M]:
        y[i] = x[i] - np.sum(x[i])


def branches(x: f64[M, N], y: f64[M, N]):
    for i in range(M):
        for j in range(N):
            if x[i, j] > 0:
                y[i, j] = x[i, j] * 2


def triangle(x: f64[M, M], y: f64[M, M]):
    for i in range(M):
        for j in range(i):
            y[i, j] = x[j, i] + 1


def prefix_sums(x: f64[M, N], y: f64[M, N]):
    for i in range(M):
        total = 0.0
        for j in range(N):
            total += x[i, j]
            y[i, j] = total


def sized(function, m, n):
    sizes = {"M": m, "N": n}
    shapes = (
        [int(dace.symbolic.evaluate(side, sizes)) for side in desc.shape] for desc in function.__annotations__.values()
    )
    return values(*shapes), sizes if function is not triangle else {"M": m}


@pytest.mark.parametrize("function", [max_pool, sliding_mean, row_by_row, mapped_rows, branches, triangle, prefix_sums])
def test_a_loop_of_independent_passes_is_one_launch(function):
    run = agrees_at(function, sized(function, 0, 3), sized(function, 1, 1), sized(function, 7, 9))
    assert run.counters.launches == 1 and not run.report.waits
    assert (run.report.launches[0].kind == "DaCe") == (function in (branches, triangle, prefix_sums))


def recurrence(x: f64[M, N], y: f64[M, N]):
    for i in range(1, M):
        y[i] = y[i - 1] + x[i]


def overlapping(x: f64[M, N], y: f64[M + 1, N]):
    for i in range(M):
        y[i : i + 2] += x[i]


def reads_ahead(x: f64[M, N], y: f64[M, N]):
    for i in range(M - 1):
        y[i] = y[i + 1] * x[i]


def accumulates(x: f64[M, N], y: f64[N]):
    for i in range(M):
        y[:] = y * 2 + x[i]


def carries_a_scalar(x: f64[M], y: f64[M]):
    last = 1.0
    for i in range(M):
        y[i] = last
        if x[i] > 0:
            last = x[i]


def carries_an_array(x: f64[M], y: f64[M]):
    seen = np.empty(M, np.float64)
    for i in range(M):
        seen[i] = x[i] * 2
        if i > 0:
            y[i] = seen[i - 1]


@pytest.mark.parametrize(
    "function", [recurrence, overlapping, reads_ahead, accumulates, carries_a_scalar, carries_an_array]
)
def test_a_loop_whose_order_matters_stays_a_loop(function):
    arguments, sizes = sized(function, 6, 5)
    run = agrees_at(function, (arguments, sizes if arguments[0].ndim > 1 else {"M": 6}))
    assert run.counters.launches >= 5 and "the loop over i is no map" in reasons(run)


@pytest.mark.parametrize("simplify", [False, True])
def test_graphs_within_graphs_fuse_too(simplify):
    @dace.program
    def centre(x: f64[6, 50]):
        x[:] = x - np.sum(x, axis=0) * 0.5
        x[:] = x * x

    @dace.program
    def twice(x: f64[6, 50], y: f64[6, 50]):
        centre(x)
        y += x
        centre(y)

    sdfg = twice.to_sdfg(simplify=False)
    for node in nodes_of(sdfg, dace.nodes.NestedSDFG):
        node.no_inline = True
    sdfg.simplify() if simplify else None
    (x, y), run = values((6, 50), (6, 50)), sdfg_mma.compile(sdfg, "sm_80", "emulator")
    first = (x - x.sum(0) * 0.5) ** 2
    expected = (first + y - (first + y).sum(0) * 0.5) ** 2
    run(x=x, y=y)
    assert (x == first).all() and (y == expected).all()
    assert [launch.kind for launch in run.report.launches].count("reduction") == 2


# ---- the transformation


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
