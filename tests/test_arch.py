"""Descriptors: fragment layouts, swizzles, GPU names and tilings."""

import dataclasses
import itertools

import dace
import pytest
from dace.symbolic import bitwise_xor
from sympy import Integer

from sdfg_mma import MmaError, MmaTiling, get_arch
from sdfg_mma.arch import KNOWN_ARCHS, SM_80, SM_90
from sdfg_mma.arch.fragment_layout import LANE, MOVE
from sdfg_mma.arch.instructions import scalar, streaming
from sdfg_mma.arch.swizzle import SwizzledTile
from sdfg_mma.codegen.printing import in_32_bits

K16, K8 = (SM_80.instruction("float16", (16, 8, k)) for k in (16, 8))
WGMMA = SM_90.instruction("float16", (64, 256, 16))
LAYOUTS = {f"{one.shape}{role}": one.layout(role) for one in (K16, K8) for role in "ABY"} | {"wgmma": WGMMA.y}
LAYOUTS["repeated"] = K16.b.repeated(1, 3)


def place(layout, lane, value):
    return tuple(map(int, layout.position(lane, value)))


RECORDS = [*(one for arch in KNOWN_ARCHS for one in arch.instructions), scalar(dace.int64), scalar(dace.float32, 128)]
RECORDS += [streaming(dace.float32, role, along, 4, 8) for role in "AB" for along in ("k", "across")]
EVERY_LAYOUT = dict.fromkeys(layout for one in RECORDS for layout in (one.a, one.b, one.y) if layout)


@pytest.mark.parametrize("layout", EVERY_LAYOUT, ids=lambda layout: str(layout.shape))
def test_a_layout_gives_every_element_its_holders(layout):
    places = [place(layout, lane, value) for lane in range(layout.threads) for value in range(layout.values)]
    assert sorted(places) == sorted(layout.copies * list(itertools.product(*map(range, layout.shape))))


def test_a_remainder_that_sympy_has_squared_is_never_printed():
    with pytest.raises(MmaError, match="squared"):
        in_32_bits(16 * ((MOVE % 4) ** 2 % 4))
    assert "N" in in_32_bits(dace.symbol("N") ** 2)


def test_layouts_follow_the_ptx_manual():
    for lane in range(32):
        group, pair = lane >> 2, 2 * (lane % 4)
        for i in range(8):
            assert place(K16.a, lane, i) == (group + 8 * (i in (2, 3, 6, 7)), pair + (i & 1) + 8 * (i >= 4))
        for i in range(4):
            assert place(K16.b, lane, i) == (pair + (i & 1) + 8 * (i >= 2), group)
            assert place(K16.y, lane, i) == (group + 8 * (i >= 2), pair + (i & 1))


