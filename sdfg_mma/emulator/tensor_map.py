"""Tensor maps: the rules of `cuTensorMapEncodeTiled`, and a private encoding of its 128 opaque bytes."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import lru_cache

from .fault import Fault

SIZE = 128
ALIGNMENT = 64
MAX_RANK = 5
# By CUtensorMapDataType. The first six are integers, and the last two round to tf32 as they load.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
_FIRST_FLOAT_TYPE, _FIRST_CONVERTING_TYPE, _TF32 = 6, 10, 11
_MAGIC = b"TENSRMAP"
# Bytes 8 to 15 stay unused, because some host code clears a bit there.
_ENCODING = struct.Struct("<8s8xQ5Q4Q5H5B4B")


@dataclass(frozen=True)
class TensorMap:
    """Dimensions run from the innermost outward. `strides` are in bytes and omit the innermost."""

    data_type: int
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int
    fills_nan: int

    @property
    def element_bytes(self) -> int:
        return _ELEMENT_BYTES[self.data_type]

    @property
    def rounds_to_tf32(self) -> bool:
        return self.data_type == _TF32

    @property
    def swizzle_bytes(self) -> int:
        return 16 << self.swizzle if self.swizzle else 0

    def check(self) -> None:
        _require(self.data_type < len(_ELEMENT_BYTES), f"data type {self.data_type} does not exist on sm_90")
        is_known = self.data_type < _FIRST_CONVERTING_TYPE or self.rounds_to_tf32
        _require(is_known, f"the emulator lacks data type {self.data_type}")
        _require(self.swizzle <= 3, f"swizzle mode {self.swizzle} does not exist on sm_90")
        _require(self.address % 16 == 0, f"the global address {self.address:#x} must be a multiple of 16")
        _require(all(0 < n <= 2**32 for n in self.extents), f"extents {self.extents} must be from 1 to 2^32")
        _require(all(n % 16 == 0 for n in self.strides), f"strides {self.strides} must be multiples of 16 bytes")
        _require(all(n < 2**40 for n in self.strides), f"strides {self.strides} must be below 2^40 bytes")
        span = self.extents[0] * self.element_bytes
        for extent, stride in zip(self.extents[1:], self.strides, strict=True):
            # CUTLASS gives a dimension of one element the stride 0.
            _require(extent == 1 or stride >= span, f"the stride {stride} must span the {span} bytes inside it")
            span = max(span, extent * stride)
        _require(all(0 < n <= 256 for n in self.box), f"box sides {self.box} must be from 1 to 256")
        _require(all(0 < n <= 8 for n in self.steps), f"element strides {self.steps} must be from 1 to 8")
        row = self.box[0] * self.element_bytes
        _require(row % 16 == 0, f"the box's inner side of {row} bytes must be a multiple of 16")
        _require(
            row <= (self.swizzle_bytes or row),
            f"the box's inner side of {row} bytes is wider than the {self.swizzle_bytes}-byte swizzle",
        )
        _require(self.fills_nan <= 1, f"out-of-bounds fill {self.fills_nan} does not exist")
        _require(not self.fills_nan or self.data_type >= _FIRST_FLOAT_TYPE, "NaN fill needs a floating-point type")

    def encode(self) -> bytes:
        def padded(values: tuple[int, ...], length: int = MAX_RANK) -> tuple[int, ...]:
            return values + (0,) * (length - len(values))

        arrays = (*padded(self.extents), *padded(self.strides, MAX_RANK - 1), *padded(self.box), *padded(self.steps))
        flags = (len(self.extents), self.data_type, self.swizzle, self.fills_nan)
        return _ENCODING.pack(_MAGIC, self.address, *arrays, *flags).ljust(SIZE, b"\0")


@lru_cache(maxsize=64)
def decode(encoded: bytes) -> TensorMap:
    magic, address, *values, rank, data_type, swizzle, fills_nan = _ENCODING.unpack_from(encoded)
    _require(magic == _MAGIC, "the operand is not a tensor map that cuTensorMapEncodeTiled made")
    extents, strides, box, steps = (tuple(values[start : start + rank]) for start in (0, 5, 9, 14))
    return TensorMap(data_type, address, extents, strides[: rank - 1], box, steps, swizzle, fills_nan)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Fault(complaint)
