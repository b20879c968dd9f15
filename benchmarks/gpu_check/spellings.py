"""Products in other spellings than `A @ B`, each beside what a user would call instead."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import dace
import numpy as np

from benchmarks.gpu_check import compile_whole, has_torch_for_gpus, targets
from benchmarks.gpu_check.programs import agrees
from benchmarks.gpu_check.timing import ratios
from cases.whole_programs import WHOLE, Case, without_halves
from sdfg_mma.runtime.clock import interleaved

M, N, K = map(dace.symbol, "MNK")
Arrays = dict[str, Any]
Call = Callable[[], Any]


@dace.program
def in_loops(A: dace.float64[M, K], B: dace.float64[K, N], Y: dace.float64[M, N]):
    for i in range(M):
        for j in range(N):
            Y[i, j] = 0
            for k in range(K):
                Y[i, j] += A[i, k] * B[k, j]


@dace.program
def in_one_line(A: dace.float64[M, K], B: dace.float64[K, N], Y: dace.float64[M, N]):
    Y[:] = A @ B


@dace.program
def whole_gram(X: dace.float64[M, N], Z: dace.float64[M, N], Gm: dace.float64[N, N]):
    Gm[:] = X.T @ Z


_NEST = Case(in_loops, dict.fromkeys("MNK", 40), dict.fromkeys("MNK", 4096), in_one_line)
_CASES = {
    "spelled_conv3x3": (WHOLE["conv3x3"], targets.CONVOLUTION),
    "spelled_conv3x3_map": (WHOLE["conv3x3_map"], targets.CONVOLUTION),
    "spelled_ccsd": (WHOLE["ccsd"], targets.CONTRACTION),
    "spelled_gram": (WHOLE["gram"], targets.GRAM[0]),
    "spelled_sem_laplace": (WHOLE["sem_laplace"], targets.SMALL_TENSORS),
    "spelled_dg_volume": (WHOLE["dg_volume"], targets.SMALL_TENSORS),
    "spelled_nest": (_NEST, targets.NEST),
}
NAMES = tuple(_CASES)


def compile_all(name: str, device: str) -> list[Any]:
    case, _ = _CASES[name]
    bare = {in_loops: [in_one_line], WHOLE["gram"].program: [whole_gram]}.get(case.program, [])
    return [compile_whole(program, device) for program in (case.program, *bare)]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    """A rehearsal has NumPy for CuPy, torch on the host, and no clock."""
    (case, group), on_gpu = _CASES[name], device == "gpu"
    library, sizes = (__import__("cupy"), case.large) if on_gpu else (np, case.small)
    drawn, (run, *bare) = case.arguments(sizes), compile_all(name, device)
    own, expected = ({key: library.array(array) for key, array in drawn.items()} for _ in range(2))
    in_library = functools.partial(case.function(sizes, library), *(expected := without_halves(expected)).values())
    contenders = {"ours": run.prepare(**own, **sizes)}
    in_library()
    contenders["ours"]()
    assert agrees(own, expected), "ours is wrong"
    if bare:
        contenders["bare"] = bare[0].prepare(**own, **({"Z": own["X"].copy()} if "X" in own else {}), **sizes)
    if group is targets.CONVOLUTION and (has_torch_for_gpus() or not on_gpu):
        contenders["cudnn"] = _convolution(own, expected)
    if group is targets.CONTRACTION:
        contenders["cupy"] = in_library
    if group is targets.GRAM[0] and on_gpu:
        contenders["cublas"] = functools.partial(
            __import__("cupy.cublas").cublas.syrk, "T", own["X"], own["Gm"], lower=True
        )
    if group is targets.SMALL_TENSORS:
        moved = sum(array.nbytes for array in own.values()) + own.get("R", library.empty(0)).nbytes  # that is read too
        contenders["copy"] = functools.partial(library.copyto, *library.zeros((2, moved // 16), np.int64))
    for call in contenders.values():
        call()
    result: dict[str, Any] = {"sizes": ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())}
    if on_gpu:
        result |= {"group": group.name} | ratios(interleaved({key: [call] for key, call in contenders.items()}))
        if "copy" in contenders:  # it moves as many bytes as the program must
            result["bandwidth_over_copy"] = round(2 * result["bandwidth_over_copy"], 3)
    yield result


def _convolution(arrays: Arrays, expected: Arrays) -> Call:
    """Channels last, at full precision. It writes the operands' type, which for halves is half of our bytes."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    images = torch.from_dlpack(arrays["X"]).permute(0, 3, 1, 2)
    filters = torch.from_dlpack(arrays["Wt"]).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    call = functools.partial(torch.nn.functional.conv2d, images, filters)
    wanted = torch.from_dlpack(expected["Y"]).permute(0, 3, 1, 2)
    assert (call() - wanted).abs().max() < wanted.abs().max() / 64, "cuDNN is wrong"
    return call
