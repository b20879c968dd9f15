"""Compiling a plain function, and comparing it with what NumPy makes of the same."""

import dace
import numpy as np

import sdfg_mma
from cases.oracle import check_like_numpy, plain_function


def values(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def compiled(function, *example, **options):
    return sdfg_mma.compile(dace.program(function), "sm_80", "emulator", example=example or None, **options)


def agrees(function, *arguments, rtol=0, **options):
    run = compiled(function, *arguments, **options)
    check_like_numpy(run, plain_function(dace.program(function), {}), *arguments, rtol=rtol)
    return run


def agrees_at(function, *calls):
    """Each call is the arguments and the symbols."""
    run = compiled(function)
    for arguments, symbols in calls:
        check_like_numpy(run, plain_function(dace.program(function), symbols), *arguments, **symbols)
    return run
