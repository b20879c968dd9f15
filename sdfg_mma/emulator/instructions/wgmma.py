"""wgmma: a warpgroup multiplies asynchronously. Each warp computes its own 16 of the 64 rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, repeat

import numpy as np

from ..fault import Fault
from ..memory import Space
from ..ptx.syntax import Operand
from ..queues import GroupQueue
from ..races import Access
from ..warp import Wait, Warp
from . import swizzle
from .decoder import Decoder, Run, elements, immediate, instruction, source, uniform
from .mma import fragment, take_shape
from .swizzle import CHUNK
from .tensor_core import ELEMENT_BITS, Accumulator, multiplicand_order, multiplier, values_of
from .warpgroup import WARPS, Lockstep, Warpgroups

_BITS = np.dtype(np.uint32)
_ROWS_PER_WARP = 16
_DEPTH_BYTES = 32
_SWIZZLE_BYTES = (0, 128, 64, 32)


@dataclass
class Pipeline:
    """One warp's side of its warpgroup's multiplications."""

    lockstep: Lockstep
    queue: GroupQueue = field(default_factory=GroupQueue)
    complete: int = 0
    commits: list[int] = field(default_factory=list)
    """The lockstep position of each commit."""
    fenced: list[object] | None = None
    """What the registers held at the last wgmma.fence."""


class _Pipelines(dict[Warp, Pipeline]):
    pass


@dataclass(eq=False)
class Result:
    """What a wgmma computed: one row per accumulator register."""

    registers: np.ndarray
    pipeline: Pipeline
    epoch: int
    shape: tuple[int, int, int]
    read_after: object = None
    """The fence that preceded the last read of any of the registers."""


class InFlight(tuple[Result, int]):
    """What a register holds after a wgmma: a row of its result, to be read only once its group has been waited for."""

    __slots__ = ()
    dtype = None

    def view(self, dtype: np.dtype) -> np.ndarray:
        result, row = self
        if result.pipeline.complete < result.epoch:
            raise Fault("an accumulator is touched while its wgmma is in flight; wgmma.wait_group must come first")
        result.read_after = result.pipeline.fenced
        return result.registers[row].view(dtype)

    def tobytes(self) -> bytes:
        return self.view(_BITS).tobytes()


def _pipeline(warp: Warp) -> Pipeline:
    pipelines = warp.block.state(_Pipelines)
    if warp not in pipelines:
        pipelines[warp] = Pipeline(warp.block.state(Warpgroups).join(warp, "wgmma"))
    return pipelines[warp]


@instruction("wgmma.fence.sync.aligned")
def fence(decoder: Decoder) -> Run:
    decoder.whole_warp()

    def run(warp: Warp) -> None:
        _pipeline(warp).fenced = list(warp.registers.values())

    return run


@instruction("wgmma.commit_group.sync.aligned")
def commit(decoder: Decoder) -> Run:
    decoder.whole_warp()

    def run(warp: Warp) -> None:
        pipeline = _pipeline(warp)
        pipeline.queue.commit(warp.active)
        pipeline.commits.append(pipeline.lockstep.step(warp, "commit"))

    return run


@instruction("wgmma.wait_group.sync.aligned")
def wait(decoder: Decoder) -> Run:
    decoder.whole_warp()
    may_remain = immediate(decoder.operands[0])

    def run(warp: Warp) -> Wait | None:
        pipeline = _pipeline(warp)
        if len(pipeline.commits) <= may_remain:
            return None
        last_commit = pipeline.commits[-1 - may_remain]

        def finish() -> None:
            pipeline.complete = pipeline.queue.wait(warp.active, may_remain)
            warp.observer.learn(pipeline.lockstep.agent, pipeline.complete)

        # A group completes for the whole warpgroup at once.
        reason = "the rest of its warpgroup does not commit this group"
        return Wait(lambda: pipeline.lockstep.all_past(last_commit), lambda: reason, finish)

    return run


@instruction("wgmma.mma_async.sync.aligned")
def multiply_accumulate(decoder: Decoder) -> Run:
    m, n, k = shape = take_shape(decoder)
    d_kind, a_kind, b_kind = kinds = [decoder.need(*ELEMENT_BITS) for _ in range(3)]
    decoder.whole_warp()
    decoder.mode(f"wgmma m{m}k{k}", ".".join(kinds))
    decoder.mode(f"wgmma n{n}")  # the same code serves all widths in every type
    d_operand, a_operand, b_operand, scale_d, *options = decoder.operands
    accumulators, a_in_registers = elements(d_operand), isinstance(a_operand, tuple)
    negated = [immediate(option) for option in options[:2]].count(-1) == 1
    a_transposed, b_transposed = (bool(immediate(option)) for option in [0, 0, *options[2:]][-2:])
    read_a = _from_registers(decoder, a_operand, k, a_kind) if a_in_registers else None
    read_a = read_a or _from_shared("A", a_operand, _ROWS_PER_WARP, a_kind, a_transposed)
    read_b = _from_shared("B", b_operand, n, b_kind, b_transposed)
    accumulates, layout = uniform(source(scale_d, "pred"), "scale-d"), Accumulator(_ROWS_PER_WARP, n, d_kind)
    multiply = multiplier(decoder.gpu, (_ROWS_PER_WARP, n, k), a_kind, b_kind, bool(decoder.take("satfinite")))

    def run(warp: Warp) -> None:
        pipeline, registers = _pipeline(warp), warp.registers
        epoch = pipeline.queue.issue(warp.active)
        access = warp.observer.async_access(decoder.instruction, False, pipeline.lockstep.agent, epoch, True)
        (a, a_descriptor), (b, b_descriptor) = read_a(warp, access), read_b(warp, access)
        pipeline.lockstep.step(warp, (decoder.instruction, a_descriptor, b_descriptor))
        c = layout.matrix(_accumulators(list(map(registers.__getitem__, accumulators)), shape, pipeline))
        if not accumulates(warp):
            warp.launch.counters.modes.add("wgmma without accumulation")
            c = np.zeros_like(c)
        d = multiply(-a if negated else a, b.T, c)
        result = Result(layout.registers(d).view(_BITS), pipeline, epoch, shape)
        registers.update(zip(accumulators, map(InFlight, zip(repeat(result), count())), strict=False))

    return run


def _accumulators(held: list, shape: tuple[int, int, int], pipeline: Pipeline) -> np.ndarray:
    """The registers laid end to end. A wgmma of the same shape may take over another's in flight."""
    if set(map(type, held)) == {InFlight}:
        results, numbers = zip(*held, strict=True)
        if len(set(results)) == 1 and results[0].shape == shape:
            if results[0].read_after is pipeline.fenced:
                raise Fault("missing wgmma.fence between the last read of an accumulator and this wgmma")
            return results[0].registers.take(numbers, axis=0)
    rows, fenced = [value.view(_BITS) for value in held], set(map(id, pipeline.fenced or ()))
    # Constants are exempt: nvcc sinks them past the fence, and ptxas hoists them back.
    written = (id(value) not in fenced and row.flags.writeable for value, row in zip(held, rows, strict=True))
    if pipeline.fenced is None or any(written):
        raise Fault("missing wgmma.fence between the last write of a register and this wgmma")
    return np.concatenate(rows)


