"""The cost model, and the variants among which a graph of symbolic size picks in each call."""

import dataclasses
import functools

import dace
import numpy as np
import pytest
from counting import executed, our_kernels

import sdfg_mma
from cases.configurations import CONFIGURATIONS, Operands
from cases.graphs import K, M, N, product_graph
from cases.programs import PROGRAMS, check_program
from sdfg_mma import Emulator, MmaError, MmaTiling, TensorLayout, get_arch
from sdfg_mma.planning.cost import Size
from sdfg_mma.planning.ranking import Ranking


def ranking(m, n, k, arch="sm_90", dtype="bfloat16"):
    return sdfg_mma.rank_tilings(arch, *map(TensorLayout, ((m, k), (k, n), (m, n))), dtype, dtype)


@functools.cache
def variants_of(arch):
    return sdfg_mma.optimize(PROGRAMS["mm"].to_sdfg(), arch)[0].variants


def test_large_products_get_the_large_tile_and_short_ones_ping_pong():
    for side in (2048, 4096, 8192):
        assert str(ranking(side, side, side).tilings[0]) == "warp_specialized 128x256x64, 4 stages, cluster 2x1"
    assert ranking(8192, 8192, 512).tilings[0].ping_pong


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("sizes", [(16, 8192, 8192), (128, 128, 65536), (1024,) * 3, (1, 1, 10**8)], ids=str)
def test_few_tiles_still_fill_the_gpu(arch, sizes):
    best = ranking(*sizes, arch)[0]
    assert best.blocks >= 0.5 * get_arch(arch).sm_count and best.wave_efficiency > 0.5


def test_a_ranking_explains_itself():
    found = ranking(4096, 4096, 4096)
    assert [one.cycles for one in found] == sorted(one.cycles for one in found) and len(found) > 8
    best, text = found[0], str(found).splitlines()
    assert (best.blocks, best.rounds, best.loaded_bytes) == (512, 4, 256 * (256 + 256) * 4096 * 2)
    assert best.wave_efficiency == 512 / (4 * 132)
    assert text[0].startswith("4096 x 4096 x 4096 on 132 SMs") and "wave efficiency" in text[1]
    assert text[2].startswith(str(found.tilings[0])) and text[2].split()[-4:] == ["97%", "1073.7", "MB", "1.00"]
    sdfg, _ = product_graph(shapes=[(4096, 4096)] * 3, types=["bfloat16"] * 3)
    (entry,) = sdfg_mma.optimize(sdfg, "sm_90")
    assert entry.explanation == str(found) and entry.variants == (entry.tiling,) == (found.tilings[0],)


@pytest.mark.parametrize("sizes", [(0, 0, 0), (0, 9, 2**30), (9, 9, 0), (2**30,) * 3, (M, 8, K)], ids=str)
def test_extreme_sizes_can_be_ranked(sizes):
    assert all(one.slices >= 1 and one.cycles > 0 for one in ranking(*sizes)) and str(ranking(*sizes))


