"""Symbols whose values are known before the program runs."""

import copy
import numbers
from collections.abc import Mapping
from typing import Any

import dace
import numpy as np
from dace import nodes

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes import Block


def fix_symbols(sdfg: dace.SDFG, symbols: Any) -> None:
    """`sdfg.specialize`, for values that have been checked."""
    if not isinstance(symbols, Mapping):
        raise MmaError(f'symbols is {symbols!r}: pass a dictionary, such as {{"M": 4096}}.')
    known = {name: sdfg.symbols[name] for name in sdfg.free_symbols & sdfg.symbols.keys()}
    for name, value in ((str(symbol), value) for symbol, value in symbols.items()):
        if name in sdfg.constants:
            if not np.array_equal(sdfg.constants[name], value):
                raise MmaError(f"{name} is already fixed at {sdfg.constants[name]}: drop it from `symbols`.")
            continue
        if name not in known:
            raise MmaError(f"{sdfg.name} has no symbol {name}: it has {', '.join(sorted(known)) or 'none'}.")
        dtype = known[name].as_numpy_dtype()
        if dtype.kind not in "iu":
            raise MmaError(f"{name} is a {dtype}, and only integers can be fixed: pass it in the call.")
        is_size = any(name in map(str, exact(side).free_symbols) for one in sdfg.arrays.values() for side in one.shape)
        least, most = 1 if is_size else np.iinfo(dtype).min, np.iinfo(dtype).max
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            raise MmaError(f"{name} cannot be fixed at {value!r}: pass an integer from {least} to {most}.")
        sdfg.add_constant(name, dtype.type(value), dace.data.Scalar(known[name]))


def substitute_constants(sdfg: dace.SDFG) -> None:
    """Writes the values of specialized symbols into sizes and ranges, where planning sees them.

    Code keeps their names, and so their types. A graph with blocks is left alone: its kernels have been chosen.
    """
    is_integer = (name for name, value in sdfg.constants.items() if isinstance(value, numbers.Integral))
    values = {name: int(sdfg.constants[name]) for name in is_integer if name in sdfg.symbols}
    if values and not any(isinstance(node, Block) for node, _ in sdfg.all_nodes_recursive()):
        _substitute(sdfg, values)


def _substitute(sdfg: dace.SDFG, values: dict[str, int]) -> None:
    own_nodes = [node for state in sdfg.states() for node in state.nodes()]
    codes = {node: copy.deepcopy(node.code) for node in own_nodes if isinstance(node, nodes.Tasklet)}
    assignments = [(edge.data, dict(edge.data.assignments)) for edge in sdfg.all_interstate_edges()]
    sdfg.replace_dict({name: str(value) for name, value in values.items()}, replace_keys=False)
    for tasklet, code in codes.items():
        tasklet.code = code
    for edge, assigned in assignments:
        edge.assignments = assigned
    for name, value in values.items():
        dtype = sdfg.symbols.pop(name)
        sdfg.constants_prop[name] = dace.data.Scalar(dtype), dtype.as_numpy_dtype().type(value)
    for nested in (node for node in own_nodes if isinstance(node, nodes.NestedSDFG)):
        passed = {name: exact(value) for name, value in nested.symbol_mapping.items() if name in nested.sdfg.symbols}
        inner = {
            name: int(value) for name, value in passed.items() if value.is_Integer and not _changes(nested.sdfg, name)
        }
        for name in inner:
            del nested.symbol_mapping[name]
        _substitute(nested.sdfg, inner)


def _changes(sdfg: dace.SDFG, symbol: str) -> bool:
    loops = (getattr(region, "loop_variable", None) for region in sdfg.all_control_flow_regions())
    return symbol in loops or any(symbol in edge.data.assignments for edge in sdfg.all_interstate_edges())
