"""Kernels that between them cover each main loop's majors, types and tilings, and guarded operands to run them on."""

from dataclasses import dataclass, field

import dace
import numpy as np

import sdfg_mma
from sdfg_mma.arch.instructions import instruction_named
from sdfg_mma.arch.types import as_dtype

M, N, K = (dace.symbol(name) for name in "MNK")
GUARD = 64  # elements before and after each matrix
UNTOUCHED, POISON = 96, 77  # the latter stands in for NaN among integers


@dataclass(frozen=True)
class Configuration:
    """One binary for any sizes, leading dimensions and offsets. `majors` has R or C for A, B and Y.

    `instruction` is a shape or a name. `packs` marks those whose staged loop never reads the operands where they lie.
    """

    arch: str
    majors: str
    input_type: str
    output_type: str
    instruction: tuple
    tiling_fields: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    packs: bool = False

    @property
    def types(self):
        inputs = self.input_type if isinstance(self.input_type, tuple) else (self.input_type,) * 2
        return tuple(as_dtype(dtype).as_numpy_dtype() for dtype in (*inputs, self.output_type))

    @property
    def tiling(self):
        if isinstance(self.instruction, str):
            return sdfg_mma.MmaTiling(instruction=instruction_named(self.instruction), **self.tiling_fields)
        instruction = sdfg_mma.get_arch(self.arch).instruction(self.input_type, self.instruction)
        return sdfg_mma.MmaTiling(instruction=instruction, **self.tiling_fields)

    def expand(self):
        layouts = [
            sdfg_mma.TensorLayout(shape, _strides(major, dace.symbol(f"ld_{name}")), dace.symbol(f"offset_{name}"))
            for name, shape, major in zip("ABY", ((M, K), (K, N), (M, N)), self.majors, strict=True)
        ]
        types = self.input_type, self.output_type
        return sdfg_mma.expand_mma_standalone(self.arch, self.tiling, *layouts, *types, **self.options)


def _strides(major, pitch):
    return (pitch, 1) if major == "R" else (1, pitch)


_K16, _K8, _ADD = (16, 8, 16), (16, 8, 8), {"include_c_add": True}
_PIPELINED = {"main_loop": "pipelined"}
CONFIGURATIONS = {
    "direct": Configuration("sm_80", "RRR", "float16", "float32", _K16, {"wave_tile": (2, 4), "warps": (2, 2)}),
    "direct_one_warp": Configuration("sm_80", "CCC", "bfloat16", "bfloat16", _K8, {"k_depth": 24}, _ADD),
    "direct_odd_tiles": Configuration(
        "sm_90", "RCR", "float16", "float16", _K16, {"wave_tile": (1, 3), "warps": (3, 1)}, {"k_block_multiple": 3}
    ),
    "pipelined": Configuration(
        "sm_80", "RRR", "bfloat16", "bfloat16", _K16, _PIPELINED | {"wave_tile": (4, 8), "warps": (2, 2), "stages": 4}
    ),
    "pipelined_deep": Configuration(
        "sm_80", "RCC", "float16", "float32", _K16, _PIPELINED | {"wave_tile": (2, 4), "warps": (2, 2), "k_depth": 128}
    ),
    "pipelined_odd_tiles": Configuration(
        "sm_80",
        "CRR",
        "float16",
        "float32",
        _K16,
        _PIPELINED | {"wave_tile": (3, 3), "warps": (1, 3), "stages": 2},
        _ADD,
    ),
    "pipelined_k8": Configuration(
        "sm_90",
        "CCC",
        "float16",
        "float16",
        _K8,
        _PIPELINED | {"wave_tile": (2, 2), "k_depth": 16},
        {"k_block_multiple": 2},
    ),
    "specialized": Configuration(
        "sm_90", "RRR", "bfloat16", "bfloat16", (64, 256, 16), {"warps": (2, 1), "cluster": 2}
    ),
    "specialized_k_major": Configuration(
        "sm_90", "RCR", "float16", "float32", (64, 256, 16), {"warps": (2, 1), "cluster": 2, "stages": 3}, _ADD
    ),
    "specialized_cluster_2x2": Configuration(
        "sm_90", "CRC", "float16", "float16", (64, 128, 16), {"wave_tile": (2, 1), "cluster": (2, 2), "k_depth": 32}
    ),
    "specialized_wide": Configuration(
        "sm_90",
        "CCC",
        "bfloat16",
        "float32",
        (64, 64, 16),
        {"wave_tile": (1, 2), "warps": (1, 2), "k_depth": 128, "stages": 2},
        {"k_block_multiple": 3},
    ),
}