Multiplicand = Callable[[Warp, Access], tuple[np.ndarray, int | None]]
"""Returns the rows of A, or of B transposed, and the descriptor that they came through."""


def _from_registers(decoder: Decoder, operand: Operand, depth: int, kind: str) -> Multiplicand:
    read, order = fragment(operand, "b32"), multiplicand_order(_ROWS_PER_WARP, depth, kind)
    decoder.mode(f"wgmma A in registers, {ELEMENT_BITS[kind]}-bit")
    return lambda warp, access: (values_of(read(warp), kind).take(order), None)


def _from_shared(role: str, operand: Operand, rows: int, kind: str, mn_major: bool) -> Multiplicand:
    descriptors = uniform(source(operand, "u64"), "a matrix descriptor")

    def read(warp: Warp, access: Access) -> tuple[np.ndarray, int]:
        descriptor = descriptors(warp)
        first_row = warp.index % WARPS * rows if role == "A" else 0
        pattern = swizzle.describe(_SWIZZLE_BYTES[descriptor >> 62])
        major = "MN" if mn_major else "K"
        warp.launch.counters.modes.add(f"wgmma {role} {major}-major, {ELEMENT_BITS[kind]}-bit, {pattern}")
        chunks = _chunks(descriptor, first_row, rows, mn_major) + np.uint64(warp.block.shared_base)
        return _gather(warp.block.shared, chunks, access, kind, rows, mn_major), descriptor

    return read


def _gather(shared: Space, chunks: np.ndarray, access: Access, kind: str, rows: int, mn_major: bool) -> np.ndarray:
    values = values_of(shared.read(chunks, np.full_like(chunks, CHUNK), CHUNK, CHUNK, access), kind)
    return values.reshape(-1, rows).T if mn_major else values.reshape(rows, -1)


@lru_cache(maxsize=1024)
def _chunks(descriptor: int, first_row: int, rows: int, mn_major: bool) -> np.ndarray:
    """The addresses of a matrix's chunks, along its contiguous dimension first."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    swizzle_bytes = _SWIZZLE_BYTES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Fault("the emulator lacks matrix descriptors with a base offset")
    # An atom is 8 lines of `width` bytes. `across` leads to the atom that continues a line, `down` to the next lines.
    width = swizzle_bytes or CHUNK
    if mn_major:
        line, byte = np.ix_(np.arange(16), np.arange(2 * first_row, 2 * (first_row + rows), CHUNK))
        across, down = (leading, stride) if swizzle_bytes else (stride, leading)
    else:
        line, byte = np.ix_(np.arange(first_row, first_row + rows), np.arange(0, _DEPTH_BYTES, CHUNK))
        across, down = leading, stride
    offsets = line // 8 * down + line % 8 * width + byte // width * across + byte % width
    return swizzle.swizzled((start + offsets).ravel().astype(np.uint64), swizzle_bytes)
