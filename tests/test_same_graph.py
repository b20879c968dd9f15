"""assert_same_graph: what it ignores, what it notices, and what it says."""

import copy
import itertools
import json
import random

import dace
import networkx as nx
import numpy as np
import pytest
from compared_graphs import BRANCHES, GRAPHS, N, everyday, fused, graph, linked, lowered, rings, state_machine
from dace import nodes, properties
from dace.libraries.blas import Gemm
from dace.properties import CodeBlock
from dace.sdfg.state import LoopRegion
from disguises import disguised, reloaded
from graph_edits import EDITS, MACHINE_EDITS, first, swap_first_blocks
from small_expansions import EXPANSIONS

import sdfg_mma
from cases.graphs import nodes_of, product_graph, snapshot
from sdfg_mma.testing import assert_same_graph
from sdfg_mma.testing.comparison import listing_of
from sdfg_mma.testing.ranking import canonical_ranks


def difference(a, b):
    with pytest.raises(AssertionError, match="The graphs differ") as raised:
        assert_same_graph(a, b)
    return str(raised.value)


def changed_rows(message):
    return [row for row in message.splitlines() if row.startswith(("  - ", "  + "))]


# ---- what does not count


@pytest.mark.parametrize("name", GRAPHS)
def test_order_names_labels_and_saving_do_not_count(name):
    expected = listing_of(graph(name)).rows
    for other in (disguised(graph(name), 0), reloaded(disguised(graph(name), 1))):
        assert listing_of(other).rows == expected


def test_comparing_leaves_the_graphs_alone():
    before = snapshot(sdfg := graph("everyday"))
    assert_same_graph(sdfg, everyday.to_sdfg())
    assert snapshot(sdfg) == before


def test_a_lowered_graph_equals_its_saved_copy_and_its_code_counts():
    sdfg = lowered(EXPANSIONS["direct"]())
    assert_same_graph(sdfg, other := reloaded(sdfg))
    (mma,) = (node for node in nodes_of(other, nodes.Tasklet) if "mma.sync" in node.code.as_string)
    mma.code = CodeBlock(mma.code.as_string.replace("row.col", "col.row"), dace.Language.CPP)
    assert len(changed_rows(difference(sdfg, other))) == 2


@pytest.mark.parametrize("alpha", [1.0, 0.1, np.float32(0.1), 2j, 2 * N + 1, "N"], ids=str)
def test_a_factor_of_any_kind_survives_saving(alpha):
    sdfg, _ = product_graph(Gemm("gemm", alpha=alpha))
    assert_same_graph(sdfg, reloaded(sdfg))
    assert "alpha=3" in difference(sdfg, product_graph(Gemm("gemm", alpha=3))[0])


def test_the_names_in_a_program_do_not_count_once_it_is_fused_and_expanded():
    @dace.program
    def one(S: dace.float16[16, 16], Q: dace.float16[N, 16, 8], F: dace.float16[8, 8], Y: dace.float16[N, 16, 8]):
        for e in dace.map[0:N]:
            first = S @ Q[e]
            Y[e] = first @ F + e

    @dace.program
    def other(S: dace.float16[16, 16], Q: dace.float16[N, 16, 8], F: dace.float16[8, 8], Y: dace.float16[N, 16, 8]):
        for z in dace.map[0:N]:
            between = S @ Q[z]
            Y[z] = between @ F + z

    graphs = fused(one), fused(other)
    assert_same_graph(*graphs)
    assert all(entry.expanded for sdfg in graphs for entry in sdfg_mma.optimize(sdfg, "sm_80"))
    assert_same_graph(*graphs)


def two_loops(first, second, read_afterwards=None):
    sdfg = dace.SDFG("loops")
    last = sdfg.add_state()
    for name, stop in ((first, 3), (second, 5)):
        loop = LoopRegion(f"to_{stop}", f"{name} < {stop}", name, f"{name} = 0", f"{name} = {name} + 1")
        loop.add_state()
        sdfg.add_edge(last, last := loop, dace.InterstateEdge())
    sdfg.add_state_after(last, assignments={"kept": read_afterwards or "0"})
    return sdfg


def test_loops_may_share_a_variable_unless_it_outlives_them():
    assert_same_graph(two_loops("i", "i"), two_loops("i", "j"))
    assert_same_graph(two_loops("i", "j", "i"), two_loops("j", "i", "j"))
    assert difference(two_loops("i", "j", "i"), two_loops("i", "j", "j"))
    assert difference(two_loops("i", "i", "i"), two_loops("i", "j", "i"))


