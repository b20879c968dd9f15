"""One command for whoever has a GPU: `make gpu-check`."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import sdfg_mma

ROOT = Path(__file__).resolve().parents[2]


def compile_whole(source: Any, device: str, arch: Any = None, **options: Any) -> Any:
    """With all its kernels. The emulator, which launches few of them, builds those."""
    return sdfg_mma.compile(source, arch, device, lazy=device != "gpu", **options)


@functools.cache
def has_torch_for_gpus() -> bool:
    """The tests' own may be a build for the CPU."""
    return importlib.util.find_spec("torch") is not None and importlib.import_module("torch").cuda.is_available()
