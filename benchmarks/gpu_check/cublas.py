"""cuBLAS on CuPy arrays. Halves accumulate in float32."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}  # cudaDataType
_TYPES |= {"complex64": 4, "complex128": 5}
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72, "tf32": 77}
_DEFAULT_ALGORITHM = -1
_EMULATION_MODES = {"float32": 4, "complex64": 4, "float64": 8, "complex128": 8}  # cublasMath_t: BF16x9, fixed point
_NO_REDUCED_PRECISION_REDUCTION = 16  # or a split K might be added up in the result's type


@functools.cache
def emulating_handle(dtype: np.dtype) -> int | None:
    """One that may emulate this type on narrower tensor cores; None if this version of cuBLAS cannot."""
    from cupy_backends.cuda.libs import cublas

    if (mode := _EMULATION_MODES.get(dtype.name)) is None:
        return None
    try:
        cublas.setMathMode(handle := cublas.create(), mode)
    except cublas.CUBLASError:
        return None
    return handle


def prepare(a: Any, b: Any, y: Any, precision: str = "full", handle: int | None = None) -> Callable[[], Any]:
    """y = a @ b for a row-major y, which to cuBLAS is y.T = b.T @ a.T."""
    import cupy
    from cupy_backends.cuda.libs import cublas

    if a.dtype.name not in _TYPES:
        return _prepare_float8(a, b, y)
    (m, k), n = a.shape, b.shape[1]
    if handle is None:
        cublas.setMathMode(handle := cupy.cuda.Device().cublas_handle, _NO_REDUCED_PRECISION_REDUCTION)
    factors = np.array([1, 0], y.dtype if y.itemsize >= 4 else np.float32)
    compute = _COMPUTE_TYPES["tf32" if precision == "fast" else factors.real.dtype.name]
    transposes = [int(not operand.flags.c_contiguous) for operand in (b, a)]
    b, a, y = ((x.data.ptr, _TYPES[x.dtype.name], x.shape[1 if x.flags.c_contiguous else 0]) for x in (b, a, y))
    one, zero = factors.ctypes.data, factors.ctypes.data + factors.itemsize
    arguments = (handle, *transposes, n, m, k, one, *b, *a, zero, *y, compute, _DEFAULT_ALGORITHM)
    return lambda keep_alive=factors: cublas.gemmEx(*arguments)


def prepare_batched(a: Any, b: Any, y: Any, *, adds: bool) -> Callable[[], Any]:
    """y = a @ b or y += a @ b, for row-major batches. A matrix alone is shared by the batch."""
    import cupy
    from cupy_backends.cuda.libs import cublas

    (count, m, n), k = y.shape, a.shape[-1]
    factors = np.array([1, adds], y.dtype if y.itemsize >= 4 else np.float32)
    b, a, y = ((x.data.ptr, _TYPES[x.dtype.name], x.shape[-1], x[0].size if x.ndim == 3 else 0) for x in (b, a, y))
    alpha, beta = factors.ctypes.data, factors.ctypes.data + factors.itemsize
    arguments = (cupy.cuda.Device().cublas_handle, 0, 0, n, m, k, alpha, *b, *a, beta, *y, count)
    method = _COMPUTE_TYPES[factors.dtype.name], _DEFAULT_ALGORITHM
    return lambda keep_alive=factors: cublas.gemmStridedBatchedEx(*arguments, *method)


def _prepare_float8(a: Any, b: Any, y: Any) -> Callable[[], Any]:
    """Only cuBLASLt multiplies these, and torch is the way to it. Its fast accumulation is off."""
    import torch

    left, right, out, one = as_tensor(a), as_tensor(b), as_tensor(y), torch.ones((), device="cuda")
    return lambda: torch._scaled_mm(left, right, one, one, out_dtype=out.dtype, use_fast_accum=False, out=out)


def as_tensor(array: Any) -> Any:
    """A CuPy array as torch sees it, whatever its type."""
    import torch

    return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
