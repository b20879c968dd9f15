"""Other people's kernels, which are right on real hardware and so calibrate the emulator.

They are built from the packages of the extra `calibration`, and run unmodified.
"""

import functools
import importlib.metadata
import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from emulator_harness import (
    HERE,
    Kernels,
    TensorMap,
    aligned,
    cached,
    compile_library,
    kernels_of,
    load_library,
    pointer,
)

from sdfg_mma.emulator import Counters, Emulator

_SCRATCH = (np.uint64(0),) * 2  # Pointers that Triton appends to every kernel's parameters.
_DTYPES = {
    **{"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64},
    **{"i8": np.int8, "i32": np.int32, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2},
    **{"u8": np.uint8, "i16": np.int16, "i64": np.int64},
}


def _operands(m: int, n: int, k: int, a_type: type, b_type: type) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Any bytes, or floats so small that every sum is exact however it is rounded; and their product."""
    random = np.random.default_rng(m + n + k)
    a, b = (
        random.integers(*((0, 256) if np.issubdtype(dtype, np.integer) else (-3, 4)), shape).astype(dtype)
        for shape, dtype in (((m, k), a_type), ((k, n), b_type))
    )
    return a, b, a.astype(np.float64) @ b.astype(np.float64)


def _built_by_triton(function: str, signature: dict, constants: dict, gpu: int, **options: int) -> dict:
    """A kernel of triton_matmuls.py. Its pointers and sizes are promised to be multiples of 16."""

    def make(path: Path) -> None:
        import triton
        import triton_matmuls
        from triton.backends.compiler import GPUTarget

        values = {
            name: triton.language.dtype(value) if isinstance(value, str) else value for name, value in constants.items()
        }
        plain = (index for index, kind in enumerate(signature.values()) if not kind.startswith("tensordesc"))
        source = triton.compiler.ASTSource(
            getattr(triton_matmuls, function),
            signature | dict.fromkeys(constants, "constexpr"),
            values,
            {(index,): [["tt.divisibility", 16]] for index in plain},
        )
        kernel = triton.compile(source, GPUTarget("cuda", gpu, 32), options | {"enable_fp_fusion": False})
        metadata = kernel.metadata
        built = {"ptx": kernel.asm["ptx"], "name": metadata.name, "shared": metadata.shared}
        path.write_text(json.dumps(built | {"tensor_maps": metadata.tensordesc_meta}))

    versions = (HERE / "triton_matmuls.py").read_text(), importlib.metadata.version("triton")
    key = function, signature, constants, gpu, options, versions
    return json.loads(cached("triton.json", key, make).read_text())


def _as_descriptors(arrays: list[np.ndarray], built: dict) -> list[object]:
    """Triton passes a tensor map, and then its extents and strides."""
    arguments = []
    for array, meta in zip(arrays, built["tensor_maps"], strict=True):
        strides = [np.int64(stride // array.itemsize) for stride in array.strides]
        arguments += [TensorMap(array, meta["block_size"], swizzle=meta["swizzle"]), *array.shape, *strides]
    return arguments


@dataclass(frozen=True)
class TritonMatmul:
    compute_capability: int
    tensor_maps: bool
    input: str
    output: str
    tile: tuple[int, int, int]
    majors: str = "nn"
    """Whether A and B are stored as they are (n) or transposed (t)."""
    warps: int = 4
    cluster: int = 1
    negated: bool = False
    """Whether A is negated on its way, so that wgmma takes it from registers."""

    def __str__(self) -> str:
        route, tile = "tma" if self.tensor_maps else "pointers", "x".join(map(str, self.tile))
        name = f"triton-sm{self.compute_capability}-{route}-{self.input}-{self.output}-{tile}-{self.majors}"
        return name + "-clustered" * (self.cluster > 1) + "-negated" * self.negated

    def check(self) -> Counters:
        """Runs a ragged product that wraps the pipeline, and asserts that it is exact."""
        (tile_m, tile_n, tile_k), built = self.tile, self._built()
        m, n, k = tile_m + 16, tile_n + 16, 4 * tile_k + 16
        a, b, expected = _operands(m, n, k, _DTYPES[self.input], _DTYPES[self.input])
        a = -a if self.negated else a
        arrays = [aligned(x.T if major == "t" else x) for x, major in zip((a, b), self.majors, strict=True)]
        arrays.append(aligned(np.full((m, n), 99, _DTYPES[self.output])))
        arguments = _as_descriptors(arrays, built) if self.tensor_maps else arrays
        shape = {"grid": (2 * self.cluster, 2), "block": 32 * self.warps, "shared": built["shared"]}
        kernels = Kernels(built["ptx"], self.compute_capability)
        counters = kernels.launch(built["name"], *arguments, m, n, k, *_SCRATCH, **shape)
        np.testing.assert_array_equal(arrays[2].astype(float), expected.astype(arrays[2].dtype).astype(float))
        return counters

    def _built(self) -> dict:
        (m, n, k), (a_transposed, b_transposed) = self.tile, (major == "t" for major in self.majors)
        boxes = {"A": (k, m) if a_transposed else (m, k), "B": (n, k) if b_transposed else (k, n), "C": (m, n)}
        kinds = {"A": self.input, "B": self.input, "C": self.output}
        signature = {
            name: f"tensordesc<{kinds[name]}[{rows},{columns}]>" if self.tensor_maps else f"*{kinds[name]}"
            for name, (rows, columns) in boxes.items()
        }
        total = {"i8": "int32", "fp64": "fp64"}.get(self.input, "fp32")
        constants = {"BM": m, "BN": n, "BK": k, "TA": a_transposed, "TB": b_transposed}
        return _built_by_triton(
            "through_tensor_maps" if self.tensor_maps else "through_pointers",
            signature | dict.fromkeys("MNK", "i32"),
            constants | {"SUM": total, "NEGATE": self.negated},
            self.compute_capability,
            num_warps=self.warps,
            num_ctas=self.cluster,
            num_stages=3,
        )


@dataclass(frozen=True)
class TritonCopy:
    type: str
    rank: int
    row_bytes: int

    def __str__(self) -> str:
        return f"triton-copy-{self.type}-{self.rank}d-{self.row_bytes}"

    def check(self) -> Counters:
        """Loads and stores a box that hangs over the tensor's last rows, and asserts that every byte is in place."""
        dtype, outer, rows = np.dtype(_DTYPES[self.type]), self.rank - 2, 16
        columns, random = self.row_bytes // dtype.itemsize, np.random.default_rng(0)
        extents, corner = (*(3, 4, 5)[:outer], 2 * rows, 3 * columns), (*(1, 2, 3)[:outer], rows + 5, columns)
        descriptor = f"tensordesc<{self.type}{[1] * outer + [rows, columns]}>".replace(" ", "")
        signature = {"MAPPED_IN": descriptor, "MAPPED_OUT": descriptor, "plain": f"*{self.type}"}
        built = _built_by_triton("swap_boxes", signature, {"ROWS": rows, "COLUMNS": columns, "CORNER": corner}, 90)
        loaded, stored, plain = (
            aligned(random.integers(1, 2**63, shape).astype(dtype)) for shape in (extents, extents, (rows, columns))
        )
        box, expected_plain, expected_stored = (
            (*corner[:-2], slice(rows + 5, None), slice(columns, 2 * columns)),
            0 * plain,
            stored.copy(),
        )
        expected_plain[:-5], expected_stored[box] = loaded[box], plain[:-5]
        arguments = *_as_descriptors([loaded, stored], built), plain, *_SCRATCH
        counters = Kernels(built["ptx"]).launch(built["name"], *arguments, block=128, shared=built["shared"])
        np.testing.assert_array_equal(plain, expected_plain)
        np.testing.assert_array_equal(stored, expected_stored)
        return counters


@dataclass(frozen=True)
class CutlassGemm:
    def __str__(self) -> str:
        return "cutlass-sm90-warp-specialized"

    def check(self) -> Counters:
        """Runs more tiles than the persistent grid has blocks, and asserts that the product is exact."""
        m, n, k = 232, 264, 264
        a, b, expected = _operands(m, n, k, ml_dtypes.bfloat16, ml_dtypes.bfloat16)
        arrays, emulator = [aligned(a), aligned(b), aligned(np.full((m, n), np.nan, np.float32))], Emulator()
        library = load_library(compile_library("kernels/cutlass_gemm.cu", "90a", *cutlass_flags()))
        with emulator.call(arrays) as counters:
            status = library.gemm(*map(pointer, arrays), m, n, k, emulator.sm_count)
        assert status == 0
        np.testing.assert_array_equal(arrays[2], expected)
        return counters


@dataclass(frozen=True)
class CuteProduct:
    kernel: str
    type: str
    b_type: str | None = None
    columns: int | None = None

    def __str__(self) -> str:
        return f"cute-{self.kernel}"

    def check(self) -> Counters:
        side, threads = (64, 128) if self.kernel.startswith("wgmma") else (32, 32)
        a, b, expected = _operands(
            side, self.columns or side, 64, _DTYPES[self.type], _DTYPES[self.b_type or self.type]
        )
        if self.kernel[1] == "4":  # the byte's upper half, with its sign
            a, b = a >> 4, b >> 4
            expected = a.astype(int) @ b.astype(int)
        if self.kernel.endswith("transposed"):
            a, b, expected = a.T, b.T, expected.T
        d = aligned(np.full(expected.shape, 99, np.int32 if a.itemsize == 1 else a.dtype))
        kernels = kernels_of("cute_atoms.cu", "90a", *cutlass_flags())
        counters = kernels.launch(self.kernel, aligned(a), aligned(b.T), d, block=threads)
        np.testing.assert_array_equal(d.astype(float), expected.astype(d.dtype).astype(float))
        return counters


@dataclass(frozen=True)
class ClusterExchange:
    def __str__(self) -> str:
        return "cooperative-groups-exchange"

    def check(self) -> Counters:
        """Two clusters of three blocks."""
        sent = aligned(np.arange(2 * 3 * 64 * 4, dtype=np.int32).reshape(2, 3, 64, 4))
        kernels, received = kernels_of("cute_atoms.cu", "90a", *cutlass_flags()), aligned(np.zeros_like(sent))
        counters = kernels.launch("pass_on", sent, received, grid=6, block=64, cluster=3)
        np.testing.assert_array_equal(received, np.roll(sent, 1, axis=1))
        return counters


def cutlass_flags() -> tuple[str, ...]:
    package = importlib.metadata.distribution("nvidia-cutlass")
    include = package.locate_file("cutlass_library/source/include")
    return f"-I{include}", f"-DPACKAGE_VERSION={package.version}", "-DNDEBUG", "--expt-relaxed-constexpr", "-w"


_BYTES = {"S8S8": ("i8", "i8"), "S8U8": ("i8", "u8"), "U8S8": ("u8", "i8"), "U8U8": ("u8", "u8")}
REFERENCES = [
    TritonMatmul(80, False, "fp16", "fp32", (64, 64, 32), "nn"),
    TritonMatmul(80, False, "bf16", "bf16", (64, 64, 64), "tt"),
    TritonMatmul(80, False, "fp16", "fp16", (16, 32, 16), "nn"),
    TritonMatmul(80, False, "fp16", "fp16", (16, 32, 16), "nt"),
    TritonMatmul(80, False, "fp32", "fp32", (32, 32, 16), "nt"),
    TritonMatmul(80, False, "i8", "i32", (32, 32, 64), "nt"),
    TritonMatmul(80, False, "fp64", "fp64", (32, 32, 16), "nn"),
    TritonMatmul(89, False, "fp8e4nv", "fp32", (32, 32, 64), "nt"),
    TritonMatmul(89, False, "fp8e5", "fp32", (32, 32, 64), "nt"),
    TritonMatmul(100, False, "fp16", "fp32", (32, 32, 32), "nn"),
    TritonMatmul(120, False, "fp8e4nv", "fp32", (32, 32, 64), "nt"),
    TritonMatmul(90, False, "fp16", "fp32", (64, 64, 64), "nn"),
    TritonMatmul(90, True, "fp16", "fp16", (64, 64, 64), "nt"),
    TritonMatmul(90, True, "bf16", "fp32", (64, 64, 64), "tn"),
    TritonMatmul(90, True, "fp16", "fp32", (128, 128, 64), "tt", warps=8),
    TritonMatmul(90, True, "bf16", "bf16", (64, 128, 32), "nt"),
    TritonMatmul(90, True, "fp16", "fp16", (64, 256, 64), "nn"),
    TritonMatmul(90, True, "bf16", "bf16", (64, 256, 16), "nt"),
    TritonMatmul(90, True, "fp16", "fp16", (64, 32, 32), "nn"),
    TritonMatmul(90, True, "bf16", "bf16", (64, 16, 32), "nn"),
    TritonMatmul(90, True, "bf16", "fp32", (64, 32, 32), "nt"),
    TritonMatmul(90, True, "fp16", "fp32", (64, 16, 32), "nt"),
    *(
        TritonMatmul(90, True, kind, "i32" if kind == "i8" else "fp32", (64, n, row_bytes // size), "nt")
        for kind, size in (("fp32", 4), ("i8", 1), ("fp8e4nv", 1), ("fp8e5", 1))
        for n, row_bytes in ((64, 128), (128, 64), (256, 32))
    ),
    TritonMatmul(90, True, "fp16", "fp32", (128, 64, 64), "nn", cluster=2),
    TritonMatmul(90, True, "fp16", "fp32", (64, 64, 64), "nn", negated=True),
    TritonMatmul(120, True, "fp16", "fp32", (64, 64, 32), "nn"),
    CutlassGemm(),
    ClusterExchange(),
    *(CuteProduct(f"wgmma_n{n}", "fp16", columns=n) for n in range(8, 256, 8) if n == 8 or n & n - 1),
    *(CuteProduct(kernel, "fp16") for kernel in ("f16_k8", "f16_sums", "f16_x2_transposed", "f16_x4_transposed")),
    CuteProduct("bf16_k8_transposed", "bf16"),
    CuteProduct("wgmma_unswizzled", "fp16"),
    *(CuteProduct(f"wgmma_{swizzle}_transposed", "fp16") for swizzle in ("unswizzled", 32, 64)),
    *(CuteProduct(kernel, "fp64") for kernel in ("f64_k4", "f64_k8", "f64_k16")),
    *(CuteProduct(f"{name}_k{k}", *types) for name, types in _BYTES.items() for k in (16, 32)),
    *(CuteProduct(f"{name.replace('8', '4')}_k{k}", *types) for name, types in _BYTES.items() for k in (32, 64)),
    *(CuteProduct(f"wgmma_{name}_n{n}", *types, n) for name, types in _BYTES.items() for n in (64, 128, 256)),
    # Each element size meets each swizzle, and each rank.
    *(
        TritonCopy(kind, 2 + (size + width) % 4, 16 << width)
        for size, kind in enumerate(("i8", "i16", "i32", "i64"))
        for width in range(4)
    ),
]


@functools.cache
def counters_of(reference: TritonMatmul | TritonCopy | CutlassGemm | CuteProduct | ClusterExchange) -> Counters:
    return reference.check()


def pinned_modes() -> set[str]:
    """The entries of `Counters.modes` that some reference runs, with an exact result."""
    return {mode for reference in REFERENCES for mode in counters_of(reference).modes}
