"""A generated kernel, and what stands for one in a host graph."""

from dataclasses import dataclass
from typing import Any

from dace import data, nodes, properties
from dace.codegen.codeobject import CodeObject


@dataclass(frozen=True, kw_only=True)
class KernelCode:
    """All that compiling and launching one kernel take."""

    name: str
    target: str
    prelude: str
    definition: str
    parameters: tuple[str, ...]
    shared_bytes: Any = 0  # dynamic ones
    starts_early: bool = False
    is_persistent: bool = False

    @property
    def source(self) -> str:
        return self.prelude + self.definition


@properties.make_properties
class KernelFile(CodeObject):
    """Kernels with one prelude and one target, each followed by its launcher."""

    def __init__(self, name: str, launched: list[tuple[KernelCode, str]], generator: type) -> None:
        self._kernels = [kernel for kernel, _ in launched]
        parts = [self._kernels[0].prelude, "#include <sdfg_mma/launcher.cuh>\n"]
        parts += [kernel.definition + launcher for kernel, launcher in launched]
        super().__init__(name, "".join(parts), "cu", generator, name, target_type=f"sm_{self._kernels[0].target}")

    @property
    def kernels(self) -> list[KernelCode]:
        return self._kernels


@properties.make_properties
class DetachedBody(nodes.Tasklet):
    """Takes the place of a kernel's body while the host's code is generated. Its code keeps the symbols in use."""

    def __init__(
        self, slot: int, arguments: dict[str, data.Data], symbols: list[str], inputs: Any, outputs: Any
    ) -> None:
        super().__init__(f"module_{slot}", inputs, outputs, "\n".join(symbols), side_effects=True)
        self._slot, self._arguments = slot, arguments

    @property
    def slot(self) -> int:
        return self._slot

    @property
    def arguments(self) -> dict[str, data.Data]:
        return self._arguments


def without_origins(code: str) -> str:
    """DaCe ends each line with a comment on the node that it came from."""
    return str(CodeObject("kernel", code, "cu", type, "").clean_code)
