"""What the compiler made of a program's kernels."""

import functools
import re
from collections.abc import Callable

from sdfg_mma.building.build import Build
from sdfg_mma.building.device_compiler import MachineCode, disassemble
from sdfg_mma.tables import as_html_fields

_MODULE = re.compile(r"^\.version.*?(?=^Fatbin|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"^(?:\.\w+\s+)*\.entry\s+(\w+)", re.MULTILINE)


class Kernel:
    """One kernel, ours or DaCe's. `source` is the CUDA that defines it."""

    def __init__(self, build: Build, name: str, source: str, dynamic_bytes: int, ptx: Callable[[], str]) -> None:
        self.name, self.source = name, source
        self._build, self._dynamic_bytes, self._ptx = build, dynamic_bytes, ptx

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
    def ptx(self) -> str:
        """Its module, less any other kernels."""
        return self._ptx()

    @functools.cached_property
    def sass(self) -> str:
        return disassemble(self._machine_code.cubin, self._build.cache)

    @property
    def compiler_messages(self) -> str:
        """What ptxas says about it, such as the C75xx warnings of a serialized wgmma."""
        return self._machine_code.messages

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
        return sum(map(int, re.findall(r"(\d+) bytes smem", self.compiler_messages))) + self._dynamic_bytes

    @functools.cached_property
    def _machine_code(self) -> MachineCode:
        return self._build.assemble(self.ptx, self.name)

    def _figure(self, pattern: str) -> int:
        return int(re.findall(pattern, self.compiler_messages)[0])


def kernels_of(build: Build) -> list[Kernel]:
    """Each once, and ours before DaCe's."""
    codes = dict.fromkeys(map(build.code, range(len(build.recipe.slots))))
    modules = [
        Kernel(build, code.name, code.source, code.shared_bytes, functools.partial(build.ptx, code)) for code in codes
    ]
    return modules + _linked_kernels(build)


def _linked_kernels(build: Build) -> list[Kernel]:
    """The same for those that lie in the library."""
    host, kernels = build.recipe.host, []
    ours = {code.name: code for code in host.linked_kernels}
    for module in _MODULE.findall(build.embedded_ptx):
        entries = {
            entry[1]: module[entry.start() : _end_of_body(module, entry.end())] for entry in _ENTRY.finditer(module)
        }
        for name, text in entries.items():
            others = (other for other in entries.values() if other is not text)
            ptx = functools.partial(str, functools.reduce(lambda ptx, other: ptx.replace(other, ""), others, module))
            if name in ours:
                kernels.append(Kernel(build, name, ours[name].source, ours[name].shared_bytes, ptx))
            else:
                source = "".join(file.code for file in host.files if file.generator == "cuda")
                kernels.append(Kernel(build, name, source, 0, ptx))
    return kernels


def _end_of_body(module: str, start: int) -> int:
    depth = 0
    for brace in re.compile("[{}]").finditer(module, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    return len(module)
