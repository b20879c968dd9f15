"""The CUDA runtime's functions for devices, memory, streams and events."""

import ctypes

import numpy as np

from .. import gpu as limits
from ..allocation import Allocation
from ..fault import Fault
from .runtime import Int32, Runtime, entry, get, put
from .streams import DEFAULT_STREAM

_OUT_OF_MEMORY, _RELAXED = 2, 2  # a cudaError_t, and a cudaStreamCaptureMode
_ERROR_TEXT = ctypes.create_string_buffer(b"emulated device: see the MmaError")


@entry("cudaMemPoolSetAttribute", "cudaMemPoolTrimTo")
@entry("__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary", "__cudaRegisterVar", "__cudaInitModule")
def _succeed(runtime: Runtime) -> None:
    """Faults are kept for the end of the call, so the host code never sees an error."""


@entry("cudaGetLastError")
def _take_error(runtime: Runtime) -> int:
    error, runtime.context.last_error = runtime.context.last_error, 0
    return error


@entry("cudaPeekAtLastError")
def _peek_at_error(runtime: Runtime) -> int:
    return runtime.context.last_error


@entry("cudaGetErrorString", "cudaGetErrorName")
def _error_text(runtime: Runtime) -> int:
    return ctypes.addressof(_ERROR_TEXT)


@entry("__cudaRegisterFatBinary")
def _register_binary(runtime: Runtime, binary: int) -> int:
    return binary


@entry("__cudaRegisterFunction")
def _register_function(runtime: Runtime, binary: int, function: int, device_function: int, name: int) -> None:
    runtime.kernels[function] = runtime.program_at(binary), ctypes.string_at(name).decode()
    runtime.entries.pop(function, None)


@entry("__cudaGetKernel", "cudaGetKernel")
def _get_kernel(runtime: Runtime, into: int, function: int) -> None:
    put(into, "Q", function)


@entry("cudaGetDeviceCount")
def _device_count(runtime: Runtime, into: int) -> None:
    put(into, "i", runtime.context.gpu_count)


@entry("cudaGetDevice")
def _get_device(runtime: Runtime, into: int) -> None:
    put(into, "i", runtime.context.current_gpu)


@entry("cudaSetDevice")
def _set_device(runtime: Runtime, device: Int32) -> None:
    runtime.context.current_gpu = _existing(runtime, device)


def _existing(runtime: Runtime, device: int) -> int:
    if not 0 <= device < runtime.context.gpu_count:
        raise Fault(f"device {device} does not exist")
    return device


@entry("cudaDeviceGetAttribute")
def _device_attribute(runtime: Runtime, into: int, attribute: Int32, device: Int32) -> None:
    gpu = runtime.gpu
    put(into, "i", 1)  # Host code that goes on after a fault may divide by the answer.
    _existing(runtime, device)
    values = {
        1: limits.MAX_THREADS_PER_BLOCK,
        **dict(enumerate((*limits.MAX_BLOCK, *limits.MAX_GRID), start=2)),
        8: limits.DEFAULT_SHARED_BYTES,
        10: limits.WARP_SIZE,
        12: limits.REGISTERS_PER_SM,
        16: runtime.device.sm_count,
        39: gpu.threads_per_sm,
        75: gpu.compute_capability // 10,
        76: gpu.compute_capability % 10,
        81: gpu.shared_per_sm,
        82: limits.REGISTERS_PER_SM,
        95: True,  # cooperative launches
        97: gpu.shared_per_block,
        106: gpu.blocks_per_sm,
        111: gpu.reserved_shared,
        115: True,  # memory pools
        120: gpu.has_clusters,
    }
    if attribute not in values:
        raise Fault(f"the emulator lacks device attribute {attribute}")
    put(into, "i", values[attribute])


