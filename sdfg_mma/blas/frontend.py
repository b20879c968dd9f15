"""Teaching DaCe's Python frontend to turn a call of a structured product into its library node."""

import inspect
from collections.abc import Callable
from typing import Any

import dace
from dace import data
from dace.frontend.common import op_repository
from dace.frontend.python.common import StringLiteral

from sdfg_mma.arch.types import common_type
from sdfg_mma.blas import functions
from sdfg_mma.errors import MmaError
from sdfg_mma.product.structured import StructuredProduct, Symm, Symv, Syrk, Trmm


def _register(function: Callable[..., None], kind: type[StructuredProduct]) -> None:
    name = function.__name__

    def add_node(visitor: Any, sdfg: dace.SDFG, state: dace.SDFGState, *arguments: Any, **named: Any) -> list[str]:
        try:
            given = inspect.signature(function).bind(*arguments, **named).arguments
        except TypeError as error:
            raise MmaError(f"{name}: {error}; see its signature.") from None
        operands = [given.pop(key) for key in list(given)[: 2 if kind is Syrk else 3]]
        a, b, c = operands[0], *operands[-2:]
        if not all(isinstance(one, str) and isinstance(sdfg.arrays.get(one), data.Array) for one in operands):
            raise MmaError(
                f"{name}: an operand is no array; pass arrays. DaCe takes a slice of one element for a number."
            )
        _check_is_no_copy(visitor, sdfg, name, c)
        for factor in sorted(given.keys() & {"alpha", "beta"}):
            given[factor] = _as_symbol(visitor, sdfg, name, given[factor])
        given |= {key: str(one) for key, one in given.items() if isinstance(one, StringLiteral)}
        node = kind(name, **given)
        seen_as = {one: _unsqueezed(sdfg, node, one) for one in (b, c)}
        functions.check_shapes(node, *(sdfg.arrays[one].shape for one in (a, seen_as[b], seen_as[c])))
        _connect(visitor.last_block, node, [(a, a), (b, seen_as[b]), (c, seen_as[c])])
        return []

    for module in ("sdfg_mma", "sdfg_mma.blas", functions.__name__):
        op_repository.replaces(f"{module}.{name}")(add_node)


def _check_is_no_copy(visitor: Any, sdfg: dace.SDFG, name: str, result: str) -> None:
    """NumPy would write through `C.T`, of which DaCe makes a temporary that nothing reads."""
    while result in visitor.views:
        result = visitor.views[result][0]
    if sdfg.arrays[result].transient and result not in visitor.variables.values():
        raise MmaError(
            f"{name}: DaCe makes a copy of its result, as it does of C.T, so that would be lost; "
            "pass an array or a slice, and transpose with side= and trans=."
        )


def _unsqueezed(sdfg: dace.SDFG, node: StructuredProduct, name: str) -> str:
    """DaCe makes a vector of a slice that is one column wide or one row high."""
    desc, order = sdfg.arrays[name], 1 if node.is_left else -1
    if len(desc.shape) != 1 or isinstance(node, Symv | Syrk):
        return name
    shape, strides = (*desc.shape, 1)[::order], (*desc.strides, 1)[::order]
    return str(sdfg.add_view(f"{name}_matrix", shape, desc.dtype, desc.storage, strides=strides, find_new_name=True)[0])


def _connect(state: dace.SDFGState, node: StructuredProduct, operands: list[tuple[str, str]]) -> None:
    """Each operand is a container, and the same or the view through which the node sees it."""
    whole = state.sdfg.make_array_memlet
    for connector, (name, seen_as) in zip(node.in_connectors, operands, strict=False):
        state.add_edge(access := state.add_read(seen_as), None, node, connector, whole(seen_as))
        if seen_as != name:
            state.add_edge(state.add_read(name), None, access, "views", whole(name))
    name, seen_as = operands[-1]
    state.add_edge(node, "_c", access := state.add_write(seen_as), None, whole(seen_as)).data.dynamic = isinstance(
        node, Syrk
    )
    if seen_as != name:
        state.add_edge(access, "views", state.add_write(name), None, whole(name))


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


_register(functions.trmm, Trmm)
_register(functions.symm, Symm)
_register(functions.symv, Symv)
_register(functions.syrk, Syrk)
