"""Users' own DaCe kernels run on the emulator. They share two programs, since each build takes long."""

import functools

import dace
import numpy as np
import pytest

import sdfg_mma

N, COLUMNS = dace.symbol("N"), 40
ROWS = 70
Block, Grid = dace.ScheduleType.GPU_ThreadBlock, dace.ScheduleType.GPU_Device
Global = dace.StorageType.GPU_Global


@dace.program
def everyday(
    x: dace.float32[N, COLUMNS],
    keys: dace.int32[N, COLUMNS],
    formula: dace.float64[N, COLUMNS],
    halves: dace.float16[N, COLUMNS],
    turns: dace.complex128[N],
    lookups: dace.int32[N],
    counts: dace.int32[8],
    peak: dace.float32[1],
    column_sums: dace.float32[COLUMNS],
    row_maxima: dace.float32[N],
    total: dace.int32[1],
    patchwork: dace.float32[N, COLUMNS],
):
    for i, j in dace.map[0:N, 0:COLUMNS]:
        wide = dace.float64(x[i, j])
        formula[i, j] = np.exp(wide) + np.sin(1e6 * wide) + np.log(wide) + np.tanh(wide) + wide**1.5
        halves[i, j] = dace.float16(np.sqrt(x[i, j]))

    for i in dace.map[0:N]:
        table = dace.ndarray([8], dace.int32, storage=dace.StorageType.Register)
        for k in range(8):
            table[k] = keys[i, k] * k
        lookups[i] = table[keys[i, 8]]

    for i, j in dace.map[0:N, 0:COLUMNS]:
        counts[keys[i, j]] += 1

    for i, j in dace.map[0:N, 0:COLUMNS]:
        with dace.tasklet:
            value << x[i, j]  # noqa: F821
            result >> peak(1, lambda a, b: max(a, b))[0]  # noqa: F821
            result = value  # noqa: F821, F841

    for i in dace.map[0:N]:
        turns[i] = (turns[i] * turns[i] + x[i, 0]) / turns[i]

    column_sums[:] = np.sum(x, axis=0)
    row_maxima[:] = np.max(x, axis=1)
    total[0] = np.sum(keys)

    patchwork[:] = 0
    patchwork[1:3, 4:20] = x[5:7, 8:24]
    patchwork[9] = x[0]


@dace.program
def scheduled(
    x: dace.float32[N, COLUMNS] @ Global, mirrored: dace.float32[N, COLUMNS] @ Global, to: dace.int32[N] @ Global
):
    for i in dace.map[0:N] @ Grid:
        row = dace.ndarray([COLUMNS], dace.float32, storage=dace.StorageType.GPU_Shared)
        for j in dace.map[0:COLUMNS] @ Block:
            row[j] = x[i, j]
        for j in dace.map[0:COLUMNS] @ Block:
            mirrored[to[i], j] = row[COLUMNS - 1 - j]


@functools.cache
def compiled():
    return sdfg_mma.compile(everyday, arch="sm_80", device="emulator")


@pytest.fixture(scope="module")
def arrays() -> dict[str, np.ndarray]:
    """The inputs are multiples of 1/64, so that their sums are exact in any order."""
    random, run = np.random.default_rng(0), compiled()
    arrays = {
        name: np.full([ROWS if side == N else side for side in array.shape], -7, array.dtype.as_numpy_dtype())
        for name, array in run.sdfg.arglist().items()
        if isinstance(array, dace.data.Array)
    }
    arrays["x"][:] = random.integers(1, 300, (ROWS, COLUMNS)) / 64
    arrays["keys"][:] = random.integers(0, 8, (ROWS, COLUMNS))
    arrays["turns"][:] = 3 - 4j
    run(**arrays)
    return arrays


def ran(start: str) -> bool:
    return any(opcode.startswith(start) for opcode in compiled().counters.instructions)


def test_maps_with_math(arrays):
    x = arrays["x"].astype(float)
    expected = np.exp(x) + np.sin(1e6 * x) + np.log(x) + np.tanh(x) + x**1.5
    np.testing.assert_allclose(arrays["formula"], expected, rtol=1e-14, atol=1e-14)
    np.testing.assert_array_equal(arrays["halves"], np.sqrt(arrays["x"]).astype("e"))
    assert ran("fma.rn.f64")


def test_complex_numbers(arrays):
    np.testing.assert_allclose(arrays["turns"], 3 - 4j + arrays["x"][:, 0].astype(float) / (3 - 4j), rtol=1e-15)


def test_local_memory(arrays):
    keys = arrays["keys"]
    np.testing.assert_array_equal(arrays["lookups"], keys[np.arange(ROWS), keys[:, 8]] * keys[:, 8])
    assert ran("ld.local")


def test_atomics(arrays):
    np.testing.assert_array_equal(arrays["counts"], np.bincount(arrays["keys"].ravel()) - 7)
    assert arrays["peak"] == arrays["x"].max()
    assert ran("atom")


def test_reductions(arrays):
    np.testing.assert_array_equal(arrays["column_sums"], arrays["x"].sum(axis=0))
    np.testing.assert_array_equal(arrays["row_maxima"], arrays["x"].max(axis=1))
    assert arrays["total"] == arrays["keys"].sum()


def test_copies_and_fills(arrays):
    x, expected = arrays["x"], np.zeros((ROWS, COLUMNS))
    expected[1:3, 4:20], expected[9] = x[5:7, 8:24], x[0]
    np.testing.assert_array_equal(arrays["patchwork"], expected)


def mirror(to: np.ndarray):
    """From DaCe's own graph, which checks no index."""
    run = sdfg_mma.compile(scheduled.to_sdfg(), arch="sm_80", device="emulator")
    x, mirrored = np.arange(ROWS * COLUMNS, dtype="f").reshape(ROWS, COLUMNS), np.zeros((ROWS, COLUMNS), "f")
    run(x, mirrored, to.astype(np.int32))
    np.testing.assert_array_equal(mirrored[to], x[:, ::-1])
    return run.counters


def test_static_shared_memory():
    opcodes = mirror(np.random.default_rng(0).permutation(ROWS)).instructions
    assert opcodes["bar.sync"] and any(opcode.startswith("ld.shared") for opcode in opcodes)


@pytest.mark.parametrize(
    "to, complaint", [(np.arange(ROWS) // 2, "race in global"), (np.arange(ROWS) + 1, "out-of-bounds write")]
)
def test_a_users_mistake_is_found(to, complaint):
    with pytest.raises(sdfg_mma.MmaError, match=complaint):
        mirror(to)
