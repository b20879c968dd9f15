"""Whatever a user's labels hold, they stay text: in tables, in pictures and in generated code."""

import copy
import dataclasses
import re

import dace
import numpy as np
import pytest
from dace.libraries.blas.nodes.matmul import MatMul
from dace.sdfg.state import LoopRegion
from markup import Page, parsed, texts

import sdfg_mma
from cases.graphs import nodes_of, product_graph
from sdfg_mma import MmaError, MmaTiling, TensorLayout, display, get_arch
from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.fusion.batches import Batching
from sdfg_mma.fusion.fuse import fuse
from sdfg_mma.nodes import Block, ProductCheck
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import expand_for_call
from sdfg_mma.product.fused import FusedNode

MARK = "LEAK"
PIECES = ["<b>", "&amp;", "b'\"", "*/", "\n#error ", "}{0}", "é矩😀", "\0\x1b\u2028\udc80", "////__DACE:", "</script>"]
LABEL = "".join(piece + MARK for piece in PIECES) + "??/%s\\"
SHOWN = LABEL.translate({10: r"\n", 0: r"\x00", 27: r"\x1b", 0x2028: r"\u2028", 0xDC80: r"\udc80"})
SMALL = {"shapes": ((16, 32), (32, 8), (16, 8))}
INSTRUCTION = dataclasses.replace(get_arch(80).instruction("float16"), name=LABEL)
ARCH = dataclasses.replace(get_arch(80), name=LABEL, cards=(LABEL,), instructions=(INSTRUCTION,))
TILING = MmaTiling(instruction=INSTRUCTION)


@dace.program
def looped(A: dace.float16[16, 32], B: dace.float16[32, 8], C: dace.float32[16, 8]):
    for _ in range(2):
        C[:] = A @ B + C * C


@dace.program
def steps(A: dace.float16[3, 16, 32], B: dace.float16[32, 8], bias: dace.float32[8], C: dace.float32[3, 16, 8]):
    for i in range(3):
        C[i] = A[i] @ B
    for _ in range(2):
        C[0] = np.where(C[1] > 0, A[0] @ B + bias, C[2]) + C[0]
    C[1, :8] = np.transpose(C[2, 8:])


def labelled(program):
    """With the wildest label that DaCe's validation permits in each place."""
    sdfg = program.to_sdfg()
    sdfg.name = f"steps.{MARK}"
    for number, (node, _) in enumerate(sdfg.all_nodes_recursive()):
        if isinstance(node, dace.nodes.LibraryNode):
            node.name = node.label = LABEL
        elif isinstance(node, LoopRegion):
            node.label = f"{number}{LABEL}"
        elif isinstance(node, dace.nodes.MapEntry):
            node.map.label = f"map.{MARK}\n"
        elif isinstance(node, dace.nodes.Tasklet | dace.SDFGState):
            node.label = f"step{number}.{MARK}\n"
        if isinstance(node, dace.nodes.CodeNode | dace.nodes.AccessNode):
            node.debuginfo = dace.DebugInfo(1, filename=LABEL)
    sdfg.validate()
    return sdfg


def expanded(label, route="optimize"):
    sdfg, node = product_graph(MatMul(label), **SMALL)
    if route == "optimize":
        sdfg_mma.optimize(sdfg, ARCH, tiling=TILING)
    elif route == "transformation":
        sdfg.apply_transformations_repeated(sdfg_mma.GpuMmaExpander, options={"arch": ARCH, "tiling": TILING})
    else:
        node.implementation = "MMA"
        sdfg.expand_library_nodes(recursive=False)
    return sdfg


def code_of(sdfg):
    with dace.config.set_temporary("compiler", "cuda", "backend", value="cuda"):
        return "\n".join(code.clean_code for code in sorted(sdfg.generate_code(), key=lambda one: one.title))


def without_strings(code):
    return re.sub(r'"(?:[^"\\\n]|\\.)*"', '""', code)


