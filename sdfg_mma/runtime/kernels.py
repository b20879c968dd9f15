"""What the compiler made of our kernels."""

import functools
import re
import tempfile
from pathlib import Path

from sdfg_mma import toolchain
from sdfg_mma.runtime.build import Build
from sdfg_mma.tables import as_html_fields

_MODULE = re.compile(r"^\.version.*?(?=^Fatbin|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"^(?:\.\w+\s+)*\.entry\s+(\w+)", re.MULTILINE)


class Kernel:
    """One kernel that holds our blocks. `ptx` is its module less the other kernels."""

    def __init__(self, build: Build, name: str, ptx: str) -> None:
        self._build, self.name, self.ptx = build, name, ptx

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def _repr_html_(self) -> str:
        """Without the SASS, which needs tools that a build does not."""
        fields = {
            "registers": f"{self.registers} per thread",
            "shared memory": f"{self.shared_bytes} bytes",
            "spills": f"{self.spill_bytes} bytes",
            "stack": f"{self.stack_bytes} bytes",
        }
        listings = {"CUDA": self.source, "PTX": self.ptx, "Compiler messages": self.compiler_messages}
        return as_html_fields(f"Kernel {self.name}", fields, listings)

    @property
    def source(self) -> str:
        """The CUDA that defines it."""
        return self._build.sources.get(self.name) or self._build.sources["CUDA"]

    @functools.cached_property
    def sass(self) -> str:
        listing = toolchain.run_tool("cuobjdump", "-sass", self._build.library)
        return "".join(
            part for part in re.split(r"(?=\s+Function : |\nFatbin)", listing) if f" : {self.name}\n" in part
        )

    @functools.cached_property
    def compiler_messages(self) -> str:
        """What ptxas says about it, such as the C75xx warnings of a serialized wgmma."""
        (target,) = re.findall(r"^\.target\s+(\w+)", self.ptx, re.MULTILINE)
        with tempfile.TemporaryDirectory() as folder:
            (module := Path(folder) / "kernel.ptx").write_text(self.ptx)
            flags = ["-cubin", f"-arch={target}", "-fmad=false", "-Xptxas", f"-v,--entry={self.name}"]
            return toolchain.run_tool("nvcc", *flags, "-o", module.with_suffix(".cubin"), module)

    @property
    def registers(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores") + self._figure(r"(\d+) bytes spill loads")

    @property
    def stack_bytes(self) -> int:
        return self._figure(r"(\d+) bytes stack frame")

    @property
    def shared_bytes(self) -> int:
        """Static and, for a kernel that we launch, dynamic."""
        static = re.findall(r"(\d+) bytes smem", self.compiler_messages)
        dynamic = re.findall(rf"launch<{self.name}>\(.*, (\d+), __stream", self.source)
        return sum(map(int, static + dynamic))

    def _figure(self, pattern: str) -> int:
        return int(re.findall(pattern, self.compiler_messages)[0])


def kernels_of(build: Build) -> list[Kernel]:
    """Those that we launch, and users' own that hold an expanded product."""
    kernels = []
    for module in _MODULE.findall(build.ptx):
        entries = {
            entry[1]: module[entry.start() : _end_of_body(module, entry.end())] for entry in _ENTRY.finditer(module)
        }
        for name, text in entries.items():
            if name in build.sources or "mma.sync" in text:
                others = (other for other in entries.values() if other is not text)
                kernels.append(
                    Kernel(build, name, functools.reduce(lambda ptx, other: ptx.replace(other, ""), others, module))
                )
    order = list(build.sources)
    return sorted(kernels, key=lambda kernel: order.index(kernel.name) if kernel.name in order else len(order))


def _end_of_body(module: str, start: int) -> int:
    depth = 0
    for brace in re.compile("[{}]").finditer(module, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    return len(module)
