"""The text of DaCe properties. Every property counts unless it is listed here, and defaults are not printed."""

import ast
import contextlib
import dataclasses
import enum
import hashlib
import json
from collections.abc import Collection
from typing import Any

import dace
import numpy as np
import sympy
from dace import data, properties, subsets, symbolic
from dace.properties import CodeBlock

from sdfg_mma.errors import MmaError
from sdfg_mma.testing.expressions import code_text, formula, lambda_text, subset_text, type_text
from sdfg_mma.testing.outline import Line, Phrase, Text, listed
from sdfg_mma.testing.scopes import Scope

# Labels, ids and what only an editor or an analysis reads. Connectors are printed with their edges.
_NEVER_PRINTED = {"guid", "debuginfo", "is_collapsed", "label", "name", "in_connectors", "out_connectors"}
_MOST_ELEMENTS = 64  # of a constant that is printed in full


def details_of(element: Any, scope: Scope, skipped: Collection[str] = ()) -> list[Text]:
    """name=value for each property, by name."""
    details: list[Text] = []
    for kind, value in sorted(element.properties(), key=lambda pair: pair[0].attr_name):
        name = kind.attr_name
        if name in _NEVER_PRINTED or name in skipped or _is_default(kind, value):
            continue
        details.append(name if value is True else Phrase(f"{name}=", _property_text(kind, value, scope)))
    return details


def _is_default(kind: properties.Property, value: Any) -> bool:
    value, default = _plain(value), _plain(kind.default)
    if default is None and not kind.allow_none and value in ([], {}, ""):
        return True
    return bool(value == default)  # DaCe does not save such a value either


def _plain(value: Any) -> Any:
    """Evens out the forms that one value has before and after it is saved."""
    if isinstance(value, CodeBlock):
        return (value.as_string or "").strip()
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items() if not isinstance(one, CodeBlock) or _plain(one)}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(one) for one in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _property_text(kind: properties.Property, value: Any, scope: Scope) -> Text:
    if isinstance(kind, properties.ListProperty) and kind.element_type is int and value:
        return value_text([int(one) if isinstance(one, bool) else one for one in value], scope)  # as it is loaded
    if isinstance(value, str) and isinstance(kind, properties.LambdaProperty):
        return lambda_text(value, scope)
    if isinstance(value, str) and isinstance(kind, properties.DataProperty):
        return scope[value]
    if isinstance(value, str) and kind.dtype in (None, object):
        return _untyped_text(value, scope)
    return value_text(value, scope)


def _untyped_text(value: str, scope: Scope) -> Text:
    """The factor of a Gemm may be a name or code. After loading it may also be a formula or a complex number."""
    if value.isidentifier():
        return scope[value]
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return formula(symbolic.deserialize_symbolic(value), scope) if "$" in value else repr(ast.literal_eval(value))
    return Phrase("`", code_text(CodeBlock(value, dace.Language.CPP), scope), "`")


def constant_text(desc: data.Data, value: Any, scope: Scope) -> Text:
    if isinstance(value, str):  # DaCe saves NumPy's scalars so
        with contextlib.suppress(ValueError, TypeError):
            value = desc.dtype.type({"True": True, "False": False}.get(value, value))
    return value_text(value, scope)


def value_text(value: Any, scope: Scope) -> Text:
    if isinstance(value, dace.serialize.SerializableObject):
        raise unloaded(value.typename)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        saved = dace.serialize.to_json(value)
        return saved if isinstance(saved, str) else value.name + _arguments(saved)
    if value is None or isinstance(value, bool | int | float | complex):
        return repr(value)
    if isinstance(value, str):
        return json.dumps(value) if '"' not in value else ascii(value)
    if isinstance(value, sympy.Basic | symbolic.SymExpr):
        return formula(value, scope)
    if isinstance(value, dace.typeclass):
        return type_text(value)
    if isinstance(value, subsets.Subset):
        return subset_text(value, scope)
    if isinstance(value, CodeBlock):
        return Phrase(f"{value.language.name}(", code_text(value, scope), ")")
    if isinstance(value, np.ndarray):
        return _array_text(value)
    if isinstance(value, dict):
        entries = [(key, one) for key, one in value.items() if not isinstance(one, CodeBlock) or _plain(one)]
        return listed((Phrase(f"{key}: ", value_text(one, scope)) for key, one in entries), "{}", unordered=True)
    if isinstance(value, set | frozenset):
        return listed((value_text(one, scope) for one in value), "{}", unordered=True)
    if isinstance(value, list | tuple):
        return listed((value_text(one, scope) for one in value), "()")
    if isinstance(value, data.Data):
        return Phrase("(", Phrase(*descriptor(value, scope), separator=" "), ")")
    if hasattr(value, "__properties__"):
        return Phrase(type(value).__name__, listed(details_of(value, scope), "()"))
    if dataclasses.is_dataclass(value):
        return Phrase(type(value).__name__, value_text(vars(value), scope))
    return json.dumps(dace.serialize.to_json(value), sort_keys=True, default=dace.serialize.to_json)


def _arguments(saved: dict[str, Any]) -> str:
    fields = ", ".join(f"{key}={value}" for key, value in sorted(saved.items()) if key != "type")
    return f"({fields})" if fields else ""


def _array_text(array: np.ndarray) -> str:
    values = repr(array.tolist())
    return values if array.size <= _MOST_ELEMENTS else f"sha256({hashlib.sha256(values.encode()).hexdigest()})"


def descriptor(desc: data.Data, scope: Scope) -> list[Text]:
    """The type and shape, and whatever is not as in a plain row-major array."""
    if not isinstance(desc, data.Data):
        raise unloaded(getattr(desc, "typename", "container"))
    skipped = {"dtype", "shape", "transient"}
    if isinstance(desc, data.Array):
        packed = [sympy.Mul(*desc.shape[axis + 1 :]) for axis in range(len(desc.shape))]
        skipped |= {"strides"} if all(map(are_equal, desc.strides, packed)) else set()
        skipped |= {"total_size"} if are_equal(desc.total_size, sympy.Mul(*desc.shape)) else set()
        skipped |= set() if desc.optional else {"optional"}  # simplify() turns None into False
    if not any(offset != 0 for offset in getattr(desc, "offset", ())):
        skipped.add("offset")
    shape = "" if isinstance(desc, data.Scalar) else listed((formula(size, scope) for size in desc.shape), "[]")
    kind = [] if type(desc) in (data.Array, data.Scalar) else [type(desc).__name__]
    if isinstance(desc, data.Structure):
        skipped.add("members")
        members = [Phrase(f"{name}: ", value_text(member, scope)) for name, member in desc.members.items()]
        return [*kind, Phrase(listed(members, "{}"), shape), *details_of(desc, scope, skipped)]
    return [*kind, Phrase(type_text(desc.dtype), shape), *details_of(desc, scope, skipped)]


def declaration(keyword: str, name: Text, details: list[Text]) -> Line:
    return Line(Phrase(f"{keyword} ", name, ":"), details, sort_key=Phrase(name))


def are_equal(one: Any, other: Any) -> bool:
    """Symbols of one name are the same here, whatever SymPy assumes of each."""
    one, other = (sympy.sympify(getattr(side, "expr", side)) for side in (one, other))
    if one == other:
        return True
    difference = one - other
    by_name = {symbol: sympy.Symbol(symbol.name, integer=True) for symbol in difference.free_symbols}
    return bool(sympy.expand(difference.xreplace(by_name)) == 0)


def unloaded(what: Any) -> MmaError:
    return MmaError(
        f"The graph holds a placeholder for a {what} that DaCe has not loaded: import what defines it first."
    )
