"""One of M, N and K, cut into tiles and laid out in pixels. Long runs of equal tiles are left out."""

from dataclasses import dataclass

_LONGEST_RUN = 6
_GAP_PIXELS = 22
_LEAST_PIXELS = 3  # of a tile's part on either side of the edge


@dataclass(frozen=True)
class Span:
    """A tile along one axis."""

    start: int
    inside: int  # elements before the matrix's edge
    size: int
    at: float  # from here on in pixels
    inside_pixels: float
    pixels: float

    def __str__(self) -> str:
        return f"{self.start}:{self.start + self.size}"


class Axis:
    """`gaps` has the middle, in pixels, of each place where tiles are left out."""

    def __init__(self, extent: int, size: int, tiles: int, tile_pixels: float) -> None:
        self.extent, self.size = extent, size
        self.whole, self.clipped = extent // size, int(extent % size > 0)
        self.padding = tiles - self.whole - self.clipped
        self.spans: list[Span] = []
        self.gaps: list[float] = []
        self.pixels = self.edge = 0.0
        shown = [*_ends(0, self.whole), *_ends(self.whole, self.whole + self.clipped)]
        following = 0
        for number in [*shown, *_ends(tiles - self.padding, tiles)]:
            if number != following:
                self.gaps.append(self.pixels + _GAP_PIXELS / 2)
                self.pixels += _GAP_PIXELS
            inside = min(size, max(0, extent - number * size))
            inside_pixels = tile_pixels * inside / size
            if 0 < inside < size:
                inside_pixels = min(max(inside_pixels, _LEAST_PIXELS), tile_pixels - _LEAST_PIXELS)
            self.spans.append(Span(number * size, inside, size, self.pixels, inside_pixels, tile_pixels))
            self.edge = self.pixels + inside_pixels if inside else self.edge
            self.pixels, following = self.pixels + tile_pixels, number + 1

    @property
    def sum(self) -> str:
        """As in "300 = 2 x 128 + 44"."""
        terms = [f"{self.whole} x {self.size}"] * bool(self.whole) + [str(self.extent % self.size)] * self.clipped
        return f"{self.extent} = {' + '.join(terms)}" if self.whole else f"{self.extent} of {self.size}"


def _ends(first: int, stop: int) -> list[int]:
    return list(range(first, stop)) if stop - first <= _LONGEST_RUN else [first, first + 1, first + 2, stop - 1]
