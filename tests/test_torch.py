"""Real tensors of torch and JAX, on the host."""

import dace
import numpy as np
import pytest
from counting import our_kernels

import sdfg_mma
from sdfg_mma import MmaError


@dace.program
def added(
    A: dace.bfloat16[24, 16], B: dace.data.Array(dace.bfloat16, [16, 8], strides=[1, 16]), C: dace.float32[24, 8]
):
    C += A @ B
    return C + 1


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def run():
    return sdfg_mma.compile(added, "sm_80", "emulator")


def test_tensors_are_used_in_place_and_a_tensor_is_returned(torch, run):
    a, b = (torch.arange(rows * 16).reshape(rows, 16).remainder(5).bfloat16() for rows in (24, 8))
    result = run(a, b.T, c := torch.ones(24, 8))
    assert torch.equal(c, 1 + a.float() @ b.float().T) and "pipelined" in our_kernels(run)
    assert isinstance(result, torch.Tensor) and torch.equal(result, c + 1)


def test_a_tensor_serves_as_an_example(torch):
    @dace.program
    def square(x):
        return x @ x

    x = torch.ones(16, 16, dtype=torch.float16)
    np.testing.assert_array_equal(sdfg_mma.compile(square, "sm_80", "emulator", example=(x,))(x), 16 * x)


def test_a_tensor_of_another_type_or_device_is_refused(torch, run):
    a, b, c = torch.ones(24, 16).bfloat16(), torch.ones(8, 16).bfloat16().T, torch.ones(24, 8)
    for wrong, complaint in ((a.half(), "has type float16"), (a.to("meta"), "on the device meta")):
        with pytest.raises(MmaError, match=complaint):
            run(wrong, b, c)


@pytest.fixture(scope="module")
def doubling():
    @dace.program
    def double(x: dace.complex64[4], y: dace.complex64[4]):
        y += 2 * x

    return sdfg_mma.compile(double, "sm_80", "emulator")


def test_the_conjugate_and_negative_bits_count(torch, doubling):
    x = torch.tensor([1 + 2j, 3j, -1, 2 - 1j])
    for view in (torch.conj, torch._neg_view):
        doubling(view(x), y := torch.zeros(4, dtype=torch.complex64))
        assert torch.equal(y, 2 * view(x))
        doubling(x, view(y := torch.zeros(4, dtype=torch.complex64)))
        assert torch.equal(view(y).resolve_conj().resolve_neg(), 2 * x)


def test_autograd_is_not_deceived(torch, doubling):
    x, y = torch.ones(4, dtype=torch.complex64, requires_grad=True), torch.ones(4, dtype=torch.complex64)
    with pytest.raises(MmaError, match=r"x requires a gradient.*torch.no_grad"):
        doubling(x, y)
    loss = (x * y).sum().real
    with torch.no_grad():
        doubling(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        doubling(x, z := torch.zeros(4, dtype=torch.complex64))
    assert z.tolist() == [2] * 4


def test_odd_tensors_are_refused(torch, doubling):
    y = torch.zeros(4, dtype=torch.complex64)
    for odd, complaint in ((y.to_sparse(), "dense tensor"), (y.real.to(torch.float8_e5m2), "has type float8_e5m2")):
        with pytest.raises(MmaError, match=complaint):
            doubling(odd, y)


def test_anything_that_speaks_dlpack_is_used_in_place(doubling):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    doubling(Foreign(np.ones(4, np.complex64)), Foreign(y := np.ones(4, np.complex64)))
    assert (y == 3).all()


def test_jax_arrays_are_read_but_not_written(run):
    import jax.numpy as jnp

    a, b = jnp.ones((24, 16), jnp.bfloat16), jnp.ones((16, 8), jnp.bfloat16)
    assert (run(a, b, np.zeros((24, 8), np.float32)) == 17).all()
    with pytest.raises(MmaError, match="C is read-only"):
        run(a, b, jnp.zeros((24, 8)))
