"""Each main loop against NumPy, with NaN around the inputs and guards around the output."""

import functools
import math
import mmap
import re

import dace
import numpy as np
import pytest
from counting import executed, loop_that_ran, our_kernels

import sdfg_mma
from cases.configurations import CONFIGURATIONS, Operands, draw_sizes
from sdfg_mma.nodes import Block

ONE_OF_EACH = ["direct", "pipelined", "specialized"]


@functools.cache
def compiled(name):
    return sdfg_mma.compile(CONFIGURATIONS[name].expand(), device=sdfg_mma.Emulator(sm_count=4))


def mma_count(tiling, sizes, k_blocks):
    """Warp-level executions: every tile of the grid, its overhang included, runs the whole K loop."""
    tiles = math.prod(-(-size // side) for size, side in zip(sizes, tiling.result_tile, strict=False))
    warps = math.prod(tiling.cluster) * tiling.tile_waves * tiling.instruction.threads // 32
    return tiles * warps * math.prod(tiling.wave_tile) * len(tiling.terms) * issued(tiling) * tiling.k_steps * k_blocks


def issued(tiling):
    """The real instructions in one of the tiling's."""
    return 4 if tiling.instruction.input_type == dace.complex128 else 1


def kernels_for(configuration, sizes):
    tiling, multiple = configuration.tiling, configuration.options.get("k_block_multiple", 1)
    return [tiling.main_loop] + ["split_k_reduce"] * (tiling.k_parts > 1 and sizes[2] > multiple * tiling.k_depth)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_random_sizes_pitches_and_offsets(name):
    configuration, run, rng = CONFIGURATIONS[name], compiled(name), np.random.default_rng(list(name.encode()))
    tiling, multiple = configuration.tiling, configuration.options.get("k_block_multiple", 1)
    for trial in range(4):
        sizes = tuple(size + 128 * configuration.packs for size in draw_sizes(tiling, rng))
        operands = Operands(configuration, sizes, rng, skews=(0, 0, trial % 2))
        run(**operands.arguments)
        operands.check()
        assert our_kernels(run) == ["pack"] * configuration.packs + kernels_for(configuration, sizes)
        assert loop_that_ran(run) == tiling.main_loop
        k_blocks = multiple * math.ceil(sizes[2] / (multiple * tiling.k_depth))
        expected = mma_count(tiling, sizes, k_blocks) if tiling.instruction.tensor_cores else 0
        assert executed(run, "mma.sync|wgmma.mma_async") == expected
        assert not expected or run.counters.instructions[tiling.instruction.ptx] == expected


def may_pack(name):
    """Elements of 16 bytes are aligned wherever they lie."""
    return CONFIGURATIONS[name].tiling.is_staged and CONFIGURATIONS[name].types[0].itemsize < 16


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_unaligned_inputs_are_packed_if_that_pays_and_read_directly_if_not(name):
    rng, run, tiling = np.random.default_rng(1), compiled(name), CONFIGURATIONS[name].tiling
    for sizes, skews, pays in (
        ((67, 75, 37), (1, 0, 0), False),
        ((35, 21, 70), (0, 3, 5), False),
        ((133, 131, 129), (0, 1, 0), True),
        ((131, 135, 130), (3, 1, 1), True),
    ):
        if tiling.is_staged or not pays:
            operands, own = Operands(CONFIGURATIONS[name], sizes, rng, skews), kernels_for(CONFIGURATIONS[name], sizes)
            run(**operands.arguments)
            operands.check()
            assert our_kernels(run) == (own if not may_pack(name) else ["pack", *own] if pays else ["direct"])
            assert loop_that_ran(run)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_extents_of_zero_and_one(name):
    rng = np.random.default_rng(2)
    for sizes in ((0, 9, 8), (9, 0, 8), (9, 17, 0), (0, 0, 0), (1, 1, 1), (1, 40, 8), (40, 1, 8), (40, 24, 1)):
        operands = Operands(CONFIGURATIONS[name], sizes, rng)
        compiled(name)(**operands.arguments)
        operands.check()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_real_values_are_summed_in_float32_and_rounded_once(name):
    rng, results = np.random.default_rng(3), []
    operands = Operands(CONFIGURATIONS[name], (40, 48, 520), rng, values=rng.standard_normal)
    for seed in (0, 1):
        sdfg_mma.compile(compiled(name).sdfg, device=sdfg_mma.Emulator(seed=seed))(**operands.arguments)
        results.append(operands.matrices["Y"].astype(np.float64))
    a, b = (operands.matrices[role].astype(np.float64) for role in "AB")
    rounding = 2.0**-8 if operands.matrices["Y"].itemsize == 2 else 0
    assert (np.abs(results[0] - a @ b) <= rounding * np.abs(a @ b) + 2.0**-20 * (np.abs(a) @ np.abs(b))).all()
    np.testing.assert_array_equal(*results)


def test_a_persistent_grid_wraps_around_several_bands_of_tiles():
    operands = Operands(CONFIGURATIONS["specialized"], (2048 + 300, 264, 72), np.random.default_rng(4))
    compiled("specialized")(**operands.arguments)
    operands.check()
    assert loop_that_ran(compiled("specialized")) == "warp_specialized"


@pytest.mark.parametrize(("columns", "by_tma"), [(264, True), (261, False)])
def test_tma_stores_only_lines_of_whole_vectors(columns, by_tma):
    operands, run = (
        Operands(CONFIGURATIONS["specialized"], (70, columns, 8), np.random.default_rng(5)),
        compiled("specialized"),
    )
    run(**operands.arguments)
    operands.check()
    assert bool(executed(run, "cp.async.bulk.tensor.2d.global")) == by_tma
    assert bool(executed(run, "st.global")) != by_tma


def test_the_pipelined_loop_stores_vectors_and_meets_no_bank_conflict():
    operands, run = (
        Operands(CONFIGURATIONS["pipelined"], (128, 128, 96), np.random.default_rng(6)),
        compiled("pipelined"),
    )
    run(**operands.arguments)
    operands.check()
    assert executed(run, "st.global") == 128 * 128 * 2 // (16 * 32)
    assert run.counters.bank_conflicts == 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_offsets_past_2_to_the_31(name):
    """Every operand has a huge pitch, over memory that exists only where it is touched."""
    configuration, rng, arguments, matrices = CONFIGURATIONS[name], np.random.default_rng(7), {}, {}
    (m, n, k), pitch = (136, 24, 136), 2**25
    for role, shape in zip("ABY", ((m, k), (k, n), (m, n)), strict=True):
        dtype = compiled(name).sdfg.arrays[role].dtype.as_numpy_dtype()
        memory = mmap.mmap(-1, shape[0] * pitch * dtype.itemsize, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        buffer = np.frombuffer(memory, dtype)
        matrices[role] = buffer.reshape(shape[0], pitch)[:, : shape[1]]
        matrices[role][...] = rng.integers(-1, 2, shape)
        arguments |= {role: buffer, f"ld_{role}": pitch, f"offset_{role}": 0}
    compiled(name)(M=m, N=n, K=k, **arguments)
    a, b, y = (matrices[role].astype(np.float64) for role in "ABY")
    np.testing.assert_array_equal(y, a @ b)
    assert loop_that_ran(compiled(name)) == configuration.tiling.main_loop


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_shortening_the_k_loop_of_a_saved_graph_gives_the_partial_product(name, tmp_path):
    configuration = CONFIGURATIONS[name]
    configuration.expand().save(tmp_path / "product.sdfg")
    sdfg = dace.SDFG.from_file(tmp_path / "product.sdfg")
    k_loop = sdfg_mma.k_loops(sdfg)[0]
    assert (k_loop.reduction, k_loop.schedule) == (dace.ReductionType.Sum, dace.ScheduleType.Sequential)
    assert (k_loop.producer is not None) == (name == "specialized")
    assert (k_loop.steady is not None) == (name == "pipelined")
    for loop in filter(None, (k_loop.loop, k_loop.producer, k_loop.steady)):
        loop.loop_condition = dace.properties.CodeBlock(f"{loop.loop_variable} < 2")

    depth, run = configuration.tiling.k_depth, sdfg_mma.compile(sdfg, device="emulator")
    operands = Operands(configuration, (136, 136, 7 * depth), np.random.default_rng(8))
    run(**operands.arguments)
    operands.check(k=2 * depth)
    assert loop_that_ran(run) == configuration.tiling.main_loop


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_no_lowering_holds_a_k_loop(name):
    """Its loops have constant bounds, and the one around an MMA runs over the wave tile alone."""
    sdfg, tiling = CONFIGURATIONS[name].expand(), CONFIGURATIONS[name].tiling
    sdfg.validate()
    sdfg.expand_library_nodes()
    assert not any(isinstance(node, Block) for node, _ in sdfg.all_nodes_recursive())
    codes = [node.code.as_string for node, _ in sdfg.all_nodes_recursive() if isinstance(node, dace.nodes.Tasklet)]
    for code in codes:
        assert not re.search(r"\b(while|goto|do)\b", code)
        assert all(re.fullmatch(r"\w+ < \d+", bound) for bound in re.findall(r"\bfor \([^;]*; ([^;]*);", code))
    spelling = tiling.instruction.ptx if tiling.instruction.tensor_cores else "multiply_add"
    mma = next(code for code in codes if spelling in code)
    assert mma.count(spelling) == issued(tiling) or not tiling.instruction.tensor_cores
    assert tuple(map(int, re.findall(r"\bfor \([^;]*; \w+ < (\d+);", mma))) == tiling.wave_tile


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("pipelined", ("HMMA", "LDSM", "LDGSTS")), ("specialized", ("HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG"))],
)
def test_the_sass_holds_the_tuned_instructions(name, wanted):
    (tuned,) = (kernel for kernel in compiled(name).kernels if CONFIGURATIONS[name].tiling.main_loop in kernel.name)
    assert all(opcode in tuned.sass for opcode in wanted)
    assert tuned.shared_bytes >= CONFIGURATIONS[name].tiling.shared_bytes
    assert tuned.name in tuned.source and tuned.name in tuned.ptx


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_no_spills_no_stack_and_no_serialized_wgmma(name):
    tiling = CONFIGURATIONS[name].tiling
    assert len(compiled(name).kernels) == 1 + tiling.is_staged + may_pack(name) + (tiling.k_parts > 1)
    for kernel in compiled(name).kernels:
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
        assert "C75" not in kernel.compiler_messages
    (main,) = (kernel for kernel in compiled(name).kernels if f"_{tiling.main_loop}_" in kernel.name)
    asked = {way: int(count) for way, count in re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", main.ptx)}
    if asked:  # a consumer that asks for more than the producer has given up waits for ever
        assert 128 * asked["dec"] + (tiling.threads - 128) * asked["inc"] <= main.registers * tiling.threads
    elif tiling.instruction.tensor_cores:
        sums = math.prod(tiling.wave_shape) * tiling.instruction.accumulator_type.bytes
        assert 4 * main.registers * tiling.instruction.threads > sums, "the sums are not all in registers"
