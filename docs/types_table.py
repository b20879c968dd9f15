"""Rewrites the table in numerics.md from the descriptors."""

import re
from pathlib import Path

from sdfg_mma import TensorLayout, choose_tiling
from sdfg_mma.arch import KNOWN_ARCHS
from sdfg_mma.arch.types import is_complex

PAGE = Path(__file__).with_name("numerics.md")
ROWS = [(dtype, "full") for dtype in ("float16", "bfloat16", "float32")] + [("float32", "fast"), ("float64", "full")]
ROWS += [(dtype, precision) for dtype in ("float8_e4m3fn", "float8_e5m2") for precision in ("full", "fast")]
ROWS += [(dtype, "full") for dtype in ("int8", "uint8", "int4", "uint4", "int32", "int64", "complex64", "complex128")]


def cell(arch, dtype, precision):
    square = TensorLayout((8192, 8192))
    tiling = choose_tiling(
        arch, square, square, square, dtype, "int32" if dtype.endswith("int4") else dtype, precision=precision
    )
    if not tiling.instruction.tensor_cores:
        return "scalar"
    family, shape, operand = re.match(
        r"(\w+).*\.(m\d+n\d+k\d+)(?:\.row\.col)?\.\w+\.(\w+)", tiling.instruction.ptx
    ).groups()
    products = 4 if is_complex(tiling.instruction.input_type) else len(tiling.terms)
    return f"{products} x " * (products > 1) + f"{family} {shape} {operand}"


def updated_page():
    lines = [["operands", *map(str, KNOWN_ARCHS)], ["---"] * (1 + len(KNOWN_ARCHS))]
    for dtype, precision in ROWS:
        lines.append(
            [dtype + ", fast" * (precision == "fast"), *(cell(arch, dtype, precision) for arch in KNOWN_ARCHS)]
        )
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return re.sub(r"\| operands \|.*\n(\|.*\n)*", table, PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
