"""Whether what an edge reads is the same in every pass of a loop."""

from collections.abc import Iterable, Iterator
from typing import Any

import dace
from dace import data, nodes
from dace.sdfg import utils
from dace.sdfg.state import LoopRegion, ReturnBlock

from sdfg_mma.graph.scopes import access_of, enclosing_maps, is_view, loops_around, root_of_access


def outermost_loop_keeping(state: dace.SDFGState, edge: Any, more_symbols: Iterable[Any] = ()) -> LoopRegion | None:
    """Within the edge's own graph. Control leaves such a loop only at its end, or by a `break`."""
    access = access_of(state, edge)
    symbols = {str(symbol) for symbol in (*more_symbols, *edge.data.free_symbols, *_symbols_behind(state, access))}
    owner, name = root = root_of_access(state, access)
    in_maps = {param for entry in enclosing_maps(state, edge.dst) for param in entry.params}
    if _may_alias(owner.arrays[name]) or symbols & in_maps:
        return None
    keeping = (one for one in loops_around(state) if not (symbols & _assigned(one) or _may_write(one, root)))
    return next(keeping, None)


def _symbols_behind(state: dace.SDFGState, access: nodes.AccessNode) -> Iterator[Any]:
    """Those of its container, and of whatever that is a view of."""
    yield from access.desc(state.sdfg).free_symbols
    if is_view(state, access):
        link = utils.get_view_edge(state, access)
        yield from link.data.free_symbols
        yield from _symbols_behind(state, utils.get_view_node(state, access))


def _assigned(loop: LoopRegion) -> set[str]:
    names = {name for edge in loop.all_interstate_edges() for name in edge.data.assignments}
    return names | {one.loop_variable for one in loop.all_control_flow_regions() if isinstance(one, LoopRegion)}


def _may_write(loop: LoopRegion, root: tuple[dace.SDFG, str]) -> bool:
    """A callback can reach any array."""
    if any(isinstance(block, ReturnBlock) for block in loop.all_control_flow_blocks()):
        return True
    for state in loop.states():
        for access in state.data_nodes():
            if access.data == "__pystate":
                return True
            if any(edge.data.data for edge in state.in_edges(access)) and not is_view(state, access):
                owner, name = written = root_of_access(state, access)
                if written == root or _may_alias(owner.arrays[name.split(".")[0]]):
                    return True
    return False


def _may_alias(desc: data.Data) -> bool:
    return type(desc) not in (data.Array, data.Scalar) or desc.may_alias
