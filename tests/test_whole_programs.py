"""Whole programs: their launches, their temporaries, and the report's account of both."""

import dace
import numpy as np
import pytest
from counting import launched
from dace.transformation.auto.auto_optimize import auto_optimize
from like_numpy import agrees, values

import sdfg_mma
from cases.whole_programs import WHOLE, largest_error, without_halves
from sdfg_mma import Emulator, MmaError, display

LAUNCHES = {
    "rmsnorm_linear": 2,
    "cg": 2 + 3 * 2,  # before the loop, and in each of its passes
    "kmeans_distance": 3,
    "linear_backward": 3,
    "w8a16": 1,
    "attention": 1,
    "conv3x3": 1,
    "conv3x3_map": 1,
    "ccsd": 2,
    "qkv": 1,
    "swiglu": 2,
    "lora": 2,
    "sem_laplace": 1,
    "dg_volume": 1,
}
WRITTEN_ONCE = {"conv3x3": "Y", "conv3x3_map": "Y", "sem_laplace": "w", "dg_volume": "R"}


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_program(name):
    case, results = WHOLE[name], []
    expected = without_halves(case.arguments(case.small))
    case.function(case.small)(*expected.values())
    for seed in range(1 + (name in LAUNCHES)):
        run, arrays = sdfg_mma.compile(case.program, "sm_90", Emulator(seed=seed)), case.arguments(case.small)
        run(**arrays, **case.small)
        results.append(b"".join(array.tobytes() for array in arrays.values()))
    assert largest_error(arrays, expected) < 16 and len(set(results)) == 1
    if name in LAUNCHES:
        assert len(launched(run)) == LAUNCHES[name]
        run(**arrays, **case.small)
        assert run.counters.host_waits == 0 and not run.report.waits
        passes = [case.small["T"] if launch.loops else 1 for launch in run.report.launches]
        assert sum(passes) == LAUNCHES[name] and all(entry.tensor_cores or name == "cg" for entry in run.report)
    if name in WRITTEN_ONCE:
        assert run.counters.global_bytes_written == arrays[WRITTEN_ONCE[name]].nbytes
    if name in ("sem_laplace", "dg_volume"):
        moved = run.counters.global_bytes_read + run.counters.global_bytes_written
        assert moved <= 1.5 * sum(array.nbytes for array in arrays.values())
    accounted = {kernel for launch in run.report.launches for kernel in launch.kernels}
    assert all(any(label in kernel for label in accounted) for kernel in run.counters.kernels)


def test_the_distances_are_never_written():
    case = WHOLE["kmeans_distance"]
    (run := sdfg_mma.compile(case.program, "sm_90", "emulator"))(**case.arguments(case.small))
    assert run.counters.global_bytes_written < case.small["M"] * case.small["N"] * 4 / 10


def test_daces_own_parse_of_a_program_fuses_alike():
    for name in ("rmsnorm_linear", "cg"):
        case = WHOLE[name]
        run, arrays, expected = (
            sdfg_mma.compile(case.program.to_sdfg(), "sm_90", "emulator"),
            *(case.arguments(case.small) for _ in range(2)),
        )
        run(**arrays, **case.small)
        case.function(case.small)(*expected.values())
        assert largest_error(arrays, expected) < 16 and run.counters.launches == LAUNCHES[name]


# ---- temporaries


def layers(x, w):
    for_later = x @ w
    return ((((for_later @ w) @ w) @ w) @ w) @ for_later


def test_temporaries_share_memory_by_lifetime():
    run = agrees(layers, *values((40, 40), (40, 40)))
    slots = {one.name: one.slot for one in run.report.temporaries}
    assert len(slots) == 5 and slots.pop("for_later") is None and sorted(slots.values()) == [0, 0, 1, 1]
    assert all(one.bytes == 12800 for one in run.report.temporaries)
    assert 3 * 12800 <= run.counters.allocated_bytes < 4 * 12800


