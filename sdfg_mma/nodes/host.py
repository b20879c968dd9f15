"""What runs on the host before a launch. It lowers to Python tasklets: DaCe synchronizes after C++ ones."""

from dace import properties

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.arch.instructions import ROLES
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.codegen.guards import guard_code
from sdfg_mma.codegen.printing import in_64_bits
from sdfg_mma.graph.extents import range_length
from sdfg_mma.nodes.addressing import MatrixBlock
from sdfg_mma.nodes.block import Block, Site, Storage
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.related import MOST_MEMBERS, numbered

# For packed operands, slices of K, a reduction in an epilogue, the operands of related products, and residues.
WORKSPACES = (
    *ROLES,
    "parts",
    *(numbered(role, number) for number in range(1, MOST_MEMBERS) for role in "AB"),
    "residues",
)


@properties.make_properties
class HostBlock(Block):
    ordered = False

    def runs_on_host(self, site: Site) -> bool:
        return not site.in_kernel

    def check(self, site: Site) -> None:
        site.require(self.runs_on_host(site), "its scope must be the host; move a graph to the GPU before expanding it")


@properties.make_properties
class VariantChoice(HostBlock):
    """Picks the number of the variant that serves this call, and the slices that K is cut into."""

    ordered = True
    writes = ("_variant", "_parts")

    extents = properties.ShapeProperty(default=(0, 0, 0), desc="M, N and K")
    count = properties.SymbolicProperty(default=1, desc="The products in the batch")
    input_bytes = properties.SymbolicProperty(default=0, desc="The size of A and B")
    groups = properties.SymbolicProperty(default=0, desc="Those that the rows fall into, if they do")
    rule = properties.Property(
        dtype=str, default="", desc="Python that sets the results from these sizes, as _m, _count and so on, and _sms"
    )

    def lower(self, site: Site) -> str:
        sizes = dict(zip("mnk", self.extents, strict=True))
        sizes |= {"count": self.count, "input_bytes": self.input_bytes, "groups": self.groups}
        inputs = [f"_{name} = int64_t(Max({in_64_bits(value)}, int64_t(0)))" for name, value in sizes.items()]
        return "\n".join([*inputs, "_sms = int64_t(sdfg_mma_sm_count())", self.rule])


@properties.make_properties
class _HostMatrixBlock(HostBlock, MatrixBlock):
    reads = ("_matrix",)
    writes = ("_result",)

    contiguous_axis = properties.Property(dtype=int, default=COLUMNS, desc="The axis that should have unit stride")
    outer_axes = properties.ListProperty(element_type=int, default=[], desc="The dimensions that count its matrices")
    line_place = properties.Property(dtype=int, default=0, desc="How many of those lie within a line's stride")

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_matrix", Storage.GPU_Global)

    def matrix(self, site: Site) -> Matrix:
        return Matrix.of(site.sdfg, site.memlet("_matrix"), (*self.axes,) or None, first=True)

    def _describe(self, site: Site) -> str:
        matrix, axis, ranges = self.matrix(site), self.contiguous_axis, site.memlet("_matrix").subset.ndrange()
        sizes = [size for side in (axis, 1 - axis) for size in (matrix.strides[side], matrix.shape[side])]
        sizes += [
            size for outer in self.outer_axes for size in (matrix.desc.strides[outer], range_length(*ranges[outer]))
        ]
        sizes[2 : 4 + 2 * self.line_place] = [*sizes[4 : 4 + 2 * self.line_place], *sizes[2:4]]
        return ", ".join(["_matrix", *map(in_64_bits, [matrix.offset, *sizes])])


@properties.make_properties
class AlignmentTest(_HostMatrixBlock):
    """_result = whether _matrix is not empty, and its lines are contiguous and start on 16 bytes."""

    whole_vectors = properties.Property(dtype=bool, default=False, desc="Whether lines must end on 16 bytes too")
    only_start = properties.Property(dtype=bool, default=False, desc="Whether only the first element's address counts")

    def lower(self, site: Site) -> str:
        matrix, test = self.matrix(site), f"sdfg_mma_aligned({self._describe(site)})"
        if self.only_start:
            test = f"sdfg_mma_aligned(_matrix, {in_64_bits(matrix.offset)}, int64_t(1), int64_t(1))"
        if self.whole_vectors:
            test += f" and {in_64_bits(matrix.shape[self.contiguous_axis])} % {VECTOR_BYTES // matrix.dtype.bytes} == 0"
        return f"_result = {test}"


