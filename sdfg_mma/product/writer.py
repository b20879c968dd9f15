"""Writing an elementwise program, step by step."""

import dace

from sdfg_mma.arch.types import is_integer
from sdfg_mma.product.elementwise import Elementwise, Operand, Reduction, Step, conversion

_COMBINED = {
    "sum": "_before + _value",
    "prod": "_before * _value",
    "max": "_before if _before > _value or _before != _before else _value",
    "min": "_before if _before < _value or _before != _before else _value",
}
_NOTHING = Elementwise((), (), (), ())


class ProgramWriter:
    """Appends to a program."""

    def __init__(self, program: Elementwise = _NOTHING) -> None:
        self.types, self.loads, self.steps, self.stores = map(list, vars(program).values())

    @property
    def program(self) -> Elementwise:
        return Elementwise(*map(tuple, (self.types, self.loads, self.steps, self.stores)))

    def new(self, dtype: dace.typeclass) -> int:
        self.types.append(dtype)
        return len(self.types) - 1

    def load(self, tensor: Operand) -> int:
        self.loads.append((value := self.new(tensor.dtype), tensor))
        return value

    def compute(self, label: str, expression: str, dtype: dace.typeclass, **inputs: int) -> int:
        self.steps.append(Step(label, f"_to = {expression}", inputs, {"_to": (value := self.new(dtype))}))
        return value

    def as_type(self, value: int, dtype: dace.typeclass) -> int:
        if self.types[value] != dtype:
            self.steps.append(conversion(value, value := self.new(dtype)))
        return value

    def reduce(self, kind: str, value: int, dtype: dace.typeclass, order: list[str], kept: list[str]) -> int:
        """`order` has all indices, the fastest last. Narrow types are reduced in 32 bits."""
        if not (over := [index for index in order if index not in kept]):
            return value
        if dtype.bytes < 4:
            dtype = dace.int32 if is_integer(dtype) or dtype == dace.bool_ else dace.float32
        source = self.as_type(value, dtype)
        self.steps.append(Reduction.of(kind, source, value := self.new(dtype), over, is_innermost=order[-1] in over))
        return value

    def combine(self, kind: str, before: int, value: int, dtype: dace.typeclass) -> int:
        before = self.as_type(before, self.types[value])
        inputs, result = {"_before": before, "_value": value}, self.new(dtype)
        code = f"_{kind} = {_COMBINED[kind]}"
        self.steps.append(Step("add" if kind == "sum" else kind, code, inputs, {f"_{kind}": result}))
        return result
