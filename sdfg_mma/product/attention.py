"""The indices of an attention, and its operands as matrices.

An attention is a Contraction of queries and keys. Its epilogue gets their product, the scores, and holds all the rest.
"""

import dataclasses
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.graph.extents import typical
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import Elementwise, Reduction, position
from sdfg_mma.product.matrix import Batch, Matrix
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.views import Views


@dataclass(frozen=True)
class Axes:
    """`query` is empty if each set of keys meets a single one, and `column` if the values are a vector."""

    query: str
    key: str
    column: str
    depth: tuple[str, ...]
    batch: tuple[str, ...]
    extents: dict[str, sympy.Expr]

    @classmethod
    def of(cls, work: Contraction) -> "Axes":
        program = program_of(work)
        (key,), extents = mixing_of(program).over, work.extents
        queries, keys, values = (one.own_indices for one in (work.a, work.b, values_of(program)))
        outer = [index for index in work.y.own_indices if index in queries + keys]
        column, *others = [index for index in values if index not in queries + keys] or [""]
        if others:
            raise UnsupportedProduct("the values have several indices of their own")
        own = (index for index in reversed(outer) if index not in keys + values)
        query = max(own, key=lambda index: typical(extents[index]), default="")
        depth = tuple(index for index in queries if index not in outer)
        if key not in values or not set(keys) <= {*depth, *outer, key}:
            raise UnsupportedProduct("one of its products sums a factor along an index that the other lacks")
        return cls(query, key, column, depth, tuple(index for index in outer if index != query), extents)

    def size(self, *indices: str) -> sympy.Expr:
        return sympy.Mul(*(self.extents[index] for index in indices if index))

    @property
    def heads(self) -> tuple[sympy.Expr, sympy.Expr]:
        """The length of a key, and of a value."""
        return self.size(*self.depth), self.size(self.column)


def program_of(work: Contraction) -> Elementwise:
    assert work.epilogue is not None
    return work.epilogue


def mixing_of(program: Elementwise) -> Reduction:
    assert program.mixing is not None
    return program.mixing


def values_of(program: Elementwise) -> Tensor:
    return dict(program.loads)[mixing_of(program).inputs["_with"]]


@dataclass(frozen=True)
class Attention:
    """The program's operands are scalars, or matrices with a row for each query; only the values have one for each key.

    Its positions are "row", and "column" for the key or the values' column, whichever a step runs over.
    """

    queries: Matrix
    keys: Matrix  # with a column for each
    values: Matrix | None  # None for a vector, which is an operand like any other
    program: Elementwise
    batch: Batch
    symbol_types: dict[str, dace.typeclass]
    debuginfo: dace.DebugInfo | None

    @classmethod
    def of(cls, work: Contraction, axes: Axes, program: Elementwise, views: Views) -> "Attention":
        """`program` has the operands of the work's epilogue."""
        batch = {index: dace.symbol(views.unused(f"batch_{number}")) for number, index in enumerate(axes.batch)}
        rows = [axes.query] * bool(axes.query)

        def matrix(tensor: Tensor, *sides: list[str]) -> Matrix:
            return views.matrix(tensor, list(sides), axes.extents, batch)

        def operand(tensor: Tensor) -> Tensor | Matrix:
            own = [index for index in (axes.key, axes.column) if index in tensor.own_indices]
            return tensor if tensor.is_by_value else matrix(tensor, own[:-1] or rows, own[-1:])

        places = batch | {axes.query: position("row"), axes.key: position("column"), axes.column: position("column")}
        program = program.mapped(operand).substituted({position(index).name: at for index, at in places.items()})
        values = dict(program.loads)[mixing_of(program_of(work)).inputs["_with"]] if axes.column else None
        factors = matrix(work.a, rows, [*axes.depth]), matrix(work.b, [*axes.depth], [axes.key])
        extents = tuple((symbol, axes.extents[index]) for index, symbol in batch.items())
        types = {name: work.symbol_types.get(name, own) for name, own in work.symbols.items()}
        return cls(*factors, values, program, extents, types, work.debuginfo)

    @property
    def query_count(self) -> sympy.Expr:
        return self.queries.shape[0]

    @property
    def key_count(self) -> sympy.Expr:
        return self.keys.shape[1]

    @property
    def depth(self) -> sympy.Expr:
        return self.queries.shape[1]

    @property
    def columns(self) -> sympy.Expr:
        return self.values.shape[1] if self.values else sympy.S.One

    @property
    def count(self) -> sympy.Expr:
        return sympy.Mul(*(extent for _, extent in self.batch))

    @property
    def factors(self) -> list[Matrix]:
        return [self.queries, self.keys, *filter(None, [self.values])]

    @property
    def inputs(self) -> list[Matrix | Tensor]:
        return [self.queries, self.keys, *(operand for _, operand in self.program.loads)]

    @property
    def outputs(self) -> list[Matrix]:
        return [result for _, result in self.program.stores]


def with_keys_on_the_right(work: Contraction) -> Contraction:
    (key,) = mixing_of(program_of(work)).over
    return work if key in work.b.own_indices else dataclasses.replace(work, a=work.b, b=work.a)
