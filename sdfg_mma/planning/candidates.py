"""The tilings that are worth trying with one instruction."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sdfg_mma.arch.gpus import TMA, GpuArch
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.arch.loops import PIPELINED, WARP_SPECIALIZED
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import is_complex
from sdfg_mma.errors import MmaError
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.cost import MOST_SLICES

_WARP_SHAPES = (  # of a wave tile, and the warps of a block
    ((64, 64), (2, 2)),
    ((64, 64), (2, 4)),
    ((64, 32), (2, 4)),
    ((32, 32), (4, 2)),
    ((32, 32), (2, 2)),
    ((16, 16), (2, 2)),
)
_FOR_COMPONENTS = (((16, 16), (4, 2)),)  # their planes leave no registers for a larger wave tile
_FOR_FEW_COLUMNS = (((64, 32), (4, 2)), ((32, 64), (4, 1)))  # as many as a convolution has filters
_CLUSTER_SPLITS = 2, 4, 8
_TILE_ROWS = 64, 128, 192  # with one, two and three consumers
_MOST_FITTED_ROUNDS = 4  # beyond which the last one hardly matters
_MOST_STAGES, _FEWEST_STAGES, _CP_ASYNC_STAGES = 16, 3, 4
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_SHORTEST_LINE = 32  # bytes of K in a stage


Kind = Literal["direct", "staged", "gathering"]


class Candidates(NamedTuple):
    legal: list[MmaTiling]  # the largest first
    refusal: str  # why the last of the others does not fit


@functools.cache
def candidates(
    arch: GpuArch,
    arithmetic: Arithmetic,
    instruction: MmaInstruction,
    swapped: bool,
    kind: Kind,
    wave_tile: tuple[int, int] | None,
    factors: int,
) -> Candidates:
    legal, refusal = [], ""
    for fields in {"direct": _direct, "staged": _staged, "gathering": _gathering}[kind](arch, instruction):
        fields |= {"wave_tile": wave_tile} if wave_tile else {}
        tiling = arithmetic.fitted(MmaTiling(instruction=instruction, swapped=swapped, factors=factors, **fields))
        try:
            legal.append(_as_deep_as_fits(arch, tiling))
        except MmaError as error:
            refusal = str(error)
    return Candidates(list(dict.fromkeys(filter(None, legal))), refusal)


def fitting_widths(m: int | None, n: int, count: int, sms: int, allowed: Sequence[int]) -> set[int]:
    """The narrowest tiles that cover N in as few columns as can be, or that fill whole rounds of SMs."""
    fewest = -(-max(1, n) // max(allowed))
    columns = {fewest}
    for rows in _TILE_ROWS if m else ():
        down = max(1, count * -(-(m or 0) // rows))
        least_rounds = -(-down * fewest // sms)
        if least_rounds <= _MOST_FITTED_ROUNDS:
            columns |= {rounds * sms // down for rounds in (least_rounds, least_rounds + 1)}
    return {min(width for width in allowed if width * across >= n) for across in columns}


def _covering(instruction: MmaInstruction, wave: tuple[int, int], warps: tuple[int, int]) -> dict[str, Any]:
    return {"wave_tile": (wave[0] // instruction.m, wave[1] // instruction.n), "warps": warps}


def _direct(arch: GpuArch, instruction: MmaInstruction) -> Iterator[dict[str, Any]]:
    yield _covering(instruction, (16, 16) if is_complex(instruction.accumulator_type) else (32, 32), (2, 2))


def _staged(arch: GpuArch, instruction: MmaInstruction) -> Iterator[dict[str, Any]]:
    split = {"k_parts": MOST_SLICES}
    specialized = split | {"main_loop": WARP_SPECIALIZED.name, "stages": _MOST_STAGES}
    if instruction.is_asynchronous:
        for cluster in (2, 1):
            yield from (specialized | {"cluster": cluster, "warps": (down, 1)} for down in (2, 1))
            yield from (
                specialized | {"cluster": cluster, "wave_tile": (down, 1), "ping_pong": True} for down in (2, 1)
            )
        yield specialized | {"warps": (2, 1), "cluster": (1, 2)}
        yield specialized | {"warps": (3, 1)}
        yield from (specialized | {"warps": (down, 1), "cluster_k": k} for k in _CLUSTER_SPLITS for down in (2, 1))
        return
    shapes = _FOR_COMPONENTS * (instruction.components - 1) + _WARP_SHAPES
    tiles = [_covering(instruction, wave, warps) for wave, warps in shapes]
    if _suits_tma(arch, instruction):
        yield from (specialized | tile | {"cluster_k": k} for k in (1, *_CLUSTER_SPLITS) for tile in tiles)
    else:
        yield from (split | tile | {"main_loop": PIPELINED.name, "stages": _CP_ASYNC_STAGES} for tile in tiles)


def _gathering(arch: GpuArch, instruction: MmaInstruction) -> Iterator[dict[str, Any]]:
    fields = {"k_parts": MOST_SLICES, "main_loop": PIPELINED.name, "stages": _CP_ASYNC_STAGES, "gathers": True}
    for wave, warps in _FOR_COMPONENTS * (instruction.components - 1) + _FOR_FEW_COLUMNS + _WARP_SHAPES:
        yield fields | _covering(instruction, wave, warps)


def _suits_tma(arch: GpuArch, instruction: MmaInstruction) -> bool:
    """TF32's loads of single elements would meet in the banks under TMA's swizzle.

    Whoever asks for mma.sync where wgmma would serve wants the kernel of the GPUs before it.
    """
    has_wgmma = any(one.is_asynchronous and one.input_type == instruction.input_type for one in arch.instructions)
    can_issue = TMA in arch.features and not WARP_SPECIALIZED.why_not_issue(instruction)
    return can_issue and not (instruction.input_bits or has_wgmma)


def _as_deep_as_fits(arch: GpuArch, tiling: MmaTiling) -> MmaTiling | None:
    """With the most stages that shared memory holds. Raises MmaError if it does not fit with few."""
    if not tiling.is_staged:
        tiling.check(arch)
        return tiling
    if tiling.loop.producer_threads:  # planes fill a stage fast, and under mma.sync the registers too
        shortening = (1 + tiling.splits) * tiling.instruction.components
        tiling = dataclasses.replace(tiling, k_depth=tiling.k_depth // shortening)
    if tiling.loop.producer_threads and not tiling.instruction.is_asynchronous:
        while _stages_in(arch.shared_bytes, tiling) < _FEWEST_STAGES and tiling.line_bytes > _SHORTEST_LINE:
            tiling = dataclasses.replace(tiling, k_depth=tiling.k_depth // 2)
    dataclasses.replace(tiling, stages=_FEWEST_STAGES).check(arch)
    # Large clusters do not tile every GPC. With room for two blocks on an SM, all are resident even so.
    room = arch.shared_bytes if tiling.cluster_size <= 2 else (arch.shared_bytes - _RESERVED_BYTES) // 2
    stages = min(tiling.stages, _stages_in(room, tiling))
    return dataclasses.replace(tiling, stages=stages) if stages >= _FEWEST_STAGES else None


def _stages_in(room: int, tiling: MmaTiling) -> int:
    fixed = tiling.shared_bytes - tiling.stages * tiling.stage_bytes
    return (room - fixed) // tiling.stage_bytes
