"""Compiling a plain function, and comparing it with what NumPy makes of the same."""

import dace
import numpy as np

import sdfg_mma
from cases.oracle import check_like_numpy, plain_function
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase


def values(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def compiled(function, *example, arch="sm_80", **options):
    return sdfg_mma.compile(dace.program(function), arch, "emulator", example=example or None, **options)


def agrees(function, *arguments, rtol=0, **options):
    run = compiled(function, *arguments, **options)
    check_like_numpy(run, plain_function(dace.program(function), {}), *arguments, rtol=rtol)
    return run


def agrees_at(function, *calls, **options):
    """Each call is the arguments and the symbols."""
    run = compiled(function, **options)
    for arguments, symbols in calls:
        check_like_numpy(run, plain_function(dace.program(function), symbols), *arguments, **symbols)
    return run


def fused_and_saved(function, *example, arch="sm_90"):
    """A graph with our fused nodes, which has been through a file."""
    sdfg = dace.program(function).to_sdfg(*example)
    Job(sdfg, Options.parse(arch)).run(Phase.NORMALIZE, Phase.FUSE)
    sdfg.save("fused.sdfg")
    return dace.SDFG.from_file("fused.sdfg")


def agrees_with_tiling(function, arguments, arch, dtype, **fields):
    """Fused as by default, and then expanded with this tiling. `n` picks wgmma of that width."""
    gpu, width = sdfg_mma.get_arch(arch), fields.pop("n", None)
    usable = (one for one in gpu.instructions if one.input_type == dtype and one.is_asynchronous == bool(width))
    tiling = sdfg_mma.MmaTiling(instruction=next(one for one in usable if width in (None, one.n)), **fields)
    run = sdfg_mma.compile(fused_and_saved(function, *arguments, arch=arch), arch, "emulator", tiling=tiling)
    check_like_numpy(run, plain_function(dace.program(function), {}), *arguments)
    return run
