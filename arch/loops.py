"""One record for each main loop: its defaults, its warp roles, its shared memory and what it can run."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from sdfg_mma.arch.gpus import MULTICAST, TMA, GpuArch
from sdfg_mma.arch.instructions import WARP, WARPGROUP, MmaInstruction
from sdfg_mma.arch.integers import round_up
from sdfg_mma.arch.swizzle import PATTERN_LINES, TILE_ALIGNMENT, VECTOR_BYTES, WIDEST_SWIZZLE

if TYPE_CHECKING:
    from sdfg_mma.arch.tiling import MmaTiling

_STAGING_BYTES_PER_THREAD = 64
_BARRIER_BYTES = 8
_LONGEST_TMA_BOX, _WIDEST_TMA_ELEMENT = 256, 8


class SharedBuffer(NamedTuple):
    """One container in shared memory. Kernels allocate by these, and the planner adds them up."""

    shape: tuple[int, ...]
    element_bytes: int | Fraction
    alignment: int = VECTOR_BYTES

    @property
    def bytes(self) -> int:
        return round_up(int(math.prod(self.shape) * self.element_bytes), self.alignment)


class MainLoop:
    """As it stands, the direct loop: each warp loads its fragments straight from memory."""

    name = "direct"
    is_staged = False  # whether operands pass through shared memory, which they reach in aligned vectors
    is_streaming = False  # whether it issues streaming records, for a product that memory bandwidth bounds
    k_steps_multiple = 1
    producer_threads = 0
    fields: tuple[str, ...] = ()  # those of MmaTiling that it takes, and not every loop does

    def default_k_depth(self, instruction: MmaInstruction, k_warps: int) -> int:
        return instruction.k * k_warps

    def default_stages(self) -> int:
        return 1

    def shared_memory(self, tiling: MmaTiling) -> dict[str, SharedBuffer]:
        return {}

    def why_not_issue(self, instruction: MmaInstruction) -> str | None:
        if instruction.is_asynchronous:
            return "wgmma takes the warp_specialized loop"
        if (instruction.y.copies > 1) != self.is_streaming:
            return "streaming records and the vector loop go together"
        return None

    def why_not_run(self, tiling: MmaTiling, arch: GpuArch) -> str | None:
        if (tiling.stages > 1) != self.is_staged:
            wanted = "2 or more stages" if self.is_staged else "1 stage"
            return f"the {self.name} loop takes {wanted}, not {tiling.stages}"
        step = tiling.instruction.k * tiling.k_warps * self.k_steps_multiple
        if tiling.k_depth % step:
            return f"k_depth {tiling.k_depth} is not divisible by {step}, the {self.name} loop's step with this k"
        if tiling.cluster_size > (limit := self.largest_cluster(tiling, arch)):
            return f"its cluster has {tiling.cluster_size} blocks, and the {self.name} loop allows {limit} here"
        return None

    def largest_cluster(self, tiling: MmaTiling, arch: GpuArch) -> int:
        return 1


class _Vector(MainLoop):
    """The GEMV kernel: a block's warps share each K block."""

    name = "vector"
    is_streaming = True
    fields = ("k_warps", "k_parts")

    def shared_memory(self, tiling: MmaTiling) -> dict[str, SharedBuffer]:
        if tiling.k_warps == 1:
            return {}
        shape = tiling.factors, tiling.k_warps, *tiling.block_shape
        return {"wave_sums": SharedBuffer(shape, tiling.instruction.accumulator_type.bytes, alignment=1)}


class _Symmetric(MainLoop):
    name = "symmetric"
    is_streaming = True


class _Staged(MainLoop):
    is_staged = True

    def shared_memory(self, tiling: MmaTiling) -> dict[str, SharedBuffer]:
        """The stages of A and B, and room for each wave to pass one subtile of its result."""
        rows, columns = tiling.block_shape
        a_planes, b_planes = tiling.planes
        element = tiling.instruction.input_type.bytes
        subtile_bytes = tiling.instruction.threads * _STAGING_BYTES_PER_THREAD
        b = SharedBuffer((tiling.stages * b_planes, tiling.k_depth, columns), element, TILE_ALIGNMENT)
        return {
            "A": SharedBuffer((tiling.stages * a_planes, rows, tiling.k_depth), element, TILE_ALIGNMENT),
            **dict.fromkeys(tiling.right_factors, b),
            "staging": SharedBuffer((tiling.waves, subtile_bytes), 1, TILE_ALIGNMENT),
        }

    def why_not_run(self, tiling: MmaTiling, arch: GpuArch) -> str | None:
        if (line := tiling.line_bytes) % VECTOR_BYTES:
            return f"k_depth {tiling.k_depth} is {line} bytes, no multiple of the {VECTOR_BYTES}-byte vector width"
        side = min(tiling.block_shape)
        if not tiling.instruction.needs_k_major and side * tiling.instruction.input_type.bytes % VECTOR_BYTES:
            return f"a tile side of {side} is no multiple of the {VECTOR_BYTES}-byte vector width"
        return super().why_not_run(tiling, arch)


