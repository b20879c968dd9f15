"""One record per multiply-add instruction."""

import enum
import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import dace

from sdfg_mma.arch.fragment_layout import COLUMNS, LANE, REGISTER_BYTES, ROWS, VALUE, FragmentLayout
from sdfg_mma.arch.types import (
    BYTES,
    FLOAT8,
    HALVES,
    NIBBLES,
    PTX_NAMES,
    as_dtype,
    common_type,
    component_type,
    is_complex,
    is_integer,
)
from sdfg_mma.errors import MmaError
from sdfg_mma.tables import as_html_fields

ROLES = ("A", "B", "Y")
K_AXES = {"A": COLUMNS, "B": ROWS}
WARP, WARPGROUP = 32, 128
_BY_NAME: dict[str, "MmaInstruction"] = {}


class Place(enum.Enum):
    """Where an instruction finds an operand."""

    REGISTERS = "in registers"
    SHARED_MEMORY = "in shared memory"


class Completion(enum.Enum):
    """When an instruction's result may be read, and its operands overwritten."""

    IN_ORDER = "at once"
    COMMIT_GROUP = "after a commit and a wait"


@dataclass(frozen=True)
class MmaInstruction:
    """Y += A @ B on an m x k and a k x n block, issued by `threads` threads together.

    Graphs refer to a record by its name, which is its PTX spelling unless another is given.
    """

    ptx: str
    shape: tuple[int, int, int]
    input_type: dace.typeclass
    accumulator_type: dace.typeclass
    threads: int
    # An operand without a layout is read from shared memory. The accumulator's layout repeats along n.
    a: FragmentLayout | None = field(repr=False)
    b: FragmentLayout | None = field(repr=False)
    y: FragmentLayout = field(repr=False)
    b_type: dace.typeclass = field(default=None, repr=False)  # if it is not A's
    name: str = field(default="", repr=False)
    tensor_cores: bool = field(default=True, repr=False)
    input_bits: int | None = field(default=None, repr=False)  # significant ones, if it drops the rest
    short_sums: bool = field(default=False, repr=False)  # whether it keeps fewer bits than its accumulator has
    base: "MmaInstruction | None" = field(default=None, repr=False)  # the GPU's own record, if this is derived from one
    completion: Completion | None = field(default=None, repr=False)  # by default as wgmma's if B is in shared memory

    def __post_init__(self) -> None:
        usual = Completion.IN_ORDER if self.b else Completion.COMMIT_GROUP
        object.__setattr__(self, "completion", self.completion or usual)
        object.__setattr__(self, "name", self.name or self.ptx)
        object.__setattr__(self, "b_type", self.b_type or self.input_type)
        if _BY_NAME.setdefault(self.name, self) != self:
            raise MmaError(f"Another instruction is called {self.name!r}: give this one a name of its own.")

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def _repr_html_(self) -> str:
        fields = {"m x n x k": " x ".join(map(str, self.shape)), "types": self.signature}
        fields |= {"PTX": self.ptx} if self.ptx != self.name else {}
        fields["issued by"] = f"{self.threads} threads, {'on' if self.tensor_cores else 'without'} tensor cores"
        for role, layout in (("A", self.a), ("B", self.b), ("Y", self.y)):
            repeats = self.accumulator_blocks if role == "Y" else 1
            fields[role] = f"{layout.values * repeats} values per thread" if layout else self.place(role).value
        return as_html_fields(f"Instruction {self}", fields)

    @property
    def signature(self) -> str:
        """Its types, as in "float32 += float16 @ float16"."""
        return "{2} += {0} @ {1}".format(*(self.element_type(role).to_string() for role in ROLES))

    @property
    def m(self) -> int:
        return self.shape[0]

    @property
    def n(self) -> int:
        return self.shape[1]

    @property
    def k(self) -> int:
        return self.shape[2]

    def place(self, role: str) -> Place:
        return Place.REGISTERS if {"A": self.a, "B": self.b}.get(role, self.y) else Place.SHARED_MEMORY

    @property
    def is_asynchronous(self) -> bool:
        return self.completion != Completion.IN_ORDER

    @property
    def issued(self) -> "MmaInstruction":
        """The record of what the GPU really runs."""
        return self.base or self

    @property
    def components(self) -> int:
        """2 if the real and the imaginary parts of its operands come as planes of their own, else 1."""
        return 1 + (is_complex(self.accumulator_type) and not is_complex(self.input_type))

    @property
    def needs_k_major(self) -> bool:
        """Whether its operands' tiles must be contiguous along K; only 16-bit ones transpose on the way."""
        element = self.input_type.bytes
        return bool(element <= 1 or (element != 2 and self.place("B") == Place.SHARED_MEMORY))

    @property
    def accumulator_blocks(self) -> int:
        """How often the accumulator's layout repeats along n."""
        return self.n // self.y.shape[COLUMNS]

    def layout(self, role: str) -> FragmentLayout:
        """The layout of one fragment of operand A, B or Y."""
        if role not in ROLES:
            raise MmaError(f"{role!r} is not an operand role: use 'A', 'B' or 'Y'.")
        layout = {"A": self.a, "B": self.b, "Y": self.y}[role]
        if layout is None:
            raise MmaError(f"{self} reads {role} from shared memory, not from a fragment: give the MMA a shared tile.")
        return layout

    def element_type(self, role: str) -> dace.typeclass:
        return {"A": self.input_type, "B": self.b_type}.get(role, self.accumulator_type)


