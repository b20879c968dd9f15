"""The shape of a launch, and the limits that the CUDA runtime holds it to."""

import math
from dataclasses import dataclass, replace

from . import gpu as limits
from .fault import Fault
from .gpu import WARP_SIZE, Gpu
from .ptx.kernel import Kernel

Dim3 = tuple[int, ...]
NO_CLUSTER = (1, 1, 1)


@dataclass(frozen=True)
class LaunchShape:
    grid: Dim3
    block: Dim3
    dynamic_shared_bytes: int = 0
    cluster: Dim3 = NO_CLUSTER

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps_per_block(self) -> int:
        return -(-self.threads // WARP_SIZE)

    @property
    def clusters(self) -> Dim3:
        return tuple(blocks // size for blocks, size in zip(self.grid, self.cluster, strict=True))


@dataclass
class Entry:
    """A kernel, with the attributes that `cudaFuncSetAttribute` has given it."""

    kernel: Kernel
    gpu: Gpu
    max_dynamic_shared_bytes: int | None = None
    large_clusters: bool = False

    @property
    def dynamic_shared_limit(self) -> int:
        if self.max_dynamic_shared_bytes is None:
            return limits.DEFAULT_SHARED_BYTES - self.kernel.static_shared_bytes
        return self.max_dynamic_shared_bytes

    def allow_dynamic_shared(self, size: int) -> None:
        if not 0 <= size <= self.gpu.shared_per_block - self.kernel.static_shared_bytes:
            raise Fault(
                f"{size} bytes of dynamic and {self.kernel.static_shared_bytes} of static shared memory for "
                f"{self.kernel.name} exceed the {self.gpu.shared_per_block} of sm_{self.gpu.compute_capability}"
            )
        self.max_dynamic_shared_bytes = size

    def resident_blocks(self, threads: int, dynamic_shared_bytes: int) -> int:
        if dynamic_shared_bytes > self.dynamic_shared_limit:
            return 0
        shared_bytes = self.kernel.static_shared_bytes + dynamic_shared_bytes
        return self.gpu.resident_blocks(threads, shared_bytes, self.kernel.assumed_registers)

    def resident_clusters(self, shape: LaunchShape, sm_count: int) -> int:
        blocks, size = self.resident_blocks(shape.threads, shape.dynamic_shared_bytes), math.prod(shape.cluster)
        whole_gpcs, other_sms = divmod(sm_count, limits.SMS_PER_GPC)
        clusters = whole_gpcs * (limits.SMS_PER_GPC * blocks // size) + other_sms * blocks // size
        return blocks and max(1, clusters)  # a real GPU holds one of any legal size, however few SMs are pretended

    def checked(self, shape: LaunchShape) -> LaunchShape:
        """The shape with the kernel's own cluster size filled in, unless a GPU would refuse it."""
        if required := self.kernel.directives.get("reqnctapercluster"):
            if shape.cluster not in (NO_CLUSTER, _padded(required)):
                raise Fault(f"cluster {shape.cluster} differs from the {required} that the kernel was compiled for")
            shape = replace(shape, cluster=_padded(required))
        _check_extents("grid", shape.grid, limits.MAX_GRID)
        self._check_block(shape)
        self._check_cluster(shape)
        if shape.dynamic_shared_bytes > self.dynamic_shared_limit:
            raise Fault(
                f"{shape.dynamic_shared_bytes} bytes of dynamic shared memory exceed the kernel's limit of "
                f"{self.dynamic_shared_limit}; raise cudaFuncAttributeMaxDynamicSharedMemorySize"
            )
        if self.kernel.parameter_bytes > limits.MAX_PARAMETER_BYTES:
            raise Fault(f"{self.kernel.parameter_bytes} bytes of parameters exceed {limits.MAX_PARAMETER_BYTES}")
        if not self.resident_blocks(shape.threads, shape.dynamic_shared_bytes):
            raise Fault(f"{shape.threads} threads of {self.kernel.assumed_registers} registers do not fit an SM")
        return shape

    def _check_block(self, shape: LaunchShape) -> None:
        _check_extents("block", shape.block, limits.MAX_BLOCK)
        most = min(self.kernel.max_threads or limits.MAX_THREADS_PER_BLOCK, limits.MAX_THREADS_PER_BLOCK)
        if shape.threads > most:
            raise Fault(f"block {shape.block} has {shape.threads} threads, and the limit for this kernel is {most}")
        required = self.kernel.directives.get("reqntid")
        if required and shape.block != _padded(required):
            raise Fault(f"block {shape.block} differs from the {required} that the kernel was compiled for")

    def _check_cluster(self, shape: LaunchShape) -> None:
        if shape.cluster != NO_CLUSTER and not self.gpu.has_clusters:
            raise Fault(f"sm_{self.gpu.compute_capability} has no clusters")
        most = limits.MAX_CLUSTER_SIZE if self.large_clusters else limits.PORTABLE_CLUSTER_SIZE
        most = min(most, *self.kernel.directives.get("maxclusterrank", (most,)))
        if not 1 <= math.prod(shape.cluster) <= most:
            raise Fault(f"cluster {shape.cluster} must have from 1 to {most} blocks")
        if any(blocks % size for blocks, size in zip(shape.grid, shape.cluster, strict=True)):
            raise Fault(f"grid {shape.grid} is not a multiple of cluster {shape.cluster}")


def _check_extents(what: str, extents: Dim3, most: Dim3) -> None:
    if not all(1 <= extent <= limit for extent, limit in zip(extents, most, strict=True)):
        raise Fault(f"{what} {extents} must lie between (1, 1, 1) and {most}")


def _padded(extents: Dim3) -> Dim3:
    return (*extents, 1, 1)[:3]
