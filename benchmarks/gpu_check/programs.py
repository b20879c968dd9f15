"""Whole programs beside the same text in CuPy, in stock DaCe after `auto_optimize`, and under `torch.compile`."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dace
import numpy as np

from benchmarks.gpu_check import compile_whole, has_torch_for_gpus, targets
from benchmarks.gpu_check.timing import compile_variant, ratios
from cases.whole_programs import LONE, WHOLE, Case, largest_error, without_halves
from sdfg_mma.runtime.clock import interleaved

_CASES = {f"program_{name}": case for name, case in (WHOLE | LONE).items()}
NAMES = tuple(_CASES)
_UNITS = 1024  # of a result's precision: contenders round and add in other orders
_IN_HALVES = 2**-6  # of the largest element
Arrays = dict[str, Any]
Call = Callable[[], Any]


def compile_all(name: str, device: str) -> list[Any]:
    case = _CASES[name]
    if device == "gpu" and case not in LONE.values():
        _attempt(functools.partial(_stock, case), {}, "dace")
    return [compile_whole(case.program, device)]


def measure(name: str, device: str) -> Iterator[dict[str, Any]]:
    """A contender that fails, or is wrong, is named and left out. A rehearsal has NumPy for CuPy, and no clock."""
    case, on_gpu = _CASES[name], device == "gpu"
    library, sizes = (__import__("cupy"), case.large) if on_gpu else (np, case.small)
    drawn, run, is_lone = case.arguments(sizes), compile_whole(case.program, device), case in LONE.values()

    def arrays() -> Arrays:
        return {key: library.array(array) for key, array in drawn.items()}

    function, expected = case.function(sizes, library), without_halves(arrays())
    function(*expected.values())
    (ours := run.prepare(**(own := arrays()), **sizes))()
    assert agrees(own, expected), "ours is wrong"
    result = {"sizes": ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())}
    if not on_gpu:
        yield result
        return

    contenders, left_out = {"ours": [ours]}, dict[str, str]()
    rivals = {} if is_lone else {"dace": _in_stock_dace} | ({"torch": _in_torch} if has_torch_for_gpus() else {})
    for rival, prepare in rivals.items():
        if call := _attempt(functools.partial(_checked, prepare, case, arrays(), expected), left_out, rival):
            contenders[rival] = [call]
    if is_lone:
        contenders["copy"] = [_copy(library, own)]
    else:
        (in_library := functools.partial(function, *arrays().values()))()
        contenders["cupy"] = [in_library]
    if case is WHOLE["w8a16"]:
        bare = compile_variant(targets.VARIANTS["f16_RC"], device)
        contenders["float16"] = [bare.prepare(A=own["X"], B=own["Wq"].astype(np.float16).T, Y=own["Y"])]
    found = ratios(interleaved(contenders))
    if is_lone:  # the copy was of X alone
        moved = sum(array.nbytes for array in own.values()) / own["X"].nbytes
        found["bandwidth_over_copy"] = round(found["bandwidth_over_copy"] * moved, 3)
    else:
        found["speed_over_best"] = min(found["speed_over_cupy"], found.get("speed_over_dace", np.inf))
    group = targets.LONE if is_lone else targets.PROGRAMS[0]
    yield {"group": group.name, "left_out": "; ".join(map(": ".join, left_out.items()))} | result | found


def agrees(found: Arrays, expected: Arrays, *, rounds_to_halves: bool = False) -> bool:
    for name in (name for name, array in expected.items() if array.dtype.kind != "i"):
        unit = float(np.finfo(found[name].dtype).eps)
        allowed = _IN_HALVES / unit if rounds_to_halves else min(_UNITS, _IN_HALVES / unit)
        if not largest_error(found, {name: expected[name]}) < allowed:
            return False
    return True


def _attempt(action: Callable[[], Any], failures: dict[str, str], name: str) -> Any:
    try:
        return action()
    except Exception as error:  # other compilers raise every kind
        failures[name] = type(error).__name__
        return None


class WrongResult(Exception):
    pass


def _checked(prepare: Callable[[Case, Arrays], Call], case: Case, arrays: Arrays, expected: Arrays) -> Call:
    (call := prepare(case, arrays))()
    # The others round a product of halves to a half, even where it is added to a float32.
    if not agrees(arrays, expected, rounds_to_halves=any(one.dtype == np.float16 for one in arrays.values())):
        raise WrongResult
    return call


def _stock(case: Case) -> Any:
    """Built once, while the stage before this one runs."""
    from dace.transformation.auto.auto_optimize import auto_optimize

    sdfg = auto_optimize(case.program.to_sdfg(), dace.DeviceType.GPU, use_gpu_storage=True)
    sdfg.build_folder = str(Path(tempfile.gettempdir(), "sdfg_mma_stock_dace", sdfg.name))
    with dace.config.set_temporary("compiler", "use_cache", value=True):
        return sdfg.compile()


def _in_stock_dace(case: Case, arrays: Arrays) -> Call:
    return functools.partial(_stock(case), **arrays, **case.large)


def _in_torch(case: Case, arrays: Arrays) -> Call:
    """torch traces NumPy's calls as its own."""
    import torch

    compiled = torch.compile(torch.compiler.wrap_numpy(case.function(case.large)))
    return functools.partial(compiled, *map(torch.from_dlpack, arrays.values()))


def _copy(cupy: Any, arrays: Arrays) -> Call:
    source, runtime = arrays["X"], cupy.cuda.runtime
    target = cupy.empty_like(source)
    return lambda: runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, 0)
