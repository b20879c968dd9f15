"""The multiply-add instruction itself."""

import dace
import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import LANE, REGISTER_BYTES
from sdfg_mma.arch.instructions import K_AXES, Place
from sdfg_mma.arch.terms import terms_of
from sdfg_mma.arch.types import is_complex, is_integer
from sdfg_mma.codegen.printing import in_32_bits, inline_ptx, placeholders, unrolled
from sdfg_mma.nodes.addressing import Addressing
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.fragments import FragmentBlock
from sdfg_mma.product.matrix import Matrix

_DOWN, _ACROSS = sympy.symbols("_down _across", integer=True, nonnegative=True)
_K_AXES = {f"_{role.lower()}": axis for role, axis in K_AXES.items()}
_CONSTRAINTS = {dace.float32: "f", dace.float64: "d", dace.int32: "r"}
_SIGN_BITS = {dace.bfloat16: 0x80008000, dace.float32: 0x80000000}  # in a register


@properties.make_properties
class FragmentMma(FragmentBlock):
    """_result = _accumulators + _a @ _b over a wave tile, one instruction deep in K.

    An operand that the instruction finds in shared memory is a window of a swizzled tile. The result of wgmma is ready
    only after an AsyncWait.
    """

    reads = ("_a", "_b", "_accumulators")
    writes = ("_result",)

    k_block = properties.SymbolicProperty(
        default=None, allow_none=True, desc="The variable of the loop that adds up these products, one after the other"
    )
    continues = properties.SymbolicProperty(default=1, desc="Where this is 0, wgmma ignores _accumulators")
    negated = properties.Property(dtype=bool, default=False, desc="Whether the product is subtracted instead")
    conjugate_a = properties.Property(dtype=bool, default=False, desc="Whether complex values of _a are conjugated")
    conjugate_b = properties.Property(dtype=bool, default=False, desc="Whether complex values of _b are conjugated")
    triangle = properties.Property(
        dtype=str,
        default="",
        choices=["", "lower", "upper", "lower_b", "upper_b"],
        desc="The only part of _a, or of _b, that counts",
    )
    diagonal = properties.SymbolicProperty(default=0, desc="The column in whose first row that triangle ends")

    def role_at(self, connector: str) -> str | None:
        if connector in _K_AXES:
            role = connector[-1].upper()
            return role if self.record.place(role) == Place.REGISTERS else None
        return "Y"

    def has_side_effects(self, sdfg: object) -> bool:
        return self.record.is_asynchronous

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
        site.require(record.is_asynchronous or self.continues == 1, "only wgmma can ignore its accumulators")
        site.require(record.components == 1, f"{record} takes one component at a time; use {record.issued}")
        site.require(not self.triangle or not record.tensor_cores, "tensor cores cannot leave out a triangle")
        can_negate = record.tensor_cores and record.input_type in _SIGN_BITS
        site.require(can_negate or not self.negated, "only bfloat16 and TF32 instructions can subtract")
        if record.is_asynchronous:
            in_place = site.memlet("_accumulators").data == result.name
            in_place = in_place and self.fragments(site, "_accumulators").start == result.start
            site.require(in_place, "wgmma accumulates in place; connect the same fragments on both sides")

    def lower(self, site: Site) -> str:
        record, (down, across) = self.record, self.fragments(site, "_result").grid
        lane = [self.declare_lane()] if self.triangle else []
        row = unrolled(_ACROSS, across // record.accumulator_blocks, self._one_instruction(site))
        return "\n".join([*lane, unrolled(_DOWN, down, row)])

    def _one_instruction(self, site: Site) -> str:
        if not self.record.tensor_cores:
            return self._plain(site)
        if self.record.is_asynchronous:
            return self._wgmma(site)
        return self._complex_mma(site) if is_complex(self.record.input_type) else self._mma(site)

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
            negates = self.negated and not self.record.is_asynchronous  # wgmma has a flag for it
            sign = f" ^ {_SIGN_BITS[dtype]:#x}u" if negates and connector == "_a" else ""
            if self.record.input_bits:
                return [f'"r"(sdfg_mma::tf32({value}){sign})' for value in values]
            return [f'"r"(sdfg_mma::pack(&{value}){sign})' for value in values[:: REGISTER_BYTES // dtype.bytes]]
        return [f'"{access}{_CONSTRAINTS[dtype]}"({value})' for value in values]

    def _plain(self, site: Site) -> str:
        """Every thread holds the factors of its own sums."""
        record, values = (
            self.record,
            {connector: self._values(site, connector) for connector in (*self.reads, *self.writes)},
        )
        a, b = ({record.layout(role).position(0, i): i for i in range(record.layout(role).values)} for role in "AB")
        for connector, flag in (("_a", self.conjugate_a), ("_b", self.conjugate_b)):
            values[connector] = [f"sdfg_mma::conjugate({value})" if flag else value for value in values[connector]]
        statements = []
        for i, (result, total) in enumerate(zip(values["_result"], values["_accumulators"], strict=True)):
            row, column = record.y.position(0, i)
            statements.append(f"{result} = {total};")
            for k in (k for own_row, k in a if own_row == row):
                factors = f"{values['_a'][a[row, k]]}, {values['_b'][b[k, column]]}"
                statements.append(
                    f"{self._guard(a[row, k], b[k, column])}{result} = sdfg_mma::multiply_add({factors}, {result});"
                )
        return "\n".join(statements)

    def _guard(self, a: int, b: int) -> str:
        if not self.triangle:
            return ""
        side, of_b, _ = self.triangle.partition("_")
        row, column = self.record.layout("B" if of_b else "A").position(LANE, b if of_b else a)
        row, column = (row, self.record.n * _ACROSS + column) if of_b else (self.record.m * _DOWN + row, column)
        last = f"int{in_32_bits(row)} + int{in_32_bits(self.diagonal)}"
        return f"if (int{in_32_bits(column)} {'<=' if side == 'lower' else '>='} {last}) "

    def _mma(self, site: Site) -> str:
        return self._issue(self._registers(site, "_result", "="), *(self._registers(site, name) for name in self.reads))

    def _complex_mma(self, site: Site) -> str:
        results, totals = self._values(site, "_result"), self._values(site, "_accumulators")
        statements = [f"{result} = {total};" for result, total in zip(results, totals, strict=True)]
        for term in terms_of((2, 2), components=2):
            sign = "-" if term.is_negated((self.conjugate_a, self.conjugate_b)) else ""
            a = [f'"d"({sign}sdfg_mma::component({value}, {term.a}))' for value in self._values(site, "_a")]
            b = [f'"d"(sdfg_mma::component({value}, {term.b}))' for value in self._values(site, "_b")]
            sums = [f"sdfg_mma::component_at({result}, {term.component})" for result in results]
            statements.append(self._issue([f'"=d"({one})' for one in sums], a, b, [f'"d"({one})' for one in sums]))
        return "\n".join(statements)

    def _issue(self, *vectors: list[str]) -> str:
        text = ", ".join(placeholders(sum(map(len, vectors[:i])), len(vector)) for i, vector in enumerate(vectors))
        inputs = [operand for vector in vectors[1:] for operand in vector]
        return inline_ptx(f"{self.record.ptx} {text};", vectors[0], inputs, ordered=False)

    def _wgmma(self, site: Site) -> str:
        record, outputs = self.record, self._registers(site, "_result", "+")
        operands = [placeholders(0, len(outputs))]
        declarations: list[str] = []
        inputs: list[str] = []
        transposes: list[int] = []
        for connector, origin in (("_a", (record.m * _DOWN, 0)), ("_b", (0, record.n * _ACROSS))):
            number = len(outputs) + len(inputs)
            if self.role_at(connector):
                inputs += (registers := self._registers(site, connector))
                operands.append(placeholders(number, len(registers)))
                continue
            memory = Addressing(connector, self._shared_operand(site, connector))
            assert memory.tile is not None
            bits, offset = memory.tile.descriptor_bits(_K_AXES[connector]), memory.unswizzled_vectors(*origin)
            declarations.append(memory.declare())
            base = site.shared_origin(connector)
            inputs.append(f'"l"(sdfg_mma::descriptor({bits:#x}ull, {base}, {connector}, {offset}))')
            operands.append(f"%{number}")
            transposes.append(int(memory.tile.contiguous_axis != _K_AXES[connector]))
        operands.append("continues")
        if not is_integer(record.input_type):
            operands += map(str, [-1 if self.negated else 1, 1, *([] if record.needs_k_major else transposes)])
        predicate = f".reg .pred continues; setp.ne.b32 continues, %{len(outputs) + len(inputs)}, 0;"
        inputs.append(f'"r"(int{in_32_bits(self.continues)})')
        text = f"{{ {predicate} {record.ptx} {', '.join(operands)}; }}"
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
