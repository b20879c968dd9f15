"""Basic indexing. DaCe clamps no slice, wraps only literal indices, and drops every axis of length one."""

import ast
import contextlib
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import dace
import sympy
from dace import data, subsets
from dace.frontend.python.memlet_parser import MemletExpr

from sdfg_mma.codegen.guards import wrapped
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.assumptions import NEGATIVE
from sdfg_mma.frontend.control import Control
from sdfg_mma.graph.extents import exact

ZERO = dace.symbol("mma_zero")  # which every call passes
Item: TypeAlias = tuple[Any, Any, Any] | sympy.Expr | None  # start, stop and step; an index; or a new axis


@dataclass(frozen=True)
class Index:
    """A subscript as DaCe's visitor would parse it, but within the array's bounds and with steps that are positive."""

    items: Any
    is_basic: bool = True
    flipped: tuple[int, ...] = ()  # the result's axes that run backwards

    @property
    def as_syntax(self: Any) -> ast.Constant:
        return ast.Constant(self)

    @property
    def axes(self) -> list[int | None]:
        """For each axis of the result the array's, or None if it is new."""
        own = (item for item in self.items if item is not None)
        numbers = iter(range(sum(1 for _ in own)))
        paired = [(item, None if item is None else next(numbers)) for item in self.items]
        return [axis for item, axis in paired if item is None or isinstance(item, tuple)]


