"""A whole program as a table of its launches and the arrays that each touches."""

from typing import Any

from sdfg_mma.display.canvas import (
    FAINT,
    HEADING_HEIGHT,
    INK,
    MARGIN,
    PAPER,
    RULE,
    Canvas,
    Picture,
    pastel,
    shortened,
    width_of,
)
from sdfg_mma.errors import MmaError
from sdfg_mma.passes.account import Launch, Temporary
from sdfg_mma.passes.report import Report, counted
from sdfg_mma.runtime.program import CompiledProgram

_ROW, _MARK, _GAP = 24, 10, 14
_LONGEST_STEP, _LONGEST_NAME = 52, 14
_MOST_LAUNCHES, _MOST_ARRAYS = 80, 24
_HUES = {"product": 0, "map": 1, "reduction": 5, "DaCe": 3, "library": 6, "copy": 2}
_WAIT = "#b42318"


def draw_program(source: Any) -> Picture:
    """Takes a report, or what `compile` returns. A temporary's bar is its lifetime; bars of one colour share memory."""
    report = source.report if isinstance(source, CompiledProgram) else source
    if not isinstance(report, Report):
        raise MmaError(
            f"There is no such picture of a {type(source).__name__}: pass a report or what sdfg_mma.compile returns."
        )
    launches, temporaries = report.launches[:_MOST_LAUNCHES], {one.name: one for one in report.temporaries}
    arrays = list(dict.fromkeys(name for launch in launches for name in (*launch.reads, *launch.writes)))
    counts = f"launches: {len(report.launches)}, temporaries: {len(temporaries)}, waits: {len(report.waits)}"
    is_cut = len(launches) < len(report.launches) or len(arrays) > _MOST_ARRAYS
    canvas = Canvas(
        f"Program ({counts})", "a hollow mark reads and a solid one writes" + "; only the first are drawn" * is_cut
    )

    top, labels = HEADING_HEIGHT + _ROW, [_label(launch) for launch in launches]
    width = max(map(width_of, labels), default=0) + 2 * _GAP
    for row, (launch, label) in enumerate(zip(launches, labels, strict=True)):
        group = canvas.group("launch", "; ".join(filter(None, [", ".join(launch.kernels), launch.reason])) or label)
        canvas.box(MARGIN, top + row * _ROW, width, _ROW - 4, group, rx=4, fill=pastel(_HUES[launch.kind]))
        canvas.text(MARGIN + _GAP / 2, top + row * _ROW + 14, label, group)
    left = MARGIN + width + _GAP
    for name in arrays[:_MOST_ARRAYS]:
        left += _draw_array(canvas, left, top, name, temporaries.get(name), launches) + _GAP
    for wait in (wait for wait in report.waits if wait.after <= len(launches)):
        y, group = top + wait.after * _ROW - 2, canvas.group("wait", wait.reason)
        canvas.path(f"M{MARGIN} {y}H{left:.5g}", _WAIT, group)
        canvas.text(left + 4, y + 4, "the host waits", group, fill=_WAIT)
    return canvas.finish()


def _label(launch: Launch) -> str:
    loops = "".join(f"for {variable}: " for variable in launch.loops)
    return shortened(f"{loops}{launch.kind} {counted(launch.fused) or launch.name}", _LONGEST_STEP)


def _draw_array(
    canvas: Canvas, left: float, top: float, name: str, temporary: Temporary | None, launches: tuple[Launch, ...]
) -> float:
    """Returns the width of its column."""
    heading = shortened(name, _LONGEST_NAME)
    width = max(width_of(heading), 2 * _MARK)
    middle, rows = left + width / 2, [row for row, one in enumerate(launches) if name in (*one.reads, *one.writes)]
    group = canvas.group("array", f"{name}: {temporary.bytes} bytes" if temporary else f"{name}, an argument")
    canvas.text(middle, top - 10, heading, group, anchor="middle", fill=FAINT if temporary else INK)
    if temporary:
        colour, height = (
            RULE if temporary.slot is None else pastel(temporary.slot, 0.75),
            (rows[-1] - rows[0] + 1) * _ROW,
        )
        canvas.box(middle - _MARK, top + rows[0] * _ROW, 2 * _MARK, height - 4, group, rx=4, fill=colour)
    else:
        canvas.path(f"M{middle:.5g} {top}V{top + len(launches) * _ROW - 4}", RULE, group)
    for row in rows:
        fill = INK if name in launches[row].writes else PAPER
        canvas.box(middle - _MARK / 2, top + row * _ROW + 5, _MARK, _MARK, group, rx=_MARK / 2, fill=fill, stroke=INK)
    return width
