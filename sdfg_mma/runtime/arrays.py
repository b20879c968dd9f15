"""The arrays of NumPy, CuPy, torch and whatever speaks DLPack or the CUDA array interface, seen alike."""

import math
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from sdfg_mma.errors import MmaError

_DLPACK_HOSTS = (1, 3)  # kDLCPU and kDLCUDAHost


@dataclass(frozen=True)
class ArrayRef:
    """Where an argument's elements lie. `device` is None for host memory."""

    owner: Any  # an ndarray whenever the memory is the host's
    library: str
    pointer: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: np.dtype
    device: int | None = None
    writable: bool = True
    tensor: Any = None  # torch's own

    @classmethod
    def of(cls, name: str, array: Any) -> "ArrayRef":
        if isinstance(array, np.ndarray):
            pointer = array.__array_interface__["data"][0]
            return cls(array, "numpy", pointer, array.shape, array.strides, array.dtype, None, array.flags.writeable)
        if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
            return _of_tensor(name, array, torch)
        if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
            return cls(array, "cupy", array.data.ptr, array.shape, array.strides, array.dtype, array.device.id)
        if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
            return _of_foreign(name, array)
        raise MmaError(f"Argument {name} is a {type(array).__name__}: pass a NumPy, CuPy or torch array.")

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple(abs(step) // self.dtype.itemsize for step in self.byte_strides)

    @property
    def is_addressable(self) -> bool:
        """Whether a kernel finds its values by `pointer` and `strides`."""
        if self.tensor is not None and (self.tensor.is_conj() or self.tensor.is_neg()):
            return False
        steps = (step for extent, step in zip(self.shape, self.byte_strides, strict=True) if extent > 1)
        is_regular = all(step >= 0 and step % self.dtype.itemsize == 0 for step in steps)
        return not self.size or (is_regular and self.pointer % self.dtype.alignment == 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> int:
        """From the first element to the last, gaps included."""
        last = sum((extent - 1) * abs(step) for extent, step in zip(self.shape, self.byte_strides, strict=True))
        return last + self.dtype.itemsize if self.size else 0

    @property
    def is_dense(self) -> bool:
        return self.span_bytes == self.size * self.dtype.itemsize

    @property
    def overlaps_itself(self) -> bool:
        inside, rank = self.dtype.itemsize, len(self.shape)
        for step, extent in sorted((abs(s), n) for s, n in zip(self.byte_strides, self.shape, strict=True) if n > 1):
            if step < inside:
                whole = self._addresses()  # two elements that meet differ first along some axis
                parts = (whole[(0,) * axis] for axis in range(rank) if self.size)
                return any(np.shares_memory(part[:1], part[1:]) for part in parts)
            inside += step * (extent - 1)
        return False

    def shares_memory_with(self, other: "ArrayRef") -> bool:
        if abs(self.pointer - other.pointer) >= self.span_bytes + other.span_bytes or self.device != other.device:
            return False
        return bool(np.shares_memory(self._addresses(), other._addresses()))

    def assign(self, source: "ArrayRef") -> None:
        """From an array of the same library, which does it on its current stream."""
        if self.tensor is not None:
            self.tensor.copy_(source.tensor)
        else:
            self.owner[...] = source.owner

    def _addresses(self) -> np.ndarray:
        """An array at the same addresses, for NumPy to reason about and never to read."""
        layout = {"shape": self.shape, "strides": self.byte_strides, "typestr": f"|V{self.dtype.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (self.pointer, True), "version": 3}))


def allocate(
    like: ArrayRef | None, shape: tuple[int, ...], strides: tuple[int, ...], size: int, dtype: np.dtype
) -> Any:
    """A new array of the same library and on the same device as `like`; by default NumPy's."""
    in_bytes = tuple(step * dtype.itemsize for step in strides)
    try:
        if like is not None and like.library == "torch":
            torch, device = sys.modules["torch"], "cpu" if like.device is None else like.device
            return torch.empty(size, dtype=getattr(torch, dtype.name), device=device).as_strided(shape, strides)
        if like is not None and like.library == "cupy":
            cupy = sys.modules["cupy"]
            with cupy.cuda.Device(like.device):
                return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size * dtype.itemsize), in_bytes)
        return np.ndarray(shape, dtype, np.empty(size, dtype), strides=in_bytes)
    except (MemoryError, RuntimeError) as error:  # the second is torch's
        raise MmaError(f"There is no memory for an array of shape {shape} ({error}): free some.") from error


def _of_tensor(name: str, given: Any, torch: Any) -> ArrayRef:
    if given.requires_grad and torch.is_grad_enabled():
        raise MmaError(
            f"Argument {name} requires a gradient, which this call would not record: "
            f"call it under torch.no_grad(), pass {name}.detach(), or wrap it in a torch.autograd.Function."
        )
    tensor, type_name = given.detach(), str(given.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided or not (hasattr(ml_dtypes, type_name) or hasattr(np, type_name)):
        raise MmaError(f"Argument {name} is {tensor.layout} of {tensor.dtype}: pass a dense tensor of a plain type.")
    dtype = np.dtype(getattr(ml_dtypes, type_name, type_name))
    where = tensor.data_ptr(), tuple(tensor.shape), tuple(step * dtype.itemsize for step in tensor.stride()), dtype
    if tensor.is_cuda:
        return ArrayRef(tensor, "torch", *where, tensor.device.index, tensor=tensor)
    if tensor.device.type != "cpu":
        raise MmaError(f"Argument {name} is on the device {tensor.device}: move it to the CPU or an NVIDIA GPU.")
    layout = {"shape": where[1], "strides": where[2], "typestr": f"|V{dtype.itemsize}", "version": 3}
    memory = SimpleNamespace(__array_interface__=layout | {"data": (where[0], False)}, tensor=tensor)
    owner = np.asarray(memory).view(dtype) if tensor.numel() else np.empty(where[1], dtype)
    return ArrayRef(owner, "torch", *where, tensor=tensor)


def _of_foreign(name: str, array: Any) -> ArrayRef:
    """As an array of NumPy's or CuPy's, which waits for the stream that made it."""
    interface = None
    try:
        if hasattr(array, "__dlpack__") and array.__dlpack_device__()[0] in _DLPACK_HOSTS:
            # DLPack cannot tell NumPy of bfloat16.
            own = np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)
        else:
            import cupy

            interface = getattr(array, "__cuda_array_interface__", None)
            own = cupy.asarray(array) if interface else cupy.from_dlpack(array)
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise MmaError(f"Argument {name} cannot be taken over ({error}): pass a NumPy, CuPy or torch array.") from error
    ref = ArrayRef.of(name, own)
    is_frozen = type(array).__module__.startswith("jax") or (interface and interface["data"][1])
    return replace(ref, writable=ref.writable and not is_frozen)
