"""The CUDA driver's functions for modules, whose images must be PTX."""

import ctypes

from ..fault import Fault
from ..ptx.program import Program
from .runtime import Runtime, entry, put

_CONTEXT = 0xC0


@entry("cuCtxGetCurrent")
def _current_context(runtime: Runtime, into: int) -> None:
    put(into, "Q", _CONTEXT)


@entry("cuModuleLoadData")
def _load_module(runtime: Runtime, into: int, image: int) -> None:
    if b".version" not in (text := ctypes.string_at(image)):
        raise Fault("the emulator loads only PTX")
    module = runtime.create("module", into)
    runtime.context.programs[module] = program = Program(text.decode(), runtime.gpu)
    runtime.modules[module] = program, runtime.context.current_gpu


@entry("cuModuleGetFunction")
def _get_function(runtime: Runtime, into: int, module: int, name: int) -> None:
    (program, gpu), entry_name = runtime.modules[runtime.checked("module", module)], ctypes.string_at(name).decode()
    program.kernel(entry_name)
    function = runtime.create("function", into)
    runtime.kernels[function], runtime.loaded_on[function] = (program, entry_name), gpu
