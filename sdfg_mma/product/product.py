"""The work to be done, whichever node asked for it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy

from sdfg_mma.arch.terms import Flags
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import Extent, canonical, exact, provably_equal, symbols_of
from sdfg_mma.product.contraction import UNSCALED, Scales
from sdfg_mma.product.elementwise import PRODUCT, Elementwise, Operand, transposed
from sdfg_mma.product.forms import Triangle, triangle_of
from sdfg_mma.product.indirection import Pick, RowGroups
from sdfg_mma.product.matrix import Batch, Matrix
from sdfg_mma.product.prologue import Computed, sources_of
from sdfg_mma.product.related import Related, Relation
from sdfg_mma.product.tensor import Tensor

AXES = "row", "column"  # the indices of a program on matrices
NOT_SQUARE = "its triangular or symmetric matrix is not square; pass one with equal sides"


@dataclass(frozen=True)
class Requirement:
    """Two sizes that must be equal; where SymPy cannot tell, every call checks."""

    left: sympy.Expr
    right: sympy.Expr
    complaint: str

    def failure(self, subject: str, left: Extent, right: Extent) -> MmaError:
        return MmaError(f"{subject}: {self.complaint} ({left} against {right}).")


def open_requirements(subject: str, requirements: list[Requirement]) -> list[Requirement]:
    """Drops those that provably hold, and raises for one that provably does not."""
    differences = [canonical(requirement.left - requirement.right) for requirement in requirements]
    for requirement, difference in zip(requirements, differences, strict=True):
        if difference.is_number and difference != 0:
            raise requirement.failure(subject, requirement.left, requirement.right)
    return [requirement for requirement, gap in zip(requirements, differences, strict=True) if gap != 0]


@dataclass(frozen=True)
class Product:
    """y = alpha * (scales[0] * a) @ (scales[1] * b) + beta * addend.

    The addend may be y itself, and is None when beta is 0.
    There is one such product for each value of the indices in `batch`. An epilogue is as a Contraction's; its operands
    are matrices or scalars, and its positions are those along "row" and "column".
    """

    label: str
    a: Matrix
    b: Matrix
    y: Matrix
    addend: Matrix | None = None
    alpha: sympy.Expr = sympy.S.One
    beta: sympy.Expr = sympy.S.Zero
    debuginfo: dace.DebugInfo | None = None
    symbol_types: dict[str, dace.typeclass] = field(default_factory=dict)  # as declared around the source node
    accumulator_type: dace.typeclass | None = None  # the least that the source node asks for
    more_requirements: tuple[Requirement, ...] = ()
    epilogue: Elementwise | None = None
    conjugated: Flags = (False, False)
    scales: Scales = UNSCALED
    picks: tuple[Pick, ...] = ()
    groups: RowGroups | None = None
    half: Triangle | None = None  # the part of y that is computed
    related: "Related[Product] | None" = None

    @property
    def relation(self) -> Relation | None:
        return self.related.relation if self.related else None

    @property
    def members(self) -> list["Product"]:
        return [dataclasses.replace(self, related=None), *self.related.others] if self.related else [self]

    @property
    def result_owners(self) -> list["Product"]:
        """Those of its members that have results of their own."""
        return self.members if self.related and not self.related.has_one_result else [self]

    @property
    def factors(self) -> int:
        """The matrices B that meet its A."""
        return len(self.members) if self.relation is Relation.JOINT else 1

    @property
    def whole_extents(self) -> tuple[sympy.Expr, sympy.Expr, sympy.Expr]:
        """M, N and K of a single product with as many tiles and K blocks."""
        m, n, k = (sympy.Add(*sizes) for sizes in zip(*((one.m, one.n, one.k) for one in self.members), strict=True))
        if self.relation is Relation.BESIDE:
            return (self.m, n, self.k) if provably_equal(m, self.m * len(self.members)) else (m, self.n, self.k)
        return self.m, self.n, k if self.relation is Relation.SUM else self.k

    @property
    def m(self) -> sympy.Expr:
        return self.a.shape[0]

    @property
    def n(self) -> sympy.Expr:
        return self.b.shape[1]

    @property
    def k(self) -> sympy.Expr:
        return self.a.shape[1]

    @property
    def batch(self) -> Batch:
        return self.y.batch

    @property
    def count(self) -> sympy.Expr:
        return self.y.count

    @property
    def lookups(self) -> list[Tensor]:
        """The integer arrays that say which operands meet."""
        bounds = [self.groups.starts, self.groups.stops] if self.groups else []
        return [*bounds, *(pick.array for pick in self.picks)]

    @property
    def indices(self) -> list[dace.symbol]:
        """Those that a kernel sets for each tile."""
        looked_up = [one.index for one in (*self.picks, self.groups) if one]
        return [*(index for one in self.result_owners for index, _ in one.batch), *looked_up]

    @property
    def has_folded_factor(self) -> bool:
        return any(self.a.folds + self.b.folds)

    @property
    def sloped_axis(self) -> int | None:
        """With a triangular factor: the result's axis along which the sums differ in length."""
        triangles = map(triangle_of, (self.a, self.b))
        return next((axis for axis, one in enumerate(triangles) if one and not one.mirrored), None)

    @property
    def result_type(self) -> dace.typeclass:
        """What the sums are rounded to. Choices go by this, so that an epilogue changes none of them."""
        return self.epilogue.types[PRODUCT] if self.epilogue else self.y.dtype

    @property
    def operand_types(self) -> list[dace.typeclass]:
        return [self.a.dtype, self.b.dtype]

    @property
    def strip_axes(self) -> set[int]:
        """Those along which the epilogue reduces."""
        return {AXES.index(step.over[0]) for step in self.epilogue.reductions} if self.epilogue else set()

    @property
    def result_shape(self) -> tuple[sympy.Expr, sympy.Expr]:
        return (self.m, self.n) if self.strip_axes else self.y.shape

    @property
    def type_names(self) -> list[str]:
        return [dtype.to_string() for dtype in (self.a.dtype, self.b.dtype, self.result_type)]

    @property
    def majors(self) -> str:
        """R or C for each of a, b and y."""
        return "".join("CR"[matrix.layout.contiguous_axis] for matrix in (self.a, self.b, self.y))

    @property
    def is_symmetric_times_vector(self) -> bool:
        triangle = triangle_of(self.a)
        return triangle is not None and triangle.mirrored and self.n == 1

    @property
    def input_bytes(self) -> sympy.Expr:
        if not self.related:
            return self.a.bytes + self.b.bytes
        return sympy.Add(*{own.name: own.bytes for one in self.members for own in (one.a, one.b)}.values())

    def substituted(self, values: dict[str, dace.symbol]) -> "Product":
        """With other symbols in the matrices' positions and extents."""
        matrices = {role: getattr(self, role) for role in ("a", "b", "y", "addend")}
        changed: dict[str, Any] = {role: matrix and matrix.substituted(values) for role, matrix in matrices.items()}
        types = self.symbol_types | {symbol.name: symbol.dtype for symbol in values.values()}
        if self.epilogue:
            operands = {role: one.substituted(values) for role, one in self.epilogue.operands.items()}
            changed["epilogue"] = self.epilogue.with_operands(operands)
        changed["picks"] = tuple(pick.substituted(values) for pick in self.picks)
        changed["groups"] = self.groups and self.groups.substituted(values)
        changed["related"] = self.related and self.related.mapped(lambda other: other.substituted(values))
        return dataclasses.replace(self, symbol_types=types, **changed)

    def transposed(self) -> "Product":
        """y.T = b.T @ a.T"""
        assert self.groups is None
        changed: dict[str, Any] = {name: getattr(self, name)[::-1] for name in ("conjugated", "scales")}
        changed |= {"a": self.b.transposed(), "b": self.a.transposed(), "y": self.y.transposed()}
        changed["related"] = self.related and self.related.mapped(Product.transposed)
        changed["half"] = self.half and self.half.transposed()
        changed["addend"] = self.addend and self.addend.transposed()
        changed["epilogue"] = self.epilogue and transposed(self.epilogue)
        return dataclasses.replace(self, **changed)

    def operand(self, role: str) -> Matrix:
        """A, B or Y; with a number after it, that of a related product."""
        owner = self.members[int(role[1:])] if role[1:] else self
        return {"A": owner.a, "B": owner.b, "Y": owner.y}[role[0]]

    @property
    def inputs(self) -> list[Operand]:
        loads = [operand for _, operand in self.epilogue.loads] if self.epilogue else []
        others = [operand for other in self.members[1:] for operand in other.inputs]
        factors = [self.a, self.b, *sources_of(self.a), *sources_of(self.b)]
        return [*factors, *([self.addend] if self.addend else []), *loads, *self.lookups, *others]

    @property
    def outputs(self) -> list[Matrix]:
        own = [matrix for _, matrix in self.epilogue.stores] if self.epilogue else [self.y]
        return [*own, *(matrix for other in self.result_owners[1:] for matrix in other.outputs)]

    @property
    def symbols(self) -> dict[str, dace.typeclass]:
        """Every symbol that the operands and factors mention, with its type."""
        mentions = [
            self.alpha,
            self.beta,
            *self.scales,
            *(side for need in self.more_requirements for side in (need.left, need.right)),
        ]
        for matrix in (one for one in (*self.inputs, *self.outputs) if isinstance(one, Matrix)):
            mentions += [
                *matrix.first.start,
                *(extent for _, extent in matrix.batch),
                *matrix.shape,
                *matrix.steps,
                *(size for fold in matrix.folds for mode in fold for size in mode),
                *matrix.desc.free_symbols,
            ]
        mentions += [size for one in self.inputs if isinstance(one, Tensor) for size in one.sizes]
        found = symbols_of(mentions) | (self.epilogue.symbols if self.epilogue else {})
        for operand in (one for one in (self.a, self.b) if isinstance(one, Computed)):
            found |= operand.prologue.program.symbols
        found |= {name: dtype for other in self.members[1:] for name, dtype in other.symbols.items()}
        indices = {index.name for index in self.indices}
        return {name: self.symbol_types.get(name, dtype) for name, dtype in found.items() if name not in indices}

    @property
    def requirements(self) -> list[Requirement]:
        """That the shapes agree."""
        pairs = [
            *((*matrix.shape, NOT_SQUARE) for matrix in (self.a, self.b) if triangle_of(matrix)),
            *([(self.m, self.n, NOT_SQUARE)] if self.half else []),
            (self.k, self.b.shape[0], "K differs between A's columns and B's rows; make them equal"),
            (self.m, self.result_shape[0], "M differs between A's rows and the result's; make them equal"),
            (self.n, self.result_shape[1], "N differs between B's columns and the result's; make them equal"),
        ]
        if self.addend:
            complaint = "the added matrix and the result differ in shape; make them equal"
            pairs += [(*sizes, complaint) for sizes in zip(self.addend.shape, self.result_shape, strict=True)]
        own = [Requirement(exact(left), exact(right), complaint) for left, right, complaint in pairs]
        return [*own, *self.more_requirements, *(need for other in self.members[1:] for need in other.requirements)]
