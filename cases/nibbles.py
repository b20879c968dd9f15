"""Products of packed 4-bit operands, to build and to check."""

import dace
import numpy as np

import sdfg_mma
from cases.graphs import K, M, N
from sdfg_mma import TensorLayout

LD_A, LD_B = dace.symbol("ld_a"), dace.symbol("ld_b")


def packed(values, axis, pitch):
    """Two neighbours along `axis` in each byte. What lies beyond a line is all ones."""
    lines = np.full((values.shape[1 - axis], pitch), 15, np.uint8)
    lines[:, : values.shape[axis]] = (values if axis else values.T) & 15
    in_bytes = (lines[:, ::2] | lines[:, 1::2] << 4)[:, : -(-values.shape[axis] // 2)]
    return in_bytes if axis else in_bytes.T


def drawn(dtype, shape, rng):
    return rng.integers(0, 16, shape) - 8 * (dtype == "int4")


def layout(shape, axis, pitch, offset=0):
    return TensorLayout(shape, (pitch, 1) if axis else (1, pitch), offset)


def expanded(arch, types, *layouts, **options):
    tiling = sdfg_mma.choose_tiling(arch, *layouts, types, "int32")
    return sdfg_mma.expand_mma_standalone(arch, tiling, *layouts, types, "int32", **options)


def symbolic_graph(arch, types, axes):
    return expanded(arch, types, layout((M, K), axes[0], LD_A), layout((K, N), axes[1], LD_B), TensorLayout((M, N)))


def check_call(run, types, axes, sizes, unit):
    """Each pitch is the next multiple of `unit`."""
    (m, n, k), rng = sizes, np.random.default_rng(0)
    matrices, arguments = [], {"M": m, "N": n, "K": k, "Y": np.full((m, n), 77, np.int32)}
    for name, dtype, shape, axis in zip("AB", types, ((m, k), (k, n)), axes, strict=True):
        matrices.append(values := drawn(dtype, shape, rng))
        pitch = arguments[f"ld_{name.lower()}"] = unit * -(-shape[axis] // unit)
        if dtype == "int8":
            arguments[name] = np.pad(values, ((0, 0), (0, pitch - k))).astype(np.int8)[:, :k]
        else:
            arguments[name] = packed(values, axis, pitch)
    run(**arguments)
    np.testing.assert_array_equal(arguments["Y"], matrices[0].astype(float) @ matrices[1])
