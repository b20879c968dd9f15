"""Programs that DaCe's own frontend gets wrong, or that stop it. Each must give what NumPy gives."""

import dace
import numpy as np
import pytest
from counting import our_kernels
from like_numpy import agrees, agrees_at, compiled, values

from cases.oracle import check_like_numpy, plain_function
from sdfg_mma import MmaError

N, END, NB = (dace.symbol(name) for name in ("N", "END", "NB"))
f64 = dace.float64


# ---- indexing


def test_a_slice_of_one_keeps_its_axis():
    def program(A, B):
        return A @ B[:, 2:3], A[1:2] + A[:, 3:4], A[0:1, 0:1], A[None, 1, ..., None], B[:, 2]

    assert our_kernels(agrees(program, *values((6, 5), (5, 7)))) == ["vector"]


def test_constant_slices_are_clamped_and_may_be_empty():
    def program(A, C):
        C[:] = A[:, 0:0] @ A[5:3]
        A[:0] = 7
        return A[:100] * 2, A[-100:2, -3:] + 1, A[9:] + 1, A[:-8]

    agrees(program, *values((8, 8), (8, 8)))


def test_negative_steps():
    def program(A, C):
        C[::-1, 5:0:-2] = A[:, :3]
        return A[::-1] + A[:, ::-1], A[6:1:-2, -1::-3] * 1

    agrees(program, *values((8, 8), (8, 8)))


def test_a_bound_that_only_the_call_knows():
    def program(A: f64[N, 8], rows: dace.int32):
        return A[:, :END] @ A[:END], A[rows - 1] + 1

    run = agrees_at(program, *(([*values((8, 8)), rows], {"END": end}) for end, rows in ((3, 2), (-2, 0), (11, 1))))
    with pytest.raises(MmaError, match=r"line \d+: an index lies outside axis 0 with N = 8, rows = 9"):
        run(*values((8, 8)), 9, END=3)


def test_the_last_block_of_a_loop_may_be_short():
    def program(A: f64[N, 8], B: f64[8, 8], C: f64[N, 8]):
        for k in range(0, N, 8):
            C[k : k + 8] = A[k : k + 8] @ B

    run = agrees_at(program, (values((19, 8), (8, 8), (19, 8)), {"N": 19}))
    whole = values((16, 8), (8, 8), (16, 8))
    check_like_numpy(run, plain_function(dace.program(program), {"N": 16}), *whole)
    assert len(set(run._loaded.values())) == 2, "whole blocks keep the simple graph"


def test_an_index_wraps_in_loops_and_maps():
    def program(A: f64[N, 4], C: f64[N, 4], x: f64[N]):
        for i in range(N):
            C[i] = A[i - 1] * 2
        for i in dace.map[0:N]:
            x[i] = A[i - 2, 1]

    agrees_at(program, (values((3, 4), (3, 4), 3), {"N": 3}))


def test_a_guarded_index_needs_no_second_graph():
    def program(x: f64[N], y: f64[N]):
        for i in dace.map[0:N]:
            if i > 0 and i + 1 < N:
                y[i] = x[i - 1] + x[i + 1]

    assert len(set(agrees_at(program, (values(5, 5), {"N": 5}))._loaded.values())) == 1


def test_a_helpers_slice_is_clamped_too():
    @dace.program
    def head(x: f64[END]):
        x[:6] = 1

    def program(A: f64[N], B: f64[N]):
        head(A)

    memory = np.zeros(8)
    compiled(program)(memory[:4], memory[4:])
    assert memory.tolist() == [1] * 4 + [0] * 4


def test_a_slice_that_depends_on_data_is_checked(capfd):
    def program(A, ends):
        A[: ends[0]] *= 2

    run = agrees(program, *values((8, 4)), np.array([3]))
    for end in (-2, 9):
        with pytest.raises(MmaError):
            run(a := np.ones((8, 4)), np.array([end]))
        assert (a == 1).all() and "must lie within its array" in capfd.readouterr().err


# ---- assignments


def test_updates_broadcast_and_step():
    def program(T, row, column):
        T += row
        T -= column
        T[::2] += T[1::2]
        T[1:, ::2] = column[1:]
        T[2:4, 1:] *= row[1:]
        T[:, 2:3] += column

    agrees(program, *values((6, 6), 6, (6, 1)))


