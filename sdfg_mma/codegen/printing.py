"""SymPy expressions as C++."""

import dace
import sympy
from dace.symbolic import DaceSympyPrinter

from sdfg_mma.arch.types import is_complex, is_integer
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import Extent, exact


class _IntegerPrinter(DaceSympyPrinter):
    def __init__(self, symbol_format: str, *, cpp: bool = True) -> None:
        super().__init__(None, cpp_mode=cpp)
        self.symbol_format = symbol_format

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self.symbol_format.format(symbol.name)

    def _print_floor(self, rounded: sympy.floor) -> str:
        return "(({}) / ({}))".format(*map(self._print, rounded.args[0].as_numer_denom()))

    def _print_ceiling(self, rounded: sympy.ceiling) -> str:
        return "int_ceil({}, {})".format(*map(self._print, rounded.args[0].as_numer_denom()))

    def _print_Pow(self, power: sympy.Pow) -> str:
        # SymPy 1.14 turns (c * (x % m)) % n into (c * (x % m) ** 2) % n. No position of ours holds such a square.
        if isinstance(power.base, sympy.Mod) and all(one.name[0] == "_" for one in power.free_symbols):
            raise MmaError(f"SymPy has squared the remainder in {power}; take remainders of sums only.")
        if not power.exp.is_number and power.base.is_integer and power.exp.is_integer:
            return f"integer_power({self._print(power.base)}, {self._print(power.exp)})"
        return str(super()._print_Pow(power))


def in_32_bits(value: Extent) -> str:
    """Computed in the symbols' own types: for positions inside a tile."""
    return f"({_IntegerPrinter('{}').doprint(exact(value))})"


def in_64_bits(value: Extent) -> str:
    """Computed in 64 bits, which DaCe's own offsets are not. Valid in Python tasklets too."""
    return f"int64_t({_IntegerPrinter('int64_t({})').doprint(exact(value))})"


class _FactorPrinter(_IntegerPrinter):
    """Each symbol is widened before any arithmetic, so that N / 2 is no integer division."""

    def __init__(self, dtype: dace.typeclass, *, cpp: bool) -> None:
        widest = dace.int64 if is_integer(dtype) else dace.complex128 if is_complex(dtype) else dace.float64
        self.widest = widest.ctype if cpp else f"dace.{widest.to_string()}"
        super().__init__(f"{self.widest}({{}})", cpp=cpp)

    def _print_Pow(self, power: sympy.Pow) -> str:
        return str(super(_IntegerPrinter, self)._print_Pow(power))

    def _print_ImaginaryUnit(self, unit: sympy.Expr) -> str:
        return f"{self.widest}(0, 1)"


def widest_factor(value: sympy.Expr, dtype: dace.typeclass, *, cpp: bool = True) -> str:
    """A scalar such as alpha, in the widest type of the given one's kind; as C++, or for a Python tasklet."""
    printer = _FactorPrinter(dtype, cpp=cpp)
    if not value.is_number:
        return str(printer.doprint(value.evalf(17) if is_complex(dtype) else value))
    if value.is_real:
        return repr(int(value) if is_integer(dtype) else float(value))
    return f"{printer.widest}({complex(value).real!r}, {complex(value).imag!r})"


def factor(value: sympy.Expr, dtype: dace.typeclass) -> str:
    return f"sdfg_mma::convert<{dtype.ctype}>({widest_factor(value, dtype)})"


def unrolled(variable: sympy.Symbol | str, count: int, *body: str) -> str:
    """A loop that the compiler flattens, so that what it indexes stays in registers."""
    return "\n".join(["#pragma unroll", loop(variable, count, *body)])


def loop(variable: sympy.Symbol | str, count: int, *body: str) -> str:
    return "\n".join([f"for (unsigned {variable} = 0; {variable} < {count}; ++{variable}) {{", *body, "}"])


def inline_ptx(text: str, outputs: list[str], inputs: list[str], *, ordered: bool) -> str:
    """An asm statement. An ordered one keeps its place among memory accesses."""
    statement = f'("{text}"\n: {", ".join(outputs)}\n: {", ".join(inputs)}'
    return f'asm volatile{statement}\n: "memory");' if ordered else f"asm{statement});"


def placeholders(first: int, count: int) -> str:
    """A PTX vector of asm operands."""
    return "{" + ", ".join(f"%{index}" for index in range(first, first + count)) + "}"
