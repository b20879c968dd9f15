"""Real torch tensors, on the host."""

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
