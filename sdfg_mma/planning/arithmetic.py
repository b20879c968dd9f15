"""Which instructions can compute a product of given types, and in how many terms."""

import dataclasses
import functools
from dataclasses import dataclass

import dace

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import MmaInstruction, on_complex, scalar
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import (
    NIBBLES,
    common_type,
    component_type,
    holds,
    is_complex,
    is_element_type,
    is_integer,
    significant_bits,
)
from sdfg_mma.errors import MmaError, UnsupportedProduct
from sdfg_mma.graph.extents import symbols_of
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.product import Product

_FOR_COMPLEX = (dace.bfloat16, dace.float32, dace.float64)


@dataclass(frozen=True)
class Arithmetic:
    """The types of A and B, and the type that their products are summed in."""

    a: dace.typeclass
    b: dace.typeclass
    sums: dace.typeclass

    @classmethod
    def of(cls, product: Product | Contraction) -> "Arithmetic":
        for matrix in filter(None, (product.a, product.b, product.addend, product.y)):
            if not is_element_type(matrix.desc.dtype):
                raise UnsupportedProduct(f"{matrix.name} holds {matrix.dtype}; use a plain number type")
        a, b = product.operand_types
        sums = common_type(a, b, *filter(None, [product.accumulator_type]))
        wanted = [product.addend.dtype] if product.addend else []
        for factor in (product.alpha, product.beta, *product.scales):
            types = [product.symbol_types.get(name, own) for name, own in symbols_of([factor]).items()]
            if any(map(is_complex, types)) or (factor.is_number and not factor.is_real):
                wanted.append(dace.complex64)
            elif is_integer(sums) and not (factor.is_integer and all(map(is_integer, types))):
                wanted.append(dace.float64)
        for dtype in wanted:
            if not (is_integer(sums) and is_integer(dtype) and dtype.bytes <= sums.bytes):  # those wrap alike
                sums = common_type(sums, dtype)
        if is_complex(sums) and not is_complex(result := product.result_type):
            raise UnsupportedProduct(f"a complex product does not fit {result.to_string()}; make that complex")
        return cls(a, b, sums)

    def __str__(self) -> str:
        operands = " and ".join(dict.fromkeys(dtype.to_string() for dtype in (self.a, self.b)))
        return operands if self.sums == common_type(self.a, self.b) else f"{operands} summed in {self.sums.to_string()}"

    @functools.cache  # noqa: B019  (there are few)
    def instructions(self, arch: GpuArch, precision: str) -> list[MmaInstruction]:
        """The fastest first, except that the last is always the scalar record."""
        known = map(self._lifted, arch.instructions)
        usable = [one for one in known if self._planes(one) and (precision == "fast" or self._is_full(one))]

        def cost(instruction: MmaInstruction) -> tuple[int, int, int]:
            terms = len(self.fitted(MmaTiling(instruction=instruction)).terms)
            converted = (instruction.input_type != self.a) + (instruction.b_type != self.b)
            return terms * instruction.input_type.bytes, terms, converted

        return [*sorted(usable, key=cost), scalar(self.sums)]

    def fastest(self, arch: GpuArch, precision: str = "full") -> MmaInstruction:
        """The scalar record, where the tensor cores are few and the terms are many."""
        best, plain = self.instructions(arch, precision)[0], scalar(self.sums)
        return (
            plain if len(self.fitted(MmaTiling(instruction=best)).terms) * arch.rate(plain) > arch.rate(best) else best
        )

    def swapped(self) -> "Arithmetic":
        return Arithmetic(self.b, self.a, self.sums)

    def precision_of(self, instruction: MmaInstruction) -> str:
        return "full" if self._is_full(instruction) else "fast"

    def fitted(self, tiling: MmaTiling) -> MmaTiling:
        """The tiling with as many planes as these types take."""
        instruction = self._lifted(tiling.instruction)
        own = self.swapped() if tiling.swapped else self
        if (planes := own._planes(instruction)) is None:
            raise MmaError(f"{tiling.instruction} does not multiply {own}: take that type's instruction.")
        return dataclasses.replace(tiling, instruction=instruction, planes=planes)

    @property
    def unpacks(self) -> bool:
        return self.a in NIBBLES or self.b in NIBBLES

    def _lifted(self, instruction: MmaInstruction) -> MmaInstruction:
        """For complex sums, a real instruction stands for the complex record that is made of it."""
        serves = instruction.tensor_cores and not instruction.base and instruction.input_type in _FOR_COMPLEX
        return on_complex(instruction) if serves and is_complex(self.sums) else instruction

    def _planes(self, instruction: MmaInstruction) -> tuple[int, int] | None:
        if instruction.accumulator_type != self.sums:
            return None
        if not instruction.tensor_cores:
            return 1, 1
        a, b = _planes_for(self.a, instruction.input_type), _planes_for(self.b, instruction.b_type)
        return (instruction.components * a, instruction.components * b) if a and b else None

    def _is_full(self, instruction: MmaInstruction) -> bool:
        needed = max(significant_bits(self.a), significant_bits(self.b))
        return not instruction.short_sums and needed <= (instruction.input_bits or needed)


def _planes_for(operand: dace.typeclass, plane: dace.typeclass) -> int | None:
    operand, plane = component_type(operand), component_type(plane)
    if holds(plane, operand) or plane == dace.float64:  # NumPy too rounds 64-bit integers
        return 1
    if plane == dace.bfloat16 and holds(dace.float32, operand):  # only it has the range of float32
        return -(-significant_bits(operand) // significant_bits(plane))
    return None
