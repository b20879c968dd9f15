"""Element types: however they are spelt, and which can stand in for which."""

import functools
from fractions import Fraction
from typing import Any

import dace
import ml_dtypes
import numpy as np

from sdfg_mma.errors import MmaError


class _Nibble(dace.typeclass):
    """A 4-bit integer. DaCe has none, so no container has this type: two such values lie in a uint8."""

    def __init__(self, scalar: type, ctype: str) -> None:
        super().__init__(np.uint8)
        self.type, self.ctype, self.bytes = scalar, ctype, Fraction(1, 2)


INT4, UINT4 = NIBBLES = _Nibble(ml_dtypes.int4, "sdfg_mma::Int4"), _Nibble(ml_dtypes.uint4, "sdfg_mma::UInt4")
HALVES = (dace.float16, dace.bfloat16)
FLOAT8 = (dace.float8_e4m3fn, dace.float8_e5m2)
BYTES = (dace.int8, dace.uint8)
_INTEGERS = (dace.bool_, *BYTES, dace.int16, dace.uint16, dace.int32, dace.uint32, dace.int64, dace.uint64)
_COMPLEX = {dace.complex64: dace.float32, dace.complex128: dace.float64}
ELEMENT_TYPES = (*_INTEGERS, *FLOAT8, *HALVES, dace.float32, dace.float64, *_COMPLEX)

PTX_NAMES = {
    **{dace.int8: "s8", dace.uint8: "u8", dace.int32: "s32", dace.uint32: "u32", dace.int64: "s64", dace.uint64: "u64"},
    **{dace.float8_e4m3fn: "e4m3", dace.float8_e5m2: "e5m2", dace.float16: "f16", dace.bfloat16: "bf16"},
    **{dace.float32: "f32", dace.float64: "f64", INT4: "s4", UINT4: "u4"},
}
_ALIASES = {name: dtype.as_numpy_dtype() for dtype, name in PTX_NAMES.items() if name not in ("u8", "s8", "u4", "s4")}
_ALIASES |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)} | {"float8_e4m3": "float8_e4m3fn"}


def as_dtype(spelling: Any) -> dace.typeclass:
    """The DaCe type for a DaCe type, a NumPy type or a name."""
    if isinstance(spelling, dace.typeclass):
        return spelling
    try:
        name = _ALIASES.get(spelling, spelling) if isinstance(spelling, str) else spelling
        known = vars(dace) | {nibble.to_string(): nibble for nibble in NIBBLES}
        dtype = known.get(np.dtype(name).name) if name is not None else None
    except (TypeError, ValueError):
        dtype = None
    if not isinstance(dtype, dace.typeclass):
        raise MmaError(f"{spelling!r} is not an element type: pass one like dace.float16, numpy.float32 or 'bfloat16'.")
    return dtype


def is_element_type(dtype: dace.typeclass) -> bool:
    """Vectors, pointers and structures compare equal to their base type."""
    return type(dtype) is dace.typeclass and dtype in ELEMENT_TYPES


def is_integer(dtype: dace.typeclass) -> bool:
    return dtype in _INTEGERS or dtype in NIBBLES


def is_complex(dtype: dace.typeclass) -> bool:
    return dtype in _COMPLEX


def is_real_float(dtype: dace.typeclass) -> bool:
    return is_element_type(dtype) and not (is_integer(dtype) or is_complex(dtype))


def component_type(dtype: dace.typeclass) -> dace.typeclass:
    """That of a complex type's two parts; any other type itself."""
    return _COMPLEX.get(dtype, dtype)


def significant_bits(dtype: dace.typeclass) -> int:
    if is_integer(dtype):
        return 1 if dtype == dace.bool_ else int(ml_dtypes.iinfo(dtype.type).max).bit_length()
    return int(ml_dtypes.finfo(dtype.type).nmant) + 1


@functools.cache
def holds(wide: dace.typeclass, narrow: dace.typeclass) -> bool:
    """Whether every value of one type is a value of the other."""
    if wide in NIBBLES:
        return bool(narrow == wide)
    if is_integer(wide):
        return is_integer(narrow) and bool(np.can_cast(narrow.type, wide.type))
    if significant_bits(narrow) > significant_bits(wide) or is_complex(narrow) > is_complex(wide):
        return False
    if is_integer(narrow):
        return True
    inner, outer = (ml_dtypes.finfo(dtype.type) for dtype in (narrow, wide))
    return float(inner.max) <= float(outer.max) and float(inner.smallest_subnormal) >= float(outer.smallest_subnormal)


def can_leave_range(*operands: dace.typeclass) -> bool:
    """Whether products of such values can overflow or underflow their sums. Those of float16 and fp8 cannot."""
    return any(not is_integer(one) and holds(one, dace.bfloat16) for one in operands)


def common_type(*types: dace.typeclass) -> dace.typeclass:
    """NumPy's promotion, from 32 bits up: what sums of these types are kept in."""
    stand_ins = dict.fromkeys(FLOAT8 + HALVES, np.float32) | dict.fromkeys(NIBBLES, np.int8)
    common = np.result_type(*(stand_ins.get(dtype, dtype.type) for dtype in types))
    if common.itemsize < 4:
        return dace.uint32 if common == np.uint16 else dace.int32
    return as_dtype(common)
