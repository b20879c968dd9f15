"""`trmm`, `symm` and `symv`. In a dace.program each becomes a library node; in plain Python, NumPy computes it."""

import inspect
from collections.abc import Callable
from typing import Any

import dace
import numpy as np
from dace import data
from dace.frontend.common import op_repository
from dace.frontend.python.common import StringLiteral

from sdfg_mma.arch.types import as_dtype, common_type
from sdfg_mma.errors import MmaError
from sdfg_mma.product.product import NOT_SQUARE, Requirement, open_requirements
from sdfg_mma.product.structured import StructuredProduct, Symm, Symv, Trmm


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


def _check_shapes(node: StructuredProduct, a: tuple, b: tuple, c: tuple) -> None:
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


def _compute(node: StructuredProduct, a: Any, b: Any, c: Any, alpha: Any, beta: Any) -> None:
    if not all(isinstance(operand, np.ndarray) for operand in (a, b, c)):
        raise MmaError(
            f"{node.label} takes NumPy arrays here: for others, call it in a dace.program, and compile that."
        )
    _check_shapes(node, a.shape, b.shape, c.shape)
    sums, triangle = common_type(as_dtype(a.dtype), as_dtype(b.dtype)).type, node.triangle
    a = (a.T if node.transposes else a).astype(sums)
    strict = np.tril(a, -1) if triangle.lower else np.triu(a, 1)
    whole = strict + (strict.conj().T if triangle.hermitian else strict.T) if triangle.mirrored else strict
    np.fill_diagonal(whole, 1 if triangle.unit_diagonal else a.diagonal().real if triangle.hermitian else a.diagonal())
    whole = whole.conj() if node.conjugates else whole
    product = whole @ b.astype(sums) if node.is_left else b.astype(sums) @ whole
    c[...] = alpha * product + (beta * c.astype(np.result_type(sums, c.dtype)) if beta != 0 else 0)


def _register(function: Callable[..., None], kind: type[StructuredProduct]) -> None:
    name = function.__name__

    def add_node(visitor: Any, sdfg: dace.SDFG, state: dace.SDFGState, *arguments: Any, **named: Any) -> list[str]:
        try:
            given = inspect.signature(function).bind(*arguments, **named).arguments
        except TypeError as error:
            raise MmaError(f"{name}: {error}; see its signature.") from None
        a, b, c = operands = [given.pop(key) for key in list(given)[:3]]
        if not all(isinstance(one, str) and isinstance(sdfg.arrays.get(one), data.Array) for one in operands):
            raise MmaError(f"{name}: an operand is no array; pass three.")
        for factor in sorted(given.keys() & {"alpha", "beta"}):
            given[factor] = _as_symbol(visitor, sdfg, name, given[factor])
        given |= {key: str(one) for key, one in given.items() if isinstance(one, StringLiteral)}
        node = kind(name, **given)
        _check_shapes(node, *(sdfg.arrays[one].shape for one in operands))

        state = visitor.last_block
        for connector, operand in zip(node.in_connectors, (a, b, c), strict=False):
            state.add_edge(state.add_read(operand), None, node, connector, sdfg.make_array_memlet(operand))
        state.add_edge(node, "_c", state.add_write(c), None, sdfg.make_array_memlet(c))
        return []

    for spelling in (f"sdfg_mma.{name}", f"sdfg_mma.blas.{name}", f"{__name__}.{name}"):
        op_repository.replaces(spelling)(add_node)


def _as_symbol(visitor: Any, sdfg: dace.SDFG, name: str, factor: Any) -> Any:
    """A factor that is data is read into a symbol, before the node's state."""
    if not (isinstance(factor, str) and factor in sdfg.arrays):
        return factor
    desc = sdfg.arrays[factor]
    if desc.total_size != 1:
        raise MmaError(f"{name}: the factor {factor} is an array; pass one number.")
    symbol = sdfg.add_symbol(f"{name}_factor", common_type(desc.dtype), find_new_name=True)
    before, after = visitor.last_block, visitor._add_state(name)
    (edge,) = before.parent_graph.edges_between(before, after)
    element = f"[{', '.join('0' * len(desc.shape))}]" if isinstance(desc, data.Array) else ""
    edge.data.assignments[symbol] = factor + element
    return dace.symbol(symbol, sdfg.symbols[symbol])


_register(trmm, Trmm)
_register(symm, Symm)
_register(symv, Symv)
