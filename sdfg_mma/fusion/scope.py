"""One level of a state, and the tensors that its edges stand for."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dace
import sympy
from dace import data, nodes, subsets
from dace.sdfg import utils

from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import canonical, provably_equal, range_length, substitute, symbols_of
from sdfg_mma.graph.scopes import access_of, subset_in
from sdfg_mma.graph.uses import Uses
from sdfg_mma.product.flattening import HOST_STORAGES
from sdfg_mma.product.reading import declared_types, may_be_factor, tensor_at
from sdfg_mma.product.tensor import Mode, Tensor


class Unfusable(MmaError):
    """Says why, in words that follow "... stays apart, since"."""


@dataclass(frozen=True)
class Axis:
    """The values of a map's parameter or a loop's variable."""

    start: sympy.Expr
    last: sympy.Expr
    step: sympy.Expr
    dtype: dace.typeclass
    is_backwards: bool = False  # whether a loop takes them from the last to the first

    @functools.cached_property
    def count(self) -> sympy.Expr:
        return range_length(self.start, self.last, self.step)


def over_iterations(tensor: Tensor, axes: dict[str, Axis], indices: dict[str, str] | None = None) -> Tensor:
    """All that a tensor covers as the axes run. Each becomes an index, by default of the same name."""
    single = {name: axis.start for name, axis in axes.items() if axis.count == 1}
    tensor = tensor.substituted(single) if single else tensor
    ranges, own = list(tensor.ranges), list(tensor.indices)
    for place, (bounds, length) in enumerate(zip(tensor.ranges, tensor.lengths, strict=True)):
        if not (names := list(symbols_of(bounds).keys() & axes.keys())):
            continue
        name, at, axis = names[0], bounds[0], axes[names[0]]
        origin, slope = (0, sympy.S.One) if at.is_Symbol else _origin_and_slope(at, name)
        if names[1:] or length != 1 or not (slope * axis.step).is_number or not slope * axis.step > 0:
            raise Unfusable(f"it does not step through {tensor.name} evenly and forwards")
        ranges[place] = origin + slope * axis.start, origin + slope * axis.last, slope * axis.step
        own[place] = (indices or {}).get(name, name)
    return dataclasses.replace(tensor, ranges=tuple(ranges), indices=tuple(own))


def swept(tensor: Tensor, axes: dict[str, Axis], indices: dict[str, str] | None = None) -> Tensor:
    """As `over_iterations`, for any addresses that are linear in the axes."""
    if symbols_of(tensor.desc.free_symbols).keys() & axes.keys():
        raise Unfusable(f"the size of {tensor.name} changes between iterations")
    if not symbols_of(tensor.sizes).keys() & axes.keys():
        return tensor
    if not tensor.affine:
        with contextlib.suppress(Unfusable):
            return over_iterations(tensor, axes, indices)
    address, modes = tensor.start, list(tensor.modes.values())
    for name, axis in axes.items():
        slope = _origin_and_slope(address, name)[1]
        if slope != 0 or axis.count == 1:
            address = substitute(address, {name: axis.start})
        if slope != 0 and axis.count != 1:
            modes.append(Mode((indices or {}).get(name, name), axis.count, slope * axis.step))
    if tensor.is_table or symbols_of([address, *(size for mode in modes for size in mode[1:])]).keys() & axes.keys():
        raise Unfusable(f"it does not step through {tensor.name} evenly")
    whole = Tensor.of(tensor.name, tensor.desc, ()).ranges
    ranges = tuple(hull(own, axes) or dimension for own, dimension in zip(tensor.ranges, whole, strict=True))
    covering = dataclasses.replace(tensor, ranges=ranges, affine=None)
    return covering.with_modes(modes, sympy.expand(address - covering.corner))


def hull(bounds: tuple[sympy.Expr, ...], axes: dict[str, Axis]) -> Any:
    """The range that holds one for all values of the axes; None unless it moves by constant steps."""
    low, high, _ = bounds
    for name in symbols_of(bounds).keys() & axes.keys():
        slope, axis = _origin_and_slope(low, name)[1], axes[name]
        ends = axis.start, axis.last if axis.step == 1 else axis.start + axis.step * (axis.count - 1)
        if not slope.is_number or slope == 0 or not provably_equal(slope, _origin_and_slope(high, name)[1]):
            return None
        low, high = (
            substitute(own, {name: end}) for own, end in zip((low, high), ends[:: int(sympy.sign(slope))], strict=True)
        )
    return low, high, sympy.S.One


def never_meet(one: Tensor, other: Tensor, name: str, axes: dict[str, Axis]) -> bool:
    """Whether along some dimension each pass ends before the next begins, forwards or backwards."""
    following = {name: dace.symbol(name) + axes[name].step}
    for windows in zip(one.ranges, other.ranges, strict=True):
        if symbols_of(itertools.chain(*windows)).keys() & axes.keys() != {name}:
            continue
        ends = [(start, last) for (start, _, _), (_, last, _) in itertools.product(windows, windows)]
        forwards = [canonical(substitute(start, following) - last) for start, last in ends]
        backwards = [canonical(start - substitute(last, following)) for start, last in ends]
        if any(all(gap.is_number and gap > 0 for gap in gaps) for gaps in (forwards, backwards)):
            return True
    return False


def _origin_and_slope(at: sympy.Expr, name: str) -> tuple[sympy.Expr, sympy.Expr]:
    origin = substitute(at, {name: 0})
    slope = sympy.expand(substitute(at, {name: 1}) - origin)
    return origin, slope if provably_equal(at, origin + slope * dace.symbol(name)) else sympy.S.Zero


class Scope:
    """The top of a state, or the inside of maps that hold nothing but each other. It never changes the graph."""

    def __init__(
        self, state: dace.SDFGState, uses: Uses, *, is_body: bool = False, arguments: Mapping[str, str] | None = None
    ) -> None:
        self.is_general = False  # whether its statements may reduce, reshape, and gather
        self._arguments = arguments or {}  # in a map's nested body: the program's scalar argument at each connector
        self.state, self.uses, self.is_body, self.outer = state, uses, is_body, self
        self.declared, self._children = ChainMap(declared_types(state)), state.scope_children()
        self.children: dict[nodes.Node, None] = dict.fromkeys(self._children[None])
        self.entries: list[nodes.MapEntry] = []
        self.exits: list[nodes.MapExit] = []
        self.axes: dict[str, Axis] = {}
        self.widened: dict[str, dace.typeclass] = {}  # the types that temporaries are about to get

    def general(self) -> "Scope":
        twin = copy.copy(self)
        twin.is_general = True
        return twin

    def inside(self, entry: nodes.MapEntry) -> "Scope":
        body, children = copy.copy(self), [entry]
        body.outer, body.is_body, body.entries, body.exits, body.axes = self, True, [], [], {}
        body.declared = self.declared.new_child()
        while len(children) == 1 and isinstance(children[0], nodes.MapEntry):
            body._enter(children[0])
            children = [node for node in self._children[children[0]] if node is not body.exits[-1]]
        leaving = self.state.out_edges(body.entries[-1])
        if not children or any(edge.data.data and edge.dst is body.exits[-1] for edge in leaving):
            raise Unfusable("its body copies without a node")
        body.children = dict.fromkeys(children)
        return body

    def _enter(self, entry: nodes.MapEntry) -> None:
        if entry.free_symbols & self.axes.keys():
            raise Unfusable("its range is not fixed")
        given = {edge.dst_conn: self._argument(edge) for edge in utils.dynamic_map_inputs(self.state, entry)}
        self.axes |= {name: Axis(value, value, sympy.S.One, value.dtype) for name, value in given.items()}
        known = {name: self.declared[name] for name in entry.free_symbols if name in self.declared}
        try:
            types = entry.new_symbols(self.state.sdfg, self.state, known)
        except TypeError:  # at a bound such as N - k - NB
            types = dict.fromkeys(entry.map.params, dace.int64)
        for name, bounds in zip(entry.map.params, entry.map.range.ndrange(), strict=True):
            start, last, step = (substitute(bound, given) for bound in bounds)
            if step.is_negative:
                raise Unfusable("it runs backwards")
            self.axes[name] = Axis(start, last, step, types[name])
            self.declared[name] = types[name]
        self.entries.append(entry)
        self.exits.append(self.exit_of(entry))

    def argument_for(self, name: str) -> str | None:
        """The program's scalar argument that this container is, if a factor may name that as it would a symbol."""
        if name not in self.state.sdfg.arrays or self.uses.is_written(name):
            return None
        return name if may_be_factor(self.state.sdfg, name) else self._arguments.get(name)

    def _argument(self, edge: Any) -> dace.symbol:
        """A range may name a scalar argument, as it would a symbol."""
        name = edge.data.data
        if not may_be_factor(self.state.sdfg, name) or self.uses.is_written(name):
            raise Unfusable("its range is not fixed")
        return dace.symbol(name, self.dtype(name))

    def exit_of(self, entry: nodes.EntryNode) -> nodes.ExitNode:
        return next(node for node in self._children[entry] if isinstance(node, nodes.ExitNode))

    def contents(self, node: nodes.Node) -> list[nodes.Node]:
        """A node, and all within it."""
        return [node, *(inner for child in self._children.get(node, ()) for inner in self.contents(child))]

    @property
    def nodes(self) -> list[nodes.Node]:
        """Of the maps, from entry to exit."""
        return self.contents(self.entries[0])

    # ---- tensors

    def dtype(self, name: str) -> dace.typeclass:
        return self.widened.get(name) or self.state.sdfg.arrays[name].dtype

    def tensor(self, access: Any, region: subsets.Range | None) -> Tensor:
        if not isinstance(access, nodes.AccessNode) or access.data in self.state.sdfg.constants_prop:
            raise Unfusable("an operand of it is no container")
        return self.checked(tensor_at(self.state, access, region, "an operand"))

    def tensor_on(self, edge: Any) -> Tensor:
        return self.tensor(access_of(self.state, edge), edge.data.subset)

    def checked(self, tensor: Tensor) -> Tensor:
        if tensor.desc.storage not in (*HOST_STORAGES, dace.StorageType.GPU_Global):
            raise Unfusable(f"{tensor.name} is in {tensor.desc.storage.name} storage")
        tensor.desc.dtype = self.widened.get(tensor.name, tensor.dtype)
        return tensor

    def read_again(self, result: Tensor) -> Tensor:
        """What a result held before, which the graph reads without an edge."""
        writers = self.state.in_edges(result.access)
        # The statements of a body take turns once it is batched.
        take_turns = self.is_body and (result.access in self.children or all(e.src in self.exits for e in writers))
        if isinstance(result.desc, data.View) or (len(writers) > 1 and not take_turns):
            raise Unfusable(f"it adds to {result.name}, which is a view or has other writers")
        access = nodes.AccessNode(result.name, result.access.debuginfo)
        access.setzero = result.access.setzero
        return dataclasses.replace(result, access=access)

    def past_views(self, tensor: Tensor, *, reshapes: bool = False) -> Tensor:
        """In the container that it is a slice of. A view that reinterprets stays, and by default one that reshapes."""
        state, view = self.state, tensor.access
        if not isinstance(tensor.desc, data.View) or view not in self.children:
            return tensor
        link = utils.get_view_edge(state, view)
        reads = link is not None and link.dst is view
        only_passes = (state.in_edges(view) if reads else state.out_edges(view)) == [link]
        only_passes = only_passes and (reads or state.in_degree(view) == 1)
        if not only_passes or link.data.wcr or any(edge.data.is_empty() for edge in state.all_edges(view)):
            return tensor
        path = state.memlet_path(link)
        viewed = path[0].src if reads else path[-1].dst
        whole = self.tensor(viewed, subset_in(viewed, link))
        if not tensor.affine and (axes := whole.axes_of_slice(tensor.desc)) is not None:
            return self.past_views(tensor.within(whole, axes), reshapes=reshapes)
        is_addressable = whole.dtype == tensor.dtype and 1 in whole.desc.strides and not tensor.is_table
        if not (reshapes and self.is_general and is_addressable and isinstance(whole.desc, data.Array)):
            return tensor
        reshaped = dataclasses.replace(whole, late=tensor.late).with_modes(tensor.modes.values(), tensor.start)
        return self.past_views(reshaped, reshapes=True)
