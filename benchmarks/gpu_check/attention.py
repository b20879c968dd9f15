"""Attention from NumPy's lines, beside torch's back ends, Triton and FlexAttention."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import dace

from benchmarks.gpu_check import compile_whole, has_torch_for_gpus, targets
from benchmarks.gpu_check.timing import ratios
from cases.attention import arguments_of, capped_attention, softmax_attention
from sdfg_mma.runtime.clock import interleaved

Call = Callable[[], Any]
_TOKENS, _WIDTH = 16384, 2048  # of a call, as in FlashAttention-3's paper
_LENGTHS = 1024, 4096, 16384
_CAP = 20  # as in `capped_attention`
_KINDS = {f"attention_{head}{kind}": (head, kind) for head in (64, 128) for kind in ("", "_causal")}
_KINDS["attention_128_capped"] = 128, "_capped"
NAMES = tuple(_KINDS)


@functools.cache
def _program(name: str) -> Any:
    head, kind = _KINDS[name]
    if kind == "_capped":
        return capped_attention(dace.bfloat16, head)
    return softmax_attention(dace.bfloat16, head, causal=bool(kind))


def compile_all(name: str, device: str) -> list[Any]:
    return [compile_whole(_program(name), device)]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    """A rehearsal has torch on the host, one small size, and no clock."""
    import torch

    (head, kind), (run,), on_gpu = _KINDS[name], compile_all(name, device), device == "gpu"
    if on_gpu and not has_torch_for_gpus():
        yield {"sizes": "none: torch has no CUDA"}
        return
    for length in (_LENGTHS[: 2 if kind == "_capped" else None]) if on_gpu else (40,):
        batch, heads = (_TOKENS // length, _WIDTH // head) if on_gpu else (1, 2)
        shapes = dict.fromkeys(("Q", "K", "V", "Out"), (batch, heads, length, head)) | {"bias": (heads, length, length)}
        names = arguments_of(_program(name), dict.fromkeys("BHS", 1))
        arrays = {
            key: torch.randn(shapes[key], dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu") for key in names
        }
        contenders = {"ours": run.prepare(**arrays)} | _others(arrays, kind, on_gpu=on_gpu)
        contenders["ours"]()
        _check(arrays, kind)
        result: dict[str, Any] = {"sizes": f"B={batch}, H={heads}, S={length}"}
        if on_gpu:
            result |= ratios(interleaved({key: [call] for key, call in contenders.items()}))
            result["speed_over_best"] = min(value for key, value in result.items() if key.startswith("speed_over"))
            result["group"] = (targets.CAPPED if kind == "_capped" else targets.ATTENTION).name
        yield result


def _check(arrays: dict[str, Any], kind: str) -> None:
    """The last head, in float32."""
    import torch

    q, k, v, found = (arrays[name][-1, -1].float() for name in ("Q", "K", "V", "Out"))
    scores = q @ k.T / q.shape[1] ** 0.5
    if kind == "_capped":
        scores = _CAP * torch.tanh(scores / _CAP) + arrays["bias"][-1]
    if kind == "_causal":
        scores += torch.full_like(scores, -torch.inf).triu(1)
    wanted = scores.softmax(1) @ v
    assert (found - wanted).abs().max() < wanted.abs().max() / 64, "ours is wrong"


def _others(arrays: dict[str, Any], kind: str, *, on_gpu: bool) -> dict[str, Call]:
    """Those that run at these sizes."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (arrays[name] for name in "QKV")
    if kind == "_capped":

        def capped(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            return _CAP * torch.tanh(score / _CAP) + arrays["bias"][head, query, key]

        flex = torch.compile(flex_attention, dynamic=False) if on_gpu else flex_attention
        (call := functools.partial(flex, q, k, v, score_mod=capped))()
        return {"flex": call}

    def through(backend: Any) -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=bool(kind))

    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    calls: dict[str, Call] = {name: functools.partial(through, backend) for name, backend in backends.items()}
    if on_gpu and importlib.util.find_spec("triton"):
        from benchmarks.gpu_check import triton_attention

        calls["triton"] = triton_attention.prepare(q, k, v, torch.empty_like(q), causal=bool(kind))
    working = {}
    for name, call in calls.items():
        with contextlib.suppress(RuntimeError):  # a back end that this torch or this card lacks
            call()
            working[name] = call
    return working
