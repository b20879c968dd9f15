"""Ranges of maps that DaCe cannot handle as they are."""

import dace
import sympy
from dace import nodes, subsets
from dace.symbolic import symstr

from sdfg_mma.graph.extents import exact, forwards, symbols_of


def run_maps_forwards(sdfg: dace.SDFG) -> None:
    """The iterations of a map have no order, and DaCe launches none of one with a negative step."""
    for entry, _ in sdfg.all_nodes_recursive():
        if isinstance(entry, nodes.MapEntry) and entry.map.schedule != dace.ScheduleType.Sequential:
            for axis, bounds in enumerate(entry.map.range.ndrange()):
                if exact(bounds[2]).is_negative:
                    entry.map.range[axis] = forwards(*map(exact, bounds))


def name_tangled_bounds(sdfg: dace.SDFG) -> None:
    """Gives a symbol to each bound such as `N - k - NB`. DaCe's type inference fails to sort terms of equal factors."""
    for entry, state in list(sdfg.all_nodes_recursive()):
        if isinstance(entry, nodes.MapEntry) and state.entry_node(entry) is None:
            ranges = entry.map.range.ndrange()
            tangled = {exact(bound) for bounds in ranges for bound in bounds if _is_tangled(exact(bound))}
            tangled = {one for one in tangled if not symbols_of([one]).keys() & entry.in_connectors.keys()}
            if tangled:
                add = state.sdfg.add_symbol
                names = {one: add("mma_bound", dace.int64, find_new_name=True) for one in sorted(tangled, key=str)}
                assignments = {name: symstr(bound) for bound, name in names.items()}
                region = state.parent_graph
                region.add_state_before(state, "bounds", region.start_block is state, assignments=assignments)
                symbols = {bound: dace.symbol(name, dace.int64) for bound, name in names.items()}
                entry.map.range = subsets.Range([[symbols.get(exact(one), one) for one in bounds] for bounds in ranges])


def _is_tangled(bound: sympy.Expr) -> bool:
    for total in bound.atoms(sympy.Add):
        factors = [term.as_coeff_Mul()[0] for term in total.args if term.is_Mul]
        factors = [factor for factor in factors if factor != 1]
        if len(set(factors)) < len(factors):
            return True
    return False
