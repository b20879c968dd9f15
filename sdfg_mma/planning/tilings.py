"""The tilings that are legal for a product, and worth trying."""

import contextlib
import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES, WARP, MmaInstruction, shapes_of, streaming
from sdfg_mma.arch.loops import SYMMETRIC, cluster_k_shares
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import upper_bound
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.candidates import Kind, candidates, fitting_widths
from sdfg_mma.planning.cost import MOST_SLICES
from sdfg_mma.planning.packing import staged_axis
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import STRIP
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product
from sdfg_mma.product.related import Relation

FEW = 4  # rows or columns of a result that a bandwidth-bound kernel serves better than tensor cores
LARGE = 8192  # what a symbolic size is taken to be
_VECTOR_SUM_BYTES, _LOADS_IN_FLIGHT = 128, 4  # per thread, in the vector loop
_MOST_SUMS_IN_GROUPS = 256  # bytes of a thread
_USUAL_WIDTHS = 256, 160, 128, 64, 32  # of wgmma, whatever the sizes
_FEW_ROWS = 16  # that a swapped tile holds, if M is symbolic
_NARROWEST_PANEL = 64  # bytes
_TOKEN_RATE = 4  # multiply-adds of an SM in a cycle, below which an instruction is only there so that code runs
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
    def allow_plain_loops(self) -> bool:
        """Whether plain multiply-adds may serve where they are faster than tensor cores."""
        return not (self.has_hints or self.strict)


def legal_tilings(
    arch: GpuArch, product: Product, constraints: Constraints, *, only_direct: bool = False
) -> list[MmaTiling]:
    """Those of the fastest kind of instruction that honours the constraints. Those that pack, pack alike."""
    m, n = likely(product.m), likely(product.n)
    if product.relation is Relation.CROSSED and not only_direct:
        return [symmetric_tiling(product)]
    if (
        min(m, n) <= FEW
        and constraints.allow_plain_loops
        and not (only_direct or product.lookups or product.strip_axes)
    ):
        if product.is_symmetric_times_vector:
            return [symmetric_tiling(product)]
        return [vector_tiling(product, "A" if n <= m else "B")]
    legal = _of_kind(arch, product, constraints, "direct" if only_direct else "staged")
    if product.has_folded_factor and not only_direct and can_gather(product):
        with contextlib.suppress(MmaError):  # the hints may ask for wgmma
            legal += _of_kind(arch, product, constraints, "gathering")
    return legal


def staged_tilings(arch: GpuArch, product: Product, constraints: Constraints) -> list[MmaTiling]:
    """However narrow the result is."""
    return _of_kind(arch, product, constraints, "staged")


def _of_kind(arch: GpuArch, product: Product, constraints: Constraints, kind: Kind) -> list[MmaTiling]:
    arithmetic, refusal = Arithmetic.of(product), "inside a kernel only warp-level instructions serve"
    for family in _families(arch, arithmetic, constraints):
        if kind == "staged":
            wanted = _instructions_that_fit(arch, product, family, constraints)
        else:
            wanted = [(one, False) for one in family if not one.is_asynchronous]
        legal: list[MmaTiling] = []
        for instruction, swapped in wanted:
            found = candidates(
                arch, arithmetic, instruction, swapped, kind, constraints.wave_tile_hint, product.factors
            )
            serving = [tiling for tiling in found.legal if holds_strips(product, tiling) and _holds_factors(tiling)]
            legal += _for_lookups(product, serving) if product.lookups else serving
            refusal = found.refusal or refusal
        if legal:
            return legal
    hints = f"block_size_hint={constraints.block_size_hint} and wave_tile_hint={constraints.wave_tile_hint}"
    raise MmaError(f"No tiling honours {hints}: change or drop the hints. Last tried: {refusal}")


def can_gather(product: Product) -> bool:
    """Whether its factors are their containers' own elements."""
    return type(product.a) is type(product.b) is Matrix and not (product.lookups or product.related)


