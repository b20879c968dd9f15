"""Builds Y = A @ B + C from the `create_*` blocks: one warp for each tile, and a loop over K."""

import dace
import numpy as np
from dace.sdfg.state import LoopRegion

import sdfg_mma

M, N, K = (dace.symbol(name) for name in "MNK")
ARRAYS = {
    "A": ((M, K), dace.float16),
    "B": ((K, N), dace.float16),
    "C": ((M, N), dace.float32),
    "Y": ((M, N), dace.float32),
}


def with_arrays(name: str) -> dace.SDFG:
    sdfg = dace.SDFG(name)
    for array, (shape, dtype) in ARRAYS.items():
        sdfg.add_array(array, shape, dtype, dace.StorageType.GPU_Global)
    return sdfg


def work_of_one_warp(tiling: sdfg_mma.MmaTiling) -> dace.SDFG:
    """The tile at (i, j). A window that ends at a `Min` is clipped: loads give zeros, and stores are masked."""
    warp, (height, width), depth = with_arrays("one_warp"), tiling.wave_shape, tiling.instruction.k
    for corner in "ij":
        warp.add_symbol(corner, dace.int32)
    rows, columns, step = f"i:Min(i + {height}, M)", f"j:Min(j + {width}, N)", f"k:Min(k + {depth}, K)"

    before = warp.add_state("before", is_start_block=True)
    sdfg_mma.create_fragment_fill(before, tiling, fragments="sums")

    loop = LoopRegion("over_k", "k < K", "k", "k = 0", f"k = k + {depth}")
    warp.add_edge(before, loop, dace.InterstateEdge())
    body = loop.add_state("multiply", is_start_block=True)
    sdfg_mma.create_fragment_load(body, tiling, operand="A", source=f"A[{rows}, {step}]", fragments="a")
    sdfg_mma.create_fragment_load(body, tiling, operand="B", source=f"B[{step}, {columns}]", fragments="b")
    sdfg_mma.create_fragment_mma(body, tiling, a="a", b="b", accumulators="sums", k_block="k")

    after = warp.add_state_after(loop, "after")
    sdfg_mma.create_fragment_load(after, tiling, operand="Y", source=f"C[{rows}, {columns}]", fragments="c")
    sdfg_mma.create_eltwise_add_block(after, tiling, left="sums", right="c")
    sdfg_mma.create_fragment_store(after, tiling, fragments="sums", destination=f"Y[{rows}, {columns}]")
    return warp


def kernel(tiling: sdfg_mma.MmaTiling) -> dace.SDFG:
    sdfg, (height, width) = with_arrays("from_blocks"), tiling.wave_shape
    state = sdfg.add_state()
    grid, grid_end = state.add_map("tiles", {"i": f"0:M:{height}", "j": f"0:N:{width}"}, dace.ScheduleType.GPU_Device)
    lanes, lanes_end = state.add_map("lanes", {"lane": f"0:{tiling.threads}"}, dace.ScheduleType.GPU_ThreadBlock)
    warp = state.add_nested_sdfg(work_of_one_warp(tiling), inputs=dict.fromkeys("ABC"), outputs=dict.fromkeys("Y"))
    for name in "ABC":
        state.add_memlet_path(
            state.add_read(name), grid, lanes, warp, dst_conn=name, memlet=sdfg.make_array_memlet(name)
        )
    state.add_memlet_path(
        warp, lanes_end, grid_end, state.add_write("Y"), src_conn="Y", memlet=sdfg.make_array_memlet("Y")
    )
    return sdfg


def main() -> None:
    arch = sdfg_mma.get_arch()
    sdfg = kernel(sdfg_mma.MmaTiling(instruction=arch.instruction("float16"), wave_tile=(2, 4)))
    (reduction,) = sdfg_mma.k_loops(sdfg)
    print(f"{reduction.loop.label} sums into {reduction.accumulators}")

    run, rng = sdfg_mma.compile(sdfg, arch), np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, shape) for shape in ((70, 45), (45, 50), (70, 50)))
    y = np.empty((70, 50), np.float32)
    run(A=a.astype(np.float16), B=b.astype(np.float16), C=c.astype(np.float32), Y=y)
    np.testing.assert_array_equal(y, a @ b + c)
    print(f"{', '.join(kernel.name for kernel in run.kernels)} agrees with NumPy on the {run.device}")


if __name__ == "__main__":
    main()
