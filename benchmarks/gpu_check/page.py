"""The tables and the plot of docs/performance.md, from timing results. Losses are shown like wins."""

import math
import re
import statistics
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from benchmarks.gpu_check.targets import GROUPS, Group

Result = dict[str, Any]
_SECTION = re.compile(r"(<!-- results -->\n).*?(<!-- end of results -->)", re.DOTALL)
_COLUMNS = {
    "variant": "name",
    "ours, us": "ours_us",
    "TFLOP/s": "ours_tflops",
    "cuBLAS, us": "cublas_us",
    "over cuBLAS": "speed_over_cublas",
    "over its emulation": "speed_over_emulated",
    "over Triton": "speed_over_triton",
    "over our native kernel": "speed_over_native",
    "spread": "spread",
    "host, us": "host_us",
    "wrong result": "wrong",
}
_YARDSTICKS = {"bandwidth_over_copy": " of a copy's bandwidth", "speed_over_bare": " of the bare product"}
_YARDSTICKS |= {"speed_over_cupy": " of CuPy", "speed_over_dace": " of stock DaCe", "speed_over_torch": " of torch"}
_YARDSTICKS |= {"speed_over_best": " of the better of CuPy and DaCe", "speed_over_float16": " of the float16 product"}
_YARDSTICKS |= {"speed_over_cudnn": " of cuDNN", "speed_over_native": " of our native kernel"}
_PROGRAM_COLUMNS = {
    "program": "name",
    "sizes": "sizes",
    "ours, us": "ours_us",
    "over CuPy": "speed_over_cupy",
    "over stock DaCe": "speed_over_dace",
    "over torch.compile": "speed_over_torch",
    "of a copy's bandwidth": "bandwidth_over_copy",
    "spread": "spread",
    "left out": "left_out",
}
_LABEL_WIDTH, _DOUBLING, _ROW = 290, 110, 15  # pixels


def write_page(results: list[Result], template: Path, folder: Path) -> None:
    """Writes performance.md, which is `template` with a new section of results, and performance.svg."""
    cards = ", ".join(dict.fromkeys(f"{result['card']} at commit {result['commit']}" for result in results))
    products, programs = ([one for one in results if ("sizes" in one) == is_program] for is_program in (False, True))
    parts = [f"Measured on {cards}.", _summary(results)]
    parts += ["![Our speed over cuBLAS's](performance.svg)", _details(products)] if products else []
    parts += [_programs(programs)] if programs else []
    page = _SECTION.sub(lambda found: found[1] + "\n\n".join(parts) + "\n" + found[2], template.read_text())
    (folder / "performance.md").write_text(page)
    if products:
        (folder / "performance.svg").write_text(_plot(products))


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _summary(results: list[Result]) -> str:
    rows = [["shapes", "cases", "geometric mean", "lowest", "target", "met"]]
    for group in GROUPS:
        own = (result for result in results if result["group"] == group.name and group.figure in result)
        if ratios := [result[group.figure] for result in own]:
            mean, lowest = statistics.geometric_mean(ratios), min(ratios)
            met = (
                "" if group.mean is None else "yes" if mean >= group.mean and lowest >= (group.least or 0) else "**no**"
            )
            rows.append([group.name, str(len(ratios)), f"{mean:.3f}", f"{lowest:.3f}", _target(group), met])
    return _table(rows)


def _target(group: Group) -> str:
    text = str(group.mean or "") + (f", none under {group.least}" if group.least else "")
    return text + _YARDSTICKS.get(group.figure, "")


def _shape(result: Result) -> str:
    return " x ".join(map(str, result["shape"]))


def _details(results: list[Result]) -> str:
    rows = [[_shape(result), *(str(result.get(key, "")) for key in _COLUMNS.values())] for result in results]
    return _table([["M x N x K", *_COLUMNS], *rows])


def _programs(results: list[Result]) -> str:
    rows = [[str(result.get(key, "")) for key in _PROGRAM_COLUMNS.values()] for result in results]
    return _table([list(_PROGRAM_COLUMNS), *rows])


def _plot(results: list[Result]) -> str:
    """A bar for each case, on a logarithmic axis that starts from parity."""
    doublings = [math.log2(result["speed_over_cublas"]) for result in results]
    low, high = math.floor(min(-0.5, *doublings)), math.ceil(max(0.5, *doublings))
    parity, bottom = _LABEL_WIDTH - low * _DOUBLING, 40 + _ROW * len(results)
    shapes = ['<rect width="100%" height="100%" fill="white"/>', _text(parity, 14, "our speed over cuBLAS's", "middle")]
    for tick in range(low, high + 1):
        x = parity + tick * _DOUBLING
        shapes += [
            f'<path d="M{x} 36V{bottom}" stroke="{"#ddd" if tick else "#333"}"/>',
            _text(x, 31, f"{2.0**tick:g}", "middle"),
        ]
    for row, (result, length) in enumerate(zip(results, doublings, strict=True)):
        y, end, colour = 40 + _ROW * row, parity + length * _DOUBLING, "#2a78b5" if length >= 0 else "#d9622b"
        shapes += [
            _text(_LABEL_WIDTH - 8, y + 10, f"{result['name']}, {_shape(result)}", "end"),
            f'<path d="M{parity} {y + 6}H{end:.1f}" stroke="{colour}" stroke-width="11"/>',
            _text(max(end, parity) + 4, y + 10, f"{result['speed_over_cublas']:.2f}", "start"),
        ]
    size = f'width="{parity + high * _DOUBLING + 40}" height="{bottom + 6}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
