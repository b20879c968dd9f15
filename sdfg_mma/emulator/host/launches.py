"""The CUDA runtime's functions for kernels: attributes, occupancy, launches and tensor maps."""

import ctypes
import math

from .. import tensor_map
from ..fault import Fault
from ..gpu import MAX_THREADS_PER_BLOCK
from ..shape import NO_CLUSTER, LaunchShape
from ..tensor_map import TensorMap
from .runtime import ENTRIES, Int32, Runtime, entry, get, put

# cudaLaunchAttributeID and cudaFuncAttribute. The driver's have the same numbers.
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 2, 4, 6
_LAUNCH_HINTS = (0, 1, 3, 5, 8, 9, 10, 11, 14)
_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTERS = 8, 14
_FUNCTION_HINTS = (9, 15)
_ATTRIBUTE_BYTES = 72
_RUNTIME_CONFIGURATION, _DRIVER_CONFIGURATION = "6IQQQI", "6II4xQQI"  # cudaLaunchConfig_t and CUlaunchConfig


def _dim3(xy: int, z: int) -> tuple[int, int, int]:
    """A dim3 passed by value takes two words."""
    return xy & 0xFFFFFFFF, xy >> 32, z


@entry("__cudaPushCallConfiguration")
def _push_configuration(
    runtime: Runtime, grid_xy: int, grid_z: Int32, block_xy: int, block_z: Int32, shared: int, stream: int
) -> None:
    runtime.configurations.append((*_dim3(grid_xy, grid_z), *_dim3(block_xy, block_z), shared, stream))


@entry("__cudaPopCallConfiguration")
def _pop_configuration(runtime: Runtime, grid: int, block: int, shared: int, stream: int) -> None:
    values = runtime.configurations.pop()
    put(grid, "3I", *values[:3])
    put(block, "3I", *values[3:6])
    put(shared, "Q", values[6])
    put(stream, "Q", values[7])


@entry("cudaLaunchKernel", "__cudaLaunchKernel")
def _launch_plain(
    runtime: Runtime,
    function: int,
    grid_xy: int,
    grid_z: Int32,
    block_xy: int,
    block_z: Int32,
    arguments: int,
    shared: int,
    stream: int,
) -> None:
    shape = LaunchShape(_dim3(grid_xy, grid_z), _dim3(block_xy, block_z), shared)
    _launch(runtime, function, shape, arguments, stream, set())


@entry("cudaLaunchKernelExC")
def _launch_with_attributes(runtime: Runtime, configuration: int, function: int, arguments: int) -> None:
    shape, stream, flags = _read_configuration(configuration)
    _launch(runtime, function, shape, arguments, stream, flags)


@entry("cuLaunchKernelEx")
def _launch_through_driver(runtime: Runtime, configuration: int, function: int, arguments: int, extra: int) -> None:
    if extra:
        raise Fault("the emulator takes a kernel's arguments only one by one")
    shape, stream, flags = _read_configuration(configuration, _DRIVER_CONFIGURATION)
    _launch(runtime, function, shape, arguments, stream, flags)


def _launch(runtime: Runtime, function: int, shape: LaunchShape, arguments: int, stream: int, flags: set[int]) -> None:
    kernel, device = runtime.entry_of(function), runtime.device
    try:
        if _COOPERATIVE in flags and math.prod(shape.clusters) > kernel.resident_clusters(shape, device.sm_count):
            raise Fault(f"the blocks of the cooperative grid {shape.grid} cannot all be resident")
        if kernel.kernel.parameters and not arguments:
            raise Fault("the kernel's arguments are missing")
        device.launch(kernel, shape, arguments, runtime.checked("stream", stream), _PROGRAMMATIC_SERIALIZATION in flags)
    except Fault as fault:
        raise Fault(f"kernel {kernel.kernel.name}: {fault}") from None


def _read_configuration(address: int, layout: str = _RUNTIME_CONFIGURATION) -> tuple[LaunchShape, int, set[int]]:
    """The shape, the stream and the attributes that are switched on."""
    *extents, shared, stream, attributes, count = get(address, layout)
    cluster, flags = NO_CLUSTER, set()
    for index in range(count):
        attribute, x, y, z = get(attributes + index * _ATTRIBUTE_BYTES, "I4x3I")
        if attribute == _CLUSTER_DIMENSION:
            cluster = (x, y, z)
        elif attribute not in (_COOPERATIVE, _PROGRAMMATIC_SERIALIZATION, *_LAUNCH_HINTS):
            raise Fault(f"the emulator lacks launch attribute {attribute}")
        elif x:
            flags.add(attribute)
    return LaunchShape(tuple(extents[:3]), tuple(extents[3:]), shared, cluster), stream, flags


