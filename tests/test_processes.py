"""What only a fresh process shows: imports, notices, the toolchain and the build cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.__main__ import PARTS
from sdfg_mma import MmaError, toolchain

TESTS = Path(__file__).parent
RUN_MM = """
import sdfg_mma
from cases import programs
run = sdfg_mma.compile(programs.mm, arch="sm_90")
programs.check_program(run, "mm", {"M": 9, "N": 16, "K": 24})
print(run.device, run.counters.kernels[0])
"""


def start(code, **environment):
    environment = (
        os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]), "CUDA_VISIBLE_DEVICES": ""} | environment
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes)


def finish(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output, errors


def test_importing_changes_nothing_for_other_programs():
    code = """
import copy, sys, dace, graphs_without_us
before = graphs_without_us.generated_code(), copy.deepcopy(dace.Config.get())
import sdfg_mma
assert (graphs_without_us.generated_code(), dace.Config.get()) == before
assert "cupy" not in sys.modules
"""
    finish(start(code))


def test_importing_leaves_the_slow_parts_for_their_first_use():
    code = "import sys, dace; before = set(sys.modules); import sdfg_mma; print(*sys.modules.keys() - before)"
    loaded = finish(start(code))[0].split()
    slow = {"cupy", "filelock", "pytest", "tqdm", "dace.codegen.targets", "dace.transformation.passes"}
    slow |= {f"sdfg_mma.{part}" for part in ("display", "emulator", "runtime", "testing")}
    assert "sdfg_mma.nodes" in loaded and not slow.intersection(loaded)


def test_the_emulator_announces_itself_once_and_works_beside_cupy():
    output, errors = finish(start("import cupy; cupy.cuda.is_available()" + RUN_MM * 2))
    assert output.count("emulator mma_warp_specialized") == 2
    assert errors.count("No GPU was found") == 1


def test_asking_for_a_gpu_that_is_not_there():
    process = start("from cases import programs; import sdfg_mma; sdfg_mma.compile(programs.mm, device='gpu')")
    assert "MmaError: No GPU was found" in process.communicate()[1]


def test_the_wheels_compiler_serves_concurrent_builds_and_a_damaged_one_is_redone(tmp_path):
    """PATH holds the system's programs less CUDA's, and the environment is not activated."""
    (tools := tmp_path / "bin").mkdir()
    for tool in Path("/usr/bin").iterdir():
        if tool.name not in ("nvcc", "ptxas", "cuobjdump", "nvdisasm"):
            (tools / tool.name).symlink_to(tool)
    environment = {"SDFG_MMA_CACHE": str(tmp_path / "cache"), "PATH": str(tools)}
    code = RUN_MM + "print(sdfg_mma.toolchain.find_tool('nvcc'))"
    for process in [start(code, **environment) for _ in range(2)]:
        assert str(tmp_path / "cache" / "toolkit-") in finish(process)[0]
    (library,) = (tmp_path / "cache" / "builds").glob("*/libprograms_mm.so")
    built = library.stat()
    finish(start(code, **environment))
    assert library.stat().st_mtime_ns == built.st_mtime_ns
    os.truncate(library, 1000)
    finish(start(code, **environment))
    assert library.stat().st_size == built.st_size


def test_an_nvcc_on_the_path_is_preferred(tmp_path, monkeypatch):
    (tmp_path / "nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.find_tool("nvcc") == tmp_path / "nvcc"


@pytest.mark.parametrize(("tool", "remedy"), [("nvcc", "cuda13"), ("cuobjdump", "cuda13"), ("g++", "C\\+\\+20")])
def test_a_missing_tool_names_what_to_install(tool, remedy, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    with pytest.raises(MmaError, match=f"was not found: .*{remedy}"):
        toolchain.find_tool(tool)


def test_the_gpu_check_rehearses_on_the_emulator(tmp_path):
    only = [
        "--only",
        "specialized",
        "pipelined",
        "mm",
        "bf16_RR",
        "fused_chain_f64",
        "512x512x512",
        "all",
        "--parts",
        *PARTS,
    ]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path, "--timeout", "900", *only]
    subprocess.run(command, cwd=TESTS.parent, check=True)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {result["part"] for result in results} == {"build", *PARTS}
    assert all(result["passed"] and result["card"] == "emulator" and result["commit"] for result in results)
    assert not any(key.endswith("_us") for result in results for key in result)


def test_the_gpu_check_fails_a_kernel_that_outlasts_its_time(tmp_path):
    only = ["--only", "direct", "--parts", "correctness", "--timeout", "0.1"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path, *only]
    assert subprocess.run(command, cwd=TESTS.parent, check=False).returncode == 1
    assert "timed out" in (tmp_path / "results.jsonl").read_text()
