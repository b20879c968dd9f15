"""A built program, loaded into this process."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import dace
import numpy as np

from sdfg_mma.building.build import Build
from sdfg_mma.building.lowering import PROGRAM
from sdfg_mma.codegen.guards import DataFault
from sdfg_mma.errors import MmaError
from sdfg_mma.runtime import pools
from sdfg_mma.runtime.callbacks import as_c_function
from sdfg_mma.runtime.modules import Modules

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
CArguments = tuple[tuple[Any, ...], tuple[Any, ...]]  # of initialization, and of the call
Selection = Callable[[], AbstractContextManager[Any]]


class Library:
    """Calls DaCe's entry points directly, which takes a microsecond where a CompiledSDFG takes forty."""

    def __init__(
        self,
        file: Path,
        build: Build,
        modules: Modules,
        scalar_types: dict[str, dace.typeclass],
        sized_at_start: bool,
        on_its_gpu: Selection,
    ) -> None:
        """`sized_at_start`: whether the program allocates at initialization, so that new sizes need a new one."""
        self._name, self._host, self._modules = build.name, build.recipe.host, modules
        self._scalar_types, self._sized_at_start, self._on_its_gpu = scalar_types, sized_at_start, on_its_gpu
        try:
            dll = ctypes.CDLL(str(file))
        except OSError as error:
            raise MmaError(
                f"{build.name} cannot be loaded ({error}): install what it lacks, clear a cache that a machine of "
                "another kind has filled, or point TMPDIR at a folder where programs may run."
            ) from error
        self._init, self._exit = dll[f"__dace_init_{PROGRAM}"], dll[f"__dace_exit_{PROGRAM}"]
        self._program = dll[f"__program_{PROGRAM}"]
        self._set_stream = dll["__dace_gpu_set_all_streams"] if self._host.uses_gpu else None
        self._last_error = dll["__dace_gpu_last_error"] if self._host.uses_gpu else None
        self._bind, self._exchange_mode = dll["sdfg_mma_bind"], dll["sdfg_mma_exchange_capture_mode"]
        self._take_complaint = dll["sdfg_mma_take_complaint"]
        self._take_complaint.restype = ctypes.c_char_p
        dll["sdfg_mma_use_pool"](ctypes.byref(pools.TABLE))
        self._failures: list[BaseException] = []  # of callbacks
        self._init.restype, self._program.restype = ctypes.c_void_p, None
        self._fault_flag = ctypes.POINTER(ctypes.c_int)()  # null until a kernel needs one
        self._when_collected(dll["sdfg_mma_free_fault_flag"], self._fault_flag)
        self._lock = threading.Lock()
        self._handle: ctypes.c_void_p | None = None
        self._finalize: Any = None
        self._started_with: list[bytes] = []
        self._stream: int | None = None

    def convert(self, pointers: dict[str, int], scalars: dict[str, Any]) -> CArguments:
        values = {
            name: ctypes.c_void_p(pointers[name]) if name in pointers else self._by_value(name, scalars)
            for name in self._host.call_parameters
        }
        return tuple(values[name] for name in self._host.init_parameters), tuple(values.values())

    def call(self, arguments: CArguments, stream: int, pool: pools.Pool | None = None) -> None:
        """All of the program's streams become this one. Workspace that it lacks comes from `pool`."""
        pools.current.pool = pool
        with self._lock:
            if self._handle is None or (self._sized_at_start and list(map(bytes, arguments[0])) != self._started_with):
                self._start(arguments[0])
            if stream != self._stream and self._set_stream:
                self._set_stream(self._handle, ctypes.c_void_p(stream))
                self._stream = stream
            self._program(self._handle, *arguments[1])
            if self._last_error and (code := self._last_error(self._handle)):
                failure, self._modules.failure = self._modules.failure, None
                if failure:
                    raise failure
                if complaint := self._take_complaint():
                    raise MmaError(f"{self._name} stopped: {complaint.decode(errors='replace')}.")
                raise MmaError(f"{self._name} stopped with CUDA error {code}: the cause is printed above.")
            if self._failures:
                failure, self._failures[:] = self._failures[0], []
                raise failure
            if self._fault_flag:
                self._raise_reported_fault()

    def raise_fault(self) -> None:
        """Raises what the kernels that have run so far have found wrong with their data."""
        with self._lock:
            self._raise_reported_fault()

    def _raise_reported_fault(self) -> None:
        if faults := [fault for fault in DataFault if self._fault_flag and self._fault_flag[fault]]:
            for fault in faults:
                self._fault_flag[fault] = 0
            complaints = "; and ".join(fault.complaint for fault in faults)
            raise MmaError(f"In a call of {self._name}, {complaints}: correct the array.")

    def _start(self, arguments: tuple[Any, ...]) -> None:
        if self._finalize:
            self._finalize()
        self._handle, self._stream = None, None
        with _beside_captures(self._exchange_mode):
            handle = self._init(*arguments)
        if not handle:
            raise MmaError(f"{self._name} could not initialize the GPU: the cause is printed above.")
        self._handle, self._started_with = ctypes.c_void_p(handle), list(map(bytes, arguments))
        self._bind(self._handle, ctypes.byref(self._modules.table), ctypes.byref(self._fault_flag))
        self._finalize = self._when_collected(self._exit, self._handle)

    def _when_collected(self, release: Any, pointer: Any) -> Any:
        finalizer = weakref.finalize(self, _release, self._on_its_gpu, self._exchange_mode, release, pointer)
        finalizer.atexit = False  # by then the driver may be gone
        return finalizer

    def _by_value(self, name: str, scalars: dict[str, Any]) -> Any:
        dtype, value = self._scalar_types[name], scalars[name]
        if isinstance(dtype, dace.dtypes.callback):
            return as_c_function(dtype, value, scalars, self._failures)
        raw = np.array(value, dtype.as_numpy_dtype()).tobytes()
        if dtype in (dace.complex64, dace.complex128):  # passed like a pair of reals
            part = ctypes.c_float if dtype == dace.complex64 else ctypes.c_double
            pair: Any = type("Complex", (ctypes.Structure,), {"_fields_": [("real", part), ("imaginary", part)]})
            return pair.from_buffer_copy(raw)
        return dtype.as_ctypes().from_buffer_copy(raw)


def _release(on_its_gpu: Selection, exchange_mode: Any, release: Any, pointer: Any) -> None:
    if pointer:
        with on_its_gpu(), _beside_captures(exchange_mode):
            release(pointer)


@contextmanager
def _beside_captures(exchange_mode: Callable[[int], int]) -> Iterator[None]:
    """Lets this thread allocate and free while a CUDA graph is being captured."""
    usual = exchange_mode(_RELAXED)
    try:
        yield
    finally:
        exchange_mode(usual)
