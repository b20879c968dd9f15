"""Python that DaCe's frontend lacks or misreads, spelled in Python that it knows."""

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any


def respell(function: ast.FunctionDef) -> None:
    _Respelling().generic_visit(function)
    for name in sorted(_read_after_their_loops(function)):
        _keep_last_value(function, name)
    ast.fix_missing_locations(function)


class _Respelling(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True)
        tests = [ast.copy_location(ast.Compare(_twin(left), [op], [right]), node) for (left, right), op in pairs]
        return ast.copy_location(ast.BoolOp(ast.And(), list(tests)), node) if tests[1:] else node

    def visit_Assign(self, node: Any) -> ast.AST:
        """Only one side of `a if test else b` may be evaluated."""
        if not isinstance(choice := node.value, ast.IfExp):
            return self.generic_visit(node)
        first, second = _twin(node), _twin(node)
        first.value, second.value = choice.body, choice.orelse
        return self.generic_visit(ast.copy_location(ast.If(choice.test, [first], [second]), node))

    visit_AugAssign = visit_Assign

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # a tasklet's code is not the frontend's to read

    visit_With = visit_FunctionDef


def _twin(node: Any) -> Any:
    """Constants may hold whole programs and arrays, which stay shared."""
    shared = {id(one.value): one.value for one in ast.walk(node) if isinstance(one, ast.Constant)}
    return copy.deepcopy(node, shared)


def _counter_of(node: ast.AST) -> str | None:
    match node:
        case ast.For(target=ast.Name(id=name), iter=ast.Call(func=ast.Name(id="range"))):
            return name
    return None


def _free_names(node: ast.AST, name: str) -> Iterator[ast.Name]:
    """Its uses outside the loops and maps that count with it."""
    if isinstance(node, ast.Name) and node.id == name:
        yield node
    binds = isinstance(node, ast.For) and any(_free_names(node.target, name))
    is_parameter = isinstance(node, ast.FunctionDef) and name in (one.arg for one in node.args.args)
    for child in [] if is_parameter else [node.iter, *node.orelse] if binds else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
        yield from _free_names(child, name)


def _read_after_their_loops(function: ast.FunctionDef) -> set[str]:
    loops = [loop for loop in ast.walk(function) if isinstance(loop, ast.For) and _counter_of(loop)]
    return {
        use.id
        for loop in loops
        for use in _free_names(function, str(_counter_of(loop)))
        if use.lineno > loop.lineno and isinstance(use.ctx, ast.Load)
    }


def _keep_last_value(function: ast.FunctionDef, name: str) -> None:
    """DaCe leaves a loop's variable one step past the end, as C does."""
    last = f"__last_{name}"
    uses = list(_free_names(function, name))
    is_assigned = any(isinstance(use.ctx, ast.Store) for use in uses)
    for use in uses:
        use.id = last
    for loop in (loop for loop in ast.walk(function) if isinstance(loop, ast.For) and _counter_of(loop) == name):
        loop.body.insert(0, _statement(f"{last} = {name}", loop))
    if not is_assigned:  # for a loop that never runs
        maps = (one for one in ast.walk(function) if isinstance(one, ast.For) and isinstance(one.iter, ast.Subscript))
        *_, scope = function, *(one for one in maps if set(uses) <= set(ast.walk(one)))
        scope.body.insert(0, _statement(f"{last} = 0", scope))


def _statement(text: str, like: ast.AST) -> ast.stmt:
    (statement,) = ast.parse(text).body
    for part in ast.walk(statement):
        ast.copy_location(part, like)
    return statement
