"""The stand-in runtime: loading, memory, streams, and living beside the real runtime."""

import ctypes
import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from emulator_harness import HERE, compile_library, enumerators, load_library, pointer, ptx_of

import sdfg_mma.emulator
from sdfg_mma.emulator import Emulator
from sdfg_mma.errors import MmaError

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2


def built(amount: int = 1) -> Path:
    # The second build is made as DaCe makes its own, with relocatable device code.
    flags = ("-DAMOUNT=1",) if amount == 1 else (f"-DAMOUNT={amount}", "-rdc=true", "-arch=sm_90")
    return compile_library("kernels/host.cu", "90", *flags)


@functools.cache
def host(amount: int = 1) -> ctypes.CDLL:
    return load_library(built(amount))


@pytest.fixture
def data() -> np.ndarray:
    return np.zeros(32, np.int32)


@pytest.mark.parametrize(
    "arguments", [{"sm_count": 0}, {"sm_count": 2.5}, {"sm_count": True}, {"max_work": 0}, {"seed": "a"}, {"seed": -1}]
)
def test_bad_settings(arguments):
    with pytest.raises(MmaError, match=f"{next(iter(arguments))} must be an integer"):
        Emulator(**arguments)


def test_too_much_work_is_refused_at_once():
    with Emulator().call([], work=1024**3) as counters:
        assert counters.launches == 0
    with pytest.raises(MmaError, match=r"limit is 1,000\..*Emulator\(max_work=1001\)"):
        Emulator(max_work=1000).call([], work=1001).__enter__()


def test_misuse_of_call(data):
    with pytest.raises(MmaError, match="not list"), Emulator().call([[1]]):
        pass
    with pytest.raises(MmaError, match="already running"), Emulator().call([]), Emulator().call([]):
        pass
    host().add_once(pointer(data), pointer(data))
    assert not data.any(), "outside a call, nothing runs"


