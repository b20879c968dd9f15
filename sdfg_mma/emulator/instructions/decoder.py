"""Turns an instruction into a function of a warp.

A family takes the modifiers it understands from a `Decoder`. One that is left over is refused, never ignored.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..fault import Fault
from ..gpu import WARP_SIZE, Gpu
from ..lanes import ALL_LANES, first_of, lanes_where
from ..ptx.syntax import Address, Instruction, Negated, Operand, Register, SingleBits, Symbol
from ..warp import Jumps, Wait, Warp

Run = Callable[[Warp], Wait | Jumps | None]
Source = Callable[[Warp], np.ndarray]
Target = Callable[[Warp, Any], None]
Family = Callable[["Decoder"], Run]

INTEGERS = tuple(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}") for name in INTEGERS},
    "pred": np.dtype(bool),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    # The narrow floating-point types travel as bits.
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype(np.uint16)),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype(np.uint32)),
}
CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::cache_hint"),
    *(f"L2::{size}B" for size in (64, 128, 256)),
    *(f"{level}::evict_{when}" for level in ("L1", "L2") for when in ("normal", "unchanged", "first", "last")),
)
SCOPES = ("cta", "cluster", "gpu", "sys")

_FAMILIES: dict[str, list[tuple[tuple[str, ...], Family]]] = {}


def instruction(*names: str, types: tuple[str, ...] = ()) -> Callable[[Family], Family]:
    """Registers a family for the opcodes that start with one of `names`, and end in one of `types` if given."""

    def register(family: Family) -> Family:
        for name in names:
            _FAMILIES.setdefault(name, []).append((types, family))
        return family

    return register


def decode(instruction: Instruction, gpu: Gpu) -> Run:
    parts = instruction.opcode.split(".")
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        for types, family in _FAMILIES.get(name, ()):
            if not types or parts[-1] in types:
                decoder = Decoder(instruction, name, parts[length:], gpu)
                run = family(decoder)
                if decoder.modifiers:
                    raise decoder.unsupported(f"the modifier .{decoder.modifiers[0]}")
                instruction.run = run
                return run
    raise Fault(f"the emulator lacks the instruction {instruction.opcode}")


class Decoder:
    def __init__(self, instruction: Instruction, name: str, modifiers: list[str], gpu: Gpu) -> None:
        self.instruction, self.name, self.modifiers, self.gpu = instruction, name, modifiers, gpu

    @cached_property
    def operands(self) -> list[Operand]:
        return self.instruction.operands()

    def take(self, *choices: str) -> str:
        """Removes and returns the first modifier among `choices`, or returns ''."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), "")
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise self.unsupported(f"any form without one of .{' .'.join(choices)}")

    def ignore(self, *hints: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in hints]

    def type(self) -> str:
        return self.need(*DTYPES)

    def unsupported(self, what: str) -> Fault:
        return Fault(f"the emulator lacks {what} in {self.instruction.opcode}")

    def mode(self, *words: object) -> None:
        self.instruction.modes += (" ".join(str(word) for word in words if word),)

    def whole_warp(self) -> None:
        """All 32 lanes must execute the instruction together."""
        self.instruction.participants = lambda warp: ALL_LANES

    def living_lanes(self) -> None:
        """All lanes that have not exited must execute the instruction together."""
        self.instruction.participants = lambda warp: warp.alive

    def elementwise(self, function: Callable, result: str, *types: str) -> Run:
        """The usual form: the first operand receives a function of the others."""
        if len(self.operands) != 1 + len(types):
            raise self.unsupported(f"a form with {len(self.operands)} operands")
        if run := _on_whole_registers(function, self.operands, (result, *types)):
            return run
        write = target(self.operands[0], result)
        reads = [source(operand, kind) for operand, kind in zip(self.operands[1:], types, strict=True)]
        return lambda warp: write(warp, function(*[read(warp) for read in reads]))


