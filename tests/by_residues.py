"""Products by residues, and exact results to hold them to."""

import functools
from fractions import Fraction

import dace
import numpy as np
from counting import executed

import sdfg_mma

M, N, K = map(dace.symbol, "MNK")
f32, c64, f64, c128 = dace.float32, dace.complex64, dace.float64, dace.complex128
INT8, NATIVE = r"(wgmma.mma_async|mma.sync).*s8\.s8", r"(wgmma.mma_async|mma.sync).*(f64|bf16)"
ALWAYS = {"float32_method": "int8", "float64_method": "int8"}


def product_of(dtype):
    @dace.program
    def product(A: dtype[M, K], B: dtype[K, N]):
        return A @ B

    return product


@functools.cache
def compiled(dtype=f64, method="int8", *, small=False, **options):
    """A small one has 6 x 7 results, so that its tiles are narrow and quick to emulate."""
    options |= {"symbols": {"M": 6, "N": 7}} if small else {}
    options |= dict.fromkeys(ALWAYS, method)
    return sdfg_mma.compile(product_of(dtype), "sm_90", "emulator", **options)


def draw(*shapes, dtype=f64):
    rng, unit = np.random.default_rng(0), 1j if dtype in (c64, c128) else 0
    return [(rng.standard_normal(shape) + unit * rng.standard_normal(shape)).astype(dtype.type) for shape in shapes]


def as_fractions(array):
    """Its real part and its imaginary one."""
    return [np.vectorize(lambda x: Fraction(float(x)), otypes=[object])(part) for part in (array.real, array.imag)]


def squared_errors(found, a, b):
    (p, q), (r, s), (real, imaginary) = map(as_fractions, (a, b, found))
    return (p @ r - q @ s - real) ** 2 + (p @ s + q @ r - imaginary) ** 2


def check_bound(found, a, b, terms=None):
    """The classical one."""
    (a_sizes, _), (b_sizes, _) = (as_fractions(abs(one.astype(complex))) for one in (a, b))
    roundoff = Fraction(float(np.finfo(found.dtype).eps)) / 2
    assert (squared_errors(found, a, b) <= ((terms or len(b)) * roundoff * (a_sizes @ b_sizes)) ** 2).all()


def only_residues(run):
    return executed(run, INT8) > 0 == executed(run, NATIVE)
