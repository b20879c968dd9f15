"""An outline of a graph: its maps, loops and branches as frames, and its blocks in the order in which they run."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from sdfg_mma.arch.integers import positive_integer
from sdfg_mma.display.arguments import graph_of
from sdfg_mma.display.canvas import FAINT, HEADING_HEIGHT, INK, MARGIN, RULE, Canvas, Picture, shortened, width_of
from sdfg_mma.display.steps import Step, steps_of

_CHIPS = {
    "mma": "#c4b2f8",
    "move": "#c9defb",
    "arithmetic": "#c5ecd9",
    "ordering": "#fde3b8",
    "setup": "#e4e7ec",
    "jump": "#fbd0d0",
}
_FOLDED = "#ffffff"
_FRAMES = {"kernel": ("#f6f3fe", "#9678ee"), "loop": ("#ffffff", "#6ea8f5")}
_WIDTH, _NARROWEST = 720, 240
_CHIP_HEIGHT, _HEADING, _PADDING, _SPACE = 19, 21, 8, 4
_LONGEST_CHIP = 32
_MOST_STEPS = 600


def draw_outline(source: Any, *, depth: int | None = None) -> Picture:
    """The outline of any graph.

    depth: how many levels of frames are open. By default all are, unless that makes the picture very long.
    """
    sdfg = graph_of(source)
    steps = steps_of(sdfg)
    shown = _fitting(steps) if depth is None else _folded(steps, positive_integer("depth", depth))
    canvas = Canvas(sdfg.name, f"{_counted(steps)}, from left to right, then down")
    bottom = _draw_steps(canvas, shown, MARGIN, HEADING_HEIGHT, _WIDTH, None)
    x, kinds = float(MARGIN), {step.kind for step in _walk(shown)}
    for kind in (kind for kind in _CHIPS if kind in kinds):
        canvas.box(x, bottom + 8, 12, 12, rx=3, fill=_CHIPS[kind])
        canvas.text(x + 17, bottom + 18, kind, size=10, fill=FAINT)
        x += width_of(kind, 10) + 34
    return canvas.finish()


def _walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _walk(step.body or ())


def _counted(steps: Sequence[Step]) -> str:
    count = sum(step.leaves for step in steps)
    return f"{count} step{'s' * (count != 1)}"


def _folded(steps: Sequence[Step], depth: int) -> tuple[Step, ...]:
    return tuple(
        step
        if step.body is None
        else dataclasses.replace(step, body=_folded(step.body, depth - 1))
        if depth
        else Step("folded", f"{shortened(step.label, 44)} ({_counted(step.body)})", step.detail)
        for step in steps
    )


def _fitting(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """As many levels as fit. If not even the outermost does, its start."""
    depth = 0
    while (shown := _folded(steps, depth)) != steps and len(list(_walk(_folded(steps, depth + 1)))) <= _MOST_STEPS:
        depth += 1
    rest = steps[_MOST_STEPS:]
    return (*shown[:_MOST_STEPS], Step("folded", f"and {_counted(rest)}", "the rest")) if rest else shown


def _draw_steps(
    canvas: Canvas, steps: Sequence[Step], left: float, top: float, width: float, parent: Element | None
) -> float:
    """Returns where the next line would start."""
    x, y = left, top
    for step in steps:
        label = step.label if step.kind == "folded" else shortened(step.label, _LONGEST_CHIP)
        needed = width if step.body is not None else width_of(label) + 12
        if x > left and x + needed > left + width:
            x, y = left, y + _CHIP_HEIGHT + _SPACE
        group = canvas.group(step.kind, step.detail, parent)
        if step.body is None:
            style = {"fill": _CHIPS[step.kind]} if step.kind in _CHIPS else {"fill": _FOLDED, "stroke": FAINT}
            canvas.box(x, y, needed, _CHIP_HEIGHT, group, rx=4, **style)
            canvas.text(x + 6, y + 13.5, label, group)
            x += needed + _SPACE
        else:
            y = _draw_frame(canvas, step, left, y, width, group) + _SPACE
    return y + (_CHIP_HEIGHT + _SPACE) * (x > left)


def _draw_frame(canvas: Canvas, step: Step, left: float, top: float, width: float, group: Element) -> float:
    """Returns its lower edge."""
    inner = max(_NARROWEST, width - 2 * _PADDING)
    heading = shortened(step.label, int(inner // width_of("x")))
    colour, weight = (INK, "bold") if step.kind in ("kernel", "graph") else (FAINT, "normal")
    canvas.text(left + _PADDING, top + 14.5, heading, group, fill=colour, font_weight=weight)
    bottom = _draw_steps(canvas, step.body or (), left + _PADDING, top + _HEADING, inner, group) + 1
    ground, edge = _FRAMES.get(step.kind, ("none", RULE))
    canvas.box(left, top, width, bottom - top, group, rx=6, fill=ground, stroke=edge)
    group[1:] = [group[-1], *group[1:-1]]  # its size is known last, but it lies behind the rest
    return bottom