def test_libraries_that_cannot_be_loaded(tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for path, complaint in ((tmp_path / "text.so", "not a 64-bit ELF"), (tmp_path / "absent.so", "No such file")):
        with pytest.raises(MmaError, match=complaint):
            Emulator().load(path, "", 90, tmp_path)
    with pytest.raises(MmaError, match="no compute capability 61"):
        Emulator().load(built(), "", 61, tmp_path)
    with pytest.raises(MmaError, match="calls cudaGraphCreate, which the emulator lacks"):
        load_library(compile_library("kernels/host.cu", "90", "-DAMOUNT=1", "-DWITH_GRAPHS"))


def test_libraries_with_equally_named_kernels_coexist(data, tmp_path):
    relinked = Emulator().load(built(100), ptx_of(built(100)), 90, tmp_path / "cache")
    moved = ctypes.CDLL(shutil.copy(relinked, tmp_path / "moved.so"))
    with Emulator().call([data]) as counters:
        for library in (host(1), host(100), moved, host(1)):
            library.add_once(pointer(data), pointer(data))
    assert (data == 202).all()
    assert counters.kernels == ["add"] * 4


def test_each_device_answers_queries_even_if_the_host_code_keeps_the_answers(tmp_path):
    for sm_count in (2, 6):
        emulator, answers = Emulator(sm_count=sm_count), np.zeros(6, np.int32)
        library = ctypes.CDLL(emulator.load(built(), ptx_of(built()), 90, tmp_path))
        with emulator.call([]):
            library.query(pointer(answers))
        assert answers.tolist() == [sm_count, 9, 2, sm_count, 100 << 10, True]


def test_synchronous_calls_and_pinned_memory(data):
    with Emulator().call([]):
        host().add_synchronously(pointer(data))
    assert (data == 0x01010102).all()


MISUSES = {
    "COOPERATIVE_GRID": "cannot all be resident",
    "LAUNCH_ATTRIBUTE": "lacks launch attribute 7",
    "NO_ARGUMENTS": "arguments are missing",
    "NOT_A_KERNEL": "is not a kernel",
    "DEAD_STREAM": "not a living stream",
    "SECOND_DEVICE": "device 1 does not exist",
    "DEVICE_ATTRIBUTE": "lacks device attribute 33",
    "DRIVER_FUNCTION": "lacks the driver function cuMemMap",
    "HUGE_ALLOCATION": "out of memory",
    "NULL_RESULT": "pointer is null",
    "NULL_SOURCE": "null pointer",
    "LONG_FILL": "out-of-bounds fill",
    "NOT_PINNED": "not the start of a pinned allocation",
}


@pytest.mark.parametrize("misuse", enumerators("host.cu", "Misuse"))
def test_misuse_of_the_runtime(misuse, data):
    with pytest.raises(MmaError, match=MISUSES[misuse]), Emulator().call([data]):
        host().misuse(enumerators("host.cu", "Misuse").index(misuse), pointer(data))
    assert not data.any()


def test_an_allocation_through_its_life(data):
    memory, rows = ctypes.c_void_p(), np.arange(48, dtype=np.int32).reshape(4, 12)
    with Emulator().call([]) as counters:
        host().allocate(ctypes.byref(memory), 128)
        host().fill(memory, 0, 124)
    assert (counters.allocations, counters.allocated_bytes) == (1, 128)
    with pytest.raises(MmaError, match="uninitialized read of global"), Emulator().call([data]):
        host().add_once(memory, pointer(data))
    with Emulator().call([]):
        host().copy_rows(memory, 32, pointer(rows), 48, 32, 4, HOST_TO_DEVICE)
    with Emulator().call([]) as counters:
        host().add_once(memory, memory)
        host().copy_rows(pointer(data), 128, memory, 128, 128, 1, DEVICE_TO_HOST)
    np.testing.assert_array_equal(data, rows[:, :8].ravel() + 1)
    assert (counters.allocations, counters.allocated_bytes) == (0, 0)
    with pytest.raises(MmaError, match=r"cudaMemcpy2DAsync: out-of-bounds write"), Emulator().call([]):
        host().copy_rows(memory, 48, pointer(rows), 48, 48, 4, HOST_TO_DEVICE)
    with pytest.raises(MmaError, match="not device memory"), Emulator().call([]):
        host().copy_rows(pointer(data), 32, memory, 32, 32, 1, HOST_TO_DEVICE)
    assert host().release(memory) == 0
    with pytest.raises(MmaError, match="out-of-bounds read"), Emulator().call([data]):
        host().add_once(memory, pointer(data))
    with pytest.raises(MmaError, match="not the start of a device allocation"), Emulator().call([]):
        host().release(memory)


def add_in_two_streams(ordering: str, data: np.ndarray) -> np.ndarray:
    result = np.zeros_like(data)
    with Emulator().call([data, result]):
        host().add_in_two_streams(pointer(data), pointer(result), enumerators("host.cu", "Ordering").index(ordering))
    return result


@pytest.mark.parametrize("ordering", ["EVENT", "EVENT_SYNC", "STREAM_SYNC", "DEVICE_SYNC", "BLOCKING_STREAMS"])
def test_ordered_streams(ordering, data):
    assert (add_in_two_streams(ordering, data) == 2).all()


@pytest.mark.parametrize("ordering", ["NOTHING", "STALE_EVENT"])
def test_unordered_streams(ordering, data):
    with pytest.raises(MmaError, match=r"Kernel add, block .*race across streams.*no event"):
        add_in_two_streams(ordering, data)


def test_a_free_that_may_overtake_a_kernel(data):
    with pytest.raises(MmaError, match="cudaFreeAsync: race across streams"), Emulator().call([data]):
        host().free_in_another_stream(pointer(data))


def test_a_dependent_launch_must_wait_even_if_the_previous_kernel_is_the_callers(data):
    with Emulator().call([data]):
        host().add_once(pointer(data), pointer(data))
        host().add_with_dependent_launch(pointer(data), 1)
        host().add_once(pointer(data), pointer(data))
    assert (data == 3).all()
    with pytest.raises(MmaError, match=r"needs griddepcontrol\.wait"), Emulator().call([data]):
        host().add_with_dependent_launch(pointer(data), 0)


def run_python(script: str, *arguments: object) -> str:
    prelude = "import ctypes, sys, numpy as np\nfrom test_emulator_runtime import *\ndata = np.zeros(32, np.int32)\n"
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


INTERRUPTED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with Emulator().call([data]):
        host().add_and_interrupt(pointer(data), pointer(data))
except KeyboardInterrupt:
    print("interrupted at", data[0])
with Emulator().call([data]):
    host().add_once(pointer(data), pointer(data))
print("then", data[0])
"""


def test_an_interrupt_gets_through():
    assert run_python(INTERRUPTED) == "interrupted at 0\nthen 1"


BESIDE_THE_REAL_RUNTIME = """
from sdfg_mma.toolchain import toolkit_root
def real():
    return ctypes.CDLL(next(toolkit_root().glob("lib*/libcudart.so.??")), ctypes.RTLD_GLOBAL)
def emulated():
    return ctypes.CDLL(Emulator().load(built(), ptx_of(built()), 90, sys.argv[2]), ctypes.RTLD_GLOBAL)
libraries = {load.__name__: load() for load in (real, emulated)[::int(sys.argv[1])]}
with Emulator().call([data]):
    libraries["emulated"].add_once(pointer(data), pointer(data))
    everyone = ctypes.CDLL(None)
    everyone.cudaGetErrorString.restype = ctypes.c_char_p
    print(data[0], everyone.cudaGetErrorString(0).decode())
"""


@pytest.mark.parametrize("order", [1, -1])
def test_neither_runtime_captures_the_others_calls(order, tmp_path):
    assert run_python(BESIDE_THE_REAL_RUNTIME, order, tmp_path) == "1 no error"


def test_the_emulator_imports_only_the_error_type_and_the_cache():
    sources = Path(sdfg_mma.emulator.__file__).parent.rglob("*.py")
    imported = {name for path in sources for name in re.findall(r"(?:from|import) (sdfg_mma\S*)", path.read_text())}
    assert imported == {"sdfg_mma.cache", "sdfg_mma.errors"}
