"""Products. Those that DaCe would lower to one of the wrong views become an Einsum node."""

import ast
import string
from typing import Any

import dace
import numpy as np
import sympy
from dace.libraries import blas

from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.shapes import Shapes


class Products(Shapes):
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
            return self.daces("numpy.dot", a, b) if is_plain else self._einsum(node, "k,k", a, b)
        return self._matmul(node, a, b) if len(right) <= 2 else self._tensordot(node, a, b, ([-1], [-2]))

    def _outer(self, node: ast.AST, a: str, b: str) -> str:
        column = self._reshape(node, a, [sympy.Mul(*self.shape_of(a)), 1])
        return self.ufunc(node, np.multiply, column, self._ravel(node, b))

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
            return self.daces("numpy.tensordot", a, b, pairs, **more)
        return self._einsum(node, f"{''.join(left)},{''.join(right)}->{free}", a, b)

    def _einsum(
        self, node: ast.AST, subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False, **more: Any
    ) -> Any:
        if more:  # DaCe's own arguments
            return self.daces("numpy.einsum", subscripts, *operands, dtype=dtype, **more)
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
            self.requires_equal(length, extents[index], node, f"the extents of the index {index} differ")
        order = output + "".join(index for index in dict.fromkeys(word) if index not in output)
        if order != word or order == output:
            source = name
            name = self.gather(
                name, [extents[i] for i in order], lambda at: [at[order.index(i)] for i in word], "einsum"
            )
            name = self.stand_in(name, source) if order == output else name
        if order == output:
            return name
        return self.with_shape(
            self.daces("numpy.sum", name, tuple(range(len(output), len(order)))), [extents[i] for i in output]
        )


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
