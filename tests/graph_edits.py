"""Edits to one place of `everyday` and `state_machine`, each of which changes what the graph means."""

import dace
import numpy as np
from compared_graphs import N
from dace import nodes
from dace.properties import CodeBlock
from dace.sdfg.state import ConditionalBlock, LoopRegion

from cases.graphs import nodes_of


def first(sdfg, kind, wanted=lambda _: True):
    return next(filter(wanted, nodes_of(sdfg, kind)))


def memlet(sdfg, wanted):
    moved = (edge.data for edge, _ in sdfg.all_edges_recursive() if isinstance(edge.data, dace.Memlet))
    return next(filter(wanted, moved))


def swap_operands(sdfg, kind, wanted=lambda _: True):
    node, state = next(pair for pair in sdfg.all_nodes_recursive() if isinstance(pair[0], kind) and wanted(pair[0]))
    one, other = state.in_edges(node)
    one.dst_conn, other.dst_conn = other.dst_conn, one.dst_conn


def swap_first_blocks(sdfg):
    (edge,) = sdfg.out_edges(sdfg.start_block)
    sdfg.remove_edge(edge)
    sdfg.add_edge(edge.dst, edge.src, edge.data)
    sdfg.start_block = sdfg.node_id(edge.dst)


def subtraction(node):
    return "-" in node.code.as_string


def transient(sdfg):
    return next(desc for desc in sdfg.arrays.values() if desc.transient and len(desc.shape) == 2)


def setting(find, **values):
    return lambda sdfg: [setattr(find(sdfg), name, value) for name, value in values.items()]


def a_map(sdfg):
    return first(sdfg, nodes.MapEntry, lambda entry: entry.map.range[0][0] == 1).map


def a_sum(sdfg):
    return memlet(sdfg, lambda one: one.wcr)


def a_loop(sdfg):
    return first(sdfg, LoopRegion)


def a_tasklet(sdfg):
    return first(sdfg, nodes.Tasklet, subtraction)


def reverse_a_copy(sdfg):
    state = next(state for state in sdfg.states() if len(state.data_nodes()) == 2)
    state.edges()[0].data._is_data_src = False


EDITS = {
    "subset": setting(lambda g: memlet(g, lambda one: one.data == "A"), subset="0:N, 1:N"),
    "dynamic": setting(a_sum, dynamic=True),
    "volume": setting(a_sum, volume=7),
    "wcr": setting(a_sum, wcr="lambda a, b: a * b"),
    "no_wcr": setting(a_sum, wcr=None),
    "tasklet_operands": lambda g: swap_operands(g, nodes.Tasklet, subtraction),
    "product_operands": lambda g: swap_operands(g, nodes.LibraryNode),
    "implementation": setting(lambda g: first(g, nodes.LibraryNode), implementation="MMA"),
    "code": setting(a_tasklet, code=CodeBlock("__out = __in1 + __in2")),
    "global_code": lambda g: g.append_global_code("#define max min"),
    "connector_type": lambda g: a_tasklet(g).in_connectors.update(__in1=dace.int32),
    "spare_connector": lambda g: a_tasklet(g).add_in_connector("spare"),
    "map_range": setting(a_map, range=dace.subsets.Range([(1, N - 1, 2), (0, N - 1, 1)])),
    "map_parameters": lambda g: a_map(g).params.reverse(),
    "schedule": setting(a_map, schedule=dace.ScheduleType.Sequential),
    "storage": setting(transient, storage=dace.StorageType.CPU_Pinned),
    "lifetime": setting(transient, lifetime=dace.AllocationLifetime.Persistent),
    "strides": setting(transient, strides=(1, N)),
    "offset": setting(transient, offset=(0, 1)),
    "dtype": setting(transient, dtype=dace.float64),
    "setzero": setting(lambda g: first(g, nodes.AccessNode, lambda node: node.data == "A"), setzero=True),
    "symbol_type": lambda g: g.symbols.update(N=dace.int64),
    "argument_order": lambda g: g.arg_names.reverse(),
    "loop_start": setting(a_loop, init_statement=CodeBlock("t = 1")),
    "loop_bound": setting(a_loop, loop_condition=CodeBlock("t <= steps")),
    "loop_step": setting(a_loop, update_statement=CodeBlock("t = t + 2")),
    "inverted_loop": setting(a_loop, inverted=True),
    "condition": setting(lambda g: first(g, ConditionalBlock).branches[0][0], as_string="t % 2 == 1"),
}
MACHINE_EDITS = {
    "assignment": lambda g: g.edges()[0].data.assignments.update(j="n // 3"),
    "exchanged_assignments": lambda g: g.edges()[0].data.assignments.update(j="0", i="n // 2"),
    "edge_condition": setting(lambda g: g.edges()[1].data, condition=CodeBlock("n < -1")),
    "large_constant": lambda g: np.put(g.constants["weights"], 50, 0),
    "small_constant": lambda g: g.add_constant("scale", np.float32(0.10000001)),
    "other_subset": setting(lambda g: memlet(g, lambda one: one.other_subset), other_subset="5:7"),
    "copy_direction": reverse_a_copy,
}
