"""Pictures and tables say the truth."""

import dataclasses
import itertools
import re
import runpy
from collections import Counter
from pathlib import Path

import dace
import numpy as np
import pytest
from markup import Page, boxes, groups, parsed, texts, tooltip

import sdfg_mma
from cases.configurations import CONFIGURATIONS
from cases.fused_programs import FUSED
from cases.graphs import nodes_of, product_graph
from sdfg_mma import MmaError, MmaTiling, TensorLayout, expand_mma_standalone, get_arch
from sdfg_mma.arch import KNOWN_ARCHS
from sdfg_mma.arch.instructions import instruction_named, on_bytes, scalar
from sdfg_mma.display import draw_fragment, draw_outline, draw_swizzle, draw_tiling
from sdfg_mma.nodes import FragmentMma
from sdfg_mma.passes.report import Report

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"
HALF = get_arch(80).instruction("float16")
STEPS = ("mma", "move", "arithmetic", "ordering", "setup")


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def standalone(m, n, k, tiling=None, arch=80, **options):
    layouts = TensorLayout((m, k)), TensorLayout((k, n)), TensorLayout((m, n))
    return expand_mma_standalone(arch, tiling, *layouts, "float16", "float32", **options)


def optimized(program):
    sdfg = program.to_sdfg()
    return sdfg, sdfg_mma.optimize(sdfg, "sm_80")


def test_the_manuals_pictures_are_up_to_date():
    drawn = runpy.run_path(PICTURES / "draw.py", run_name="draw")["pictures"]()
    assert {name: one.svg for name, one in drawn.items()} == {
        file.name: file.read_text(encoding="utf-8") for file in PICTURES.glob("*.svg")
    }


# ---- fragments