def test_the_order_of_edges_counts_where_their_conditions_overlap():
    assert_same_graph(state_machine(), disguised(state_machine(), 3))
    sdfg, other = state_machine("n > 1", "n > 0"), state_machine("n > 1", "n > 0")
    (edge,) = (edge for edge in other.edges() if "n > 1" in edge.data.condition.as_string)
    other.remove_edge(edge)
    other.add_edge(edge.src, edge.dst, edge.data)
    assert "goto" in difference(sdfg, other)


def test_ranks_agree_with_an_isomorphism_search():
    def canonical(edges, rng):
        labelled = nx.MultiDiGraph()
        labelled.add_nodes_from(names := rng.sample(range(1000), 10), label="")
        labelled.add_edges_from(((names[a], names[b]) for one in edges for a, b in (one, one[::-1])), role=1)
        ranks = canonical_ranks(labelled)
        return sorted((ranks[a], ranks[b]) for a, b in labelled.edges())

    rng, regular = random.Random(0), [nx.random_regular_graph(3, 10, seed) for seed in range(16)]
    forms = [(one, canonical(one.edges, rng)) for one in regular for _ in range(2)]
    for (one, form), (other, other_form) in itertools.combinations(forms, 2):
        assert (form == other_form) == nx.is_isomorphic(one, other)


# ---- what counts


@pytest.mark.parametrize("name", EDITS | MACHINE_EDITS)
def test_one_edit_gives_a_few_lines(name):
    sdfg = graph("everyday" if name in EDITS else "state_machine")
    (EDITS | MACHINE_EDITS)[name](edited := copy.deepcopy(sdfg))
    message = difference(sdfg, edited)
    assert 1 <= len(changed_rows(message)) <= 8, message


@pytest.mark.parametrize(
    "edit", [swap_first_blocks, lambda g: g.replace("A", "X"), lambda g: g.replace("N", "M")], ids=range(3)
)
def test_the_order_of_states_and_the_names_of_arguments_count(edit):
    edit(edited := copy.deepcopy(graph("everyday")))
    assert changed_rows(difference(graph("everyday"), edited))


def assigning(value):
    sdfg = dace.SDFG("assigns")
    sdfg.add_array("A", [2], dace.float64)
    sdfg.add_symbol("n", dace.int32)
    sdfg.add_state_after(sdfg.add_state(), assignments={"x": value})
    return sdfg


@pytest.mark.parametrize(
    "values",
    [("A[1] / 2", "A[1] // 2"), ("n / 2 * 2", "n"), ("n + 1e20 - 1e20", "n"), ("A[1] + A[0] - A[0]", "A[1]")],
    ids=str,
)
def test_only_integer_arithmetic_is_simplified(values):
    assert_same_graph(assigning("2 * (n + 1) - n"), assigning("n + 2"))
    assert difference(*map(assigning, values))


def test_a_passed_symbol_is_told_from_a_connector_of_its_outer_name():
    def nested(code):
        outer, inner = dace.SDFG("outer"), dace.SDFG("inner")
        outer.add_symbol("n", dace.int32)
        inner.add_symbol("m", dace.int32)
        inner.add_state().add_tasklet("subtract", {"n": None}, {"o": None}, code)
        outer.add_state().add_nested_sdfg(inner, {}, {}, {"m": "n"})
        return outer

    assert difference(nested("o = n - m"), nested("o = m - n"))


def test_a_list_of_flags_survives_saving():
    sdfg = dace.SDFG("grids")
    sdfg.add_pgrid(parent_grid=sdfg.add_pgrid([2, 2]), color=[True, False])
    assert_same_graph(sdfg, reloaded(sdfg))


def test_two_small_rings_are_not_one_large_ring():
    assert difference(linked(rings(3, 3)), linked(rings(6)))


def another(kind, value):
    if kind.choices and isinstance(value, str):
        return next(choice for choice in kind.choices if choice != value)
    if value is None:
        return 0
    if isinstance(value, tuple | list):
        return [*value, "x" if getattr(kind, "element_type", None) is str else 7]
    return not value if isinstance(value, bool) else value + ("x" if isinstance(value, str) else 1)


_OUR_NODES = [kind for kind in vars(sdfg_mma.nodes).values() if isinstance(kind, type)]
_PROSE = {"subject", "serial", "explanation", "remark", "fused", "complaints"}