@entry("cudaMalloc", "cudaMallocAsync")
def _allocate(runtime: Runtime, into: int, size: int) -> int:
    put(into, "Q", 0)
    _check_no_capture_forbids(runtime, "allocating")
    if runtime.context.free_bytes is not None and size > runtime.context.free_bytes:
        runtime.context.last_error = _OUT_OF_MEMORY
        return _OUT_OF_MEMORY
    if size > limits.MEMORY_BYTES:
        raise Fault(f"out of memory: {size} bytes are more than the GPU has")
    if size:
        allocation = Allocation(size)
        runtime.context.count_as_free(-size)
        runtime.context.allocations[allocation.address] = allocation
        put(into, "Q", allocation.address)
        if device := runtime.current_device():
            device.counters.allocations += 1
            device.counters.allocated_bytes += size
    return 0


def _check_no_capture_forbids(runtime: Runtime, what: str) -> None:
    if runtime.context.captures and runtime.context.capture_mode != _RELAXED:
        raise Fault(f"{what} invalidates the capture of a CUDA graph")


@entry("cudaFree")
def _free(runtime: Runtime, address: int) -> None:
    _check_no_capture_forbids(runtime, "freeing")
    _synchronize_device(runtime)
    _free_in_stream(runtime, address, DEFAULT_STREAM)


@entry("cudaFreeAsync")
def _free_in_stream(runtime: Runtime, address: int, stream: int) -> None:
    if address and address not in runtime.context.allocations:
        raise Fault(f"{address:#x} is not the start of a device allocation")
    allocation, device = runtime.context.allocations.pop(address, None), runtime.current_device()
    runtime.context.count_as_free(allocation.size if allocation else 0)
    if allocation and device:
        device.free(allocation, runtime.checked("stream", stream))


@entry("cudaMallocHost", "cudaHostAlloc")
def _allocate_pinned(runtime: Runtime, into: int, size: int) -> None:
    allocation = Allocation(size, initialized=True)
    runtime.context.pinned[allocation.address] = allocation
    put(into, "Q", allocation.address)


@entry("cudaFreeHost")
def _free_pinned(runtime: Runtime, address: int) -> None:
    _synchronize_device(runtime)
    if address and not runtime.context.pinned.pop(address, None):
        raise Fault(f"{address:#x} is not the start of a pinned allocation")


@entry("cudaDeviceGetDefaultMemPool", "cudaDeviceGetMemPool")
def _memory_pool(runtime: Runtime, into: int) -> None:
    runtime.create("memory pool", into)


def _rows(start: int, pitch: int, width: int, height: int) -> np.ndarray:
    if pitch < width:
        raise Fault(f"the pitch of {pitch} bytes is less than the width of {width}")
    return start + np.arange(height, dtype=np.uint64) * pitch


@entry("cudaMemcpy2DAsync")
def _copy_rows(
    runtime: Runtime,
    into: int,
    pitch: int,
    origin: int,
    origin_pitch: int,
    width: int,
    height: int,
    kind: Int32,
    stream: int,
) -> None:
    rows = _rows(into, pitch, width, height), _rows(origin, origin_pitch, width, height)
    # A copy to pageable host memory returns only when it is complete.
    if runtime.device.copy("a copy", *rows, width, kind, runtime.checked("stream", stream)):
        _synchronize_stream(runtime, stream)


@entry("cudaMemcpy2D")
def _copy_rows_now(
    runtime: Runtime, into: int, pitch: int, origin: int, origin_pitch: int, width: int, height: int, kind: Int32
) -> None:
    _copy_rows(runtime, into, pitch, origin, origin_pitch, width, height, kind, DEFAULT_STREAM)
    if kind != 3:  # A copy within the device never makes the host wait.
        _synchronize_stream(runtime, DEFAULT_STREAM)


@entry("cudaMemcpyAsync")
def _copy(runtime: Runtime, into: int, origin: int, size: int, kind: Int32, stream: int) -> None:
    _copy_rows(runtime, into, size, origin, size, size, 1, kind, stream)


@entry("cudaMemcpy")
def _copy_now(runtime: Runtime, into: int, origin: int, size: int, kind: Int32) -> None:
    _copy_rows_now(runtime, into, size, origin, size, size, 1, kind)


