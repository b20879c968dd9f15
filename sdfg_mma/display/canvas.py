"""A picture, and the few shapes that all of ours are made of."""

import colorsys
import math
import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from sdfg_mma.errors import MmaError
from sdfg_mma.tables import legible

PAPER, INK, FAINT, RULE = "#fcfcfd", "#1f2937", "#5b6472", "#d5d9e0"
MARGIN = 20
HEADING_HEIGHT = 66
_LETTER_WIDTH = 0.61  # of the font's size; only a fixed pitch can be measured without the font
_FONTS = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_LONGEST_TITLE, _LONGEST_SUBTITLE = 90, 130


@dataclass(frozen=True)
class Picture:
    """Shows itself in a notebook."""

    title: str
    svg: str = field(repr=False)

    def _repr_svg_(self) -> str:
        return self.svg

    def save(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != ".svg":
            raise MmaError(f"A picture is SVG and cannot be saved as {path!r}: pass a path that ends in .svg.")
        try:
            Path(path).write_text(self.svg, encoding="utf-8")
        except OSError as error:
            raise MmaError(f"Cannot save {path}: {error.strerror}; choose a folder that you can write to.") from error


class Canvas:
    """Grows with what is drawn on it. It has no ids and no style sheet, which would leak into the page around it."""

    def __init__(self, title: str, subtitle: str) -> None:
        self._title, self._right, self._bottom = legible(title), 0.0, 0.0
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self._add("title", None).text = self._title
        self._paper = self._add("rect", None, x=0.5, y=0.5, rx=10, fill=PAPER, stroke=RULE)
        self.text(MARGIN, 31, shortened(title, _LONGEST_TITLE), size=14, font_weight="bold")
        self.text(MARGIN, 49, shortened(subtitle, _LONGEST_SUBTITLE), fill=FAINT)

    def group(self, kind: str, tooltip: str, parent: ElementTree.Element | None = None) -> ElementTree.Element:
        group = self._add("g", parent, **{"class": kind})
        self._add("title", group).text = legible(tooltip)
        return group

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        parent: ElementTree.Element | None = None,
        **style: object,
    ) -> None:
        self._add("rect", parent, x=x, y=y, width=width, height=height, **style)
        self._reach(x + width, y + height)

    def hatch(
        self, x: float, y: float, width: float, height: float, colour: str, parent: ElementTree.Element | None = None
    ) -> None:
        """The lines of neighbouring boxes meet."""
        pitch, strokes = 6, []
        for diagonal in range(pitch * math.ceil((x + y) / pitch), math.ceil(x + y + width + height), pitch):
            left, right = max(x, diagonal - y - height), min(x + width, diagonal - y)
            strokes.append(f"M{left:.5g} {diagonal - left:.5g}L{right:.5g} {diagonal - right:.5g}")
        self.path("".join(strokes), colour, parent)

    def path(self, outline: str, colour: str, parent: ElementTree.Element | None = None) -> None:
        self._add("path", parent, d=outline, stroke=colour, fill="none")

    def text(
        self,
        x: float,
        y: float,
        words: object,
        parent: ElementTree.Element | None = None,
        *,
        size: int = 11,
        anchor: str = "start",
        fill: str = INK,
        **style: object,
    ) -> None:
        """`y` is the baseline."""
        style |= {"font_size": size, "fill": fill} | ({} if anchor == "start" else {"text_anchor": anchor})
        self._add("text", parent, x=x, y=y, **style).text = legible(words)
        self._reach(x + width_of(words, size) * {"start": 1, "middle": 0.5, "end": 0}[anchor], y)

    def finish(self) -> Picture:
        width, height = math.ceil(self._right + MARGIN), math.ceil(self._bottom + MARGIN)
        self._paper.attrib |= {"width": str(width - 1), "height": str(height - 1)}
        self._root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
        self._root.set("font-family", _FONTS)
        ElementTree.indent(self._root, space="")
        return Picture(self._title, ElementTree.tostring(self._root, encoding="unicode") + "\n")

    def _add(self, tag: str, parent: ElementTree.Element | None, **attributes: object) -> ElementTree.Element:
        spelled = {
            name.replace("_", "-"): f"{round(value, 2):.10g}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._root if parent is None else parent, tag, spelled)

    def _reach(self, x: float, y: float) -> None:
        self._right, self._bottom = max(self._right, x), max(self._bottom, y)


def width_of(words: object, size: int = 11) -> float:
    letters = sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in legible(words))
    return letters * size * _LETTER_WIDTH


def shortened(words: object, letters: int) -> str:
    text = legible(words)
    return text if len(text) <= letters else text[: letters - 1] + "…"


def pastel(eighth: int, lightness: float = 0.84) -> str:
    """One of eight hues, of which neighbours are far apart."""
    channels = colorsys.hls_to_rgb((0.6 + 3 * eighth / 8) % 1, lightness, 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
