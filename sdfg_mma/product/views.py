"""Tensors as batches of matrices, through a view where their own dimensions are none."""

import dataclasses
from collections.abc import Iterable, Iterator

import dace
import sympy
from dace import data

from sdfg_mma.graph.extents import exact, symbols_of, typical
from sdfg_mma.product.layout import TensorLayout
from sdfg_mma.product.matrix import Batch, Fold, Matrix, coalesced
from sdfg_mma.product.product import Requirement
from sdfg_mma.product.tensor import Tensor


def fold_of(tensor: Tensor, extents: dict[str, sympy.Expr]) -> Fold:
    """Empty where these indices, as one side of a matrix, have a single stride that is not negative."""
    modes = coalesced((extent, tensor.stride(index)) for index, extent in extents.items())
    return modes if modes[1:] or any(typical(stride) < 0 for _, stride in modes) else ()


class Views:
    def __init__(self, taken: Iterable[str]) -> None:
        """`taken` are the names that no view may have."""
        self.viewed: dict[str, Tensor] = {}  # by the name of each view
        self._taken, self._names = set(taken), dict[tuple, str]()

    def matrix(
        self, tensor: Tensor, groups: list[list[str]], extents: dict[str, sympy.Expr], symbols: dict[str, dace.symbol]
    ) -> Matrix:
        """`groups` are the indices of its rows and of its columns, and `symbols` stand for those of the batch."""
        own = {index: symbols[index] for index in tensor.own_indices if index in symbols}
        batch: Batch = tuple((symbol, tensor.extent(index)) for index, symbol in own.items())
        rows, columns = folds = [fold_of(tensor, {i: extents[i] for i in group}) for group in groups]
        if (axes := self._axes(tensor, groups, extents)) is None:
            tensor = self._view(tensor, list(own), groups, folds, extents)
            axes = len(tensor.ranges) - 2, len(tensor.ranges) - 1
        shape, steps = ((sizes[axes[0]], sizes[axes[1]]) for sizes in (tensor.lengths, [r[2] for r in tensor.ranges]))
        return Matrix(
            tensor.name, tensor.desc, tensor.position(own), axes, shape, steps, batch=batch, folds=(rows, columns)
        )

    def _axes(self, tensor: Tensor, groups: list[list[str]], extents: dict[str, sympy.Expr]) -> tuple[int, int] | None:
        """The two dimensions that are the matrix's rows and columns, if the container has such."""
        named = {index for group in groups for index in group}
        spare = [axis for axis, n in enumerate(tensor.lengths) if n == 1 and tensor.indices[axis] not in named]
        is_plain = isinstance(tensor.desc, data.Array) and not tensor.affine
        if not is_plain or any(len(tensor.axes(i)) > 1 for i in tensor.own_indices):
            return None
        axes = []
        for group in groups:
            if len(group) == 1 and group[0] in tensor.indices:
                axes.append(tensor.indices.index(group[0]))
            elif spare and all(extents[index] == 1 for index in group):
                axes.append(spare.pop())
            else:
                return None
        return axes[0], axes[1]

    def _view(
        self,
        tensor: Tensor,
        batch: list[str],
        groups: list[list[str]],
        folds: list[Fold],
        extents: dict[str, sympy.Expr],
    ) -> Tensor:
        """It starts at the corner of the tensor's ranges. A first dimension leads from there to its first element."""
        groups, folds = [*([index] for index in batch), *groups], [*[()] * len(batch), *folds]
        shape = [sympy.Mul(*(tensor.extent(i) if i in tensor.modes else extents[i] for i in group)) for group in groups]
        strides = [
            0 if fold else tensor.stride(group[-1]) if group else 1 for group, fold in zip(groups, folds, strict=True)
        ]
        shifts = [tensor.affine.offset] if tensor.affine and tensor.affine.offset != 0 else []
        shape, strides = [*(shift + 1 for shift in shifts), *shape], [*[1] * len(shifts), *strides]
        span = tensor.desc.total_size if any(folds) or tensor.affine else TensorLayout(shape, strides).span
        desc = data.ArrayView(tensor.dtype, shape, True, strides=strides, total_size=span, storage=tensor.desc.storage)
        key = tensor.name, tensor.canonical_ranges, *shape, *strides  # related products may share it
        name = self._names[key] = self._names.get(key) or self.unused(f"{tensor.name}_matrix")
        self.viewed[name] = tensor
        view = Tensor.of(name, desc, (*[None] * len(shifts), *batch, None, None))
        first = ((shift, shift, sympy.S.One) for shift in shifts)
        return dataclasses.replace(view, ranges=(*first, *view.ranges[len(shifts) :]))

    def unused(self, name: str) -> str:
        name = dace.utils.find_new_name(name, self._taken)
        self._taken.add(name)
        return name

    def requirements(self, copied: Iterable[Tensor], declared: dict[str, dace.typeclass]) -> Iterator[Requirement]:
        """DaCe, not a block, finds the start of a view and the elements of a copy, in the symbols' type."""
        for tensor in (*(one for one in self.viewed.values() if any(one.position({}))), *copied):
            size, symbols = exact(tensor.desc.total_size), symbols_of([*tensor.position({}), *tensor.desc.free_symbols])
            if any(declared.get(name, own).bytes < 8 for name, own in symbols.items()):
                complaint = f"{tensor.name} is too large for 32-bit symbols; declare them as dace.int64"
                yield Requirement(size, sympy.Min(size, 2**31 - 1), complaint)
