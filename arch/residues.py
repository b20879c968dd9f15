"""Moduli that fit int8, by which products of long integers are exact (Ozaki scheme II)."""

import functools
import math
from dataclasses import dataclass

import dace

from sdfg_mma.arch.types import component_type, is_complex, significant_bits

RESIDUE_TYPES = dace.float32, dace.complex64, dace.float64, dace.complex128
_SPARE_BITS = 7  # of the moduli's product, with which ordinary data errs less than in a sum of floats
# Beyond these sums of squares, or their inverses, a scale or a result might leave the range of the type.
_MOST_SQUARES = {dace.float32: 2.0**100, dace.float64: 2.0**900}


@dataclass(frozen=True)
class ResidueSystem:
    """Each plane is a modulus and a root, and holds real + root * imaginary.

    A root's square is -1, so that planes multiply as complex numbers do. For real numbers it is 0.
    """

    dtype: dace.typeclass  # of the sums
    planes: tuple[tuple[int, int], ...]

    @property
    def is_complex(self) -> bool:
        return is_complex(self.dtype)

    @property
    def real_type(self) -> dace.typeclass:
        return component_type(self.dtype)

    @property
    def unit_roundoff(self) -> float:
        return 2.0 ** -significant_bits(self.real_type)

    @property
    def most_squares(self) -> float:
        return _MOST_SQUARES[self.real_type]

    @property
    def limbs(self) -> int:
        """Of 32 bits, in a sum."""
        return -(-self.product.bit_length() // 32)

    @property
    def product(self) -> int:
        return math.prod({modulus for modulus, _ in self.planes})

    @property
    def norm_limit(self) -> float:
        """Lines with a 2-norm up to this have sums under half the product, with room for the roundings."""
        return math.sqrt(self.product / 2) * (1 - 2**-10)

    def weights(self, component: int) -> list[int]:
        """Times the planes, these add up to the real or the imaginary part, modulo the product."""
        weights = []
        for modulus, root in self.planes:
            others = self.product // modulus
            divisor = 2 * (root if component else 1) if root else 1
            weights.append(others * pow(others * divisor, -1, modulus))
        return weights


@functools.cache
def residue_system(dtype: dace.typeclass) -> ResidueSystem:
    """From 256 down, each modulus that is coprime to those before it, until there are enough."""
    roots = {modulus: [0] for modulus in range(256, 1, -1)}
    if is_complex(dtype):
        roots = {n: [s for s in range(n) if (s * s + 1) % n == 0][:1] for n in range(255, 2, -2)}
    enough = 2 ** (2 * significant_bits(dtype) + _SPARE_BITS)
    moduli: list[int] = []
    for modulus in filter(roots.get, roots):
        if math.prod(moduli) < enough and math.gcd(modulus, math.prod(moduli)) == 1:
            moduli.append(modulus)
    signs = (1, -1) if is_complex(dtype) else (1,)
    return ResidueSystem(dtype, tuple((n, sign * roots[n][0] % n) for n in moduli for sign in signs))
