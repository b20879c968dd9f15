"""Results of which one triangle is computed: X.T @ X and its kin, and syrk."""

import dace
import numpy as np
import pytest
from counting import executed, launched
from like_numpy import agrees, agrees_at, agrees_with_tiling, compiled, normal, values

import sdfg_mma
from cases.whole_programs import WHOLE
from sdfg_mma import MmaError

M, N = dace.symbol("M"), dace.symbol("N")


def update(x, c, bias):
    c -= (x @ x.T) * bias


TILINGS = {
    "direct": ("sm_80", {"wave_tile": (1, 3)}),
    "pipelined": ("sm_80", {"main_loop": "pipelined", "wave_tile": (2, 2), "warps": (2, 2), "k_parts": 2}),
    "warp_specialized": ("sm_90", {"n": 32, "cluster": 2}),
    "swapped": ("sm_90", {"n": 128, "swapped": True, "ping_pong": True}),
    "cluster_k": ("sm_90", {"n": 64, "cluster_k": 2}),
}


@pytest.mark.parametrize("name", TILINGS)
def test_an_element_and_its_image_each_get_their_epilogue(name):
    arch, fields = TILINGS[name]
    x, c, bias = values((136, 72), (136, 136), 136, dtype=np.float16)
    run = agrees_with_tiling(update, (np.sign(x), c, bias), arch, dace.float16, **fields)
    assert "mirrored" in run.report[0].reason and launched(run)[0] == run.report[0].tiling.main_loop
    assert ("split_k_reduce" in launched(run)) == (name == "pipelined")
    assert name == "pipelined" or run.counters.global_bytes_written == c.nbytes


def gram(x):
    return x.conj().T @ x


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.complex128])
def test_the_result_is_exactly_symmetric_or_hermitian(dtype):
    real, imaginary = normal((50, 70), (50, 70))
    x = (real + 1j * imaginary if dtype is not np.float32 else real).astype(dtype)
    found = compiled(gram, x)(x)
    np.testing.assert_allclose(found, gram(x), atol=1e-4)
    assert np.array_equal(found, found.conj().T)


def test_any_size_and_a_complex_transpose_without_conjugation():
    def plain(X: dace.complex128[M, N]):
        return X.T @ X

    calls = (([x + 2j * x[::-1]], {}) for x in values((5, 3), (0, 9), (7, 40)))
    assert "mirrored" in agrees_at(plain, *calls).report[0].reason


def test_other_factors_of_one_array_are_not_mirrored():
    def near(x):
        return x[1:].T @ x[:-1] + 1, x[:8] @ x[:8] + 1

    assert not any("triangle" in entry.reason for entry in agrees(near, *values((9, 8))).report)


@pytest.mark.parametrize(
    ("name", "sizes"), [("gram", {"M": 32, "N": 1024}), ("cholesky_update", {"N": 1024, "NB": 512})]
)
def test_little_more_than_half_of_the_mmas_are_issued(name, sizes):
    run = sdfg_mma.compile(WHOLE[name].program, "sm_90", "emulator")
    run(**WHOLE[name].arguments(sizes), **sizes)
    whole = 32 * 1024**2 if name == "gram" else 512**3
    assert 0.5 < executed(run, "mma.sync") * np.prod(run.report[0].instruction.shape) / whole <= 0.65


# ---- syrk


def lower_update(a, c):
    sdfg_mma.syrk(a, c, lower=True, alpha=-1, beta=1)


def upper_herk(a, c):
    sdfg_mma.syrk(a, c, lower=False, trans="C")


def in_one_array(a, c):
    sdfg_mma.syrk(c[12:, :12], c[12:, 12:], lower=True, hermitian=True, alpha=2, beta=3)


@pytest.mark.parametrize("function", [lower_update, upper_herk, in_one_array])
def test_syrk_leaves_the_other_triangle_alone(function):
    a, c, other = values(*[(40, 40)] * 3, dtype=np.complex128)
    a, c = a + 1j * other, c - 1j * other
    expected, by_dace = c.copy(), c.copy()
    if function is in_one_array:
        half = np.tri(28, dtype=bool)
        expected[12:, 12:][half] = (2 * c[12:, :12] @ c[12:, :12].conj().T + 3 * c[12:, 12:])[half]
    else:
        half = np.tri(40, dtype=bool) if function is lower_update else np.tri(40, dtype=bool).T
        expected[half] = (c - a @ a.T if function is lower_update else a.conj().T @ a)[half]
    function(a, in_python := c.copy())
    dace.program(function)(a, by_dace)
    assert np.array_equal(in_python, expected) and np.array_equal(by_dace, expected)
    assert executed(agrees(function, a, c), "mma.sync")


def test_a_filled_temporary_keeps_its_other_triangle():
    def filled(a):
        c = np.ones((8, 8))
        sdfg_mma.syrk(a, c, lower=True)
        return c + 1

    agrees(filled, *values((8, 5)))


def test_syrk_refuses_other_shapes():
    with pytest.raises(MmaError, match="not square"):
        sdfg_mma.syrk(np.ones((4, 3)), np.ones((4, 5)), lower=True)
    with pytest.raises(MmaError, match="not square"):
        compiled(upper_herk, np.ones((4, 3)), np.ones((4, 4)))
