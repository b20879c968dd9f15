"""Moves between registers, and conversions between address spaces."""

import numpy as np

from ..gpu import WARP_SIZE
from ..memory import LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, WINDOW_SHIFT, address_of
from ..ptx.syntax import Register
from ..warp import Warp
from .decoder import CACHE_HINTS, DTYPES, Decoder, Run, bits_of, constant, instruction, source, target

_WINDOWS = {"global": 0, "const": 0, "shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
_SPACES = (*_WINDOWS, "shared::cta", "shared::cluster")
_RANK_FIELD = 0xFF << RANK_SHIFT


@instruction("mov")
def move(decoder: Decoder) -> Run:
    kind = decoder.type()
    into, value = decoder.operands
    if isinstance(value, tuple):
        part = f"b{bits_of(kind) // len(value)}"
        reads, write = [source(operand, part) for operand in value], target(into, kind)
        return lambda warp: write(warp, np.column_stack([read(warp) for read in reads]).view(DTYPES[kind]).ravel())
    if isinstance(into, tuple):
        return _unpack(into, value, kind)
    write = target(into, kind)
    if isinstance(value, Register) and value.bits == bits_of(kind):
        # Passing the very object on lets an accumulator in flight be renamed, which ptxas turns into nothing.
        return lambda warp: write(warp, warp.registers[value])
    return decoder.elementwise(lambda lanes: lanes, kind, kind)


def _unpack(into: tuple, value: object, kind: str) -> Run:
    part = f"b{bits_of(kind) // len(into)}"
    assert isinstance(value, Register | int)
    read, writes = source(value, kind), [target(operand, part) for operand in into]

    def run(warp: Warp) -> None:
        parts = read(warp).view(DTYPES[part]).reshape(WARP_SIZE, -1).T.copy()
        for write, lanes in zip(writes, parts, strict=True):
            write(warp, lanes)

    return run


@instruction("selp")
def select(decoder: Decoder) -> Run:
    kind = decoder.type()
    return decoder.elementwise(lambda a, b, chosen: np.where(chosen, a, b), kind, kind, kind, "pred")


@instruction("cvta")
def convert_address(decoder: Decoder) -> Run:
    kind, from_generic = decoder.need("u64"), decoder.take("to")
    space = decoder.need(*_SPACES, "param", "param::entry").partition(":")[0]
    read, write = source(decoder.operands[1], kind), target(decoder.operands[0], kind)

    def run(warp: Warp) -> None:
        window = address_of(warp.launch.parameters) if space == "param" else _WINDOWS[space]
        write(warp, read(warp) - window if from_generic else read(warp) + window)

    return run


@instruction("isspacep")
def is_in_space(decoder: Decoder) -> Run:
    window = _WINDOWS[decoder.need("global", "local", "shared::cluster", "shared", "shared::cta").partition(":")[0]]
    return decoder.elementwise(lambda address: address >> WINDOW_SHIFT == window >> WINDOW_SHIFT, "pred", "u64")


@instruction("mapa")
def map_to_rank(decoder: Decoder) -> Run:
    decoder.mode("mapa", decoder.take("shared::cluster") or "of a generic address")
    kind = decoder.type()
    others = constant(~_RANK_FIELD, kind)
    return decoder.elementwise(lambda address, rank: address & others | rank << RANK_SHIFT, kind, kind, "u32")


@instruction("createpolicy.fractional")
def create_cache_policy(decoder: Decoder) -> Run:
    decoder.ignore(*CACHE_HINTS)
    decoder.need("b64")
    write, policy = target(decoder.operands[0], "b64"), constant(0, "b64")
    return lambda warp: write(warp, policy)