def holds_strips(product: Product, tiling: MmaTiling) -> bool:
    """Whether each wave finishes whole strips of whatever the epilogue reduces."""
    rows, columns = tiling.wave_shape
    shape = rows, columns // cluster_k_shares(tiling).column_groups
    return all(
        shape[axis ^ tiling.swapped] % STRIP == 0 and not tiling.loop.is_streaming for axis in product.strip_axes
    )


def _holds_factors(tiling: MmaTiling) -> bool:
    return tiling.factors == 1 or (tiling.cluster_k == 1 and not tiling.swapped)


def _for_lookups(product: Product, tilings: list[MmaTiling]) -> list[MmaTiling]:
    """A second kernel would not know which tiles were left out, and only the device knows how many groups have."""
    serving = (tiling for tiling in tilings if not product.groups or _can_walk_groups(tiling))
    return [dataclasses.replace(tiling, k_parts=1) for tiling in serving]


def _can_walk_groups(tiling: MmaTiling) -> bool:
    """Threads that also copy have no registers for that beside the largest wave tile."""
    sum_bytes = math.prod(tiling.wave_shape) * tiling.instruction.accumulator_type.bytes // tiling.instruction.threads
    return tiling.cluster_k == 1 and (bool(tiling.loop.producer_threads) or sum_bytes <= _MOST_SUMS_IN_GROUPS)


def _families(arch: GpuArch, arithmetic: Arithmetic, constraints: Constraints) -> list[list[MmaInstruction]]:
    """The fastest first. The instructions of one differ only in n."""
    instructions = arithmetic.instructions(arch, constraints.precision)
    if (shape := constraints.block_size_hint) is not None:
        if not (chosen := [one for one in instructions if one.shape == shape]):
            raise MmaError(f"{arch} has no {arithmetic} instruction of shape {shape}: use {shapes_of(instructions)}.")
        instructions = chosen
    elif constraints.allow_plain_loops and not arithmetic.fastest(arch, constraints.precision).tensor_cores:
        instructions = instructions[-1:]
    elif instructions[0].tensor_cores:
        instructions = instructions[:-1]
    families = itertools.groupby(instructions, key=lambda one: (one.threads, one.k, one.input_type, one.b_type))
    return [list(family) for _, family in families]


def _instructions_that_fit(
    arch: GpuArch, product: Product, family: list[MmaInstruction], constraints: Constraints
) -> list[tuple[MmaInstruction, bool]]:
    """Of wgmma's many widths, the few that suit these sizes; each with whether the operands are swapped."""
    if len(family) == 1:
        return [(family[0], False)]
    m, n, count = (upper_bound(extent) for extent in (product.m, product.n, product.count))
    by_width = {one.n: one for one in family}
    widths = {*_USUAL_WIDTHS, max(by_width)}
    if n is not None and not constraints.has_hints:
        rows = m if count is not None and not product.groups else None
        widths |= fitting_widths(rows, n, count or 1, arch.sm_count, _widths_for(product, "B", family))
    wanted = [(by_width[width], False) for width in sorted(widths & by_width.keys(), reverse=True)]
    if constraints.has_hints or product.groups or (m is not None and (m > max(by_width) or m % family[0].m == 0)):
        return wanted
    arithmetic, (a, b) = Arithmetic.of(product).swapped(), (family[0].input_type, family[0].b_type)
    mirrored = arithmetic.instructions(arch, constraints.precision)
    by_width = {
        one.n: one for one in mirrored if (one.threads, one.input_type, one.b_type) == (family[0].threads, b, a)
    }
    allowed = [width for width in _widths_for(product, "A", family) if width in by_width]
    covering = [width for width in allowed if width >= (_FEW_ROWS if m is None else m)]
    return wanted + [(by_width[width], True) for width in sorted(covering)[:1]]


def _widths_for(product: Product, role: str, family: list[MmaInstruction]) -> list[int]:
    """Where an operand is contiguous along n, narrow swizzles would have TMA move it in crumbs."""
    is_k_major = staged_axis(product, role, family[0]) == K_AXES[role]
    return [one.n for one in family if is_k_major or one.n * one.b_type.bytes % _NARROWEST_PANEL == 0]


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
    return MmaTiling(
        instruction=instruction,
        wave_tile=wave_tile,
        k_warps=k_warps,
        k_depth=depth,
        k_parts=MOST_SLICES,
        factors=product.factors,
    )


