"""NumPy, CuPy and torch arrays, seen alike."""

import math
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from sdfg_mma.errors import MmaError


@dataclass(frozen=True)
class ArrayRef:
    """Where an argument's elements lie. Strides count elements; `device` is None for host memory."""

    owner: Any  # an ndarray whenever the memory is the host's
    library: str
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    device: int | None = None
    writable: bool = True

    @classmethod
    def of(cls, name: str, array: Any) -> "ArrayRef":
        if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
            return _of_tensor(name, array.detach(), torch)
        if isinstance(array, np.ndarray):
            pointer, strides = array.__array_interface__["data"][0], _in_elements(name, array)
            return cls(array, "numpy", pointer, array.shape, strides, array.dtype, None, array.flags.writeable)
        if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
            return cls(
                array, "cupy", array.data.ptr, array.shape, _in_elements(name, array), array.dtype, array.device.id
            )
        raise MmaError(f"Argument {name} is a {type(array).__name__}: pass a NumPy, CuPy or torch array.")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> int:
        """From the first element to the last, gaps included."""
        last = sum((extent - 1) * step for extent, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.size else 0

    @property
    def is_dense(self) -> bool:
        return self.span_bytes == self.size * self.dtype.itemsize

    def shares_memory_with(self, other: "ArrayRef") -> bool:
        if self.pointer + self.span_bytes <= other.pointer or other.pointer + other.span_bytes <= self.pointer:
            return False
        return self.device == other.device and bool(np.shares_memory(self._addresses(), other._addresses()))

    def _addresses(self) -> np.ndarray:
        """An array at the same addresses, for NumPy to reason about and never to read."""
        size = self.dtype.itemsize
        strides = tuple(step * size for step in self.strides)
        interface = {"data": (self.pointer, True), "shape": self.shape, "strides": strides, "typestr": f"|V{size}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


def allocate(
    like: ArrayRef | None, shape: tuple[int, ...], strides: tuple[int, ...], size: int, dtype: np.dtype
) -> Any:
    """A new array of the same library and on the same device as `like`; by default NumPy's."""
    in_bytes = tuple(step * dtype.itemsize for step in strides)
    if like is not None and like.library == "torch":
        torch, device = sys.modules["torch"], "cpu" if like.device is None else like.device
        return torch.empty(size, dtype=getattr(torch, dtype.name), device=device).as_strided(shape, strides)
    if like is not None and like.library == "cupy":
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(like.device):
            return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size * dtype.itemsize), in_bytes)
    return np.ndarray(shape, dtype, np.empty(size, dtype), strides=in_bytes)


def _in_elements(name: str, array: Any) -> tuple[int, ...]:
    size = array.dtype.itemsize
    steps = [
        step if extent > 1 and array.size else abs(step)
        for extent, step in zip(array.shape, array.strides, strict=True)
    ]
    if not size or any(step < 0 or step % size for step in steps):
        raise MmaError(f"Argument {name} has the strides {array.strides} in bytes: pass a contiguous copy.")
    return tuple(step // size for step in steps)


def _of_tensor(name: str, tensor: Any, torch: Any) -> ArrayRef:
    type_name = str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(getattr(ml_dtypes, type_name, type_name))
    where = tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.stride()), dtype
    if tensor.is_cuda:
        return ArrayRef(tensor, "torch", *where, tensor.device.index)
    if tensor.device.type != "cpu":
        raise MmaError(f"Argument {name} is on the device {tensor.device}: move it to the CPU or an NVIDIA GPU.")
    as_numpy = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return ArrayRef(as_numpy.numpy().view(dtype), "torch", *where)
