"""The real products that make up a product of split or complex values."""

import itertools
from typing import NamedTuple

Flags = tuple[bool, bool]  # one for A and one for B
_LAST_ORDER = 2  # smaller products are below float32's rounding


class Term(NamedTuple):
    """One plane of A times one of B. An operand's planes are the terms of its real part, then those of the other."""

    a: int
    b: int
    order: int  # 0 for the leading terms; each further one is 256 times smaller
    imaginary: Flags

    @property
    def component(self) -> int:
        """0 if it adds to the real part of a sum, and 1 if to the imaginary one."""
        return sum(self.imaginary) % 2

    def is_negated(self, conjugated: Flags) -> bool:
        flips = [own and flag for own, flag in zip(self.imaginary, conjugated, strict=True)]
        return sum([*flips, all(self.imaginary)]) % 2 == 1


def terms_of(planes: tuple[int, int], components: int) -> list[Term]:
    """The smallest first."""
    terms = []
    for a, b in itertools.product(*map(range, planes)):
        (a_component, a_order), (b_component, b_order) = (
            divmod(a, planes[0] // components),
            divmod(b, planes[1] // components),
        )
        terms.append(Term(a, b, a_order + b_order, (bool(a_component), bool(b_component))))
    return sorted((term for term in terms if term.order <= _LAST_ORDER), key=lambda term: term.order, reverse=True)
