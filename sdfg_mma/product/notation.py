"""What each kind of DaCe node computes, in einsum's notation."""

import itertools
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy
from dace.libraries import blas
from dace.libraries.linalg import TensorDot

from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.graph.extents import canonical, upper_bound
from sdfg_mma.product.structured import StructuredProduct
from sdfg_mma.product.tensor import Indices

_BATCH = string.ascii_uppercase
_UNKNOWN_EXTENT = 100  # only orders the products


def indices_of(node: Any, lengths: Sequence[list[sympy.Expr]]) -> list[Indices]:
    """An index for each dimension of A, B and the result, whose memlets have these lengths.

    A memlet does not tell a dimension of extent 1 from one that is indexed away, so every reading is tried. The best
    has the fewest extents that contradict each other, then the fewest that may, then the most dimensions.
    """
    readings: list[tuple[tuple[int, int], int, int, list[Indices]]] = []
    for kept in itertools.product(*map(_ways_to_squeeze, lengths)):
        if (words := _words(node, *map(len, kept))) is not None:
            named = [dict(zip(axes, word, strict=True)) for axes, word in zip(kept, words, strict=True)]
            indices = [tuple(map(names.get, range(len(own)))) for names, own in zip(named, lengths, strict=True)]
            indices = _broadcast(node, indices, lengths)
            readings.append((_disagreement(indices, lengths), -sum(map(len, kept)), len(readings), indices))
    if not readings:
        shapes = ", ".join(str(tuple(own)) for own in lengths)
        raise UnsupportedProduct(f"operands and result of the shapes {shapes} make no product; correct their ranks")
    return min(readings)[-1]


def einsum_words(text: str) -> tuple[list[str], str]:
    """The indices of each input, and of the result."""
    inputs, arrow, output = text.replace(" ", "").partition("->")
    if not (inputs + output).replace(",", "").isalpha():
        raise UnsupportedProduct(f"its einsum_str is {text!r}; name every index by a letter")
    implied = sorted(index for index in inputs if index != "," and inputs.count(index) == 1)
    if len(set(output)) < len(output):
        raise UnsupportedProduct(f"its einsum_str {text!r} repeats an index in the result; name each once")
    return inputs.split(","), output if arrow else "".join(implied)


def pairwise_order(
    words: Sequence[Sequence[str]], output: Sequence[str], extents: dict[str, Any]
) -> list[tuple[int, ...]]:
    """Pairs of positions in the list of pending operands, to whose end each result goes."""
    numbers, operands = {index: number for number, index in enumerate(extents)}, list[Any]()
    for word in words:
        shape = [upper_bound(extents[index]) or _UNKNOWN_EXTENT for index in word]
        operands += [np.broadcast_to(np.int8(0), shape), [numbers[index] for index in word]]
    path = np.einsum_path(*operands, [numbers[index] for index in output], optimize=("greedy", 2**62))[0][1:]
    return path if all(len(step) == 2 for step in path) else [(0, 1)] * (len(words) - 1)


def _ways_to_squeeze(lengths: list[sympy.Expr]) -> Iterator[list[int]]:
    """Leading dimensions go first."""
    for keeps in itertools.product(*([False, True] if length == 1 else [True] for length in lengths)):
        yield list(itertools.compress(range(len(lengths)), keeps))


def _words(node: Any, a: int, b: int, y: int) -> Sequence[str] | None:
    """For operands of these ranks; None if the node takes none such."""
    words: Sequence[str]
    if isinstance(node, blas.Einsum):
        inputs, output = einsum_words(node.einsum_str)
        words = *inputs, output
    elif isinstance(node, StructuredProduct):
        words = node.words
    elif isinstance(node, TensorDot):
        words = _tensordot_words(node, a, b)
    elif isinstance(node, blas.Dot):
        words = "k", "k", ""
    elif isinstance(node, blas.Gemv):
        words = "km" if node.transA else "mk", "k", "m"
    else:
        batches = [_BATCH[: max(0, rank - 2)][::-1] for rank in (a, b)]
        left = "k" if a == 1 else batches[0] + ("km" if node.transA else "mk")
        right = "k" if b == 1 else batches[1] + ("nk" if node.transB else "kn")
        words = left, right, max(batches, key=len) + "m" * (a > 1) + "n" * (b > 1)
    return words if tuple(map(len, words)) == (a, b, y) else None


def _tensordot_words(node: TensorDot, a: int, b: int) -> Sequence[str]:
    left, right = list(string.ascii_lowercase[:a]), list(string.ascii_uppercase[:b])
    if any(not -rank <= axis < rank for rank, axes in ((a, node.left_axes), (b, node.right_axes)) for axis in axes):
        return ()
    for own, other in zip(node.left_axes, node.right_axes, strict=True):
        right[other] = left[own]
    free = [index for index in left + right if (index in left) != (index in right)]
    order = node.permutation or range(len(free))
    return ("".join(left), "".join(right), "".join(free[axis] for axis in order)) if len(order) == len(free) else ()


def _broadcast(node: Any, indices: list[Indices], lengths: Sequence[list[sympy.Expr]]) -> list[Indices]:
    """An input does not run over a batch index in which its extent is 1 and the result's is not."""
    if isinstance(node, TensorDot):
        return indices
    stretchable = _BATCH if not isinstance(node, blas.Einsum) else string.ascii_letters
    long = {index for index, length in zip(indices[2], lengths[2], strict=True) if index and length != 1}
    long &= set(stretchable)
    inputs = (zip(own, sizes, strict=True) for own, sizes in zip(indices[:2], lengths, strict=False))
    return [*(tuple(None if index in long and n == 1 else index for index, n in own) for own in inputs), indices[2]]


def _disagreement(indices: list[Indices], lengths: Sequence[list[sympy.Expr]]) -> tuple[int, int]:
    extents: dict[str | None, sympy.Expr] = {}
    dimensions = zip(itertools.chain(*indices), itertools.chain(*lengths), strict=True)
    gaps = [canonical(extents.setdefault(index, length) - length) for index, length in dimensions]
    return sum(gap.is_number and gap != 0 for gap in gaps), sum(not gap.is_number for gap in gaps)
