"""How a product is cut into block tiles, wave tiles and instructions, and whether a GPU can run that."""

import json
import math
from dataclasses import dataclass

import dace

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.arch.gpus import SETMAXNREG, ArchLike, GpuArch, get_arch
from sdfg_mma.arch.instructions import MmaInstruction, instruction_named
from sdfg_mma.arch.integers import positive_integer, positive_integers, round_down
from sdfg_mma.arch.loops import MAIN_LOOPS, MainLoop, SharedBuffer, default_loop
from sdfg_mma.arch.terms import Term, terms_of
from sdfg_mma.errors import MmaError
from sdfg_mma.tables import as_html_fields

PRODUCER_REGISTERS = 40
_ADDRESSING_REGISTERS = 32  # what a thread needs beside its fragments
_REGISTER_GRANULE = 8
_FIELDS_OF_SOME_LOOPS = {"k_warps": 1, "k_parts": 1, "cluster_k": 1, "ping_pong": False, "swapped": False}
_FIELDS_OF_SOME_LOOPS |= {"gathers": False}
_OPTIONAL_FIELDS = {
    "cluster_k": 1,
    "swapped": False,
    "gathers": False,
    "factors": 1,
}  # saved only where they differ from these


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
    k_parts: the most slices of split-K. Each has thread blocks of its own, and a second kernel adds them up.
    cluster_k: thread blocks of a cluster that split a tile's K, and add it up through their shared memory.
    swapped: whether the kernel computes the transposed product, so that all else here speaks of B.T @ A.T.
    ping_pong: whether two warpgroups take whole tiles in turns, one storing while the other multiplies.
    gathers: whether the pipelined loop reads its operands where they lie, however they do, so that nothing is packed.
    planes: the real terms that A and B are split into. Expansions set this from the operands' types.
    factors: the matrices B that meet one A, each with accumulators of its own. Expansions set this too.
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
    cluster_k: int
    swapped: bool
    ping_pong: bool
    gathers: bool
    planes: tuple[int, int]
    factors: int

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
        cluster_k: int = 1,
        swapped: bool = False,
        ping_pong: bool = False,
        gathers: bool = False,
        planes: tuple[int, int] | None = None,
        factors: int = 1,
    ) -> None:
        if not isinstance(instruction, MmaInstruction):
            raise MmaError(f"instruction is {instruction!r}: pass one like get_arch('sm_80').instruction('float16').")
        loop = default_loop(instruction) if main_loop is None else MAIN_LOOPS.get(str(main_loop).replace("-", "_"))
        if loop is None:
            raise MmaError(f"main_loop is {main_loop!r}: use one of {', '.join(MAIN_LOOPS)}.")
        for name, flag in (("ping_pong", ping_pong), ("swapped", swapped), ("gathers", gathers)):
            if not isinstance(flag, bool):
                raise MmaError(f"{name} is {flag!r}: pass True or False.")
        usual_depth = loop.default_k_depth(instruction, positive_integer("k_warps", k_warps))
        fields = {
            "instruction": instruction,
            "wave_tile": positive_integers("wave_tile", wave_tile, 2),
            "warps": positive_integers("warps", warps, 2),
            "k_depth": positive_integer("k_depth", usual_depth if k_depth is None else k_depth),
            "stages": positive_integer("stages", loop.default_stages() if stages is None else stages),
            "cluster": positive_integers("cluster", (cluster, 1) if isinstance(cluster, int) else cluster, 2),
            "main_loop": loop.name,
            "k_warps": k_warps,
            "k_parts": positive_integer("k_parts", k_parts),
            "cluster_k": positive_integer("cluster_k", cluster_k),
            "swapped": swapped,
            "ping_pong": ping_pong,
            "gathers": gathers,
            "planes": positive_integers("planes", (instruction.components,) * 2 if planes is None else planes, 2),
            "factors": positive_integer("factors", factors),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        traits = {
            "{} {}x{}x{}".format(self.main_loop, *self.block_shape, self.k_depth): True,
            "swapped": self.swapped,
            "gathering": self.gathers,
            f"{self.factors} right factors": self.factors > 1,
            f"{self.stages} stages": self.stages > 1,
            "cluster {}x{}".format(*self.cluster): self.cluster != (1, 1),
            "ping-pong": self.ping_pong,
            f"split-K in a cluster of {self.cluster_k}": self.cluster_k > 1,
            f"split-K in up to {self.k_parts} slices": self.k_parts > 1,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)

    def _repr_html_(self) -> str:
        fields = {
            "instruction": self.instruction,
            "wave tile": "{} x {} instructions, {} x {} elements".format(*self.wave_tile, *self.wave_shape),
            "block tile": "{} x {} waves, {} x {} elements".format(*self.warps, *self.block_shape),
            "K block": f"{self.k_depth} elements" + (f", shared by {self.k_warps} waves" if self.k_warps > 1 else ""),
            "threads": f"{self.threads} per block",
            "registers": f"about {self.registers} per thread",
            "shared memory": f"at least {self.shared_bytes} bytes" if self.shared_bytes else "none",
        }
        fields |= {"planes": "{} of A, {} of B".format(*self.planes)} if self.planes != (1, 1) else {}
        return as_html_fields(f"Tiling: {self}", fields)

    def to_json(self) -> str:
        fields = {name: value for name, value in vars(self).items() if (name, value) not in _OPTIONAL_FIELDS.items()}
        return json.dumps(fields | {"instruction": self.instruction.name})

    @classmethod
    def from_json(cls, text: str) -> "MmaTiling":
        fields = json.loads(text)
        return cls(**fields | {"instruction": instruction_named(fields["instruction"])})

    @property
    def loop(self) -> MainLoop:
        return MAIN_LOOPS[self.main_loop]

    @property
    def is_staged(self) -> bool:
        return self.loop.is_staged

    @property
    def splits(self) -> bool:
        """Whether real values are split into bfloat16 terms."""
        return max(self.planes) > self.instruction.components

    @property
    def promotes(self) -> bool:
        """Whether short runs of products are summed on their own first, since tensor cores truncate as they add."""
        return self.planes != (1, 1) or self.instruction.short_sums

    @property
    def operand_types(self) -> tuple[dace.typeclass, dace.typeclass]:
        """What the product's own A and B become."""
        a, b = self.instruction.input_type, self.instruction.b_type
        return (b, a) if self.swapped else (a, b)

    @property
    def right_factors(self) -> list[str]:
        """Their names in a pipeline."""
        return [f"B{number or ''}" for number in range(self.factors)]

    @property
    def terms(self) -> list[Term]:
        return terms_of(self.planes, self.instruction.components)

    @property
    def wave_shape(self) -> tuple[int, int]:
        return self.wave_tile[0] * self.instruction.m, self.wave_tile[1] * self.instruction.n

    def fragment_grid(self, role: str) -> tuple[int, int]:
        """The fragments of A, B or Y, down and across, that a wave holds for one instruction's depth of K."""
        down, across = self.wave_tile
        return {"A": (down, 1), "B": (1, across)}.get(role, (down, across * self.instruction.accumulator_blocks))

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.warps[0] * self.wave_shape[0], self.warps[1] * self.wave_shape[1]

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.cluster[0] * self.block_shape[0], self.cluster[1] * self.block_shape[1]

    @property
    def result_tile(self) -> tuple[int, int]:
        """What a cluster computes of the result itself, which a swapped tiling sees transposed."""
        rows, columns = self.cluster_shape
        return (columns, rows) if self.swapped else (rows, columns)

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster) * self.cluster_k

    @property
    def tile_waves(self) -> int:
        """Those that work on one tile."""
        return math.prod(self.warps) * self.k_warps

    @property
    def waves(self) -> int:
        return self.tile_waves * (2 if self.ping_pong else 1)

    @property
    def computing_threads(self) -> int:
        return self.waves * self.instruction.threads

    @property
    def threads(self) -> int:
        """Threads per block, the producer's included."""
        return self.computing_threads + self.loop.producer_threads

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
    def shared_memory(self) -> dict[str, SharedBuffer]:
        return self.loop.shared_memory(self)

    @property
    def shared_bytes(self) -> int:
        """The least shared memory that a block needs."""
        return sum(buffer.bytes for buffer in self.shared_memory.values())

    @property
    def registers(self) -> int:
        """An estimate of the registers that a computing thread needs."""
        instruction, (down, across) = self.instruction, self.wave_tile
        sums = down * across * instruction.accumulator_blocks * instruction.y.values
        held = sums * self.factors * instruction.accumulator_type.bytes
        held += sums * self.promotes * instruction.issued.accumulator_type.bytes
        held += self.gathers * self.stage_bytes // self.threads  # a K block on its way, and its addresses
        if instruction.a and instruction.b:
            # Pipelined fragments are double-buffered, and direct loads fill a register per element.
            values = self._with_planes((down * instruction.a.values, across * instruction.b.values))
            held += 2 * values * instruction.input_type.bytes
        elif instruction.a:  # wgmma reads a whole K block's while it is under way
            held += self.k_steps * down * instruction.a.values * self.planes[0] * instruction.input_type.bytes
        by_elements = self.is_staged and not instruction.tensor_cores  # many addresses
        return held // REGISTER_BYTES + _ADDRESSING_REGISTERS * (2 if by_elements else 1)

    def _with_planes(self, sizes: tuple[int, int]) -> int:
        return sizes[0] * self.planes[0] + sizes[1] * self.planes[1] * self.factors

    def launch_registers(self, arch: GpuArch) -> int:
        """The most registers that every thread can start with."""
        return min(arch.max_thread_registers, round_down(arch.registers // self.threads, _REGISTER_GRANULE))

    def register_budget(self, arch: GpuArch) -> int:
        """The most registers that a computing thread can have, once the producer has given up its share."""
        at_launch = self.launch_registers(arch)
        if SETMAXNREG not in arch.features or not self.loop.producer_threads or at_launch == arch.max_thread_registers:
            return at_launch
        given_up = max(0, at_launch - PRODUCER_REGISTERS) * self.loop.producer_threads
        return round_down(at_launch + given_up // self.computing_threads, _REGISTER_GRANULE)

    def check(self, arch: ArchLike) -> None:
        """Raises MmaError, with the reason and the numbers, unless `arch` can run this tiling."""
        gpu = get_arch(arch)
        if problem := self._shape_problem(gpu) or self._resource_problem(gpu):
            raise MmaError(f"The tiling ({self}) does not fit {gpu}: {problem}.")

    def fits(self, arch: GpuArch) -> bool:
        return not (self._shape_problem(arch) or self._resource_problem(arch))

    def _shape_problem(self, arch: GpuArch) -> str | None:
        instruction, loop = self.instruction, self.loop
        if instruction.tensor_cores and all(one.ptx != instruction.ptx for one in arch.instructions):
            return f"it has no instruction {instruction}; take one from its `instructions`"
        if reason := loop.why_not_issue(instruction):
            return f"the {loop.name} loop cannot issue {instruction}; {reason}"
        for name, unused in _FIELDS_OF_SOME_LOOPS.items():
            if getattr(self, name) != unused and name not in loop.fields:
                return f"{name} is {getattr(self, name)}, but the {loop.name} loop takes none"
        return loop.why_not_run(self, arch)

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