_WGMMA, _MMA = "wgmma.mma_async.sync.aligned.", "mma.sync.aligned."
_FOUR_WARPS = _PIPELINED | {"wave_tile": (2, 4), "warps": (2, 2)}
_LARGE_TILE = {"warps": (2, 1), "cluster": 2}
_SPLIT = {"planes": (3, 3), "k_depth": 32}
CONFIGURATIONS |= {
    "float64": Configuration(
        "sm_90", "RRR", "float64", "float64", (16, 8, 4), _PIPELINED | {"wave_tile": (4, 4), "warps": (2, 4)}
    ),
    "float64_k8": Configuration("sm_90", "CCC", "float64", "float64", (16, 8, 8), _FOUR_WARPS, _ADD),
    "float64_ampere": Configuration(
        "sm_80",
        "RCR",
        ("float32", "float64"),
        "float64",
        _MMA + "m8n8k4.row.col.f64.f64.f64.f64",
        _FOUR_WARPS,
        packs=True,
    ),
    "float32": Configuration(
        "sm_90", "RRR", "float32", "float32", _WGMMA + "m64n128k16.f32.bf16.bf16", _LARGE_TILE | _SPLIT, packs=True
    ),
    "float32_ampere": Configuration(
        "sm_86",
        "CCR",
        "float32",
        "float32",
        _MMA + "m16n8k16.row.col.f32.bf16.bf16.f32",
        _FOUR_WARPS | _SPLIT,
        _ADD,
        True,
    ),
    "tf32": Configuration("sm_90", "RCR", "float32", "float32", (64, 256, 8), _LARGE_TILE),
    "tf32_ampere": Configuration("sm_100", "RRC", "float32", "float64", (16, 8, 8), _FOUR_WARPS),
    "int8": Configuration("sm_90", "RCR", "int8", "int32", (64, 256, 32), _LARGE_TILE),
    "int8_transposed": Configuration(
        "sm_90", "CRC", ("uint8", "int8"), "int8", _WGMMA + "m64n64k32.s32.u8.s8", packs=True
    ),
    "int8_ampere": Configuration(
        "sm_80", "RCR", ("int8", "uint8"), "int32", _MMA + "m16n8k32.row.col.s32.s8.u8.s32", _FOUR_WARPS, _ADD
    ),
    "int8_turing": Configuration("sm_75", "RCR", "uint8", "int32", (8, 8, 16), _FOUR_WARPS),
    "float16_turing": Configuration("sm_75", "RRR", "float16", "float16", _K8, _FOUR_WARPS),
    "fp8": Configuration("sm_90", "RCR", "e4m3", "bfloat16", (64, 128, 32), _LARGE_TILE),
    "fp8_ada": Configuration("sm_89", "RCR", "e5m2", "float32", (16, 8, 32), _FOUR_WARPS),
    "fp8_widened": Configuration(
        "sm_120", "RRR", ("e4m3", "e5m2"), "e5m2", _MMA + "m16n8k16.row.col.f32.f16.f16.f32", _FOUR_WARPS, packs=True
    ),
    "int64": Configuration(
        "sm_80", "RRR", "int64", "int64", "scalar.m16n8k1.int64", _PIPELINED | {"wave_tile": (1, 2), "warps": (2, 2)}
    ),
    "complex": Configuration(
        "sm_90", "RCR", "complex64", "complex128", "scalar.m16n8k1.complex128", {"wave_tile": (1, 2)}, _ADD
    ),
    "vector_along_k": Configuration(
        "sm_90",
        "RCR",
        "float16",
        "float32",
        "streaming.A.k.8x8.float32",
        {"wave_tile": (1, 2), "k_warps": 4, "k_depth": 512},
    ),
    "vector_across": Configuration(
        "sm_80", "RRR", "float64", "float64", "streaming.B.across.8x2.float64", {"k_warps": 3, "k_depth": 24}, _ADD
    ),
}

