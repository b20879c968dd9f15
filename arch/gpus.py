"""GPU descriptors and the names that they go by."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import dace

from sdfg_mma.arch.instructions import (
    WARP,
    WGMMA,
    MmaInstruction,
    instruction_named,
    mma_sync,
    on_complex,
    scalar,
    shapes_of,
)
from sdfg_mma.arch.integers import positive_integer
from sdfg_mma.arch.residues import RESIDUE_TYPES
from sdfg_mma.arch.types import BYTES, FLOAT8, HALVES, NIBBLES, as_dtype, common_type, component_type, is_complex
from sdfg_mma.errors import MmaError
from sdfg_mma.tables import as_html_fields, as_table

TMA, MULTICAST, STMATRIX, SETMAXNREG = FEATURES = "tma", "multicast", "stmatrix", "setmaxnreg"
_RATES = "half_rate", "single_rate", "double_rate", "double_mma_rate"


@dataclass(frozen=True, kw_only=True)
class GpuArch:
    """What one generation of GPUs offers. Limits are per thread block unless they say otherwise."""

    name: str
    compute_capability: int
    target: str  # nvcc's name for the instruction set, less "sm_"
    instructions: tuple[MmaInstruction, ...] = field(repr=False)  # for each type, the fastest first
    shared_bytes: int
    cards: tuple[str, ...] = ()
    sm_count: int = 100  # of the flagship card; only ranks tilings
    # Multiply-adds of one SM in a cycle, which only choose among instructions and tilings.
    half_rate: int = 512  # float16, on the tensor cores
    single_rate: int = 64  # float32, without them
    double_rate: int = 32  # float64, without them
    double_mma_rate: int = 32  # float64, with its matrix instruction
    residue_sides: Mapping[str, int] = field(default_factory=dict)  # by type, the least cube that int8 serves best
    features: Collection[str] = FEATURES  # less those that its target lacks
    async_copies: bool = True
    early_launches: bool = False  # whether a kernel may start while the one before it ends
    max_cluster: int = 1
    warp_size: int = WARP
    max_threads: int = 1024
    registers: int = 65536
    max_thread_registers: int = 255

    def __post_init__(self) -> None:
        for name in ("instructions", "cards"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "residue_sides", _checked_sides(self.name, self.residue_sides))
        if not all(isinstance(instruction, MmaInstruction) for instruction in self.instructions):
            raise MmaError(f"The instructions of {self} must be MmaInstruction records: take them from a descriptor.")
        if not re.fullmatch(r"\d+[a-z]?", str(self.target)):
            raise MmaError(f"The target of {self} is {self.target!r}: use nvcc's name less 'sm_', such as '90a'.")
        if isinstance(self.features, str) or not set(self.features) <= set(FEATURES):
            raise MmaError(f"The features of {self} are {self.features!r}: list some of {', '.join(FEATURES)}.")
        offered = _features_of(str(self.target))
        object.__setattr__(self, "features", tuple(one for one in offered if one in self.features))
        for name in ("sm_count", *_RATES):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise MmaError(f"The {name} of {self} is {getattr(self, name)!r}: pass a positive integer.")
        if self.warp_size != WARP:
            raise MmaError(f"The warp_size of {self} is {self.warp_size}: PTX has only warps of {WARP} threads.")

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def _repr_html_(self) -> str:
        fields = {
            "cards": ", ".join(map(str, self.cards)) or "not named",
            "target": f"sm_{self.target}",
            "SMs": f"{self.sm_count} on the flagship card",
            "shared memory": f"{self.shared_bytes} bytes per block",
            "threads": f"{self.max_threads} per block, in warps of {self.warp_size}",
            "registers": f"{self.registers} per block, {self.max_thread_registers} per thread",
            "largest cluster": self.max_cluster,
            "features": ", ".join(self.features) or "none",
            "asynchronous copies": "yes" if self.async_copies else "no",
        }
        rows = [("instruction", "m x n x k", "types")]
        rows += [(one.name, " x ".join(map(str, one.shape)), one.signature) for one in self.instructions]
        return as_html_fields(f"GPU {self}", fields, {f"{len(self.instructions)} instructions": as_table(rows)})

    def instruction(self, input_type: Any, shape: tuple[int, int, int] | None = None) -> MmaInstruction:
        """The instruction of shape (m, n, k) for this type; by default the fastest that a single warp issues.

        For float32 and complex64 that is TF32. A type that no tensor core takes gets the scalar record.
        """
        dtype = as_dtype(input_type)
        known = [one for one in self.instructions if one.input_type == component_type(dtype) == one.b_type]
        known = list(map(on_complex, known)) if is_complex(dtype) else known
        known.append(scalar(common_type(dtype)))
        for candidate in known:
            if candidate.threads == self.warp_size if shape is None else candidate.shape == tuple(shape):
                return candidate
        raise MmaError(f"{self} has no {dtype.to_string()} instruction of shape {shape}: use {shapes_of(known)}.")

    def rate(self, instruction: MmaInstruction) -> float:
        """Its multiply-adds in one SM and cycle. A complex one takes four real ones."""
        element = component_type(instruction.input_type).bytes
        real: float
        if instruction.tensor_cores:
            real = self.double_mma_rate if element == 8 else 2 * self.half_rate // element
        elif component_type(instruction.input_type) == dace.float64:
            real = self.double_rate
        else:
            real = self.single_rate // max(1, element // 4)
        return real / 4 if is_complex(instruction.input_type) else real

    def to_json(self) -> str:
        """Ours are saved by name."""
        if self in KNOWN_ARCHS:
            return self.name
        return json.dumps(vars(self) | {"instructions": [instruction.name for instruction in self.instructions]})

    @classmethod
    def from_json(cls, text: str) -> "GpuArch":
        if not text.startswith("{"):
            return get_arch(text)
        fields = json.loads(text)
        fields["instructions"] = map(instruction_named, fields["instructions"])
        return cls(**fields)


def _checked_sides(name: str, sides: Any) -> dict[str, int]:
    known = [dtype.to_string() for dtype in RESIDUE_TYPES]
    if not (isinstance(sides, Mapping) and set(sides) <= set(known)):
        raise MmaError(f"The residue_sides of {name} are {sides!r}: pass a dict with some of {', '.join(known)}.")
    return {dtype: positive_integer(f"The residue side of {dtype}", side) for dtype, side in sorted(sides.items())}


def _features_of(target: str) -> tuple[str, ...]:
    """setmaxnreg needs a target of one generation, such as 90a. So does a multicast that ptxas does not emulate."""
    if int(re.sub(r"\D", "", target)) < 90:
        return ()
    return (TMA, STMATRIX) if target.isdigit() else FEATURES


def _arch(capability: int, instructions: Any, shared_kib: int, sm_count: int, cards: str, **more: Any) -> GpuArch:
    more.setdefault("target", str(capability))
    sizes: dict[str, Any] = {"compute_capability": capability, "shared_bytes": shared_kib * 1024, "sm_count": sm_count}
    return GpuArch(name=f"sm_{capability}", instructions=instructions, cards=tuple(cards.split()), **sizes, **more)


def _speeds(*rates: int, **residue_sides: int) -> dict[str, Any]:
    return dict(zip(_RATES, rates, strict=True), residue_sides=residue_sides)


# ptxas accepts more than this, but emulates it.
_TURING = mma_sync(16, 8, dace.float16) + mma_sync(8, 16, *BYTES) + mma_sync(8, 32, *NIBBLES)
_AMPERE = mma_sync(16, 16, *HALVES) + mma_sync(16, 8, *HALVES, dace.float32) + mma_sync(16, 32, *BYTES)
_AMPERE += mma_sync(8, 4, dace.float64)
_INT4, _FP8 = mma_sync(16, 64, *NIBBLES), mma_sync(16, 32, *FLOAT8)
_HOPPER = WGMMA + mma_sync(16, 4, dace.float64) + mma_sync(16, 8, dace.float64) + _AMPERE
_CLUSTERED: dict[str, Any] = {"max_cluster": 8, "early_launches": True}
# Rates: float16, float32, float64 and its matrix instruction. The sides are estimates from GEMMul8's published figures.
_T4 = _speeds(512, 64, 2, 2, float32=4096, complex64=2048, float64=512, complex128=512)
_CONSUMER = _speeds(512, 128, 2, 2, complex64=2048, float64=512, complex128=512)
_A100 = _speeds(1024, 64, 32, 64, float32=8192, complex64=3072, float64=8192, complex128=4096)
_H100 = _speeds(2048, 128, 64, 128, float32=8192, complex64=3072, float64=6144, complex128=4096)
_B200 = _speeds(1024, 128, 64, 64, float32=4096, complex64=3072, float64=4096, complex128=4096)  # with mma.sync
_GA10X_CARDS = "A40 A10 A10G A16 A2 A6000 A5500 A5000 A4500 A4000 A2000 3090 3080 3070 3060 3050 Orin"

SM_80 = _arch(80, _AMPERE + _INT4, 163, 108, "A100 A100X A30 A30X A800 Ampere", **_A100)
SM_90 = _arch(90, _HOPPER, 227, 132, "H100 H200 H800 H20 GH200 Hopper", target="90a", **_CLUSTERED, **_H100)
KNOWN_ARCHS = (
    _arch(75, _TURING, 64, 40, "T4 T4G 2080 2070 2060 Turing", async_copies=False, **_T4),
    SM_80,
    _arch(86, _AMPERE + _INT4, 99, 84, _GA10X_CARDS, **_CONSUMER),
    _arch(89, _AMPERE + _INT4 + _FP8, 99, 142, "L40S L40 L20 L4 L2 4090 4080 4070 4060 4050 Ada", **_CONSUMER),
    SM_90,
    _arch(100, _AMPERE, 227, 148, "B200 B100 B300 GB200 GB300 Thor Blackwell", **_CLUSTERED, **_B200),
    _arch(120, _AMPERE + _FP8, 99, 170, "5090 5080 5070 5060 5050 GB10 Spark PRO", **_CLUSTERED, **_CONSUMER),
)
_CAPABILITY_ATTRIBUTES = 75, 76  # cudaDevAttrComputeCapabilityMajor and Minor
_RELATIVES = {86: (87, 88), 100: (101, 103, 110), 120: (121,)}  # that have no descriptor of their own
ArchLike = GpuArch | str | int | float | None


def get_arch(spelling: ArchLike = None) -> GpuArch:
    """The descriptor for "sm_90", "sm_90a", "SM90", 90, "9.0", "H100"...; None is the present GPU, else sm_90."""
    if isinstance(spelling, GpuArch):
        return spelling
    if spelling is None:
        present = present_compute_capability() or SM_90.compute_capability
        fitting = (arch.compute_capability for arch in KNOWN_ARCHS if runs_on(arch, present))
        spelling = max(fitting, default=SM_90.compute_capability)
    text = str(spelling).strip().lower()
    number = re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)[af]?", text)
    words = set(re.split(r"[\s-]+", text))
    capability = number and int(number[1] + number[2])
    for arch in reversed(KNOWN_ARCHS):  # an "RTX PRO 6000 Blackwell" is no B200
        if capability in (arch.compute_capability, *_RELATIVES.get(arch.compute_capability, ())):
            return arch
        if words & {card.lower() for card in arch.cards}:
            return arch
    known = ", ".join(map(str, KNOWN_ARCHS))
    raise MmaError(f"Unknown GPU {spelling!r}: pass one of {known}, or a GpuArch of your own.")


def runs_on(arch: GpuArch, compute_capability: int) -> bool:
    """Code for a target such as 90a runs on that generation alone."""
    if not arch.target.isdigit():
        return arch.compute_capability == compute_capability
    return arch.compute_capability <= compute_capability


def runs_machine_code_of(target: str, compute_capability: int) -> bool:
    """If not, the driver must compile the PTX. Jetsons run no other GPU's machine code."""
    own = int(re.sub(r"\D", "", target))
    is_sibling = own // 10 == compute_capability // 10 and compute_capability not in (87, 101)
    return own == compute_capability or (is_sibling and own < compute_capability)


def present_compute_capability(number: int | None = None) -> int | None:
    """By default that of the current GPU; None when CuPy is missing or sees no GPU. It creates no context."""
    try:
        import cupy

        if not cupy.cuda.is_available():
            return None
        runtime = cupy.cuda.runtime
        number = runtime.getDevice() if number is None else number
        major, minor = (runtime.deviceGetAttribute(part, number) for part in _CAPABILITY_ATTRIBUTES)
        return int(10 * major + minor)
    except (ImportError, RuntimeError):
        return None
