import gc
import os
from pathlib import Path

import pytest

# The first has the name of its entry point, so it is registered once whether or not the package is installed.
pytest_plugins = ["sdfg_mma_pytest", "pytester"]

gc.set_threshold(50_000)  # graphs are millions of small objects, and few of them are garbage

# The tests' own, here and in the processes that they start.
CACHE = Path(os.environ.setdefault("SDFG_MMA_TEST_CACHE", str(Path(__file__).parents[1] / ".test-cache"))).absolute()
os.environ |= {"SDFG_MMA_CACHE": str(CACHE), "SDFG_MMA_CACHE_LIMIT": "4G", "TRITON_CACHE_DIR": str(CACHE / "triton")}


@pytest.fixture(autouse=True)
def work_in_a_temporary_folder(tmp_path, monkeypatch):
    """DaCe drops builds and invalid graphs into the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """No test reads or writes the user's own."""
    monkeypatch.setenv("SDFG_MMA_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"
