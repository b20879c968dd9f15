"""Reading what reduces as a program with a reduction in it: DaCe's Reduce, a dot product, and a map's `+=`."""

import dataclasses
import string

import dace
import numpy as np
import sympy
from dace import nodes
from dace.frontend.operations import detect_reduction_type
from dace.libraries.standard import Reduce

from sdfg_mma.arch.types import common_type, is_complex
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.statements import MapStatement
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.writer import ProgramWriter

_Type = dace.ReductionType
_KINDS = {_Type.Sum: "sum", _Type.Product: "prod", _Type.Max: "max", _Type.Min: "min"}
_LOGICAL_KINDS = {_Type.Logical_Or: "max", _Type.Logical_And: "min"}


def kind_of(wcr: str, dtype: dace.typeclass) -> str:
    """Of the reduction that a conflict resolution amounts to."""
    kind = (_KINDS | _LOGICAL_KINDS if dtype == dace.bool_ else _KINDS).get(detect_reduction_type(wcr))
    if kind is None or (is_complex(dtype) and kind in ("max", "min")):
        raise Unfusable(f"it combines values by `{wcr}`")
    return kind


def read_reduce(scope: Scope, node: Reduce) -> MapStatement:
    edges = [edge for edge in (*scope.state.in_edges(node), *scope.state.out_edges(node)) if edge.data.data]
    if len(edges) != 2 or edges[1].data.wcr or node.implementation is not None:
        raise Unfusable("it adds to its result, or has an implementation of its own")
    source, target = map(scope.tensor_on, edges)
    letters = [None if n == 1 else letter for n, letter in zip(source.lengths, string.ascii_letters, strict=False)]
    source = dataclasses.replace(source, indices=tuple(letters))
    kept = [one for axis, one in enumerate(letters) if one and node.axes is not None and axis not in node.axes]
    lengths = [length for length in target.lengths if length != 1]
    if len(lengths) != len(kept) or not all(map(provably_equal, lengths, map(source.extent, kept))):
        raise Unfusable("its result has another shape than its axes leave")
    names = iter(kept)
    target = dataclasses.replace(target, indices=tuple(None if n == 1 else next(names) for n in target.lengths))
    source, target = (scope.past_views(tensor, reshapes=True) for tensor in (source, target))

    kind, writer = kind_of(node.wcr, target.dtype), ProgramWriter()
    value = writer.load(source)
    if target.dtype == dace.bool_:
        value = writer.as_type(value, dace.bool_)
    value = writer.reduce(kind, value, target.dtype, [mode.index for mode in source.by_stride], kept)
    if node.identity is None:
        value = writer.combine(kind, writer.load(scope.read_again(target)), value, target.dtype)
    elif not _is_neutral(node.identity, kind, target.dtype):
        value = writer.combine(kind, _constant(writer, node.identity, target.dtype), value, target.dtype)
    writer.stores.append((writer.as_type(value, target.dtype), target))
    extents = {index: source.extent(index) for index in source.own_indices}
    return MapStatement(label=kind, nodes=[node], program=writer.program, extents=extents)


def _is_neutral(identity: object, kind: str, dtype: dace.typeclass) -> bool:
    """DaCe starts a maximum from the lowest finite value, where NumPy would give -inf."""
    if kind in ("sum", "prod"):
        return identity == (kind == "prod")
    if dtype == dace.bool_:
        return identity == (kind == "min")
    end = dace.dtypes.min_value(dtype) if kind == "max" else dace.dtypes.max_value(dtype)
    return identity in (end, -np.inf if kind == "max" else np.inf)


def _constant(writer: ProgramWriter, number: object, dtype: dace.typeclass) -> int:
    if not isinstance(number, int | float | np.integer | np.floating) or not np.isfinite(number):
        raise Unfusable(f"it starts from {number}")
    return writer.compute("initial", f"dace.{dtype.to_string()}({number})", dtype)


def with_sums_spelled_out(statement: MapStatement, scope: Scope) -> MapStatement:
    """Each store that adds to its target reads that first. Only right where nothing else adds to it meanwhile."""
    if not statement.sums:
        return statement
    writer, full = ProgramWriter(statement.program), (one for one in statement.sources if not one.is_table)
    largest = max(full, key=lambda one: len(one.own_indices), default=None)
    in_memory = [mode.index for mode in largest.by_stride] if largest else []
    order = [index for index in statement.extents if index not in in_memory] + in_memory
    for place, kind in statement.sums.items():
        value, target = writer.stores[place]
        if target.affine:
            raise Unfusable(f"its iterations may add to one element of {target.name}")
        value = writer.reduce(kind, value, target.dtype, order, target.own_indices)
        writer.stores[place] = writer.combine(kind, writer.load(scope.read_again(target)), value, target.dtype), target
    return dataclasses.replace(statement, program=writer.program, sums={})


def as_reduction(node: nodes.Node, work: Contraction, sums: dace.typeclass) -> MapStatement | None:
    """None unless it is nothing but the dot product of two vectors."""
    is_plain = (work.alpha, *work.scales) == (1, 1, 1) and not (work.addend or work.epilogue or any(work.triangles))
    if not is_plain or work.y.own_indices or len(work.a.own_indices) != 1 or work.a.own_indices != work.b.own_indices:
        return None
    (index,) = work.a.own_indices
    if not provably_equal(work.a.extent(index), work.b.extent(index)) or work.y.dtype == dace.bool_:
        return None
    writer, dtype, factors = ProgramWriter(), common_type(sums, work.a.dtype, work.b.dtype), []
    for tensor, conjugates in zip((work.a, work.b), work.conjugated, strict=True):
        value = writer.as_type(writer.load(tensor), dtype)
        factors.append(
            writer.compute("conj", "conj(_x)", dtype, _x=value) if conjugates and is_complex(dtype) else value
        )
    value = writer.compute("multiply", "_x * _y", dtype, _x=factors[0], _y=factors[1])
    writer.stores.append((writer.as_type(writer.reduce("sum", value, dtype, [index], []), work.y.dtype), work.y))
    extents: dict[str, sympy.Expr] = {index: work.a.extent(index)}
    return MapStatement(label="dot", nodes=[node], program=writer.program, extents=extents)