def is_only_in_names(code):
    """Each mark follows a piece that ends in no letter, so one that came through as it is would start a word."""
    return MARK in code and not re.search(rf"\b{MARK}", without_strings(code), re.ASCII)


@pytest.mark.parametrize("route", ["optimize", "transformation", "implementation"])
def test_a_label_changes_only_the_strings_of_the_code(route):
    code = code_of(expanded(LABEL, route))
    assert MARK in code and code.isascii()
    assert without_strings(code) == without_strings(code_of(expanded("plain", route)))


@pytest.mark.parametrize("label", ["", "None", "1st", "a.b", "tail\n", "tail\\"])
def test_a_product_and_its_blocks_may_have_any_label(label):
    sdfg = expanded(label)
    assert nodes_of(sdfg, ProductCheck)[0].subject == label
    for block in nodes_of(sdfg, Block):
        block.name = block.label = label
    comments = re.findall(r"// Tasklet code \((.*)\)\n", code := code_of(sdfg))
    assert "mma.sync" in code and set(comments) == {as_identifier(label)} and comments[0].isidentifier()


def test_labels_of_fused_batched_and_other_nodes_become_names():
    report = expand_for_call(sdfg := labelled(steps), Options.parse(ARCH))
    assert [entry.name for entry in report] == [LABEL] * 2
    assert {"chain", SHOWN} <= {name for entry in report for name in entry.fused}
    assert is_only_in_names(code_of(sdfg))


def test_a_program_with_wild_labels_builds_and_runs():
    run = sdfg_mma.compile(labelled(looped), ARCH, tiling=TILING)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((16, 32), (32, 8)))
    c, expected = np.zeros((2, 16, 8), np.float32)
    run(A=a, B=b, C=c)
    looped.f(a, b, expected)
    np.testing.assert_array_equal(c, expected)

    (kernel,) = run.kernels
    page = Page(kernel)
    assert ["registers", f"{kernel.registers} per thread"] in page.rows
    assert kernel.source in page.text and "mma.sync" in page.text
    assert run.report[0].name == LABEL and SHOWN in "".join(parsed(display.draw_outline(run)).itertext())


def test_the_pure_implementation_takes_any_label():
    @dace.program
    def triangular(A: dace.float64[4, 4], B: dace.float64[4, 4]):
        sdfg_mma.trmm(A, B, B, lower=True)

    (node,) = nodes_of(sdfg := triangular.to_sdfg(), sdfg_mma.nodes.Trmm)
    node.name, node.label, node.implementation = LABEL, LABEL, "pure"
    assert is_only_in_names(code_of(sdfg))


@pytest.mark.parametrize("name", ["a.b", "A\n", "é", "<b>"])
def test_containers_need_identifiers(name):
    layouts = [TensorLayout((16, 16))] * 3
    with pytest.raises(MmaError, match="identifiers"):
        sdfg_mma.expand_mma_standalone(80, None, *layouts, "float16", "float32", names=("Y", name, "B"))


def test_labels_stay_text_in_tables():
    report = sdfg_mma.optimize(product_graph(MatMul(LABEL), **SMALL)[0], ARCH)
    for value in (report, ARCH, INSTRUCTION, TILING):
        page = Page(value)
        assert SHOWN in page.text
        assert set(page.tags) <= {"div", "table", "tr", "th", "td", "details", "summary", "pre"}
    assert repr(report).splitlines()[1].startswith(SHOWN) and len(repr(report).splitlines()) == 2


def test_labels_stay_text_in_pictures():
    sdfg = expanded(LABEL)
    for picture in (display.draw_fragment(INSTRUCTION), display.draw_tiling(sdfg), display.draw_outline(sdfg)):
        assert any(SHOWN[:16] in text for text in texts(parsed(picture)))
    assert SHOWN in "".join(parsed(display.draw_outline(labelled(looped))).itertext())


def test_an_expanded_graph_saves_its_labels_without_markup(tmp_path):
    expanded(LABEL).save(file := tmp_path / "saved.sdfg")
    assert not re.search("</script>|<b>", file.read_text())
    (check,) = nodes_of(dace.SDFG.from_file(file), ProductCheck)
    assert (check.subject, check.tilings, sdfg_mma.GpuArch.from_json(check.arch)) == (LABEL, (TILING,), ARCH)


