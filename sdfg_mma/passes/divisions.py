"""A `/` between integers on an edge. It is C's division, but DaCe saves and loads it as an exact one."""

import ast

import dace
import sympy
from dace.symbolic import int_floor, symstr

from sdfg_mma.arch.types import is_integer
from sdfg_mma.graph.extents import exact

_INTEGRAL = {"Min", "Max", "min", "max", "int_floor"}


def pin_divisions(sdfg: dace.SDFG) -> None:
    """Spells each as a call, which saving leaves alone."""
    for graph in sdfg.all_sdfgs_recursive():
        integers = {name for name, dtype in graph.symbols.items() if is_integer(dtype)}
        for edge in graph.all_interstate_edges():
            for name, text in edge.data.assignments.items():
                if "/" in text.replace("//", "") and _is_integral(tree := ast.parse(text, mode="eval"), integers):
                    edge.data.assignments[name] = _pinned(tree)


def _is_integral(tree: ast.AST, integers: set[str]) -> bool:
    parts = list(ast.walk(tree))
    calls = {getattr(part.func, "id", "") for part in parts if isinstance(part, ast.Call)}
    names = {part.id for part in parts if isinstance(part, ast.Name)} - (calls & _INTEGRAL)
    literals = (part.value for part in parts if isinstance(part, ast.Constant))
    return names <= integers and all(type(value) is int for value in literals)


def _pinned(tree: ast.Expression) -> str:
    divisions = [part for part in ast.walk(tree) if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Div)]
    if any(not exact(ast.unparse(one)).free_symbols and not exact(ast.unparse(one)).is_Integer for one in divisions):
        # Nobody writes 1 / 2 for zero: saving has multiplied (n + 1) / 2 out.
        terms = sympy.Add.make_args(exact(ast.unparse(tree)))
        whole = sympy.Add(*(one.args[0] / one.args[1] if isinstance(one, int_floor) else one for one in terms))
        return str(symstr(int_floor(*sympy.together(whole).as_numer_denom())))
    return ast.unparse(_AsCalls().visit(tree))


class _AsCalls(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name("int_floor"), [node.left, node.right], []) if isinstance(node.op, ast.Div) else node