_PING_PONG = {"ping_pong": True}
CONFIGURATIONS |= {
    "ping_pong": Configuration(
        "sm_90",
        "RRR",
        "bfloat16",
        "bfloat16",
        (64, 128, 16),
        _PING_PONG | {"wave_tile": (2, 1), "cluster": 2, "stages": 6},
    ),
    "ping_pong_in_parts": Configuration(
        "sm_90", "CCC", "float16", "float32", (64, 64, 16), _PING_PONG | {"stages": 3, "k_parts": 3}, _ADD
    ),
    "float32_in_parts": Configuration(
        "sm_90",
        "RCR",
        "float32",
        "float32",
        _WGMMA + "m64n64k16.f32.bf16.bf16",
        _PING_PONG | _SPLIT | {"k_parts": 2},
        packs=True,
    ),
    "pipelined_in_parts": Configuration(
        "sm_80", "RRR", "float16", "float16", _K16, _FOUR_WARPS | {"k_parts": 11}, _ADD | {"k_block_multiple": 2}
    ),
    "vector_in_parts": Configuration(
        "sm_90", "RCR", "int8", "int32", "streaming.A.k.32x4.int32", {"k_warps": 2, "k_depth": 256, "k_parts": 5}
    ),
}
CONFIGURATIONS |= {
    "complex128": Configuration(
        "sm_90", "RRR", "complex128", "complex128", (16, 8, 4), _PIPELINED | {"wave_tile": (2, 4), "warps": (4, 2)}
    ),
    "complex64": Configuration(
        "sm_90",
        "RCR",
        "complex64",
        "complex64",
        f"complex.{_WGMMA}m64n128k16.f32.bf16.bf16",
        _LARGE_TILE | {"planes": (6, 6), "k_depth": 16},
        packs=True,
    ),
}
_UNDER_TMA = {"main_loop": "warp_specialized"}
CONFIGURATIONS |= {
    "cluster_split": Configuration(
        "sm_90", "RRR", "bfloat16", "bfloat16", (64, 128, 16), {"warps": (2, 1), "cluster_k": 2}
    ),
    "cluster_split_by_warps": Configuration(
        "sm_90",
        "RCC",
        "float16",
        "float32",
        (64, 24, 16),
        {"cluster_k": 6, "stages": 3},
        _ADD | {"k_block_multiple": 2},
    ),
    "cluster_split_in_parts": Configuration(
        "sm_90", "RCR", "int8", "int32", (64, 32, 32), {"cluster_k": 8, "k_parts": 2, "stages": 2}
    ),
    "any_width": Configuration("sm_90", "RCR", "bfloat16", "bfloat16", (64, 72, 16), {"warps": (2, 1), "stages": 8}),
    "any_width_unswizzled": Configuration("sm_90", "RRR", "float16", "float32", (64, 40, 16), {"warps": (3, 1)}),
    "swapped": Configuration(
        "sm_90", "RRR", "bfloat16", "bfloat16", (64, 16, 16), {"swapped": True, "stages": 16}, _ADD
    ),
    "swapped_signs": Configuration(
        "sm_90", "RCC", ("uint8", "int8"), "int32", _WGMMA + "m64n24k32.s32.s8.u8", {"swapped": True, "k_parts": 2}
    ),
    "a_in_registers": Configuration(
        "sm_90", "CRR", "float16", "float16", f"registers.{_WGMMA}m64n128k16.f32.f16.f16", {"warps": (2, 1)}
    ),
    "tma_blackwell": Configuration(
        "sm_100", "RRR", "bfloat16", "bfloat16", _K16, _UNDER_TMA | {"wave_tile": (4, 4), "warps": (2, 4)}
    ),
    "tma_geforce": Configuration(
        "sm_120",
        "RCR",
        "int8",
        "int32",
        (16, 8, 32),
        _UNDER_TMA | {"wave_tile": (2, 4), "warps": (2, 2), "cluster_k": 4},
    ),
    "tma_float64": Configuration(
        "sm_90", "RRR", "float64", "float64", (16, 8, 4), _UNDER_TMA | {"wave_tile": (4, 4), "warps": (2, 4)}
    ),
    "tma_float64_shared": Configuration(
        "sm_90",
        "CCC",
        "float64",
        "float64",
        (16, 8, 8),
        _UNDER_TMA | {"wave_tile": (2, 4), "warps": (2, 2), "cluster": 2},
        _ADD,
    ),
}


