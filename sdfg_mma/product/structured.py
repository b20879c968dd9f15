"""The library nodes for products with a triangular or a symmetric matrix, which DaCe lacks."""

from typing import Any, ClassVar

import dace
import dace.library
import sympy
from dace import properties

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import exact
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.saved_node import SavedByPublicName

_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_TRANSPOSITIONS = {"n": "N", "t": "T", "c": "C", "false": "N", "true": "T"}


@properties.make_properties
class StructuredProduct(SavedByPublicName):
    """_c = alpha * _a @ _b + beta * _c, or with _b @ _a on the right side. Only one triangle of _a is read."""

    default_implementation = "pure"

    lower = properties.Property(dtype=bool, default=True, desc="Whether the lower triangle is the stored one")
    side = properties.Property(dtype=str, default="left", desc='Where _a stands: "left" or "right"')
    alpha = properties.SymbolicProperty(default=1, desc="The factor of the product")
    beta = properties.SymbolicProperty(default=0, desc="The factor of what _c held; with 0, that is not read")

    def __init__(self, name: str, *, lower: bool = True, side: str = "left", alpha: Any = 1, beta: Any = 0) -> None:
        alpha, beta = _factor(name, "alpha", alpha), _factor(name, "beta", beta)
        super().__init__(name, inputs=dict.fromkeys(["_a", "_b", "_c"][: 2 + (beta != 0)]), outputs={"_c": None})
        self.lower, self.side = _flag(name, "lower", lower), _choice(name, "side", side, _SIDES)
        self.alpha, self.beta = alpha, beta

    @property
    def is_left(self) -> bool:
        return bool(self.side == "left")

    @property
    def factors(self) -> tuple[str, str]:
        """Their connectors, from left to right."""
        return ("_a", "_b") if self.is_left else ("_b", "_a")

    @property
    def transposes(self) -> bool:
        return False

    @property
    def conjugates(self) -> bool:
        return False

    @property
    def triangle(self) -> Triangle:
        """Of the matrix that is multiplied, so after any transposition."""
        raise NotImplementedError

    @property
    def words(self) -> tuple[str, str, str]:
        """The indices of the factors and of the result."""
        order = -1 if self.transposes else 1
        return ("mk"[::order], "kn", "mn") if self.is_left else ("mk", "kn"[::order], "mn")


@dace.library.node
class Trmm(StructuredProduct):
    """The other triangle of _a is zero."""

    implementations: ClassVar[dict[str, type]] = {}

    trans = properties.Property(dtype=str, default="N", desc='"N", "T" for the transpose, or "C" for its conjugate')
    unit_diagonal = properties.Property(dtype=bool, default=False, desc="Whether the diagonal is taken to be 1")

    def __init__(self, name: str, *, trans: str | bool = "N", unit_diagonal: bool = False, **common: Any) -> None:
        super().__init__(name, **common)
        self.trans = _choice(name, "trans", trans, _TRANSPOSITIONS)
        self.unit_diagonal = _flag(name, "unit_diagonal", unit_diagonal)

    @property
    def transposes(self) -> bool:
        return bool(self.trans != "N")

    @property
    def conjugates(self) -> bool:
        return bool(self.trans == "C")

    @property
    def triangle(self) -> Triangle:
        return Triangle(self.lower != self.transposes, unit_diagonal=self.unit_diagonal)


@dace.library.node
class Symm(StructuredProduct):
    """The other triangle of _a is the stored one's mirror image."""

    implementations: ClassVar[dict[str, type]] = {}

    hermitian = properties.Property(dtype=bool, default=False, desc="Whether the image is conjugated, too")

    def __init__(self, name: str, *, hermitian: bool = False, **common: Any) -> None:
        super().__init__(name, **common)
        self.hermitian = _flag(name, "hermitian", hermitian)

    @property
    def triangle(self) -> Triangle:
        return Triangle(self.lower, mirrored=True, hermitian=self.hermitian)


@dace.library.node
class Symv(Symm):
    """As Symm, but _b and _c are vectors."""

    implementations: ClassVar[dict[str, type]] = {}

    @property
    def words(self) -> tuple[str, str, str]:
        return ("mk", "k", "m") if self.is_left else ("k", "kn", "n")


@dace.library.node
class Syrk(StructuredProduct):
    """One triangle of _c = alpha * _a @ _b.T + beta * _c, or with _a.T @ _b. _a and _b are one matrix.

    The other triangle keeps its values, so _c is an input whatever beta is.
    """

    implementations: ClassVar[dict[str, type]] = {}

    trans = properties.Property(dtype=str, default="N", desc='"N", "T" to transpose the left factor, or "C"')
    hermitian = properties.Property(dtype=bool, default=False, desc="Whether the transposed factor is conjugated")

    def __init__(self, name: str, *, trans: str | bool = "N", hermitian: bool = False, **common: Any) -> None:
        super().__init__(name, **common)
        self.add_in_connector("_c", force=True)
        self.trans = _choice(name, "trans", trans, _TRANSPOSITIONS)
        self.hermitian = _flag(name, "hermitian", hermitian) or self.trans == "C"

    @property
    def transposes(self) -> bool:
        return bool(self.trans != "N")

    @property
    def conjugated(self) -> tuple[bool, bool]:
        return self.hermitian and self.transposes, self.hermitian and not self.transposes

    @property
    def triangle(self) -> Triangle:
        """Of the result."""
        return Triangle(self.lower, hermitian=self.hermitian)

    @property
    def words(self) -> tuple[str, str, str]:
        return ("km", "kn", "mn") if self.transposes else ("mk", "nk", "mn")


def _flag(node: str, name: str, value: Any) -> bool:
    if isinstance(value, str) or value not in (True, False, sympy.true, sympy.false):
        raise MmaError(f"{node}: {name} is {value!r}; pass a constant True or False.")
    return bool(value)


def _choice(node: str, name: str, value: Any, spellings: dict[str, str]) -> str:
    if str(value).lower() not in spellings:
        raise MmaError(f"{node}: {name} is {value!r}; use {' or '.join(map(repr, dict.fromkeys(spellings.values())))}.")
    return spellings[str(value).lower()]


def _factor(node: str, name: str, value: Any) -> sympy.Expr:
    try:
        factor = exact(value) if isinstance(value, str | sympy.Basic) else sympy.sympify(value, strict=True)
    except (sympy.SympifyError, SyntaxError, TypeError):
        factor = None
    if not isinstance(factor, sympy.Expr):
        raise MmaError(f"{node}: {name} is {value!r}; pass a number or a symbol.")
    return sympy.S.Zero if factor.is_zero else factor
