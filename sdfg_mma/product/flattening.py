"""From a contraction of tensors to a batch of matrix products, with the copies and views that this takes."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy
from dace import data

from sdfg_mma.graph.extents import typical, unravel
from sdfg_mma.product.contraction import Contraction, factor_of, is_result, role_of
from sdfg_mma.product.elementwise import Elementwise, position
from sdfg_mma.product.forms import OTHER_SQUARE, SQUARE, Formed
from sdfg_mma.product.indirection import Pick, RowGroups
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import AXES, Product, Requirement
from sdfg_mma.product.prologue import Computed, Prologue
from sdfg_mma.product.related import Related
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.views import Views

Storage = dace.StorageType
HOST_STORAGES = (Storage.Default, Storage.CPU_Heap, Storage.CPU_Pinned, Storage.CPU_ThreadLocal, Storage.Register)
_SIDES = {"a": "mk", "b": "kn", None: "mn"}  # by the factor that an operand belongs to
SHORTEST_SIDE = 64  # that fills a tile


@dataclass
class Flattened:
    """A product, and how its matrices come from the contraction's tensors. Copies are (source, target)."""

    contraction: Contraction
    views: Views
    product: Product = field(init=False)
    copies_before: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    copies_after: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def flatten(contraction: Contraction, *, in_kernel: bool, may_overlap: bool, unfolds: bool = False) -> Flattened:
    """`unfolds` copies a factor whose side is several indices into a matrix, if that is no larger."""
    flat, related = Flattened(contraction, Views(contraction.names)), contraction.related
    owners = contraction.members if related and not related.has_one_result else [contraction]
    first, *others = (_Flattener(one, flat, in_kernel, may_overlap, unfolds).product for one in owners)
    flat.product = (
        dataclasses.replace(first, related=Related(related.relation, tuple(others))) if related and others else first
    )
    return flat


def matrix_indices(work: Contraction) -> list[list[str]]:
    """Those that would make up M, and N."""
    return _sides(work, work.tensors, _summed_indices(work))


def matrix_sides(work: Contraction) -> list[sympy.Expr]:
    extents = work.extents
    return [sympy.Mul(*(extents[index] for index in indices)) for indices in matrix_indices(work)]


def _summed_indices(work: Contraction) -> list[str]:
    """In an order in which both factors step through them as one, else in that of one which is contiguous in them."""
    kept, extents = {*work.y.own_indices, *work.looked_up}, work.extents
    summed = [index for index in dict.fromkeys(work.a.own_indices + work.b.own_indices) if index not in kept]
    summed = _without_units(summed, extents)
    orders = [summed, *(_in_memory_order(summed, factor) for factor in (work.a, work.b))]
    plain = (order for order in orders if all(one.runs_as_one(order, extents) for one in (work.a, work.b)))
    return next(plain, None) or _along_lines(summed, [work.a, work.b])


def _in_memory_order(indices: list[str], tensor: Tensor) -> list[str]:
    return sorted(indices, key=lambda index: -abs(typical(tensor.stride(index))))


def _along_lines(indices: list[str], tensors: list[Tensor]) -> list[str]:
    contiguous = (one for one in tensors if any(one.stride(index) == 1 for index in indices))
    return _in_memory_order(indices, next(contiguous, tensors[0]))


def _sides(work: Contraction, tensors: dict[str, Tensor], summed: list[str]) -> list[list[str]]:
    """Indices of M or N that do not lie together count as batch, which TMA can follow, unless tiles stay empty."""
    extents, whole = work.extents, [_own_indices(work, side) for side in "mn"]
    plain = [_last_run(work, tensors, side, indices) for side, indices in zip("mn", whole, strict=True)]
    reduces = any(program.reductions for program in work.programs)
    if plain == whole or reduces or work.lookups or any(work.prologues + work.triangles):
        return plain
    is_gathered = not all(tensors[role].runs_as_one(summed, extents) for role in "ab")
    is_gathered |= sum(map(len, whole)) - sum(map(len, plain)) > 1
    sides = []
    for indices, run, factor in zip(whole, plain, "ab", strict=True):
        length = sympy.Mul(*(extents[index] for index in run))
        folds = indices != run and (is_gathered or (length.is_number and length < SHORTEST_SIDE))
        sides.append(_along_lines(indices, [tensors[factor], tensors["y"]]) if folds else run)
    return sides


def _own_indices(work: Contraction, side: str) -> list[str]:
    """Those of the result that only one factor has."""
    own, other = (set(tensor.own_indices) for tensor in (work.a, work.b)[:: 1 if side == "m" else -1])
    own -= other | {index for array in work.picks.values() for index in array.own_indices}
    own &= {SQUARE, OTHER_SQUARE} if work.triangles[side == "n"] or work.half else own
    return _without_units([index for index in work.y.own_indices if index in own], work.extents)


