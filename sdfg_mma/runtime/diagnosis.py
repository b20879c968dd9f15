"""What this machine has of all that building and running need."""

import contextlib
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import dace

from sdfg_mma import toolchain
from sdfg_mma.arch.gpus import KNOWN_ARCHS, get_arch, present_compute_capability
from sdfg_mma.cache import cache_dir, size_limit
from sdfg_mma.errors import MmaError
from sdfg_mma.runtime.gpu_device import Gpu
from sdfg_mma.runtime.tuning_file import stored_entries, tuning_path

_OLDEST = {"g++": (10,), "cmake": (3, 26), "nvcc": (12,)}  # that build DaCe's C++20


@dataclass(frozen=True)
class Finding:
    subject: str
    status: str
    detail: str
    stops_compiling: bool = False


def diagnose() -> list[Finding]:
    return [
        Finding("Python", "ok", f"{platform.python_version()}, with DaCe {dace.__version__}"),
        *(_examined(name, partial(_tool, name)) for name in ("g++", "cmake", "nvcc", "cuobjdump")),
        _examined("nvdisasm", partial(_tool, "nvdisasm"), without="no kernel shows its SASS"),
        _examined("targets", _targets),
        _examined("cache", _cache),
        _examined("CuPy", _cupy, without="programs run on the emulator"),
        _examined("GPU", _gpus, without="programs run on the emulator"),
        _examined("tuning", _tuning, without="the cost model chooses"),
    ]


def _examined(subject: str, examine: Callable[[], str], without: str = "") -> Finding:
    """`without` says what happens without it, if it is optional."""
    try:
        return Finding(subject, "ok", examine())
    except MmaError as error:
        remedy = " ".join(str(error).split())
        if without:
            return Finding(subject, "optional", f"{remedy} Until then, {without}.")
        return Finding(subject, "MISSING", remedy, stops_compiling=True)


def _tool(name: str) -> str:
    path, banner = toolchain.find_tool(name), toolchain.run_tool(name, "--version")
    version = re.search(r"(?<![\w.~-])V?(\d+\.\d+\.\d+)(?=\s)", banner)
    if version and tuple(map(int, version[1].split("."))) < _OLDEST.get(name, ()):
        raise MmaError(f"{path} is of version {version[1]}: install {'.'.join(map(str, _OLDEST[name]))} or later.")
    return f"{version[1]}, {path}" if version else str(path)


def _targets() -> str:
    """Raises as a build for the default GPU would."""
    toolchain.check_can_build(get_arch().target)
    buildable = []
    for arch in KNOWN_ARCHS:
        with contextlib.suppress(MmaError):
            toolchain.check_can_build(arch.target)
            buildable.append(arch.name)
    return ", ".join(buildable)


def _cache() -> str:
    size_limit()
    is_writable = os.access(folder := cache_dir(), os.W_OK)
    return str(folder) if is_writable else f"{folder}, which is read-only: what it lacks is built in every process"


def _cupy() -> str:
    try:
        import cupy
    except ImportError as error:
        raise MmaError(f"It cannot be imported ({error}): {toolchain.INSTALL_THE_EXTRA}.") from error
    return str(cupy.__version__)


def _gpus() -> str:
    if present_compute_capability() is None:
        raise MmaError("None was found: check CuPy, the driver and CUDA_VISIBLE_DEVICES.")
    return "; ".join(f"gpu:{gpu.number} is {gpu.card}, {gpu.arch_for(None)}" for gpu in Gpu.all())


def _tuning() -> str:
    if not (path := tuning_path()).exists():
        raise MmaError("Nothing is tuned: call sdfg_mma.tune on a GPU.")
    return f"{len(stored_entries(path))} winners, {path}"