# ---- tensor cores: four neighbouring lanes share a line of a fragment, and each holds a register's worth of it

_LINE = (LANE % WARP) // 4
_PAIR = 2 * (LANE % 4) + VALUE % 2
_TF32_BITS = 11
_DEPTH_BYTES = 32


def _first_row(threads: int) -> object:
    return 16 * (LANE // WARP) + _LINE if threads > WARP else _LINE


@functools.cache
def _accumulator(m: int, threads: int) -> FragmentLayout:
    return FragmentLayout((m, 8), threads, _first_row(threads) + 8 * (VALUE // 2), _PAIR)


@functools.cache
def _operands(m: int, k: int, element_bytes: int, threads: int = WARP) -> tuple[FragmentLayout, FragmentLayout]:
    run = max(1, REGISTER_BYTES // element_bytes)  # neighbours along K in one register
    register, place = VALUE // run, run * (LANE % 4) + VALUE % run
    halves = m * WARP // threads // 8  # of a warp's rows
    row = _first_row(threads) + 8 * (register % halves)
    a = FragmentLayout((m, k), threads, row, place + 4 * run * (VALUE // (run * halves)))
    return a, FragmentLayout((k, 8), WARP, place + 4 * run * register, _LINE)


def _tensor_core(
    spelling: str, shape: tuple[int, int, int], a: dace.typeclass, b: dace.typeclass, threads: int
) -> MmaInstruction:
    sums, is_tf32 = common_type(a, b), a == dace.float32
    inputs = "tf32.tf32" if is_tf32 else f"{PTX_NAMES[a]}.{PTX_NAMES[b]}"
    ptx = spelling.format(shape="m{}n{}k{}".format(*shape), sums=PTX_NAMES[sums], inputs=inputs)
    left, right = _operands(shape[0], shape[2], a.bytes) if threads == WARP else (None, None)
    y, bits = _accumulator(shape[0], threads), _TF32_BITS if is_tf32 else None
    return MmaInstruction(ptx, shape, a, sums, threads, left, right, y, b, input_bits=bits, short_sums=a in FLOAT8)


def _type_pairs(types: tuple[dace.typeclass, ...]) -> list[tuple[dace.typeclass, ...]]:
    """Signed and unsigned integers mix freely."""
    return list(itertools.product(types, types) if types in (BYTES, NIBBLES) else zip(types, types, strict=True))


def mma_sync(m: int, k: int, *types: dace.typeclass) -> tuple[MmaInstruction, ...]:
    spelling = "mma.sync.aligned.{shape}.row.col.{sums}.{inputs}.{sums}"
    return tuple(_tensor_core(spelling, (m, 8, k), a, b, WARP) for a, b in _type_pairs(types))


def wgmma(*types: dace.typeclass) -> tuple[MmaInstruction, ...]:
    spelling = "wgmma.mma_async.sync.aligned.{shape}.{sums}.{inputs}"
    return tuple(
        _tensor_core(spelling, (64, n, _DEPTH_BYTES // a.bytes), a, b, WARPGROUP)
        for a, b in _type_pairs(types)
        for n in _wgmma_widths(a)
    )


def _wgmma_widths(dtype: dace.typeclass) -> list[int]:
    """The widest first. Integers go in steps of 16 from 32 on."""
    widest = 128 if dtype in FLOAT8 else 256  # promoted sums take twice the registers
    return [n for n in range(widest, 0, -8) if n <= 32 or n % 16 == 0 or not is_integer(dtype)]


WGMMA = wgmma(*HALVES) + wgmma(*BYTES) + wgmma(*FLOAT8) + wgmma(dace.float32)

# ---- derived records


@functools.cache
def on_complex(real: MmaInstruction) -> MmaInstruction:
    """A complex multiply-add is four real ones. Only float64's fragments can hold whole complex values."""
    sums = common_type(real.accumulator_type, dace.complex64)
    inputs = sums if real.input_type == dace.float64 else real.input_type
    return replace(
        real, name=f"complex.{real.name}", accumulator_type=sums, input_type=inputs, b_type=inputs, base=real
    )


@functools.cache
def with_a_in_registers(record: MmaInstruction) -> MmaInstruction:
    """wgmma's other form. Each warp holds its 16 rows of A as it would for mma.sync."""
    a, _ = _operands(record.m, record.k, record.input_type.bytes, record.threads)
    return replace(record, name=f"registers.{record.name}", a=a)


@functools.cache
def on_bytes(nibbles: MmaInstruction) -> MmaInstruction:
    """A 4-bit instruction, with each two neighbours along K taken as one element."""
    shape, types = (nibbles.m, nibbles.n, nibbles.k // 2), {"input_type": dace.uint8, "b_type": dace.uint8}
    a, b = _operands(shape[0], shape[2], 1)
    return replace(nibbles, name=f"bytes.{nibbles.name}", shape=shape, a=a, b=b, base=nibbles, **types)


# ---- plain multiply-adds


def _plain(name: str, dtype: dace.typeclass, a: FragmentLayout, b: FragmentLayout, y: FragmentLayout) -> MmaInstruction:
    ptx = f"mad.lo.s{8 * dtype.bytes}" if is_integer(dtype) else f"fma.rn.{PTX_NAMES[component_type(dtype)]}"
    shape = (*y.shape, a.shape[COLUMNS])
    return MmaInstruction(ptx, shape, dtype, dtype, y.threads, a, b, y, name=name, tensor_cores=False)


@functools.cache
def scalar(dtype: dace.typeclass, threads: int = WARP, rows: int = 0) -> MmaInstruction:
    """Serves every type on every GPU. Its accumulators lie as those of a tensor-core instruction of as many threads."""
    m = rows or threads // 2
    a = FragmentLayout((m, 1), threads, _first_row(threads) + 8 * VALUE, 0, copies=4)
    b = FragmentLayout((1, 8), threads, 0, _PAIR, copies=threads // 4)
    return _plain(f"scalar.m{m}n8k1.{dtype.to_string()}", dtype, a, b, _accumulator(m, threads))


@functools.cache
def on_rows(record: MmaInstruction) -> MmaInstruction:
    """Of a scalar record. Its Y is one value for each row of the accumulators, in all lanes that share the row."""
    return replace(record, name=f"rows.{record.name}", y=record.layout("A"))


@functools.cache
def streaming(dtype: dace.typeclass, role: str, along: str, run: int, lanes: int) -> MmaInstruction:
    """A matrix, in the given role, times a vector. Lanes that hold one element of Y each hold a part of its sum.

    Each of `lanes` neighbouring lanes holds `run` neighbouring elements of the matrix, along "k" or "across" it.
    """
    place, line, lines = run * (LANE % lanes) + VALUE, LANE // lanes, WARP // lanes
    if along == "k":
        matrix = FragmentLayout((lines, lanes * run), WARP, line, place)
        vector = FragmentLayout((lanes * run, 1), WARP, place, 0, copies=lines)
        y = FragmentLayout((lines, 1), WARP, line, 0, copies=lanes)
    else:
        matrix = FragmentLayout((lanes * run, lines), WARP, place, line)
        vector = FragmentLayout((lines, 1), WARP, line, 0, copies=lanes)
        y = FragmentLayout((lanes * run, 1), WARP, place, 0, copies=lines)
    layouts = (matrix, vector, y) if role == "A" else (vector.transposed(), matrix.transposed(), y.transposed())
    return _plain(f"streaming.{role}.{along}.{lanes}x{run}.{dtype.to_string()}", dtype, *layouts)


def shapes_of(instructions: Iterable[MmaInstruction]) -> str:
    """For a message. Those that differ only in n are told as a range."""
    widths: dict[tuple[int, int], list[int]] = {}
    for one in instructions:
        widths.setdefault((one.m, one.k), []).append(one.n)
    spans = {sides: " to ".join(map(str, sorted({min(own), max(own)}))) for sides, own in widths.items()}
    return ", ".join(f"({m}, {n}, {k})" for (m, k), n in spans.items())


def instruction_named(name: str) -> MmaInstruction:
    """The record behind the name that graphs hold."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    derivations = {"complex": on_complex, "bytes": on_bytes, "registers": with_a_in_registers, "rows": on_rows}
    prefix, _, rest = name.partition(".")
    if prefix in derivations:
        return derivations[prefix](instruction_named(rest))
    if found := re.fullmatch(r"scalar\.m(8|16|64)n8k1\.(\w+)", name):
        return scalar(as_dtype(found[2]), max(WARP, 2 * int(found[1])), int(found[1]))
    if found := re.fullmatch(r"streaming\.([AB])\.(k|across)\.(\d+)x(\d+)\.(\w+)", name):
        return streaming(as_dtype(found[5]), found[1], found[2], int(found[4]), int(found[3]))
    raise MmaError(
        f"Unknown instruction {name!r}: take one from a GPU descriptor, or create your record before loading."
    )
