"""The command `sdfg-mma`."""

import gzip
import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import dace
import numpy as np
import pytest
from counting import our_kernels
from pretended_cupy import PretendedCupy

import sdfg_mma
from cases.graphs import nodes_of, product_graph
from sdfg_mma.arch import KNOWN_ARCHS
from sdfg_mma.cli import main


@dace.program
def layer(A: dace.float16[128, 64], B: dace.float16[64, 128], C: dace.float16[128, 128]):
    C[:] = np.maximum(A @ B, 0)


@pytest.fixture
def saved():
    layer.to_sdfg().save("in.sdfg")
    return Path("in.sdfg").read_bytes()


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def refusal(capfd, *arguments):
    before = files()
    with warnings.catch_warnings(record=True) as complaints:
        assert main(arguments) == 1
    assert not complaints
    output, errors = capfd.readouterr()
    assert not output and errors.startswith("sdfg-mma: ") and errors.count("\n") == 1 and len(errors) < 400
    assert files() == before
    return errors


def test_an_expanded_file_runs(saved, capfd):
    Path("in.sdfgz").write_bytes(gzip.compress(saved))
    assert main(["expand", "in.sdfgz", "-o", "out.sdfgz", "--arch", "A100"]) == 0
    assert "mma.sync.aligned.m16n8k16" in capfd.readouterr().out
    assert json.loads(gzip.decompress(Path("out.sdfgz").read_bytes()))["type"] == "SDFG"
    run, c = sdfg_mma.compile(dace.SDFG.from_file("out.sdfgz"), device="emulator"), np.zeros((128, 128), "e")
    run(np.ones((128, 64), "e"), np.ones((64, 128), "e"), c)
    assert (c == 64).all() and our_kernels(run) == ["pipelined"] and run.report[0].fused


def test_options_reach_the_expansion_and_a_file_may_replace_itself(saved):
    Path("in.sdfg").chmod(0o640)
    options = "--no-fuse --strict --precision fast --block-size-hint 16 8 8 --wave-tile-hint 2 4 --k-block-multiple 3"
    assert main(["expand", "in.sdfg", "-o", "in.sdfg", "--arch", "sm_80", *options.split()]) == 0
    (entry,) = sdfg_mma.optimize(dace.SDFG.from_file("in.sdfg"), "sm_80")
    assert (entry.instruction.shape, entry.tiling.wave_tile, entry.fused) == ((16, 8, 8), (2, 4), ())
    assert list(files()) == ["in.sdfg"] and Path("in.sdfg").stat().st_mode & 0o777 == 0o640


def changed(saved, change):
    tree = json.loads(saved)
    change(tree)
    return json.dumps(tree).encode()


