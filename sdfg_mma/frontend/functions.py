"""The functions of NumPy's that DaCe's frontend gets wrong, or lacks: products, reshapes, reductions and `out=`."""

import ast
import contextlib
import math
import string
from collections.abc import Callable
from typing import Any

import dace
import numpy as np
import sympy
from dace.frontend.common import op_repository
from dace.frontend.python import astutils
from dace.libraries import blas
from dace.symbolic import int_floor

from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.variables import Variables
from sdfg_mma.product.extents import exact, provably_equal

_PLACE_OF_OUT = {np.dot: 2, np.clip: 3}
_REDUCTIONS = {np.sum: "sum", np.mean: "mean", np.max: "max", np.amax: "max", np.min: "min", np.amin: "min"}
_METHODS = {name: getattr(np, name) for name in ("dot", "reshape", "ravel", "transpose", "sum", "mean", "max", "min")}
_VIEWING = (np.flip, np.rot90, np.real, np.imag)  # of which DaCe makes copies
_VIEWING_ATTRIBUTES = ("T", "real", "imag", "flat")


class Functions(Variables):
    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr not in _VIEWING_ATTRIBUTES or not self.is_array(source := self._value_of(node.value)):
            return super().visit_Attribute(node)
        if node.attr == "T":
            return self._transpose(node, source)
        return self._as_view_of(source, super().visit_Attribute(self._applied_to(source, node)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if not isinstance(node.op, ast.MatMult):
            return super().visit_BinOp(node)
        return self._matmul(node, self._value_of(node.left), self._value_of(node.right))

    def visit_Call(self, node: ast.Call, create_callbacks: bool = False) -> Any:
        function = self._function_of(node.func)
        if (
            function is None
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in (*_METHODS, "flatten", "fill")
        ):
            return self._method(node, node.func)
        if getattr(function, "__module__", None) != "numpy" and not isinstance(function, np.ufunc):
            return super().visit_Call(node, create_callbacks)
        out, node = _split_off_out(function, node)
        own = self._own_functions().get(function)
        if own is not None:
            named = self._keywords(node)
            result = [own(node, *map(self._parse_function_arg, node.args), **named)]
        elif function in _VIEWING and node.args and self.is_array(source := self._value_of(node.args[0])):
            call = ast.copy_location(
                ast.Call(node.func, [self._name_for(source, node), *node.args[1:]], node.keywords), node
            )
            result = [self._as_view_of(source, super().visit_Call(call)[0])]
        else:
            result = super().visit_Call(node, create_callbacks)
        if out is None:
            return result
        self.store(target := self._value_of(out), result[0], node)
        return [target]

    def _own_functions(self) -> dict[Any, Callable[..., Any]]:
        def reducing(name: str) -> Callable[..., Any]:
            return lambda *arguments, **named: self._reduce(name, *arguments, **named)

        products: dict[Any, Any] = {
            np.matmul: self._matmul,
            np.dot: self._dot,
            np.einsum: self._einsum,
            np.tensordot: self._tensordot,
        }
        reductions = {function: reducing(name) for function, name in _REDUCTIONS.items()}
        return {
            **products,
            **reductions,
            np.reshape: self._reshape,
            np.ravel: self._ravel,
            np.transpose: self._transpose,
        }

    def _function_of(self, node: ast.expr) -> Any:
        name = astutils.rname(node).partition(".")[0] if isinstance(node, ast.Name | ast.Attribute) else None
        if name in self.globals and name not in self.variables:
            with contextlib.suppress(SyntaxError):
                return astutils.evalnode(node, self.globals)
        return None

    def _method(self, node: ast.Call, method: ast.Attribute) -> Any:
        source = self._value_of(method.value)
        call = ast.copy_location(ast.Call(self._applied_to(source, method), node.args, node.keywords), node)
        if not self.is_array(source):
            return super().visit_Call(call if isinstance(source, str) else node)
        if method.attr == "fill":
            self.note_write(source, node)
            return super().visit_Call(call)
        out, node = _split_off_out(None, node)
        given = list(map(self._parse_function_arg, node.args))
        named = self._keywords(node)
        if method.attr == "flatten":
            return [self._ravel(node, self.copy(source), *given, **named)]
        given = [given] if method.attr in ("reshape", "transpose") and len(given) > 1 else given
        result = self._own_functions()[_METHODS[method.attr]](node, source, *given, **named)
        if out is not None:
            self.store(target := self._value_of(out), result, node)
        return [result if out is None else target]

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        return {str(one.arg): self._parse_function_arg(one.value) for one in node.keywords}

    def _name_for(self, value: Any, like: ast.AST) -> ast.Name:
        self.variables[alias := f"{value} itself"] = value
        return ast.copy_location(ast.Name(alias, ast.Load()), like)

    def _applied_to(self, source: Any, node: ast.Attribute) -> ast.Attribute:
        return ast.copy_location(ast.Attribute(self._name_for(source, node), node.attr, ast.Load()), node)

    def _as_view_of(self, source: str, result: Any) -> Any:
        is_copy = self.is_array(result) and result != source and result not in self.views
        return self.stand_in(result, source) if is_copy else result

    def _daces(self, name: str, *arguments: Any, **named: Any) -> Any:
        state = self._add_state(name.rpartition(".")[2])
        state.set_default_lineinfo(self.current_lineinfo)
        result = op_repository.Replacements.get(name)(self, self.sdfg, state, *arguments, **named)
        state.set_default_lineinfo(None)
        if isinstance(result, tuple):  # it has added states
            self.last_block, result = result[0].last_state, result[1]
        return result

    # ---- products

    def _matmul(self, node: ast.AST, a: Any, b: Any) -> Any:
        left, right = self.shape_of(a), self.shape_of(b)
        is_plain = max(len(left), len(right)) <= 2 or (min(len(left), len(right)) > 1 and _nests(left[:-2], right[:-2]))
        if is_plain or not (left and right):
            return self._visit_op(ast.copy_location(ast.BinOp(None, ast.MatMult(), None), node), a, b)  # type: ignore[arg-type]
        m, n = "m" * (len(left) > 1), "n" * (len(right) > 1)
        return self._einsum(node, f"...{m}k,...k{n}->...{m}{n}", a, b)

    def _dot(self, node: ast.AST, a: Any, b: Any) -> Any:
        left, right = self.shape_of(a), self.shape_of(b)
        if not (left and right):
            return self._visit_op(ast.copy_location(ast.BinOp(None, ast.Mult(), None), node), a, b)  # type: ignore[arg-type]
        if len(left) == len(right) == 1:
            is_plain = left == right and left != [1]
            return self._daces("numpy.dot", a, b) if is_plain else self._einsum(node, "k,k", a, b)
        return self._matmul(node, a, b) if len(right) <= 2 else self._tensordot(node, a, b, ([-1], [-2]))

    def _tensordot(self, node: ast.AST, a: str, b: str, axes: Any = 2, **more: Any) -> Any:
        left, right = (
            list(letters[: len(self.shape_of(one))])
            for letters, one in ((string.ascii_lowercase, a), (string.ascii_uppercase, b))
        )
        pairs = (
            [np.atleast_1d(side).tolist() for side in axes]
            if isinstance(axes, list | tuple)
            else [range(-axes, 0), range(axes)]
        )
        pairs = [[axis % len(word) for axis in side] for side, word in zip(pairs, (left, right), strict=True)]
        for own, other in zip(*pairs, strict=True):
            right[other] = left[own]
        free = "".join(index for index in left + right if (index in left) != (index in right))
        if more or (free and self.sdfg.arrays[a].dtype == self.sdfg.arrays[b].dtype):
            return self._daces("numpy.tensordot", a, b, pairs, **more)
        return self._einsum(node, f"{''.join(left)},{''.join(right)}->{free}", a, b)

    def _einsum(
        self, node: ast.AST, subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False, **more: Any
    ) -> Any:
        if more:  # DaCe's own arguments
            return self._daces("numpy.einsum", subscripts, *operands, dtype=dtype, **more)
        if not all(map(self._is_data, operands)):
            raise MmaError(f"{self.place(node)}: an operand of this einsum is a constant: multiply by it outside.")
        shapes = list(map(self.shape_of, operands))
        words, output = _spelled_out(str(subscripts), list(map(len, shapes)))
        extents: dict[str, sympy.Expr] = {}
        for word, shape in zip(words, shapes, strict=True):
            extents |= {index: n for index, n in zip(word, shape, strict=True) if extents.get(index, 1) == 1}
        types = [self.sdfg.arrays[operand].dtype.as_numpy_dtype() for operand in operands]
        dtype = dace.typeclass(np.result_type(*types).type if dtype is None else getattr(dtype, "type", dtype))
        if len(operands) == 1:
            return self._rearranged(node, operands[0], words[0], output, extents)
        # A product sums only over what two operands share.
        prepared = []
        for place, (operand, word, shape) in enumerate(zip(operands, words, shapes, strict=True)):
            others = {
                i
                for n, one in enumerate(words)
                for i, m in zip(one, shapes[n], strict=True)
                if n != place and (m != 1 or extents[i] == 1)
            }
            kept = "".join(
                i
                for i, n in zip(word, shape, strict=True)
                if i in output or (i in others and (n != 1 or extents[i] == 1))
            )
            if kept != word:
                operand, kept = self.copy(operand, dtype), "".join(dict.fromkeys(kept))
                operand = self._rearranged(node, operand, word, kept, dict(zip(word, shape, strict=True)))
            prepared.append((operand, kept))
        result = self.add_array(self.get_target_name(), [extents[index] for index in output], dtype)
        state, product = self._add_state("einsum"), blas.Einsum("einsum")
        product.einsum_str, product.debuginfo = (
            f"{','.join(word for _, word in prepared)}->{output}",
            self.current_lineinfo,
        )
        for letter, (operand, _) in zip(string.ascii_lowercase, prepared, strict=False):
            product.add_in_connector(f"_{letter}")
            state.add_edge(state.add_read(operand), None, product, f"_{letter}", self.sdfg.make_array_memlet(operand))
        product.add_out_connector("_result")
        state.add_edge(product, "_result", state.add_write(result), None, self.sdfg.make_array_memlet(result))
        return result

    def _rearranged(self, node: ast.AST, name: str, word: str, output: str, extents: dict[str, sympy.Expr]) -> str:
        """An einsum of one operand: diagonals, then a sum."""
        for index, length in zip(word, self.shape_of(name), strict=True):
            for gap in (length - extents[index], extents[index] - length):
                self.requires(gap, node, f"the extents of the index {index} differ")
        order = output + "".join(index for index in dict.fromkeys(word) if index not in output)
        if order != word or order == output:
            source = name
            name = self.gather(
                name, [extents[i] for i in order], lambda at: [at[order.index(i)] for i in word], "einsum"
            )
            name = self.stand_in(name, source) if order == output else name
        if order == output:
            return name
        return self._with_shape(
            self._daces("numpy.sum", name, tuple(range(len(output), len(order)))), [extents[i] for i in output]
        )

    # ---- shapes

    def _reshape(
        self, node: ast.AST, a: str, shape: Any = None, order: Any = "C", newshape: Any = None, **more: Any
    ) -> str:
        given = shape if newshape is None else newshape
        sides = list(map(exact, given if isinstance(given, list | tuple) else [given]))
        old, desc = self.shape_of(a), self.sdfg.arrays[a]
        size = sympy.Mul(*old)
        if -1 in sides:
            rest = -sympy.Mul(*sides)
            whole = sympy.cancel(size / rest)
            sides[sides.index(-1)] = whole if sympy.denom(whole) == 1 else int_floor(size, rest)
        for gap in (size - sympy.Mul(*sides), sympy.Mul(*sides) - size):
            self.requires(gap, node, f"an array of shape {tuple(old)} cannot take the shape {tuple(sides)}")
        if str(order) not in ("C", "F"):
            raise MmaError(f"{self.place(node)}: order={str(order)!r} depends on the layout: pass 'C' or 'F'.")
        way = 1 if str(order) == "C" else -1
        packed = [math.prod(old[::way][axis + 1 :]) for axis in range(len(old))][::way]
        if not more and not all(
            n == 1 or provably_equal(own, wanted) for n, own, wanted in zip(old, desc.strides, packed, strict=False)
        ):
            a = self.stand_in(self.gather(a, old[::way], lambda at: at[::way]), a)
        return str(self._daces("numpy.reshape", a, sides, order, **more))

    def _transpose(self, node: ast.AST, a: str, axes: Any = None) -> str:
        shape = self.shape_of(a)
        order = list(range(len(shape)))[::-1] if axes is None else [int(axis) % len(shape) for axis in axes]
        if order == sorted(order):
            return a
        if 1 not in shape:  # DaCe's node cannot tell which axis that is
            return self.stand_in(self._daces("numpy.transpose", a, None if axes is None else order), a)
        turned = [shape[axis] for axis in order]
        return self.stand_in(self.gather(a, turned, lambda at: [at[i] for i in np.argsort(order)], "transpose"), a)

    def _ravel(self, node: ast.AST, a: str, order: Any = "C") -> str:
        return self._reshape(node, a, [sympy.Mul(*self.shape_of(a))], order)

    def _with_shape(self, name: str, shape: list[sympy.Expr]) -> str:
        """For a result that differs from NumPy's only in axes of length one."""
        if self.shape_of(name) == shape:
            return name
        if not self.shape_of(name):
            return self.gather(name, shape, lambda at: [])
        return self.add_view(name, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    # ---- reductions

    def _reduce(
        self,
        kind: str,
        node: ast.AST,
        a: str,
        axis: Any = None,
        *,
        keepdims: bool = False,
        dtype: Any = None,
        **more: Any,
    ) -> str:
        shape, own = self.shape_of(a), self.sdfg.arrays[a].dtype
        numpys = own.as_numpy_dtype()
        wanted = dace.typeclass(getattr(dtype, "type", dtype) or getattr(np, kind)(np.zeros(1, numpys)).dtype.type)
        # DaCe has no atomic maximum of halves, and would round a sum of them at every step.
        working = dace.float32 if wanted in (dace.float16, dace.bfloat16) else wanted
        result = self._daces(f"numpy.{kind}", a if working == own else self.copy(a, working), axis, **more)
        result = result if working == wanted else self.copy(result, wanted)
        axes = range(len(shape)) if axis is None else [int(one) % len(shape) for one in np.atleast_1d(axis)]
        if kind in ("max", "min") and not more:
            self.requires(sympy.Mul(*(shape[one] for one in axes)) - 1, node, f"an empty array has no {kind}imum")
        kept = [sympy.S.One if place in axes else n for place, n in enumerate(shape) if keepdims or place not in axes]
        return self._with_shape(result, kept) if kept else str(result)


def _split_off_out(function: Any, node: ast.Call) -> tuple[ast.expr | None, ast.Call]:
    named = {one.arg: one.value for one in node.keywords}
    place = function.nin if isinstance(function, np.ufunc) else _PLACE_OF_OUT.get(function, len(node.args))
    out = named.get("out") or (node.args[place] if len(node.args) == place + 1 else None)
    if out is None or "where" in named or getattr(function, "nout", 1) > 1:
        return None, node
    call = ast.Call(node.func, node.args[:place], [one for one in node.keywords if one.arg != "out"])
    out = out.elts[0] if isinstance(out, ast.Tuple) else out
    return None if isinstance(out, ast.Constant) else out, ast.copy_location(call, node)


def _nests(one: list[sympy.Expr], other: list[sympy.Expr]) -> bool:
    """Whether one operand has the whole batch's shape, which is all that DaCe can tell."""
    return not one or not other or one == other


def _spelled_out(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """The indices of each operand and of the result, with letters for an ellipsis."""
    text = subscripts.replace(" ", "")
    np.einsum(text, *(np.zeros([1] * rank) for rank in ranks))  # raises NumPy's own complaints
    inputs, arrow, output = text.partition("->")
    spare = [letter for letter in string.ascii_letters if letter not in text]
    counts = [rank - len(word.replace("...", "")) for word, rank in zip(inputs.split(","), ranks, strict=True)]
    words = [
        word.replace("...", "".join(spare[:count][::-1])) for word, count in zip(inputs.split(","), counts, strict=True)
    ]
    implied = "..." + "".join(sorted(index for index in inputs if index.isalpha() and inputs.count(index) == 1))
    return words, (output if arrow else implied).replace("...", "".join(spare[: max(counts)][::-1]))