def symmetric_tiling(product: Product) -> MmaTiling:
    run = min(VECTOR_BYTES // product.a.dtype.bytes, _LINE_LANES)
    instruction = streaming(Arithmetic.of(product).sums, "A", "k", run, _LINE_LANES)
    shape: dict[str, Any] = {
        "wave_tile": (_SYMMETRIC_SIDE // _SYMMETRIC_WARPS // instruction.m, 1),
        "warps": (_SYMMETRIC_WARPS, 1),
    }
    return MmaTiling(instruction=instruction, k_depth=_SYMMETRIC_SIDE, main_loop=SYMMETRIC.name, **shape)


def fitted_tiling(arch: GpuArch, product: Product, tiling: Any) -> MmaTiling:
    """A user's tiling, unless the GPU or the operands' types rule it out."""
    if not isinstance(tiling, MmaTiling):
        raise MmaError(f"tiling is {tiling!r}: pass an MmaTiling, or None.")
    (fitted := Arithmetic.of(product).fitted(dataclasses.replace(tiling, factors=product.factors))).check(arch)
    if not _holds_factors(fitted) or product.relation is Relation.CROSSED:
        raise MmaError(f"These related products cannot take ({fitted}): pass None, or fuse with this tiling.")
    if product.lookups and (fitted.k_parts > 1 or fitted.loop.is_streaming):
        raise MmaError(f"A grouped product takes neither k_parts nor the vector loop: change ({fitted}), or pass None.")
    if fitted.gathers and (fitted.swapped or not can_gather(product)):
        raise MmaError(f"Only plain factors that are not swapped are gathered: change ({fitted}), or pass None.")
    if product.groups and (fitted.swapped or fitted.cluster_k > 1):
        raise MmaError(f"Groups of rows take neither `swapped` nor `cluster_k`: change ({fitted}), or pass None.")
    if not holds_strips(product, fitted):
        raise MmaError(
            f"A reduction in the epilogue needs wave tiles of {STRIP} x {STRIP}: change ({fitted}), or pass None."
        )
    if fitted.loop is SYMMETRIC and not (product.is_symmetric_times_vector and fitted == symmetric_tiling(product)):
        raise MmaError("The symmetric loop serves only symv, and with its own tiling: pass another, or None.")
    return fitted


def remark_on(arch: GpuArch, product: Product | Contraction, tiling: MmaTiling) -> str:
    """What a user should know of how this tiling computes the product."""
    arithmetic, instruction = Arithmetic.of(product), tiling.instruction
    if tiling.loop.is_streaming:
        return "memory bandwidth bounds a product this narrow, so it uses no tensor cores"
    if not instruction.tensor_cores:
        if arithmetic.fastest(arch).tensor_cores:
            return "the scalar record was asked for"
        if arithmetic.instructions(arch, "full")[0].tensor_cores:
            return f"on {arch} plain multiply-adds are faster than products of bfloat16 terms"
        return f"{arch} has no tensor-core instruction for {arithmetic}"
    if arch.rate(instruction) < _TOKEN_RATE:
        return f"{arch} has next to no units for {arithmetic}, so its matrix instruction is no faster than plain ones"
    if tiling.splits:
        return f"{arithmetic} as {len(tiling.terms)} products of bfloat16 terms"
    if arithmetic.precision_of(instruction) == "fast":
        return "sums of reduced precision, promoted" if instruction.short_sums else "operands are truncated to TF32"
    if instruction.base:
        return f"{arithmetic} as 4 real products"
    converted = (arithmetic.a, arithmetic.b) != tiling.operand_types
    verb = "unpacked" if arithmetic.unpacks else "widened"
    return f"{arithmetic} {verb} to {instruction.input_type.to_string()}" if converted else ""


def likely(extent: Any, otherwise: int = LARGE) -> int:
    return otherwise if (bound := upper_bound(extent)) is None else max(0, bound)
