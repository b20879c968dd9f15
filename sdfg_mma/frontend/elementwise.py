"""Copies and elementwise stores, with NumPy's broadcasting."""

import ast
from collections.abc import Sequence
from typing import Any

import dace
import sympy
from dace import data, subsets

from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.indexing import Index, Indexing
from sdfg_mma.product.extents import exact, provably_equal, range_length
from sdfg_mma.product.graph_edits import point


class Elementwise(Indexing):
    target_index: Index | None = None  # of the assignment that DaCe's visitor is at

    def shape_of(self, name: Any) -> list[sympy.Expr]:
        desc = self.sdfg.arrays.get(name) if isinstance(name, str) else None
        return [] if desc is None or isinstance(desc, data.Scalar) else list(map(exact, desc.shape))

    def gather(self, name: str, shape: Sequence[Any], position: Any, label: str = "copy", dtype: Any = None) -> str:
        """A new array. `position` turns the indices of one of its elements into those in the source."""
        desc, indices = self.sdfg.arrays[name], _indices(len(shape))
        result = self.add_array(f"{name}_{label}", shape, dtype or desc.dtype)
        read, written = (
            dace.Memlet(data=n, subset=point(at or [0])) for n, at in ((name, position(indices)), (result, indices))
        )
        code = f"__out = dace.{dtype.to_string()}(__inp)" if dtype else "__out = __inp"
        self._add_map(label, shape, {"__inp": read}, code, written)
        return result

    def copy(self, name: str, dtype: Any = None) -> str:
        return self.gather(name, self.shape_of(name), list, dtype=dtype)

    def flip(self, name: str, axes: tuple[int, ...]) -> str:
        shape = self.shape_of(name)
        return self.gather(
            name, shape, lambda at: [shape[n] - 1 - i if n in axes else i for n, i in enumerate(at)], "flip"
        )

    def add_array(self, name: str, shape: Sequence[Any], dtype: dace.typeclass) -> str:
        """A scalar if it has no shape."""
        add = (
            self.sdfg.add_array if shape else lambda name, _, *more, **named: self.sdfg.add_scalar(name, *more, **named)
        )
        result = str(add(name, shape, dtype, transient=True, find_new_name=True)[0])
        self.variables[result] = result
        return result

    def _add_assignment(
        self, node: Any, target: Any, operand: Any, op: Any = None, mask: Any = None, picks: Any = None
    ) -> None:
        if mask or picks or not self._store(node, target, operand, op, reads=False):
            super()._add_assignment(node, target, operand, op, mask, picks)

    def _add_aug_assignment(
        self, node: Any, read: Any, target: Any, operand: Any, op: str, mask: Any = None, picks: Any = None
    ) -> None:
        if mask or picks or not self._store(node, target, operand, op, reads=True):
            super()._add_aug_assignment(node, read, target, operand, op, mask, picks)

    def _store(self, node: ast.AST, target: Any, operand: Any, op: str | None, *, reads: bool) -> bool:
        """False where DaCe is right: it ignores steps in updates, and broadcasts along the wrong axes."""
        own = self.shape_of(operand)
        if not isinstance(target, tuple) or not self.is_array(target[0]) or all(length == 1 for length in own):
            return False
        name, part = target
        index = self.target_index
        axes = index.axes if index and index.is_basic else list(range(len(part)))
        shape = [sympy.S.One if axis is None else part.size()[axis] for axis in axes]
        pairs = list(zip([1] * (len(shape) - len(own)) + own, [1] * (len(own) - len(shape)) + shape, strict=True))
        for length, wanted in pairs:
            for gap in (length - wanted, wanted - length) if length != 1 else ():
                self.requires(gap, node, f"a value of shape {tuple(own)} does not fit one of {tuple(shape)}")
        is_dense = all(step == 1 for _, _, step in part.ndrange())
        if all(provably_equal(*pair) for pair in pairs) and (op is None or is_dense):
            return False
        if any(length != 1 and wanted == 1 for length, wanted in pairs):
            raise MmaError(
                f"{self.place(node)}: a value of shape {tuple(own)} does not fit {tuple(shape)}: reshape it."
            )
        indices = _indices(len(shape))
        along = dict(zip(axes, indices, strict=True))
        written = [start + step * along.get(axis, 0) for axis, (start, _, step) in enumerate(part.ndrange())]
        read = [0 if length == 1 else indices[axis - len(own)] for axis, length in enumerate(own)]
        inputs, code = {"__in2": dace.Memlet(data=operand, subset=point(read))}, "__out = __in2"
        if reads:
            inputs, code = (
                {"__in1": dace.Memlet(data=name, subset=point(written))} | inputs,
                f"__out = __in1 {op} __in2",
            )
        wcr = f"lambda x, y: x {op} y" if op and not reads else None
        shape = [1 if axis is None else range_length(*part[axis]) for axis in axes]
        self._add_map("assign", shape, inputs, code, dace.Memlet(data=name, subset=point(written), wcr=wcr))
        return True

    def _add_map(
        self, label: str, shape: Sequence[Any], inputs: dict[str, dace.Memlet], code: str, result: dace.Memlet
    ) -> None:
        state, line = self._add_state(label), self.current_lineinfo
        if shape:
            ranges = {i.name: subsets.Range([(0, n - 1, 1)]) for i, n in zip(_indices(len(shape)), shape, strict=True)}
            state.add_mapped_tasklet(
                label, ranges, inputs, code, {"__out": result}, external_edges=True, debuginfo=line
            )
            return
        tasklet = state.add_tasklet(label, dict.fromkeys(inputs), {"__out": None}, code, debuginfo=line)
        for connector, memlet in inputs.items():
            state.add_edge(state.add_read(memlet.data), None, tasklet, connector, memlet)
        state.add_edge(tasklet, "__out", state.add_write(result.data), None, result)


def _indices(count: int) -> list[dace.symbol]:
    return [dace.symbol(f"__i{axis}") for axis in range(count)]
