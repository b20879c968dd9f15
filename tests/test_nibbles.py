"""Packed 4-bit operands."""

import dace
import numpy as np
import pytest
from counting import executed, our_kernels

import sdfg_mma
from cases.nibbles import check_call, drawn, expanded, packed, symbolic_graph
from sdfg_mma import MmaError, TensorLayout


@pytest.mark.parametrize(
    ("arch", "types", "axes", "opcode"),
    [
        ("sm_75", ("uint4", "int4"), (1, 0), r"mma.*m8n8k32.*u4\.s4"),
        ("sm_80", ("int4", "int4"), (1, 0), r"mma.*m16n8k64.*s4\.s4"),
        ("sm_89", ("int4", "uint4"), (0, 1), r"mma.*m16n8k64.*s4\.u4"),
        ("sm_90", ("int4", "uint4"), (1, 1), r"(wg)?mma.*s8\.[su]8"),
        ("sm_86", ("int8", "uint4"), (1, 0), r"mma.*s8\.[su]8"),
    ],
)
def test_any_sizes_and_pitches(arch, types, axes, opcode):
    run = sdfg_mma.compile(symbolic_graph(arch, types, axes), device="emulator")
    is_native = "4" in opcode
    assert ("unpacked to int8" in run.report[0].reason) != is_native
    in_place = is_native and axes == (1, 0)
    loop = run.report[0].tiling.main_loop
    for sizes, unit, kernels in (
        ((136, 72, 608), 32, [loop] if in_place else ["pack", loop]),
        ((133, 131, 257), 32, ["pack", loop]),
        ((131, 135, 250), 2, ["pack", loop]),
        ((19, 21, 75), 2, ["direct"]),
    ):
        check_call(run, types, axes, sizes, unit)
        assert our_kernels(run) == kernels and executed(run, opcode) == executed(run, "(wg)?mma.(sync|mma)") > 0


def test_an_offset_counts_values_and_a_saved_graph_adds_to_its_result(tmp_path):
    layouts = TensorLayout((9, 70), offset=6), TensorLayout((70, 12)), TensorLayout((9, 12))
    sdfg_mma.expand_mma_standalone("sm_80", None, *layouts, "int4", "int32", include_c_add=True).save("saved.sdfg")
    run, rng = sdfg_mma.compile(dace.SDFG.from_file("saved.sdfg"), device="emulator"), np.random.default_rng(1)
    a, b, y = drawn("int4", (9, 70), rng), drawn("int4", (70, 12), rng), np.ones((9, 12), np.int32)
    run(A=np.concatenate([np.full(3, 255, np.uint8), packed(a, 1, 70).ravel()]), B=packed(b, 1, 12), Y=y)
    np.testing.assert_array_equal(y, 1 + a @ b)
    assert executed(run, "mma.*s4")


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (TensorLayout((8, 64), offset=3), "A does not start on a byte"),
        (TensorLayout((8, 64), (65, 1)), "not every line of A starts on a byte"),
        (TensorLayout((8, 64), (128, 2)), "no neighbours share a byte"),
    ],
)
def test_a_layout_must_start_on_a_byte(a, message):
    with pytest.raises(MmaError, match=message):
        expanded("sm_80", "int4", a, TensorLayout((64, 8)), TensorLayout((8, 8)))


def test_a_symbolic_offset_is_checked_in_each_call():
    layouts = TensorLayout((8, 64), offset=dace.symbol("start")), TensorLayout((64, 8)), TensorLayout((8, 8))
    run = sdfg_mma.compile(sdfg_mma.expand_mma_standalone(80, None, *layouts, "uint4", "int32"), device="emulator")
    arguments = {"A": np.full(257, 0x11, np.uint8), "B": np.full((64, 4), 0x22, np.uint8), "Y": np.zeros((8, 8), "i4")}
    with pytest.raises(MmaError, match="does not start on a byte"):
        run(start=3, **arguments)
    assert not arguments["Y"].any()
    run(start=2, **arguments)
    assert (arguments["Y"] == 128).all()


def test_no_result_has_four_bits():
    with pytest.raises(MmaError, match="only operands"):
        sdfg_mma.expand_mma_standalone("sm_80", None, *[TensorLayout((8, 8))] * 3, "int4", "int4")
