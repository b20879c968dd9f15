"""What makes the default large-tile kernels fast, as far as it shows without a GPU."""

import functools
import math

import numpy as np
import pytest
from counting import executed, our_kernels
from sass import loops_with

import sdfg_mma
from cases.configurations import CONFIGURATIONS
from cases.graphs import K, M, N
from cases.programs import PROGRAMS
from sdfg_mma import TensorLayout

# The instruction, how many of them a K block has, and the most instructions that it may take in all.
GATES = {"sm_90": ("HGMMA.64x256x16", 4, 48), "sm_80": ("HMMA.16816", 64, 160)}
HALVES = [("bfloat16", "RR"), ("float16", "RC"), ("bfloat16", "CR"), ("float16", "CC")]


@functools.cache
def default_product(arch, dtype, majors, sizes=(M, N, K)):
    (m, n, k), types = sizes, (dtype, dtype)
    shapes = zip(((m, k), (k, n), (m, n)), majors + "R", strict=True)
    layouts = [TensorLayout(shape, None if major == "R" else (1, shape[0])) for shape, major in shapes]
    tiling = sdfg_mma.choose_tiling(arch, *layouts, *types)
    return sdfg_mma.compile(sdfg_mma.expand_mma_standalone(arch, tiling, *layouts, *types), device="emulator")


def on_sectors(shape, dtype, major):
    """Ones, in memory that starts on a sector."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 128, np.uint8)
    array = np.ndarray(shape, dtype, memory, -memory.ctypes.data % 128, order="C" if major == "R" else "F")
    array[...] = 1
    return array


def check_k_loop(run, arch):
    (opcode, count, most), kernel = GATES[arch], next(one for one in run.kernels if "_128x256_" in one.name)
    loop = loops_with(opcode, kernel.sass)[0]
    assert sum(opcode in instruction for instruction in loop) == count and len(loop) <= most
    assert not any("ZFILL" in instruction for instruction in loop), "the steady loop tests bounds"
    for kernel in run.kernels:
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0) and "C75" not in kernel.compiler_messages


@pytest.mark.parametrize("arch", GATES)
@pytest.mark.parametrize(("dtype", "majors"), HALVES)
def test_the_k_loop_is_short(arch, dtype, majors):
    check_k_loop(default_product(arch, dtype, majors), arch)


@pytest.mark.parametrize("arch", GATES)
def test_the_k_loop_is_short_at_constant_sizes_and_among_variants(arch):
    check_k_loop(default_product(arch, "bfloat16", "RR", (8192,) * 3), arch)
    check_k_loop(sdfg_mma.compile(PROGRAMS["mm"], arch=arch, device="emulator"), arch)


@pytest.mark.parametrize("arch", GATES)
@pytest.mark.parametrize(("dtype", "majors"), HALVES)
def test_tiles_are_loaded_once_in_whole_sectors_and_meet_no_bank_conflict(arch, dtype, majors):
    run = default_product(arch, dtype, majors)
    tiling, element = run.report[0].tiling, run.sdfg.arrays["A"].dtype.as_numpy_dtype()
    (rows, columns), k = tiling.cluster_shape, 5 * tiling.k_depth
    shapes = zip(((2 * rows, k), (k, columns), (2 * rows, columns)), majors + "R", strict=True)
    a, b, y = (on_sectors(shape, element, major) for shape, major in shapes)
    run(A=a, B=b, Y=y)
    counters = run.counters
    assert (y == k).all() and our_kernels(run) == [tiling.main_loop]
    assert counters.global_bytes_read == 2 * (rows + columns) * k * element.itemsize
    assert counters.global_bytes_written == y.nbytes
    assert 32 * counters.global_sectors == counters.global_bytes_read + counters.global_bytes_written
    assert counters.bank_conflicts == 0
    if arch == "sm_90":
        assert (tiling.block_shape, tiling.cluster) == ((128, 256), (2, 1))
        assert all(executed(run, opcode) for opcode in ("setmaxnreg", "stmatrix", r"cp\.async\.bulk.*multicast"))


@pytest.mark.parametrize(
    "name",
    [
        *(
            "specialized_k_major",
            "ping_pong",
            "float32",
            "float32_ampere",
            "tf32",
            "tf32_ampere",
            "int8",
            "int8_ampere",
        ),
        *("float64", "float64_k8", "float64_ampere", "fp8", "fp8_ada", "float16_turing", "complex128", "complex64"),
        *("cluster_split", "cluster_split_by_warps", "swapped", "any_width", "a_in_registers"),
        *("tma_blackwell", "tma_geforce", "tma_float64", "tma_float64_shared"),
    ],
)
def test_no_type_meets_a_bank_conflict(name):
    configuration = CONFIGURATIONS[name]
    run, (m, n, k), arguments = sdfg_mma.compile(configuration.expand(), device="emulator"), (128, 128, 256), {}
    for role, shape, dtype, major in zip(
        "ABY", ((m, k), (k, n), (m, n)), configuration.types, configuration.majors, strict=True
    ):
        matrix = on_sectors(shape, dtype, major)
        arguments |= {role: matrix.ravel("K"), f"ld_{role}": shape[major == "R"], f"offset_{role}": 0}
    run(M=m, N=n, K=k, **arguments)
    assert configuration.tiling.main_loop in our_kernels(run) and run.counters.bank_conflicts == 0


def test_an_odd_product_packs_its_inputs_but_never_its_result():
    run, rng = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator"), np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((1023, 589), (589, 1021)))
    c = np.empty((1023, 1021), np.float32)
    run(a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    assert our_kernels(run) == ["pack", "warp_specialized"]
    assert run.counters.global_bytes_written == c.nbytes + 2 * (1023 * 592 + 589 * 1024)


def test_a_result_that_tma_cannot_store_is_written_in_runs():
    """A run of 64 bytes or more that starts anywhere touches at most one sector more than it fills."""
    run = default_product("sm_90", "float16", "RC")
    element = np.dtype(np.float16)
    a, b, y = (
        on_sectors((256, 64), element, "R"),
        on_sectors((64, 255), element, "C"),
        on_sectors((256, 255), element, "R"),
    )
    run(A=a, B=b, Y=y)
    assert (y == 64).all() and our_kernels(run) == ["warp_specialized"] and executed(run, "st.global")
    assert 32 * run.counters.global_sectors - run.counters.global_bytes_read <= 1.51 * y.nbytes


@pytest.mark.parametrize(
    ("dtype", "majors"), [*(("float32", one) for one in ("RR", "RC", "CR", "CC")), ("complex64", "RR")]
)
def test_plain_multiply_adds_are_most_of_their_loop_and_meet_no_bank_conflict(dtype, majors):
    run = default_product("sm_89", dtype, majors)
    (rows, columns), element = run.report[0].tiling.block_shape, np.dtype(dtype)
    shapes = zip(((rows, 64), (64, columns), (rows, columns)), majors + "R", strict=True)
    a, b, y = (on_sectors(shape, element, major) for shape, major in shapes)
    run(A=a, B=b, Y=y)
    assert (y == 64).all() and our_kernels(run) == ["pipelined"] and run.counters.bank_conflicts == 0
    loop = loops_with("FFMA", next(one for one in run.kernels if "pipelined" in one.name).sass)[0]
    assert sum("FFMA" in instruction for instruction in loop) >= 0.85 * len(loop)
    assert all((one.spill_bytes, one.stack_bytes) == (0, 0) for one in run.kernels)
