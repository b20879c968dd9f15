"""A tiling laid over A, B and the result, with the clipped edges and the padded K blocks."""

import dataclasses
import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

import sympy

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.integers import is_whole_number
from sdfg_mma.arch.loops import SYMMETRIC
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.display.arguments import graph_of, picked
from sdfg_mma.display.axes import Axis
from sdfg_mma.display.canvas import FAINT, HEADING_HEIGHT, INK, MARGIN, PAPER, Canvas, Picture, shortened, width_of
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import substitute, symbols_of
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.nodes.headings import LARGEST_EXTENT
from sdfg_mma.passes.replacing import checks_in
from sdfg_mma.planning.tile_space import TileSpace
from sdfg_mma.product.product import Requirement, open_requirements
from sdfg_mma.tables import legible

# Of each matrix: its tiles, and those that the first thread block works on.
_COLOURS = {"A": ("#c9defb", "#6ea8f5"), "B": ("#c5ecd9", "#58c596"), "Y": ("#ddd3fb", "#9678ee")}
_CLIPPED, _PADDING = ("#fff4e0", "#eda23b"), ("#f1f2f5", "#aab1bd")  # ground and hatching
_LONGEST_TILE, _SHORTEST_TILE = 56, 14  # in pixels
_GAP, _NOTES_GAP = 12, 44
_NOTE_LETTERS = 42


def draw_tiling(source: Any, sizes: Mapping[Any, int] | None = None, *, product: int = 0, variant: int = 0) -> Picture:
    """The block tiles and K blocks of one product of an expanded graph.

    sizes: the values of the symbols in its M, N and K.
    product: counts the graph's expanded products.
    variant: counts the tilings among which each call picks.
    """
    sdfg = graph_of(source)
    if not (checks := checks_in(sdfg)):
        raise MmaError(f"{sdfg.name} has no expanded product: draw it after sdfg_mma.optimize, before it is lowered.")
    check = picked("product", product, sorted(checks, key=lambda one: one.serial))
    tiling = picked("variant", variant, check.tilings)
    space = _space(check, tiling, _extents(check, {} if sizes is None else sizes))
    m, n, k = _axes(space)
    title = f"{shortened(check.subject, 60)} on {GpuArch.from_json(check.arch)}"
    canvas = Canvas(title, f"{tiling}; {tiling.instruction}")

    left, top = MARGIN + 18, HEADING_HEIGHT + 20
    right, bottom = left + k.pixels + _GAP, top + k.pixels + _GAP
    _draw_matrix(canvas, "A", left, bottom, m, k)
    _draw_matrix(canvas, "B", right, top, k, n)
    _draw_matrix(canvas, "Y", right, bottom, m, n)
    _draw_waves(canvas, right, bottom, m, n, tiling.warps[::-1] if tiling.swapped else tiling.warps)
    _draw_measure(canvas, "M", m, left - 7, bottom, upright=True)
    _draw_measure(canvas, "N", n, right, top - 7, upright=False)
    _draw_measure(canvas, "K", k, left, bottom - 7, upright=False)
    _draw_notes(canvas, right + n.pixels + _NOTES_GAP, top + 10, (m, n, k), _remarks(check, space, variant))
    return canvas.finish()


def _extents(check: ProductCheck, sizes: Any) -> list[int]:
    if not isinstance(sizes, Mapping):
        raise MmaError(f"sizes is {sizes!r}: pass the symbols' values, as in {{'M': 300}}.")
    values, needed = {str(name): value for name, value in sizes.items()}, symbols_of(check.extents)
    if missing := [name for name in needed if name not in values]:
        example = dict.fromkeys(missing, 300)
        raise MmaError(f"{check.subject} has symbolic sizes: give {', '.join(missing)} a value, as in sizes={example}.")
    for name in needed:
        if not is_whole_number(values[name]):
            raise MmaError(f"The size {name} is {values[name]!r}: pass an integer.")
    known = {name: int(values[name]) for name in needed}
    extents = [int(substitute(extent, known)) for extent in check.extents]
    if not all(0 < extent <= LARGEST_EXTENT for extent in extents):
        raise MmaError(f"{check.subject} has M, N and K of {extents}: pass sizes from 1 to {LARGEST_EXTENT}.")
    sides = [(substitute(need.left, known), substitute(need.right, known), need) for need in check.requirements]
    open_requirements(check.subject, [Requirement(left, right, need.complaint) for left, right, need in sides])
    return extents


def _space(check: ProductCheck, tiling: MmaTiling, extents: list[int]) -> TileSpace:
    """Over the result itself, even if the tiling is swapped."""
    m, n, k = extents
    multiple = 1 if tiling.loop is SYMMETRIC else check.k_block_multiple  # its K blocks are no loop
    space = TileSpace.of((m, n, k), tiling, multiple)
    if tiling.swapped:
        return dataclasses.replace(space, block_shape=space.block_shape[::-1], cluster=space.cluster[::-1])
    return space


def _axes(space: TileSpace) -> list[Axis]:
    """To one scale, but for tiles that would be too thin to see."""
    sizes = (*space.block_shape, space.k_depth)
    counts = (*map(sympy.Mul, space.grid, space.cluster), space.k_blocks)
    return [
        Axis(int(extent), size, int(count), max(_SHORTEST_TILE, _LONGEST_TILE * size / max(sizes)))
        for extent, size, count in zip(space.extents, sizes, counts, strict=True)
    ]