@entry("cudaFuncSetAttribute", "cuFuncSetAttribute")
def _set_attribute(runtime: Runtime, function: int, attribute: Int32, value: Int32) -> None:
    kernel = runtime.entry_of(function)
    if attribute == _MAX_DYNAMIC_SHARED:
        kernel.allow_dynamic_shared(value)
    elif attribute == _NON_PORTABLE_CLUSTERS:
        kernel.large_clusters = bool(value)
    elif attribute not in _FUNCTION_HINTS:
        raise Fault(f"the emulator lacks function attribute {attribute}")


@entry("cudaFuncGetAttributes")
def _get_attributes(runtime: Runtime, into: int, function: int) -> None:
    """Fills a cudaFuncAttributes as far as every CUDA version agrees on it."""
    found = runtime.entry_of(function)
    kernel, threads = found.kernel, found.kernel.max_threads or MAX_THREADS_PER_BLOCK
    sizes = kernel.static_shared_bytes, 0, kernel.local_bytes
    versions = kernel.compute_capability, runtime.gpu.compute_capability
    put(into, "3Q7i", *sizes, threads, kernel.assumed_registers, *versions, 0, found.dynamic_shared_limit, -1)


@entry(
    "cudaOccupancyMaxActiveBlocksPerMultiprocessor",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    "cuOccupancyMaxActiveBlocksPerMultiprocessor",
)
def _blocks_per_sm(runtime: Runtime, into: int, function: int, threads: Int32, shared: int) -> None:
    put(into, "i", 1)  # Host code that goes on after a fault may divide by the answer.
    if not threads:
        raise Fault("a block has no threads")
    put(into, "i", runtime.entry_of(function).resident_blocks(threads, shared))


@entry("cudaOccupancyMaxActiveClusters")
def _resident_clusters(runtime: Runtime, into: int, function: int, configuration: int) -> None:
    _count_clusters(runtime, into, function, _read_configuration(configuration)[0])


@entry("cuOccupancyMaxActiveClusters")
def _resident_clusters_through_driver(runtime: Runtime, into: int, function: int, configuration: int) -> None:
    _count_clusters(runtime, into, function, _read_configuration(configuration, _DRIVER_CONFIGURATION)[0])


def _count_clusters(runtime: Runtime, into: int, function: int, shape: LaunchShape) -> None:
    put(into, "i", 1)
    kernel = runtime.entry_of(function)
    put(into, "i", kernel.resident_clusters(kernel.checked(shape), runtime.device.sm_count))


@entry("cudaGetDriverEntryPointByVersion")
def _driver_entry_by_version(runtime: Runtime, name: int, into: int, version: Int32, flags: int, status: int) -> None:
    _driver_entry(runtime, name, into, flags, status)


@entry("cudaGetDriverEntryPoint")
def _driver_entry(runtime: Runtime, name: int, into: int, flags: int, status: int) -> None:
    symbol = ctypes.string_at(name).decode()
    known = symbol in ENTRIES and not symbol.startswith("cuda")
    # Host code may call the result unchecked, so it is never null.
    put(into, "Q", runtime.address_of_entry(symbol if known else "cudaGetLastError"))
    if status:
        put(status, "i", 0)
    if not known:
        raise Fault(f"the emulator lacks the driver function {symbol}")


@entry("cuTensorMapEncodeTiled")
def _encode_tensor_map(
    runtime: Runtime,
    into: int,
    data_type: Int32,
    rank: Int32,
    address: int,
    extents: int,
    strides: int,
    box: int,
    steps: int,
    interleave: Int32,
    swizzle: Int32,
    l2_promotion: Int32,
    fill: Int32,
) -> None:
    if runtime.gpu.compute_capability < 90:
        raise Fault(f"sm_{runtime.gpu.compute_capability} has no tensor maps")
    if into % tensor_map.ALIGNMENT:
        raise Fault(f"the tensor map at {into:#x} must be aligned to {tensor_map.ALIGNMENT} bytes")
    if not 1 <= rank <= tensor_map.MAX_RANK:
        raise Fault(f"rank {rank} must be from 1 to {tensor_map.MAX_RANK}")
    if interleave:
        raise Fault("the emulator lacks interleaved tensor maps")
    if l2_promotion > 3:
        raise Fault(f"L2 promotion {l2_promotion} does not exist")
    arrays = get(extents, f"{rank}Q"), get(strides, f"{rank - 1}Q"), get(box, f"{rank}I"), get(steps, f"{rank}I")
    tensor = TensorMap(data_type, address, *arrays, swizzle, fill)
    tensor.check()
    ctypes.memmove(into, tensor.encode(), tensor_map.SIZE)
    if device := runtime.current_device():
        device.counters.tensor_maps += 1
