"""What is timed, and the speed over cuBLAS's that is aimed at on an H100."""

import itertools
from dataclasses import dataclass

from sdfg_mma.arch.types import as_dtype
from sdfg_mma.runtime.samples import Problem

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Group:
    """`mean` is the target for the geometric mean over its shapes, and `least` that for each."""

    name: str
    shapes: tuple[Shape, ...]
    mean: float | None = None
    least: float | None = None
    figure: str = "speed_over_cublas"
    count: int = 1


@dataclass(frozen=True)
class Variant:
    """One binary for all sizes but the `constant` ones. `majors` has R or C for A and B; the result is row-major."""

    dtype: str
    majors: str
    groups: tuple[Group, ...]
    arch: str | None = None
    result: str | None = None  # if not of the operands' type
    precision: str = "full"
    constant: str = ""

    def problem(self, shape: Shape) -> Problem:
        types = tuple(map(as_dtype, (self.dtype, self.dtype, self.result or self.dtype)))
        return Problem(types, self.majors + "R", (*shape, 1), self.precision)


_CUBE = ((4096,) * 3,)
LARGE = Group("large", ((2048,) * 3, *_CUBE, (8192,) * 3, (8192, 14336, 4096), (8192, 4096, 14336)), 1.03, 0.95)
ODD = Group("odd", ((4095,) * 3, (4097, 4099, 4093), (8192, 1152, 588), (2048, 50257, 768)), 2.0)
_SMALL_SHAPES = (16, 8192, 8192), (128, 128, 65536), (128, 256, 8192), (512,) * 3, (1024,) * 3, (1536,) * 3
SMALL = Group("skinny, deep, small", _SMALL_SHAPES, 1.15, 0.95)
_MATRIX_VECTOR = Group("matrix-vector", ((4096, 1, 4096), (16384, 1, 16384)), 0.9, figure="bandwidth_over_copy")
_VECTOR_MATRIX = Group("vector-matrix", ((1, 4096, 4096), (1, 16384, 16384)), 0.9, figure="bandwidth_over_copy")


def _cubes(name: str, *means: float) -> tuple[Group, ...]:
    return tuple(
        Group(f"{name} at {side}", ((side,) * 3,), mean) for side, mean in zip((4096, 8192, 16384), means, strict=True)
    )


VARIANTS = {
    f"{dtype}_{majors}": Variant(dtype, majors, (LARGE, ODD, SMALL) if majors == "RR" else (LARGE,))
    for dtype, majors in itertools.product(("bf16", "f16"), ("RR", "RC", "CR", "CC"))
} | {
    "bf16_RR_sm_80": Variant("bf16", "RR", (Group("mma.sync", _CUBE),), "sm_80"),
    "f64_RR": Variant("f64", "RR", _cubes("float64", 1.0, 1.2, 1.4)),
    "f32_RR": Variant("f32", "RR", _cubes("float32", 2.3, 2.7, 3.0)),
    "tf32_RC": Variant("f32", "RC", (Group("TF32", _CUBE, 0.95),), precision="fast"),
    "int8_RC": Variant("int8", "RC", (Group("int8", _CUBE, 0.95),), result="int32"),
    "fp8_RC": Variant("e4m3", "RC", (Group("fp8", _CUBE, 0.95),), result="bf16", precision="fast"),
    "c128_RR": Variant("complex128", "RR", _cubes("complex128", 1.8, 2.1, 2.3)),
    "c64_RR": Variant("complex64", "RR", _cubes("complex64", 2.5, 3.2, 3.8)),
    "f32_matrix_vector": Variant("f32", "RR", (_MATRIX_VECTOR,), constant="N"),
    "f32_vector_matrix": Variant("f32", "RR", (_VECTOR_MATRIX,), constant="M"),
}
LAYER = (
    Group("fused layer", ((8192, 4096, 1024),), 1.3),
    Group("fused layer", ((8192, 4096, 1024),), 0.95, figure="speed_over_bare"),
)
CHAINS = (
    Group("chains", ((56, 9, 56),), 2.0, count=100_000),
    Group("chains", ((56, 9, 56),), 0.85, figure="bandwidth_over_copy", count=100_000),
)
GROUPED = (
    Group("uneven groups", ((8192, 1408, 2048),), 0.9, count=64),
    Group("uneven groups", ((8192, 1408, 2048),), 2.0, figure="speed_over_loop", count=64),
)
TRMM = Group("trmm", _CUBE, 1.7, figure="speed_over_bare")
SYMV = Group("symv", ((4096, 1, 4096),), 1.5, figure="speed_over_bare")
PROGRAMS = (
    Group("whole programs", (), 1.5, figure="speed_over_cupy"),
    Group("whole programs", (), 1.5, figure="speed_over_dace"),
    Group("whole programs", (), 1.0, figure="speed_over_torch"),
    Group("whole programs", (), 0.95, 0.95, figure="speed_over_best"),
)
QUANTIZED = Group("whole programs", (), 1.67, figure="speed_over_float16")
LONE = Group("lone maps and reductions", (), 0.85, 0.85, figure="bandwidth_over_copy")
CONVOLUTION = Group("convolutions", (), 0.9, figure="speed_over_cudnn")
CONTRACTION = Group("tensor contractions", (), 1.1, figure="speed_over_cupy")
GRAM = Group("gram", (), 1.7, figure="speed_over_bare"), Group("gram", (), 1.0)
SMALL_TENSORS = Group("chains of small tensors", (), 0.8, 0.8, figure="bandwidth_over_copy")
NEST = Group("nest of loops", (), 1.0, figure="speed_over_bare")
ATTENTION = Group("attention", (), 1.0, 0.9, figure="speed_over_best")
CAPPED = Group("attention with a soft cap and a bias", (), 1.3, figure="speed_over_flex")
AUTO = Group("around the residues' crossover", (), 0.97, 0.97, figure="speed_over_native")
UNGUARDED = Group("data that fails the residues' guard", (), 0.8, 0.8, figure="speed_over_native")
GROUPS = [*dict.fromkeys(group for variant in VARIANTS.values() for group in variant.groups)]
GROUPS += [*LAYER, *CHAINS, *GROUPED, TRMM, SYMV, *PROGRAMS, QUANTIZED, LONE]
GROUPS += [CONVOLUTION, CONTRACTION, *GRAM, SMALL_TENSORS, NEST, ATTENTION, CAPPED, AUTO, UNGUARDED]
