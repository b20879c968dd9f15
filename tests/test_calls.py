"""Calling a compiled program: arguments are checked before anything is written."""

import dace
import numpy as np
import pytest
from counting import our_kernels

import sdfg_mma
from cases.programs import PROGRAMS
from sdfg_mma import Emulator, MmaError


@pytest.fixture(scope="module")
def run():
    return sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator")


def ones(*shape):
    return np.ones(shape, np.float16)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"A": np.ones((4, 6), np.float32)}, "A has type float32, not float16"),
        ({"A": ones(4, 6).astype(">f2")}, "A has type >f2"),
        ({"A": ones(4, 6).tolist()}, "A is a list"),
        ({"A": ones(24)}, r"A has shape \(24,\)"),
        ({"B": ones(7, 8)}, r"B has shape \(7, 8\)"),
        ({"B": None}, "B is a NoneType"),
        ({"C": read_only(np.zeros((4, 8), np.float32))}, "C is read-only"),
        ({"K": 5}, "has shape"),
        ({"K": 6.5}, "K is 6.5"),
        ({"D": ones(1)}, "no argument D"),
    ],
)
def test_a_bad_argument(run, changes, complaint):
    c = np.full((4, 8), 7, np.float32)
    with pytest.raises(MmaError, match=complaint):
        run(**{"A": ones(4, 6), "B": ones(6, 8), "C": c} | changes)
    assert (c == 7).all()


@pytest.mark.parametrize(
    "b",
    [
        ones(8, 6).T,
        ones(6, 16)[:, :8],
        ones(6, 8)[::-1],
        np.frombuffer(bytearray(97), np.float16, offset=1).reshape(6, 8),
    ],
    ids=["transposed", "padded", "reversed", "misaligned"],
)
def test_another_layout_is_copied(run, b):
    a, c = ones(4, 6), np.zeros((4, 8), np.float32)
    b[...] = np.arange(48).reshape(6, 8)
    run(A=a, B=b, C=c)
    np.testing.assert_array_equal(c, a @ b)


def test_missing_and_surplus_arguments(run):
    a, b, c = ones(4, 6), ones(6, 8), np.zeros((4, 8), np.float32)
    for positional, named, complaint in (
        ((a, b), {}, "C is missing"),
        ((a, b, c, c), {}, "takes 3"),
        ((a, b, c), {"A": a}, "by position and by name"),
    ):
        with pytest.raises(MmaError, match=complaint):
            run(*positional, **named)


def test_a_prepared_call_sees_new_values(run):
    a, c = ones(4, 8), np.zeros((4, 8), np.float32)
    call = run.prepare(A=a, B=ones(8, 8), C=c)
    assert not c.any()
    for value in (1, 2):
        a[...] = value
        call()
        assert (c == 8 * value).all()


def test_a_result_that_shares_memory_with_an_input():
    run, rng = sdfg_mma.compile(PROGRAMS["gemm_at_run_time"], arch="sm_90", device="emulator"), np.random.default_rng(0)
    memory, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((700, 264), (264, 264)))
    for shift in (0, 100):
        memory[...] = rng.integers(-2, 3, memory.shape)
        a, c = memory[:600], memory[shift : shift + 600]
        expected = a.astype(float) @ b.astype(float).T
        run(1.0, a, b, c)
        np.testing.assert_array_equal(c, expected)


def test_shared_memory_that_a_copy_cannot_stand_in_for():
    run, a = sdfg_mma.compile(PROGRAMS["looped"], arch="sm_90", device="emulator"), np.ones((2, 4, 4), np.float32)
    with pytest.raises(MmaError, match="A and C share memory"):
        run(A=a.reshape(-1).view(np.float16)[:32].reshape(2, 4, 4), B=ones(2, 4, 4), C=a)
    assert (a == 1).all()


def test_workspace_is_reported_and_grows_on_demand():
    run, allocated = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator"), []
    run(ones(8, 8), ones(8, 8), np.zeros((8, 8), np.float32))
    for size in (129, 261, 129):
        a, c = ones(size, size), np.zeros((size, size), np.float32)
        run(a, a, c)
        assert (c == size).all() and our_kernels(run) == ["pack", "warp_specialized"]
        allocated.append(run.counters.allocated_bytes)
        reported = dace.symbolic.evaluate(run.report[0].workspace_bytes, dict.fromkeys("MNK", size))
        assert allocated[-1] <= reported <= 3 * (2 * a.nbytes + c.nbytes)
    assert 0 == allocated[2] < allocated[0] < allocated[1]


def test_too_much_work_is_refused_at_once(run):
    assert Emulator().max_work >= 1024**3
    a, c = np.empty((4096, 4096), np.float16), np.zeros((4096, 4096), np.float32)
    with pytest.raises(MmaError, match="max_work"):
        run(a, a, c)
    small = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device=Emulator(max_work=512))
    small(ones(8, 8), ones(8, 8), np.zeros((8, 8), np.float32))
    with pytest.raises(MmaError, match="limit is 512"):
        small(ones(9, 8), ones(8, 8), np.zeros((9, 8), np.float32))


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        (PROGRAMS["mm"], {"device": "tpu"}, "device is 'tpu'"),
        (PROGRAMS["mm"].f, {}, "decorate the function"),
        (PROGRAMS["mm"], {"arch": "sm_0"}, "Unknown GPU"),
    ],
)
def test_bad_arguments_of_compile(source, options, complaint):
    with pytest.raises(MmaError, match=complaint):
        sdfg_mma.compile(source, **options)


def test_a_graph_for_a_later_gpu(run):
    with pytest.raises(MmaError, match="expanded for sm_90"):
        sdfg_mma.compile(run.sdfg, arch="sm_80")
