"""Graphs and snapshots that an earlier version has saved must load whole, and run."""

import json
import re
import warnings
from pathlib import Path

import dace
import numpy as np
import pytest
from counting import executed, launched, loop_that_ran, our_kernels
from like_numpy import normal

import sdfg_mma
from cases.fused_programs import FUSED, check_fused
from cases.graphs import snapshot
from cases.grouped import check_offsets
from cases.oracle import array_for
from sdfg_mma.testing.snapshots import check_snapshot

FOLDER = Path(__file__).parent / "saved_graphs"
SIZES = {"M": 37}


def product(A, B, Y):
    return A @ B


def symv(A0, B0, C0):
    return (np.tril(A0) + np.tril(A0, -1).T) @ B0


# The kernel that must run, the argument that it writes, and what that becomes.
SAVED = {
    "direct": ("direct", "Y", product),
    "vector": ("vector", "Y", product),
    "symmetric": ("symmetric", "C0", symv),
    "pipelined": ("pipelined", "Y", product),
    "warp_specialized": ("warp_specialized", "Y", product),
    "cluster_split_k": ("warp_specialized", "Y", product),
    "chain": ("chain", "Y", lambda S, Q, F, Y: Y + S @ Q @ F),
    "epilogue": ("direct", "Y", lambda A, B, bias, Y: np.maximum(A @ B + bias, 0)),
    "reduction": ("reduction", "Y", lambda X, Y: (X - X.max(axis=1)[:, None]).T * 2),
    "prologue": ("pipelined", "Y", lambda X, W, scale, Y: X @ (W * scale[:, None]).T),
    "strips": ("direct", "Y", lambda A, B, Y: (A @ B).max(axis=1)),
    "gathering": ("pipelined", "Y", lambda A, B, Y: np.einsum("imae,mbej->ijab", A, B)),
}
# These hold the fused nodes, and the parts of the snapshot format that no expansion has.
UNEXPANDED = ["fused_product", "fused_scales", "fused_chain", "fused_groups", "fused_maps", "state_machine", "everyday"]
UNEXPANDED += ["fused_relations", "fused_attention", "attention", "residues"]


def load(file):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # all that DaCe says when it drops a node or a property
        return dace.SDFG.from_file(str(file))


def lost(stored, kept, path=""):
    """Where the stored JSON has something that a second saving has not."""
    if isinstance(stored, dict) and isinstance(kept, dict):
        return [place for key in stored for place in lost(stored[key], kept.get(key), f"{path}/{key}")]
    if isinstance(stored, list) and isinstance(kept, list) and len(stored) == len(kept):
        return [place for i, pair in enumerate(zip(stored, kept, strict=True)) for place in lost(*pair, f"{path}/{i}")]
    return [path] if (stored is not None and kept is None) or isinstance(stored, list | dict) else []


def test_every_file_is_tested_and_names_no_path():
    assert {file.stem for file in FOLDER.glob("*.sdfg")} == {*SAVED, *UNEXPANDED}
    for file in FOLDER.glob("*.sdfg"):
        assert not re.search(r'"/\w|\.py\b', file.read_text()), file.name


@pytest.mark.parametrize("name", [*SAVED, *UNEXPANDED])
def test_a_saved_graph_loads_whole_and_matches_its_saved_snapshot(name):
    sdfg = load(file := FOLDER / f"{name}.sdfg")
    check_snapshot(sdfg, file.with_suffix(".graph"))
    assert lost(json.loads(file.read_text()), snapshot(sdfg)) == []


@pytest.mark.parametrize(("old", "new"), [("nodes.FragmentMma", "nodes.Gone"), ('"clip_rows"', '"gone"')])
def test_a_node_or_property_that_no_longer_exists_would_be_noticed(old, new, tmp_path):
    (file := tmp_path / "older.sdfg").write_text((FOLDER / "direct.sdfg").read_text().replace(old, new))
    with pytest.raises(UserWarning):
        load(file)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_graph_runs(name):
    kernel, result, oracle = SAVED[name]
    sdfg, rng = load(FOLDER / f"{name}.sdfg"), np.random.default_rng(0)
    arguments = {key: array_for(desc, SIZES, rng) for key, desc in sdfg.arrays.items() if not desc.transient}
    expected = oracle(**{key: array.astype(np.float64) for key, array in arguments.items()})
    run = sdfg_mma.compile(sdfg, device="emulator")
    run(**arguments)
    np.testing.assert_array_equal(arguments[result], expected)
    if kernel == "chain":
        assert our_kernels(run) == ["chain"] and executed(run, "mma.sync")
    elif kernel == "reduction":
        assert launched(run) == ["reduction", "map"]
    else:
        assert loop_that_ran(run) == kernel and kernel in our_kernels(run)


