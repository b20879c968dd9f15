"""Where the lines of a tile lie in the banks of shared memory."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import dace
from dace.symbolic import bitwise_xor
from sympy import Integer

from sdfg_mma.arch.swizzle import TILE_ALIGNMENT, VECTOR_BYTES, WIDEST_SWIZZLE, SwizzledTile
from sdfg_mma.display.arguments import graph_of, picked
from sdfg_mma.display.canvas import FAINT, HEADING_HEIGHT, INK, MARGIN, PAPER, Canvas, Picture, pastel
from sdfg_mma.errors import MmaError
from sdfg_mma.product.matrix import SWIZZLE_KEY, Matrix

_BANK_BYTES = 4
_CELL_WIDTH, _CELL_HEIGHT = 38, 22
_ADDRESSES, _GAP = 30, 22
_SLOTS = WIDEST_SWIZZLE // VECTOR_BYTES  # in one pass over the banks


def draw_swizzle(source: Any, container: str | None = None, *, kernel: int = 0) -> Picture:
    """The start of a swizzled tile of an expanded graph, beside the same tile unswizzled.

    container: its name, such as "a_ring", "b_ring" or "result_staging"; by default the first.
    kernel: counts the kernels that have such a container.
    """
    name, tile = _find(graph_of(source), container, kernel)
    canvas = Canvas(
        f"{name}: {tile.shape[0]} x {tile.shape[1]}, swizzled over {tile.swizzle} bytes",
        f"a cell is {VECTOR_BYTES} bytes and shows row,column of its first element; framed cells are read together",
    )
    _draw_banks(canvas, MARGIN, "plain", tile, tile.linear_offset)
    _draw_banks(canvas, MARGIN + _ADDRESSES + _SLOTS * _CELL_WIDTH + _GAP, "swizzled", tile, tile.offset)
    return canvas.finish()


def _find(sdfg: dace.SDFG, container: str | None, kernel: int) -> tuple[str, SwizzledTile]:
    tiles = [
        (name, tile)
        for _, name, desc in sdfg.arrays_recursive()
        if desc.transient and SWIZZLE_KEY in desc.location
        if (tile := Matrix.whole(name, desc, *[0] * (len(desc.shape) - 2)).swizzled)
    ]
    if not tiles:
        raise MmaError(f"{sdfg.name} has no swizzled tile: expand it with a pipelined or warp_specialized tiling.")
    names = list(dict.fromkeys(name for name, _ in tiles))
    if container is not None and container not in names:
        raise MmaError(f"{sdfg.name} has no swizzled container {container!r}: pass one of {', '.join(names)}.")
    return picked("kernel", kernel, [found for found in tiles if found[0] == (container or names[0])])


def _draw_banks(canvas: Canvas, x: float, kind: str, tile: SwizzledTile, offset_of: Callable[[Any, Any], Any]) -> None:
    """Memory runs left to right over the 32 banks, then on to the next row of cells."""
    left, top, per_cell = x + _ADDRESSES, HEADING_HEIGHT + 34, VECTOR_BYTES // tile.element_bytes
    lines = min(tile.shape[1 - tile.contiguous_axis], TILE_ALIGNMENT // tile.swizzle)
    together = []
    for line, place in itertools.product(range(lines), range(tile.swizzle // VECTOR_BYTES)):
        row, column = (line, place * per_cell) if tile.contiguous_axis else (place * per_cell, line)
        offset = int(offset_of(row, column).replace(bitwise_xor, lambda left, right: Integer(left ^ right)))
        down, across = divmod(offset // VECTOR_BYTES, _SLOTS)
        corner = left + across * _CELL_WIDTH, top + down * _CELL_HEIGHT
        cell = canvas.group(kind, f"[{row}, {column}] lies at byte {offset}")
        canvas.box(*corner, _CELL_WIDTH, _CELL_HEIGHT, cell, fill=pastel(place), stroke=PAPER)
        canvas.text(corner[0] + _CELL_WIDTH / 2, corner[1] + 15, f"{row},{column}", cell, size=10, anchor="middle")
        if line < WIDEST_SWIZZLE // tile.atom and place * VECTOR_BYTES < tile.atom:
            together.append(corner)
    for corner in together:
        canvas.box(*corner, _CELL_WIDTH, _CELL_HEIGHT, fill="none", stroke=INK, stroke_width=1.5, rx=2)

    ways = max(Counter(across for across, _ in together).values())
    verdict = f"{ways}-way bank conflict" if ways > 1 else "no bank conflict"
    canvas.text(left, top - 22, f"{kind}: {verdict}", size=12, font_weight="bold")
    canvas.text(left - 5, top - 5, "bank", size=9, anchor="end", fill=FAINT)
    for slot in range(_SLOTS):
        first, stop = (VECTOR_BYTES * edge // _BANK_BYTES for edge in (slot, slot + 1))
        middle = left + (slot + 0.5) * _CELL_WIDTH
        canvas.text(middle, top - 5, f"{first}-{stop - 1}", size=9, anchor="middle", fill=FAINT)
    for down, start in enumerate(range(0, lines * tile.swizzle, WIDEST_SWIZZLE)):
        canvas.text(left - 5, top + down * _CELL_HEIGHT + 14, f"{start} B", size=9, anchor="end", fill=FAINT)
