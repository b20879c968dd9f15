"""Single instructions against exact arithmetic on Python's ints and fractions, and CUDA's math against NumPy's."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from emulator_harness import Kernels, kernels_of

COUNT = 256
ARCHS = ("75", "90", "120")  # CUDA's headers and nvcc's back end differ between these.
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
ROUNDERS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def dtype_of(kind: str) -> np.dtype:
    return np.dtype(FLOATS.get(kind) or f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")


def execute(code: str, result: str, *inputs: np.ndarray) -> np.ndarray:
    """Runs `code`, which computes register d from registers a, b and c, once per element of the inputs."""
    arrays = dict(zip("dabc", [np.zeros(len(inputs[0]), dtype_of(result)), *inputs], strict=False))
    lines = [".reg .b32 thread; .reg .b64 base, address; .reg .pred p; mov.u32 thread, %tid.x;"]
    for name, array in arrays.items():
        lines.append(f".reg .b{8 * array.itemsize} {name}; ld.param.u64 base, [{name}_in];")
        lines.append(f"mad.wide.u32 address, thread, {array.itemsize}, base;")
        lines.append("" if name == "d" else f"ld.global.b{8 * array.itemsize} {name}, [address];")
    size = arrays["d"].itemsize
    lines.append(f"{code}; ld.param.u64 base, [d_in]; mad.wide.u32 address, thread, {size}, base;")
    lines.append(f"st.global.b{8 * size} [address], d;")
    parameters = ", ".join(f".param .u64 {name}_in" for name in arrays)
    ptx = f".version 8.0\n.target sm_90\n.entry one({parameters}) {{ {' '.join(lines)} }}"
    Kernels(ptx).launch("one", *arrays.values(), block=len(inputs[0]))
    return arrays["d"]


def integers(kind: str, seed: int) -> np.ndarray:
    random, dtype = np.random.default_rng(seed), dtype_of(kind)
    limits = np.iinfo(dtype)
    values = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype) >> random.integers(0, 30, COUNT).astype(dtype)
    values[random.integers(0, COUNT, 32)] = np.array([limits.min, limits.max, 0, 1] * 8, dtype)
    values[::3] = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype)[::3]
    return values


def floats(kind: str, seed: int, exponents: int = 6) -> np.ndarray:
    random = np.random.default_rng(seed)
    return (random.normal(size=COUNT) * 2.0 ** random.integers(-exponents, exponents, COUNT)).astype(dtype_of(kind))


def rounded(value: Fraction, kind: str, rounding: str) -> float:
    limits = ml_dtypes.finfo(dtype_of(kind))
    exponent = abs(value).numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    result = ROUNDERS[rounding](value / unit) * unit
    if abs(result) <= float(limits.max):
        return float(result)
    stops = rounding == "rz" or rounding == ("rm" if value > 0 else "rp")
    return math.copysign(float(limits.max) if stops else math.inf, value)


def exactly(values: np.ndarray) -> list[Fraction]:
    return [Fraction(value) for value in (values if values.dtype.kind in "iu" else values.astype(float)).tolist()]


def quotient(a: int, b: int) -> int:
    return math.trunc(Fraction(a, b))


INTEGER_OPERATIONS = {
    "add": lambda bits, a, b: a + b,
    "sub": lambda bits, a, b: a - b,
    "mul.lo": lambda bits, a, b: a * b,
    "mul.hi": lambda bits, a, b: a * b >> bits,
    "div": lambda bits, a, b: quotient(a, b),
    "rem": lambda bits, a, b: a - quotient(a, b) * b,
    "min": lambda bits, a, b: min(a, b),
    "max": lambda bits, a, b: max(a, b),
}


def assert_congruent(actual: np.ndarray, expected: list[int]) -> None:
    modulus = 256**actual.itemsize
    assert [value % modulus for value in actual.tolist()] == [value % modulus for value in expected]


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(kind):
    a, b, bits = integers(kind, 0), integers(kind, 1), int(kind[1:])
    b[b == 0] = 3
    for name, oracle in INTEGER_OPERATIONS.items():
        expected = [oracle(bits, x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        assert_congruent(execute(f"{name}.{kind} d, a, b", kind, a, b), expected)
    counts = np.resize(np.array([*range(70), 2**16, 2**31, 2**32 - 1], np.uint32), COUNT)
    pairs = list(zip(a.tolist(), np.minimum(counts, 99).tolist(), strict=True))
    assert_congruent(execute(f"shr.{kind} d, a, b", kind, a, counts), [x >> n for x, n in pairs])
    assert_congruent(execute(f"shl.b{bits} d, a, b", kind, a, counts), [x << n for x, n in pairs])


def signed(value: int, bits: int = 32) -> int:
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def permuted(a: int, b: int, c: int) -> int:
    source, nibbles = (b << 32 | a).to_bytes(8, "little"), [c >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes([source[n] if n < 8 else 255 * (source[n - 8] >> 7) for n in nibbles], "little")


@pytest.mark.parametrize(
    "code, oracle",
    [
        ("popc.b32 d, a", lambda a, b, c: bin(a).count("1")),
        ("clz.b32 d, a", lambda a, b, c: f"{a:032b}1".index("1")),
        ("brev.b32 d, a", lambda a, b, c: sum((a >> n & 1) << 31 - n for n in range(32))),
        ("bfind.u32 d, a", lambda a, b, c: math.floor(math.log2(a)) if a else -1),
        ("bfe.u32 d, a, 5, 9", lambda a, b, c: a // 32 % 512),
        ("bfe.s32 d, a, 5, 9", lambda a, b, c: signed(a // 32, 9)),
        ("bfe.s32 d, a, 28, 9", lambda a, b, c: signed(a) >> 28),
        ("bfe.s32 d, a, 3, 0", lambda a, b, c: 0),
        ("bfi.b32 d, a, b, 8, 12", lambda a, b, c: b & ~0xFFF00 | a % 4096 * 256),
        ("shf.l.wrap.b32 d, a, b, c", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 d, a, b, c", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("prmt.b32 d, a, b, c", permuted),
        (
            "dp4a.s32.u32 d, a, b, c",
            lambda a, b, c: c + sum(signed(a >> 8 * i, 8) * (b >> 8 * i & 255) for i in range(4)),
        ),
        (
            "dp2a.hi.u32.s32 d, a, b, c",
            lambda a, b, c: c + sum((a >> 16 * i & 65535) * signed(b >> 16 + 8 * i, 8) for i in range(2)),
        ),
        ("lop3.b32 d, a, b, c, 0xCA", lambda a, b, c: a & b | ~a & c),
        ("mad.hi.s32 d, a, b, c", lambda a, b, c: (signed(a) * signed(b) >> 32) + c),
        ("mul24.lo.s32 d, a, b", lambda a, b, c: signed(a, 24) * signed(b, 24)),
        ("add.sat.s32 d, a, b", lambda a, b, c: max(-(2**31), min(signed(a) + signed(b), 2**31 - 1))),
        ("add.cc.u32 d, a, b; addc.u32 d, c, 0", lambda a, b, c: c + (a + b >> 32)),
        ("sub.cc.u32 d, a, b; subc.u32 d, c, 0", lambda a, b, c: c - (a < b)),
        ("mad.lo.cc.u32 d, a, b, c; madc.hi.u32 d, a, b, 0", lambda a, b, c: a * b + c >> 32),
        ("cvt.s32.s8 d, a", lambda a, b, c: signed(a, 8)),
        ("cvt.sat.u8.s32 d, a", lambda a, b, c: max(0, min(signed(a), 255))),
        ("setp.lt.s32 p, a, b; selp.b32 d, a, c, p", lambda a, b, c: a if signed(a) < signed(b) else c),
        ("mov.b32 d, c; setp.hi.u32 p, a, b; @!p not.b32 d, a", lambda a, b, c: c if a > b else ~a),
        (
            ".reg .pred q; setp.lt.u32 p, a, b; setp.lt.and.u32 p|q, b, c, !p; selp.b32 d, 1, 0, p; @q mov.b32 d, 2",
            lambda a, b, c: (a >= b) * (1 if b < c else 2),
        ),
        ("set.ge.u32.s32 d, a, b", lambda a, b, c: -(signed(a) >= signed(b))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bit_manipulation(code, oracle):
    inputs = [integers("u32", seed) for seed in range(3)]
    assert_congruent(execute(code, "u32", *inputs), list(map(oracle, *(values.tolist() for values in inputs))))


@pytest.mark.parametrize(
    "kind, rounding", [*itertools.product(("f32", "f64"), ROUNDERS), ("f16", "rn"), ("bf16", "rn")]
)
def test_arithmetic_rounds_once(kind, rounding):
    inputs = [floats(kind, seed) for seed in range(3)]
    operations = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": lambda a, b, c: a * b + c}
    if kind in ("f32", "f64"):
        operations["div"] = operator.truediv
    for name, oracle in operations.items():
        some = inputs[: 3 if name == "fma" else 2]
        actual = execute(f"{name}.{rounding}.{kind} d, {', '.join('abc'[: len(some)])}", kind, *some)
        assert actual.astype(float).tolist() == [rounded(x, kind, rounding) for x in map(oracle, *map(exactly, some))]


@pytest.mark.parametrize("rounding", ROUNDERS)
@pytest.mark.parametrize(
    "result, kind",
    [("f16", "f32"), ("bf16", "f32"), ("f16", "f64"), ("bf16", "f64"), ("f32", "f64"), ("f32", "s32"), ("f32", "u64"),
     ("f64", "s64"), ("f16", "s32")],
)  # fmt: skip
def test_conversions_round_once(result, kind, rounding):
    values = floats(kind, 0, exponents=30) if kind in FLOATS else integers(kind, 0)
    if kind in FLOATS:  # Ties, and what rounding twice would take for a tie.
        values[:6] = [1 + 2.0**-bits + nudge for bits in (8, 11, 24) for nudge in (0, 2.0**-40)]
    actual = execute(f"cvt.{rounding}.{result}.{kind} d, a", result, values)
    assert actual.astype(float).tolist() == [rounded(value, result, rounding) for value in exactly(values)]


@pytest.mark.parametrize("rounding", ROUNDERS)
@pytest.mark.parametrize("result, kind, nan", [("s32", "f32", 0), ("u64", "f32", 2**63), ("s32", "f64", -(2**31))])
def test_conversions_to_integers_saturate(result, kind, nan, rounding):
    values, limits = floats(kind, 0, exponents=70), np.iinfo(dtype_of(result))
    values[:3] = 0.5, 1.5, -2.5
    expected = [max(limits.min, min(ROUNDERS[rounding](value), limits.max)) for value in exactly(values)]
    values[-2:], expected[-2:] = (np.nan, np.inf), (nan, limits.max)
    assert execute(f"cvt.{rounding}i.{result}.{kind} d, a", result, values).tolist() == expected


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_packed_halves(kind):
    high, low, dtype = floats("f32", 0), floats("f32", 1), dtype_of(kind)
    pairs = execute(f"cvt.rn.{kind}x2.f32 d, a, b", "u32", high, low)
    halves = np.column_stack((low, high)).astype(dtype).ravel()
    np.testing.assert_array_equal(pairs.view(np.uint16), halves.view(np.uint16))
    rectified = execute(f"cvt.rn.relu.{kind}x2.f32 d, a, b", "u32", high, low)
    np.testing.assert_array_equal(rectified.view(dtype).astype(float), halves.astype(float).clip(0))
    squares = execute(f"mul.{kind}x2 d, a, a", "u32", pairs)
    np.testing.assert_array_equal(squares.view(np.uint16), (halves * halves).view(np.uint16))


def test_narrow_conversions():
    values = np.array([1 + 2**-11, 1e6, -1e6, 0.3], "f")
    assert execute("cvt.rna.tf32.f32 d, a", "f32", values)[0] == 1 + 2**-10
    packed = execute("cvt.rn.satfinite.e4m3x2.f32 d, a, a", "u16", values)
    assert packed.view(ml_dtypes.float8_e4m3fn)[::2].astype(float).tolist() == [1, 448, -448, 0.3125]
    assert execute("cvt.rn.f16x2.e4m3x2 d, a", "u32", packed).view("e")[::2].tolist() == [1, 448, -448, 0.3125]


def test_nan_zero_and_subnormals():
    a, b = np.array([np.nan, 1, -0.0, 1e-40], "f"), np.array([2, np.nan, 0, 1e-40], "f")
    expectations = {
        "min.f32 d, a, b": [2, 1, -0.0, 1e-40],
        "max.NaN.f32 d, a, b": [np.nan, np.nan, 0, 1e-40],
        "add.ftz.f32 d, a, b": [np.nan, np.nan, 0, 0],
        "add.sat.f32 d, a, 0f3F000000": [0, 1, 0.5, 0.5],
        "cvt.ftz.f32.f32 d, a": [np.nan, 1, -0.0, 0],
        "rcp.rz.f32 d, b": [0.5, np.nan, np.inf, np.finfo("f").max],
        "testp.subnormal.f32 p, a; selp.f32 d, 1.0, 0.0, p": [0, 0, 0, 1],
        "testp.normal.f32 p, a; selp.f32 d, 1.0, 0.0, p": [0, 1, 1, 0],
        "set.ne.f32.f32 d, a, b": [0, 0, 0, 0],
        "set.neu.f32.f32 d, a, b": [1, 1, 0, 0],
    }
    for code, expected in expectations.items():
        assert repr(execute(code, "f32", a, b)) == repr(np.array(expected, "f")), code


MATH = {
    **{name: getattr(np, name) for name in ("exp", "log", "sin", "tan", "tanh", "arctan", "cbrt", "sqrt", "floor")},
    "erf": np.vectorize(math.erf),
    "power": lambda x: x**2.5,
    "fmod": lambda x: np.fmod(x, 3),
}


@pytest.mark.parametrize(
    "name, kind", [*itertools.product(MATH, ("f32", "f64")), ("exp", "f16"), ("exp", "bf16"), ("sqrt", "f16")]
)
@pytest.mark.parametrize("arch", ARCHS)
def test_cuda_math_is_within_four_units_in_the_last_place(name, kind, arch):
    dtype = dtype_of(kind)
    with np.errstate(all="ignore"):
        x = np.concatenate([floats(kind, 0, 4), floats(kind, 1, 60), np.array([0, np.inf, -np.inf, np.nan] * 8, dtype)])
        expected = MATH[name](x.astype(float)).astype(dtype).astype(float)
    out, limits = np.zeros_like(x), ml_dtypes.finfo(dtype)
    kernels_of("math.cu", arch).launch(f"{name}_{dtype.name}", x, out, grid=len(x) // 32)
    np.testing.assert_allclose(out.astype(float), expected, 4 * float(limits.eps), 2 * float(limits.smallest_subnormal))


NARROW = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16")
CONVERSIONS = [
    *itertools.product(NARROW, ("float32", "float64", "int32", "int64")),
    *(("float8_e4m3fn", "float16"), ("float8_e5m2", "bfloat16"), ("float16", "bfloat16")),
]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("types", CONVERSIONS, ids="-".join)
def test_cudas_conversions(types, arch):
    for source, result in (types, types[::-1]):
        values = floats("f32", 0, exponents=10).clip(-400, 400).astype(source)
        out = np.zeros(COUNT, result)
        kernels_of("math.cu", arch).launch(f"{source}_to_{result}", values, out, block=COUNT)
        np.testing.assert_array_equal(out.astype(float), values.astype(float).astype(result).astype(float))