class _Pipelined(_Staged):
    """Every warp copies with cp.async, and multiplies."""

    name = "pipelined"
    fields = ("k_parts", "swapped", "gathers")
    k_steps_multiple = 2  # fragments are double-buffered

    def default_k_depth(self, instruction: MmaInstruction, k_warps: int) -> int:
        return max(2 * instruction.k, 16, 64 // instruction.input_type.bytes)

    def default_stages(self) -> int:
        return 3


class _WarpSpecialized(_Staged):
    """One thread of a producer warpgroup feeds TMA, and the other warps multiply."""

    name = "warp_specialized"
    producer_threads = WARPGROUP  # setmaxnreg works on warpgroups
    fields = ("k_parts", "cluster_k", "ping_pong", "swapped")

    def default_k_depth(self, instruction: MmaInstruction, k_warps: int) -> int:
        return int(WIDEST_SWIZZLE // instruction.input_type.bytes)

    def default_stages(self) -> int:
        return 4

    def shared_memory(self, tiling: MmaTiling) -> dict[str, SharedBuffer]:
        buffers = super().shared_memory(tiling)
        buffers["full"] = buffers["empty"] = SharedBuffer((tiling.stages,), _BARRIER_BYTES)
        if tiling.ping_pong:
            buffers["order"] = SharedBuffer((2,), _BARRIER_BYTES)
        if tiling.cluster_k > 1:
            del buffers["staging"]  # a block's share of the tile is stored from registers
            element = tiling.instruction.accumulator_type.bytes
            threads = tiling.computing_threads // cluster_k_shares(tiling).warp_groups
            vectors = math.prod(tiling.block_shape) * element // (tiling.cluster_k * threads * VECTOR_BYTES)
            buffers["inbox"] = SharedBuffer((tiling.cluster_k, vectors, threads, VECTOR_BYTES // element), element)
        return buffers

    def why_not_issue(self, instruction: MmaInstruction) -> str | None:
        if not instruction.tensor_cores:
            return "it takes tensor-core instructions"
        if instruction.input_type.bytes > _WIDEST_TMA_ELEMENT:
            return f"TMA moves elements of up to {_WIDEST_TMA_ELEMENT} bytes"
        return None

    def why_not_run(self, tiling: MmaTiling, arch: GpuArch) -> str | None:
        if TMA not in arch.features:
            return "it has no TMA; take the pipelined loop"
        if tiling.ping_pong and tiling.warps != (1, 1):
            return "ping_pong takes warps=(1, 1), since a warpgroup has a tile to itself"
        if tiling.tile_waves * tiling.instruction.threads % WARPGROUP:
            return f"its {tiling.tile_waves} warps for a tile make no whole warpgroups; use a multiple of 4"
        return super().why_not_run(tiling, arch) or _why_not_split(tiling) or _why_not_load(tiling)

    def largest_cluster(self, tiling: MmaTiling, arch: GpuArch) -> int:
        return arch.max_cluster if tiling.cluster == (1, 1) or MULTICAST in arch.features else 1


class ClusterShares(NamedTuple):
    """How the blocks that split K deal out the tile for summing: by columns if they can, and beyond that by warps."""

    column_groups: int
    warp_groups: int


def cluster_k_shares(tiling: MmaTiling) -> ClusterShares:
    column_groups = math.gcd(tiling.fragment_grid("Y")[1], tiling.cluster_k)
    return ClusterShares(column_groups, tiling.cluster_k // column_groups)


def _why_not_split(tiling: MmaTiling) -> str | None:
    if tiling.cluster_k == 1:
        return None
    if tiling.ping_pong or tiling.cluster != (1, 1):
        return "cluster_k goes with neither ping_pong nor a cluster that shares its loads"
    if tiling.computing_threads // WARP % cluster_k_shares(tiling).warp_groups:
        return f"its tile cannot be dealt out evenly to cluster_k={tiling.cluster_k} blocks; use 2 or 4"
    return None


def _why_not_load(tiling: MmaTiling) -> str | None:
    for side, sharers in zip(tiling.block_shape, reversed(tiling.cluster), strict=True):
        if side % (sharers * PATTERN_LINES):
            return f"a tile side of {side} is not divisible into {sharers} multiples of {PATTERN_LINES}"
        if (longest := max(side // sharers, tiling.k_depth)) > _LONGEST_TMA_BOX:
            return f"a TMA box has at most {_LONGEST_TMA_BOX} lines, not {longest}; use a smaller tile"
    return None


DIRECT, VECTOR, SYMMETRIC = MainLoop(), _Vector(), _Symmetric()
PIPELINED, WARP_SPECIALIZED = _Pipelined(), _WarpSpecialized()
MAIN_LOOPS = {loop.name: loop for loop in (DIRECT, VECTOR, SYMMETRIC, PIPELINED, WARP_SPECIALIZED)}


def default_loop(instruction: MmaInstruction) -> MainLoop:
    """The simplest that can issue it."""
    return next((loop for loop in MAIN_LOOPS.values() if not loop.why_not_issue(instruction)), DIRECT)