def _on_whole_registers(function: Callable, operands: list[Any], types: tuple[str, ...]) -> Run | None:
    """`elementwise` in one Python call, since most of what a kernel executes has this form. None if it has not."""
    pairs = list(zip(operands, types, strict=True))
    fits = [isinstance(operand, Register) and operand.bits == bits_of(kind) for operand, kind in pairs]
    if len(pairs) != 3 or not (fits[0] and fits[1] and (fits[2] or isinstance(operands[2], int | float))):
        return None
    (into, a, b), (_, a_type, b_type) = operands, (DTYPES[kind] for kind in types)
    write, fixed = target(*pairs[0]), None if fits[2] else constant(*pairs[2])

    def run(warp: Warp) -> None:
        registers = warp.registers
        x, y = registers[a], registers[b] if fixed is None else fixed
        value = function(x if x.dtype is a_type else x.view(a_type), y if y.dtype is b_type else y.view(b_type))
        if warp.mask is None:
            registers[into] = value
        else:
            write(warp, value)

    return run


def bits_of(type_name: str) -> int:
    return 1 if type_name == "pred" else 8 * DTYPES[type_name].itemsize


def elements(operand: Operand) -> tuple:
    return operand if isinstance(operand, tuple) else (operand,)


def source(operand: Operand, type_name: str) -> Source:
    dtype = DTYPES[type_name]
    if isinstance(operand, Register):
        if operand.bits == bits_of(type_name):
            return lambda warp: warp.registers[operand].view(dtype)
        stored, cut = DTYPES[f"u{operand.bits}"], DTYPES[f"u{bits_of(type_name)}"]
        return lambda warp: warp.registers[operand].view(stored).astype(cut).view(dtype)
    if isinstance(operand, Negated):
        read = source(operand.predicate, "pred")
        return lambda warp: ~read(warp)
    if isinstance(operand, Symbol):
        address = constant(operand.address, type_name)
        if operand.space == "shared":
            return lambda warp: address + warp.block.shared_base
        return lambda warp: address
    if isinstance(operand, int | float):
        value = constant(operand, type_name)
        return lambda warp: value
    raise Fault("the emulator lacks this kind of operand")


def constant(value: int | float, type_name: str) -> np.ndarray:
    """Constants are read-only, which tells them from computed values."""
    dtype = DTYPES[type_name]
    if type_name == "pred":
        lanes = np.full(WARP_SIZE, bool(value))
    elif isinstance(value, SingleBits) and dtype.itemsize == 8:
        lanes = np.full(WARP_SIZE, value, np.uint32).view(np.float32).astype(np.float64).view(dtype)
    elif isinstance(value, float) or (dtype.kind == "f" and not isinstance(value, SingleBits)):
        lanes = np.full(WARP_SIZE, value, f"f{dtype.itemsize}").view(dtype)
    else:
        lanes = np.full(WARP_SIZE, value % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)
    lanes.flags.writeable = False
    return lanes


def target(operand: Operand, type_name: str) -> Target:
    """The value written must be an array as wide as the type. A wider register receives it extended."""
    if operand is None:
        return lambda warp, value: None
    if not isinstance(operand, Register):
        raise Fault("the emulator lacks this kind of destination")
    stored = DTYPES["pred" if operand.bits == 1 else f"u{operand.bits}"]

    def write(warp: Warp, value: np.ndarray) -> None:
        if warp.mask is not None:
            value = np.where(warp.mask, value.view(stored), warp.registers[operand].view(stored))
        warp.registers[operand] = value

    if operand.bits == bits_of(type_name):
        return write
    narrow = DTYPES[type_name if type_name[0] == "s" else f"u{bits_of(type_name)}"]
    return lambda warp, value: write(warp, value.view(narrow).astype(stored))


def address(operand: Operand) -> Source:
    """The 64-bit address of each lane."""
    if not isinstance(operand, Address):
        raise Fault("the emulator expected an address operand")
    width = "u32" if isinstance(operand.base, Register) and operand.base.bits == 32 else "u64"
    base, offset = source(operand.base, width), constant(operand.offset, width)
    return lambda warp: (base(warp) + offset).astype(np.uint64, copy=False)


def uniform(read: Source, what: str) -> Callable[[Warp], int]:
    """The one value that all active lanes must hold."""

    def value(warp: Warp) -> int:
        values = read(warp)
        first = values.item(first_of(warp.active))
        if warp.active & lanes_where(values != first):
            raise Fault(f"{what} differs between the lanes of the warp")
        return first

    return value


def immediate(operand: Operand) -> int:
    if not isinstance(operand, int):
        raise Fault("the emulator expected an integer constant")
    return operand