@pytest.mark.parametrize("contiguous_axis", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_ldmatrix_at_the_derived_addresses_delivers_the_layout(layout, contiguous_axis):
    moves = layout.matrix_moves(contiguous_axis, 2)
    for move, matrix, lane, half in itertools.product(
        range(moves.count), range(moves.matrices), range(0, layout.threads, 3), range(2)
    ):
        line, element = lane % 32 // 4, 2 * (lane % 4) + half
        line, element = (element, line) if moves.transposed else (line, element)
        supplier = {LANE: lane // 32 * 32 + 8 * matrix + line, MOVE: move}
        found = [int(index.subs(supplier)) for index in moves.line]
        found[contiguous_axis] += element
        assert tuple(found) == place(layout, lane, 2 * (moves.matrices * move + matrix) + half)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzle_is_a_permutation_that_spreads_eight_lines_over_all_banks(swizzle):
    tile = SwizzledTile((8, 64), 1, 2, swizzle)
    vectors = itertools.product(range(8), range(0, 64, 8))
    offsets = {at: int(tile.offset(*at).replace(bitwise_xor, lambda a, b: Integer(int(a) ^ int(b)))) for at in vectors}
    assert sorted(offsets.values()) == list(range(0, 1024, 16))
    for column in range(0, 64, 8):
        assert len({offsets[row, column] % 128 for row in range(8)}) == 8


@pytest.mark.parametrize("spelling", ["sm_90", "sm_90a", "SM90", 90, "9.0", 9.0, "H100", "NVIDIA H100 PCIe", SM_90])
def test_spellings_of_a_gpu(spelling):
    assert get_arch(spelling) is SM_90


@pytest.mark.parametrize("spelling", ["sm_35", "Voodoo", "", 9, True, ["sm_90"]])
def test_an_unknown_gpu(spelling):
    with pytest.raises(MmaError, match=r"Unknown GPU .*sm_80.*sm_90"):
        get_arch(spelling)


@pytest.mark.parametrize(
    ("arch", "fields", "complaint"),
    [
        (SM_90, {"instruction": WGMMA, "warps": (2, 1), "stages": 5}, r"262\d\d\d bytes of shared memory.*232448"),
        (SM_80, {"wave_tile": (8, 8)}, r"about \d+ registers per thread, over the limit of 255"),
        (SM_80, {"wave_tile": (4, 4), "warps": (4, 8)}, r"registers per thread, over the limit of 64 for 1024"),
        (SM_80, {"warps": (8, 8)}, "2048 threads per block, over the limit of 1024"),
        (SM_80, {"k_depth": 24}, "k_depth 24 is not divisible by 16"),
        (SM_80, {"k_depth": 20, "main_loop": "pipelined"}, "40 bytes, no multiple of the 16-byte vector width"),
        (SM_80, {"instruction": WGMMA}, "has no instruction wgmma"),
        (SM_90, {"instruction": WGMMA, "main_loop": "direct"}, "direct loop cannot issue wgmma"),
        (SM_90, {"main_loop": "warp_specialized"}, "1 warps for a tile make no whole warpgroups"),
        (SM_80, {"main_loop": "warp_specialized", "warps": (2, 2)}, "has no TMA"),
        (get_arch(100), {"main_loop": "warp_specialized", "warps": (2, 2), "cluster": 2}, "allows 1 here"),
        (SM_80, {"main_loop": "pipelined", "cluster_k": 2}, "cluster_k is 2, but the pipelined loop takes none"),
        (SM_80, {"swapped": True}, "swapped is True, but the direct loop takes none"),
        (SM_90, {"instruction": WGMMA, "cluster_k": 3, "stages": 2}, "cannot be dealt out evenly"),
        (SM_90, {"instruction": WGMMA, "cluster_k": 2, "cluster": 2}, "goes with neither"),
        (SM_90, {"instruction": WGMMA, "cluster_k": 16}, "cluster has 16 blocks"),
        (SM_80, {"stages": 3}, "takes 1 stage, not 3"),
        (SM_80, {"main_loop": "pipelined", "stages": 1}, "2 or more stages"),
        (SM_80, {"cluster": 2}, "cluster has 2 blocks"),
        (SM_90, {"instruction": WGMMA, "cluster": (4, 4)}, "cluster has 16 blocks.* allows 8"),
        (SM_90, {"instruction": WGMMA, "cluster": 3}, "256 is not divisible into 3"),
        (SM_90, {"instruction": WGMMA, "wave_tile": (1, 2)}, "at most 256 lines, not 512"),
    ],
)
def test_a_bad_tiling_is_refused_with_its_numbers(arch, fields, complaint):
    with pytest.raises(MmaError, match=complaint):
        MmaTiling(**{"instruction": K16} | fields).check(arch)


@pytest.mark.parametrize(
    "fields",
    [{"instruction": "m16n8k16"}, {"warps": 4}, {"wave_tile": (0, 1)}, {"stages": 2.5}, {"main_loop": "fast"}],
    ids=str,
)
def test_malformed_fields(fields):
    with pytest.raises(MmaError, match=next(iter(fields))):
        MmaTiling(**{"instruction": K16} | fields)


@pytest.mark.parametrize("instruction", SM_90.instructions, ids=str)
def test_a_tiling_is_a_value_that_needs_only_its_instruction(instruction):
    tiling = MmaTiling(instruction=instruction)
    tiling.check("sm_90")
    assert {MmaTiling.from_json(tiling.to_json()), dataclasses.replace(tiling)} == {tiling}


NAMES = {
    "sm_86": ["sm_87", "A10G", "RTX A5000", "NVIDIA GeForce RTX 3070"],
    "sm_89": ["L20", "RTX 4070", "RTX 6000 Ada Generation"],
    "sm_90": ["H20"],
    "sm_100": ["sm_103", "sm_110", "B300", "Blackwell"],
    "sm_120": ["sm_121", "GB10", "RTX PRO 6000 Blackwell"],
}


@pytest.mark.parametrize("arch", NAMES)
def test_current_cards_and_numbers_can_be_named(arch):
    assert {get_arch(name).name for name in NAMES[arch]} == {arch}
