"""The tilings that are legal for a product, and worth trying."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES, WARP, MmaInstruction, streaming
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.arch.tiling import PIPELINED, SYMMETRIC, VECTOR, MmaTiling
from sdfg_mma.arch.types import is_complex
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import upper_bound
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.cost import MOST_PARTS
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.product import Product

FEW = 4  # rows or columns of a result that a bandwidth-bound kernel serves better than tensor cores
LARGE = 8192  # what a symbolic size is taken to be
_VECTOR_SUM_BYTES, _LOADS_IN_FLIGHT = 128, 4  # per thread, in the vector loop
_PIPELINED_SHAPES = (  # of a wave tile, and the warps of a block
    ((64, 64), (2, 2)),
    ((64, 64), (2, 4)),
    ((64, 32), (2, 4)),
    ((32, 32), (4, 2)),
    ((32, 32), (2, 2)),
    ((16, 16), (2, 2)),
)
_FOR_COMPONENTS = (((16, 16), (4, 2)),)  # their planes leave no registers for a larger wave tile
_SYMMETRIC_SIDE, _SYMMETRIC_WARPS, _LINE_LANES = 128, 8, 8


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """What narrows the choice."""

    block_size_hint: tuple[int, int, int] | None = None
    wave_tile_hint: tuple[int, int] | None = None
    precision: str = "full"
    strict: bool = False  # tensor cores, even where they are slower

    def __post_init__(self) -> None:
        if self.precision not in ("full", "fast"):
            raise MmaError(f"precision is {self.precision!r}: use 'full' or 'fast'.")

    @property
    def has_hints(self) -> bool:
        return self.block_size_hint is not None or self.wave_tile_hint is not None

    @property
    def allow_vector_loop(self) -> bool:
        return not (self.has_hints or self.strict)


def legal_tilings(
    arch: GpuArch, product: Product, constraints: Constraints, *, only_direct: bool = False
) -> list[MmaTiling]:
    """Those of the fastest kind of instruction that honours the constraints. They read the same packed operands."""
    m, n = likely(product.m), likely(product.n)
    if min(m, n) <= FEW and constraints.allow_vector_loop and not only_direct:
        if product.is_symmetric_times_vector:
            return [symmetric_tiling(product)]
        return [vector_tiling(product, "A" if n <= m else "B")]
    own = Constraints(**{field.name: getattr(constraints, field.name) for field in dataclasses.fields(Constraints)})
    return _matrix_tilings(arch, Arithmetic.of(product), own, only_direct)


@functools.cache
def _matrix_tilings(
    arch: GpuArch, arithmetic: Arithmetic, constraints: Constraints, only_direct: bool
) -> list[MmaTiling]:
    instructions = arithmetic.instructions(arch, constraints.precision)
    if constraints.block_size_hint is not None:
        shapes = ", ".join(dict.fromkeys(str(one.shape) for one in instructions))
        instructions = [one for one in instructions if one.shape == constraints.block_size_hint]
        if not instructions:
            raise MmaError(
                f"{arch} has no {arithmetic} instruction of shape {constraints.block_size_hint}: use {shapes}."
            )
    elif instructions[0].tensor_cores:
        instructions.pop()
    refusal: Any = "inside a kernel only warp-level instructions serve"
    for _, family in itertools.groupby(instructions, key=lambda one: (one.threads, one.k, one.input_type, one.b_type)):
        legal = []
        for tiling in itertools.chain.from_iterable(_candidates(one, only_direct) for one in family):
            tiling = dataclasses.replace(
                arithmetic.fitted(tiling), wave_tile=constraints.wave_tile_hint or tiling.wave_tile
            )
            try:
                legal.append(_as_deep_as_fits(arch, tiling))
            except MmaError as error:
                refusal = error
        if legal:
            return list(dict.fromkeys(legal))
    hints = f"block_size_hint={constraints.block_size_hint} and wave_tile_hint={constraints.wave_tile_hint}"
    raise MmaError(f"No tiling honours {hints}: change or drop the hints. Last tried: {refusal}")


def vector_tiling(product: Product, role: str) -> MmaTiling:
    """Streams the operand in this role once, for a result that is only a few wide."""
    matrix, sums = product.operand(role), Arithmetic.of(product).sums
    length, width = map(likely, (product.m, product.n) if role == "A" else (product.n, product.m))
    few = max(1, min(FEW, width))
    run = min(VECTOR_BYTES // matrix.dtype.bytes, _VECTOR_SUM_BYTES // (few * sums.bytes))
    run = 1 << run.bit_length() - 1
    fragments, steps = 1, _LOADS_IN_FLIGHT
    if matrix.layout.contiguous_axis == K_AXES[role]:
        instruction, k_warps = streaming(sums, role, "k", run, WARP if length < FEW else 8), 8
        if few > 1:  # the vectors' values fill the registers, so more lines share them
            fragments, steps = _LOADS_IN_FLIGHT, 1
    else:  # a block covers 32 elements of each line, so that there are enough blocks
        instruction, k_warps = streaming(sums, role, "across", run, min(8, 32 // run)), 16
    wave_tile = (fragments, few) if role == "A" else (few, fragments)
    depth = steps * k_warps * instruction.k
    return MmaTiling(instruction=instruction, wave_tile=wave_tile, k_warps=k_warps, k_depth=depth, k_parts=MOST_PARTS)


def symmetric_tiling(product: Product) -> MmaTiling:
    run = min(VECTOR_BYTES // product.a.dtype.bytes, _LINE_LANES)
    instruction = streaming(Arithmetic.of(product).sums, "A", "k", run, _LINE_LANES)
    shape: dict[str, Any] = {
        "wave_tile": (_SYMMETRIC_SIDE // _SYMMETRIC_WARPS // instruction.m, 1),
        "warps": (_SYMMETRIC_WARPS, 1),
    }
    return MmaTiling(instruction=instruction, k_depth=_SYMMETRIC_SIDE, main_loop=SYMMETRIC, **shape)


def fitted_tiling(arch: GpuArch, product: Product, tiling: Any) -> MmaTiling:
    """A user's tiling, unless the GPU or the operands' types rule it out."""
    if not isinstance(tiling, MmaTiling):
        raise MmaError(f"tiling is {tiling!r}: pass an MmaTiling, or None.")
    (fitted := Arithmetic.of(product).fitted(tiling)).check(arch)
    if fitted.main_loop == SYMMETRIC and not (
        product.is_symmetric_times_vector and fitted == symmetric_tiling(product)
    ):
        raise MmaError("The symmetric loop serves only symv, and with its own tiling: pass another, or None.")
    return fitted


def remark_on(arch: GpuArch, product: Product | Contraction, tiling: MmaTiling) -> str:
    """What a user should know of how this tiling computes the product."""
    arithmetic, instruction = Arithmetic.of(product), tiling.instruction
    if tiling.main_loop in (VECTOR, SYMMETRIC):
        return "memory bandwidth bounds a product this narrow, so it uses no tensor cores"
    if not instruction.tensor_cores:
        possible = arithmetic.instructions(arch, "full")[0].tensor_cores
        return (
            "the scalar record was asked for" if possible else f"{arch} has no tensor-core instruction for {arithmetic}"
        )
    if tiling.splits:
        return f"{arithmetic} as {len(tiling.terms)} products of bfloat16 terms"
    if arithmetic.precision_of(instruction) == "fast":
        return "sums of reduced precision, promoted" if instruction.short_sums else "operands are truncated to TF32"
    if instruction.base:
        return f"{arithmetic} as 4 real products"
    converted = (arithmetic.a, arithmetic.b) != (instruction.input_type, instruction.b_type)
    verb = "unpacked" if arithmetic.unpacks else "widened"
    return f"{arithmetic} {verb} to {instruction.input_type.to_string()}" if converted else ""


def likely(extent: Any, otherwise: int = LARGE) -> int:
    return otherwise if (bound := upper_bound(extent)) is None else max(0, bound)


def _candidates(instruction: MmaInstruction, only_direct: bool) -> Iterator[MmaTiling]:
    """Tilings worth trying, the largest first."""

    def covering(wave: tuple[int, int], **fields: Any) -> MmaTiling:
        wave_tile = wave[0] // instruction.m, wave[1] // instruction.n
        return MmaTiling(instruction=instruction, wave_tile=wave_tile, **fields)

    if only_direct:
        if not instruction.reads_shared_memory:
            yield covering((16, 16) if is_complex(instruction.accumulator_type) else (32, 32), warps=(2, 2))
    elif instruction.reads_shared_memory:
        for cluster in (2, 1):
            common: dict[str, Any] = {
                "instruction": instruction,
                "cluster": cluster,
                "stages": 6,
                "k_parts": MOST_PARTS,
            }
            yield from (MmaTiling(warps=(down, 1), **common) for down in (2, 1))
            yield from (MmaTiling(wave_tile=(down, 1), ping_pong=True, **common) for down in (2, 1))
    else:
        for wave, warps in _FOR_COMPONENTS * (instruction.components - 1) + _PIPELINED_SHAPES:
            yield covering(wave, warps=warps, main_loop=PIPELINED, stages=4, k_parts=MOST_PARTS)


def _as_deep_as_fits(arch: GpuArch, tiling: MmaTiling) -> MmaTiling:
    if tiling.instruction.reads_shared_memory:  # planes fill a stage fast
        tiling = dataclasses.replace(
            tiling, k_depth=tiling.k_depth // ((1 + tiling.splits) * tiling.instruction.components)
        )
    for stages in range(tiling.stages, 2, -1):
        if (shallower := dataclasses.replace(tiling, stages=stages)).fits(arch):
            return shallower
    tiling.check(arch)
    return tiling
