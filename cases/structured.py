"""Triangular and symmetric products: operands with NaN wherever nothing is stored, and what BLAS makes of them."""

import itertools
from dataclasses import dataclass, field

import dace
import numpy as np
from scipy.linalg import blas

from cases.configurations import widened
from cases.graphs import GPU, graph_of
from sdfg_mma.nodes import Symm, Symv, Trmm

BOTH, SIDES = (False, True), ("left", "right")


@dataclass(frozen=True)
class Call:
    kind: type
    flags: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.kind.__name__, *(f"{key}={value}" for key, value in self.flags.items())])

    def with_flags(self, **more):
        return Call(self.kind, self.flags | more)

    def shape(self, side, other):
        return (side,) if self.kind is Symv else (other, side) if self.flags.get("side") == "right" else (side, other)

    def poisoned(self, a):
        """All that BLAS must not read becomes NaN."""
        unread = np.triu(np.ones(a.shape, bool), 0 if self.flags.get("unit_diagonal") else 1)
        a = a.copy()
        a[unread if self.flags["lower"] else unread.T] = np.nan
        if self.flags.get("hermitian") and a.dtype.kind == "c":
            np.fill_diagonal(a.imag, np.nan)
        return a

    def expected(self, a, b, c):
        """By SciPy's BLAS, in complex128."""
        flags, (a, b) = self.flags, (np.nan_to_num(widened(one)).astype(complex) for one in (a, b))
        common = {"lower": flags["lower"], "side": flags.get("side") == "right"}
        if self.kind is Trmm:
            trans = "NTC".index(flags.get("trans", "N"))
            product = blas.ztrmm(1, a, b, trans_a=trans, diag=flags.get("unit_diagonal", False), **common)
        else:
            routine = blas.zhemm if flags.get("hermitian") else blas.zsymm
            product = routine(1, a, b.reshape(len(b), -1), **common).reshape(b.shape)
        total = flags.get("alpha", 1) * product + (flags["beta"] * widened(c) if flags.get("beta") else 0)
        return total if c.dtype.kind == "c" else total.real


def _combinations(kind, **choices):
    return [Call(kind, dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())]


TRMMS = _combinations(Trmm, lower=BOTH, side=SIDES, trans="NTC", unit_diagonal=BOTH)
SYMMS = _combinations(Symm, lower=BOTH, side=SIDES, hermitian=BOTH)
SYMVS = _combinations(Symv, lower=BOTH, hermitian=BOTH)


def graph_for(calls, dtype, side, other, *, result=None, storage=GPU, a_strides=()):
    """One node for each call, on the arrays A0, B0, C0, A1 and so on."""
    arrays, steps = {}, []
    for i, call in enumerate(calls):
        shape, node = call.shape(side, other), call.kind(f"call_{i}", **call.flags)
        arrays |= {f"A{i}": ((side, side), dtype, *a_strides), f"B{i}": (shape, dtype)}
        arrays[f"C{i}"] = shape, result or dtype
        steps.append((node, {name: f"{name[1].upper()}{i}" for name in node.in_connectors}, {"_c": f"C{i}"}))
    return graph_of(arrays, steps, storage)


def check_calls(run, sdfg, calls, side, other, **symbols):
    """With small integers, so that every result is exact until it is rounded."""
    rng, arguments, expected = np.random.default_rng(side), {}, []

    def draw(name, shape):
        desc = sdfg.arrays[name]
        values = rng.integers(-2, 3, shape) + (1j * rng.integers(-2, 3, shape) if "complex" in str(desc.dtype) else 0)
        return values.astype(desc.dtype.as_numpy_dtype())

    for i, call in enumerate(calls):
        a, shape = call.poisoned(draw(f"A{i}", (side, side))), call.shape(side, other)
        b, c = draw(f"B{i}", shape), draw(f"C{i}", shape)
        if not call.flags.get("beta"):
            c[...] = np.nan
        is_column_major = dace.symbolic.symstr(sdfg.arrays[f"A{i}"].strides[0]) == "1"
        arguments |= {f"A{i}": np.asfortranarray(a) if is_column_major else a, f"B{i}": b, f"C{i}": c}
        expected.append(call.expected(a, b, c).astype(c.dtype))
    run(**arguments, **symbols)
    for i, call in enumerate(calls):
        np.testing.assert_array_equal(widened(arguments[f"C{i}"]), widened(expected[i]), err_msg=str(call))