DAMAGES = {
    "empty": lambda saved: b"",
    "cut short": lambda saved: saved[: len(saved) // 2],
    "compressed and cut short": lambda saved: gzip.compress(saved)[:-40],
    "compressed and garbled": lambda saved: gzip.compress(saved)[:40] + saved[:400],
    "noise": lambda saved: np.random.default_rng(0).bytes(999),
    "a pickle": lambda saved: pickle.dumps([1]),
    "other JSON": lambda saved: b"[1, 2]",
    "no states": lambda saved: changed(saved, lambda tree: tree.pop("nodes")),
    "no array": lambda saved: changed(saved, lambda tree: tree["attributes"]["_arrays"].pop("A")),
    "no edge": lambda saved: changed(saved, lambda tree: tree["nodes"][0]["edges"].clear()),
    "an unknown node": lambda saved: saved.replace(b'"Tasklet"', b'"Taskle"'),
    "a bad memlet": lambda saved: saved.replace(b'"ranges"', b'"range"'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_gets_one_line_and_no_output(damage, saved, capfd):
    Path("in.sdfg").write_bytes(DAMAGES[damage](saved))
    assert "in.sdfg is damaged" in refusal(capfd, "expand", "in.sdfg", "-o", "out.sdfg")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("none.sdfg -o old.sdfg", "Cannot read none.sdfg"),
        (". -o old.sdfg", "Cannot read"),
        ("in.sdfg -o none/out.sdfg", "folder does not exist"),
        ("in.sdfg -o .", "no plain file"),
        ("in.sdfg -o " + "x" * 256, "Cannot write"),
        ("in.sdfg -o old.sdfg --arch sm_35", "Unknown GPU"),
        ("in.sdfg -o old.sdfg --k-block-multiple 0", "k_block_multiple"),
        ("in.sdfg -o old.sdfg --arch 80 --block-size-hint 8 8 4 --strict", "_MatMult_"),
    ],
    ids=lambda text: text[:40],
)
def test_a_refusal_keeps_the_old_output(arguments, complaint, saved, capfd):
    Path("old.sdfg").write_text("precious")
    assert complaint in refusal(capfd, "expand", *arguments.split())


def test_a_node_of_an_unknown_library_is_named(saved, capfd):
    Path("in.sdfg").write_bytes(saved.replace(b"dace.libraries.blas.nodes.matmul.", b"absent_library."))
    assert "absent_library.MatMul" in refusal(capfd, "expand", "in.sdfg", "-o", "out.sdfg")


def test_a_property_that_would_be_dropped_is_named(saved, capfd):
    Path("in.sdfg").write_bytes(saved.replace(b'"label"', b'"alpXa":2,"label"'))
    assert "alpXa" in refusal(capfd, "expand", "in.sdfg", "-o", "out.sdfg")


@pytest.mark.parametrize(
    ("name", "key"), [("direct", "wave_tile"), ("fused_product", "steps"), ("fused_chain", "links")]
)
def test_damage_within_our_own_records(name, key, capfd):
    Path("in.sdfg").write_text((Path(__file__).parent / "saved_graphs" / f"{name}.sdfg").read_text().replace(key, "x"))
    assert "in.sdfg is damaged" in refusal(capfd, "expand", "in.sdfg", "-o", "out.sdfg")


def test_an_earlier_expansion_for_another_gpu_is_pointed_out(saved, capfd):
    for arch, is_other in (("sm_80", False), ("sm_80", False), ("sm_90", True)):
        assert main(["expand", "in.sdfg", "-o", "in.sdfg", "--arch", arch]) == 0
        assert ("already expanded for sm_80" in capfd.readouterr().out) == is_other


def test_expanding_needs_no_compiler(saved):
    command = [sys.executable, "-m", "sdfg_mma", "expand", "in.sdfg", "-o", "out.sdfg"]
    done = subprocess.run(command, env={"PYTHONPATH": ":".join(sys.path)}, capture_output=True, text=True, check=True)
    assert "_MatMult_" in done.stdout and not done.stderr and nodes_of(dace.SDFG.from_file("out.sdfg"))


def test_archs_lists_every_descriptor(capfd):
    assert main(["archs"]) == 0
    lines = {line.split()[0]: line for line in capfd.readouterr().out.splitlines()[1:]}
    assert list(lines) == [arch.name for arch in KNOWN_ARCHS]
    assert "H100" in lines["sm_90"] and "bfloat16" in lines["sm_80"] and "bfloat16" not in lines["sm_75"]


def doctor(capfd, status):
    assert main(["doctor"]) == status
    return {line.split()[0]: line.split(maxsplit=2)[1:] for line in capfd.readouterr().out.splitlines()}


def test_the_doctor_needs_no_gpu_and_tells_of_a_damaged_tuning_file(capfd, monkeypatch, tuning_file):
    monkeypatch.setitem(sys.modules, "cupy", None)
    tuning_file.write_text("{")
    found = doctor(capfd, 0)
    assert found["nvcc"][0] == found["cmake"][0] == "ok" and found["nvcc"][1].startswith(("12.", "13."))
    assert found["GPU"][0] == "optional" and "emulator" in found["GPU"][1] and "cuda13" in found["CuPy"][1]
    assert "damaged" in found["tuning"][1]


def test_the_doctor_lists_the_gpus(capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", PretendedCupy([80, 90]))
    assert doctor(capfd, 0)["GPU"] == ["ok", "gpu:0 is card 0, sm_80; gpu:1 is card 1, sm_90"]


def test_the_doctor_names_what_is_missing_old_or_broken(capfd, monkeypatch, tmp_path):
    for name, content in {
        "g++": "#!/bin/sh\necho 'g++ (Ubuntu 9.4.0-1ubuntu1~20.04.2) 9.4.0'",
        "cuobjdump": "",
    }.items():
        (tmp_path / name).write_text(content)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    found = doctor(capfd, 1)
    for name, remedy in {"nvcc": "cuda13", "g++": "9.4.0: install 10", "cuobjdump": "cannot be started"}.items():
        assert found[name][0] == "MISSING" and remedy in found[name][1]


def test_the_cache_is_filled_shown_and_cleared(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("SDFG_MMA_CACHE", str(cache := tmp_path / "cache"))
    product_graph(shapes=((16, 16),) * 3)[0].save("product.sdfg")
    assert main(["cache", "fill", "product.sdfg", "--arch", "sm_80", "--wave-tile-hint", "1", "1"]) == 0
    assert capfd.readouterr().out.startswith("product.sdfg: 2 kernels") and len(list(cache.rglob("*.cubin"))) == 2
    assert main(["cache"]) == main(["cache", "show"]) == 0
    assert capfd.readouterr().out.count(f"{cache}: {len(list(cache.rglob('*.*')))} entries") == 2
    for name in ("tuning.json", "builds/notes.txt"):
        (cache / name).touch()
    assert main(["cache", "clear"]) == 0 and "0 entries, 0.0 MiB of 4096.0 MiB" in capfd.readouterr().out
    assert {file.name for file in cache.rglob("*.*")} == {"tuning.json", "notes.txt"}


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("model.py", "model.py:NAME"),
        ("model.py:number", "no dace.program or SDFG called number"),
        ("absent.py:f", "cannot be imported"),
        ("absent.module:f", "cannot be imported"),
        ("absent.sdfg", "absent.sdfg"),
    ],
)
def test_filling_the_cache_with_what_is_no_program(source, complaint, capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text("number = 1")
    assert main(["cache", "fill", source]) == 1 and complaint in capfd.readouterr().err


def test_filling_a_cache_that_cannot_keep_the_program_fails(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("SDFG_MMA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SDFG_MMA_CACHE_LIMIT", "1K")
    (sdfg := dace.SDFG("empty")).add_state()
    sdfg.save("empty.sdfg")
    assert main(["cache", "fill", "empty.sdfg"]) == 1 and "cannot keep all" in capfd.readouterr().err
