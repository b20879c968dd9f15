"""`tune` on the emulator, with a made-up clock: what it tries, checks and stores, and what `compile` makes of that."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import dace
import numpy as np
import pytest
from by_residues import draw, only_residues, product_of

import sdfg_mma
from cases.graphs import product_graph
from cases.oracle import arguments_for
from cases.programs import PROGRAMS, check_program
from sdfg_mma import MmaError, MmaTiling, get_arch
from sdfg_mma.arch.types import as_dtype
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import expand_for_call
from sdfg_mma.planning.winners import Winner
from sdfg_mma.runtime import tuning
from sdfg_mma.runtime.emulated_device import EmulatedDevice
from sdfg_mma.runtime.samples import Problem, Samples
from sdfg_mma.runtime.tuning_file import check_writable, load_winners, store_winners

SM_90, SIZES = get_arch(90), {"M": 100, "N": 72, "K": 40}
KEY = "float16 x float16 -> float32, full", "RRR", (128, 128, 64, 1)
UNUSUAL = MmaTiling(instruction=SM_90.instruction("float16", (64, 64, 16)), warps=(3, 1), k_parts=2)


def last_is_fastest(contenders):
    return {tiling: [1e-3 / place] for place, tiling in enumerate(contenders, 1)}


def tune(device="emulator", program=PROGRAMS["mm"], arguments=None, candidates=2):
    arguments = arguments or arguments_for(program, SIZES)
    return tuning.Tuner(SM_90, device, last_is_fastest).tune(program, (), arguments, "full", candidates)


def tilings_under(sdfg):
    """What `compile` would build."""
    options = Options(arch=SM_90, winners=load_winners("emulator", SM_90))
    return expand_for_call(sdfg, options)[0].variants


def constant_graph(m=100, n=72, k=40, **details):
    return product_graph(shapes=((m, k), (k, n), (m, n)), **details)[0]


def test_without_a_gpu_it_says_so(monkeypatch, tuning_file):
    monkeypatch.setattr(tuning, "present_compute_capability", lambda: None)
    with pytest.raises(MmaError, match="No GPU was found"):
        sdfg_mma.tune(PROGRAMS["mm"], **arguments_for(PROGRAMS["mm"], SIZES))
    assert not tuning_file.exists()


def test_the_fastest_candidate_is_stored(tuning_file, capsys):
    arguments = arguments_for(PROGRAMS["mm"], SIZES)
    before, modelled = arguments["C"].copy(), tilings_under(constant_graph())
    (tuned,) = tune(arguments=arguments)
    assert list(tuned.seconds) == [*modelled, tuned.winner] and "stored" in str(tuned).splitlines()[2]
    assert "2/2" in capsys.readouterr().err and (arguments["C"] == before).all()
    assert (
        load_winners("emulator", SM_90) == {KEY: Winner(tuned.winner)}
        and json.loads(tuning_file.read_text())["format"] == 1
    )
    assert tilings_under(constant_graph()) == (tuned.winner,)


def test_compile_takes_a_winner_in_its_size_class_alone():
    store_winners("emulator", {KEY: Winner(UNUSUAL)})
    run = sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator")
    for change, wins in (({}, True), ({"M": 128}, True), ({"M": 129}, False), ({"M": 64}, False), ({"K": 72}, False)):
        check_program(run, "mm", SIZES | change)
        assert ("_192x64_" in run.counters.kernels[0]) == wins
    assert run.report[0].explanation.startswith(f"Measured to be fastest up to 128 x 128 x 64, 1 times: {UNUSUAL}")


def test_a_winner_is_for_its_own_card_types_layout_and_sizes():
    store_winners("emulator", {KEY: Winner(UNUSUAL)})
    assert tilings_under(constant_graph()) == (UNUSUAL,)
    transposed = constant_graph()
    transposed.arrays["B"].strides = (1, 40)
    for other in (constant_graph(m=200), constant_graph(types=["float16"] * 3), transposed):
        assert UNUSUAL not in tilings_under(other)
    assert not load_winners("another card", SM_90) and not load_winners("emulator", get_arch(80))


def test_a_wrong_candidate_is_never_stored(tuning_file, monkeypatch):
    def faulty(device, build, code):
        return build.ptx(code).replace(".f32.f16.f16", ".f32.bf16.bf16").encode()

    monkeypatch.setattr(EmulatedDevice, "image", faulty)
    with pytest.warns(UserWarning, match="wrong result"), pytest.raises(MmaError, match="No tiling gave the right"):
        tune()
    assert not load_winners("emulator", SM_90)


@pytest.mark.parametrize(
    "types", ["bf16 bf16 bf16", "e4m3 e5m2 f32", "int8 uint8 int32", "f64 f64 f64", "complex64 f32 complex64"]
)
def test_the_check_of_a_sample_tells_right_from_nearly_right(types):
    samples = Samples(Problem(tuple(map(as_dtype, types.split())), "RCC", (9, 7, 50, 2)), np)
    a, b, y = samples.sets[0].values()

    def multiply(depth):
        exact = a[..., :depth].astype(complex) @ b[:, :depth].astype(complex)
        y[...] = exact if y.dtype.kind == "c" else exact.real

    assert samples.is_right(lambda: multiply(50))
    assert not samples.is_right(lambda: multiply(49)) and not samples.is_right(lambda: None)


def test_bad_arguments_are_refused_before_anything_is_timed(tuning_file):
    with pytest.raises(MmaError, match="candidates is 0"):
        tune(candidates=0)
    with pytest.raises(MmaError, match="B is missing"):
        tune(arguments={"A": np.ones((8, 8), np.float16)})
    assert tune(arguments=arguments_for(PROGRAMS["mm"], SIZES | {"N": 1})) == []


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": 1, "winners": [{"card',
        b"\xff\xfe\0",
        b"[]",
        b'{"format": 1, "winners": [{"card": 3}]}',
        b'{"format": "1"}',
    ],
)
def test_a_damaged_file_gives_a_warning_and_is_kept(content, tuning_file):
    tuning_file.write_bytes(content)
    with pytest.warns(UserWarning, match="tuning.json is damaged"):
        assert not load_winners("emulator", SM_90)
    assert tuning_file.read_bytes() == content
    with pytest.warns(UserWarning, match="is kept as"):
        store_winners("emulator", {KEY: Winner(UNUSUAL)})
    assert [kept.read_bytes() for kept in tuning_file.parent.glob("*.damaged-*")] == [content]
    assert load_winners("emulator", SM_90) == {KEY: Winner(UNUSUAL)}


def test_compile_works_beside_a_damaged_entry(tuning_file):
    store_winners("emulator", {KEY: Winner(UNUSUAL)})
    tuning_file.write_text(damaged := tuning_file.read_text().replace("m64n64k16", "m64n65k16"))
    with pytest.warns(UserWarning, match="damaged entry"):
        check_program(sdfg_mma.compile(PROGRAMS["mm"], arch="sm_90", device="emulator"), "mm", SIZES)
    assert tuning_file.read_text() == damaged


def test_a_file_of_a_later_format_is_never_replaced(tuning_file):
    tuning_file.write_text(later := '{"format": 2}')
    with pytest.warns(UserWarning, match="later format 2"):
        assert not load_winners("emulator", SM_90)
    with pytest.raises(MmaError, match="later format 2"):
        tune()
    assert tuning_file.read_text() == later


def test_a_file_of_format_1_still_opens(tuning_file):
    tuning_file.write_text("""{"format": 1, "winners": [
      {"card": "emulator", "types": "float16 x float16 -> float32, full", "layout": "RRR",
       "size_class": [128, 128, 64, 1],
       "tiling": {"instruction": "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16", "wave_tile": [1, 1],
                  "warps": [3, 1], "k_depth": 64, "stages": 4, "cluster": [1, 1], "main_loop": "warp_specialized",
                  "k_warps": 1, "k_parts": 2, "ping_pong": false, "planes": [1, 1]}}]}""")
    assert tilings_under(constant_graph()) == (UNUSUAL,)


def test_writers_lose_nothing_of_each_other_and_a_failed_one_nothing_at_all(tuning_file, monkeypatch):
    cards = [f"card {number}" for number in range(6)]
    with ThreadPoolExecutor(len(cards)) as pool:
        list(pool.map(lambda card: store_winners(card, {KEY: Winner(UNUSUAL)}), cards))
    assert all(load_winners(card, SM_90) == {KEY: Winner(UNUSUAL)} for card in cards)

    def full_disk(descriptor):
        raise OSError("no space left")

    before = tuning_file.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(MmaError, match="no space left"):
        store_winners("emulator", {KEY: Winner(UNUSUAL)})
    assert tuning_file.read_bytes() == before


@pytest.mark.parametrize("types", ["uint32 uint32 uint32", "uint64 uint64 uint64", "uint8 uint8 float16"])
def test_a_right_result_of_integers_is_accepted(types):
    samples = Samples(Problem(tuple(map(as_dtype, types.split())), "RRR", (9, 7, 1024, 1)), np)
    a, b, y = samples.sets[0].values()
    assert samples.is_right(lambda: np.copyto(y, a.astype(np.uint64) @ b.astype(np.uint64), "unsafe")) and y.any()


def test_only_a_plain_file_is_replaced(tuning_file):
    os.mkfifo(tuning_file)
    with pytest.raises(MmaError, match="no plain file"):
        check_writable()
    assert tuning_file.is_fifo()


@pytest.mark.parametrize("residues_win", [True, False])
def test_residues_are_timed_too_and_auto_follows_the_verdict(residues_win, tuning_file):
    def clock(contenders):
        return {name: [1e-3 if isinstance(name, str) == residues_win else 2e-3] for name in contenders}

    arch = dataclasses.replace(SM_90, name="small crossover", residue_sides={"float64": 64 if residues_win else 16})
    program, (a, b) = product_of(dace.float64), draw((24, 24), (24, 24))
    (tuned,) = tuning.Tuner(arch, "emulator", clock).tune(program, (a, b), {}, "full", 1)
    assert tuned.takes_residues is residues_win is json.loads(tuning_file.read_text())["winners"][0]["residues"]
    assert str(tuned).splitlines()[-1].startswith("residues in int8")
    run = sdfg_mma.compile(program, arch, "emulator")
    assert "up to 32 x 32 x 32, 1 times, as measured" in run.report[0].reason
    for side, is_measured in ((24, True), (40, False)):
        a, b = draw((side, side), (side, side))
        np.testing.assert_allclose(run(a, b), a @ b, atol=1e-13)
        assert only_residues(run) == (residues_win == is_measured)
