"""Python's assignments. In DaCe a name stays with its first array, so `x = A @ x` would overwrite the caller's x."""

import ast
import copy
from typing import Any

import dace
import numpy as np
import sympy
from dace import data
from dace.frontend.python.replacements.utils import sym_type

from sdfg_mma.arch.types import is_element_type
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.arithmetic import Arithmetic
from sdfg_mma.frontend.indexing import Index

_COMPOUND = (ast.For, ast.While, ast.If)


class Retyped(Exception):
    """A scalar has taken a wider value than its first, so the program must be parsed again."""

    __noskipcall__ = True  # or DaCe would make a callback of the function


class Variables(Arithmetic):
    def parse_program(self, program: Any, is_tasklet: bool = False) -> Any:
        self._regions = dict.fromkeys(self.scope_vars, self.sdfg)  # where each name was last bound
        self._stand_ins: dict[str, str] = {}  # copies where NumPy has a view, each with the array that it mirrors
        self._stale: set[str] = set()
        if self.parsing.depth == 1 and not self.map_symbols:
            self.parsing.arguments |= self.scope_arrays.keys()
        bound = [name for statement in ast.walk(program) for name in _bound_by(statement)]
        inside = {name for node in program.body if isinstance(node, _COMPOUND) for name in _bound_within(node)}
        # These keep one array, which each assignment overwrites.
        self._carried = {name for name in inside if bound.count(name) + (name in self.scope_vars) > 1}
        return super().parse_program(program, is_tasklet)

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, _COMPOUND):
            return super().visit(node)
        for name in sorted(_bound_within(node)):
            if self.is_array(own := self._container(name)) and not self.sdfg.arrays[own].transient:
                self._point(name, self.stand_in(self.copy(own), own))
        before = {one.id: self._container(one.id) for one in ast.walk(node) if isinstance(one, ast.Name)}
        result = super().visit(node)
        for name, own in before.items():
            if not isinstance(node, ast.If) and name not in _bound_within(node):  # the next iteration reads it
                self._check_is_fresh(own, node)
        return result

    def visit_Name(self, node: ast.Name) -> Any:
        result = super().visit_Name(node)
        self._check_is_fresh(result, node)
        return result

    # ---- copies that stand for views

    def stand_in(self, name: str, source: str) -> str:
        self._stand_ins[name] = self.root_of(source)
        return name

    def flip(self, name: str, axes: tuple[int, ...]) -> str:
        return self.stand_in(super().flip(name, axes), name)

    def root_of(self, name: str) -> str:
        while name in self.views:
            name = self.views[name][0]
        return name

    def note_write(self, name: str, node: ast.AST) -> None:
        if (root := self.root_of(name)) in self._stand_ins:
            raise MmaError(
                f"{self.place(node)}: this writes through a transpose, a reversal, a reshape or a second name of "
                f"{self._stand_ins[root]}, of which DaCe makes a copy: write to that array itself, or to a .copy()."
            )
        self._stale |= {own for own in self._stand_ins if self._mirrors(own, root)}

    def _mirrors(self, name: str, root: str) -> bool:
        source = self._stand_ins.get(name)
        return source is not None and (source == root or self._mirrors(source, root))

    def _check_is_fresh(self, name: Any, node: ast.AST) -> None:
        if isinstance(name, str) and (root := self.root_of(name)) in self._stale:
            raise MmaError(
                f"{self.place(node)}: this reads a transpose, a reversal, a reshape or a second name of "
                f"{self._stand_ins[root]} after that has changed: take it again here, or take a .copy() before."
            )

    # ---- assignments

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.op, ast.MatMult):
            return super().visit_AugAssign(node)
        source = copy.copy(node.target)
        source.ctx = ast.Load()
        product = self._value_of(ast.copy_location(ast.BinOp(source, node.op, node.value), node))
        return self.store(self._value_of(source), product, node)

    def store(self, name: str, value: Any, node: ast.AST) -> None:
        """name[...] = value"""
        whole = ast.copy_location(ast.Subscript(name, ast.Constant(...), ast.Store()), node)  # type: ignore[arg-type]
        self._assign(node, whole, value, None, None)

    def _visit_assign(self, node: Any, target: Any, op: Any, dtype: Any = None, is_return: bool = False) -> Any:
        if is_return:
            return self._return(node, target)
        if isinstance(target, ast.Tuple | ast.List):
            return self._unpack(node, target)
        is_defined_once = isinstance(target, ast.Name) and op is None and self.bindings[target.id] == 1
        formula = self.formula_of(node.value) if is_defined_once and target.id not in self.scope_vars else None
        results = self._gettype(node.value)
        if len(results) != 1:
            return super()._visit_assign(_with_value(node, tuple(one for one, _ in results)), target, op, dtype)
        self._assign(node, target, results[0][0], op, dtype)
        if formula is not None:
            self.parsing.definitions[self.variables[target.id]] = formula
        return results

    def _unpack(self, node: Any, target: ast.Tuple | ast.List) -> Any:
        values = self._values_of(node.value)
        if len(values) != len(target.elts) or any(isinstance(one, ast.Tuple | ast.List) for one in target.elts):
            return super()._visit_assign(_with_value(node, values[0] if len(values) == 1 else values), target, None)
        # In `a, b = b, a + b`, the first assignment must not change what the second reads.
        names = {part.id for one in target.elts for part in ast.walk(one) if isinstance(part, ast.Name)}
        changed = {self.root_of(own) for name in names if (own := self._container(name))}
        values = tuple(self.copy(one) if self._is_data(one) and self.root_of(one) in changed else one for one in values)
        for one, value in zip(target.elts, values, strict=True):
            self._assign(node, one, value, None, None)
        return [(value, None) for value in values]

    def _return(self, node: Any, target: Any) -> Any:
        """DaCe renames a result's array, which goes wrong if that is returned twice, or from several places."""
        values, seen = list(self._values_of(node.value)), set[str]()
        for place, value in enumerate(values):
            if self._is_data(value):
                is_early = self.cfg_target is not self.sdfg and self._is_named(value)
                values[place] = self.copy(value) if value in seen or is_early else value
                seen.add(value)
        return super()._visit_assign(_with_value(node, tuple(values)), target, None, is_return=True)

    def _assign(self, node: Any, target: Any, value: Any, op: str | None, dtype: Any) -> None:
        self.target_index, name = None, getattr(target, "id", None)
        own = self._container(name)
        if name and (own is None or isinstance(self.sdfg.arrays.get(own), data.Scalar)) and not self.shape_of(value):
            dtype = dtype or self._scalar_type(name, own, value, op)
        is_plain = dtype is None and name not in self.annotated_types
        if name and op is None and self._is_data(value) and (own is None or self._is_data(own)) and own != value:
            if self._bind(name, own, value, is_plain=is_plain):
                return
        elif isinstance(target, ast.Subscript):
            target, own, value = self._indexed(target, value)
        if self.is_array(own):
            if op or isinstance(target, ast.Subscript):
                self.note_write(own, node)
            if op is None and self.is_array(value) and self._needs_cast(own, value):
                value = self.copy(value, self.sdfg.arrays[own].dtype)
            if self.is_array(value) and value != own and self.root_of(value) == self.root_of(own):
                value = value if self.views.get(value, ("",))[0] == own else self.copy(value)  # DaCe sees to that one
        with self.unshadowed(None if own == name or isinstance(target, ast.Name) else own):
            super()._visit_assign(_with_value(node, value), target, op, dtype)
        self.target_index = None

    def _needs_cast(self, own: str, value: str) -> bool:
        """simplify() removes either side of a copy, whatever their types. It keeps the program's arguments."""
        held, given = (self.numpy_type(one) for one in (own, value))
        if held is None or given is None or held == given:
            return False
        if (root := self.root_of(own)) not in self.parsing.arguments or self.sdfg.arrays[root].transient:
            return True
        return not np.can_cast(given, held, "safe" if held.kind in "biu" else "same_kind")

    def _bind(self, name: str, own: str | None, value: str, *, is_plain: bool) -> bool:
        """name = value. False if the value is to be copied into the name's array, as DaCe does."""
        is_shared = self._is_named(value) or not self.sdfg.arrays[value].transient or value in self.views
        if not self.shape_of(value):
            if own is None and (is_shared or not is_plain):  # a number has no aliases
                wanted = self.parsing.scalar_types.get((self.name, name))
                self.variables[name] = self.copy(value, wanted)
                return name not in self.annotated_types or not self.variables.pop(name)
            return False
        if not is_plain or (self.map_symbols and name in self.scope_vars):
            return False
        if own is not None and self._regions.get(name) is not self.cfg_target:
            self._stand_ins = {one: source for one, source in self._stand_ins.items() if own not in (one, source)}
            self._stale.discard(own)
            return False
        aliases = {self.root_of(one) for other in self._carried if (one := self._container(other))}
        if is_shared and (name in self._carried or self.root_of(value) in aliases) and own != value:
            value = self.stand_in(self.copy(value), value)
        self._regions[name] = self.cfg_target
        if own is None and not self.sdfg.arrays[value].transient:
            return False
        self._point(name, value)
        return True

    def _point(self, name: str, array: str) -> None:
        self.variables[name] = array
        self.scope_vars.pop(name, None)  # DaCe would prefer that

    def _indexed(self, target: ast.Subscript, value: Any) -> tuple[ast.Subscript, str | None, Any]:
        """The target with its index parsed, its array, and the value in the order of that."""
        base: Any = target.value
        if isinstance(base, ast.Subscript | ast.Attribute | ast.Call) and not self.map_symbols:
            base = copy.copy(base)
            base.ctx = ast.Load()
            base = self._value_of(base)
        own = base if isinstance(base, str) else self._container(getattr(base, "id", None))
        if not self.is_array(own) or "." in own:
            return target, None, value
        self.target_index = index = self.index_into(own, target)
        if flipped := tuple(
            n for axis in index.flipped if (n := axis - len(index.axes) + len(self.shape_of(value))) >= 0
        ):
            value = self.flip(value, flipped)
        alias = f"{own} itself"  # as no variable can be called
        self.variables[alias] = own
        whole = Index(tuple(item for item in index.items if item is not None)) if index.is_basic else index
        return (
            ast.copy_location(ast.Subscript(ast.Name(alias, ast.Store()), whole.as_syntax, ast.Store()), target),
            own,
            value,
        )

    def _scalar_type(self, name: str, own: str | None, value: Any, op: str | None) -> dace.typeclass | None:
        """After `total = 0`, DaCe would cut all that is added to an integer."""
        if own is None:
            return self.parsing.scalar_types.get((self.name, name))
        held, given = self.sdfg.arrays[own].dtype, self._type_of(value)
        if given is None or not is_element_type(held) or name in self.annotated_types:
            return None
        old, new = (
            dtype.as_numpy_dtype()
            for dtype in (held, dace.float64 if op == "/" and given.as_numpy_dtype().kind in "biu" else given)
        )
        if "bifc".find(old.kind.replace("u", "i").replace("V", "f")) < "bifc".find(
            new.kind.replace("u", "i").replace("V", "f")
        ):
            if not self.sdfg.arrays[own].transient or (
                (self.name, name) in self.parsing.scalar_types
                and self.parsing.scalar_types[self.name, name] == dace.typeclass(new.type)
            ):
                raise MmaError(
                    f"{self.place(self.current_ast_stack[-1])}: {name} is a {old}, and gets a {new}: use another name."
                )
            self.parsing.scalar_types[self.name, name] = dace.typeclass(new.type)
            raise Retyped
        return None

    def _type_of(self, value: Any) -> dace.typeclass | None:
        if self._is_data(value):
            return self.sdfg.arrays[value].dtype
        if isinstance(value, sympy.Basic):
            return sym_type(value)
        return (
            dace.typeclass(np.asarray(value).dtype.type)
            if isinstance(value, int | float | complex | np.number)
            else None
        )

    def _container(self, name: str | None) -> Any:
        own = self.variables.get(name, self.scope_vars.get(name))
        return own if isinstance(own, str) and own in self.sdfg.arrays else None

    def _is_data(self, value: Any) -> bool:
        desc = self.sdfg.arrays.get(value) if isinstance(value, str) else None
        return type(desc) in (data.Array, data.ArrayView, data.Scalar) and is_element_type(desc.dtype)  # type: ignore[union-attr]

    def _is_named(self, value: str) -> bool:
        return any(
            self._container(name) == value
            for name in (*self.bindings, *self.scope_vars)
            if name in self._regions or name in self.bindings
        )

    def _values_of(self, node: Any) -> tuple[Any, ...]:
        parts = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
        return tuple(value for part in parts for value, _ in self._gettype(part))

    def _value_of(self, node: ast.AST) -> Any:
        return self._gettype(node)[0][0]


def _with_value(node: Any, value: Any) -> Any:
    """DaCe's visitor takes a value that is no syntax as already visited."""
    twin = copy.copy(node)
    twin.value = value
    return twin


def _bound_by(node: ast.AST) -> list[str]:
    targets = node.targets if isinstance(node, ast.Assign) else []
    flat = (
        one for target in targets for one in (target.elts if isinstance(target, ast.Tuple | ast.List) else [target])
    )
    return [one.id for one in flat if isinstance(one, ast.Name)]


def _bound_within(node: ast.AST) -> set[str]:
    return {name for inner in ast.walk(node) for name in _bound_by(inner)}
