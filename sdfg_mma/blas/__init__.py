"""Triangular and symmetric products, as functions to call in a dace.program."""

from sdfg_mma.blas import frontend, pure  # noqa: F401  (they register with DaCe)
from sdfg_mma.blas.functions import symm, symv, syrk, trmm

__all__ = ["symm", "symv", "syrk", "trmm"]
