"""Tables in plain text and in HTML. Whatever a cell holds stays text."""

import html
from collections.abc import Mapping, Sequence

Rows = Sequence[Sequence[str]]

# No colours, so that the notebook's theme decides. The classes keep MathJax from typesetting a label with dollars.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{}</div>'
_TABLE = "border-collapse:collapse;table-layout:auto;margin:0;color:inherit;font-size:inherit"
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-bottom:1px solid #8884"
_LONGEST_UNBROKEN = 24


def legible(text: object) -> str:
    """On one line, with what cannot be printed spelled as in Python."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def as_table(rows: Rows) -> str:
    cells = [list(map(legible, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html_table(rows: Rows, title: str = "") -> str:
    """The first row is the heading. Columns that are empty below it are left out."""
    heading, *body = zip(
        *(column for column in zip(*rows, strict=True) if any(column[1:]) or not column[1:]), strict=True
    )
    return _table(title, [_cells("th", heading), *(_cells("td", row) for row in body)])


def as_html_fields(title: str, fields: Mapping[str, object], listings: Mapping[str, str] | None = None) -> str:
    """A name and a value in each row. `listings` are long texts, which are folded away below."""
    table = _table(title, [_cells("th", [name]) + _cells("td", [value]) for name, value in fields.items()])
    return table + "".join(as_html_listing(name, text) for name, text in (listings or {}).items())


def as_html_listing(title: str, text: str) -> str:
    lines = "\n".join(map(_escaped, text.expandtabs(4).split("\n")))
    listing = f'<pre style="max-height:30em;overflow:auto;white-space:pre">{lines}</pre>'
    return _FRAME.format(
        f'<details><summary style="cursor:pointer;padding:3px 10px">{_escaped(title)}</summary>{listing}</details>'
    )


def _table(title: str, rows: Sequence[str]) -> str:
    heading = f'<div style="font-weight:bold;padding:3px 10px">{_escaped(title)}</div>' if title else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return _FRAME.format(f'{heading}<table style="{_TABLE}">{body}</table>')


def _cells(tag: str, values: Sequence[object]) -> str:
    styles = (_CELL + ";white-space:nowrap" * (len(str(value)) <= _LONGEST_UNBROKEN) for value in values)
    return "".join(f'<{tag} style="{style}">{_escaped(one)}</{tag}>' for one, style in zip(values, styles, strict=True))


def _escaped(text: object) -> str:
    return html.escape(legible(text))
