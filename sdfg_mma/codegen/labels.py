"""Users' labels may hold anything. DaCe writes them as they are: into C++ names and comments, and into HTML."""

import ast
import functools
import html
import re

import dace
from dace import nodes, properties
from dace.sdfg.state import AbstractControlFlowRegion

from sdfg_mma.tables import legible

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_]")
_NOT_IN_STRINGS = re.compile(r"[^A-Za-z0-9_ .,;:()\[\]=+*@&<>-]")


def as_identifier(label: str) -> str:
    name = _NOT_IN_NAMES.sub("_", label)
    return name if dace.dtypes.validate_name(name) else f"_{name}"


def as_message(label: str) -> str:
    """For a string in a tasklet. DaCe mangles quotes, and reacts to braces and slashes even within strings."""
    return _NOT_IN_STRINGS.sub(lambda found: _escape(found[0]), label)


def _escape(letter: str) -> str:
    return f"\\x{ord(letter):02x}" if legible(letter) == letter and letter.isascii() else ascii(letter)[1:-1]


def text_property(desc: str) -> properties.Property:
    """Is saved with HTML's escapes: DaCe's viewer pastes a saved graph into a script, which "</script>" would end."""
    escape = functools.partial(html.escape, quote=False)
    return properties.Property(dtype=str, default="", desc=desc, to_json=escape, from_json=_unescape)


def _unescape(text: str, *_: object, **__: object) -> str:
    return html.unescape(text)


def make_labels_identifiers(sdfg: dace.SDFG) -> None:
    """All but those of library nodes, which the report names. DaCe checks no loop's, and lets dots pass in the rest."""
    for graph in sdfg.all_sdfgs_recursive():
        graph.name = as_identifier(graph.name)
    for region in sdfg.all_control_flow_regions(recursive=True):
        _rename_blocks(region)
    for node, _ in sdfg.all_nodes_recursive():
        if isinstance(node, nodes.MapEntry):
            node.map.label = as_identifier(node.map.label)
        elif isinstance(node, nodes.Tasklet | nodes.NestedSDFG):
            node.label = as_identifier(node.label)


def make_library_labels_identifiers(sdfg: dace.SDFG, only_with: str = "") -> None:
    """DaCe's own expansions name tasklets and graphs after their node, and its viewer takes a label for markup."""
    for node, _ in sdfg.all_nodes_recursive():
        if isinstance(node, nodes.LibraryNode) and only_with in node.name + node.label:
            node.name, node.label = as_identifier(node.name), as_identifier(node.label)


def _rename_blocks(region: AbstractControlFlowRegion) -> None:
    for block in region.nodes():
        if (name := as_identifier(block.label)) != block.label:
            block.label = dace.utils.find_new_name(name, {other.label for other in region.nodes()})


def called_names(tasklet: nodes.Tasklet) -> set[str]:
    """Of the functions that a Python tasklet calls. DaCe names temporaries after them."""
    statements = tasklet.code.code if tasklet.language == dace.Language.Python else []
    calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}
