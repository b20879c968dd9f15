"""The way to a real GPU, and the choice among several, rehearsed with a pretended CuPy."""

import gc
import sys
from types import SimpleNamespace

import dace
import numpy as np
import pytest
from pretended_cupy import PretendedCupy

import sdfg_mma
from cases.programs import PROGRAMS
from sdfg_mma import MmaError
from sdfg_mma.emulator.host.stand_in import STAND_INS
from sdfg_mma.runtime.emulated_device import EmulatedDevice
from sdfg_mma.runtime.gpu_device import Gpu

A, B = np.random.default_rng(0).integers(-4, 5, (2, 128, 128)).astype(np.float16)


@dace.program
def square(A: dace.float16[128, 128], B: dace.float16[128, 128]):
    return A @ B


@pytest.fixture
def cupy(monkeypatch, request):
    pretended, emulator = PretendedCupy(getattr(request, "param", (90, 90))), sdfg_mma.Emulator()
    monkeypatch.setitem(sys.modules, "cupy", pretended)
    monkeypatch.setattr(STAND_INS.context, "gpu_count", 2)
    for step in ("library_file", "image"):
        monkeypatch.setattr(Gpu, step, getattr(EmulatedDevice(emulator), step))
    with emulator.call([pretended.memory]) as pretended.counters:
        yield pretended
        gc.collect()


def test_each_program_keeps_to_its_gpu_and_leaves_the_current_one_alone(cupy):
    """They share one library, whose kernel must be granted its shared memory on both."""
    for number in (0, 1):
        run = sdfg_mma.compile(square, device=f"gpu:{number}")
        cupy.events.clear()
        assert (run(A, B) == A @ B).all() and run.device == "gpu"
        assert set(cupy.events) == {("allocate", number), ("stream", number), ("wait", number)}
        assert cupy.cuda.runtime.getDevice() == 0
    assert run.kernels[0].shared_bytes > 48 * 1024


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_by_default_it_is_the_gpu_that_was_current_when_compiling(cupy, device):
    with cupy.cuda.Device(1):
        run, operands = sdfg_mma.compile(square, device=device), (cupy.asarray(A), cupy.asarray(B))
    cupy.events.clear()
    result = run(*operands)
    assert (result.host == A @ B).all() and result.device.id == 1
    assert cupy.events == [("allocate", 1), ("stream", 1)]


def test_work_goes_to_the_stream_that_is_current_at_each_call(cupy):
    run, streams = sdfg_mma.compile(square, device="gpu"), []
    for _ in range(2):
        streams.append(cupy.new_stream())
        cupy.copied_on.clear()
        cupy.counters.streams.clear()
        assert (run(A, B) == A @ B).all() and set(cupy.copied_on) == set(cupy.counters.streams) == {streams[-1]}
    assert streams[0] != streams[1]


def test_an_array_on_another_gpu_is_refused(cupy):
    with pytest.raises(MmaError, match=r'A is on GPU 0, but this program runs on GPU 1.*device="gpu:0"'):
        sdfg_mma.compile(square, device="gpu:1")(cupy.asarray(A), B)


@pytest.mark.parametrize("cupy", [(80, 90)], indirect=True)
def test_the_chosen_gpu_decides_the_architecture(cupy):
    assert sdfg_mma.compile(square, device="gpu:1").report[0].tiling.main_loop == "warp_specialized"
    with pytest.raises(MmaError, match="sm_90 cannot run on this sm_80"):
        sdfg_mma.compile(square, "sm_90", "gpu:0")


def test_the_emulator_is_honoured_beside_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", pretended := PretendedCupy([90]))
    run = sdfg_mma.compile(square, device="emulator")
    assert (run(A, B) == A @ B).all() and run.counters.launches == 1 and not pretended.events


@pytest.mark.parametrize(("device", "complaint"), [("gpu:2", "no GPU 2"), ("gpu:-1", "device is"), (1, "device is")])
def test_a_gpu_that_does_not_exist_is_refused(cupy, device, complaint):
    with pytest.raises(MmaError, match=complaint):
        sdfg_mma.compile(square, device=device)


@dace.program
def with_temporary(A: dace.float16[128, 128], B: dace.float16[128, 128]):
    A[:] = A @ B
    B[:] = B[::-1] + 1


@pytest.fixture
def context(monkeypatch):
    for name in ("captures", "stream_ids"):
        monkeypatch.setattr(STAND_INS.context, name, {})
    monkeypatch.setattr(STAND_INS.context, "free_bytes", None)
    return STAND_INS.context


def allocations_of(call, cupy):
    """From CuPy's pool, and from CUDA itself."""
    cupy.events.clear()
    before = cupy.counters.allocations
    call()
    return [step for step, _ in cupy.events].count("allocate"), cupy.counters.allocations - before


