"""The table through which a program's host code finds its kernels."""

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any

from sdfg_mma.building.build import Build
from sdfg_mma.building.progress import Progress
from sdfg_mma.codegen.kernel_code import KernelCode
from sdfg_mma.errors import MissingTool

_FILL = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _Module(ctypes.Structure):
    """As in modules.h, like the next."""

    _fields_ = (
        ("image", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(ctypes.c_int)),
        ("parameter_count", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("starts_early", ctypes.c_int),
        ("is_persistent", ctypes.c_int),
        ("granted_bytes", ctypes.c_int),
        ("resident_clusters", ctypes.c_int),
        ("function", ctypes.c_void_p),
    )


class _Table(ctypes.Structure):
    _fields_ = (("by_slot", ctypes.POINTER(ctypes.POINTER(_Module))), ("fill", _FILL))


class Modules:
    """A slot is filled when the host code first launches from it."""

    def __init__(self, build: Build, image_of: Callable[[KernelCode], bytes], context: Hashable) -> None:
        """Programs with one `context` share the modules that the driver has loaded."""
        self._build, self._image_of, self._context = build, image_of, context
        self._by_slot = (ctypes.POINTER(_Module) * len(build.recipe.slots))()
        self.table = _Table(self._by_slot, _FILL(self._fill))
        self.failure: BaseException | None = None  # C++ lies between filling a slot and the caller

    def fill_all(self) -> None:
        for slot in range(len(self._by_slot)):
            self._by_slot[slot] = ctypes.pointer(self._module(slot))

    def _fill(self, slot: int) -> None:
        try:
            with Progress(f"Building a kernel of {self._build.name}"):
                self._by_slot[slot] = ctypes.pointer(self._module(slot))
        except MissingTool as missing:
            cause = f"{self._build.name} has stopped at a kernel that the cache lacks"
            self.failure = MissingTool(f"{missing} {cause}: `sdfg-mma cache fill` builds all of them ahead.")
        except BaseException as error:
            self.failure = error

    def _module(self, slot: int) -> _Module:
        code, passed = self._build.code(slot), self._build.recipe.slots[slot].arguments
        places = tuple(map(passed.index, code.parameters))
        launch = code.shared_bytes, code.starts_early, code.is_persistent
        return _shared_module(self._context, self._image_of(code), code.name, places, *launch)


@functools.cache
def _shared_module(context: Hashable, image: bytes, name: str, places: tuple[int, ...], *launch: Any) -> _Module:
    return _Module(image, name.encode(), (ctypes.c_int * len(places))(*places), len(places), *launch)
