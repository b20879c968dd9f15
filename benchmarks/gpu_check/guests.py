"""How calls behave beside CuPy, torch and JAX on a real GPU. Each group of checks runs in a process of its own."""

import ctypes
import functools
import gc
import importlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dace
import numpy as np
import pytest

import sdfg_mma
from sdfg_mma import MmaError

SIDE = 2048
M, N = dace.symbol("M"), dace.symbol("N")
Check = Callable[[Any], None]  # which gets the group's library
_SPIN = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'


@dace.program
def chained(A: dace.float16[SIDE, SIDE], B: dace.float16[SIDE, SIDE], C: dace.float32[SIDE, SIDE]):
    C[:] = (A @ B) @ B  # needs tensor maps, and workspace for its temporary


@dace.program
def conjugable(A: dace.complex64[32, 32], B: dace.complex64[32, 32]):
    return A @ B


@dace.program
def narrow(A: dace.float8_e4m3fn[128, 128], B: dace.bfloat16[128, 128], C: dace.float32[128, 128]):
    C[:] = A @ A
    return B @ B


@dace.program
def mapped(A: dace.float16[M, 16], B: dace.float16[16, N], y: dace.float16[M]):
    T = A @ B + 1
    y[:] = T[:, N - 1]


@dace.program
def factorized(A: dace.float64[N, N], B: dace.float64[N, 3], x: dace.float64[N]):
    return np.linalg.cholesky(A @ A.T) @ B, np.linalg.solve(A, B), np.linalg.solve(A, x), np.linalg.inv(A)


@functools.cache
def _run() -> Any:
    return sdfg_mma.compile(chained, device="gpu")


def _operands(library: Any, value: int) -> tuple[Any, Any, Any]:
    """B is the identity, so C becomes `value`."""
    where = {"device": "cuda"} if library.__name__ == "torch" else {}
    return (
        library.full((SIDE, SIDE), value, dtype=library.float16, **where),
        library.eye(SIDE, dtype=library.float16, **where),
        library.zeros((SIDE, SIDE), dtype=library.float32, **where),
    )


def _expect(*sets: tuple[Any, Any, Any]) -> None:
    _wait()
    for a, _, c in sets:
        assert bool((c == a).all()) and bool((c != 0).all())


def _wait() -> None:
    importlib.import_module("cupy").cuda.Device().synchronize()


def _hold_up_stream() -> None:
    """CuPy's current one, for about a tenth of a second."""
    importlib.import_module("cupy").RawKernel(_SPIN, "spin")((1,), (1,), (np.int64(2 * 10**8),))


def _in_new_thread(function: Callable[..., Any], *arguments: Any) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *arguments).result()


# ---- CuPy


def first_calls_in_new_threads(cupy: Any) -> None:
    plain, prepared = _operands(cupy, 1), _operands(cupy, 2)
    _in_new_thread(_run(), *plain)
    _in_new_thread(_run().prepare(*prepared))
    _expect(plain, prepared)


def streams_that_die_with_work_queued(cupy: Any) -> None:
    def work(operands: Any, new_stream: Callable[[], Any]) -> None:
        cupy.cuda.Device().use()
        with new_stream():
            _hold_up_stream()
            for _ in range(20):
                _run()(*operands)

    for new_stream in (lambda: cupy.cuda.Stream(non_blocking=True), lambda: cupy.cuda.Stream.ptds):
        in_turn, at_once = ([_operands(cupy, value) for value in range(1, 5)] for _ in range(2))
        _wait()
        for operands in in_turn:
            _in_new_thread(work, operands, new_stream)
        with ThreadPoolExecutor(len(at_once)) as threads:
            list(threads.map(work, at_once, [new_stream] * len(at_once)))
        _expect(*in_turn, *at_once)


def a_temporary_past_2_to_the_31(cupy: Any) -> None:
    rows, columns = 2**16 + 128, 2**15
    a, y = cupy.ones((rows, 16), "f2"), cupy.zeros(rows, "f2")
    a[-128:] = 2
    sdfg_mma.compile(mapped, device="gpu", fuse=False)(a, cupy.ones((16, columns), "f2"), y)
    assert bool((y == 16 * a[:, 0] + 1).all())


def factorizations(cupy: Any) -> None:
    rng, run = np.random.default_rng(0), sdfg_mma.compile(factorized, device="gpu")
    a, b, x = rng.standard_normal((50, 50)) + 20 * np.eye(50), rng.standard_normal((50, 3)), rng.standard_normal(50)
    with pytest.raises(MmaError, match=r"singular|not positive definite"):
        run(0 * a, b, x)
    for found, expected in zip(run(*map(cupy.asarray, (a, b, x))), factorized.f(a, b, x), strict=True):
        np.testing.assert_allclose(found.get(), expected, atol=1e-11)


