"""Integer arithmetic, logic and bit fields."""

import operator
from collections.abc import Callable

import numpy as np

from ..ptx.syntax import Register
from ..warp import Warp
from .decoder import DTYPES, INTEGERS, Decoder, Run, bits_of, instruction, source, target

_CARRY = Register("the carry flag", 1)
_BINARY: dict[str, Callable] = {
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    # Division by zero is unspecified, not an error.
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
}
_UNARY: dict[str, Callable] = {
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}


@instruction(*_BINARY, types=(*INTEGERS, "pred"))
def binary(decoder: Decoder) -> Run:
    kind = decoder.type()
    return decoder.elementwise(_BINARY[decoder.name], kind, kind, kind)


@instruction(*_UNARY, types=(*INTEGERS, "pred"))
def unary(decoder: Decoder) -> Run:
    kind = decoder.type()
    return decoder.elementwise(_UNARY[decoder.name], kind, kind)


@instruction("add", "sub", types=INTEGERS)
def add(decoder: Decoder) -> Run:
    kind, function = decoder.type(), np.add if decoder.name == "add" else np.subtract
    if decoder.take("sat"):
        return decoder.elementwise(
            lambda a, b: function(a, b, dtype=np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32), kind, kind, kind
        )
    return decoder.elementwise(function, kind, kind, kind)


