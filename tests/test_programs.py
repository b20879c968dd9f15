"""Users' programs through `compile`, against NumPy."""

import functools

import numpy as np
import pytest
from counting import executed, loop_that_ran

import sdfg_mma
from cases.oracle import arguments_for
from cases.programs import PROGRAMS, check_program

IN_KERNEL = {"tiles", "tiles_through_temporary", "summed_in_map", "branch_in_map", "chain_in_map"}
UNFUSED = {"chain_in_map", "summed_in_map"}  # or they would leave their kernels
GATHERED = {"batched"}  # its broadcast batches become parts of M and N, and are read where they lie


@functools.cache
def compiled(name, arch="sm_90"):
    return sdfg_mma.compile(PROGRAMS[name], arch=arch, device="emulator", fuse=name not in UNFUSED)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_matches_numpy(name):
    run = compiled(name)
    assert run.report and all(entry.expanded and entry.tensor_cores for entry in run.report)
    check_program(run, name, {"M": 7, "N": 5, "K": 6, "P": 2})
    assert loop_that_ran(run) == ("pipelined" if name in GATHERED else "direct")
    check_program(run, name, {"M": 136, "N": 72, "K": 40 if name in IN_KERNEL else 264, "P": 3})
    assert loop_that_ran(run) == (
        "direct" if name in IN_KERNEL else "pipelined" if name in GATHERED else "warp_specialized"
    )


@pytest.mark.parametrize(("arch", "loop"), [("sm_80", "pipelined"), ("sm_90", "warp_specialized")])
def test_one_binary_serves_all_sizes_and_aligned_ones_take_the_tuned_loop(arch, loop):
    run = compiled("mm", arch)
    for sizes, expected in (((256, 256, 256), loop), ((259, 264, 280), loop), ((65, 67, 61), "direct")):
        check_program(run, "mm", dict(zip("MNK", sizes, strict=True)))
        assert (loop_that_ran(run), run.counters.launches) == (expected, 1)
    check_program(run, "mm", {"M": 3, "N": 4, "K": 0})


def test_a_result_that_overlaps_an_input_is_right_over_many_tiles():
    check_program(compiled("in_place"), "in_place", {"M": 300, "N": 520})


def test_a_product_in_a_users_kernel_stays_there_and_its_siblings_follow_a_barrier():
    """The oracle counts the visits of the sibling tasklet, and the emulator would report a missing barrier."""
    run = compiled("tiles")
    check_program(run, "tiles", {"M": 130, "N": 70, "K": 19})
    assert run.counters.launches == 1 and executed(run, "bar.sync") > 0
    assert run.report[0].reason.startswith("inside a GPU map; the map")
    assert "HMMA" in run.kernels[0].sass


def test_a_temporary_with_wider_consumers_is_widened_and_reported():
    run, a = compiled("added_into_wider"), np.full((8, 16), 255, np.float16)
    c = np.zeros((8, 8), np.float32)
    run(a, a.T.copy(), c)
    assert (c == 16 * 255**2).all()  # beyond float16
    assert "widened from float16 to float32" in run.report[0].reason


def test_with_beta_zero_the_result_is_never_read():
    sizes = {"M": 20, "N": 24, "K": 16}
    result = np.full_like(arguments_for(PROGRAMS["gemm_at_run_time"], sizes)["C"], np.nan)
    check_program(compiled("gemm_at_run_time"), "gemm_at_run_time", sizes, C=result)
