"""The error of residues beside the native kernels', from calls on the emulator."""

import math
from fractions import Fraction

import dace
import numpy as np

import sdfg_mma
from sdfg_mma.display.canvas import FAINT, HEADING_HEIGHT, RULE, Canvas

SIGMAS = 0, 0.5, 1, 1.5, 2, 3, 4
COLOURS = {"native": "#d9822b", "int8": "#6b46d6"}
LEFT, WIDTH, STEP, OCTAVE, TOP_OCTAVE, OCTAVES = 70, 330, 70, 24, 5, 11


def compiled(dtype, method):
    @dace.program
    def product(A: dtype[6, 1024], B: dtype[1024, 7]):
        return A @ B

    return sdfg_mma.compile(product, "sm_90", "emulator", float32_method=method, float64_method=method)


def largest_error(run, dtype, sigma):
    """In units of u |A||B|. Also whether the native kernel has run."""
    rng, exactly = np.random.default_rng(0), np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    drawn = (rng.uniform(-1, 1, shape) * np.exp(sigma * rng.standard_normal(shape)) for shape in ((6, 1024), (1024, 7)))
    a, b = (one.astype(dtype.type) for one in drawn)
    errors = abs(exactly(run(a, b)) - exactly(a) @ exactly(b)).astype(float)
    is_native = any("mma" in name and name.endswith(("f64", "f32", "bf16")) for name in run.counters.instructions)
    return (errors / (abs(a).astype(float) @ abs(b))).max() * 2 / float(np.finfo(dtype.type).eps), is_native


def height_of(error):
    return HEADING_HEIGHT + 30 + OCTAVE * (TOP_OCTAVE - math.log2(error))


def draw_type(canvas, dtype, left):
    canvas.text(left, HEADING_HEIGHT + 14, dtype.to_string(), size=11)
    for octave in range(TOP_OCTAVE, TOP_OCTAVE - OCTAVES, -2):
        canvas.path(f"M{left} {height_of(2**octave)}h{STEP * max(SIGMAS)}", RULE)
    for sigma in range(max(SIGMAS) + 1):
        bottom = height_of(2 ** (TOP_OCTAVE - OCTAVES))
        canvas.text(left + STEP * sigma - 20, bottom, f"sigma {sigma}", size=10, fill=FAINT)
    for method, colour in COLOURS.items():
        run = compiled(dtype, method)
        found = [largest_error(run, dtype, sigma) for sigma in SIGMAS]
        points = [(left + STEP * x, round(height_of(y))) for x, (y, _) in zip(SIGMAS, found, strict=True)]
        canvas.path("M" + "L".join(f"{x:.0f} {y}" for x, y in points), colour)
        for (x, y), (_, is_native) in zip(points, found, strict=True):
            canvas.box(x - 3, y - 3, 6, 6, fill="#ffffff" if is_native and method == "int8" else colour, stroke=colour)


def draw_errors():
    canvas = Canvas(
        "The largest error, in units of u |A||B|",
        "The bound is 1024. A hollow mark: the guard has sent the cell to the native kernel",
    )
    for octave in range(TOP_OCTAVE, TOP_OCTAVE - OCTAVES, -2):
        canvas.text(20, height_of(2**octave) + 4, str(Fraction(2) ** octave), size=10, fill=FAINT)
    for place, dtype in enumerate((dace.float64, dace.float32)):
        draw_type(canvas, dtype, LEFT + WIDTH * place)
    for place, (method, colour) in enumerate(COLOURS.items()):
        canvas.text(LEFT + 2 * WIDTH - 30, HEADING_HEIGHT + 40 + 16 * place, method, size=11, fill=colour)
    return canvas.finish()
