"""NumPy's types and values for operators, ufuncs and reductions, where DaCe's are others or missing."""

import dace
import numpy as np
import pytest
from like_numpy import agrees, compiled, values

from sdfg_mma import MmaError

ROUNDING = {"float16": 2e-3, "float32": 1e-6}


def pairs(dtype):
    """Every pair of some awkward values."""
    awkward = {
        "f": [-3, -2.5, -0.5, 0, 0.5, 1, 1.5, 7, np.inf, -np.inf, np.nan],
        "i": [-7, -2, -1, 0, 1, 3, 6],
        "u": [0, 1, 2, 3, 6],
        "b": [0, 1],
        "c": [-3 + 1j, 0, 0.5j, 2],
    }
    some = np.array(awkward[np.dtype(dtype).kind], dtype)
    return np.repeat(some, len(some)), np.tile(some, len(some))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int32", "int64", "uint8"])
def test_division_and_its_remainders(dtype):
    def program(a, b):
        return a / b, a // b, a % b, np.fmod(a, b), np.floor_divide(a, 2), np.remainder(3, b)

    agrees(program, *pairs(dtype), rtol=ROUNDING.get(dtype, 1e-15))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_functions_that_dace_computes_otherwise(dtype):
    def program(a, b):
        return np.rint(a), np.floor(a), np.round(a), np.heaviside(a, b), np.logaddexp(a, b), np.isnan(a), a.clip(b, 2)

    agrees(program, *pairs(dtype), rtol=ROUNDING.get(dtype, 1e-14))


def test_functions_of_integers_and_truth_values():
    def program(a, b, p, q):
        return np.gcd(a, b), np.lcm(a, b), a**2, np.abs(p), ~p, p + q, p * q, np.isinf(p), np.isfinite(a)

    agrees(program, *pairs("int32"), *pairs("bool"))


def test_complex_numbers():
    def program(a, b):
        return a / b, (a * b).real * 2 + np.imag(a), (a + 1).conj(), a ** (b * 0)

    agrees(program, *pairs("complex128"), rtol=1e-15)


def test_the_gap_to_the_next_float_has_its_sign():
    def program(a):
        return np.spacing(a)

    agrees(program, pairs("float32")[0])
    with pytest.raises(MmaError, match="DaCe lacks spacing for float16: convert to float32"):
        compiled(program, pairs("float16")[0])


def test_results_have_numpys_types():
    def program(F, H, J, S):
        return F * J, H * 0.1, H + S, J / 2, S * 100, S + J, np.sqrt(S * S), F * 0.1, np.where(F > 0, S, 0.5), S > 1000

    types = np.float32, np.float16, np.int32, np.int8
    agrees(program, *(values(8, dtype=dtype)[0] for dtype in types), rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_narrow_scalars_wrap(dtype):
    def program(a, c, table):
        c[0] = a[0] * a[1] + c[0]
        c[1] = (a[0] + a[1]) // 2 + c[1]
        c[2] = -a[0] - a[1] + c[2]
        c[3] = table[a[2] + 1] + (a[0] + a[1] > a[0])

    top = np.iinfo(dtype).max
    with np.errstate(over="ignore"):
        agrees(program, np.array([top - 3, top - 20, 2], dtype), np.ones(4, np.int32), np.arange(5, dtype=np.int32))


def test_constant_arrays_are_indexed_and_symbols_cancel():
    size = dace.symbol("N")

    def program(a: dace.int32[size, 3]):
        return a + np.arange(3, dtype=np.int32)[None, :] + (size - size)

    a = np.ones((2, 3), np.int32)
    assert (compiled(program)(a) == [1, 2, 3]).all()


def test_a_number_that_its_type_cannot_hold_is_refused_as_numpy_does():
    def program(S):
        return S + 1000

    with pytest.raises(MmaError, match="1000 out of bounds for int8"):
        compiled(program, *values(8, dtype=np.int8))


def test_methods_of_expressions():
    def program(A, B):
        return (A / 2).astype(np.int32), (A + B).copy(), (A * 2).sum(axis=0), A[::2, 1].copy(), (A - B).T.copy()

    agrees(program, *values((6, 6), (6, 6)))


def test_pythons_own_functions_and_syntax():
    def program(x, y):
        y[0] = max(x[0], x[1]) + min(x[1], x[2])
        y[1] = round(x[3])
        y[2] = x[0] if 0 < x[3] < 2 else x[2]
        for i in range(3):
            y[3] += i
        y[4] = i

    agrees(program, np.array([1, np.nan, -2, 2.5]), np.zeros(5))


@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "int64", "bool"])
def test_reductions(dtype):
    def program(A):
        return A.sum(), np.mean(A, axis=0), A.prod(axis=1), A.max(axis=-1, keepdims=True), np.min(A), A.argmax(axis=0)

    agrees(program, *values((4, 6), dtype=dtype), rtol=ROUNDING.get(dtype, 1e-15))


def test_reductions_that_dace_lacks():
    def program(A, B):
        counts = np.count_nonzero(A, axis=0)
        return counts, A.any(axis=1), np.all(A), A.var(axis=0), np.std(A, ddof=1), np.linalg.norm(A), np.argmin(B)

    a, b = values((4, 6), (4, 6))
    b[2, 1] = b[3, 3] = np.nan
    agrees(program, a, b, rtol=1e-14)


def test_a_function_that_dace_lacks_is_named():
    def program(A):
        return np.cumsum(A) * 2

    with pytest.raises(MmaError, match=r"line \d+: DaCe lacks NumPy's cumsum"):
        compiled(program, *values(8))


def test_literals_and_rearrangements():
    def program(A, x):
        return np.array([1.0, 2, -3]) * x, np.around(x / 3, 1), np.outer(x, A[0]), A.swapaxes(0, 1) + 1, A[[0, -1, 2]]

    agrees(program, *values((4, 6), 3))


def test_indices_from_data_wrap():
    def program(A, rows):
        return A[rows], A[rows[0]] + 1

    agrees(program, *values((6, 4)), np.array([-1, 2, -6, 5]))


@pytest.mark.parametrize("row", [6, -7])
def test_an_index_from_data_never_reads_outside_its_axis(row):
    def program(A, rows):
        return A[rows]

    arguments = *values((6, 4)), np.array([0, row])
    with pytest.raises(MmaError, match="an index lies outside its axis"):
        compiled(program, *arguments)(*arguments)


def test_an_index_is_checked_only_where_the_data_leads():
    def program(x, n):
        if x[0] > 0:
            x[n] = 1

    run = agrees(program, -np.ones(4), 9)
    with pytest.raises(MmaError, match=r"line \d+: an index lies outside"):
        run(np.ones(4), 9)


def test_diagonals_triangles_and_axes_of_one():
    def program(A, x):
        lower = np.tril(A) @ np.triu(A.T, 1)
        return lower, np.diag(A), np.diag(x), np.trace(A), np.expand_dims(x, 0) @ A, A[:, 1:2].squeeze() + 1

    agrees(program, *values((4, 6), 4))


def test_a_mask_of_rows_is_refused_with_a_remedy():
    def program(A, rows):
        A[rows] = 0

    with pytest.raises(MmaError, match=r"line \d+: this mask covers only some axes: use np.where"):
        compiled(program, *values((4, 6)), np.ones(4, bool))
