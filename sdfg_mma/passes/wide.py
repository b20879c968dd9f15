"""Arrays of 2^31 elements and more. DaCe indexes in the type of the symbols, and in `int` if there are none."""

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dace
import sympy

from sdfg_mma.arch.types import is_integer
from sdfg_mma.graph.extents import exact, substitute, symbols_of
from sdfg_mma.nodes import Block
from sdfg_mma.passes.names import rename_everywhere

_MOST_IN_32_BITS = 2**31 - 2**17  # a stride over the grid must not overflow either
_COUNTER = re.compile(r"^(\s*for \()(?:int|auto)( \w+ = [^;]*; \w+ < [^;]*; \w+ \+= [^;]*\) \{)$", re.MULTILINE)
_PLACE_IN_GRID = re.compile(r"^(\s*)int( \w+ = .*\b(?:blockIdx|threadIdx)\.[xyz].*;)$", re.MULTILINE)


@dataclass(frozen=True)
class Sizes:
    """Of a program's arrays, temporaries included."""

    spans: frozenset[sympy.Expr]
    sides: frozenset[sympy.Expr]  # of its arguments

    @classmethod
    def of(cls, sdfg: dace.SDFG) -> "Sizes":
        arguments = [desc for desc in sdfg.arrays.values() if not desc.transient]
        return cls(frozenset(_spans(sdfg)), frozenset(exact(side) for desc in arguments for side in desc.shape))

    def need_64_bits(self, values: Mapping[str, Any]) -> bool:
        """False while a call's symbols are missing. One that a loop sets counts as the longest side of any argument."""
        known = {name: int(value) for name, value in values.items() if isinstance(value, numbers.Integral)}
        sides = [substitute(side, known) for side in self.sides]
        if all(side.is_number for side in sides):
            known = dict.fromkeys(symbols_of(self.spans), max(sides, default=0)) | known
        spans = (substitute(span, known) for span in self.spans)
        return any(span.is_number and span > _MOST_IN_32_BITS for span in spans)


def _spans(sdfg: dace.SDFG) -> set[sympy.Expr]:
    spans = {exact(desc.total_size) for desc in sdfg.arrays.values()}
    for node in (node for state in sdfg.states() for node in state.nodes()):
        if isinstance(node, dace.nodes.NestedSDFG) and not _is_expansion(node.sdfg):
            spans |= {substitute(span, node.symbol_mapping) for span in _spans(node.sdfg)}
    return spans


def widen_symbols(sdfg: dace.SDFG) -> dict[str, str]:
    """Returns their new names: SymPy would mix up two symbols that differ only in their types."""
    if _is_expansion(sdfg):
        return {}
    graphs = list(sdfg.all_sdfgs_recursive())
    used = {name for graph in graphs for name in (*graph.arrays, *graph.symbols)}
    narrow = {
        name for graph in graphs for name, dtype in graph.symbols.items() if is_integer(dtype) and dtype.bytes < 8
    }
    narrow -= {name for graph in graphs for name in (*graph.arrays, *graph.constants)}
    names = {name: dace.utils.find_new_name(f"{name}_wide", used) for name in sorted(narrow)}
    rename_everywhere(sdfg, names, dace.int64)
    return names


def with_wide_counters(code: str) -> str:
    """In what DaCe has generated. No setting reaches the maps that it adds as it does so."""

    def widened(found: re.Match[str]) -> str:
        return f"{found[1]}int64_t" + re.sub(r"blockIdx\.[xyz]", r"int64_t(\g<0>)", found[2])

    return _PLACE_IN_GRID.sub(widened, _COUNTER.sub(widened, code))


def _is_expansion(sdfg: dace.SDFG) -> bool:
    """Whether it holds one."""
    return any(isinstance(node, Block) for node, _ in sdfg.all_nodes_recursive())