@pytest.mark.parametrize("kind", _OUR_NODES, ids=lambda kind: kind.__name__)
def test_each_property_of_our_nodes_counts(kind):
    sdfg = dace.SDFG("one_node")
    sdfg.add_state().add_node(node := kind("node"))
    seen = [listing_of(sdfg).rows]
    for name in sorted(kind.__properties__.keys() - nodes.LibraryNode.__properties__.keys()):
        setattr(node, name, another(kind.__properties__[name], getattr(node, name)))
        is_prose = issubclass(kind, sdfg_mma.nodes.headings.Heading) and name in _PROSE
        seen.append(listing_of(sdfg).rows)
        assert (seen[-1] in seen[:-1]) == is_prose, name
    assert seen[0][2].split()[0] == kind.__name__


def leaves(record):
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        if key not in ("label", "fused", "remarks"):
            yield from leaves(value) if isinstance(value, dict | list) else [(record, key)]


def test_each_number_and_flag_in_a_fused_node_counts():
    sdfg = copy.deepcopy(graph("fused_chain"))
    node, expected = first(sdfg, sdfg_mma.nodes.ProductChain), listing_of(sdfg).rows
    record = json.loads(node.description)
    places = [(owner, key) for owner, key in leaves(record) if isinstance(owner[key], int)]
    assert len(places) > 20
    for owner, key in places:
        value = owner[key]
        owner[key] = type(value)(value ^ 1)
        node.description, owner[key] = json.dumps(record), value
        assert listing_of(sdfg).rows != expected, key


def test_an_edit_to_any_memlet_of_a_kernel_gives_two_lines():
    sdfg = disguised(graph("direct"), 0)
    memlets = [edge.data for edge, _ in sdfg.all_edges_recursive() if getattr(edge.data, "subset", None)]
    for one in random.Random(0).sample(memlets, 12):
        one.subset.offset([1] * one.subset.dims(), negative=False)
        assert len(changed_rows(difference(graph("direct"), sdfg))) == 2
        one.subset.offset([1] * one.subset.dims(), negative=True)
    assert_same_graph(graph("direct"), sdfg)


# ---- what it says


def test_a_lost_clip_is_shown_where_it_is_and_in_the_graphs_own_names():
    edited = copy.deepcopy(graph("direct"))
    first(edited, sdfg_mma.nodes.FragmentStore).clip_rows = False
    (loop,) = sdfg_mma.k_loops(edited)
    loop.loop.loop_condition = CodeBlock(f"{loop.loop.loop_variable} < 2")
    message = difference(graph("direct"), edited)
    assert "  + for k_block = 0; k_block < 2;" in message and "state store" in message
    assert ["clip_rows" in row for row in changed_rows(message)[2:4]] == [True, False]


def test_one_more_variable_renumbers_nothing():
    edited = copy.deepcopy(graph("pipelined"))
    kernel = sdfg_mma.k_loops(edited)[0].loop.sdfg
    kernel.add_transient("extra", [4], dace.float32)
    state = kernel.add_state_before(kernel.start_block, is_start_block=True, assignments={"more": "1"})
    state.add_access("extra")
    assert len(changed_rows(difference(graph("pipelined"), edited))) == 4


def test_an_edit_to_one_of_many_equal_branches_gives_a_few_lines():
    assert len(changed_rows(difference(graph("branches"), disguised(linked(BRANCHES, changed=37), 0)))) <= 4


def test_a_long_difference_is_cut_short():
    rows = difference(graph("direct"), graph("warp_specialized")).splitlines()
    assert len(rows) < 45 and rows[-1].endswith("more lines") and max(map(len, rows)) < 200


def test_what_is_no_graph_or_not_loaded_is_refused():
    with pytest.raises(sdfg_mma.MmaError, match="to_sdfg"):
        assert_same_graph(everyday, everyday)
    saved = json.dumps(snapshot(product_graph()[0])).replace("dace.libraries.blas.nodes.matmul", "nowhere")
    with pytest.warns(UserWarning):
        damaged = dace.SDFG.from_json(json.loads(saved))
    with pytest.raises(sdfg_mma.MmaError, match=r"placeholder for a nowhere\.MatMul"):
        assert_same_graph(damaged, damaged)


def test_a_symbol_that_a_foreign_node_names_in_a_string_counts():
    @properties.make_properties
    class Scale(nodes.LibraryNode):
        factor = properties.Property(dtype=str, default="")
        free_symbols = property(lambda self: {self.factor})

    def scaled_by_i(**assignments):
        sdfg = dace.SDFG("scaled")
        sdfg.add_state_after(sdfg.add_state(), assignments=assignments).add_node(node := Scale("scale"))
        node.factor = "i"
        return sdfg

    assert difference(scaled_by_i(i="1", j="2"), scaled_by_i(i="2", j="1"))