class Indexing(Control):
    def index_into(self, name: str, node: ast.Subscript) -> Index:
        parsed = self._parse_subscript_slice(node.slice)
        self._define_promoted()
        given = [self._plain(item) for item in (parsed if isinstance(parsed, tuple) else (parsed,))]
        if any(item is NotImplemented for item in given):
            return Index(self._beside_arrays(name, node, parsed, given), is_basic=False)
        shape = self.sdfg.arrays[name].shape
        missing = len(shape) - sum(item is not None and item is not Ellipsis for item in given)
        if missing < 0 or sum(item is Ellipsis for item in given) > 1:
            raise MmaError(f"{self.place(node)}: there are too many indices for {len(shape)} dimensions: drop some.")
        at = next((place for place, item in enumerate(given) if item is Ellipsis), len(given))
        given[at : at + 1] = [(None, None, None)] * missing
        items: list[Item] = []
        flipped, axis = [], 0
        for item in given:
            if isinstance(item, tuple) and item[2] is not None and item[2].is_negative:
                flipped.append(len(Index(items).axes))
            items.append(item if item is None else self._within(item, exact(shape[axis]), node, axis))
            axis += item is not None
        return Index(tuple(items), True, tuple(flipped))

    def visit_Subscript(self, node: ast.Subscript, inference: bool = False) -> Any:
        values = self._gettype(node.value)
        name = values[0][0]
        if len(values) > 1 or inference or not self.is_array(name):
            value = name if len(values) == 1 else tuple(value for value, _ in values)
            return super().visit_Subscript(_subscript(value, node.slice, node), inference)
        index = self.index_into(name, node)
        with self.unshadowed(name):
            result = super().visit_Subscript(_subscript(name, index.as_syntax, node))
        return self.flip(result, index.flipped) if index.flipped else result

    @contextlib.contextmanager
    def unshadowed(self, array: str | None) -> Iterator[None]:
        """An array may be named after a variable that has since been bound to another, and DaCe looks up both alike."""
        other = self.variables.pop(array) if self.variables.get(array, array) != array else None
        yield
        if other is not None:
            self.variables[array] = other

    def is_array(self, name: Any) -> bool:
        desc = self.sdfg.arrays.get(name) if isinstance(name, str) else None
        return type(desc) in (data.Array, data.ArrayView)

    def flip(self, name: str, axes: tuple[int, ...]) -> str:
        raise NotImplementedError

    def index_array(self, node: ast.AST, given: Any, extent: sympy.Expr) -> Any:
        raise NotImplementedError

    def _parse_subscript_slice(self, index: Any, multidim: bool = False) -> Any:
        if isinstance(index, ast.Constant) and isinstance(index.value, Index):
            return index.value.items
        return super()._parse_subscript_slice(index, multidim)

    def _add_read_slice(self, array: str, node: ast.Subscript, expr: MemletExpr) -> str:
        index, lengths = getattr(node.slice, "value", None), expr.subset.size()
        if (
            not isinstance(index, Index)
            or not index.is_basic
            or all(a is not None and lengths[a] != 1 for a in index.axes)
        ):
            return str(super()._add_read_slice(array, node, expr))
        desc = self.sdfg.arrays[array]
        shape = [1 if axis is None else lengths[axis] for axis in index.axes]
        strides = [1 if axis is None else desc.strides[axis] * expr.subset[axis][2] for axis in index.axes]
        return self.add_view(array, shape, strides, expr.subset)

    def add_view(self, array: str, shape: list[Any], strides: list[Any], part: subsets.Range | None = None) -> str:
        desc = self.sdfg.arrays[array]
        name, view = self.sdfg.add_view(array, shape, desc.dtype, desc.storage, strides=strides, find_new_name=True)
        part, whole = part or subsets.Range.from_array(desc), subsets.Range.from_array(view)
        self.views[name] = array, dace.Memlet(data=array, subset=str(part), other_subset=str(whole))
        self.variables[name] = name
        return str(name)

    # ---- one item

    def _plain(self, item: Any) -> Any:
        """With SymPy's values. NotImplemented for an array or a list."""
        item = item.value if isinstance(item, ast.Constant) else item
        item = (item.start, item.stop, item.step) if isinstance(item, slice) else item
        if isinstance(item, tuple) and len(item) == 3:
            bounds = tuple(map(self._plain, item))
            return NotImplemented if any(bound is NotImplemented for bound in bounds) else bounds
        if item is None or item is Ellipsis:
            return item
        if isinstance(item, str) and item in self.sdfg.symbols:
            return dace.symbol(item, self.sdfg.symbols[item])
        is_number = isinstance(item, numbers.Integral | sympy.Expr) and not isinstance(item, bool)
        if not is_number:
            return NotImplemented
        # DaCe takes the variable of any loop that does not start at zero for positive.
        counters = (one for one in exact(item).free_symbols if one.name in self.bindings)
        return exact(item).xreplace({one: dace.symbol(one.name, getattr(one, "dtype", dace.int64)) for one in counters})

    def _beside_arrays(self, name: str, node: ast.Subscript, parsed: Any, given: list[Any]) -> Any:
        """Index arrays wrap, and the items beside them get their bounds too."""
        shape, items = self.sdfg.arrays[name].shape, list(parsed) if isinstance(parsed, tuple) else [parsed]
        places = [place for place, item in enumerate(given) if item is not None]
        axis = 0
        for place in places if len(places) <= len(shape) + (Ellipsis in given) else ():
            if self._is_mask(items[place]) and len(self.sdfg.arrays[items[place]].shape) != len(shape):
                raise MmaError(f"{self.place(node)}: this mask covers only some axes: use np.where, which broadcasts.")
            if (item := given[place]) is NotImplemented:
                items[place] = self.index_array(node, items[place], exact(shape[axis]))
            elif isinstance(item, tuple) and item[2] is not None and item[2].is_negative:
                raise MmaError(f"{self.place(node)}: a negative step stands beside an index array: take them in turn.")
            elif item is not Ellipsis:
                items[place] = self._within(item, exact(shape[axis]), node, axis)
            axis += len(shape) - len(places) + 1 if item is Ellipsis else 1
        return tuple(items) if isinstance(parsed, tuple) else items[0]

    def _is_mask(self, item: Any) -> bool:
        return self.is_array(item) and self.sdfg.arrays[item].dtype == dace.bool_

    def _within(self, item: Any, extent: sympy.Expr, node: ast.Subscript, axis: int) -> Item:
        if not isinstance(item, tuple):
            complaint = f"an index lies outside axis {axis}"
            if not self.parsing.is_known(self.parsing.resolved(item)):
                self.guard([item + extent, extent - 1 - item], node, complaint)
                return wrapped(item, extent)
            item = self._wrapped(item, extent, self.site(node, axis))
            for end, margin in enumerate((item, extent - 1 - item)):
                self.requires(margin, node, complaint)
                if None in self.parsing.frames and not self.assumes(margin, self.site(node, axis, "outside", end)):
                    self.guard([margin], node, complaint)  # only the data tell whether the program gets here
            return item
        start, stop, step = item[0], item[1], sympy.S.One if item[2] is None else item[2]
        if not step.is_negative:
            self.requires(step - 1, node, "the step of a slice must be positive, or a negative constant")
        if extent.is_number and all(bound is None or bound.is_number for bound in (start, stop, step)):
            steps = range(extent)[_as_slice(start, stop, step)][:: -1 if step < 0 else 1]
            return (steps[0], steps[-1] + 1, steps.step if len(steps) > 1 else 1) if steps else self._nothing()
        if step.is_negative:  # its ends, from the other side
            start, stop = (
                None if bound is None else self._wrapped(bound, extent, self.site(node, axis, end)) + 1
                for end, bound in (("low", stop), ("high", start))
            )
        low, high = (
            usual
            if bound is None
            else self._bound(bound, extent, self.site(node, axis, end), wraps=not step.is_negative)
            for end, bound, usual in (("start", start, sympy.S.Zero), ("stop", stop, extent))
        )
        if not self.assumes(extent - high, self.site(node, axis, "past the end")):
            high = sympy.Min(high, extent)
        if (high - low).is_number and high - low <= 0:
            return self._nothing()
        if not self.assumes(high - low, self.site(node, axis, "empty")):
            low = sympy.Min(low, high)
        margins = [
            one for one in (low, high - low, extent - high) if not self.parsing.is_known(self.parsing.resolved(one))
        ]
        self.guard(margins, node, "a slice that depends on data must lie within its array")
        if step.is_negative and step != -1:
            low += dace.symbolic.CMod(high - low - 1 - step, -step)
        return low, high, abs(step) if step.is_negative else step

    def _wrapped(self, index: sympy.Expr, extent: sympy.Expr, site: tuple) -> sympy.Expr:
        if index.is_negative:
            return index + extent
        if self.assumes(index, (*site, NEGATIVE)):
            return index
        return wrapped(index, extent)

    def _bound(self, bound: sympy.Expr, extent: sympy.Expr, site: tuple, *, wraps: bool) -> sympy.Expr:
        bound = self._wrapped(bound, extent, site) if wraps else bound
        return bound if self.assumes(bound, (*site, "before the start")) else sympy.Max(0, bound)

    def _nothing(self) -> Item:
        return 0, self.zero(), 1

    def zero(self) -> dace.symbol:
        """DaCe has no array whose size is a literal zero."""
        if ZERO.name not in self.sdfg.symbols:
            self.sdfg.add_symbol(ZERO.name, ZERO.dtype)
        self.globals[ZERO.name] = ZERO
        self.parsing.fixed.add(ZERO.name)
        return ZERO

    def _define_promoted(self) -> None:
        for scalar, symbol in self.promoted_scalars.items():
            self.parsing.definitions[symbol.name] = self.parsing.resolved(dace.symbol(scalar))


def _as_slice(*bounds: sympy.Expr | None) -> slice:
    return slice(*(None if bound is None else int(bound) for bound in bounds))


def _subscript(value: Any, index: Any, like: ast.Subscript) -> ast.Subscript:
    """DaCe's visitor takes a value that is no syntax as already visited."""
    return ast.copy_location(ast.Subscript(value, index, getattr(like, "ctx", ast.Load())), like)