@pytest.mark.parametrize(
    ("arch", "number"), [(arch, n) for arch in ("sm_80", "sm_90") for n in range(len(variants_of(arch)))]
)
def test_each_variant_when_forced(arch, number):
    tiling = variants_of(arch)[number]
    rows, columns = tiling.result_tile
    few_tiles = {"M": rows + 9, "N": 8 * (columns // 4 + 1), "K": 8 + tiling.k_depth * 3}
    # More tiles than 132 SMs take at once, unless every part of K would multiply them.
    many_tiles = {"M": 9, "N": columns * (132 // tiling.cluster_size + 1), "K": 16}
    for sm_count, sizes in ((4, few_tiles), (132, few_tiles), (132, many_tiles)):
        run = sdfg_mma.compile(PROGRAMS["mm"], arch=arch, device=Emulator(sm_count=sm_count), tiling=tiling)
        check_program(run, "mm", sizes)
        in_parts = tiling.k_parts > 1 and sizes["K"] > tiling.k_depth
        assert our_kernels(run) == [tiling.main_loop] + ["split_k_reduce"] * in_parts


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_each_call_takes_the_variant_that_the_model_ranks_first(arch):
    tuned, taken = [one for one in variants_of(arch) if one.is_staged], set()
    calls = {
        2: [(256, 256, 1024), (256, 64, 64), (128, 16, 64), (32, 512, 64), (128, 64, 256), (32, 64, 256)],
        132: [(16, 16, 1024), (16, 16, 32768), (136, 72, 40)],
    }
    for sm_count, all_sizes in calls.items():
        run = sdfg_mma.compile(PROGRAMS["mm"], arch=arch, device=Emulator(sm_count=sm_count))
        for m, n, k in all_sizes:
            check_program(run, "mm", {"M": m, "N": n, "K": k})
            best = Ranking(get_arch(arch), tuned, Size(m, n, k, 1, 2 * (m + n) * k, sm_count, 4))[0]
            assert "_{}x{}_".format(*best.tiling.block_shape) in run.counters.kernels[0]
            assert our_kernels(run) == [best.tiling.main_loop] + ["split_k_reduce"] * (best.slices > 1)
            taken |= {best.tiling, best.slices > 1}
    assert taken == {*tuned, True, False}


def test_a_narrow_call_takes_the_vector_loop_and_a_long_one_every_sm():
    run = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device=Emulator(sm_count=132))
    for sizes, kernels in (((70, 3, 90), []), ((2, 70, 90), []), ((1, 1, 2**16), ["split_k_reduce"])):
        check_program(run, "mm", dict(zip("MNK", sizes, strict=True)))
        assert our_kernels(run) == ["vector", *kernels]


def test_a_constant_size_cuts_k_for_the_card_that_runs_it():
    sdfg, _ = product_graph(shapes=((64, 16384), (16384, 64), (64, 64)))
    a, b, c = np.ones((64, 16384), np.float16), np.ones((16384, 64), np.float16), np.zeros((64, 64), np.float32)
    written = {}
    for sm_count in (1, 8, 132):
        run = sdfg_mma.compile(sdfg, arch="sm_90", device=Emulator(sm_count=sm_count))
        run(a, b, c)
        written[sm_count] = run.counters.global_bytes_written // c.nbytes
        assert (c == 16384).all() and written[sm_count] * c.nbytes - c.nbytes <= run.report[0].workspace_bytes
    assert 1 == written[1] < written[8] < written[132] == run.report[0].tiling.k_parts + 1


def test_batches_beta_and_padded_k_blocks_in_parts():
    """Padding to 64 K blocks leaves most parts empty."""
    for name, options in (("batched_halves", {}), ("gemm", {"k_block_multiple": 64})):
        run = sdfg_mma.compile(PROGRAMS[name], arch="sm_90", device=Emulator(sm_count=132), **options)
        check_program(run, name, {"M": 40, "N": 24, "K": 4096, "P": 3})
        assert our_kernels(run) == ["warp_specialized"] and executed(run, "mapa")
        check_program(run, name, {"M": 16, "N": 16, "K": 65536, "P": 2})
        assert our_kernels(run) == ["warp_specialized", "split_k_reduce"]


@pytest.mark.parametrize(
    "name", [name for name in CONFIGURATIONS if name.endswith("in_parts") and "vector" not in name]
)
def test_parts_are_added_in_one_order(name):
    rng, results = np.random.default_rng(0), set()
    operands = Operands(CONFIGURATIONS[name], (72, 72, 800), rng, values=rng.standard_normal)
    before, sdfg = operands.matrices["Y"].copy(), CONFIGURATIONS[name].expand()
    for seed, sm_count in enumerate((2, 132, 132)):
        operands.matrices["Y"][...] = before
        run = sdfg_mma.compile(sdfg, device=Emulator(sm_count=sm_count, seed=seed))
        run(**operands.arguments)
        results.add(operands.matrices["Y"].tobytes())
        assert our_kernels(run)[-1] == "split_k_reduce"
    assert len(results) == 1


def test_a_part_repairs_its_own_extreme_sums():
    configuration = CONFIGURATIONS["float32_in_parts"]
    operands = Operands(configuration, (72, 72, 512), np.random.default_rng(0))
    operands.matrices["A"][3, 5], operands.matrices["B"][500, 7] = np.inf, -np.inf
    run = sdfg_mma.compile(configuration.expand(), device="emulator")
    run(**operands.arguments)
    with np.errstate(invalid="ignore"):
        operands.check()
    assert our_kernels(run) == ["pack", "warp_specialized", "split_k_reduce"]


def test_the_second_kernel_reads_nothing_that_may_move_ahead_of_its_wait():
    run = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator")
    (ptx,) = (kernel.ptx for kernel in run.kernels if "split_k_reduce" in kernel.name)
    assert "griddepcontrol.wait" in ptx and "ld.global" in ptx and "ld.global.nc" not in ptx


def test_a_saved_graph_keeps_its_variants(tmp_path):
    sdfg, _ = product_graph(shapes=((M, K), (K, N), (M, N)))
    (entry,) = sdfg_mma.optimize(sdfg, "sm_90")
    sdfg.simplify()
    sdfg.save(tmp_path / "product.sdfg")
    run = sdfg_mma.compile(dace.SDFG.from_file(tmp_path / "product.sdfg"), device=Emulator(sm_count=132))
    check_program(run, "mm", {"M": 16, "N": 16, "K": 32768})
    assert run.report[0].variants == entry.variants and our_kernels(run) == ["warp_specialized", "split_k_reduce"]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"k_parts": 0}, "k_parts is 0"),
        ({"ping_pong": 1}, "ping_pong is 1"),
        ({"ping_pong": True, "warps": (2, 1)}, r"warps=\(1, 1\)"),
        (
            {"instruction": get_arch(90).instruction("float16"), "main_loop": "direct", "stages": 1, "k_parts": 2},
            "k_parts is 2, but the direct loop takes none",
        ),
    ],
)
def test_bad_parts_and_turns(fields, complaint):
    with pytest.raises(MmaError, match=complaint):
        dataclasses.replace(MmaTiling(instruction=get_arch(90).instructions[0]), **fields).check(90)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("sizes", [(8, 8, K), (4, 4, K), (M, 3, 3), (2, N, 5), (8, N, 8), (M, N, 24)], ids=str)
def test_constant_extents_below_a_tile_give_a_valid_graph(arch, dtype, sizes):
    m, n, k = sizes
    sdfg, _ = product_graph(shapes=((m, k), (k, n), (m, n)), types=[dtype] * 3)
    assert sdfg_mma.optimize(sdfg, arch)[0].expanded
    sdfg.validate()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_report_names_the_direct_loop_where_the_graph_holds_no_other(arch):
    @dace.program
    def small(A: dace.float32[100, 70], B: dace.float32[70, 90]):
        return A @ B

    (entry,) = sdfg_mma.optimize(sdfg := small.to_sdfg(), arch)
    assert [loop.loop.sdfg.name for loop in sdfg_mma.k_loops(sdfg)] == [
        "direct_{}x{}".format(*entry.tiling.block_shape)
    ]
    assert [one.main_loop for one in entry.variants] == ["direct"]
    assert entry.workspace_bytes == 0 and "would not pay" in entry.reason
