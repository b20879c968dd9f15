"""The examples run as a user would start them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dace
import numpy as np
import pytest
from dace.libraries.comm.nodes.node import CommNode

import sdfg_mma

EXAMPLES = Path(__file__).parents[1] / "examples"
# Open MPI's, for CI: it may run as root, and on fewer cores than ranks.
MPI_SETTINGS = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe")


def output_of(*command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | dict.fromkeys(MPI_SETTINGS, "1")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_matmul_tiled_by_dace_is_expanded_inside_its_kernel():
    output = output_of(sys.executable, EXAMPLES / "tile_and_expand.py")
    assert re.search(r"mma\.sync.* direct", output) and re.search(r"tiles\w* agrees with NumPy", output)


def test_attention():
    assert "1 launch and 0 temporaries agree" in output_of(sys.executable, EXAMPLES / "attention.py")


def test_a_kernel_from_blocks():
    output = output_of(sys.executable, EXAMPLES / "kernel_from_blocks.py")
    assert "over_k sums into sums" in output and re.search(r"tiles\w* agrees with NumPy", output)


def test_two_ranks_share_a_product():
    assert shutil.which("mpiexec"), "install MPI, such as Debian's openmpi-bin and libopenmpi-dev"
    output = output_of("mpiexec", "-n", "2", sys.executable, "-m", "mpi4py", EXAMPLES / "distributed.py")
    assert re.findall(r"rank (\d) .* on the emulator, by .*warp_specialized", output) == ["0", "1"]
    assert "272 x 120 x 152: within" in output


@dace.program
def broadcast_chain(S: dace.float32[8, 8], Q: dace.float32[5, 8, 8], R: dace.float32[5, 8, 8], T: dace.float32[8, 8]):
    dace.comm.Bcast(S, root=0)
    for e in dace.map[0:5]:
        R[e] = S @ Q[e] @ S
    T[:] = np.maximum(S @ S, 0)
    dace.comm.Bcast(T, root=0)


@pytest.mark.filterwarnings("ignore:get_target_name")
@pytest.mark.parametrize("storage", [dace.StorageType.Default, dace.StorageType.GPU_Global], ids=lambda one: one.name)
def test_mpi_is_given_gpu_memory_only_if_the_user_has_put_the_data_there(storage):
    """On the emulator any MPI could read it, so only the graph tells."""
    sdfg = broadcast_chain.to_sdfg()
    for name in "SQRT":
        sdfg.arrays[name].storage = storage
    report = sdfg_mma.optimize(sdfg, "sm_90")
    assert len(report) == 3 and all(entry.tensor_cores for entry in report)
    buffers = [
        state.sdfg.arrays[edge.data.data].storage
        for node, state in sdfg.all_nodes_recursive()
        if isinstance(node, CommNode)
        for edge in state.out_edges(node)
    ]
    assert buffers == [storage] * 2
    assert ("stays on the host" in report[0].reason) == (storage == dace.StorageType.Default)


@pytest.mark.filterwarnings("ignore:get_target_name")
def test_mpi_nodes_that_are_lowered_already_stay_on_the_host_too():
    sdfg = broadcast_chain.to_sdfg()
    for node, state in list(sdfg.all_nodes_recursive()):
        if isinstance(node, CommNode):
            node.expand(state)
    assert "stays on the host" in sdfg_mma.optimize(sdfg, "sm_90")[0].reason
    assert all(desc.storage != dace.StorageType.GPU_Global for desc in sdfg.arrays.values())