def test_a_bias_that_is_added_in_place_is_fused():
    def program(A, B, bias):
        T = A @ B
        T += bias
        return T

    assert agrees(program, *values((8, 8), (8, 8), 8)).counters.launches == 1


def test_overlapping_parts_are_read_before_they_are_written():
    def program(x, y):
        low = x[:-1]
        x[1:] = low
        np.add(y[1:], y[:-1], out=y[1:])

    agrees(program, *values(300, 300))


def test_assigning_to_a_name_leaves_its_array_alone():
    def program(A, x, y):
        y = y[:4] + 1
        for _ in range(3):
            before = x
            x = A @ x
            x /= 2
            change = x - before
        return change, x, y, y

    agrees(program, *values((8, 8), 8, 8))


def test_names_are_swapped_and_numbers_have_no_aliases():
    def program(a, b):
        total = 0
        for i in range(3):
            a, b = b, a + b
            last = total
            total += a[i] / 2
        return a, b * total + last

    agrees(program, *values(8, 8))


@pytest.mark.filterwarnings("error::UserWarning")
def test_out_and_matmul_in_place():
    def program(A, B, C, D, x):
        np.dot(A, B, C)
        np.matmul(C, B, out=D)
        A @= B
        np.sum(D, axis=0, out=x)
        return np.dot(A, x)

    agrees(program, *values(*[(8, 8)] * 4, 8))


def writes_a_transpose(A):
    A.T[0] = 1


def reads_an_old_transpose(A):
    turned = A.T
    A[0] = 1
    return turned + 1


def reads_it_in_the_next_round(A):
    turned, total = A.T, np.zeros((4, 4))
    for _ in range(2):
        total += turned
        A[0] = 1
    return total


def indexes_past_the_end(A):
    return A[4] + 1


def reshapes_wrongly(A):
    return A.reshape(3, 5) + 1


def calls_the_unknown(A):
    return A.choose()


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (writes_a_transpose, "writes through a transpose"),
        (reads_an_old_transpose, "after that has changed"),
        (reads_it_in_the_next_round, "after that has changed"),
        (indexes_past_the_end, "outside axis 0"),
        (reshapes_wrongly, "cannot take the shape"),
        (calls_the_unknown, 'Method "choose" is not registered'),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(program, complaint):
    with pytest.raises(MmaError, match=rf"test_numpy_meaning.py, line \d+.*{complaint}") as refusal:
        compiled(program, *values((4, 4)))
    assert "annotation" not in str(refusal.value)