def dead_streams_give_their_workspace_back(cupy: Any) -> None:
    operands, pool = _operands(cupy, 1), cupy.get_default_memory_pool()
    _run()(*operands)
    before = pool.used_bytes()
    for _ in range(16):
        with cupy.cuda.Stream():
            _run()(*operands)
    assert pool.used_bytes() > before
    gc.collect()
    _run()(*operands)
    assert pool.used_bytes() == before


# ---- torch


def lazy_bits_and_autograd(torch: Any) -> None:
    run = sdfg_mma.compile(conjugable, device="gpu")
    a, b = (torch.randn(32, 32, dtype=torch.complex64, device="cuda") for _ in range(2))
    for view in (a.conj(), torch._neg_view(a), a.T, a.cpu().conj()):
        torch.testing.assert_close(run(view, b).cuda(), view.cuda() @ b, rtol=0, atol=1e-3)
    with pytest.raises(MmaError, match="grad"):
        run(a.requires_grad_(), b)
    operands = _operands(torch, 1)
    version = operands[2]._version
    _run()(*operands)
    assert operands[2]._version > version


def types_that_numpy_lacks(torch: Any) -> None:
    run = sdfg_mma.compile(narrow, device="gpu")
    for device in ("cuda", "cpu"):
        ones, c = (torch.ones(128, 128, device=device) for _ in range(2))
        returned = run(ones.to(torch.float8_e4m3fn), ones.bfloat16(), c)
        assert returned.dtype == torch.bfloat16 and bool((returned == 128).all()) and bool((c == 128).all())


def a_call_in_autograds_thread(torch: Any) -> None:
    call, x = _run().prepare(*(operands := _operands(torch, 3))), torch.ones(1, device="cuda", requires_grad=True)
    (y := 2 * x).register_hook(lambda _: call())
    y.sum().backward()
    _expect(operands)


def cupys_stream_beside_torchs(torch: Any) -> None:
    cupy, (_, b, c) = importlib.import_module("cupy"), _operands(torch, 0)
    _run()(a := _operands(cupy, 0)[0], b, c)
    _wait()
    _hold_up_stream()
    a.fill(2)
    with torch.cuda.stream(torch.cuda.Stream()):
        _run()(a, b, c)
    a.fill(5)  # must wait for the call in turn
    _wait()
    assert bool((c == 2).all())


def captured_graphs_replay_side_by_side(torch: Any) -> None:
    """A program's first call is captured, and another program is collected meanwhile."""
    sets, graphs = [_operands(torch, value) for value in (1, 2)], [torch.cuda.CUDAGraph() for _ in range(2)]
    doomed = [sdfg_mma.compile(chained, device="gpu")]
    doomed[0](*_operands(torch, 1))
    for operands, graph in zip(sets, graphs, strict=True):
        call = _run().prepare(*operands)
        _wait()
        with torch.cuda.graph(graph):
            doomed.clear()
            gc.collect()
            call()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        _expect(*sets)


def workspace_when_torch_holds_all_memory(torch: Any) -> None:
    _run()(*(operands := _operands(torch, 1)))
    operands[2].zero_()
    _wait()
    hoard = torch.empty(torch.cuda.mem_get_info()[0] - 2**22, dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        with pytest.raises(MmaError, match="memory"):
            _run()(*operands)
        del hoard  # which only torch's allocator can have again
        _run()(*operands)
    _expect(operands)


# ---- JAX


def choosing_a_tiling_makes_no_context(_: Any) -> None:
    sdfg_mma.optimize(chained.to_sdfg())
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    assert not is_active.value


def jax_arrays_as_inputs(jax: Any) -> None:
    a, b, c = _operands(importlib.import_module("cupy"), 4)
    _run()(jax.numpy.asarray(a.get()), jax.numpy.asarray(b.get()), c)
    _expect((a, b, c))


ALONE = "torch_memory"  # it takes the whole card
GROUPS: dict[str, list[Check]] = {  # each name starts with its library's
    "cupy_streams": [
        first_calls_in_new_threads,
        streams_that_die_with_work_queued,
        dead_streams_give_their_workspace_back,
    ],
    "cupy_large": [a_temporary_past_2_to_the_31],
    "cupy_solvers": [factorizations],
    "torch_tensors": [lazy_bits_and_autograd, types_that_numpy_lacks],
    "torch_streams": [a_call_in_autograds_thread, cupys_stream_beside_torchs],
    "torch_graphs": [captured_graphs_replay_side_by_side],
    "jax_inputs": [choosing_a_tiling_makes_no_context, jax_arrays_as_inputs],
    ALONE: [workspace_when_torch_holds_all_memory],
}


def check_group(name: str) -> dict[str, Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other jobs share the card
    library = importlib.import_module(name.partition("_")[0])
    for check in GROUPS[name]:
        check(library)
    return {"checks": len(GROUPS[name])}
