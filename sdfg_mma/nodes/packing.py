"""Copying an operand into the form that a tuned loop reads."""

import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import LANE, ROWS, VALUE
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.codegen.printing import narrow, unrolled, wide
from sdfg_mma.nodes.addressing import POSITION, Addressing, MatrixBlock, declare_position
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.product.matrix import Matrix

LINES, VECTORS = 64, 16  # of one tile of the packed matrix
_ROUND, _PLANE = sympy.symbols("_round _plane", integer=True, nonnegative=True)


@properties.make_properties
class TilePack(MatrixBlock):
    """The whole block does _packed = _matrix, converted, in 16-byte vectors; zeros fill the last of a clipped line.

    With several planes, they lie along the first dimension of _packed and add up to the value.
    """

    reads = ("_matrix",)
    writes = ("_packed",)

    planes = properties.Property(dtype=int, default=1, desc="The bfloat16 terms that each value is split into")

    def check(self, site: Site) -> None:
        site.require(LINES * VECTORS % site.block_threads(multiple_of=32) == 0, "its threads must divide its vectors")
        for connector in ("_matrix", "_packed"):
            site.require_storage(connector, Storage.GPU_Global)
            site.require_numbers(connector)
        self.check_window(site, tile_shape(self._packed(site)))

    def lower(self, site: Site) -> str:
        source, packed = Addressing("_matrix", self.matrix(site)), Addressing("_packed", self._packed(site))
        axis, dtype, threads = packed.matrix.layout.contiguous_axis, packed.matrix.dtype, site.block_threads(32)
        width, piece = VECTOR_BYTES // dtype.bytes, threads * _ROUND + LANE
        if source.matrix.layout.contiguous_axis == axis:
            line, vector = piece // VECTORS, piece % VECTORS
        else:  # a warp reads across 16 lines, and writes a whole sector of each
            line, vector = piece % 16 + 16 * (piece // 32 % (LINES // 16)), piece // 16 % 2 + 2 * (piece // (2 * LINES))

        def at(place: sympy.Expr) -> str:
            return declare_position(*((place, line) if axis == ROWS else (line, place)))

        source_type = source.matrix.dtype.ctype
        value = source.element
        if self.clips[axis]:
            value = f"{POSITION[axis]} < {self.extent(axis)} ? {value} : sdfg_mma::convert<{source_type}>(0)"
        fill = unrolled(VALUE, width, f"_vector.values[{VALUE}] = sdfg_mma::convert<{dtype.ctype}>(_values[{VALUE}]);")
        if self.planes > 1:
            pair = ", ".join(f"sdfg_mma::convert<float>(_values[{2 * VALUE + half}])" for half in (0, 1))
            terms = f"sdfg_mma::unpack(sdfg_mma::planes({pair}, {_PLANE}), &_vector.values[{2 * VALUE}]);"
            fill = unrolled(VALUE, width // 2, terms)
        plane_start = f"{narrow(_PLANE)} * {wide(packed.matrix.desc.strides[0])}"
        write_plane = [
            f"sdfg_mma::Vector<{dtype.ctype}, {width}> _vector;",
            fill,
            f"sdfg_mma::store(&{packed.element} + {plane_start}, _vector);",
        ]
        copy_vector = [
            f"{source_type} _values[{width}];",
            unrolled(VALUE, width, at(width * vector + VALUE), f"_values[{VALUE}] = {value};"),
            unrolled(_PLANE, self.planes, *write_plane),
        ]
        masked = self.masked("\n".join(["{", *copy_vector, "}"]))
        declarations = [source.declare(), packed.declare(), self.declare_extents(source.matrix)]
        rounds = unrolled(_ROUND, LINES * VECTORS // threads, at(width * vector), masked)
        return "\n".join([f"const unsigned {LANE} = threadIdx.x;", *declarations, rounds])

    def _packed(self, site: Site) -> Matrix:
        return Matrix.of(site.sdfg, site.memlet("_packed"), first=True)


def tile_shape(packed: Matrix) -> tuple[int, int]:
    length = VECTORS * VECTOR_BYTES // packed.dtype.bytes
    return (length, LINES) if packed.layout.contiguous_axis == ROWS else (LINES, length)
