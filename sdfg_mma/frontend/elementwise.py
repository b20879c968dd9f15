"""Copies and elementwise stores, with NumPy's broadcasting."""

import ast
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import dace
import numpy as np
import sympy
from dace import data, subsets
from dace.frontend.common import op_repository

from sdfg_mma.codegen.guards import guard_code
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.indexing import Index, Indexing
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import exact, provably_equal, range_length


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

    def elementwise(
        self, node: ast.AST, label: str, value: str, operands: list[Any], dtype: dace.typeclass, guard: str = ""
    ) -> str:
        """A new array. `value` is code, in which `operand_code` stands for each operand."""
        shapes = list(map(self.shape_of, operands))
        shape = [sympy.S.One] * max(map(len, shapes))
        indices, inputs = _indices(len(shape)), {}
        complaint = f"the shapes {', '.join(str(tuple(one)) for one in shapes)} do not broadcast"
        for place, (operand, own) in enumerate(zip(operands, shapes, strict=True)):
            for axis, length in enumerate(own, -len(own)):
                shape[axis] = length if shape[axis] == 1 else shape[axis]
                if length != 1:
                    self.requires_equal(length, shape[axis], node, complaint)
            if isinstance(operand, str):
                read = [0 if length == 1 else indices[axis] for axis, length in enumerate(own, -len(own))]
                inputs[self.operand_code(place, operand)] = dace.Memlet(data=operand, subset=point(read or [0]))
        result = self.add_array(self.get_target_name(), shape, dtype)
        written = dace.Memlet(data=result, subset=point(indices or [0]))
        self._add_map(label, shape, inputs, f"{guard}\n__out = {value}".strip(), written)
        return result

    def operand_code(self, place: int, operand: Any) -> str:
        if isinstance(operand, sympy.Basic):
            return f"({dace.symbolic.symstr(operand)})"
        return f"__in{place + 1}" if isinstance(operand, str) else f"({np.asarray(operand).item()!r})"

    def constant_array(self, values: np.ndarray) -> str:
        """A kernel fills it. DaCe would hand kernels the address of a constant on the host."""
        result, indices = (
            self.add_array("constant", values.shape, dace.typeclass(values.dtype.type)),
            _indices(values.ndim),
        )
        place = sum(index * math.prod(values.shape[axis + 1 :]) for axis, index in enumerate(indices))
        cast = f"dace.{self.sdfg.arrays[result].dtype.to_string()}"

        def choice(low: int, high: int) -> str:
            if (middle := (low + high) // 2) == low:
                return f"{cast}({values.flat[low].item()!r})"
            return f"({choice(low, middle)} if {place} < {middle} else {choice(middle, high)})"

        written = dace.Memlet(data=result, subset=point(indices or [0]))
        self._add_map("constant", values.shape, {}, f"__out = {choice(0, values.size)}", written)
        return result

    def index_array(self, node: ast.AST, given: Any, extent: sympy.Expr) -> Any:
        if isinstance(given, list) and all(type(one) is int for one in given):
            given = self.constant_array(np.array(given))
        if not self.is_array(given) or self._is_mask(given):
            return given
        own = self.sdfg.arrays[given].dtype  # a narrow product must wrap, even if its temporary is widened
        index = f"dace.int64(dace.{own.to_string()}(__in1))" if own.bytes < 4 else "dace.int64(__in1)"
        length = self.operand_code(1, extent)
        guard = guard_code(f"{index} >= -{length} and {index} < {length}", "an index lies outside its axis")
        code = f"{index} + {length} if {index} < 0 else {index}"
        return self.elementwise(node, "indices_within_axis", code, [given], dace.int64, guard)

    @contextlib.contextmanager
    def new_state(self, label: str) -> Iterator[dace.SDFGState]:
        state = self._add_state(label)
        state.set_default_lineinfo(self.current_lineinfo)
        yield state
        state.set_default_lineinfo(None)

    def daces(self, name: str, *arguments: Any, **named: Any) -> Any:
        """What DaCe makes of a call of this function."""
        with self.new_state(name.rpartition(".")[2]) as state:
            result = op_repository.Replacements.get(name)(self, self.sdfg, state, *arguments, **named)
        if isinstance(result, tuple):  # it has added states
            self.last_block, result = result[0].last_state, result[1]
        return result

    def with_shape(self, name: str, shape: list[sympy.Expr]) -> str:
        """For a result that differs from NumPy's only in axes of length one."""
        if self.shape_of(name) == shape:
            return name
        if not self.shape_of(name):
            return self.gather(name, shape, lambda at: [])
        return self.add_view(name, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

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
            if length != 1:
                self.requires_equal(
                    length, wanted, node, f"a value of shape {tuple(own)} does not fit one of {tuple(shape)}"
                )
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
