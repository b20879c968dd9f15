"""A kernel's way from CUDA through PTX to machine code. Each step is cached by its input."""

import functools
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sdfg_mma import toolchain
from sdfg_mma.building import headers, nvrtc
from sdfg_mma.cache import Cache, key_of
from sdfg_mma.errors import ToolFailure

# Fusing a tasklet would change its bits if the compiler contracted multiply-adds.
NO_CONTRACTION = "-fmad=false"


@dataclass(frozen=True)
class MachineCode:
    cubin: bytes
    messages: str


def translate(source: str, target: str, flags: str, cache: Cache) -> str:
    """The PTX. `flags` are the user's own for nvcc."""
    key = key_of("ptx", source, target, flags, headers.device_digest())
    return cache.get_or_make(key, lambda: _translate(source, target, flags).encode()).decode()


def assemble(ptx: str, entry: str, flags: str, cache: Cache) -> MachineCode:
    key = key_of("cubin", ptx, entry, flags)
    messages, _, cubin = cache.get_or_make(key, functools.partial(_assemble, ptx, entry, flags)).partition(b"\0")
    return MachineCode(cubin, messages.decode())


def disassemble(cubin: bytes, cache: Cache) -> str:
    def run() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
            return toolchain.run_tool("cuobjdump", "-sass", file).encode()

    return cache.get_or_make(key_of("sass", cubin), run).decode()


def _translate(source: str, target: str, flags: str) -> str:
    """The fastest way that takes it: NVRTC, nvcc with a part of DaCe's headers, or nvcc with them all."""
    toolchain.check_can_build(target)
    options = ["-std=c++20", f"-arch=compute_{target}", NO_CONTRACTION, "-DWITH_CUDA", "-DNDEBUG"]
    whole = [f"-I{folder}" for folder in (headers.OURS, headers.DACE)]
    part = [f"-I{headers.DEVICE_EXCERPT}", *whole]
    if not flags and (ptx := nvrtc.translate(source, [*options, *part])):
        return ptx
    options += ["-ptx", "-w", "--expt-relaxed-constexpr", *shlex.split(flags)]
    try:
        return _nvcc(source, "kernel.cu", *options, *part)[0].decode()
    except ToolFailure:
        return _nvcc(source, "kernel.cu", *options, *whole)[0].decode()


def _assemble(ptx: str, entry: str, flags: str) -> bytes:
    (target,) = re.findall(r"^\.target\s+(\w+)", ptx, re.MULTILINE)
    options = ["-cubin", f"-arch={target}", NO_CONTRACTION, "-Xptxas", f"-v,--entry={entry}", *shlex.split(flags)]
    cubin, messages = _nvcc(ptx, "kernel.ptx", *options)
    return messages.encode() + b"\0" + cubin


def _nvcc(text: str, name: str, *options: str) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, name)).write_text(text)
        messages = toolchain.run_tool("nvcc", *options, "-o", output := Path(folder, "output"), source)
        return output.read_bytes(), messages
