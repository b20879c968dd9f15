"""Graphs that between them hold every construct that a comparison must read."""

import functools
import itertools

import dace
import numpy as np
from dace.sdfg.state import BreakBlock, LoopRegion
from small_expansions import EXPANSIONS

from cases.configurations import CONFIGURATIONS
from cases.fused_programs import FUSED
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase

N = dace.symbol("N")


@dace.program
def everyday(A: dace.float32[N, N], B: dace.float32[N, N], total: dace.float32[1], steps: dace.int32):
    T = A - B
    for t in range(steps):
        if t % 2 == 0:
            for i, j in dace.map[1:N, 0:N]:
                total[0] += T[i - 1, j] * B[j, (i + j) % N]
        else:
            T[:] = T @ B


def state_machine(first="n < 0", second="n > 0"):
    """Has a loop of plain edges, a constant, and a nested graph."""
    sdfg = dace.SDFG("machine")
    sdfg.add_array("A", [8], dace.int32)
    sdfg.add_symbol("n", dace.int32)
    sdfg.add_constant("weights", np.arange(100, dtype=np.int32))
    sdfg.add_constant("scale", np.float32(0.1))
    start, guard, low, high, end = (sdfg.add_state() for _ in range(5))
    sdfg.add_edge(start, guard, dace.InterstateEdge(assignments={"i": "0", "j": "n // 2"}))
    for state, condition in ((low, first), (high, second)):
        sdfg.add_edge(guard, state, dace.InterstateEdge(condition))
        sdfg.add_edge(state, guard, dace.InterstateEdge(assignments={"i": "i + j + 1"}))
    sdfg.add_edge(guard, end, dace.InterstateEdge("n == 0"))
    write = low.add_tasklet("write", {}, {"out": None}, "out = weights[i] * scale")
    low.add_edge(write, "out", low.add_write("A"), None, dace.Memlet("A[i]"))
    high.add_nedge(high.add_read("A"), high.add_write("A"), dace.Memlet("A[0:2] -> [4:6]"))
    return sdfg


def rarities():
    """Has a range that is read from memory, a stream, a structure and a break."""
    sdfg = dace.SDFG("rarities")
    sdfg.add_array("A", [N], dace.int32)
    sdfg.add_datadesc("pair", dace.data.Structure({"left": dace.int32[4], "right": dace.int32[4]}, "Pair"))
    sdfg.add_stream("queue", dace.int32, transient=True)
    sdfg.add_node(loop := LoopRegion("forever", "True"), is_start_block=True)
    state = loop.add_state(is_start_block=True)
    loop.add_edge(state, BreakBlock("leave"), dace.InterstateEdge())
    entry, leave = state.add_map("rows", {"i": "0:stop"})
    entry.add_in_connector("stop")
    state.add_edge(state.add_read("pair.left"), None, entry, "stop", dace.Memlet("pair.left[0]"))
    push, queue = state.add_tasklet("push", {}, {"out": None}, "out = i"), state.add_access("queue")
    state.add_nedge(entry, push, dace.Memlet())
    state.add_memlet_path(push, leave, queue, src_conn="out", memlet=dace.Memlet("queue[0]"))
    entry, leave = state.add_consume("drain", ("worker", "2"))
    pop = state.add_tasklet("pop", {"item": None}, {"out": None}, "out = item + worker")
    state.add_edge(queue, None, entry, "IN_stream", dace.Memlet("queue[0]"))
    state.add_edge(entry, "OUT_stream", pop, "item", dace.Memlet("queue[0]"))
    state.add_memlet_path(pop, leave, state.add_write("A"), src_conn="out", memlet=dace.Memlet("A[worker]"))
    return sdfg


def fused(program):
    sdfg = program.to_sdfg()
    Job(sdfg, Options.parse("sm_80")).run(Phase.NORMALIZE, Phase.FUSE)
    return sdfg


def lowered(sdfg):
    sdfg.expand_library_nodes()
    return sdfg


def linked(pairs, changed=None):
    """For each pair of numbers, a tasklet that reads the one temporary and adds to the other."""
    sdfg = dace.SDFG("linked")
    state = sdfg.add_state()
    for number in sorted({*itertools.chain(*pairs)}):
        sdfg.add_transient(f"t{number}", [4], dace.float32)
    for place, (source, target) in enumerate(pairs):
        tasklet = state.add_tasklet("step", {"a": None}, {"b": None}, "b = -a" if place == changed else "b = a")
        state.add_edge(state.add_read(f"t{source}"), None, tasklet, "a", dace.Memlet(f"t{source}[0]"))
        state.add_edge(tasklet, "b", state.add_write(f"t{target}"), None, dace.Memlet(f"t{target}[1]"))
    return sdfg


def rings(*lengths):
    starts = itertools.accumulate(lengths, initial=0)
    return [(at + i, at + (i + 1) % length) for at, length in zip(starts, lengths, strict=False) for i in range(length)]


BRANCHES = [(2 * i, 2 * i + 1) for i in range(100)]
GRAPHS = EXPANSIONS | {
    "everyday": everyday.to_sdfg,
    "unsimplified": lambda: everyday.to_sdfg(simplify=False),
    "state_machine": state_machine,
    "rarities": rarities,
    "fused_product": lambda: fused(FUSED["layer"]),
    "fused_chain": lambda: fused(FUSED["picked"]),
    "symbolic_pipeline": CONFIGURATIONS["pipelined"].expand,
    "branches": lambda: linked(BRANCHES),
    "rings": lambda: linked(rings(3, 3, 6, 20)),
    "all_to_all": lambda: linked(list(itertools.product(range(7), range(7, 14)))),
}


@functools.cache
def graph(name):
    return GRAPHS[name]()
