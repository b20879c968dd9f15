"""One small graph for each main loop, a chain and a fused epilogue. Their tilings are fixed where they can be."""

import dace
import numpy as np

import sdfg_mma
from cases.structured import SYMVS, graph_for
from sdfg_mma import MmaTiling, TensorLayout
from sdfg_mma.arch.instructions import instruction_named

M = dace.symbol("M")
f16, f32 = dace.float16, dace.float32
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"


def _tiling(instruction, **fields):
    return MmaTiling(instruction=instruction_named(instruction), **fields)


def _product(arch, tiling, m, n, k):
    layouts = (TensorLayout(shape) for shape in ((m, k), (k, n), (m, n)))
    return sdfg_mma.expand_mma_standalone(arch, tiling, *layouts, "float16", "float32")


def _optimized(sdfg, **options):
    sdfg_mma.optimize(sdfg, "sm_80", **options)
    return sdfg


@dace.program
def layer(A: f16[40, 32], B: f16[32, 24], bias: f16[24], Y: f16[40, 24]):
    Y[:] = np.maximum(A @ B + bias, 0)


@dace.program
def chain(S: f16[16, 16], Q: f16[M, 16, 8], F: f16[M, 8, 8], Y: f16[M, 16, 8]):
    for e in dace.map[0:M]:
        Y[e] += S @ Q[e] @ F[e]


EXPANSIONS = {
    "direct": lambda: _product("sm_80", _tiling(_MMA, wave_tile=(1, 2), warps=(2, 1)), M, 24, 40),
    "vector": lambda: _product("sm_80", _tiling("streaming.B.across.8x8.float32", k_warps=2, k_depth=16), 1, 72, 40),
    "symmetric": lambda: _optimized(graph_for([SYMVS[2]], "float32", 136, 1)),
    "pipelined": lambda: _product(
        "sm_80", _tiling(_MMA, main_loop="pipelined", wave_tile=(2, 4), k_depth=32, stages=2), 40, 32, 104
    ),
    "warp_specialized": lambda: _product(
        "sm_90", _tiling("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16", stages=2), 72, 64, 200
    ),
    "chain": lambda: _optimized(chain.to_sdfg()),
    "epilogue": lambda: _optimized(layer.to_sdfg(), tiling=_tiling(_MMA)),
}
