"""What an emulated call did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counters:
    launches: int = 0
    kernels: list[str] = field(default_factory=list)
    """The name of each launch's kernel, in order."""
    streams: list[int] = field(default_factory=list)
    """The handle of each launch's stream."""
    instructions: Counter[str] = field(default_factory=Counter)
    """Warp-level executions with at least one active lane, by full PTX opcode."""
    modes: set[str] = field(default_factory=set)
    """The tensor-core, matrix-move, async-copy and barrier modes that ran."""
    bank_conflicts: int = 0
    """Extra passes over shared memory, summed over warp-level accesses."""
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    global_sectors: int = 0
    """32-byte sectors touched, summed over warp-level accesses and bulk copies."""
    allocations: int = 0
    """Device allocations made in the call, whether or not they outlive it."""
    allocated_bytes: int = 0
    host_waits: int = 0
    """Times that the host waited for the GPU: synchronizations, frees and blocking copies."""
    tensor_maps: int = 0
    """Those that were encoded."""
