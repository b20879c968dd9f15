"""The structured products in plain Python, where NumPy computes them. In a dace.program each becomes a node."""

from typing import Any

import numpy as np

from sdfg_mma.arch.types import as_dtype, common_type
from sdfg_mma.errors import MmaError
from sdfg_mma.product.product import NOT_SQUARE, Requirement, open_requirements
from sdfg_mma.product.structured import StructuredProduct, Symm, Symv, Syrk, Trmm


def trmm(
    A: Any,
    B: Any,
    C: Any,
    *,
    lower: bool,
    side: str = "left",
    trans: str | bool = "N",
    unit_diagonal: bool = False,
    alpha: Any = 1,
    beta: Any = 0,
) -> None:
    """C = alpha * op(A) @ B + beta * C for a triangular A, or B @ op(A) on the right side. C may be B.

    op(A) is A, its transpose or its conjugate transpose, as `trans` is "N", "T" or "C".
    """
    flags: dict[str, Any] = {"lower": lower, "side": side, "trans": trans, "unit_diagonal": unit_diagonal}
    _compute(Trmm("trmm", **flags), A, B, C, alpha, beta)


def symm(
    A: Any, B: Any, C: Any, *, lower: bool, side: str = "left", hermitian: bool = False, alpha: Any = 1, beta: Any = 0
) -> None:
    """C = alpha * A @ B + beta * C for a symmetric or Hermitian A, or B @ A on the right side."""
    _compute(Symm("symm", lower=lower, side=side, hermitian=hermitian), A, B, C, alpha, beta)


def symv(A: Any, x: Any, y: Any, *, lower: bool, hermitian: bool = False, alpha: Any = 1, beta: Any = 0) -> None:
    """y = alpha * A @ x + beta * y for a symmetric or Hermitian A."""
    _compute(Symv("symv", lower=lower, hermitian=hermitian), A, x, y, alpha, beta)


def syrk(
    A: Any, C: Any, *, lower: bool, trans: str | bool = "N", hermitian: bool = False, alpha: Any = 1, beta: Any = 0
) -> None:
    """One triangle of C = alpha * A @ A.T + beta * C, or with A.T @ A if `trans` is "T". The other is left alone.

    With `hermitian`, or with "C" for `trans`, the transpose is conjugated: that is herk.
    """
    node = Syrk("syrk", lower=lower, trans=trans, hermitian=hermitian)
    _check_arrays(node, A, C)
    check_shapes(node, A.shape, A.shape, C.shape)
    sums = common_type(as_dtype(A.dtype)).type
    left = (A.conj().T if node.conjugated[0] else A.T if node.transposes else A).astype(sums)
    product = left @ (left.conj().T if node.hermitian else left.T)
    if node.hermitian:
        np.fill_diagonal(product, product.diagonal().real)
    half = (np.tril_indices if node.lower else np.triu_indices)(len(C))
    C[half] = alpha * product[half] + (beta * C[half].astype(np.result_type(sums, C.dtype)) if beta != 0 else 0)


def check_shapes(node: StructuredProduct, a: tuple, b: tuple, c: tuple) -> None:
    if isinstance(node, Syrk):
        if (len(a), len(c)) != (2, 2):
            raise MmaError(f"{node.label}: the shapes are {a} and {c}; pass two matrices.")
        complaint = "the result is not square, with the product's side; make it so"
        open_requirements(node.label, [Requirement(a[node.transposes], side, complaint) for side in c])
        return
    rank = len(node.words[2])
    if (len(a), len(b), len(c)) != (2, rank, rank):
        others = "matrices" if rank == 2 else "vectors"
        raise MmaError(f"{node.label}: the shapes are {a}, {b} and {c}; pass a square matrix and two {others}.")
    pairs = [
        (a[0], a[1], NOT_SQUARE),
        (a[0], b[0 if node.is_left else -1], "the factors' sides differ; make them equal"),
    ]
    pairs += [
        (*sizes, "the result differs in shape from the other factor; make them equal")
        for sizes in zip(b, c, strict=True)
    ]
    open_requirements(node.label, [Requirement(*pair) for pair in pairs])


def _check_arrays(node: StructuredProduct, *operands: Any) -> None:
    if not all(isinstance(operand, np.ndarray) for operand in operands):
        raise MmaError(
            f"{node.label} takes NumPy arrays here: for others, call it in a dace.program, and compile that."
        )


def _compute(node: StructuredProduct, a: Any, b: Any, c: Any, alpha: Any, beta: Any) -> None:
    _check_arrays(node, a, b, c)
    if b.ndim == c.ndim == 1 and not isinstance(node, Symv):  # as in a dace.program
        b, c = (np.expand_dims(vector, int(node.is_left)) for vector in (b, c))
    check_shapes(node, a.shape, b.shape, c.shape)
    sums, triangle = common_type(as_dtype(a.dtype), as_dtype(b.dtype)).type, node.triangle
    a = (a.T if node.transposes else a).astype(sums)
    strict = np.tril(a, -1) if triangle.lower else np.triu(a, 1)
    whole = strict + (strict.conj().T if triangle.hermitian else strict.T) if triangle.mirrored else strict
    np.fill_diagonal(whole, 1 if triangle.unit_diagonal else a.diagonal().real if triangle.hermitian else a.diagonal())
    whole = whole.conj() if node.conjugates else whole
    product = whole @ b.astype(sums) if node.is_left else b.astype(sums) @ whole
    c[...] = alpha * product + (beta * c.astype(np.result_type(sums, c.dtype)) if beta != 0 else 0)
