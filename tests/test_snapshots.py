"""The snapshots of our own expansions, and the pytest plugin as a user meets it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from small_expansions import EXPANSIONS

import sdfg_mma.testing.snapshots  # noqa: F401  (pytester would unload it after each run)

ROOT = Path(__file__).parents[1]
UPDATE = "--update-graph-snapshots"
HEADER = "# sdfg_mma graph snapshot, format 1\n"
PRELUDE = """
import dace
import pytest

def graph(size=4, temporaries=("x", "y")):
    sdfg = dace.SDFG("copies")
    sdfg.add_array("A", [size], dace.float32)
    state = sdfg.add_state()
    for name in temporaries:
        sdfg.add_transient(name, [ord(name[0])], dace.float32)
        state = sdfg.add_state_after(state)
        state.add_nedge(state.add_read("A"), state.add_write(name), dace.Memlet("A[0:2]"))
    return sdfg
"""


@pytest.mark.parametrize("name", EXPANSIONS)
def test_expansion(name, graph_snapshot):
    graph_snapshot(EXPANSIONS[name]())


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's tests, with the plugin named as if it were not installed."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a test file may change twice in one second
    pytester.makeini("[pytest]\naddopts = -p sdfg_mma_pytest")
    return pytester


def write_test(project, *calls):
    body = "".join(f"\n    graph_snapshot({call})" for call in calls)
    project.makepyfile(test_user=f"{PRELUDE}\ndef test_it(graph_snapshot):{body}")
    return project.path / "graph_snapshots" / "test_user" / "test_it.graph"


def failure(project, *arguments):
    result = project.runpytest(*arguments)
    result.assert_outcomes(failed=1)
    return result.stdout.str()


def test_a_snapshot_is_written_only_on_request_and_then_compared(project):
    file = write_test(project, "graph()")
    assert UPDATE in failure(project) and not file.parent.exists()
    project.runpytest(UPDATE).assert_outcomes(passed=1)
    assert (text := file.read_text()).startswith(HEADER) and list(file.parent.iterdir()) == [file]

    write_test(project, "graph(temporaries=['x_renamed', 'y_too'])")
    project.runpytest().assert_outcomes(passed=1)

    write_test(project, "graph(5)")
    shown = failure(project)
    assert "- argument A: float32[4]" in shown and "+ argument A: float32[5]" in shown and UPDATE in shown
    assert file.read_text() == text


def test_an_update_keeps_the_lines_that_still_hold(project):
    file = write_test(project, "graph()")
    project.runpytest(UPDATE)
    before = set(file.read_text().splitlines())
    write_test(project, "graph(temporaries='wxy')")
    project.runpytest(UPDATE).assert_outcomes(passed=1)
    assert before < set(file.read_text().splitlines())
    project.runpytest().assert_outcomes(passed=1)


def test_windows_line_ends_pass_and_are_left_alone(project):
    file = write_test(project, "graph()")
    project.runpytest(UPDATE)
    file.write_bytes(converted := file.read_bytes().replace(b"\n", b"\r\n"))
    project.runpytest(UPDATE).assert_outcomes(passed=1)
    assert file.read_bytes() == converted


def test_a_later_format_is_refused_and_kept(project):
    (file := write_test(project, "graph()")).parent.mkdir(parents=True)
    file.write_text(later := HEADER.replace("1", "2") + "anything\n")
    for arguments in ([], [UPDATE]):
        assert "upgrade sdfg_mma" in failure(project, *arguments) and file.read_text() == later


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", HEADER.encode(), HEADER.encode() + b"\n<<<<<<< $ $t\n"])
def test_a_damaged_snapshot_fails_until_it_is_updated(project, content):
    (file := write_test(project, "graph()")).parent.mkdir(parents=True)
    file.write_bytes(content)
    assert UPDATE in failure(project)
    project.runpytest(UPDATE)
    project.runpytest().assert_outcomes(passed=1)


def test_a_test_may_have_several_snapshots_but_not_two_of_one_name(project):
    file = write_test(project, "graph(2)", "graph(3), 'fused'", "graph(4)", "graph(5), name='../Up'")
    project.runpytest(UPDATE).assert_outcomes(passed=1)
    names = {"test_it.graph", "test_it.fused.graph", "test_it.2.graph", "test_it._Up~b33702c415.graph"}
    assert {one.name for one in file.parent.iterdir()} == names
    write_test(project, "graph(3), 'fused'", "graph(4), 'fused'")
    assert "a name of its own" in failure(project, UPDATE)


def test_odd_ids_and_classes_get_files_of_their_own_under_xdist_and_without_nvcc(project, monkeypatch):
    ids = ["a", "A", "a/b", "a_b", "a b", "../up", "a.2", "", "ü", "x" * 300, "x" * 301, "[::]"]
    tests = f"""
@pytest.mark.parametrize("size", range({len(ids)}), ids={ids!r})
def test_ids(graph_snapshot, size):
    graph_snapshot(graph(size + 2))
    graph_snapshot(graph(size + 50))

class TestOne:
    def test_it(self, graph_snapshot):
        graph_snapshot(graph(30))

class TestOther:
    def test_it(self, graph_snapshot):
        graph_snapshot(graph(31))

def test_a_product(graph_snapshot):
    import sdfg_mma
    from sdfg_mma.toolchain import find_tool

    with pytest.raises(sdfg_mma.MmaError, match="nvcc was not found"):
        find_tool("nvcc")
    layouts = [sdfg_mma.TensorLayout((32, 32))] * 3
    graph_snapshot(sdfg_mma.expand_mma_standalone("sm_80", None, *layouts, "float16", "float32"))
"""
    project.makepyfile(test_user=PRELUDE + tests)
    project.makeconftest("import sys\nsys.modules['nvidia'] = sys.modules['cupy'] = None")
    monkeypatch.setenv("PATH", str(project.path))
    for seed, arguments in enumerate([[UPDATE, "-n", "2"], []]):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        project.runpytest_subprocess(*arguments).assert_outcomes(passed=len(ids) + 3)
    files = list((project.path / "graph_snapshots" / "test_user").iterdir())
    assert len({file.name.lower() for file in files}) == 2 * len(ids) + 3
    assert not any("/" in file.read_text() for file in files)


def test_a_run_that_takes_no_snapshot_imports_nothing_of_ours_but_the_plugin(project):
    project.makepyfile("import sys\ndef test_it(): assert not {'dace', 'numpy', 'sdfg_mma'} & sys.modules.keys()")
    project.runpytest_subprocess("-W", "error", UPDATE).assert_outcomes(passed=1)


def test_the_module_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = sys.modules['_pytest'] = None; import sdfg_mma.testing.snapshots"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False)
    assert done.returncode == 0
