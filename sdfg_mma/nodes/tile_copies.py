"""Tiles that threads copy together, in 16-byte vectors, between global and swizzled shared memory."""

import math

import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import LANE, ROWS
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits, loop, unrolled
from sdfg_mma.nodes.addressing import POSITION, Addressing, MatrixBlock, declare_position
from sdfg_mma.nodes.block import Site, Storage, WaveBlock
from sdfg_mma.product.matrix import Pair

_ROUND = sympy.Symbol("_round", integer=True, nonnegative=True)


@properties.make_properties
class _TileCopy(WaveBlock, MatrixBlock):
    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_matrix", Storage.GPU_Global)
        self.check_window(site, self.tile(site).shape)

    def lower(self, site: Site) -> str:
        memory, shared = Addressing("_matrix", self.matrix(site)), Addressing("_tile", self.tile(site))
        copy = self.copy(site, memory, shared)
        return "\n".join([memory.declare(), shared.declare(), self.declare_extents(memory.matrix), copy])

    def copy(self, site: Site, memory: Addressing, shared: Addressing) -> str:
        raise NotImplementedError


def _axis_and_width(shared: Addressing) -> tuple[int, int]:
    """The contiguous axis, and the elements in a vector."""
    assert shared.tile is not None
    return shared.tile.contiguous_axis, VECTOR_BYTES // shared.tile.element_bytes


def _positions(shared: Addressing, threads: int, width: int) -> tuple[Pair, Pair]:
    """Deals a tile out in pieces `width` long, neighbouring pieces to neighbouring lanes.

    A lane's piece of a round lies at the sum of the two. If rounds take whole lines, the first is the same in all.
    """
    axis, _ = _axis_and_width(shared)
    per_line = int(shared.matrix.shape[axis]) // width
    piece, lines = (threads * _ROUND + LANE, 0) if threads % per_line else (LANE, threads // per_line * _ROUND)
    line, place = piece // per_line, width * (piece % per_line)
    return ((place, line), (0, lines)) if axis == ROWS else ((line, place), (lines, 0))


def _sweep(shared: Addressing, threads: int, width: int, statement: str) -> str:
    (own, shift), pieces = _positions(shared, threads, width), int(math.prod(shared.matrix.shape)) // width
    position = declare_position(own[0] + shift[0], own[1] + shift[1])
    guard = f"if ({threads * _ROUND + LANE} >= {pieces}) break;" if pieces % threads else ""
    return (unrolled if width > 1 else loop)(_ROUND, -(-pieces // threads), guard, position, statement)


@properties.make_properties
class TileLoad(_TileCopy):
    """The whole block starts _tile = _matrix with cp.async; zeros stand in beyond a clipped window.

    The window's lines must be contiguous and start on 16 bytes, which an AlignmentTest tells.
    """

    reads = ("_matrix",)
    writes = ("_tile",)

    asynchronous = properties.Property(dtype=bool, default=True, desc="False for plain loads and stores instead")

    def copy(self, site: Site, memory: Addressing, shared: Addressing) -> str:
        axis, width = _axis_and_width(shared)
        threads = site.block_threads(multiple_of=self.record.threads)
        own, shift = _positions(shared, threads, width)
        target = shared.shared_address_past(own, shift) if self.asynchronous else f"&{shared.element}"
        arguments, start, step = [target, f"&{memory.element}"], "", ""
        if shift != (0, 0) and not any(memory.matrix.folds):
            strides = memory.matrix.strides
            first = " + ".join(
                f"{in_32_bits(at)} * {in_64_bits(stride)}" for at, stride in zip(own, strides, strict=True)
            )
            arguments[1], start = "_from", f"auto *_from = sdfg_mma::advanced(_matrix_corner, {first});"
            step = f"_from = sdfg_mma::advanced(_from, {in_64_bits(shift[1 - axis] / _ROUND * strides[1 - axis])});"
        if any(self.clips):
            present = f"min(max({self.extent(axis)} - {POSITION[axis]}, 0), {width})" if self.clips[axis] else width
            size = f"{memory.matrix.dtype.bytes} * {present}"
            arguments.append(f"{self.inside((1 - axis,))} ? {size} : 0" if self.clips[1 - axis] else size)
        copy = f"sdfg_mma::{'copy_async' if self.asynchronous else 'copy_now'}({', '.join(arguments)});"
        return "\n".join([f"const unsigned {LANE} = threadIdx.x;", start, _sweep(shared, threads, width, copy + step)])


@properties.make_properties
class TileStore(_TileCopy):
    """One wave does _matrix = _tile: in vectors where the window allows, else element by element."""

    reads = ("_tile",)
    writes = ("_matrix",)

    def copy(self, site: Site, memory: Addressing, shared: Addressing) -> str:
        axis, width = _axis_and_width(shared)
        threads = self.record.threads
        in_vectors = [
            *memory.vector_tests(axis, width),
            *([f"{self.extent(axis)} % {width} == 0"] if self.clips[axis] else []),
        ]
        vector = f"reinterpret_cast<uint4 &>({memory.element}) = reinterpret_cast<const uint4 &>({shared.element});"
        return "\n".join(
            [
                self.declare_lane(),
                f"if ({' && '.join(in_vectors)}) {{",
                _sweep(shared, threads, width, self.masked(vector)),
                "} else {",
                "#pragma unroll 2",
                _sweep(shared, threads, 1, self.masked(f"{memory.element} = {shared.element};")),
                "}",
            ]
        )
