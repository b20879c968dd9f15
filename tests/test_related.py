"""Products that are one kernel: added up, joined in an epilogue, or side by side. And the order of three factors."""

import dace
import numpy as np
import pytest
from counting import executed, launched, reasons
from like_numpy import agrees, agrees_at, agrees_with_tiling, compiled, values

from cases.whole_programs import WHOLE
from sdfg_mma import MmaError

M, N, K = (dace.symbol(name) for name in "MNK")


def three_terms(a, b, c, d, y):
    y += a @ b - c @ d + 0.5 * (a[:, :8] @ d[:8])


def gated(a, b, c, d, y):
    y[:] = np.maximum(a @ b, 0) * (a @ d[:72])


def side_by_side(a, b, c, d, y):
    y[:, :24] = a @ b[:, :24]
    c[:, :40] = np.maximum(a @ d[:72], 0)


RELATIONS = {three_terms: (3, "one K loop"), gated: (2, "shares A"), side_by_side: (2, "its launch")}
LOOPS = {
    "direct": ("sm_80", {"wave_tile": (2, 2)}),
    "pipelined": ("sm_80", {"main_loop": "pipelined", "wave_tile": (2, 2), "warps": (2, 2), "k_parts": 2}),
    "warp_specialized": ("sm_90", {"n": 32, "cluster": 2}),
    "ping_pong": ("sm_90", {"n": 16, "ping_pong": True}),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("function", RELATIONS, ids=lambda function: function.__name__)
def test_every_loop_runs_related_products(function, loop):
    (arch, fields), (count, remark) = LOOPS[loop], RELATIONS[function]
    arguments = [np.sign(one) for one in values((136, 72), (72, 40), (136, 80), (80, 40), (136, 40), dtype=np.float16)]
    run = agrees_with_tiling(function, arguments, arch, dace.float16, **fields)
    assert launched(run) == [run.report[0].tiling.main_loop, *["split_k_reduce"] * (loop == "pipelined")]
    assert len(run.report) == count and all(remark in entry.reason for entry in run.report)


def test_a_sum_of_any_sizes_and_of_extreme_values():
    def added(A: dace.float32[M, K], B: dace.float32[K, N], C: dace.float32[M, 8], D: dace.float32[8, N]):
        return A @ B - C @ D

    def call(m, n, k, special=1):
        a, b, c, d = values((m, k), (k, n), (m, 8), (8, n), dtype=np.float32)
        c[0, 0] *= special
        return (a, b, c, d), {}

    run = agrees_at(added, call(2, 30, 300), call(9, 9, 0), call(9, 9, 9, np.inf), call(130, 130, 130), arch="sm_90")
    assert launched(run) == ["pack", "warp_specialized"]


def test_a_shared_operand_is_packed_once():
    def both(x, v, w):
        return x @ v + 1, x @ w + 1

    run = agrees(both, *values((128, 128), (128, 64), (128, 64), dtype=np.float32), arch="sm_90")
    assert launched(run) == ["pack", "warp_specialized"]
    assert run.counters.global_bytes_written == 128 * 256 * 3 * 2 + 128 * 128 * 4


def test_vectors_share_their_kernel_too():
    def decoding(x, wq, wk, gate, up):
        return wq @ x + 1, wk @ x + 1, np.abs(gate @ (2 + x)) + 1, np.abs(up @ wq[0]) * (gate @ wq[0])

    run = agrees(decoding, *values(48, (40, 48), (16, 48), (24, 48), (24, 48)))
    assert launched(run) == ["vector"] * 3


def test_two_vectors_take_one_pass_over_their_matrix():
    def bicg(A: dace.float64[M, N], p: dace.float64[N], r: dace.float64[M], s: dace.float64[N]):
        s += r @ A
        return A @ p

    calls = [(values((m, n), n, m, n), {}) for m, n in ((0, 5), (7, 0), (3, 131), (384, 256))]
    run = agrees_at(bicg, *calls)
    assert launched(run) == ["symmetric", "split_k_reduce"] and run.counters.global_bytes_read < 1.5 * 384 * 256 * 8


@pytest.mark.parametrize("name", ["qkv", "swiglu", "lora"])
def test_the_kernels_of_large_sizes_neither_spill_nor_serialize(name):
    run = compiled(WHOLE[name].program.f, arch="sm_90", symbols=WHOLE[name].large)
    assert any("HGMMA" in kernel.sass for kernel in run.kernels)
    assert not any(kernel.spill_bytes or "C75" in kernel.compiler_messages for kernel in run.kernels)


def needs_the_first(a, b, c):
    b[:] = a @ c
    return a @ b


def overwrites_the_shared(a, b, c):
    t = a @ b
    a[:] = a @ c
    return t + 0


def other_layouts(a, b, c):
    return a @ b + c @ a.T


def uses_a_term_twice(a, b, c):
    t = a @ b
    return (t + c @ c) * t


@pytest.mark.parametrize("function", [needs_the_first, overwrites_the_shared, other_layouts, uses_a_term_twice])
def test_products_that_cannot_unite_stay_apart(function):
    run = agrees(function, *values(*[(16, 16)] * 3))
    assert sum(launch.kind == "product" for launch in run.report.launches) == 2


def test_a_sum_does_not_overflow_where_its_scaled_terms_would_not():
    def halves(a, b):
        return 0.25 * (a @ b) + 0.25 * (b @ a)

    a = np.full((8, 8), 80, np.float16)
    assert np.isfinite(compiled(halves, a, a)(a, a.copy())).all()


def test_one_array_for_a_result_and_a_later_factor_is_refused():
    def both(x, v, w, y, z):
        y[:] = x @ v
        z[:] = x @ w

    x, v, w, y, z = values(*[(8, 8)] * 5)
    with pytest.raises(MmaError, match="share memory"):
        compiled(both, x, v, w, y, z)(x, v, w, w, z)


def test_three_factors_are_reordered_only_on_request():
    def applied(a, b, c, v):
        return np.maximum(a @ b @ c.T @ v, 0)

    arguments = values((40, 24), (24, 32), (16, 32), 16)
    run = agrees(applied, *arguments)
    assert "reassociate=True" in reasons(run) and executed(run, "mma.sync")
    run = agrees(applied, *arguments, reassociate=True)
    assert launched(run) == ["vector"] * 3 and "reassociate=True" not in reasons(run)