@entry("cudaMemset2DAsync")
def _fill_rows(runtime: Runtime, into: int, pitch: int, value: Int32, width: int, height: int, stream: int) -> None:
    runtime.device.fill("a memset", _rows(into, pitch, width, height), width, value, runtime.checked("stream", stream))


@entry("cudaMemsetAsync")
def _fill(runtime: Runtime, into: int, value: Int32, size: int, stream: int) -> None:
    _fill_rows(runtime, into, size, value, size, 1, stream)


@entry("cudaMemset")
def _fill_in_default_stream(runtime: Runtime, into: int, value: Int32, size: int) -> None:
    _fill(runtime, into, value, size, DEFAULT_STREAM)


@entry("cudaStreamCreate")
def _create_blocking_stream(runtime: Runtime, into: int) -> None:
    runtime.create("stream", into)


@entry("cudaStreamCreateWithFlags", "cudaStreamCreateWithPriority")
def _create_stream(runtime: Runtime, into: int, non_blocking: Int32) -> None:
    stream = runtime.create("stream", into)
    if non_blocking:
        runtime.context.non_blocking_streams.add(stream)


@entry("cudaStreamDestroy")
def _destroy_stream(runtime: Runtime, stream: int) -> None:
    if runtime.context.handles.pop(runtime.checked("stream", stream), None) is None:
        raise Fault("a default stream cannot be destroyed")


@entry("cudaStreamIsCapturing")
def _capture_status(runtime: Runtime, stream: int, into: int) -> None:
    put(into, "i", stream in runtime.context.captures)
    runtime.checked("stream", stream)


@entry("cudaStreamGetCaptureInfo", "cudaStreamGetCaptureInfo_v2")
def _capture_info(runtime: Runtime, stream: int, status: int, into: int) -> None:
    put(into, "Q", runtime.context.captures.get(stream, 0))
    _capture_status(runtime, stream, status)


@entry("cudaStreamGetId")
def _stream_id(runtime: Runtime, stream: int, into: int) -> None:
    put(into, "Q", runtime.context.stream_ids.get(stream, stream))
    runtime.checked("stream", stream)


@entry("cudaThreadExchangeStreamCaptureMode")
def _exchange_capture_mode(runtime: Runtime, mode: int) -> None:
    (wanted,) = get(mode, "i")
    put(mode, "i", runtime.context.capture_mode)
    runtime.context.capture_mode = wanted


@entry("cudaEventCreate", "cudaEventCreateWithFlags")
def _create_event(runtime: Runtime, into: int) -> None:
    runtime.create("event", into)


@entry("cudaEventDestroy")
def _destroy_event(runtime: Runtime, event: int) -> None:
    del runtime.context.handles[runtime.checked("event", event)]


@entry("cudaEventRecord", "cudaEventRecordWithFlags")
def _record_event(runtime: Runtime, event: int, stream: int) -> None:
    runtime.device.streams.record(runtime.checked("event", event), runtime.checked("stream", stream))


@entry("cudaEventElapsedTime", "cudaEventElapsedTime_v2")
def _elapsed_time(runtime: Runtime, into: int) -> None:
    put(into, "f", float("nan"))  # The emulator knows nothing of time.


@entry("cudaStreamWaitEvent")
def _wait_for_event(runtime: Runtime, stream: int, event: int) -> None:
    runtime.device.streams.wait(runtime.checked("stream", stream), runtime.checked("event", event))


@entry("cudaStreamSynchronize", "cudaStreamQuery")
def _synchronize_stream(runtime: Runtime, stream: int) -> None:
    if device := runtime.current_device():
        device.counters.host_waits += 1
        device.streams.synchronize_stream(runtime.checked("stream", stream))


@entry("cudaEventSynchronize", "cudaEventQuery")
def _synchronize_event(runtime: Runtime, event: int) -> None:
    if device := runtime.current_device():
        device.counters.host_waits += 1
        device.streams.synchronize_event(runtime.checked("event", event))


@entry("cudaDeviceSynchronize")
def _synchronize_device(runtime: Runtime) -> None:
    if device := runtime.current_device():
        device.counters.host_waits += 1
        device.streams.synchronize_device()
