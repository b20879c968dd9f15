"""Threads waiting for each other: plain barriers and mbarriers."""

import dace
from dace import properties

from sdfg_mma.arch.instructions import WARP
from sdfg_mma.codegen.environments import MmaEarlyLaunch
from sdfg_mma.codegen.printing import in_32_bits, unrolled
from sdfg_mma.nodes.block import Block, Site, Storage, WaveBlock

_MBARRIER_BYTES = dace.uint64.bytes


def barrier_at(site: Site) -> str:
    """The shared address of the first mbarrier at the connector _barrier, in C++."""
    site.require_storage("_barrier", Storage.GPU_Shared)
    site.require_type("_barrier", dace.uint64)
    index = in_32_bits(site.memlet("_barrier").subset.min_element()[0])
    return f"sdfg_mma::shared_address({site.shared_origin('_barrier')}, _barrier) + {_MBARRIER_BYTES} * {index}"


@properties.make_properties
class Synchronize(WaveBlock):
    """Holds every thread of a wave, block or cluster until all have come, and orders their memory accesses."""

    among = properties.Property(dtype=str, default="block", choices=["wave", "block", "cluster"], desc="Who waits")
    relaxed = properties.Property(dtype=bool, default=False, desc="Whether a cluster orders only its BarrierInits")

    def check(self, site: Site) -> None:
        if self.among == "wave":
            super().check(site)
        else:
            site.require(site.in_kernel, "its scope must be a GPU_Device map")

    def lower(self, site: Site) -> str:
        if self.among == "cluster":
            arrive = f"barrier.cluster.arrive{'.relaxed' if self.relaxed else ''}.aligned"
            return f'__syncwarp();\nasm volatile("{arrive}; barrier.cluster.wait.aligned;" ::: "memory");'
        if self.among == "block":
            return "__syncthreads();"
        threads = self.record.threads
        if threads == WARP:
            return "__syncwarp();"
        # Barrier 0 is the block's.
        return f'__syncwarp();\nasm volatile("bar.sync %0, {threads};" :: "r"(1 + threadIdx.x / {threads}) : "memory");'


@properties.make_properties
class AwaitPreviousKernel(Block):
    """Lets the kernel start before the one ahead in its stream has ended. Global memory is off limits until here."""

    launch_needs = (MmaEarlyLaunch,)

    def lower(self, site: Site) -> str:
        return 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");'


@properties.make_properties
class _Mbarrier(Block):
    def check(self, site: Site) -> None:
        super().check(site)
        barrier_at(site)


@properties.make_properties
class BarrierInit(_Mbarrier):
    """Sets up a row of mbarriers. A Synchronize must follow before anyone uses them."""

    writes = ("_barrier",)
    arrivals = properties.Property(dtype=int, default=1, desc="Arrivals that complete a phase")

    def lower(self, site: Site) -> str:
        count = int(site.memlet("_barrier").subset.num_elements())
        barrier = f"{barrier_at(site)} + {_MBARRIER_BYTES} * _stage"
        each = unrolled("_stage", count, f"sdfg_mma::barrier_init({barrier}, {self.arrivals});")
        publish = 'asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");'
        return f"if (threadIdx.x == 0) {{\n{each}\n{publish}\n}}"


@properties.make_properties
class BarrierWait(_Mbarrier):
    """Waits for the end of a phase."""

    reads = ("_barrier",)
    parity = properties.SymbolicProperty(default=0, desc="The phase's number, modulo 2")

    def lower(self, site: Site) -> str:
        return f"sdfg_mma::barrier_wait({barrier_at(site)}, {in_32_bits(self.parity)});"


@properties.make_properties
class BarrierExpect(_Mbarrier):
    """Arrives, and keeps the phase open until some bytes have landed."""

    writes = ("_barrier",)
    bytes = properties.Property(dtype=int, default=0, desc="What TMA will deliver, zero fill included")

    def lower(self, site: Site) -> str:
        return f"sdfg_mma::barrier_expect({barrier_at(site)}, {self.bytes});"


@properties.make_properties
class BarrierArrive(_Mbarrier, WaveBlock):
    """A wave arrives once at this barrier in each of some blocks of its cluster."""

    writes = ("_barrier",)
    receivers = properties.SymbolicProperty(default=0, desc="The cluster's blocks, as bits; 0: this one")
    each_warp = properties.Property(dtype=bool, default=False, desc="Whether every warp of the wave arrives instead")

    def declare_lane(self) -> str:
        return f"const unsigned _lane = threadIdx.x % {WARP};" if self.each_warp else super().declare_lane()

    def lower(self, site: Site) -> str:
        if self.receivers == 0:
            return f"{self.declare_lane()}\nif (_lane == 0) sdfg_mma::barrier_arrive({barrier_at(site)});"
        chosen = f"_lane < {WARP} && ({in_32_bits(self.receivers)} >> _lane & 1)"
        if self.receivers.is_number and int(self.receivers + 1).bit_count() == 1:  # the first few, by a cheaper test
            chosen = f"_lane < {int(self.receivers).bit_count()}"
        return f"{self.declare_lane()}\nif ({chosen}) sdfg_mma::barrier_arrive({barrier_at(site)}, _lane);"
