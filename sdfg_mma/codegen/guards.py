"""Indices that depend on data: how one wraps, and the tasklets that stop a call in which it lies outside its array."""

import ast
import enum
from collections.abc import Collection
from typing import Any

import dace
import sympy
from dace import nodes
from dace.properties import CodeBlock

from sdfg_mma.codegen.environments import MmaHost
from sdfg_mma.codegen.labels import as_message
from sdfg_mma.graph.scopes import in_kernel
from sdfg_mma.product.elementwise import Step

_REQUIRE = "sdfg_mma_require("


class DataFault(enum.IntEnum):
    """What our kernels may find wrong. Each kind has a word in the program's fault flag."""

    INDEX = 0
    OFFSETS = 1

    @property
    def complaint(self) -> str:
        if self is DataFault.INDEX:
            return "an index that was read from an array lies outside its axis, so its product was left out"
        return "the offsets of its groups must not fall, nor leave the array, so no group's product was computed"


def wrapped(index: Any, extent: Any) -> sympy.Expr:
    """A negative index counts from the end."""
    return index + extent * sympy.Min(1, sympy.Max(0, -index))


def guard_code(holds: str, complaint: str) -> str:
    """For a tasklet's first line."""
    return f'{_REQUIRE}{holds}, "{as_message(complaint)}")'


def is_guard_code(code: str) -> bool:
    return code.startswith(_REQUIRE)


def is_straight(step: Step) -> bool:
    """Whether it does no harm on values that the program never has."""
    if step.language != dace.Language.Python.name or is_guard_code(step.code):
        return False
    risky = ast.While | ast.For | ast.Assert | ast.Subscript
    return not any(isinstance(node, risky) for node in ast.walk(ast.parse(step.code)))


def is_guard(node: Any) -> bool:
    return isinstance(node, nodes.Tasklet) and is_guard_code(node.code.as_string)


def has_side_effects(sdfg: dace.SDFG, node: nodes.CodeNode) -> bool:
    """A guard that hands on what it has checked is ordered by that."""
    return node.has_side_effects(sdfg) and not (is_guard(node) and node.out_connectors)


def is_guard_of(node: Any, symbols: Collection[str]) -> bool:
    return is_guard(node) and not node.free_symbols.isdisjoint(symbols)


def place_guards(sdfg: dace.SDFG) -> None:
    """A kernel can only trap: to report to the host, every call would have to wait for it."""
    for node, state in sdfg.all_nodes_recursive():
        if is_guard(node) and node.language == dace.Language.Python:
            check, *rest = ast.parse(node.code.as_string).body
            if in_kernel(state, node):
                holds = ast.unparse(check.value.args[0])
                node.code = CodeBlock("\n".join([f"if not ({holds}): __trap()", *map(ast.unparse, rest)]))
            else:
                node.environments = {MmaHost.full_class_path()}
