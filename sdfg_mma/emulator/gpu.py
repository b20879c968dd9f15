"""The limits of the GPU being pretended."""

from dataclasses import dataclass

KIB = 1024
WARP_SIZE = 32
MAX_THREADS_PER_BLOCK = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_PARAMETER_BYTES = 32764
PORTABLE_CLUSTER_SIZE = 8
MAX_CLUSTER_SIZE = 16
SMS_PER_GPC = 18  # at most, on an H100; a cluster lies within one
REGISTERS_PER_SM = 65536
DEFAULT_SHARED_BYTES = 48 * KIB
RESERVED_SHARED_BYTES = KIB
MEMORY_BYTES = 80 * 2**30


@dataclass(frozen=True)
class Gpu:
    compute_capability: int
    shared_per_block: int
    threads_per_sm: int
    blocks_per_sm: int
    reserved_shared: int = RESERVED_SHARED_BYTES

    @property
    def has_clusters(self) -> bool:
        return self.compute_capability >= 90

    @property
    def shared_per_sm(self) -> int:
        return self.shared_per_block + self.reserved_shared

    def resident_blocks(self, threads: int, shared_bytes: int, registers: int) -> int:
        """How many such blocks one SM holds at once."""
        threads = round_up(threads, WARP_SIZE)
        return min(
            self.blocks_per_sm,
            self.threads_per_sm // threads,
            self.shared_per_sm // max(1, round_up(shared_bytes, 128) + self.reserved_shared),
            REGISTERS_PER_SM // (round_up(registers, 8) * threads),
        )


GPUS = {
    gpu.compute_capability: gpu
    for gpu in (
        Gpu(75, 64 * KIB, 1024, 16, reserved_shared=0),
        Gpu(80, 163 * KIB, 2048, 32),
        Gpu(86, 99 * KIB, 1536, 16),
        Gpu(89, 99 * KIB, 1536, 24),
        Gpu(90, 227 * KIB, 2048, 32),
        Gpu(100, 227 * KIB, 2048, 32),
        Gpu(120, 99 * KIB, 1536, 24),
    )
}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
