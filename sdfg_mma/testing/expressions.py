"""The text of formulas, subsets, types and code, with their names looked up."""

import ast
import json
import re
from typing import Any

import dace
import sympy
from dace import subsets, symbolic
from dace.properties import CodeBlock

from sdfg_mma.arch.types import is_integer
from sdfg_mma.testing.outline import Phrase, Text, listed
from sdfg_mma.testing.scopes import Scope

_COMMUTATIVE = (sympy.Min, sympy.Max, sympy.And, sympy.Or, sympy.Eq, sympy.Ne, symbolic.AND, symbolic.OR)
_CODE_TOKEN = re.compile(
    r"""
    "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'  # a string
    | (?:\.|->)\w+ | \d\w*  # a member or a number
    | (?P<name>[^\W\d]\w*)
    """,
    re.VERBOSE,
)


def formula(value: Any, scope: Scope) -> Text:
    """SymPy's own printers sort terms by their symbols' names."""
    if isinstance(value, symbolic.SymExpr):
        exact = formula(value.expr, scope)
        return exact if value.expr == value.approx else _call("approximated", [exact, formula(value.approx, scope)])
    if not isinstance(value, sympy.Basic):
        return formula(symbolic.pystr_to_symbolic(value), scope)
    if isinstance(value, sympy.Symbol):
        return scope[value.name]
    if isinstance(value, sympy.Float):
        return repr(float(value))
    if not value.args:
        return symbolic.serialize_symbolic(value) if isinstance(value, symbolic.TypedConstant) else str(value)
    if isinstance(value, sympy.Add):
        return _sum(value, scope)
    if isinstance(value, sympy.Mul):
        return _product(value, scope)
    if isinstance(value, symbolic.Attr):
        return Phrase(formula(value.args[0], scope), f".{value.args[1]}")
    arguments = [formula(argument, scope) for argument in value.args]
    if isinstance(value, symbolic.Subscript):
        return Phrase(arguments[0], listed(arguments[1:], "[]"))
    # DaCe has a twin with leading underscores for each function that can be written as an operator.
    return _call(type(value).__name__.removeprefix("__"), arguments, isinstance(value, _COMMUTATIVE))


def _call(function: str, arguments: list[Text], unordered: bool = False) -> Phrase:
    return Phrase(function, listed(arguments, "()", unordered))


def _sum(value: sympy.Add, scope: Scope) -> Text:
    constant, terms = value.as_coeff_add()
    added = [formula(term, scope) for term in terms if not term.as_coeff_Mul()[0].is_negative]
    taken = [_factor(-term, scope) for term in terms if term.as_coeff_Mul()[0].is_negative]
    minus = "" if not taken else " - " if added else "-"
    ending = f" {'-' if constant < 0 else '+'} {abs(constant)}" if constant else ""
    plus_side, minus_side = (
        Phrase(*added, separator=" + ", unordered=True),
        Phrase(*taken, separator=" - ", unordered=True),
    )
    return Phrase(plus_side, minus, minus_side, ending)


def _factor(value: sympy.Expr, scope: Scope) -> Text:
    return Phrase("(", formula(value, scope), ")") if value.is_Add else formula(value, scope)


def _product(value: sympy.Mul, scope: Scope) -> Text:
    coefficient, factors = value.as_coeff_mul()
    texts = [_factor(one, scope) for one in factors]
    prefix = "" if coefficient == 1 else "-" if coefficient == -1 else f"{coefficient}*"
    return Phrase(prefix, Phrase(*texts, separator="*", unordered=True))


def span(bounds: tuple[Any, Any, Any], scope: Scope) -> Text:
    """As a Python slice."""
    first, last, step = bounds
    if step == 1 and str(first) == str(last):
        return formula(first, scope)
    stop = last + (-1 if getattr(step, "is_negative", False) else 1)
    return Phrase(*(formula(part, scope) for part in (first, stop, step)[: 2 if step == 1 else 3]), separator=":")


