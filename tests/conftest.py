import collections
import gc

import pytest

# The first has the name of its entry point, so it is registered once whether or not the package is installed.
pytest_plugins = ["sdfg_mma_pytest", "pytester"]

gc.set_threshold(50_000)  # graphs are millions of small objects, and few of them are garbage


def pytest_addoption(parser):
    parser.addoption("--whole-sweeps", action="store_true", help="run every case of the tests marked as sweeps")


def pytest_collection_modifyitems(config, items):
    """Each case of a sweep costs a build, and all of them together take two cores nearly two hours."""
    if config.getoption("--whole-sweeps"):
        return
    seen, left_out = collections.Counter(), []
    for item in items:
        if sweep := item.get_closest_marker("sweep"):
            left_out += [item] if seen[item.function] % sweep.kwargs["every"] else []
            seen[item.function] += 1
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)


@pytest.fixture(autouse=True)
def work_in_a_temporary_folder(tmp_path, monkeypatch):
    """DaCe drops builds and invalid graphs into the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """No test reads or writes the user's own."""
    monkeypatch.setenv("SDFG_MMA_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"