def carried(x, w):
    kept = x @ w
    for _step in range(3):
        first = kept @ w
        second = first @ x
        third = second @ w
        kept[:] = third @ x / 4096
    late = kept @ w
    return late @ x


def test_what_a_loop_carries_shares_with_nothing_in_that_loop():
    run = agrees(carried, *values((8, 8), (8, 8)), rtol=1e-12)
    slots = {one.name: one.slot for one in run.report.temporaries}
    assert slots["first"] == slots["third"] != slots["second"] and slots["kept"] not in (slots["first"], slots["late"])


def test_temporaries_of_several_sizes_and_types_get_the_room_of_the_largest():
    def growing(x, v, w):
        narrow = (x @ v).astype(np.float32)
        middle = narrow @ v.T.astype(np.float32)
        wide = middle @ w
        return wide @ w.T

    run = agrees(growing, *values((30, 30), (30, 6), (30, 90)))
    slots = {one.name: one.slot for one in run.report.temporaries}
    assert slots["narrow"] == slots["wide"] is not None


# ---- the report


def converges(a, x):
    for _step in range(3):
        x[:] = a @ x
        if np.max(np.abs(x)) > 50:
            x /= 64


def test_the_report_tells_each_wait_and_no_other_state_waits():
    run = agrees(converges, *values((20, 20), 20))
    (wait,) = run.report.waits
    assert "is copied to the host" in wait.reason and wait.loops == ("_step",) and wait.reason in repr(run.report)
    assert run.report.launches[wait.after - 1].kind == "copy"
    run(*values((20, 20), 20))
    assert run.counters.host_waits == 3 * 3  # in the copy, after it, and at the end of its state


def test_the_report_of_a_lone_product_is_one_table():
    run = agrees(lone_product, *values((8, 8), (8, 8)))
    assert len(repr(run.report).splitlines()) == 2 and [launch.kind for launch in run.report.launches] == ["product"]


def lone_product(a, b):
    return a @ b


def test_a_graph_that_stays_on_the_host_has_no_launches():
    @dace.program
    def scatter(a: dace.float64[8], places: dace.int32[8], b: dace.float64[8]):
        for i in dace.map[0:8]:
            b[places[i]] = a[i]

    report = sdfg_mma.optimize(sdfg := scatter.to_sdfg(), "sm_90")
    assert repr(report) == "No matrix products." and sorted(sdfg.arrays) == sorted(scatter.to_sdfg().arrays)


def test_a_notebook_shows_and_draws_the_whole_program():
    report = sdfg_mma.compile(
        WHOLE["attention"].program, "sm_90", "emulator", symbols={"D": 512}
    ).report  # too wide to fuse
    assert "4*B*H*S**2" in report._repr_html_() and "reduction" in report._repr_html_()
    picture = display.draw_program(report).svg
    assert picture.count('class="launch"') == 3 and picture.count('class="array"') == 6
    with pytest.raises(MmaError, match="pass a report"):
        display.draw_program(dace.SDFG("graph"))


def test_the_report_outlasts_auto_optimize():
    @dace.program
    def layer(A: dace.float16[128, 64], B: dace.float16[128, 64], b: dace.float16[128], C: dace.float16[128, 128]):
        C[:] = np.maximum(A @ B.T + b, 0)

    auto_optimize(layer.to_sdfg(), dace.DeviceType.GPU, find_fast_library_fn=lambda _: ["MMA"]).save("lowered.sdfg")
    run, c = sdfg_mma.compile(dace.SDFG.from_file("lowered.sdfg"), device="emulator"), np.zeros((128, 128), np.float16)
    run(A=np.ones((128, 64), np.float16), B=np.ones((128, 64), np.float16), b=np.ones(128, np.float16), C=c)
    (entry,) = run.report
    assert (c == 65).all() and entry.tensor_cores and entry.extents == (128, 128, 64) and entry.explanation
    assert sum(launch.kind != "copy" for launch in run.report.launches) == run.counters.launches
