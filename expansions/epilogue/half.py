"""Storing one triangle of the result, and its mirror image if it has one."""

import dataclasses
import math

import dace
import sympy

from sdfg_mma.arch.types import is_complex
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.epilogue.base import Epilogue
from sdfg_mma.expansions.epilogue.finishing import Finisher
from sdfg_mma.expansions.epilogue.stores import DirectStore
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.expansions.tasklets.fragments import run_steps
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.elementwise import Elementwise, Step, position
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.matrix import Mask

_IMAGE_FRAGMENTS = 4  # that are copied at once


def halved(finisher: Finisher, then: Epilogue) -> Epilogue:
    half = finisher.product.half
    return StoreHalf(finisher, half, then) if half else then


class StoreHalf(Epilogue):
    """Each element and its image come from one sum, and each goes through alpha, beta and the tasklets by itself."""

    then: Epilogue

    def __init__(self, finisher: Finisher, half: Triangle, then: Epilogue) -> None:
        self._g, self._finisher, self._half, self.then = finisher.g, finisher, half, then

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        g, lower, (rows, columns) = self._g, self._half.lower, tile.shape
        depth = g.let("below_diagonal", work.row + tile.offset[0] - work.column - tile.offset[1])
        nearest, farthest = (
            (depth - columns + 1, depth + rows - 1) if lower else (1 - rows - depth, columns - 1 - depth)
        )
        with g.branch("in_half", farthest >= 0):
            if self._half.hermitian and is_complex(tile.fragments.dtype):
                with g.branch("diagonal", nearest <= 0):
                    self._make_diagonal_real(tile, work)
            if self._half.mirrored:
                self._store_image(tile, dataclasses.replace(work, mask=Mask(lower, 1)))
            with g.branch("whole", nearest >= 0):
                self.then.store(tile, work)
            with g.otherwise("cut"):
                DirectStore(self._finisher).store(tile, dataclasses.replace(work, mask=Mask(lower, 0)))

    def _store_image(self, tile: WaveTile, work: WorkTile) -> None:
        g, (down, across) = self._g, tile.fragments.grid
        store = DirectStore(dataclasses.replace(self._finisher, product=self._finisher.product.transposed()))
        width = math.gcd(across, _IMAGE_FRAGMENTS)
        with g.unrolled("image_row", down) as i, g.unrolled("image_column", across // width) as j:
            part = tile.part((i, width * j), (1, width))
            image = g.fragments_like("image", part.fragments)
            g.convert("copy_Y", part.fragments, image)
            if self._half.hermitian and is_complex(image.dtype):
                image = self._computed("conjugate", "conj(_from)", WaveTile(image, part.offset), work)
            store.store(WaveTile(image, part.offset), work)

    def _make_diagonal_real(self, tile: WaveTile, work: WorkTile) -> None:
        copy = self._g.fragments_like("unchanged", tile.fragments)
        self._g.convert("copy_Y", tile.fragments, copy)
        code = f"dace.{copy.dtype.to_string()}(_from.real()) if _gap == 0 else _from"
        self._g.convert("copy_Y", self._computed("diagonal", code, WaveTile(copy, tile.offset), work), tile.fragments)

    def _computed(self, label: str, code: str, tile: WaveTile, work: WorkTile) -> Fragments:
        g, product, source = self._g, self._finisher.product, tile.fragments
        gap: dict[str, tuple[dace.typeclass, sympy.Expr]] = {"_gap": (dace.int32, position("row") - position("column"))}
        step = Step(label, f"_to = {code}", {"_from": 0}, {"_to": 1}, symbols=gap)
        program, result = Elementwise((source.dtype,) * 2, (), (step,), ()), g.fragments_like(label, source)
        origin = work.row + tile.offset[0], work.column + tile.offset[1]
        run_steps(g, label, program, {0: source}, {1: result}, origin, (product.m, product.n))
        return result
