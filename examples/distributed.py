"""A product shared among MPI ranks: DaCe's own nodes move the data, and each rank multiplies its rows on its GPU.

Run it with `mpiexec -n 2 python examples/distributed.py`. Ranks without a GPU use the emulator.
"""

import cupy
import dace
import numpy as np
from mpi4py import MPI

import sdfg_mma

WORLD = MPI.COMM_WORLD
ROWS, N, K = 136, 120, 152  # of one rank's product
M = ROWS * WORLD.size


@dace.program
def distributed(A: dace.float32[M, K], B: dace.float32[K, N], C: dace.float32[M, N]):
    own_rows = np.empty((ROWS, K), np.float32)
    dace.comm.Scatter(A, own_rows, root=0)
    dace.comm.Bcast(B, root=0)
    own_result = np.maximum(own_rows @ B, 0)
    dace.comm.Gather(own_result, C, root=0)


def own_device() -> str:
    """The ranks on one machine take its GPUs in turn."""
    neighbours = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    return f"gpu:{neighbours.rank % cupy.cuda.runtime.getDeviceCount()}" if cupy.cuda.is_available() else "emulator"


def main() -> None:
    run = sdfg_mma.compile(distributed, device=own_device())
    a, b, c = (np.full(shape, np.nan, np.float32) for shape in ((M, K), (K, N), (M, N)))
    if WORLD.rank == 0:
        rng = np.random.default_rng(0)
        a[:], b[:] = rng.standard_normal(a.shape), rng.standard_normal(b.shape)
    run(A=a, B=b, C=c)

    places = WORLD.gather(run.device + (f", by {', '.join(run.counters.kernels)}" if run.counters else ""))
    if WORLD.rank == 0:
        print(run.report)
        for rank, place in enumerate(places):
            print(f"rank {rank} multiplied {ROWS} rows on the {place}")
        expected = np.maximum(a.astype(np.float64) @ b.astype(np.float64), 0)
        np.testing.assert_allclose(c, expected, rtol=0, atol=1e-6 * expected.max())
        print(f"{M} x {N} x {K}: within {np.abs(c - expected).max():.1e} of NumPy")


if __name__ == "__main__":
    main()
