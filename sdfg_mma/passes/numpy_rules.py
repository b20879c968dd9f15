"""Tasklets and reductions for which DaCe's C++ gives something else than NumPy does."""

import ast
import re

import dace
from dace import nodes
from dace.frontend.operations import detect_reduction_type
from dace.libraries.standard import Reduce
from dace.properties import CodeBlock

from sdfg_mma.arch.types import is_complex, is_real_float

_FROM_FRONTEND = re.compile(r"__out = .*\b(max|min|sign|sign_numpy_2)\(.*__in.*")
_ORDERS = {"max": ">", "min": "<"}
_EXTREMES = {dace.ReductionType.Max: "max", dace.ReductionType.Min: "min"}


def follow_numpy(sdfg: dace.SDFG) -> None:
    """Extremes and signs keep a NaN, and a product that many threads update loses no factor."""
    for state in (state for graph in sdfg.all_sdfgs_recursive() for state in graph.states()):
        for edge in (edge for edge in state.edges() if edge.data.data):
            dtype = state.sdfg.arrays[edge.data.data].dtype
            if isinstance(node := edge.src, nodes.Tasklet) and _FROM_FRONTEND.fullmatch(node.code.as_string.strip()):
                _rewrite_tasklet(node, dtype)
            elif isinstance(node, Reduce):
                kind = _EXTREMES.get(detect_reduction_type(node.wcr))
                if kind and is_real_float(dtype) and node.identity in _ends_of(dtype):
                    node.identity = float("-inf" if kind == "max" else "inf")
                node.wcr = _resolution(node.wcr, dtype)
            if edge.data.wcr:
                edge.data.wcr = _resolution(edge.data.wcr, dtype)


def _ends_of(dtype: dace.typeclass) -> tuple[object, ...]:
    return dace.dtypes.min_value(dtype), dace.dtypes.max_value(dtype)


def _resolution(wcr: str, dtype: dace.typeclass) -> str:
    """One that DaCe does not recognize becomes a compare-and-swap loop. Its own product is not atomic on a GPU."""
    kind = detect_reduction_type(wcr)
    if kind == dace.ReductionType.Product:
        return f"lambda x, y: dace.{dtype.to_string()}(x * y)"
    if kind in _EXTREMES and dtype in (dace.float32, dace.float64):
        return f"lambda x, y: x if isnan(x) or x {_ORDERS[_EXTREMES[kind]]} y else y"
    return wcr


def _rewrite_tasklet(tasklet: nodes.Tasklet, dtype: dace.typeclass) -> None:
    if tasklet.language == dace.Language.Python and (is_real_float(dtype) or is_complex(dtype)):
        tree = _KeepingNan(dtype).visit(ast.parse(tasklet.code.as_string))
        tasklet.code = CodeBlock(ast.unparse(tree))


class _KeepingNan(ast.NodeTransformer):
    def __init__(self, dtype: dace.typeclass) -> None:
        self._dtype = dtype

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node  # an index is no float

    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        name, cast = ast.unparse(call.func), f"dace.{self._dtype.to_string()}"
        a, b = (f"{cast}({ast.unparse(call.args[place])})" if call.args else "" for place in (0, -1))
        if name in ("sign", "sign_numpy_2") and is_complex(self._dtype):
            text = f"{a} if {a} == {cast}(0) else {a} / abs({a})"
        elif name in ("sign", "sign_numpy_2"):
            text = f"{cast}(1) if {a} > {cast}(0) else {cast}(-1) if {a} < {cast}(0) else {a}"
        elif name in _ORDERS and len(call.args) == 2:
            is_number = not any(isinstance(part, ast.Name) and part.id != "dace" for part in ast.walk(call.args[1]))
            order = _ORDERS[name]
            text = f"{b} if {b} {order} {a} else {a}" if is_number else f"{a} if {a} {order} {b} or {a} != {a} else {b}"
        else:
            return call
        return ast.parse(text, mode="eval").body