def _draw_matrix(canvas: Canvas, role: str, left: float, top: float, down: Axis, across: Axis) -> None:
    for rows, columns in itertools.product(down.spans, across.spans):
        x, y, inside = left + columns.at, top + rows.at, rows.inside * columns.inside
        kind = "whole" if inside == rows.size * columns.size else "clipped" if inside else "padding"
        held = f"{rows.inside} x {columns.inside} inside" if inside else "all outside"
        tile = canvas.group(kind, f"{role}[{rows}, {columns}]: {held}")
        if kind != "whole":
            ground, lines = _CLIPPED if inside else _PADDING
            canvas.box(x, y, columns.pixels, rows.pixels, tile, fill=ground)
            canvas.hatch(x, y, columns.pixels, rows.pixels, lines, tile)
        if inside:
            is_first = {"A": rows.start, "B": columns.start, "Y": rows.start + columns.start}[role] == 0
            canvas.box(x, y, columns.inside_pixels, rows.inside_pixels, tile, fill=_COLOURS[role][is_first])
        canvas.box(x, y, columns.pixels, rows.pixels, tile, fill="none", stroke=PAPER, stroke_width=1.5)
    for gap, rows in itertools.product(across.gaps, down.spans):
        _draw_dots(canvas, left + gap, top + rows.at + rows.pixels / 2, (4, 0))
    for gap, columns in itertools.product(down.gaps, across.spans):
        _draw_dots(canvas, left + columns.at + columns.pixels / 2, top + gap, (0, 4))
    canvas.box(left, top, across.edge, down.edge, fill="none", stroke=INK, stroke_width=1.2)
    if min(across.edge, down.edge) >= _SHORTEST_TILE:
        canvas.text(left + across.edge / 2, top + down.edge / 2 + 5, role, size=15, anchor="middle", font_weight="bold")


def _draw_dots(canvas: Canvas, x: float, y: float, step: tuple[int, int]) -> None:
    for dot in (-1, 0, 1):
        canvas.box(x + dot * step[0] - 1, y + dot * step[1] - 1, 2, 2, rx=1, fill=FAINT)


def _draw_waves(canvas: Canvas, left: float, top: float, m: Axis, n: Axis, warps: tuple[int, int]) -> None:
    height, width = m.spans[0].pixels, n.spans[0].pixels
    lines = [f"M{left:.5g} {top + height * wave / warps[0]:.5g}h{width:.5g}" for wave in range(1, warps[0])]
    lines += [f"M{left + width * wave / warps[1]:.5g} {top:.5g}v{height:.5g}" for wave in range(1, warps[1])]
    canvas.path("".join(lines), _COLOURS["Y"][0])


def _draw_measure(canvas: Canvas, name: str, axis: Axis, x: float, y: float, *, upright: bool) -> None:
    """A dimension line from (x, y) to the matrix's edge."""
    if upright:
        canvas.path(f"M{x - 3:.5g} {y:.5g}h6m-3 0v{axis.edge:.5g}m-3 0h6", FAINT)
        canvas.text(x - 5, y + axis.edge / 2 + 4, name, anchor="end", fill=FAINT)
    else:
        canvas.path(f"M{x:.5g} {y - 3:.5g}v6m0 -3h{axis.edge:.5g}m0 -3v6", FAINT)
        canvas.text(x + axis.edge / 2, y - 5, name, anchor="middle", fill=FAINT)


def _remarks(check: ProductCheck, space: TileSpace, variant: int) -> list[str]:
    down, across = map(sympy.Mul, space.grid, space.cluster)
    remarks = [f"{down} x {across} block tiles, {space.k_blocks} K block{'s' * (space.k_blocks != 1)}"]
    if check.count != 1:
        remarks.append(f"for each of {shortened(check.count, 20)} products")
    if len(check.tilings) > 1:
        remarks.append(f"variant {variant}; a call picks from 0 to {len(check.tilings) - 1}")
    return remarks + textwrap.wrap(legible(check.remark), _NOTE_LETTERS, max_lines=3, placeholder="…")


def _draw_notes(canvas: Canvas, x: float, y: float, axes: tuple[Axis, Axis, Axis], remarks: list[str]) -> None:
    sums = [f"{name} = {axis.sum}" for name, axis in zip("MNK", axes, strict=True)]
    for line in sums:
        canvas.text(x, y, line, size=12)
        y += 19
    for line in remarks:
        canvas.text(x, y, line, fill=FAINT)
        y += 17
    m, n, k = axes
    keys = [((_COLOURS["Y"][1], ""), "a block's tile,", "cut into its waves")]
    if m.clipped or n.clipped or k.clipped:
        keys.append((_CLIPPED, "clipped:", "loads give 0, stores are masked"))
    if k.padding:
        keys.append((_PADDING, "padding:", f"{k.padding} K block{'s' * (k.padding > 1)} of zeros"))
    if m.padding or n.padding:
        keys.append((_PADDING, "padding:", "tiles that fill up a cluster"))
    for (ground, lines), term, meaning in keys:
        y += 22
        canvas.box(x, y - 11, 14, 14, fill=ground, stroke=lines or ground)
        if lines:
            canvas.hatch(x, y - 11, 14, 14, lines)
        canvas.text(x + 22, y, term)
        canvas.text(x + 22 + width_of(f"{term} "), y, meaning, fill=FAINT)
