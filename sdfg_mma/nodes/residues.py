"""The blocks at the two ends of a product by residues, and the one that says which cells it may compute."""

import dace
import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import COLUMNS, LANE, VALUE
from sdfg_mma.arch.instructions import WARP
from sdfg_mma.arch.residues import ResidueSystem, residue_system
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.arch.types import as_dtype, is_complex
from sdfg_mma.codegen.environments import MmaTwoResident
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits, unrolled
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes.addressing import COLUMN, ROW, Addressing, MatrixBlock, declare_position
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.fragments import FragmentBlock
from sdfg_mma.product.matrix import Matrix

SPLIT_THREADS = 256
_THREAD_BYTES = 64  # of the values that a thread splits; with more, an SM has registers for one block only
_PAIR = sympy.Symbol("_pair", integer=True, nonnegative=True)


def split_shape(lines: Matrix, sums: dace.typeclass) -> tuple[int, int]:
    """Of a block's tile. Neighbouring threads read neighbours in memory, and write whole sectors."""
    depth = 128 if lines.layout.contiguous_axis == COLUMNS else 32
    return SPLIT_THREADS * _THREAD_BYTES // sums.bytes // depth, depth


def _first(site: Site, connector: str) -> str:
    """A pointer to the first element of a memlet."""
    along = zip(site.memlet(connector).subset.min_element(), site.desc(connector).strides, strict=True)
    return f"({connector} + {in_64_bits(sympy.Add(*(exact(at) * exact(stride) for at, stride in along)))})"


@properties.make_properties
class ResidueSplit(MatrixBlock):
    """The whole block scales each row of _matrix by its element of _scales, rounds it to integers, and writes _planes.

    The last plane has lower bounds on their sizes. Where _planes reaches beyond _matrix, it gets zeros.
    """

    reads = ("_matrix", "_scales")
    writes = ("_planes",)
    launch_needs = (MmaTwoResident,)  # or ptxas works out many planes ahead of their stores

    sums = properties.Property(dtype=str, default="float64", desc="The type of the product's sums")
    conjugated = properties.Property(dtype=bool, default=False, desc="Whether the values are conjugated first")
    unit_bits = properties.SymbolicProperty(default=0, desc="Sizes count in this power of two")

    def check(self, site: Site) -> None:
        site.require(site.block_threads(WARP) == SPLIT_THREADS, f"its block must have {SPLIT_THREADS} threads")
        for connector in (*self.reads, *self.writes):
            site.require_storage(connector, Storage.GPU_Global)
        self.check_window(site, split_shape(self.matrix(site), as_dtype(self.sums)))

    def lower(self, site: Site) -> str:
        source, system = self.addressing(site), residue_system(as_dtype(self.sums))
        planes = Addressing("_planes", Matrix.of(site.sdfg, site.memlet("_planes"), first=True))
        run = _THREAD_BYTES // system.dtype.bytes
        lanes = split_shape(source.matrix, system.dtype)[1] // run
        row, column = LANE // lanes, run * (LANE % lanes)
        zero, has_two = f"sdfg_mma::zero<{source.matrix.dtype.ctype}>()", is_complex(source.matrix.dtype)
        imaginary = f"{'-' * self.conjugated}sdfg_mma::component(_element, 1)"
        read = [
            declare_position(row, column + VALUE),
            f"const auto _element = {self.inside()} ? {source.element} : {zero};",
            f"_real[{VALUE}] = sdfg_mma::nearest_integer(sdfg_mma::component(_element, 0) * _scale);",
            f"_imaginary[{VALUE}] = {f'sdfg_mma::nearest_integer({imaginary} * _scale)' if has_two else 0};",
        ]
        parts = f"_real[{VALUE}], _imaginary[{VALUE}]"
        values = [f"sdfg_mma::residue<{modulus}, {root}>({parts})" for modulus, root in system.planes]
        values.append(f"sdfg_mma::magnitude_below({parts}, _per_unit)")
        stride, (rows, columns) = in_64_bits(planes.matrix.desc.strides[0]), map(in_32_bits, planes.matrix.shape)
        return "\n".join(
            [
                f"const unsigned {LANE} = threadIdx.x;",
                source.declare(),
                planes.declare(),
                self.declare_extents(source.matrix),
                declare_position(row, column),
                f"if ({ROW} < {rows} && {COLUMN} < {columns}) {{",
                f"const auto _scale = {ROW} < {self.extent(0)} ? {_first(site, '_scales')}[{ROW}] : 1;",
                f"const float _per_unit = ldexpf(1 - 0x1p-20f, -int{in_32_bits(self.unit_bits)});",
                f"int{8 * system.real_type.bytes}_t _real[{run}], _imaginary[{run}];",
                unrolled(VALUE, run, *read),
                f"auto *_first = reinterpret_cast<int8_t *>(&{planes.element});",
                f"sdfg_mma::Vector<int8_t, {run}> _vector;",
                *(
                    unrolled(VALUE, run, f"_vector.values[{VALUE}] = {value};")
                    + f"\nsdfg_mma::store(_first + {number} * {stride}, _vector);"
                    for number, value in enumerate(values)
                ),
                "}",
            ]
        )