@pytest.mark.parametrize(
    ("operand", "values", "place"),
    [  # as the PTX manual gives them for m16n8k16
        ("A", 8, lambda group, member, i: (group + 8 * (i in (2, 3, 6, 7)), 2 * member + i % 2 + 8 * (i >= 4))),
        ("B", 4, lambda group, member, i: (2 * member + i % 2 + 8 * (i >= 2), group)),
        ("Y", 4, lambda group, member, i: (group + 8 * (i >= 2), 2 * member + i % 2)),
    ],
)
def test_each_cell_names_the_lane_that_holds_it(operand, values, place):
    cells = groups(parsed(draw_fragment(HALF, operand)), "element")
    lefts, tops = (sorted({boxes(cell)[0][axis] for cell in cells}) for axis in (0, 1))
    drawn = {(tops.index(boxes(cell)[0][1]), lefts.index(boxes(cell)[0][0])): texts(cell) for cell in cells}
    pairs = itertools.product(range(32), range(values))
    assert drawn == {place(lane // 4, lane % 4, value): [str(lane), str(value)] for lane, value in pairs}


def test_every_layout_can_be_drawn():
    records = [one for arch in KNOWN_ARCHS for one in arch.instructions] + [scalar(dace.int32), scalar(dace.int8, 128)]
    records += [on_bytes(get_arch(80).instruction("int4")), get_arch(90).instruction("complex128")]
    records += map(instruction_named, ("streaming.A.k.32x4.int32", "streaming.B.across.8x2.float64"))
    layouts = {getattr(one, role.lower()): (one, role) for one in records for role in "ABY"}
    for layout, (record, role) in ((layout, use) for layout, use in layouts.items() if layout):
        cells = groups(root := parsed(draw_fragment(record, role)), "element")
        held = [(lane, numbers(tooltip(cell))[2]) for cell in cells for lane in numbers(tooltip(cell))[3:]]
        assert sorted(held) == list(itertools.product(range(layout.threads), range(layout.values)))
        assert len({tuple(boxes(cell)[0]) for cell in cells}) == layout.shape[0] * layout.shape[1]
        assert max(int(root.get("width")), int(root.get("height"))) < 1600


# ---- tilings


def tiles_of(picture, role):
    """By first row and column: the tile's kind, and how many rows and columns of it are in the matrix."""
    tiles = groups(parsed(picture), "whole", "clipped", "padding")
    found = [(numbers(tooltip(tile)), tile) for tile in tiles if tooltip(tile)[0] == role]
    return {(ends[0], ends[2]): (tile.get("class"), tuple(ends[4:])) for ends, tile in found}


@pytest.mark.parametrize(("sizes", "multiple"), [((70, 40, 40), 4), ((64, 32, 32), 1), ((1, 3, 5), 3)])
def test_tiles_are_clipped_where_slices_are(sizes, multiple):
    sdfg = standalone(*sizes, MmaTiling(instruction=HALF, wave_tile=(1, 2), warps=(2, 1)), k_block_multiple=multiple)
    k_blocks = numbers(sdfg_mma.k_loops(sdfg)[0].loop.loop_condition.as_string)[0]
    extent, tile = dict(zip("mnk", sizes, strict=True)), {"m": 32, "n": 16, "k": 16}
    starts = {axis: range(0, 16 * k_blocks if axis == "k" else extent[axis], tile[axis]) for axis in "mnk"}
    for role, (down, across) in {"A": "mk", "B": "kn", "Y": "mn"}.items():
        matrix, expected = np.empty((extent[down], extent[across])), {}
        for row, column in itertools.product(starts[down], starts[across]):
            part = matrix[row : row + tile[down], column : column + tile[across]]
            kind = "whole" if part.shape == (tile[down], tile[across]) else "clipped"
            expected[row, column] = (kind, part.shape) if part.size else ("padding", ())
        assert tiles_of(draw_tiling(sdfg), role) == expected


def test_the_solid_part_of_a_clipped_tile_is_to_scale():
    tiles = groups(
        parsed(draw_tiling(standalone(80, 96, 16, MmaTiling(instruction=HALF, wave_tile=(4, 8))))), "clipped"
    )
    (corner,) = (tile for tile in tiles if tooltip(tile).startswith("Y[64:128, 64:128]"))
    (x, y, width, height), solid, _ = boxes(corner)
    assert solid == [x, y, width / 2, height / 4]


def test_a_cluster_brings_tiles_outside_the_matrix():
    picture = draw_tiling(CONFIGURATIONS["specialized"].expand(), {dace.symbol("M"): 300, "N": np.int64(256), "K": 64})
    assert [kind for kind, _ in tiles_of(picture, "Y").values()] == ["whole", "whole", "clipped", "padding"]


def test_huge_sizes_make_a_small_picture():
    m, n, k = 2**30 + 1, 10**9, 10**6 + 3
    picture = draw_tiling(standalone(m, n, k, MmaTiling(instruction=HALF), k_block_multiple=10**5))
    assert len(picture.svg) < 60_000 and "67108865 x 125000000 block tiles, 100000 K blocks" in texts(parsed(picture))
    assert tiles_of(picture, "A")[2**30, 10**6] == ("clipped", (1, 3))
    assert max(tiles_of(picture, "B")) == (16 * (10**5 - 1), n - 8)


# ---- swizzles


@pytest.mark.parametrize(
    ("name", "container", "width", "element_bytes", "major"),
    [
        ("pipelined", "a_ring", 64, 2, "R"),
        ("specialized_cluster_2x2", "a_ring", 128, 2, "C"),
        ("pipelined_k8", "b_ring", 32, 2, "C"),
        ("int8", "b_ring", 128, 1, "C"),
    ],
)
def test_a_swizzle_is_that_of_tma(name, container, width, element_bytes, major):
    """Its bits 4 and up are flipped by bits 7 and up."""
    root = parsed(draw_swizzle(CONFIGURATIONS[name].expand(), container))
    for kind, mask in (("plain", 0), ("swizzled", width - 16)):
        cells = groups(root, kind)
        lefts, tops = (sorted({boxes(cell)[0][axis] for cell in cells}) for axis in (0, 1))
        for cell in cells:
            line, place = numbers(texts(cell)[0])[:: 1 if major == "R" else -1]
            plain, (x, y, *_) = width * line + element_bytes * place, boxes(cell)[0]
            assert 128 * tops.index(y) + 16 * lefts.index(x) == plain ^ (plain >> 3 & mask)
        assert len(cells) in (32, 64)  # the narrowest tile has only 512 bytes
    assert {f"plain: {width // 16}-way bank conflict", "swizzled: no bank conflict"} <= set(texts(root))


@pytest.mark.parametrize("name", ["float64", "tf32_ampere", "complex128", "float32"])
def test_no_swizzle_has_a_conflict(name):
    sdfg = CONFIGURATIONS[name].expand()
    assert all("swizzled: no bank conflict" in texts(parsed(draw_swizzle(sdfg, one))) for one in ("a_ring", "b_ring"))


# ---- outlines


def check_outline(sdfg):
    root = parsed(draw_outline(sdfg))
    drawn = Counter(tooltip(step).split(";")[0] for step in groups(root, *STEPS) if "copy of" not in tooltip(step))
    code = nodes_of(sdfg, dace.nodes.LibraryNode | dace.nodes.Tasklet)
    assert drawn == Counter(f"{type(node).__name__} {node.label}" for node in code)
    multiplying = [kernel for kernel in groups(root, "kernel") if groups(kernel, "mma")]
    assert sum(len(groups(kernel, "mma")) for kernel in multiplying) == len(nodes_of(sdfg, FragmentMma))
    for frame in groups(root, "kernel", "loop", "branch", "map", "graph"):
        x, y, width, height = boxes(frame)[0]
        for left, top, across, down in (boxes(step)[0] for step in groups(frame, *STEPS)):
            assert x < left and left + across < x + width and y < top and top + down < y + height


@pytest.mark.parametrize("name", ["direct", "vector_in_parts", "pipelined_k8", "ping_pong"])
def test_an_outline_has_each_node_once_within_its_frames(name):
    check_outline(CONFIGURATIONS[name].expand())


@dace.program
def symmetric(A: dace.float32[300, 300], x: dace.float32[300], y: dace.float32[300]):
    sdfg_mma.symv(A, x, y, lower=True)


@pytest.mark.parametrize("program", [FUSED["mlp"], FUSED["chain_float64"], symmetric], ids=lambda one: one.name)
def test_programs_are_drawn_product_by_product(program):
    sdfg, report = optimized(program)
    check_outline(sdfg)
    for number, entry in enumerate(report):
        tiles = tiles_of(draw_tiling(sdfg, product=number), "Y")
        assert sum(np.prod(inside) for _, inside in tiles.values()) == entry.extents[0] * entry.extents[1]


def test_steps_are_in_the_order_in_which_they_run():
    root = parsed(draw_outline(standalone(16, 8, 64, include_c_add=True)))
    steps = sorted(groups(root, *STEPS), key=lambda step: boxes(step)[0][1::-1])
    assert " ".join(texts(step)[0] for step in steps[1:]) == "fill_Y load_A load_B mma load_Y add_Y store_Y"
    assert texts(*groups(root, "loop")) == ["for k_block = 0; k_block < 4", "load_A", "load_B", "mma"]


def test_jumps_are_shown():
    sdfg = dace.SDFG("jumps")
    first, again, last = (sdfg.add_state(name) for name in ("first", "again", "last"))
    sdfg.add_edge(first, again, dace.InterstateEdge(assignments={"i": "0"}))
    sdfg.add_edge(again, again, dace.InterstateEdge("i < 3", {"i": "i + 1"}))
    sdfg.add_edge(again, last, dace.InterstateEdge("i >= 3"))
    shown = [texts(step)[0] for step in groups(parsed(draw_outline(sdfg)), "jump")]
    assert shown == ["again:", "if (i < 3) goto again", "if (i >= 3) goto last", "last:"]


def test_deep_and_long_graphs_are_folded():
    root = parsed(draw_outline(standalone(16, 8, 64), depth=1))
    assert texts(*groups(root, "folded"))[0].endswith("(5 steps)") and not groups(root, "mma")

    state = (sdfg := dace.SDFG("long")).add_state()
    for _ in range(700):
        state.add_tasklet("step", {}, {}, "")
    root = parsed(draw_outline(sdfg))
    assert len(groups(root, *STEPS)) == 600 and texts(*groups(root, "folded")) == ["and 100 steps"]


# ---- refusals


@pytest.mark.parametrize(
    ("complaint", "call"),
    {
        "instruction is 'mma'": lambda _: draw_fragment("mma"),
        "not an operand role": lambda _: draw_fragment(HALF, "C"),
        "use draw_swizzle": lambda _: draw_fragment(get_arch(90).instructions[0], "A"),
        "does not cover": lambda _: draw_fragment(
            dataclasses.replace(HALF, name="one row", y=dataclasses.replace(HALF.y, row=0))
        ),
        "pass an SDFG": lambda _: draw_outline(symmetric),
        "no expanded product": lambda _: draw_tiling(product_graph()[0]),
        "give M a value": lambda sdfg: draw_tiling(sdfg, {"N": 3}),
        "sizes is": lambda sdfg: draw_tiling(sdfg, (3, 4, 5)),
        "M is 2.5": lambda sdfg: draw_tiling(sdfg, {"M": 2.5}),
        "sizes from 1": lambda sdfg: draw_tiling(sdfg, {"M": 0}),
        "promises that M": lambda _: draw_tiling(standalone(dace.symbol("M"), 64, 64, ragged=False), {"M": 65}),
        "product is 1": lambda sdfg: draw_tiling(sdfg, {"M": 1}, product=1),
        "variant is -1": lambda sdfg: draw_tiling(sdfg, {"M": 1}, variant=-1),
        "no swizzled tile": draw_swizzle,
        "one of a_ring, b_ring": lambda _: draw_swizzle(CONFIGURATIONS["pipelined_k8"].expand(), "A"),
        "depth is 0": lambda sdfg: draw_outline(sdfg, depth=0),
        "ends in .svg": lambda sdfg: draw_outline(sdfg).save("outline.png"),
        "Cannot save": lambda sdfg: draw_outline(sdfg).save("missing/outline.svg"),
    }.items(),
)
def test_bad_input_is_refused(complaint, call):
    with pytest.raises(MmaError, match=complaint):
        call(standalone(dace.symbol("M"), 8, 16))


# ---- tables


def test_a_report_and_a_ranking_have_the_same_rows_as_their_text():
    _, report = optimized(FUSED["mlp"])
    ranking = sdfg_mma.rank_tilings(80, *[TensorLayout((512, 512))] * 3, "float16", "float32")
    for value in (Report(list(report)), ranking):
        heading, *rows = Page(value).rows
        lines = repr(value).splitlines()[-len(value) :]
        assert [list(filter(None, row)) for row in rows] == [re.split("  +", line) for line in lines]
        assert "tiling" in heading and len(heading) == len(rows[0])
    assert all(
        list(filter(None, row)) in [re.split("  +", line) for line in repr(report).splitlines()]
        for row in Page(report).rows
        if row[0][0].isdigit()
    )
    assert report[0].explanation in Page(report).text
    assert Page(Report([])).text == "No matrix products."


def test_descriptors_and_tilings_show_their_figures():
    tiling = CONFIGURATIONS["specialized"].tiling
    assert ["block tile", "2 x 1 waves, 128 x 256 elements"] in Page(tiling).rows
    assert ["threads", "384 per block"] in Page(tiling).rows
    assert Page(tiling.instruction).rows[-2:] == [["B", "in shared memory"], ["Y", "128 values per thread"]]
    assert ["types", "float32 += float16 @ float16"] in Page(HALF).rows
    for arch in KNOWN_ARCHS:
        page = Page(arch)
        assert ["shared memory", f"{arch.shared_bytes} bytes per block"] in page.rows
        assert all(one.name in page.text and one.name in Page(one).text for one in arch.instructions)


def test_an_outline_shows_copies_across_the_border_of_a_map():
    sdfg = dace.SDFG("staged")
    assert "0 steps" in draw_outline(sdfg).svg
    for name in "AB":
        sdfg.add_array(name, (4, 8), dace.float32)
    sdfg.add_transient("row", (8,), dace.float32)
    state = sdfg.add_state()
    (entry, exit_), row = state.add_map("rows", {"i": "0:4"}), state.add_access("row")
    state.add_memlet_path(state.add_read("A"), entry, row, memlet=dace.Memlet("A[i, 0:8]"))
    state.add_memlet_path(row, exit_, state.add_write("B"), memlet=dace.Memlet("B[i, 0:8]"))
    assert re.findall(r">(\w+ → \w+)<", draw_outline(sdfg).svg) == ["A → row", "row → B"]