def subset_text(subset: subsets.Subset | None, scope: Scope) -> Text:
    if subset is None:
        return ""
    if isinstance(subset, subsets.SubsetUnion):
        return listed((subset_text(part, scope) for part in subset.subset_list), "{}", unordered=True)
    spans = [span(bounds, scope) for bounds in subset.ndrange()]
    tiles = getattr(subset, "tile_sizes", [])
    tiling: list[Text] = [" tiles ", listed((formula(size, scope) for size in tiles), "()")] if set(tiles) - {1} else []
    return Phrase(listed(spans, "[]"), *tiling)


def type_text(dtype: dace.typeclass | None) -> str:
    if dtype is None or dtype.type is None:
        return "void"
    if type(dtype) is dace.pointer:
        return f"{type_text(dtype.base_type)}*"
    if isinstance(dtype, dace.opaque):
        return f"opaque({dtype.ctype})"
    saved = dtype.to_json()
    return saved if isinstance(saved, str) else json.dumps(saved, sort_keys=True, default=str)


def code_rows(code: CodeBlock, scope: Scope) -> list[Text]:
    """Python is printed from its syntax tree, so its layout and comments do not count."""
    source = code.as_string or ""
    if code.language == dace.Language.Python:
        source = ast.unparse(ast.parse(source))
    scope = _without_capture(scope, mentioned_names(source))
    return [_code_row(row.rstrip(), scope) for row in source.strip().split("\n")] if source.strip() else []


def _without_capture(scope: Scope, names: set[str]) -> Scope:
    """What is passed in goes by its outer name, which the code may also use for something of its own."""
    meanings = {name: scope[name] for name in sorted(names)}
    own = {name for name, meaning in meanings.items() if meaning == name}
    return scope.binding({name: f"::{meanings[name]}" for name in names - own if meanings[name] in own})


def code_text(code: CodeBlock | None, scope: Scope) -> Text:
    return "" if code is None else Phrase(*code_rows(code, scope), separator=" \\n ")


def assigned_value(source: str, scope: Scope) -> Text:
    """Saving a graph passes its assignments through SymPy, which keeps the meaning of integer arithmetic alone."""
    sdfg, parts = scope.graph.sdfg, list(ast.walk(ast.parse(source)))
    declared = sdfg.symbols | {name: desc.dtype for name, desc in sdfg.arrays.items()}
    has_fractions = any(
        isinstance(part, ast.Div) or isinstance(getattr(part, "value", 0), float | complex) for part in parts
    )
    if has_fractions or not all(is_integer(declared[name]) for name in mentioned_names(source) & declared.keys()):
        return code_text(CodeBlock(source), scope)
    return formula(symbolic.symstr(symbolic.pystr_to_symbolic(source)), scope)


def lambda_text(source: str, scope: Scope) -> Text:
    function = ast.parse(source, mode="eval").body
    names = [argument.arg for argument in function.args.args] if isinstance(function, ast.Lambda) else []
    own = {name: f"#{place}" for place, name in enumerate(names, 1)}
    return Phrase("(", _code_row(ast.unparse(function), scope.binding(own)), ")")


def local_variables(code: CodeBlock) -> set[str]:
    if code.language != dace.Language.Python:
        return set()
    names = (node for node in ast.walk(ast.parse(code.as_string or "")) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def mentioned_names(source: str) -> set[str]:
    return {token["name"] for token in _CODE_TOKEN.finditer(source) if token["name"]}


def _code_row(row: str, scope: Scope) -> Text:
    parts: list[Text] = []
    done = 0
    for token in _CODE_TOKEN.finditer(row):
        is_called = row.startswith("(", token.end())
        if token["name"] and not (is_called and token["name"] in scope.graph.sdfg.arrays):
            parts += [row[done : token.start()], scope[token["name"]]]
            done = token.end()
    return Phrase(*parts, row[done:])
