"""Pictures of fragments, tilings, swizzles, graphs and whole programs, as SVG that needs nothing but itself."""

from sdfg_mma.display.canvas import Picture
from sdfg_mma.display.fragment import draw_fragment
from sdfg_mma.display.outline import draw_outline
from sdfg_mma.display.program import draw_program
from sdfg_mma.display.swizzle import draw_swizzle
from sdfg_mma.display.tiling import draw_tiling

__all__ = ["Picture", "draw_fragment", "draw_outline", "draw_program", "draw_swizzle", "draw_tiling"]
