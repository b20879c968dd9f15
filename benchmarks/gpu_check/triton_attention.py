"""Attention as one writes it in Triton, to time and to compare inner loops with."""

import math
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def attention(
    Q, K, V, Out, length, scale, QUERIES: tl.constexpr, KEYS: tl.constexpr, HEAD: tl.constexpr, CAUSAL: tl.constexpr
):
    """For lengths that the tiles divide. `scale` includes log2(e)."""
    start = tl.program_id(1).to(tl.int64) * length * HEAD + tl.arange(0, HEAD)[None, :]
    rows = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    own = start + rows * HEAD
    queries = tl.load(Q + own)
    largest, total = tl.full((QUERIES,), float("-inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, HEAD), tl.float32)
    for key in range(0, (tl.program_id(0) + 1) * QUERIES if CAUSAL else length, KEYS):
        block = start + (key + tl.arange(0, KEYS))[:, None] * HEAD
        scores = tl.dot(queries, tl.load(K + block).T)
        if CAUSAL:
            scores = tl.where(rows >= key + tl.arange(0, KEYS)[None, :], scores, float("-inf"))
        new = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, repair = tl.exp2(scores * scale - new[:, None]), tl.exp2(largest - new)
        largest, total = new, total * repair + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(queries.dtype), tl.load(V + block), mixed * repair[:, None])
    tl.store(Out + own, (mixed / total[:, None]).to(queries.dtype))


def prepare(q: Any, k: Any, v: Any, out: Any, *, causal: bool) -> Callable[[], Any]:
    batch, heads, length, head = q.shape
    launch, scale = attention[length // 128, batch * heads], math.log2(math.e) / math.sqrt(head)
    return lambda: launch(q, k, v, out, length, scale, 128, 128, head, causal, num_warps=8, num_stages=3)


def sass_of(head: int, keys: int, folder: Path) -> str:
    """For bfloat16 on sm_90, with 64 queries for each warpgroup."""
    constants = {"QUERIES": 128, "KEYS": keys, "HEAD": head, "CAUSAL": False}
    signature = dict.fromkeys(["Q", "K", "V", "Out"], "*bf16") | {"length": "i32", "scale": "fp32"}
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(5)}
    source = triton.compiler.ASTSource(attention, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8, "num_stages": 2})
    (file := folder / "triton.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