# ---- functions


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ikl,lkj->ij", [(4, 5, 6), (6, 5, 3)]),
        ("pqs,s->qp", [(4, 5, 6), (6,)]),
        ("nns,st->nt", [(4, 4, 6), (6, 3)]),
        ("...ij, ...jk", [(2, 1, 4, 5), (3, 5, 2)]),
        ("ij,jk->i", [(4, 5), (5, 3)]),
        ("ij,ij->ji", [(4, 5), (4, 5)]),
        ("i,j", [(4,), (5,)]),
        ("i,i", [(4,), (4,)]),
        ("pi,pq,qj->ij", [(4, 3), (4, 4), (4, 3)]),
        ("iji->j", [(4, 5, 4)]),
        ("ijk->ki", [(4, 5, 3)]),
        ("ba", [(4, 5)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_einsum(subscripts, shapes):
    def one(a):
        return np.einsum(subscripts, a)

    def two(a, b):
        return np.einsum(subscripts, a, b)

    def three(a, b, c):
        return np.einsum(subscripts, a, b, c)

    run = agrees((one, two, three)[len(shapes) - 1], *values(*shapes))
    assert [entry.expanded for entry in run.report] == [True] * (len(shapes) - 1)


def test_products_of_slices_mixed_types_and_other_ranks():
    def program(X, w, i):
        return np.einsum("ab,b->a", X[1, ::2, 1:], i), X @ w, X.dot(X)

    agrees(program, *values((2, 6, 6), 6), *values(5, dtype=np.int32))


def test_a_reshape_of_a_slice():
    def program(X, W):
        flat = X.flatten()
        X[0] = 0
        return np.reshape(X[:, :, 1:3], (5, 8)) @ W, X[::2].reshape(-1, 6) + 1, X.reshape((6, 20), order="F") + 1, flat

    agrees(program, *values((5, 4, 6), (8, 3)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_extremes_and_signs_keep_a_nan(dtype):
    def program(A, B):
        rows = np.max(A, axis=1, keepdims=True)
        return np.maximum(A @ B, 0), np.minimum(A, B), np.maximum(B, A), np.clip(A, -1, 2), np.sign(A), rows, A.min()

    a, b = values((8, 8), (8, 8), dtype=dtype)
    a[1, 2], a[3] = np.nan, -np.inf
    assert agrees(program, a, b).report[0].fused == ("maximum",)


def test_sums_of_narrow_integers_and_their_mean():
    def program(A):
        return np.sum(A * 30, axis=1), A.mean(axis=0)

    agrees(program, np.abs(*values((4, 8), dtype=np.int8)))


# ---- control flow


@pytest.mark.parametrize("fuse", [True, False])
def test_loops_and_maps_run_backwards(fuse):
    def program(A, B, C, D):
        for k in range(8, -1, -8):
            C[k : k + 8] = A[k : k + 8] @ B
        for e in dace.map[2:-1:-1]:
            D[e] = A[:8] @ B

    agrees(program, *values((16, 8), (8, 8), (16, 8), (3, 8, 8)), fuse=fuse)


def test_break_continue_and_return():
    def program(A, x):
        if x[7] > 100:
            return
        for _ in range(10):
            x[:] = A @ x
            if x[0] > 0:
                if x[1] > 100:
                    continue
                x[0] = 0
            if x[2] > 1000:
                break

    run = agrees(program, np.abs(*values((8, 8))), np.ones(8))
    check_like_numpy(run, program, *values((8, 8)), np.full(8, 200.0))


def test_a_product_that_many_iterations_update():
    def program(A, B, C):
        for e in dace.map[0:3]:
            C *= A[e] @ B

    agrees(program, *values((3, 8, 8), (8, 8), (8, 8)))


def test_a_symbolic_step():
    def program(A: f64[N, N]):
        for k in range(0, N - NB, NB):
            A[k + NB :, k + NB :] -= A[k + NB :, k : k + NB] @ A[k : k + NB, k + NB :]

    run = agrees_at(program, (values((7, 7)), {"N": 7, "NB": 3}))
    with pytest.raises(MmaError, match="must be positive"):
        run(*values((7, 7)), NB=-1)


def test_a_power_in_a_size():
    def program(W: f64[N, N], X: f64[N, N**NB]):
        return W @ X

    agrees_at(program, (values((3, 3), (3, 27)), {"N": 3, "NB": 3}))


def test_names_that_are_keywords_of_cpp():
    def program(int, default, double):
        new = np.dot(int, int)
        for this in range(2):
            default[this] = new * double

    run = agrees(program, *values(8, 8), 2.0)
    check_like_numpy(run, program, int=np.ones(8), default=np.ones(8), double=3.0)


def test_print(capsys):
    def program(A):
        T = A @ A
        print("corner", T[0, 0], T[1])
        return T

    agrees(program, np.ones((2, 2)))
    assert capsys.readouterr().out == "corner 2.0 [2. 2.]\n" * 2


def test_the_emulator_says_what_a_solver_needs():
    def program(A):
        return np.linalg.cholesky(A) @ A

    with pytest.raises(MmaError, match=r"cholesky needs cuSOLVER.*run .* on a GPU"):
        compiled(program, np.eye(4))


def test_many_independent_statements_stay_on_the_callers_stream():
    def program(A, B, C, x):
        x = x @ C + 1
        C[-2:2:-1] += A[6::-2][:4] + x[::-1]
        x = x * 2 + 1
        return x, C[5:6, 5:6] + B[7:8, 0:1]

    assert set(agrees(program, *values((8, 8), (8, 8), (8, 8), 8)).counters.streams) == {0}


def test_a_loop_that_never_runs_and_a_transpose_of_one_row():
    def program(A, C):
        for i in range(0):
            C[i] -= A[i - 1] @ A
        for i in range(7, -1, -1):
            C[i] = C[i - 1] * 2
        return A + A[5:6].T

    agrees(program, *values((8, 8), (8, 8)))
