"""A warm call only queues launches, which is also what a CUDA graph needs of it."""

import dace
import numpy as np
import pytest
from counting import our_kernels

import sdfg_mma
from cases.oracle import arguments_for, check_call, plain_function
from cases.programs import GPU, ORACLES, PROGRAMS, K, M, N
from sdfg_mma import Emulator
from sdfg_mma.passes.streams import drop_host_waits


@dace.program
def growing_temporaries(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.float32[M, N], scale: dace.float32):
    twice = 2 * scale
    for rows in range(1, 4):
        C[0:rows] += twice * (A[0:rows] @ B)


@dace.program
def looks_at_the_result(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.float32[M, N]):
    C[:] = A @ B
    if C[0, 0] > -1000:
        C[:] = A @ B + 1


@pytest.mark.parametrize(
    ("program", "sizes", "kernels"),
    [
        (PROGRAMS["mm"], (136, 72, 40), ["warp_specialized"]),
        (PROGRAMS["mm"], (17, 15, 32771), ["pack", "warp_specialized", "split_k_reduce"]),
        (PROGRAMS["added_into_wider"], (136, 72, 40), ["warp_specialized"]),
        (PROGRAMS["in_place"], (136, 72, 72), ["warp_specialized"]),
        (PROGRAMS["looped"], (136, 72, 40), ["warp_specialized"]),
        (PROGRAMS["gemm_at_run_time"], (136, 72, 40), ["warp_specialized"]),
        (growing_temporaries, (5, 16, 8), ["vector"] * 3),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_nothing_is_allocated_encoded_or_waited_for(program, sizes, kernels):
    run, sizes = (
        sdfg_mma.compile(program, arch="sm_90", device=Emulator(sm_count=132)),
        dict(zip("MNKP", (*sizes, 2), strict=True)),
    )
    arguments, oracle = arguments_for(program, sizes), ORACLES.get(program.f.__name__) or plain_function(program, sizes)
    check_call(run, oracle, arguments)
    assert run.counters.tensor_maps or "vector" in kernels
    for name, value in arguments_for(program, sizes, scale=-1).items():
        if np.ndim(value):
            arguments[name][...] = value
    check_call(run, oracle, arguments)
    assert our_kernels(run) == kernels
    assert (run.counters.allocations, run.counters.host_waits, run.counters.tensor_maps) == (0, 0, 0)


def test_a_scalar_on_the_gpu_is_borrowed_too():
    @dace.program
    def total(A: dace.float32[5, 7], r: dace.float32[1]):
        r[0] = np.sum(np.sum(A) * A[0])

    run = sdfg_mma.compile(total, arch="sm_80", device="emulator")
    assert any(type(desc) is dace.data.Scalar and desc.storage == GPU for desc in run.sdfg.arrays.values())
    for _ in range(2):
        check_call(run, plain_function(total, {}), arguments_for(total, {}))
    assert (run.counters.allocations, run.counters.host_waits) == (0, 0)


def test_a_copy_from_the_hosts_stack_is_waited_for():
    sdfg = dace.SDFG("upload")
    sdfg.add_scalar("s", dace.float32)
    sdfg.add_array("r", [1], dace.float32, GPU)
    state = sdfg.add_state()
    state.add_nedge(state.add_read("s"), state.add_write("r"), dace.Memlet("r[0]"))
    drop_host_waits(sdfg)
    assert not state.nosync


def test_a_tensor_map_serves_only_its_own_address_and_shape():
    run, rng = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator"), np.random.default_rng(0)
    memory, c = rng.integers(-2, 3, (3, 64 * 64)).astype(np.float16), np.empty(64 * 64, np.float32)
    for first, (m, k), encoded in ((0, (32, 64), 3), (2, (32, 64), 1), (0, (64, 32), 3), (0, (32, 64), 0)):
        a, b, result = (
            memory[first, : m * k].reshape(m, k),
            memory[1, : k * 64].reshape(k, 64),
            c[: m * 64].reshape(m, 64),
        )
        run(a, b, result)
        np.testing.assert_array_equal(result, a.astype(float) @ b.astype(float))
        assert run.counters.tensor_maps == encoded


def test_temporaries_grow_with_the_sizes():
    program = PROGRAMS["in_place"]
    run, allocations = sdfg_mma.compile(program, arch="sm_90", device="emulator"), []
    for rows in (8, 72, 16):
        sizes = {"M": rows, "N": 16}
        check_call(run, plain_function(program, sizes), arguments_for(program, sizes))
        allocations.append(run.counters.allocations)
    assert allocations[1:] == [1, 0]


def test_a_host_that_reads_a_result_still_waits_for_it():
    run, sizes = (
        sdfg_mma.compile(looks_at_the_result, arch="sm_80", device="emulator", strict=True),
        {"M": 8, "N": 8, "K": 8},
    )
    for _ in range(2):
        check_call(run, plain_function(looks_at_the_result, sizes), arguments_for(looks_at_the_result, sizes))
    assert run.counters.host_waits and run.counters.launches >= 2