def _last_run(work: Contraction, tensors: dict[str, Tensor], side: str, indices: list[str]) -> list[str]:
    """The last of them that every operand steps through as one."""
    counted = {index for program in work.programs for index in program.counted_indices}
    counted |= {index for program in work.programs for step in program.reductions for index in step.over}
    operands = [
        tensor for role, tensor in tensors.items() if side in _SIDES[factor_of(role)] and role not in work.lookups
    ]
    extents = work.extents
    while indices[1:] and (counted & set(indices) or not all(one.runs_as_one(indices, extents) for one in operands)):
        indices = indices[1:]
    return indices


def places_along(side: str, extents: dict[str, sympy.Expr]) -> dict[str, sympy.Expr]:
    """The value of each index of a side, at a position along "row" or "column"."""
    return dict(zip(extents, unravel(position(side), list(extents.values())), strict=True))


def _without_units(indices: list[str], extents: dict[str, sympy.Expr]) -> list[str]:
    return [index for index in indices if extents[index] != 1] or indices[-1:]


class _Flattener:
    def __init__(
        self, contraction: Contraction, result: Flattened, in_kernel: bool, may_overlap: bool, unfolds: bool
    ) -> None:
        """Adds its copies and its views to `result`."""
        self.result, self.extents = result, contraction.extents
        self._summed = [_summed_indices(member) for member in contraction.members]
        loaded = ((role, one) for role, one in contraction.tensors.items() if "in_" in role)
        scalars = {role: one for role, one in loaded if one.is_by_value or one.is_table}  # these are passed whole
        apart = scalars | contraction.lookups
        self.tensors = {role: tensor for role, tensor in contraction.tensors.items() if role not in apart}
        self.groups = {"k": self._summed[0]}
        self._copy_what_must_be(in_kernel, may_overlap)
        self.groups |= dict(zip("mn", _sides(contraction, self.tensors, self.groups["k"]), strict=True))
        if contraction.groups:
            self.groups["m"] = [contraction.groups.rows]
        if unfolds and not (contraction.related or contraction.lookups):
            self._unfold_factors()
        inside = {index for group in self.groups.values() for index in group}
        outside = [index for index in contraction.y.own_indices if index not in inside and self.extents[index] != 1]
        self.batch = {index: dace.symbol(self.result.views.unused(f"batch_{n}")) for n, index in enumerate(outside)}
        self.batch |= {
            index: dace.symbol(self.result.views.unused(f"chosen_{n}")) for n, index in enumerate(contraction.looked_up)
        }

        matrices: dict[str, Any] = dict(scalars)
        for role, tensor in self.tensors.items():  # what is updated in place is one matrix
            twins = (other for other in self.tensors if other in matrices and self.tensors[other].is_same(tensor))
            twin = next((other for other in twins if not (factor_of(other) or factor_of(role))), None)
            matrices[role] = matrices[twin] if twin else self._matrix(role, tensor)
        fields: dict[str, Any] = {role: matrices.get(role) for role in ("a", "b", "y", "addend")}
        triangles = zip("ab", contraction.triangles, strict=True)
        fields |= {role: Formed.over(fields[role], triangle) for role, triangle in triangles if triangle}
        for role, prologue in zip("ab", contraction.prologues, strict=True):
            if prologue:
                program = self._on_matrices(prologue.with_operands(role, matrices).program, _SIDES[role])
                fields[role] = Computed.over(fields[role], Prologue(program, prologue.result))
        epilogue = contraction.epilogue and contraction.epilogue.with_operands(matrices)
        fields["epilogue"] = epilogue and self._on_matrices(epilogue, _SIDES[None])
        shared = ("alpha", "beta", "debuginfo", "symbol_types", "accumulator_type", "conjugated", "scales")
        details = {name: getattr(contraction, name) for name in shared}
        fields |= self._indirection(contraction)
        if half := contraction.half:
            fields["half"] = half.transposed() if SQUARE in contraction.b.own_indices else half
        self.product = Product(
            contraction.label, more_requirements=tuple(self._requirements(contraction)), **fields, **details
        )
        if related := contraction.related:
            others = tuple(self._other(other, number, matrices) for number, other in enumerate(related.others, 1))
            self.product = dataclasses.replace(self.product, related=Related(related.relation, others, related.values))

    def _other(self, other: Contraction, number: int, matrices: dict[str, Any]) -> Product:
        """One that has the first product's result."""
        a, b = (matrices.get(role_of(role, number), matrices[role]) for role in "ab")
        own: dict[str, Any] = {
            name: getattr(other, name) for name in ("label", "alpha", "conjugated", "scales", "accumulator_type")
        }
        return dataclasses.replace(self.product, a=a, b=b, more_requirements=(), **own)

    def _indirection(self, contraction: Contraction) -> dict[str, Any]:
        picks = tuple(
            Pick(self.batch[index], self.extents[index], array, dict(self.batch))
            for index, array in contraction.picks.items()
        )
        if (groups := contraction.groups) is None:
            return {"picks": picks}
        index, count = self.batch[groups.index], self.extents[groups.index]
        return {"picks": picks, "groups": RowGroups(index, count, groups.starts, groups.stops)}

    def _on_matrices(self, program: Elementwise, sides: str) -> Elementwise:
        """An index that it reduces over, or that a table has, is a side by itself."""
        names = {self.groups[side][0]: name for side, name in zip(sides, AXES, strict=True) if self.groups[side]}
        places = dict(self.batch)
        for side, name in zip(sides, AXES, strict=True):
            places |= places_along(name, {index: self.extents[index] for index in self.groups[side]})
        program = program.substituted({position(index).name: places.get(index, 0) for index in program.counted_indices})
        program = program.mapped(lambda one: one.renamed(names) if isinstance(one, Tensor) else one)
        return program.reducing_over({index: [name] for index, name in names.items()})

    def _requirements(self, contraction: Contraction) -> Iterator[Requirement]:
        """Those that the matrices' shapes do not show."""
        shown = {group[0] for group in self.groups.values() if len(group) == 1}
        for tensor in contraction.tensors.values():
            lengths = zip(tensor.indices, tensor.lengths, strict=True)
            for index, length in [mode[:2] for mode in tensor.affine.modes] if tensor.affine else lengths:
                if index is not None and (index not in shown or len(tensor.axes(index)) > 1):
                    yield Requirement(self.extents[index], length, "its operands' extents differ; make them equal")
        copied = itertools.chain(*self.result.copies_before, *self.result.copies_after)
        yield from self.result.views.requirements(copied, contraction.symbol_types)

    # ---- copies

    def _copy_what_must_be(self, in_kernel: bool, may_overlap: bool) -> None:
        for role, tensor in dict(self.tensors).items():
            route = [tensor]
            if not in_kernel and tensor.desc.storage in HOST_STORAGES:
                if not _is_whole_and_dense(tensor):
                    route.append(self._dense(tensor, tensor.own_indices, Storage.CPU_Heap))
                route.append(self._twin(route[-1]))
                self.result.remarks.append("operands on the host are copied")
            elif is_result(role) and may_overlap:
                route.append(self._dense(tensor, tensor.own_indices, Storage.GPU_Global))
                self.result.remarks.append("its result may overlap an input, so it goes through a temporary")
            self.tensors[role], steps = route[-1], list(itertools.pairwise(route))
            if is_result(role):
                self.result.copies_after += [(later, earlier) for earlier, later in reversed(steps)]
            if not is_result(role) or self.result.contraction.keeps_other_half:
                self.result.copies_before += steps

    def _unfold_factors(self) -> None:
        for role, prologue in zip("ab", self.result.contraction.prologues, strict=True):
            tensor, (rows, columns) = self.tensors[role], (self.groups[side] for side in _SIDES[role])
            is_matrix = all(tensor.runs_as_one(side, self.extents) for side in (rows, columns))
            if not (is_matrix or prologue or tensor.affine) and set(tensor.own_indices) >= {*rows, *columns}:
                batch = [index for index in tensor.own_indices if index not in rows + columns]
                self.tensors[role] = self._dense(tensor, batch + rows + columns, Storage.GPU_Global)
                self.result.copies_before.append((tensor, self.tensors[role]))
                self.result.remarks.append(f"the {'left' if role == 'a' else 'right'} factor is copied into a matrix")

    def _dense(self, like: Tensor, indices: list[str], storage: dace.StorageType) -> Tensor:
        shape = [like.extent(index) if index in like.modes else self.extents[index] for index in indices]
        desc = data.Array(like.desc.dtype, shape or [1], transient=True, storage=storage)
        return Tensor.of(self.result.views.unused(f"{like.name}_dense"), desc, tuple(indices) or (None,))

    def _twin(self, tensor: Tensor) -> Tensor:
        like = tensor.desc
        desc = data.Array(like.dtype, like.shape, transient=True, strides=like.strides, storage=Storage.GPU_Global)
        return dataclasses.replace(tensor, name=self.result.views.unused(f"{tensor.name}_on_gpu"), desc=desc)

    def _matrix(self, role: str, tensor: Tensor) -> Matrix:
        own_groups = self.groups | {"k": self._summed[int(role.partition("_of_")[2] or 0)]}
        groups = [own_groups[side] for side in _SIDES[factor_of(role)]]
        return self.result.views.matrix(tensor, groups, self.extents, self.batch)


def _is_whole_and_dense(tensor: Tensor) -> bool:
    desc = tensor.desc
    if isinstance(desc, data.Scalar):
        return True
    whole = not tensor.affine and tensor.ranges == Tensor.of(tensor.name, desc, ()).ranges
    return whole and bool(desc.is_packed_c_strides() or desc.is_packed_fortran_strides())
