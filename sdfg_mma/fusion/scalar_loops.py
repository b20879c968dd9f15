"""Loops over single elements that branch or loop further. DaCe makes a map of each whose passes are independent."""

import warnings
from collections.abc import Callable

import dace
from dace import data, nodes
from dace.sdfg.state import LoopRegion

from sdfg_mma.graph.scopes import loops_around, states_in_order
from sdfg_mma.graph.uses import Uses


def is_triangular(loop: LoopRegion) -> bool:
    """Whether the bounds of a loop within it depend on its variable."""
    inner = (one for one in loop.all_control_flow_regions() if isinstance(one, LoopRegion) and one is not loop)
    return any(loop.loop_variable in code.get_free_symbols() for one in inner for code in one.get_meta_codeblocks())


def map_scalar_loops(sdfg: dace.SDFG, is_wanted: Callable[[LoopRegion], bool]) -> bool:
    """The outermost that it can, since each thread then runs those within. Returns whether there was any."""
    loops = [one for one in sdfg.all_control_flow_regions() if isinstance(one, LoopRegion)]
    mapped = set[LoopRegion]()
    for loop in sorted(filter(_is_scalar, filter(is_wanted, loops)), key=lambda one: len(loops_around(one))):
        from dace.transformation.interstate import LoopToMap  # slow to import

        is_outermost = loop.sdfg is sdfg and mapped.isdisjoint(loops_around(loop))
        if is_outermost and not _may_carry_values(loop) and LoopToMap.can_be_applied_to(sdfg, loop=loop):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using sets for connectors")  # DaCe's own
                LoopToMap.apply_to(sdfg, loop=loop, verify=False, save=False)
            sdfg.reset_cfg_list()
            mapped.add(loop)
    return bool(mapped)


def _is_scalar(loop: LoopRegion) -> bool:
    """A guard could only trap in a kernel, and `+=` on an edge would become an atomic."""
    sdfg = loop.sdfg
    for state in loop.states():
        for node in state.nodes():
            if isinstance(node, nodes.AccessNode):
                if type(node.desc(sdfg)) not in (data.Array, data.Scalar):
                    return False
            elif not isinstance(node, nodes.Tasklet) or node.has_side_effects(sdfg):
                return False
        if any(edge.data.data and (edge.data.wcr or edge.data.subset.num_elements() != 1) for edge in state.edges()):
            return False
    return True


def _may_carry_values(loop: LoopRegion) -> bool:
    """In the two ways that DaCe does not look for: through a temporary of its own, and into a condition."""
    uses, inside, first_writes = Uses(loop.sdfg), set(loop.states()), dict[str, dace.SDFGState]()
    regions = (block for block in loop.all_control_flow_blocks() if hasattr(block, "get_meta_codeblocks"))
    tested = {name for region in regions for code in region.get_meta_codeblocks() for name in code.get_free_symbols()}
    for state in (state for state in states_in_order(loop.sdfg) if state in inside):
        for access in sorted(state.data_nodes(), key=state.in_degree):
            name, desc = access.data, access.desc(loop.sdfg)
            if state.in_degree(access) and name in tested:
                return True
            if desc.transient and inside.issuperset(uses.accesses[name].values()):
                if state.in_degree(access) and not any(edge.data.dynamic for edge in state.in_edges(access)):
                    first_writes.setdefault(name, state)
                is_set = name in first_writes and state in first_writes[name].parent_graph.states()
                if not is_set or desc.total_size != 1 or name in uses.in_control_flow:
                    return True
    return False
