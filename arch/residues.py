"""Moduli that fit int8, by which products of integers of 58 bits are exact (Ozaki scheme II)."""

import functools
import math
from dataclasses import dataclass

_LEAST_BITS = 117  # of their product, with which ordinary data errs less than in float64


@dataclass(frozen=True)
class ResidueSystem:
    """Each plane is a modulus and a root, and holds real + root * imaginary.

    A root's square is -1, so that planes multiply as complex numbers do. For real numbers it is 0.
    """

    planes: tuple[tuple[int, int], ...]

    @property
    def is_complex(self) -> bool:
        return bool(self.planes[0][1])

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
def residue_system(*, is_complex: bool) -> ResidueSystem:
    """From 256 down, each modulus that is coprime to those before it, until there are enough."""
    roots = {modulus: [0] for modulus in range(256, 1, -1)}
    if is_complex:
        roots = {n: [s for s in range(n) if (s * s + 1) % n == 0][:1] for n in range(255, 2, -2)}
    moduli: list[int] = []
    for modulus in filter(roots.get, roots):
        if math.prod(moduli) < 2**_LEAST_BITS and math.gcd(modulus, math.prod(moduli)) == 1:
            moduli.append(modulus)
    signs = (1, -1) if is_complex else (1,)
    return ResidueSystem(tuple((n, sign * roots[n][0] % n) for n in moduli for sign in signs))
