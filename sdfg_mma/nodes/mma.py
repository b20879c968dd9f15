"""The multiply-add instruction itself."""

import dace
import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.types import is_integer
from sdfg_mma.codegen.internals import DYNAMIC_SHARED_MEMORY
from sdfg_mma.codegen.printing import inline_ptx, narrow, placeholders, unrolled
from sdfg_mma.nodes.addressing import Addressing
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.fragments import FragmentBlock
from sdfg_mma.product.matrix import Matrix

_DOWN, _ACROSS = sympy.symbols("_down _across", integer=True, nonnegative=True)
_K_AXES = {f"_{role.lower()}": axis for role, axis in K_AXES.items()}
_CONSTRAINTS = {dace.float32: "f", dace.float64: "d", dace.int32: "r"}


@properties.make_properties
class FragmentMma(FragmentBlock):
    """_result = _accumulators + _a @ _b over a wave tile, one instruction deep in K.

    For wgmma, _a and _b are windows of swizzled shared tiles, and the result is ready only after an AsyncWait.
    """

    reads = ("_a", "_b", "_accumulators")
    writes = ("_result",)

    k_block = properties.SymbolicProperty(
        default=None, allow_none=True, desc="The variable of the loop that adds up these products, one after the other"
    )
    continues = properties.SymbolicProperty(default=1, desc="Where this is 0, wgmma ignores _accumulators")

    def role_at(self, connector: str) -> str | None:
        if connector in _K_AXES:
            return None if self.record.reads_shared_memory else connector[-1].upper()
        return "Y"

    def has_side_effects(self, sdfg: object) -> bool:
        return self.record.reads_shared_memory

    def check(self, site: Site) -> None:
        super().check(site)
        record, result = self.record, self.fragments(site, "_result")
        m, n = record.y.repeated(*result.grid).shape
        site.require(
            n % record.n == 0, f"its accumulators' shape has {n} columns; {record} needs multiples of {record.n}"
        )
        site.require(self.fragments(site, "_accumulators").grid == result.grid, "its accumulators differ in shape")
        for connector, wanted in (("_a", (m, record.k)), ("_b", (record.k, n))):
            if role := self.role_at(connector):
                shape = record.layout(role).repeated(*self.fragments(site, connector).grid).shape
            else:
                shape = self._shared_operand(site, connector).shape
            site.require(shape == wanted, f"{connector} has shape {shape}; the accumulators need {wanted}")
        site.require(record.reads_shared_memory or self.continues == 1, "only wgmma can ignore its accumulators")
        if record.reads_shared_memory:
            in_place = site.memlet("_accumulators").data == result.name
            in_place = in_place and self.fragments(site, "_accumulators").start == result.start
            site.require(in_place, "wgmma accumulates in place; connect the same fragments on both sides")

    def lower(self, site: Site) -> str:
        down, across = self.fragments(site, "_result").grid
        one = self._wgmma if self.record.reads_shared_memory else self._mma if self.record.tensor_cores else self._plain
        return unrolled(_DOWN, down, unrolled(_ACROSS, across // self.record.accumulator_blocks, one(site)))

    def _values(self, site: Site, connector: str) -> list[str]:
        """Those that one instruction works on."""
        blocks = self.record.accumulator_blocks
        corner = {"_a": (_DOWN, 0), "_b": (0, _ACROSS)}.get(connector, (_DOWN, blocks * _ACROSS))
        fragments = self.fragments(site, connector).part(corner, (1, 1 if connector in _K_AXES else blocks))
        return [fragments.element(connector, value) for value in range(fragments.values)]

    def _registers(self, site: Site, connector: str, access: str = "") -> list[str]:
        """The same as operands of an asm statement."""
        values, dtype = self._values(site, connector), site.desc(connector).dtype
        if connector in _K_AXES and dtype.bytes <= REGISTER_BYTES:
            return [f'"r"(sdfg_mma::pack(&{value}))' for value in values[:: REGISTER_BYTES // dtype.bytes]]
        return [f'"{access}{_CONSTRAINTS[dtype]}"({value})' for value in values]

    def _plain(self, site: Site) -> str:
        """Every thread holds the factors of its own sums."""
        a, b = (
            {self.record.layout(role).position(0, i): value for i, value in enumerate(self._values(site, connector))}
            for role, connector in (("A", "_a"), ("B", "_b"))
        )
        statements = []
        for i, (result, total) in enumerate(
            zip(*(self._values(site, c) for c in ("_result", "_accumulators")), strict=True)
        ):
            row, column = self.record.y.position(0, i)
            for k in (k for own_row, k in a if own_row == row):
                total = f"sdfg_mma::multiply_add({a[row, k]}, {b[k, column]}, {total})"
            statements.append(f"{result} = {total};")
        return "\n".join(statements)

    def _mma(self, site: Site) -> str:
        vectors = [self._registers(site, "_result", "="), *(self._registers(site, name) for name in self.reads)]
        text = ", ".join(placeholders(sum(map(len, vectors[:i])), len(vector)) for i, vector in enumerate(vectors))
        inputs = [operand for vector in vectors[1:] for operand in vector]
        return inline_ptx(f"{self.record.ptx} {text};", vectors[0], inputs, ordered=False)

    def _wgmma(self, site: Site) -> str:
        record, declarations, descriptors, transposes = self.record, [], [], []
        for connector, corner in (("_a", (record.m * _DOWN, 0)), ("_b", (0, record.n * _ACROSS))):
            memory = Addressing(connector, self._shared_operand(site, connector))
            assert memory.tile is not None
            bits, offset = memory.tile.descriptor_bits(_K_AXES[connector]), memory.unswizzled_vectors(*corner)
            declarations.append(memory.declare())
            origin = DYNAMIC_SHARED_MEMORY if getattr(memory.matrix.desc.storage, "dynamic", False) else connector
            descriptors.append(f'"l"(sdfg_mma::descriptor({bits:#x}ull, {origin}, {connector}, {offset}))')
            transposes.append(int(memory.tile.contiguous_axis != _K_AXES[connector]))
        outputs = self._registers(site, "_result", "+")
        count = len(outputs)
        options = [] if is_integer(record.input_type) else [1, 1, *([] if record.needs_k_major else transposes)]
        operands = ", ".join([placeholders(0, count), f"%{count}", f"%{count + 1}", "continues", *map(str, options)])
        text = f"{{ .reg .pred continues; setp.ne.b32 continues, %{count + 2}, 0; {record.ptx} {operands}; }}"
        inputs = [*descriptors, f'"r"(int{narrow(self.continues)})']
        return "\n".join([*declarations, inline_ptx(text, outputs, inputs, ordered=True)])

    def _shared_operand(self, site: Site, connector: str) -> Matrix:
        site.require_storage(connector, Storage.GPU_Shared)
        site.require_type(connector, self.record.element_type(connector[-1].upper()))
        matrix = Matrix.of(site.sdfg, site.memlet(connector))
        site.require(matrix.swizzled is not None, f"the layout of {matrix.name} must be swizzled for {self.record}")
        k_major = matrix.layout.contiguous_axis == _K_AXES[connector]
        site.require(
            k_major or not self.record.needs_k_major, f"the layout of {matrix.name} must be contiguous along K"
        )
        return matrix