class Operands:
    """Flat buffers with NaN all around the inputs and guards all around the output.

    `skews` moves A, B or Y off its 16-byte alignment by that many elements.
    """

    def __init__(self, configuration, sizes, rng, skews=(0, 0, 0), values=None):
        m, n, k = sizes
        self.arguments, self.matrices = {"M": m, "N": n, "K": k}, {}
        self._adds = configuration.options.get("include_c_add", False)
        draw = values or (lambda shape: rng.integers(-3, 4, shape))
        for name, shape, major, dtype, skew in zip(
            "ABY", ((m, k), (k, n), (m, n)), configuration.majors, configuration.types, skews, strict=True
        ):
            (lines, length), unit = shape if major == "R" else shape[::-1], 16 // dtype.itemsize
            pitch = unit * (-(-length // unit) + int(rng.integers(0, 3))) + (skew if rng.integers(2) else 0)
            pitch, offset, poison = max(pitch, unit), GUARD + skew, POISON if dtype.kind in "iu" else np.nan
            buffer = np.full(offset + lines * pitch + GUARD, UNTOUCHED if name == "Y" else poison).astype(dtype)
            strides = [step * buffer.itemsize for step in _strides(major, pitch)]
            self.matrices[name] = np.ndarray(shape, dtype, buffer, offset * dtype.itemsize, strides)
            drawn = draw(shape) + 1j * draw(shape) if dtype.kind == "c" else draw(shape)
            self.matrices[name][...] = drawn if name != "Y" or self._adds else poison
            self.arguments |= {name: buffer, f"ld_{name}": pitch, f"offset_{name}": offset}
        self._addend = widened(self.matrices["Y"]) if self._adds else 0

    def check(self, k=None):
        """The result must be the exact one (of the first `k` terms), rounded once, and the guards untouched."""
        a, b, y = (self.matrices[name] for name in "ABY")
        expected = widened(a[:, :k]) @ widened(b[:k]) + self._addend
        rounded = (expected.astype(np.int64) if y.dtype.kind in "iu" else expected).astype(y.dtype)
        np.testing.assert_array_equal(widened(y), widened(rounded))
        found, y[...] = y.copy(), UNTOUCHED
        assert (self.arguments["Y"] == UNTOUCHED).all(), "something was written outside the result"
        y[...] = found


def widened(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def draw_sizes(tiling, rng, tiles=2):
    """Sizes of up to some tiles each way, often right at or beside a tile's edge, and a K that wraps the ring."""
    shares = min(tiling.k_parts * tiling.cluster_k, 4)
    units = (*tiling.result_tile, tiling.k_depth * (tiling.stages + 1) * shares // tiles)
    near_edge = [
        max(1, unit * int(rng.integers(1, tiles + 1)) + int(rng.choice([-8, -1, 0, 0, 1, 8]))) for unit in units
    ]
    anywhere = [int(rng.integers(1, tiles * unit + 1)) for unit in units]
    return tuple(int(rng.choice(pair)) for pair in zip(near_edge, anywhere, strict=True))
