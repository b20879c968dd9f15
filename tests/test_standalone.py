"""`expand_mma_standalone`: its arguments, and the graph that it returns."""

import copy
import subprocess
import sys
from pathlib import Path

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran

import sdfg_mma
from cases.configurations import CONFIGURATIONS, Operands
from cases.graphs import K, M, N, nodes_of, snapshot
from sdfg_mma import MmaError, MmaTiling, TensorLayout, get_arch
from sdfg_mma.nodes import FragmentAdd, FragmentFill, FragmentLoad, FragmentMma, FragmentStore

K16 = get_arch("sm_80").instruction("float16")
ONE_WARP = MmaTiling(instruction=K16)


def expand(m=M, n=N, k=K, *, arch="sm_80", tiling=ONE_WARP, types=("float16", "float32"), **options):
    layouts = {"layout_a": TensorLayout((m, k)), "layout_b": TensorLayout((k, n)), "layout_y": TensorLayout((m, n))}
    return sdfg_mma.expand_mma_standalone(arch, tiling, input_type=types[0], output_type=types[1], **layouts | options)


def integers(m, n, k):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    return a, b, np.full((m, n), 5, np.float32), a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("adds", [False, True])
def test_the_graph_fills_multiplies_adds_and_stores(adds):
    sdfg = expand(include_c_add=adds)
    (k_loop,) = sdfg_mma.k_loops(sdfg)
    inside = [(type(node), node.operand) for state in k_loop.loop.states() for node in nodes_of(state)]
    assert inside == [(FragmentLoad, "A"), (FragmentLoad, "B"), (FragmentMma, "Y")]
    everything = [(type(node), node.operand) for node in nodes_of(sdfg) if node.operand]
    addition = [(FragmentLoad, "Y"), (FragmentAdd, "Y")] if adds else []
    assert everything == [(FragmentFill, "Y"), *inside, *addition, (FragmentStore, "Y")]


@pytest.mark.parametrize(
    ("sizes", "options", "clipped"),
    [
        ((32, 16, 64), {}, ""),
        ((16 * M, 8 * N, 32 * K), {}, ""),
        ((33, 16, 64), {}, "M"),
        ((32, N, 64), {}, "N"),
        ((32, 16, 8 * K), {}, "K"),
        ((32, 16, 64), {"k_block_multiple": 3}, "K"),
        ((32, 16, 64), {"ragged": True}, "MNK"),
        ((M, N, K), {"ragged": False}, ""),
        ((M, N, K), {"ragged": False, "k_block_multiple": 2}, "K"),
    ],
)
def test_only_clips_that_may_act_are_there(sizes, options, clipped):
    transfers = nodes_of(expand(*sizes, **options), FragmentLoad | FragmentStore)
    expected = [tuple(extent in clipped for extent in extents) for extents in ("MK", "KN", "MN")]
    assert [node.clips for node in transfers] == expected


def test_padding_turns_four_k_blocks_into_six():
    a, b, y, product = integers(16, 8, 64)
    for multiple, count in ((1, 4), (3, 6)):
        sdfg = expand(16, 8, 64, k_block_multiple=multiple)
        assert sdfg_mma.k_loops(sdfg)[0].loop.loop_condition.as_string == f"(k_block < {count})"
        run = sdfg_mma.compile(sdfg, device="emulator")
        run(y, a, b)
        np.testing.assert_array_equal(y, product)
        assert executed(run, "mma.sync") == count


def test_names_order_and_a_promise_that_every_call_checks():
    options = {"names": ("out", "left", "right"), "args_order": (2, 0, 1), "ragged": False, "include_c_add": True}
    run = sdfg_mma.compile(expand(**options), device="emulator")
    a, b, y, product = integers(32, 24, 48)
    run(a, b, y)
    run(out=y, right=b, left=a)
    np.testing.assert_array_equal(y, 5 + 2 * product)
    for extent, sizes in zip("MNK", ((33, 24, 48), (32, 20, 48), (32, 24, 40)), strict=True):
        a, b, y, _ = integers(*sizes)
        with pytest.raises(MmaError, match=f"ragged=False promises that {extent} is a multiple"):
            run(a, b, y)
        assert (y == 5).all()


@pytest.mark.parametrize("sizes", [(0, 8, 16), (5, 8, 0), (1, 1, 1)])
def test_constant_extents_of_zero_and_one(sizes):
    a, b, y, product = integers(*sizes)
    sdfg_mma.compile(expand(*sizes, tiling=None), device="emulator")(y, a, b)
    np.testing.assert_array_equal(y, product)