def test_the_saved_fused_product_expands_and_runs():
    run = sdfg_mma.compile(load(FOLDER / "fused_product.sdfg"), "sm_90", "emulator")
    check_fused(run, FUSED["layer"], {"M": 37, "N": 40, "K": 24})
    assert our_kernels(run) == ["warp_specialized"] and run.counters.launches == 1


def test_the_saved_product_with_scales_keeps_their_range():
    run = sdfg_mma.compile(load(FOLDER / "fused_scales.sdfg"), "sm_80", "emulator")
    assert (run(A=np.full((8, 8), 2.0**600), s=2.0**-600) == 8).all() and run.counters.launches == 1


def test_the_saved_fused_chain_expands_and_runs():
    run = sdfg_mma.compile(load(FOLDER / "fused_chain.sdfg"), "sm_90", "emulator")
    check_fused(run, FUSED["picked"], {"E": 5, "P": 3})
    assert our_kernels(run) == ["chain"] and run.counters.launches == 1


@pytest.mark.parametrize("name", ["fused_attention", "attention"])
def test_a_saved_attention_runs(name):
    run, (q, k, v) = (
        sdfg_mma.compile(load(FOLDER / f"{name}.sdfg"), "sm_90", "emulator"),
        normal(*[(64, 32)] * 3, dtype=np.float16),
    )
    run(Q=q, K=k, V=v, Out=(found := np.empty_like(q)))
    weights = np.exp(q.astype(float) @ k.T / 4)
    np.testing.assert_allclose(found, weights / weights.sum(axis=1, keepdims=True) @ v, atol=2e-3)
    assert launched(run) == ["attention_warp_specialized"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_simplified", [False, True])
def test_the_saved_loop_over_residues_converts_its_matrix_once_in_each_call(is_simplified):
    sdfg = load(FOLDER / "residues.sdfg")
    if is_simplified:
        sdfg.simplify()
    run = sdfg_mma.compile(sdfg, device="emulator")
    for value in (1, 2):
        run(A=np.full((8, 8), value, np.float32), X=(x := np.ones((8, 8), np.float32)))
        assert (x == (8 * value) ** 3).all() and launched(run).count("residue_split") == 4


def test_the_saved_grouped_product_expands_and_runs():
    run = sdfg_mma.compile(load(FOLDER / "fused_groups.sdfg"), "sm_90", "emulator")
    check_offsets(run, [3, 10, 10, 90], 100, 32, 40)
    assert our_kernels(run) == ["warp_specialized"] and run.counters.launches == 1


def test_the_saved_maps_prologue_and_strips_expand_and_run():
    run, rng = sdfg_mma.compile(load(FOLDER / "fused_maps.sdfg"), "sm_90", "emulator"), np.random.default_rng(0)
    x, w, y = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((9, 24), (24, 32), 24))
    picks = rng.integers(0, 9, 24, np.int32)
    run(X=x, picks=picks, W=w, Y=y)
    np.testing.assert_array_equal(y, np.sum((x[picks] + 1) @ w, axis=1) * 2)
    assert launched(run) == ["direct", "reduction"]


def test_the_saved_nest_triangle_and_sum_expand_and_run():
    run, rng = sdfg_mma.compile(load(FOLDER / "fused_relations.sdfg"), "sm_90", "emulator"), np.random.default_rng(0)
    (v, r), (a, b, c, y) = rng.integers(-2, 3, (2, 4, 4, 4)) * 1.0, rng.integers(-2, 3, (4, 16, 16)) * 1.0
    expected = r + v[[1, 2, 3, 0]] @ v, c + np.tril(a @ b.T), a @ b - b @ a
    run(near=np.array([[1, -1], [-1, 2], [3, -1], [-1, 0]], np.int32), V=v, A=a, B=b, R=r, C=c, Y=y)
    assert all(map(np.array_equal, (r, c, y), expected))
    assert sorted(launched(run)) == ["chain", "warp_specialized", "warp_specialized"]