@properties.make_properties
class TensorMapEncode(_HostMatrixBlock):
    """_result = the tensor map that copies boxes of _matrix to and from one panel of a swizzled tile."""

    box_lines = properties.Property(dtype=int, default=8, desc="Lines in one box")
    swizzle = properties.Property(dtype=int, default=128, desc="The width of a box and of its swizzle, in bytes")
    to_tf32 = properties.Property(dtype=bool, default=False, desc="Whether float32 values are rounded as they load")

    def lower(self, site: Site) -> str:
        needed = self.operand != "Y"  # a kernel has another way to store
        box = f"{self.box_lines}, {self.swizzle}"
        call = f"sdfg_mma_encode_along({1 + self.line_place}, " if self.line_place else "sdfg_mma_encode("
        return f"_result = {call}{needed}, {self.to_tf32}, {box}, {self._describe(site)})"


@properties.make_properties
class SmCount(HostBlock):
    """_result = the number of multiprocessors."""

    ordered = True  # or simplify() would propagate the host's call into the kernel
    writes = ("_result",)

    def lower(self, site: Site) -> str:
        return "_result = sdfg_mma_sm_count()"


@properties.make_properties
class Evaluate(HostBlock):
    """_result = value, computed in 64 bits, which DaCe's own assignments are not."""

    ordered = True  # or simplify() would turn it into one of those
    writes = ("_result",)

    value = properties.SymbolicProperty(default=0, desc="An integer")

    def check(self, site: Site) -> None:
        if not self.runs_on_host(site):
            site.block_threads(multiple_of=1)

    def lower(self, site: Site) -> str:
        value = in_64_bits(self.value)
        if not self.runs_on_host(site):
            return f"_result = {value};"
        fits = guard_code(f"{value} <= {2**31 - 1}", "a product has 2^31 tiles or more; split its batch")
        return f"{fits}\n_result = {value}" if site.desc("_result").dtype.bytes == 4 else f"_result = {value}"


@properties.make_properties
class Workspace(HostBlock):
    """Points _result at the stream's buffer for this operand, which grows on demand."""

    sets_reference = True
    writes = ("_result",)

    bytes = properties.SymbolicProperty(default=0, desc="The least size")
    skipped = properties.SymbolicProperty(default=0, desc="The bytes at its start that something else uses")

    def lower(self, site: Site) -> str:
        sizes = f"{in_64_bits(self.bytes)}, {in_64_bits(self.skipped)}"
        return f"_result = sdfg_mma_workspace({WORKSPACES.index(self.operand)}, {sizes})"


@properties.make_properties
class WorkspaceTest(HostBlock):
    """_result = whether the stream's buffer for this operand could grow to some bytes. For none it is 0."""

    ordered = True
    writes = ("_result",)

    bytes = properties.SymbolicProperty(default=0, desc="The least size")

    def lower(self, site: Site) -> str:
        return f"_result = sdfg_mma_has_workspace({WORKSPACES.index(self.operand)}, {in_64_bits(self.bytes)})"


@properties.make_properties
class FaultFlag(HostBlock):
    """Points _result at the words in which kernels report bad data. Under plain `sdfg.compile()` they trap instead."""

    sets_reference = True
    writes = ("_result",)

    def lower(self, site: Site) -> str:
        return "_result = sdfg_mma_fault_flag()"


@properties.make_properties
class WorkspaceOrMatrix(_HostMatrixBlock, Workspace):
    """With no bytes asked for, _result points at _matrix itself."""

    def lower(self, site: Site) -> str:
        slot, offset = WORKSPACES.index(self.operand), in_64_bits(self.matrix(site).offset)
        return f"_result = sdfg_mma_workspace({slot}, {in_64_bits(self.bytes)}, _matrix, {offset})"
