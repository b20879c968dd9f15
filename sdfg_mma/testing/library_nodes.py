"""The lines of library nodes. Some of ours hold labels and names inside strings."""

import inspect
import json
from typing import Any

import dace
from dace import nodes
from dace.properties import CodeBlock

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.nodes import VariantChoice
from sdfg_mma.nodes.headings import Heading
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.fused import FORMATS, FusedNode
from sdfg_mma.testing.attributes import details_of, unloaded, value_text
from sdfg_mma.testing.expressions import code_rows, formula, local_variables, mentioned_names
from sdfg_mma.testing.outline import Line, Name, Phrase, Text, in_any_order, listed
from sdfg_mma.testing.scopes import Scope

_REPORT_PROSE = {"subject", "serial", "explanation", "remark", "fused", "complaints"}
_DESCRIBED_PROSE = {"label", "fused", "remarks"}


def library_line(node: nodes.LibraryNode, scope: Scope) -> Line:
    if isinstance(node, nodes.UnregisteredLibraryNode):
        raise unloaded(node.original_json.get("classpath"))
    kind = type(node)
    package = kind.__module__.partition(".")[0]
    # Modules move between releases.
    prefix = {"sdfg_mma": "", "dace": "dace."}.get(package, f"{kind.__module__}.")
    line, skipped = Line(prefix + kind.__name__), set()
    if isinstance(node, Heading):
        skipped = _REPORT_PROSE | {"tiling_fields", "late_reads"}
        line.body = [_tiling_line(fields, scope) for fields in getattr(node, "tiling_fields", "").splitlines()]
        if late := node.late_reads.split():
            line.body.append(
                Line(Phrase("late_reads ", listed((_connector(name, scope) for name in late), unordered=True)))
            )
    elif isinstance(node, VariantChoice):
        skipped, line.body = {"rule"}, [Line(f"| {row}") for row in node.rule.splitlines()]
    elif isinstance(node, FusedNode) and _record(node.description).get("format") in FORMATS:
        skipped, line.body = {"description", "terms"}, _Description(node, scope).lines
    elif package != "sdfg_mma":
        line.body = _names_in_strings(node, scope)
    line.details = details_of(node, scope, skipped)
    return line


def code_lines(code: CodeBlock, scope: Scope, connectors: set[str]) -> list[Line]:
    own = connectors | (local_variables(code) & scope.graph.sdfg.arrays.keys())
    return [Line(Phrase("| ", row)) for row in code_rows(code, scope.binding({name: name for name in own}))]


def _connector(name: str, scope: Scope) -> Text:
    """A connector of the expansion, which may lie some graphs further out."""
    while name not in scope.graph.sdfg.arrays and scope.graph.outer:
        scope = scope.graph.outer
    return scope[name]


def _record(text: str) -> dict[str, Any]:
    """Empty unless the text is a JSON object."""
    try:
        record = json.loads(text)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _tiling_line(text: str, scope: Scope) -> Line:
    """Without defaults, so that a field of a later release changes no snapshot."""
    defaults = {name: one.default for name, one in inspect.signature(MmaTiling).parameters.items()}
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in _record(text).items()}
    chosen = sorted(key for key, value in fields.items() if value != defaults.get(key))
    return Line("tiling", [Phrase(f"{key}=", value_text(fields[key], scope)) for key in chosen] or [text])


def _names_in_strings(node: nodes.LibraryNode, scope: Scope) -> list[Line]:
    """Ties the symbols that a node names in a string to what they mean here."""
    strings = [
        value for kind, value in node.properties() if kind.dtype is str and kind.attr_name not in ("name", "label")
    ]
    named = set(map(str, node.free_symbols)) & mentioned_names(" ".join(filter(None, strings)))
    return [Line(Phrase(f"where {name} is ", scope[name])) for name in sorted(named)]


class _Description:
    """The JSON of a fused node, with its terms put in place."""

    def __init__(self, node: FusedNode, scope: Scope) -> None:
        record = json.loads(node.description)
        self._terms = node.terms
        self._names: dict[tuple[str, str], Name] = {}
        prefix = position("").name
        symbols = {str(one) for term in node.terms for one in dace.symbolic.symlist(term)}
        places = {name: self._name("x", name.removeprefix(prefix)) for name in symbols if name.startswith(prefix)}
        self._scope = scope.binding(places)
        self.lines = [self._line("computes", record)]

    def _name(self, kind: str, spelling: str) -> Name:
        return self._names.setdefault((kind, spelling), Name(kind, spelling))

    def _line(self, head: Text, record: dict[str, Any]) -> Line:
        line = Line(head)
        for key, value in sorted(record.items()):
            if key in _DESCRIBED_PROSE or value is None or value is False:
                continue
            if key == "steps":
                line.body += map(self._step, value)
            elif key == "links":
                line.body += (self._line("link", link) for link in value)
            elif key == "prologues":
                line.body += (
                    self._line(f"prologue of {role}", one) for role, one in zip("AB", value, strict=True) if one
                )
            elif key == "extents":
                extents = (
                    Line(Phrase(self._name("x", index), " < ", self._value("offset", n))) for index, n in value.items()
                )
                line.body.append(in_any_order(extents))
            elif key == "picks":
                picks = (self._line(Phrase("pick ", self._name("x", index)), one) for index, one in value.items())
                line.body.append(in_any_order(picks))
            elif isinstance(value, dict):
                line.body.append(self._line(key, value))
            else:
                line.details.append(Phrase(f"{key}=", self._value(key, value)))
        return line

    def _value(self, key: str, value: Any) -> Text:
        if key in ("alpha", "beta", "scale_a", "scale_b", "offset"):
            return formula(self._terms[value] if value < len(self._terms) else f"missing_term_{value}", self._scope)
        if key == "strides":
            return listed((self._value("offset", term) for term in value), "()")
        if key == "modes":
            return listed(
                (Phrase(self._name("x", index), self._value("strides", sizes)) for index, *sizes in value), "()"
            )
        if key in ("indices", "batch", "picked", "groups", "over"):
            return listed((self._name("x", index) if index else repr(index) for index in value), "()")
        return self._name("t", value) if key == "temporary" else value_text(value, self._scope)

    def _step(self, step: dict[str, Any]) -> Line:
        symbols = {name: Name("s", name) for name in step["symbols"]}
        rest = {key: value for key, value in sorted(step.items()) if key not in ("label", "code", "symbols")}
        details: list[Text] = [Phrase(f"{key}=", self._value(key, value)) for key, value in rest.items()]
        values = (
            Line(Phrase(symbols[name], f": {dtype} = ", formula(self._terms[term], self._scope)))
            for name, (dtype, term) in step["symbols"].items()
        )
        code = CodeBlock(step["code"], dace.Language[step["language"]])
        own = {name: name for name in mentioned_names(step["code"])}
        rows = code_lines(code, self._scope.binding({**own, **symbols}), set())
        return Line("step", details, [in_any_order(values), *rows])
