"""Redraws float64.svg from calls on the emulator."""

import math
from fractions import Fraction
from pathlib import Path

import dace
import numpy as np

import sdfg_mma
from sdfg_mma.display.canvas import FAINT, HEADING_HEIGHT, RULE, Canvas

SIGMAS = 0, 0.5, 1, 1.5, 2, 3, 4, 6
COLOURS = {"native": "#d9822b", "int8": "#6b46d6"}
LEFT, STEP, OCTAVE, TOP_OCTAVE, OCTAVES = 70, 80, 24, 5, 11


@dace.program
def product(A: dace.float64[6, 1024], B: dace.float64[1024, 7]):
    return A @ B


def largest_error(run, sigma):
    """In units of u |A||B|. Also whether the native kernel has run."""
    rng, exactly = np.random.default_rng(0), np.vectorize(Fraction, otypes=[object])
    a, b = (rng.uniform(-1, 1, shape) * np.exp(sigma * rng.standard_normal(shape)) for shape in ((6, 1024), (1024, 7)))
    errors = abs(exactly(run(a, b)) - exactly(a) @ exactly(b)).astype(float)
    is_native = any(name.startswith("mma.sync") and "f64" in name for name in run.counters.instructions)
    return (errors / (abs(a) @ abs(b))).max() * 2**53, is_native


def height_of(error):
    return HEADING_HEIGHT + 10 + OCTAVE * (TOP_OCTAVE - math.log2(error))


canvas = Canvas(
    "The largest error, in units of u |A||B|",
    "The bound is 1024. A hollow mark: the guard has sent the cell to the native kernel",
)
for octave in range(TOP_OCTAVE, TOP_OCTAVE - OCTAVES, -2):
    canvas.path(f"M{LEFT} {height_of(2**octave)}h{STEP * max(SIGMAS)}", RULE)
    canvas.text(20, height_of(2**octave) + 4, str(Fraction(2) ** octave), size=10, fill=FAINT)
for sigma in range(max(SIGMAS) + 1):
    canvas.text(LEFT + STEP * sigma - 20, height_of(2 ** (TOP_OCTAVE - OCTAVES)), f"sigma {sigma}", size=10, fill=FAINT)
for place, (method, colour) in enumerate(COLOURS.items()):
    run = sdfg_mma.compile(product, "sm_90", "emulator", float64_method=method)
    found = [largest_error(run, sigma) for sigma in SIGMAS]
    print(method, found)
    points = [(LEFT + STEP * sigma, height_of(error)) for sigma, (error, _) in zip(SIGMAS, found, strict=True)]
    canvas.path("M" + "L".join(f"{x:.0f} {y:.0f}" for x, y in points), colour)
    for (x, y), (_, is_native) in zip(points, found, strict=True):
        canvas.box(x - 3, y - 3, 6, 6, fill="#ffffff" if is_native and method == "int8" else colour, stroke=colour)
    canvas.text(LEFT + STEP * max(SIGMAS) + 16, HEADING_HEIGHT + 20 + 16 * place, method, size=11, fill=colour)
canvas.finish().save(Path(__file__).with_suffix(".svg"))
