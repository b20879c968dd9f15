import gc

import pytest

# The first has the name of its entry point, so it is registered once whether or not the package is installed.
pytest_plugins = ["sdfg_mma_pytest", "pytester"]

gc.set_threshold(50_000)  # graphs are millions of small objects, and few of them are garbage


@pytest.fixture(autouse=True)
def work_in_a_temporary_folder(tmp_path, monkeypatch):
    """DaCe drops builds and invalid graphs into the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """No test reads or writes the user's own."""
    monkeypatch.setenv("SDFG_MMA_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"
