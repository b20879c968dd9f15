"""How a product is cut into block tiles, wave tiles and instructions, and whether a GPU can run that."""

import json
import math
from dataclasses import dataclass

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.arch.gpus import ArchLike, GpuArch, get_arch
from sdfg_mma.arch.instructions import MmaInstruction, instruction_named
from sdfg_mma.arch.integers import positive_integer, positive_integers, round_down, round_up
from sdfg_mma.arch.swizzle import TILE_ALIGNMENT, VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.arch.terms import Term, terms_of
from sdfg_mma.errors import MmaError
from sdfg_mma.tables import as_html_fields

MAIN_LOOPS = ("direct", "vector", "symmetric", "pipelined", "warp_specialized")
DIRECT, VECTOR, SYMMETRIC, PIPELINED, WARP_SPECIALIZED = MAIN_LOOPS

PRODUCER_REGISTERS = 40
STAGING_BYTES_PER_THREAD = 64  # one epilogue buffer
_ADDRESSING_REGISTERS = 32  # what a thread needs beside its fragments
_REGISTER_GRANULE = 8
_BARRIER_BYTES = 8
_LONGEST_TMA_BOX = 256
_SHARE_UNIT = 16  # lines of a tile that one block of a cluster loads


@dataclass(frozen=True, kw_only=True, init=False)
class MmaTiling:
    """The shape of a kernel. A wave is the threads that issue one instruction: a warp, or a warpgroup for wgmma.

    wave_tile: instructions per wave, in m and n.
    warps: waves per thread block, in m and n.
    k_depth: elements of K in one K block.
    stages: K blocks that shared memory holds at once.
    cluster: thread blocks that share their loads, in m and n; a number counts along m.
    main_loop: "direct", "vector", "symmetric", "pipelined" or "warp_specialized".
    k_warps: waves that share a K block, in the vector loop.
    k_parts: the most parts that K is cut into. Each has thread blocks of its own, and a second kernel adds them up.
    ping_pong: whether two warpgroups take whole tiles in turns, one storing while the other multiplies.
    planes: the real terms that A and B are split into. Expansions set this from the operands' types.
    """

    instruction: MmaInstruction
    wave_tile: tuple[int, int]
    warps: tuple[int, int]
    k_depth: int
    stages: int
    cluster: tuple[int, int]
    main_loop: str
    k_warps: int
    k_parts: int
    ping_pong: bool
    planes: tuple[int, int]

    def __init__(
        self,
        *,
        instruction: MmaInstruction,
        wave_tile: tuple[int, int] = (1, 1),
        warps: tuple[int, int] = (1, 1),
        k_depth: int | None = None,
        stages: int | None = None,
        cluster: tuple[int, int] | int = (1, 1),
        main_loop: str | None = None,
        k_warps: int = 1,
        k_parts: int = 1,
        ping_pong: bool = False,
        planes: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(instruction, MmaInstruction):
            raise MmaError(f"instruction is {instruction!r}: pass one like get_arch('sm_80').instruction('float16').")
        if main_loop is None:
            main_loop = (
                WARP_SPECIALIZED if instruction.reads_shared_memory else VECTOR if instruction.y.copies > 1 else DIRECT
            )
        main_loop = str(main_loop).replace("-", "_")
        if main_loop not in MAIN_LOOPS:
            raise MmaError(f"main_loop is {main_loop!r}: use one of {', '.join(MAIN_LOOPS)}.")
        if not isinstance(ping_pong, bool):
            raise MmaError(f"ping_pong is {ping_pong!r}: pass True or False.")
        k, element_bytes = instruction.k, instruction.input_type.bytes
        usual_depth, usual_stages = {
            PIPELINED: (max(2 * k, 16, 64 // element_bytes), 3),
            WARP_SPECIALIZED: (WIDEST_SWIZZLE // element_bytes, 4),
        }.get(main_loop, (k * positive_integer("k_warps", k_warps), 1))
        fields = {
            "instruction": instruction,
            "wave_tile": positive_integers("wave_tile", wave_tile, 2),
            "warps": positive_integers("warps", warps, 2),
            "k_depth": positive_integer("k_depth", usual_depth if k_depth is None else k_depth),
            "stages": positive_integer("stages", usual_stages if stages is None else stages),
            "cluster": positive_integers("cluster", (cluster, 1) if isinstance(cluster, int) else cluster, 2),
            "main_loop": main_loop,
            "k_warps": k_warps,
            "k_parts": positive_integer("k_parts", k_parts),
            "ping_pong": ping_pong,
            "planes": positive_integers("planes", (instruction.components,) * 2 if planes is None else planes, 2),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        text = f"{self.main_loop} {self.block_shape[0]}x{self.block_shape[1]}x{self.k_depth}"
        text += f", {self.stages} stages" if self.stages > 1 else ""
        text += f", cluster {self.cluster[0]}x{self.cluster[1]}" if self.cluster_size > 1 else ""
        text += ", ping-pong" if self.ping_pong else ""
        return text + (f", K in up to {self.k_parts} parts" if self.k_parts > 1 else "")

    def _repr_html_(self) -> str:
        fields = {
            "instruction": self.instruction,
            "wave tile": "{} x {} instructions, {} x {} elements".format(*self.wave_tile, *self.wave_shape),
            "block tile": "{} x {} waves, {} x {} elements".format(*self.warps, *self.block_shape),
            "K block": f"{self.k_depth} elements" + f", shared by {self.k_warps} waves" * (self.k_warps > 1),
            "threads": f"{self.threads} per block",
            "registers": f"about {self.registers} per thread",
            "shared memory": f"at least {self.shared_bytes} bytes" if self.shared_bytes else "none",
        }
        fields |= {"planes": "{} of A, {} of B".format(*self.planes)} if self.planes != (1, 1) else {}
        return as_html_fields(f"Tiling: {self}", fields)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"instruction": self.instruction.name})

    @classmethod
    def from_json(cls, text: str) -> "MmaTiling":
        fields = json.loads(text)
        return cls(**fields | {"instruction": instruction_named(fields["instruction"])})

    @property
    def is_staged(self) -> bool:
        """Whether operands pass through shared memory, which they reach in aligned vectors."""
        return self.main_loop in (PIPELINED, WARP_SPECIALIZED)

    @property
    def splits(self) -> bool:
        """Whether real values are split into bfloat16 terms."""
        return max(self.planes) > self.instruction.components

    @property
    def promotes(self) -> bool:
        """Whether short runs of products are summed on their own first, since tensor cores truncate as they add."""
        return self.planes != (1, 1) or self.instruction.short_sums

    @property
    def terms(self) -> list[Term]:
        return terms_of(self.planes, self.instruction.components)

    @property
    def wave_shape(self) -> tuple[int, int]:
        return self.wave_tile[0] * self.instruction.m, self.wave_tile[1] * self.instruction.n

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.warps[0] * self.wave_shape[0], self.warps[1] * self.wave_shape[1]

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.cluster[0] * self.block_shape[0], self.cluster[1] * self.block_shape[1]

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    @property
    def tile_waves(self) -> int:
        """Those that work on one tile."""
        return math.prod(self.warps) * self.k_warps

    @property
    def waves(self) -> int:
        return self.tile_waves * (2 if self.ping_pong else 1)

    @property
    def threads(self) -> int:
        """Threads per block, the producer's included."""
        return (self.waves + (self.main_loop == WARP_SPECIALIZED)) * self.instruction.threads

    @property
    def k_steps(self) -> int:
        """Instructions along K that a wave issues in one K block."""
        return self.k_depth // (self.instruction.k * self.k_warps)

    @property
    def line_bytes(self) -> int:
        """Of one row of A in a K block."""
        return int(self.k_depth * self.instruction.input_type.bytes)

    @property
    def stage_bytes(self) -> int:
        return self._with_planes(self.block_shape) * self.line_bytes

    @property
    def staging_bytes(self) -> int:
        """Room for every wave to pass one piece of its result through shared memory."""
        return self.waves * self.instruction.threads * STAGING_BYTES_PER_THREAD

    @property
    def shared_bytes(self) -> int:
        """The least shared memory that a block needs."""
        if not self.is_staged:
            partial_sums = self.k_warps * math.prod(self.block_shape) * self.instruction.accumulator_type.bytes
            return partial_sums if self.k_warps > 1 else 0
        tile_bytes = self.stages * self.line_bytes
        rings = sum(
            round_up(side * planes * tile_bytes, TILE_ALIGNMENT)
            for side, planes in zip(self.block_shape, self.planes, strict=True)
        )
        barriers = 2 * (round_up(self.stages * _BARRIER_BYTES, VECTOR_BYTES) + self.ping_pong * _BARRIER_BYTES)
        return rings + self.staging_bytes + (barriers if self.main_loop == WARP_SPECIALIZED else 0)

    @property
    def registers(self) -> int:
        """An estimate of the registers that a computing thread needs."""
        instruction, (down, across) = self.instruction, self.wave_tile
        sums = down * across * instruction.accumulator_blocks * instruction.y.values
        held = sums * (instruction.accumulator_type.bytes + self.promotes * instruction.issued.accumulator_type.bytes)
        if instruction.a and instruction.b:
            # Pipelined fragments are double-buffered, and direct loads fill a register per element.
            values = self._with_planes((down * instruction.a.values, across * instruction.b.values))
            held += 2 * values * instruction.input_type.bytes
        gathers = self.is_staged and not instruction.tensor_cores  # an address for each element
        return held // REGISTER_BYTES + _ADDRESSING_REGISTERS * (3 if gathers else 1)

    def _with_planes(self, sizes: tuple[int, int]) -> int:
        return sizes[0] * self.planes[0] + sizes[1] * self.planes[1]

    def launch_registers(self, arch: GpuArch) -> int:
        """The most registers that every thread can start with."""
        return min(arch.max_thread_registers, round_down(arch.registers // self.threads, _REGISTER_GRANULE))

    def register_budget(self, arch: GpuArch) -> int:
        """The most registers that a computing thread can have, once the producer has given up its share."""
        at_launch = self.launch_registers(arch)
        if self.main_loop != WARP_SPECIALIZED or at_launch == arch.max_thread_registers:
            return at_launch
        return round_down(at_launch + max(0, at_launch - PRODUCER_REGISTERS) // self.waves, _REGISTER_GRANULE)

    def check(self, arch: ArchLike) -> None:
        """Raises MmaError, with the reason and the numbers, unless `arch` can run this tiling."""
        gpu = get_arch(arch)
        if problem := self._shape_problem(gpu) or self._resource_problem(gpu):
            raise MmaError(f"The tiling ({self}) does not fit {gpu}: {problem}.")

    def fits(self, arch: GpuArch) -> bool:
        return not (self._shape_problem(arch) or self._resource_problem(arch))

    def _shape_problem(self, arch: GpuArch) -> str | None:
        instruction, loop = self.instruction, self.main_loop
        if instruction.tensor_cores and instruction.issued not in arch.instructions:
            return f"it has no instruction {instruction}; take one from its `instructions`"
        if instruction.reads_shared_memory != (loop == WARP_SPECIALIZED):
            return f"the {loop} loop cannot issue {instruction}; wgmma and the warp_specialized loop go together"
        if (instruction.y.copies > 1) != (loop in (VECTOR, SYMMETRIC)):
            return f"the {loop} loop cannot issue {instruction}; streaming records and the vector loop go together"
        if self.k_warps > 1 and loop != VECTOR:
            return f"k_warps is {self.k_warps}, but only the vector loop shares a K block among its waves"
        if self.k_parts > 1 and loop in (DIRECT, SYMMETRIC):
            return f"k_parts is {self.k_parts}, but the {loop} loop takes none"
        if self.ping_pong and (loop != WARP_SPECIALIZED or self.warps != (1, 1)):
            return "ping_pong takes the warp_specialized loop and warps=(1, 1), since a warpgroup has a tile to itself"
        line_bytes = self.line_bytes
        if self.is_staged and line_bytes % VECTOR_BYTES:
            return f"k_depth {self.k_depth} is {line_bytes} bytes, no multiple of the {VECTOR_BYTES}-byte vector width"
        depth_unit = instruction.k * self.k_warps * (2 if loop == PIPELINED else 1)
        if self.k_depth % depth_unit:
            return f"k_depth {self.k_depth} is not divisible by {depth_unit}, the {loop} loop's step with this k"
        if (self.stages > 1) != self.is_staged:
            return f"the {loop} loop takes {'2 or more stages' if self.is_staged else '1 stage'}, not {self.stages}"
        if self.cluster_size > (arch.max_cluster if loop == WARP_SPECIALIZED else 1):
            limit = arch.max_cluster if loop == WARP_SPECIALIZED else 1
            return f"its cluster has {self.cluster_size} blocks, and the {loop} loop allows {limit} here"
        if (
            loop == PIPELINED
            and not instruction.needs_k_major
            and min(self.block_shape) * instruction.input_type.bytes % VECTOR_BYTES
        ):
            return f"a tile side of {min(self.block_shape)} is no multiple of the {VECTOR_BYTES}-byte vector width"
        if loop == WARP_SPECIALIZED:
            for side, sharers in zip(self.block_shape, reversed(self.cluster), strict=True):
                if side % (sharers * _SHARE_UNIT):
                    return f"a tile side of {side} is not divisible into {sharers} multiples of {_SHARE_UNIT}"
                if (longest := max(side // sharers, self.k_depth)) > _LONGEST_TMA_BOX:
                    return f"a TMA box has at most {_LONGEST_TMA_BOX} lines, not {longest}; use a smaller tile"
        return None

    def _resource_problem(self, arch: GpuArch) -> str | None:
        if self.threads > arch.max_threads:
            return f"it needs {self.threads} threads per block, over the limit of {arch.max_threads}; use fewer warps"
        if self.registers > (budget := self.register_budget(arch)):
            return (
                f"it needs about {self.registers} registers per thread, over the limit of {budget} "
                f"for {self.threads} threads; use a smaller wave_tile or fewer warps"
            )
        if self.shared_bytes > arch.shared_bytes:
            return (
                f"it needs {self.shared_bytes} bytes of shared memory, over the limit of {arch.shared_bytes}; "
                "use fewer stages or a smaller tile"
            )
        return None
