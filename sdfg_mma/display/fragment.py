"""Which lane holds which element of a fragment."""

import itertools
from collections import defaultdict

from sdfg_mma.arch.fragment_layout import FragmentLayout
from sdfg_mma.arch.instructions import MmaInstruction, Place
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.display.canvas import FAINT, HEADING_HEIGHT, MARGIN, PAPER, Canvas, Picture, pastel, width_of
from sdfg_mma.errors import MmaError

_PANEL = (16, 16)  # larger fragments are cut into panels of this many rows and columns
_LINE_WIDTH = 800
_CELL_HEIGHT = 20
_ROW_NUMBERS, _COLUMN_NUMBERS, _GAP = 26, 16, 14


def draw_fragment(instruction: MmaInstruction | MmaTiling, operand: str = "Y") -> Picture:
    """Each element of operand "A", "B" or "Y", with the lane that holds it and its place among that lane's values."""
    if isinstance(instruction, MmaTiling):
        instruction = instruction.instruction
    if not isinstance(instruction, MmaInstruction):
        raise MmaError(f"instruction is {instruction!r}: pass one like get_arch('sm_80').instruction('float16').")
    if operand in ("A", "B") and instruction.place(operand) == Place.SHARED_MEMORY:
        raise MmaError(f"{instruction} reads {operand} from shared memory, so no lane holds it: use draw_swizzle.")
    layout = instruction.layout(operand)
    rows, columns = layout.shape
    holders = _holders(layout)
    subtitle = f"{rows} x {columns} {instruction.element_type(operand).to_string()}"
    if operand == "Y" and instruction.accumulator_blocks > 1:
        subtitle += f", repeated {instruction.accumulator_blocks} times along n"
    canvas = Canvas(f"{operand} of {instruction}", f"{subtitle}; a cell shows the lane, then which of its values")

    cell_width = max(width_of(_listed(lanes)) + width_of(value, 8) for lanes, value in holders.values()) + 14
    panel_width = _ROW_NUMBERS + cell_width * min(columns, _PANEL[1]) + _GAP
    panel_height = _COLUMN_NUMBERS + _CELL_HEIGHT * min(rows, _PANEL[0]) + _GAP
    panels_in_line = max(1, int(_LINE_WIDTH // panel_width))
    for number, (down, across) in enumerate(itertools.product(*map(_cut, layout.shape, _PANEL))):
        line, place = divmod(number, panels_in_line)
        left, top = MARGIN + place * panel_width + _ROW_NUMBERS, HEADING_HEIGHT + line * panel_height + _COLUMN_NUMBERS
        for step, column in enumerate(across):
            canvas.text(left + (step + 0.5) * cell_width, top - 5, column, size=9, anchor="middle", fill=FAINT)
        for step, row in enumerate(down):
            canvas.text(left - 6, top + step * _CELL_HEIGHT + 13, row, size=9, anchor="end", fill=FAINT)
        for row, column in itertools.product(down, across):
            lanes, value = holders[row, column]
            x, y = left + (column - across.start) * cell_width, top + (row - down.start) * _CELL_HEIGHT
            tooltip = f"{operand}[{row}, {column}] is value {value} of lane {', '.join(map(str, lanes))}"
            cell = canvas.group("element", tooltip)
            colour = pastel(lanes[0] // 4, 0.92 - 0.05 * (lanes[0] % 4))
            canvas.box(x, y, cell_width, _CELL_HEIGHT, cell, fill=colour, stroke=PAPER)
            split = x + cell_width - 8 - width_of(layout.values - 1, 8)
            canvas.text(split, y + 14, _listed(lanes), cell, anchor="end")
            canvas.text(split + 3, y + 16, value, cell, size=8, fill=FAINT)
    return canvas.finish()


def _holders(layout: FragmentLayout) -> dict[tuple[int, int], tuple[list[int], int]]:
    """For each element its lanes, and the number of the value that it is in them."""
    lanes, values = defaultdict(list), {}
    for lane, value in itertools.product(range(layout.threads), range(layout.values)):
        row, column = map(int, layout.position(lane, value))
        lanes[row, column].append(lane)
        values[row, column] = value
    if values.keys() != set(itertools.product(*map(range, layout.shape))):
        raise MmaError(f"The layout ({layout.row}, {layout.column}) does not cover {layout.shape}: correct the record.")
    return {element: (lanes[element], value) for element, value in values.items()}


def _listed(lanes: list[int]) -> str:
    steps = {second - first for first, second in itertools.pairwise(lanes)}
    if steps == {1}:
        return f"{lanes[0]}-{lanes[-1]}"
    if len(steps) == 1 and len(lanes) > 3:
        return f"{lanes[0]},{lanes[1]}…{lanes[-1]}"
    return ",".join(map(str, lanes))


def _cut(length: int, most: int) -> list[range]:
    return [range(start, min(start + most, length)) for start in range(0, length, most)]