@pytest.mark.parametrize(("arch", "loop"), [("sm_80", "pipelined"), ("sm_90", "warp_specialized")])
def test_the_chosen_tiling_on_constant_sizes(arch, loop):
    layouts = TensorLayout((256, 320)), TensorLayout((320, 256), (1, 320)), TensorLayout((256, 256))
    tiling = sdfg_mma.choose_tiling(arch, *layouts, np.float16, dace.float32)
    run = sdfg_mma.compile(sdfg_mma.expand_mma_standalone(arch, tiling, *layouts, "f16", "f32"), device="emulator")
    a, b, y, product = integers(256, 256, 320)
    run(y, a, np.asfortranarray(b))
    np.testing.assert_array_equal(y, product)
    assert loop_that_ran(run) == tiling.main_loop == loop


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_extents_that_share_a_constant(arch):
    """DaCe's type inference cannot order such terms in the bound of a map."""
    layouts = TensorLayout((M + 1, K + 1)), TensorLayout((K + 1, N + 1)), TensorLayout((M + 1, N + 1))
    tiling = sdfg_mma.choose_tiling(arch, *layouts, "float16", "float16")
    sdfg = sdfg_mma.expand_mma_standalone(arch, tiling, *layouts, "float16", "float16")
    sdfg.simplify()
    assert len(sdfg_mma.k_loops(dace.SDFG.from_json(snapshot(sdfg)))) == 2


def test_without_a_tiling_the_graph_does_not_depend_on_the_sizes():
    small, large = (expand(size, size, size, arch="sm_90", tiling=None) for size in (100, 10**6 + 1))
    assert [node.label for node in nodes_of(small)] == [node.label for node in nodes_of(large)]
    assert len(sdfg_mma.k_loops(large)) == 1 and nodes_of(large)[0].tilings == nodes_of(small)[0].tilings


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"arch": "sm_12"}, "Unknown GPU"),
        ({"tiling": "fast"}, "pass an MmaTiling"),
        ({"tiling": MmaTiling(instruction=K16, warps=(8, 8))}, "2048 threads"),
        ({"types": ("bfloat16", "float32")}, "does not multiply bfloat16"),
        ({"types": ("complex64", "int8"), "tiling": None}, "does not fit int8"),
        ({"types": ("text", "float32")}, "not an element type"),
        ({"layout_a": (M, K)}, "layout_a is"),
        ({"layout_b": TensorLayout((2, K, N))}, "two dimensions"),
        ({"layout_b": TensorLayout((K + 1, N))}, "K differs"),
        ({"layout_y": TensorLayout((M, N + 8))}, "N differs"),
        ({"m": 8, "n": 8, "layout_y": TensorLayout((8, 8), (4, 1))}, "one address"),
        ({"m": 40, "ragged": False}, "promises that M is a multiple of 16"),
        ({"ragged": "yes"}, "ragged is"),
        ({"names": ("Y", "A", "A")}, "three different"),
        ({"names": ("Y", "A", "M")}, "three different"),
        ({"args_order": (0, 1, 1)}, "args_order"),
        ({"k_block_multiple": 0}, "k_block_multiple is 0"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(MmaError, match=complaint):
        expand(**arguments)


@pytest.mark.parametrize("arguments", [((4, -1),), ((4, 2.5),), ((4, 4), (1,)), ((4, 4), (-4, 1)), ((4, 4), None, -1)])
def test_bad_layouts(arguments):
    with pytest.raises(MmaError, match="TensorLayout"):
        TensorLayout(*arguments)


RUN_SAVED = """
import sys, dace, numpy, sdfg_mma
from cases import configurations
from tests import counting
configuration = configurations.CONFIGURATIONS[sys.argv[1]]
run = sdfg_mma.compile(dace.SDFG.from_file(sys.argv[2]), device="emulator")
operands = configurations.Operands(configuration, (150, 140, 200), numpy.random.default_rng(0))
run(**operands.arguments)
operands.check()
print(counting.loop_that_ran(run))
"""


@pytest.mark.parametrize("name", ["direct", "pipelined_odd_tiles", "specialized_k_major"])
def test_a_graph_survives_validate_simplify_deepcopy_and_a_new_process(name, tmp_path):
    sdfg = CONFIGURATIONS[name].expand()
    labels = sorted(node.label for node in nodes_of(sdfg))
    sdfg.validate()
    sdfg.simplify()
    twin = copy.deepcopy(sdfg)
    twin.validate()
    assert sorted(node.label for node in nodes_of(twin)) == labels
    twin.save(file := tmp_path / "product.sdfg")
    command = [sys.executable, "-c", RUN_SAVED, name, file]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert printed.strip() == CONFIGURATIONS[name].tiling.main_loop


def test_a_graph_whose_blocks_were_lowered_early_still_runs():
    sdfg = CONFIGURATIONS["specialized"].expand()
    sdfg.expand_library_nodes()
    sdfg.simplify()
    run = sdfg_mma.compile(sdfg, arch="sm_90", device="emulator")
    operands = Operands(CONFIGURATIONS["specialized"], (150, 140, 200), np.random.default_rng(0))
    run(**operands.arguments)
    operands.check()
    assert loop_that_ran(run) == "warp_specialized"


@pytest.mark.parametrize("name", ["direct", "specialized"])
def test_moving_an_expanded_graph_to_the_gpu_again_is_an_error(name):
    """DaCe would turn the thread-block map into a serial loop."""
    sdfg = CONFIGURATIONS[name].expand()
    with pytest.raises((MmaError, dace.sdfg.InvalidSDFGError), match="before expanding"):
        sdfg.apply_gpu_transformations()
        sdfg_mma.compile(sdfg, device="emulator")