@instruction("mul", "mad", types=INTEGERS)
def multiply(decoder: Decoder) -> Run:
    kind, half = decoder.type(), decoder.need("lo", "hi", "wide")
    result = _doubled(kind) if half == "wide" else kind
    product = _product(kind, half)
    if decoder.name == "mul":
        return decoder.elementwise(product, result, kind, kind)
    return decoder.elementwise(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@instruction("mul24", "mad24")
def multiply_24_bits(decoder: Decoder) -> Run:
    kind, shift = decoder.type(), 16 if decoder.need("lo", "hi") == "hi" else 0

    def product(a: np.ndarray, b: np.ndarray, c: np.ndarray | int = 0) -> np.ndarray:
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(a.dtype) + c

    return decoder.elementwise(product, kind, *[kind] * (len(decoder.operands) - 1))


@instruction("add.cc", "sub.cc", "addc", "subc", "mad.lo.cc", "mad.hi.cc", "madc.lo", "madc.hi")
def add_with_carry(decoder: Decoder) -> Run:
    kind, name = decoder.type(), decoder.name.split(".")
    unsigned = f"u{bits_of(kind)}"
    takes_carry, gives_carry = name[0].endswith("c"), "cc" in name or decoder.take("cc")
    combine = operator.sub if name[0].startswith("sub") else operator.add
    product = _product(kind, name[1]) if name[0].startswith("mad") else lambda a: a
    factors = [source(operand, kind) for operand in decoder.operands[1:-1]]
    addend, carry = source(decoder.operands[-1], unsigned), source(_CARRY, "pred")
    write, write_carry = target(decoder.operands[0], kind), target(_CARRY if gives_carry else None, "pred")

    def run(warp: Warp) -> None:
        first = product(*[factor(warp) for factor in factors]).view(DTYPES[unsigned])
        total = combine(first.astype(object), addend(warp).astype(object))
        if takes_carry:
            total = combine(total, carry(warp).astype(object))
        write(warp, (total % 2 ** bits_of(kind)).astype(DTYPES[unsigned]))
        write_carry(warp, total >> bits_of(kind) != 0)

    return run


@instruction("shl", "shr")
def shift(decoder: Decoder) -> Run:
    kind, function = decoder.type(), np.left_shift if decoder.name == "shl" else np.right_shift
    # NumPy clamps a shift by the whole width or more just as PTX does.
    if bits_of(kind) == 32:
        return decoder.elementwise(function, kind, kind, kind)
    return decoder.elementwise(lambda a, n: function(a, np.minimum(n, 64).astype(a.dtype)), kind, kind, "u32")


@instruction("shf")
def funnel_shift(decoder: Decoder) -> Run:
    kind, left, clamps = decoder.type(), decoder.need("l", "r") == "l", decoder.need("clamp", "wrap") == "clamp"

    def funnel(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = np.minimum(count, 32) if clamps else count & 31
        return (_joined(low, high) >> (32 - count if left else count)).astype(np.uint32)

    return decoder.elementwise(funnel, kind, kind, kind, kind)


@instruction("bfe")
def extract_field(decoder: Decoder) -> Run:
    kind = decoder.type()

    def extract(value: np.ndarray, position: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (bits_of(kind) - np.minimum(length & 0xFF, bits_of(kind))).astype(value.dtype)
        return value >> (position & 0xFF).astype(value.dtype) << spare >> spare

    return decoder.elementwise(extract, kind, kind, "u32", "u32")


@instruction("bfi")
def insert_field(decoder: Decoder) -> Run:
    kind = decoder.type()

    def insert(field: np.ndarray, into: np.ndarray, position: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = (np.ones_like(into) << (length & 0xFF)) - 1 << (position & 0xFF)
        return into & ~mask | field << (position & 0xFF) & mask

    return decoder.elementwise(insert, kind, kind, kind, "u32", "u32")


@instruction("popc", "clz", "brev", "bfind")
def scan_bits(decoder: Decoder) -> Run:
    kind = decoder.type()
    bits, from_top = bits_of(kind), decoder.name == "bfind" and decoder.take("shiftamt")

    def find(value: int) -> int:
        length = (~value if value < 0 else value).bit_length()
        return 2**32 - 1 if not length else bits - length if from_top else length - 1

    scans: dict[str, Callable[[int], int]] = {
        "popc": int.bit_count,
        "clz": lambda value: bits - value.bit_length(),
        "brev": lambda value: int(f"{value:0{bits}b}"[::-1], 2),
        "bfind": find,
    }
    scan, result = scans[decoder.name], kind if decoder.name == "brev" else "u32"
    return decoder.elementwise(lambda a: np.array([scan(value) for value in a.tolist()], DTYPES[result]), result, kind)


@instruction("prmt")
def permute_bytes(decoder: Decoder) -> Run:
    kind, nibble_shifts = decoder.type(), np.arange(0, 16, 4, dtype=np.uint32)

    def permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
        nibbles = selector[:, None] >> nibble_shifts
        chosen = (_joined(low, high)[:, None] >> 8 * (nibbles & 7)).astype(np.int8)
        return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32).ravel()

    return decoder.elementwise(permute, kind, kind, kind, kind)


@instruction("dp4a", "dp2a")
def dot_product(decoder: Decoder) -> Run:
    """Four bytes of b, or two of them, times the bytes or the halves of a."""
    terms, first = (4, 0) if decoder.name == "dp4a" else (2, 2 * (decoder.need("lo", "hi") == "hi"))
    left, right = decoder.type(), decoder.type()

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        factors = np.ascontiguousarray(a).view(DTYPES[f"{left[0]}{32 // terms}"]).reshape(-1, terms)
        others = np.ascontiguousarray(b).view(DTYPES[f"{right[0]}8"]).reshape(-1, 4)[:, first : first + terms]
        return c + (factors.astype(np.int64) * others).sum(axis=1).astype(np.uint32)

    return decoder.elementwise(dot, "u32", "u32", "u32", "u32")


@instruction("lop3")
def three_input_logic(decoder: Decoder) -> Run:
    kind = decoder.type()

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return decoder.elementwise(look_up, kind, kind, kind, kind, kind)


def _doubled(kind: str) -> str:
    return f"{kind[0]}{2 * bits_of(kind)}"


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint64) << 32 | low


def _product(kind: str, half: str) -> Callable[..., np.ndarray]:
    if half == "lo":
        return np.multiply
    wide = DTYPES.get(_doubled(kind), np.dtype(object))
    if half == "wide":
        return lambda a, b: np.multiply(a, b, dtype=wide)
    return lambda a, b: (a.astype(wide) * b.astype(wide) >> bits_of(kind)).astype(a.dtype)
