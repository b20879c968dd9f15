"""Workspace from the caller's allocator, which may hold nearly all of a GPU's memory in its cache."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

Block = tuple[int, Any, Any]  # an address, what keeps it allocated, and the stream if that can die
Pool = Callable[[int], Block]

current = threading.local()  # `pool` is that of the call that this thread is in
_held: dict[int, tuple[Any, weakref.ref | None]] = {}  # by address


def of_cupy(size: int) -> Block:
    cuda = sys.modules["cupy"].cuda
    memory = cuda.alloc(size)
    return memory.ptr, memory, cuda.get_current_stream()


def of_torch(gpu: int) -> Pool:
    def take(size: int) -> Block:
        torch = sys.modules["torch"]
        tensor = torch.empty(size, dtype=torch.uint8, device=gpu)
        return tensor.data_ptr(), tensor, None

    return take


def _take(size: int) -> int | None:
    if (pool := getattr(current, "pool", None)) is None:
        return None
    try:
        address, owner, stream = pool(size)
    except (MemoryError, RuntimeError):  # the second is torch's
        return None
    _held[address] = owner, None if stream is None else weakref.ref(stream, _note_death)
    return int(address)


def _release(address: int) -> None:
    del _held[address]


def _is_orphan(address: int) -> bool:
    stream = _held[address][1]
    return stream is not None and stream() is None


def _note_death(_: weakref.ref) -> None:
    TABLE.deaths += 1


_TAKE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
_RELEASE, _IS_ORPHAN = (ctypes.CFUNCTYPE(result, ctypes.c_void_p) for result in (None, ctypes.c_int))


class _Table(ctypes.Structure):
    """Pool, in kept.h."""

    _fields_ = (("take", _TAKE), ("release", _RELEASE), ("is_orphan", _IS_ORPHAN), ("deaths", ctypes.c_int))


TABLE = _Table(_TAKE(_take), _RELEASE(_release), _IS_ORPHAN(_is_orphan), 0)