def test_workspace_is_kept_by_stream_and_capture_and_not_by_handle(cupy, context):
    call = sdfg_mma.compile(with_temporary, device="gpu").prepare(cupy.asarray(A), cupy.asarray(B))
    stream, arguments = cupy.new_stream(), len(cupy.blocks)
    call()
    assert (held := len(cupy.blocks) - arguments) and allocations_of(call, cupy) == (0, 0)
    context.stream_ids[stream] = 7  # the stream has died, and another has got its handle
    assert allocations_of(call, cupy)[0] == held == len(cupy.blocks) - arguments
    for capture in (1, 2):
        context.captures[stream] = capture
        assert allocations_of(call, cupy) == (0, held) and allocations_of(call, cupy) == (0, 0)
    context.captures.clear()


def test_the_workspace_of_a_dead_stream_or_program_goes_back_to_the_pool(cupy, context):
    run = sdfg_mma.compile(with_temporary, device="gpu")
    own, *rest = [(cupy.asarray(A), cupy.asarray(B)) for _ in range(4)]
    run(*own)
    first, for_one, others = cupy.stream, len(cupy.blocks) - 8, []
    for arguments in rest:
        cupy.new_stream()
        others.append(cupy.stream)
        run(*arguments)
    assert len(cupy.blocks) == 8 + 4 * for_one > 8
    cupy.stream, others[:] = first, []
    run(*own)
    assert len(cupy.blocks) == 8 + for_one
    del run
    gc.collect()
    assert len(cupy.blocks) == 8


def test_torch_gives_the_stream_and_the_workspace_and_cupys_stream_is_ordered_around_it(cupy, context, monkeypatch):
    class Tensor:
        is_cuda, requires_grad, layout, dtype, device = True, False, None, "float16", SimpleNamespace(index=0)

        def __init__(self, array):
            self.array, self.shape, self.detach = array, array.shape, lambda: self
            self.data_ptr, self.stride = lambda: array.data.ptr, lambda: (128, 1)
            self.is_conj = self.is_neg = lambda: False

    def empty(size, dtype, device):
        taken.append(size)
        return Tensor(cupy.asarray(np.empty(size, np.uint8)))

    taken, torchs, cupys = [], cupy.new_stream(), cupy.new_stream()
    streams = SimpleNamespace(_cuda_getCurrentRawStream=lambda number: torchs)
    torch = SimpleNamespace(Tensor=Tensor, strided=None, uint8=None, empty=empty, _C=streams)
    torch.autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=lambda tensor: None))
    monkeypatch.setitem(sys.modules, "torch", torch)
    a, b = Tensor(cupy.asarray(A)), cupy.asarray(B)
    call = sdfg_mma.compile(with_temporary, device="gpu").prepare(a, b)
    call()
    assert (a.array.host == A @ B).all() and A.nbytes in taken and set(cupy.counters.streams) == {torchs}
    assert cupy.ordered == [(cupys, torchs), (torchs, cupys)]
    context.captures[torchs] = 1
    call()
    assert len(cupy.ordered) == 2, "a capture may wait for nothing outside it"
    context.captures.clear()


def test_a_first_call_and_a_collection_may_fall_into_a_capture(cupy, context):
    run, held = sdfg_mma.compile(with_temporary, device="gpu"), len(context.allocations)
    context.captures[cupy.new_stream()] = 1
    run(cupy.asarray(A), cupy.asarray(B))
    assert len(context.allocations) > held
    del run
    gc.collect()
    assert len(context.allocations) <= held and context.capture_mode == 0


def test_running_out_of_memory_launches_nothing_and_leaves_no_error_behind(cupy, context):
    run, a, b = sdfg_mma.compile(with_temporary, device="gpu"), cupy.asarray(A), cupy.asarray(B)
    context.free_bytes, cupy.is_exhausted = 1024, True
    with pytest.raises(MmaError, match="free some GPU memory"):
        run(a, b)
    assert (cupy.counters.launches, context.last_error) == (0, 0)
    context.free_bytes = None
    run(a, b)
    assert (a.host == A @ B).all() and (b.host == B[::-1] + 1).all()


@pytest.mark.parametrize("cupy", [(86, 86)], indirect=True)
def test_code_that_needs_more_shared_memory_is_refused_before_it_runs(cupy):
    for arch, device in (("sm_80", "gpu"), ("sm_86", "emulator")):
        sdfg_mma.optimize(sdfg := PROGRAMS["mm"].to_sdfg(), "sm_80")
        with pytest.raises(MmaError, match=r"takes \d+ bytes of shared memory, and this GPU has 101376"):
            sdfg_mma.compile(sdfg, arch, device)


@pytest.mark.parametrize(
    ("target", "present", "fits"), [("80", 80, True), ("80", 89, True), ("80", 90, False), ("86", 87, False)]
)
def test_a_gpu_of_another_family_gets_ptx(target, present, fits):
    build = SimpleNamespace(ptx=lambda code: "ptx", assemble=lambda *_: SimpleNamespace(cubin=b"cubin"))
    image = Gpu.image(SimpleNamespace(_capability=present), build, SimpleNamespace(target=target, name=""))
    assert image == (b"cubin" if fits else b"ptx")