@properties.make_properties
class ResidueJoin(FragmentBlock, MatrixBlock):
    """_fragments = the integers that have the residues in _matrix, over the scales of their rows and their columns.

    The first dimension of _matrix counts the planes. Its lines hold whole pairs.
    """

    reads = ("_matrix", "_row_scales", "_column_scales")
    writes = ("_fragments",)
    ordered = True

    def role_at(self, connector: str) -> str | None:
        return "Y" if connector == "_fragments" else None

    def matrix(self, site: Site) -> Matrix:
        return Matrix.of(site.sdfg, site.memlet("_matrix"), first=True)

    def check(self, site: Site) -> None:
        super().check(site)
        site.require(self.record.y.run_length(COLUMNS) == 2, "its fragments must hold pairs along the rows")
        self.check_window(site, self.fragments(site, "_fragments").shape)

    def lower(self, site: Site) -> str:
        fragments, memory = self.fragments(site, "_fragments"), self.addressing(site)
        system, stride = residue_system(fragments.dtype), in_64_bits(memory.matrix.desc.strides[0])
        weights = [system.weights(component) for component in range(1 + system.is_complex)]
        add_planes = []
        for number in range(len(system.planes)):
            add_planes.append(f"_both = sdfg_mma::load<2>(&{memory.element} + {number} * {stride});")
            add_planes += [
                f"_sums[{side}][{part}].add(_both.values[{side}], {_weight(own[number], system)});"
                for side in (0, 1)
                for part, own in enumerate(weights)
            ]
        scales = (
            f"{_first(site, '_row_scales')}[{ROW}]",
            f"{_first(site, '_column_scales')}[min({COLUMN} + int({VALUE}), {self.extent(1)} - 1)]",
        )
        unscale = "".join(f" * sdfg_mma::inverse_of_power({one})" for one in scales)  # their product might underflow
        minus_product = _weight(-system.product, system)
        parts = (f"_sums[{VALUE}][{part}].nearest_to_zero({minus_product}){unscale}" for part in range(len(weights)))
        target = fragments.element("_fragments", 2 * _PAIR + VALUE)
        inside = [
            f"sdfg_mma::Remainder<{system.limbs}> _sums[2][{len(weights)}] = {{}};",
            f"sdfg_mma::Vector<{memory.matrix.dtype.ctype}, 2> _both;",
            *add_planes,
            unrolled(VALUE, 2, f"{target} = {fragments.dtype.ctype}({', '.join(parts)});"),
        ]
        pair = [
            declare_position(*self.layout(fragments).position(LANE, 2 * _PAIR)),
            unrolled(VALUE, 2, f"{target} = 0;"),
            self.masked("\n".join(["{", *inside, "}"])),
        ]
        declarations = [self.declare_lane(), memory.declare(), self.declare_extents(memory.matrix)]
        return "\n".join([*declarations, unrolled(_PAIR, fragments.values // 2, *pair)])


def _weight(weight: int, system: ResidueSystem) -> str:
    limbs = ", ".join(f"{weight >> 32 * limb & 0xFFFFFFFF:#x}u" for limb in range(system.limbs))
    return f"{{{{{limbs}}}, {(max(0, weight) << 32) // system.product:#x}u}}"


@properties.make_properties
class AnyByte(MatrixBlock):
    """A warp sets _flag to whether any byte of _matrix is not 0. Lines start on 16 bytes, and have 256 at most."""

    reads = ("_matrix",)
    writes = ("_flag",)

    def lower(self, site: Site) -> str:
        memory, lanes = self.addressing(site), WARP // 2
        width = f"{self.extent(1)} - {COLUMN}"
        return "\n".join(
            [
                memory.declare(),
                self.declare_extents(memory.matrix),
                f"const int {LANE} = threadIdx.x % {WARP}, {COLUMN} = {LANE} % {lanes} * {VECTOR_BYTES};",
                "unsigned _any = 0;",
                "#pragma unroll 8",
                f"for (int {ROW} = {LANE} / {lanes}; {ROW} < {self.extent(0)}; {ROW} += 2)",
                f"_any |= sdfg_mma::any_byte(&{memory.element}, {width});",
                "_any = __any_sync(0xffffffff, _any);",
                f"if ({LANE} == 0) *{_first(site, '_flag')} = _any;",
            ]
        )
