"""Copies of a graph that mean the same: in another order, under other names, or saved and loaded."""

import copy
import itertools
import json
import random

import dace
from dace import nodes
from dace.sdfg.state import ConditionalBlock, LoopRegion


def reloaded(sdfg):
    return dace.SDFG.from_json(json.loads(dace.serialize.dumps(sdfg.to_json())))


def disguised(sdfg, seed):
    sdfg, rng = copy.deepcopy(sdfg), random.Random(seed)
    names = (f"{rng.choice('abyz')}{rng.randrange(1000)}_{count}" for count in itertools.count())
    for graph in list(sdfg.all_sdfgs_recursive()):
        _rename(graph, names)
        for state in graph.states():
            _reinsert_dataflow(state, rng)
        for region in list(graph.all_control_flow_regions()):
            if region.nodes() and not isinstance(region, ConditionalBlock):
                _reinsert_blocks(region, rng)
        for table in (graph.arrays, graph.symbols):
            for name in _shuffled(list(table), rng):
                table[name] = table.pop(name)
    sdfg.reset_cfg_list()
    return sdfg


def _shuffled(items, rng):
    return rng.sample(list(items), len(items))


def _rename(graph, names):
    graph.name = next(names)
    loops = [region for region in graph.all_control_flow_regions() if isinstance(region, LoopRegion)]
    own = {name for name, desc in graph.arrays.items() if desc.transient} | {loop.loop_variable for loop in loops}
    own |= {name for edge in graph.all_interstate_edges() for name in edge.data.assignments}
    graph.replace_dict({name: next(names) for name in sorted(filter(None, own))})
    for block in graph.all_control_flow_blocks():
        block.label = next(names)
    for state in graph.states():
        for node in state.nodes():
            if isinstance(node, nodes.MapEntry):
                node.map.label, fresh = next(names), {name: next(names) for name in node.map.params}
                state.scope_subgraph(node).replace_dict(fresh)
                node.map.params = list(fresh.values())
            elif isinstance(node, nodes.CodeNode):
                node.label, node.debuginfo = next(names), dace.DebugInfo(7, filename="/elsewhere.py")


def _reinsert_dataflow(state, rng):
    members, edges = _shuffled(state.nodes(), rng), _shuffled(state.edges(), rng)
    state.remove_nodes_from(members)
    state.add_nodes_from(members)
    for edge in edges:
        state.add_edge(edge.src, edge.src_conn, edge.dst, edge.dst_conn, edge.data)


def _reinsert_blocks(region, rng):
    start, blocks, edges = region.start_block, _shuffled(region.nodes(), rng), _shuffled(region.edges(), rng)
    for block in blocks:
        region.remove_node(block)
    for block in blocks:
        region.add_node(block, is_start_block=block is start)
    for edge in edges:
        region.add_edge(edge.src, edge.dst, edge.data)