@pytest.mark.parametrize("kind", ["fused", "triangular"])
def test_our_unexpanded_nodes_save_their_labels_without_markup(kind, tmp_path):
    @dace.program
    def triangular(A: dace.float64[4, 4], B: dace.float64[4, 4]):
        sdfg_mma.trmm(A, B, B, lower=True)

    sdfg = labelled(looped if kind == "fused" else triangular)
    for node, _ in sdfg.all_nodes_recursive():
        node.debuginfo = None
        if isinstance(node, LoopRegion):
            node.label = "loop"
    fuse(sdfg, Batching)
    (node,) = nodes_of(sdfg, FusedNode if kind == "fused" else sdfg_mma.nodes.Trmm)
    sdfg.save(file := tmp_path / "saved.sdfg")
    assert node.label == LABEL and not re.search("</script>|<b>", file.read_text())
    (twin,) = nodes_of(dace.SDFG.from_file(file), type(node))
    assert (twin.label, twin.name) == (LABEL, LABEL)


# ---- what a graph does never depends on its labels


def relabelled(sdfg):
    for number, (node, _) in enumerate(sdfg.all_nodes_recursive()):
        if isinstance(node, dace.nodes.MapEntry):
            node.map.label = f"other_{number}"
        elif isinstance(node, dace.nodes.Tasklet | dace.nodes.NestedSDFG):
            node.label = f"other_{number}"
    return sdfg


def test_a_relabelled_product_may_still_overwrite_its_operand():
    @dace.program
    def square(A: dace.float64[16, 16], B: dace.float64[16, 16], C: dace.float64[16, 16]):
        C[:] = A @ B

    sdfg_mma.optimize(sdfg := square.to_sdfg(), "sm_80")
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 16, 16)).astype(float)
    expected = a @ b
    sdfg_mma.compile(relabelled(sdfg), "sm_80", "emulator")(A=a, B=b, C=a)
    np.testing.assert_array_equal(a, expected)


def test_a_relabelled_maximum_keeps_a_nan():
    @dace.program
    def rectify(x: dace.float64[3]):
        return np.maximum(x, 0)

    run = sdfg_mma.compile(relabelled(rectify.to_sdfg()), "sm_80", "emulator")
    np.testing.assert_array_equal(run(x=np.array([-1, np.nan, 1])), [0, np.nan, 1])


def test_shared_containers_may_have_any_names():
    @dace.program
    def square(A: dace.float16[128, 128], B: dace.float16[128, 128]):
        return A @ B

    sdfg_mma.optimize(sdfg := square.to_sdfg(), "sm_90")
    owners = [graph for graph in sdfg.all_sdfgs_recursive() if "a_ring" in graph.arrays]
    for graph in owners:
        graph.replace("a_ring", "z_ring")
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 128, 128)).astype(np.float16)
    np.testing.assert_array_equal(sdfg_mma.compile(sdfg, "sm_90", "emulator")(A=a, B=b), a @ b)
    assert owners


def test_a_users_graph_that_may_not_be_inlined_is_fused_within():
    @dace.program
    def layer(A: dace.float16[16, 32], B: dace.float16[32, 8], C: dace.float16[16, 8]):
        C[:] = np.tanh(A @ B)

    inner, outer = layer.to_sdfg(), dace.SDFG("outer")
    state = outer.add_state()
    node = state.add_nested_sdfg(inner, {"A": None, "B": None}, {"C": None})
    node.no_inline = True
    for name in "ABC":
        outer.add_datadesc(name, copy.deepcopy(inner.arrays[name]))
        ends = (node, name, state.add_write(name), None) if name == "C" else (state.add_read(name), None, node, name)
        state.add_edge(*ends, outer.make_array_memlet(name))
    (entry,) = sdfg_mma.optimize(outer, "sm_80")
    assert entry.fused
