"""Copying an operand into the form that a staged loop reads."""

import dace
import sympy
from dace import properties
from dace.symbolic import IfExpr

from sdfg_mma.arch.fragment_layout import LANE, ROWS, VALUE
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits, unrolled
from sdfg_mma.nodes.addressing import POSITION, Addressing, declare_position
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.forms import FormedRead
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Matrix

LINES, VECTORS = 64, 16  # of one tile of the packed matrix
_ROUND, _PLANE, _MIRRORS = sympy.symbols("_round _plane _mirrors", integer=True, nonnegative=True)


@properties.make_properties
class TilePack(FormedRead):
    """The whole block does _packed = _matrix, converted, in 16-byte vectors; zeros fill the last of a clipped line.

    Several planes lie along the first dimension of _packed, and add up to the value or to each of its components.
    """

    reads = ("_matrix",)
    writes = ("_packed",)

    planes = properties.Property(dtype=int, default=1, desc="The real terms that each value is split into")
    components = properties.Property(dtype=int, default=1, desc="2 if real and imaginary parts get planes of their own")

    def check(self, site: Site) -> None:
        site.require(LINES * VECTORS % site.block_threads(multiple_of=32) == 0, "its threads must divide its vectors")
        for connector in ("_matrix", "_packed"):
            site.require_storage(connector, Storage.GPU_Global)
            site.require_numbers(connector)
        self.check_window(site, tile_shape(self._packed(site)))

    def lower(self, site: Site) -> str:
        source, packed = self.addressing(site), Addressing("_packed", self._packed(site))
        axis, dtype, threads = packed.matrix.layout.contiguous_axis, packed.matrix.dtype, site.block_threads(32)
        width = VECTOR_BYTES // dtype.bytes
        (line, vector), choice = _line_and_vector(threads * _ROUND + LANE, source.matrix, axis)

        def at(place: sympy.Expr) -> str:
            return declare_position(*((place, line) if axis == ROWS else (line, place)))

        source_type = source.matrix.dtype.ctype
        value = source.element
        if self.clips[axis]:
            value = f"{POSITION[axis]} < {self.extent(axis)} ? {value} : sdfg_mma::convert<{source_type}>(0)"
        plane_start = f"{in_32_bits(_PLANE)} * {in_64_bits(packed.matrix.desc.strides[0])}"
        write_plane = [
            f"sdfg_mma::Vector<{dtype.ctype}, {width}> _vector;",
            self._fill_vector(dtype, width),
            f"sdfg_mma::store(&{packed.element} + {plane_start}, _vector);",
        ]
        copy_vector = [
            f"{source_type} _values[{width}];",
            unrolled(VALUE, width, at(width * vector + VALUE), f"_values[{VALUE}] = {value};"),
            unrolled(_PLANE, self.planes, *write_plane),
        ]
        masked = self.masked("\n".join(["{", *copy_vector, "}"]))
        declarations = [source.declare(), packed.declare(), self.declare_extents(source.matrix), choice]
        rounds = unrolled(_ROUND, LINES * VECTORS // threads, at(width * vector), masked)
        return "\n".join([f"const unsigned {LANE} = threadIdx.x;", *declarations, rounds])

    def _fill_vector(self, dtype: dace.typeclass, width: int) -> str:
        terms = self.planes // self.components

        def value(number: sympy.Expr, ctype: str) -> str:
            own = f"_values[{number}]"
            own = f"sdfg_mma::component({own}, {_PLANE} / {terms})" if self.components > 1 else own
            return f"sdfg_mma::convert<{ctype}>({own})"

        if terms == 1:
            return unrolled(VALUE, width, f"_vector.values[{VALUE}] = {value(VALUE, dtype.ctype)};")
        pair = f"sdfg_mma::planes({value(2 * VALUE, 'float')}, {value(2 * VALUE + 1, 'float')}, {_PLANE} % {terms})"
        return unrolled(VALUE, width // 2, f"sdfg_mma::unpack({pair}, &_vector.values[{2 * VALUE}]);")

    def _packed(self, site: Site) -> Matrix:
        return Matrix.of(site.sdfg, site.memlet("_packed"), first=True)


def _line_and_vector(piece: sympy.Expr, source: Matrix, axis: int) -> tuple[tuple[sympy.Expr, ...], str]:
    """What a thread packs, so that a warp reads along the source's lines; and a declaration that this may need."""
    along = piece // VECTORS, piece % VECTORS
    # A warp reads across 16 lines, and writes a whole sector of each.
    across = piece % 16 + 16 * (piece // 32 % (LINES // 16)), piece // 16 % 2 + 2 * (piece // (2 * LINES))
    usual, other = (along, across) if source.layout.contiguous_axis == axis else (across, along)
    if (triangle := triangle_of(source)) is None or not triangle.mirrored:
        return usual, ""
    either = tuple(IfExpr(sympy.Eq(_MIRRORS, 0), *pair) for pair in zip(usual, other, strict=True))
    return either, f"const bool {_MIRRORS} = _top {'<' if triangle.lower else '>'} _left;"


def tile_shape(packed: Matrix) -> tuple[int, int]:
    length = VECTORS * VECTOR_BYTES // packed.dtype.bytes
    return (length, LINES) if packed.layout.contiguous_axis == ROWS else (LINES, length)
