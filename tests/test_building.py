"""What a compile builds, what it finds built, and by which way."""

import copy
import os
import shutil

import dace
import numpy as np
import pytest
from compilers import Started
from counting import our_kernels
from dace.libraries.blas.nodes.matmul import MatMul

import sdfg_mma
from cases.configurations import CONFIGURATIONS
from cases.fused_programs import swiglu
from cases.graphs import GPU, K, M, N, nodes_of, product_graph
from cases.oracle import arguments_for, check_call, plain_function
from sdfg_mma import MmaError, MmaTiling, get_arch
from sdfg_mma.building import fingerprint as fingerprints
from sdfg_mma.building import nvrtc
from sdfg_mma.building.fingerprint import fingerprint
from sdfg_mma.building.frozen import FrozenGraph
from sdfg_mma.nodes import FragmentFill

DIRECT = {"tiling": MmaTiling(instruction=get_arch("sm_80").instruction("float16"))}
ONES = np.ones((16, 16), np.float16)


def small_graph():
    return product_graph(shapes=((16, 16),) * 3)[0]


def compiled(source, **options):
    return sdfg_mma.compile(source, "sm_80", "emulator", **options)


def result_of(run):
    run(ONES, ONES, c := np.zeros((16, 16), np.float32))
    (value,) = np.unique(c)
    return value


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    """Holds what `small_graph` needs, and no more."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDFG_MMA_CACHE", str(folder := tmp_path_factory.mktemp("warm")))
        assert result_of(compiled(small_graph(), **DIRECT)) == 16
    return folder


@pytest.fixture
def started(warm_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("SDFG_MMA_CACHE", str(shutil.copytree(warm_cache, tmp_path / "a cache")))
    return Started(monkeypatch)


def test_an_equal_graph_is_not_even_expanded(started):
    run = compiled(small_graph(), **DIRECT)
    assert result_of(run) == 16 and our_kernels(run) == ["direct"] and started.take() == {}
    assert run.report[0].tiling == DIRECT["tiling"] and nodes_of(run.sdfg, FragmentFill)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_nothing_of_ours_keeps_a_graph_from_being_cached(name):
    assert fingerprint(CONFIGURATIONS[name].tiling, get_arch(CONFIGURATIONS[name].arch))


def test_an_edit_to_our_python_that_changes_no_code_starts_no_compiler(started, monkeypatch):
    monkeypatch.setattr(fingerprints, "_source_digest", lambda: "edited")
    assert result_of(compiled(small_graph(), **DIRECT)) == 16
    assert started.take() == {"expand": 1, "lower": 1}


def test_a_kernel_is_built_once_for_all_products_and_programs(started):
    @dace.program
    def twice(X: dace.float16[16, 16], W: dace.float16[16, 16], U: dace.float32[16, 16], V: dace.float32[16, 16]):
        U[:] = X @ W
        V[:] = W @ X

    run = compiled(twice, **DIRECT)
    check_call(run, plain_function(twice, {}), arguments_for(twice, {}))
    assert started.take() == {"expand": 1, "g++": 1}
    assert run.counters.kernels == [kernel.name for kernel in compiled(small_graph(), **DIRECT).kernels] * 2


def test_a_kernel_is_built_at_its_first_launch_and_only_to_ptx(started):
    run = compiled(product_graph()[0])
    assert started.take() == {"expand": 1, "g++": 1}
    for expected in ({"lower": 1, "nvrtc": 1}, {}):
        assert result_of(run) == 16 and our_kernels(run) == ["pipelined"] and started.take() == expected


def test_without_laziness_no_call_builds_anything(started):
    run = compiled(product_graph(shapes=((64, 64),) * 3)[0], lazy=False)
    assert started.take() == {"expand": 1, "g++": 1, "lower": 2, "nvrtc": 2}
    for skew, kernel in ((0, "pipelined"), (1, "direct")):
        a, c = np.ones(64 * 64 + 1, np.float16)[skew:][: 64 * 64].reshape(64, 64), np.zeros((64, 64), np.float32)
        run(a, a, c)
        assert (c == 64).all() and our_kernels(run) == [kernel] and started.take() == {}


def test_swiglu_is_right_in_two_launches():
    run, sizes = sdfg_mma.compile(swiglu, "sm_90", "emulator"), {"S": 40, "D": 32, "F": 48}
    check_call(run, plain_function(swiglu, sizes), arguments_for(swiglu, sizes, scale=1 / 8), 2**-9)
    assert our_kernels(run) == ["warp_specialized"] * 2


def test_every_damaged_entry_is_rebuilt(started):
    kinds = set()
    for file in list((sdfg_mma.cache.cache_dir() / "builds").iterdir()):
        kinds.add(file.suffix)
        os.truncate(file, file.stat().st_size // 2)
    assert kinds >= {".recipe", ".kernel", ".ptx", ".o", ".so"}
    assert result_of(compiled(small_graph(), **DIRECT)) == 16
    assert started.take() == {"expand": 1, "lower": 1, "nvrtc": 1, "g++": 2}
    assert result_of(compiled(small_graph(), **DIRECT)) == 16 and started.take() == {}


def test_a_cache_too_small_for_one_program_still_serves(started, monkeypatch):
    monkeypatch.setenv("SDFG_MMA_CACHE_LIMIT", "1K")
    (sdfg := small_graph()).name = "another"
    assert result_of(compiled(sdfg, **DIRECT)) == 16 and sdfg_mma.cache.Cache().size() <= 1024


def test_without_nvrtc_nvcc_builds_the_kernel(started, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", lambda release: None)
    for file in (sdfg_mma.cache.cache_dir() / "builds").glob("*.ptx"):
        file.unlink()
    assert result_of(compiled(small_graph(), **DIRECT)) == 16 and started.take()["nvcc"] == 1


def test_a_kernel_that_cannot_be_built_at_its_launch_raises_and_can_be_tried_again(started, monkeypatch):
    for file in (sdfg_mma.cache.cache_dir() / "builds").glob("*.ptx"):
        file.unlink()
    run = compiled(small_graph(), **DIRECT)

    def missing(name):
        raise sdfg_mma.errors.MissingTool(f"{name} was not found.")

    with monkeypatch.context() as patch, pytest.raises(MmaError, match=r"nvcc was not found.*cache fill"):
        patch.setattr(sdfg_mma.toolchain, "find_tool", missing)
        result_of(run)
    assert result_of(run) == 16


def test_an_error_in_a_users_tasklet_is_raised_by_compile():
    @dace.program
    def broken(A: dace.float16[16, 16], C: dace.float32[16, 16]):
        T = A @ A
        for i, j in dace.map[0:16, 0:16]:
            with dace.tasklet(dace.Language.CPP):
                x << T[i, j]  # noqa: F821
                y >> C[i, j]  # noqa: F821
                "y = no_such_function(x);"

    with pytest.raises(MmaError, match=r"(?s)could not build.*no_such_function"):
        compiled(broken, **DIRECT)


def test_changing_the_graph_of_a_compiled_program_changes_only_what_is_compiled_from_it():
    run = compiled(small_graph(), **DIRECT)
    (fill,) = nodes_of(run.sdfg, FragmentFill)
    fill.value = 5
    assert (result_of(run), result_of(compiled(run.sdfg))) == (16, 21)


# ---- graphs that differ


def first_rows(rows):
    """C[:h] = A[:h] @ B, with h assigned on an edge."""
    sdfg = dace.SDFG("first_rows")
    for name in "nh":
        sdfg.add_symbol(name, dace.int32)
    for name in "ABC":
        sdfg.add_array(name, [8, 8], dace.float16)
    state, node = sdfg.add_state_after(sdfg.add_state(), assignments={"h": rows}), MatMul("mm")
    state.add_edge(state.add_read("A"), None, node, "_a", dace.Memlet("A[0:h, 0:8]"))
    state.add_edge(state.add_read("B"), None, node, "_b", dace.Memlet("B[0:8, 0:8]"))
    state.add_edge(node, "_c", state.add_write("C"), None, dace.Memlet("C[0:h, 0:8]"))
    return sdfg


def test_graphs_that_dace_would_save_alike_do_not_share_a_build():
    for rows, written in (("n / 2 * 2", 4), ("n", 5)):
        a, c = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
        compiled(first_rows(rows), **DIRECT)(A=a, B=a, C=c, n=5)
        assert c.any(axis=1).sum() == written


def edge_of(sdfg):
    return next(edge for edge, _ in sdfg.all_edges_recursive() if getattr(edge.data, "data", None) == "C")


CHANGES = {
    "a symbol's type": lambda sdfg: sdfg.symbols.update(M=dace.int64),
    "a stride": lambda sdfg: setattr(sdfg.arrays["A"], "strides", (K + 1, 1)),
    "a type": lambda sdfg: setattr(sdfg.arrays["A"], "dtype", dace.bfloat16),
    "a storage": lambda sdfg: setattr(sdfg.arrays["A"], "storage", dace.StorageType.Default),
    "a range": lambda sdfg: setattr(edge_of(sdfg).data, "subset", dace.subsets.Range([(1, M - 1, 1), (0, N - 1, 1)])),
    "a conflict": lambda sdfg: setattr(edge_of(sdfg).data, "wcr", "lambda a, b: a + b"),
    "a property": lambda sdfg: setattr(nodes_of(sdfg, MatMul)[0], "alpha", 1 + 2**-50),
    "an implementation": lambda sdfg: setattr(nodes_of(sdfg, MatMul)[0], "implementation", "specialize"),
    "a constant": lambda sdfg: sdfg.add_constant("table", np.arange(5000)),
    "one value of it": lambda sdfg: sdfg.add_constant("table", np.arange(5000) + (np.arange(5000) == 2500)),
    "the arguments' order": lambda sdfg: setattr(sdfg, "arg_names", list("BAC")),
    "global code": lambda sdfg: sdfg.append_global_code("int unused;"),
    "a state": lambda sdfg: sdfg.add_state_after(sdfg.start_block),
    "a condition": lambda sdfg: sdfg.add_state_after(sdfg.start_block, condition="M > 1"),
}


def test_each_change_gives_another_fingerprint_and_copying_gives_none():
    found = {"nothing": fingerprint(product_graph()[0])}
    for name, change in CHANGES.items():
        change(sdfg := product_graph()[0])
        found[name] = fingerprint(sdfg)
        assert found[name] == fingerprint(copy.deepcopy(sdfg)) == fingerprint(FrozenGraph(sdfg).thaw()), name
    with dace.config.set_temporary("compiler", "cuda", "default_block_size", value="64,1,1"):
        found["a setting"] = fingerprint(product_graph()[0])
    assert len(set(found.values()) - {None}) == len(found)


def test_a_frozen_graph_keeps_its_symbols_types():
    sdfg, node = product_graph()
    node.alpha = dace.symbol("scale", dace.float32) / 2
    (scale,) = nodes_of(FrozenGraph(sdfg).thaw(), MatMul)[0].alpha.free_symbols
    assert scale.dtype == dace.float32 and not scale.is_integer


def test_a_users_own_node_is_expanded_in_every_compile():
    values = [1, 2]

    @dace.library.expansion
    class Expand(dace.transformation.ExpandTransformation):
        environments = ()

        @staticmethod
        def expansion(node, state, sdfg):
            return dace.nodes.Tasklet("set", {}, {"out"}, f"out = {values.pop(0)}")

    @dace.library.node
    class Set(dace.nodes.LibraryNode):
        implementations, default_implementation = {"own": Expand}, "own"

    for expected in (1, 2):
        sdfg = dace.SDFG("own_node")
        sdfg.add_array("r", [1], dace.int32)
        state = sdfg.add_state()
        state.add_edge(Set("set", outputs={"out"}), "out", state.add_write("r"), None, dace.Memlet("r[0]"))
        compiled(sdfg)(r=(r := np.zeros(1, np.int32)))
        assert r == expected


def test_a_change_in_a_users_header_is_seen(tmp_path):
    """Global code takes DaCe's own build, through CMake, with our kernel as a module beside it."""
    for value in (16, 7):
        (tmp_path / "inner.h").write_text(f"#define ROWS {value}\n")
        (tmp_path / "outer.h").write_text('#include "inner.h"\n')
        sdfg = small_graph()
        sdfg.add_array("r", [1], dace.int32, GPU)
        sdfg.append_global_code(f'#include "{tmp_path / "outer.h"}"\n')
        sdfg.append_init_code('printf("%s", ""); static_assert(ROWS == 16, "the header has changed");')
        if value == 16:
            run = compiled(sdfg, **DIRECT)
            run(A=ONES, B=ONES, C=(c := np.zeros((16, 16), np.float32)), r=np.zeros(1, np.int32))
            assert (c == 16).all() and our_kernels(run) == ["direct"]
        else:
            with pytest.raises(MmaError, match="the header has changed"):
                compiled(sdfg, **DIRECT)


@pytest.mark.parametrize(("rows", "written"), [("(n + 1) / 2", 3), ("n / 2 * 2", 4)])
def test_a_division_on_an_edge_keeps_its_meaning_when_the_graph_is_saved(rows, written):
    sdfg_mma.optimize(optimized := first_rows(rows), "sm_80", **DIRECT)
    for sdfg in (optimized, *[first_rows(rows)] * (written == 3)):  # of the other, DaCe's own file keeps no trace
        a, c = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
        compiled(dace.SDFG.from_json(sdfg.to_json()), **DIRECT)(A=a, B=a, C=c, n=5)
        assert c.any(axis=1).sum() == written
