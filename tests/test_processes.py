"""What only a fresh process shows: imports, notices, the toolchain and the build cache."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sdfg_mma import MmaError, toolchain

TESTS = Path(__file__).parent
RUN_MM = """
import sdfg_mma
from cases import programs
run = sdfg_mma.compile(programs.mm, arch="sm_90")
programs.check_program(run, "mm", {"M": 9, "N": 16, "K": 24})
print(run.device, run.counters.kernels[0])
"""
MODEL = """
import dace, numpy as np, sdfg_mma
M = dace.symbol("M")

@dace.program
def layer(A: dace.float16[M, 32], B: dace.float16[32, 48], C: dace.float32[M, 48], D: dace.float32[7]):
    C[:] = np.maximum(A @ B, 0)
    D += 1

def main():
    run = sdfg_mma.compile(layer, "sm_90", "emulator", symbols={"M": 40})
    run(np.ones((40, 32), "f2"), np.ones((32, 48), "f2"), c := np.zeros((40, 48), "f4"), d := np.zeros(7, "f4"))
    assert (c == 32).all() and (d == 1).all()
    print("right")

if __name__ == "__main__":
    main()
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


def path_without(names, folder):
    """The system's programs less some."""
    folder.mkdir()
    for tool in Path("/usr/bin").iterdir():
        if not re.fullmatch(names, tool.name):
            (folder / tool.name).symlink_to(tool)
    return str(folder)


def test_the_wheels_compiler_serves_concurrent_builds_and_damaged_ones_are_redone(tmp_path):
    """The environment is not activated. Each process orders its sets in another way, and must come to the same keys."""
    tools = path_without("nvcc|ptxas|cuobjdump|nvdisasm", tmp_path / "bin")
    environment = {"SDFG_MMA_CACHE": str(tmp_path / "my cache"), "PATH": tools}
    (tmp_path / "model.py").write_text(MODEL)
    code = "from model import *; main(); print(sdfg_mma.toolchain.find_tool('nvcc'))"
    for process in [start(code, PYTHONHASHSEED=seed, **environment) for seed in "12"]:
        assert "site-packages/nvidia" in finish(process)[0]
    files = sorted((tmp_path / "my cache" / "builds").iterdir())
    assert [file.suffix for file in files].count(".recipe") == 1
    built = [file.stat().st_ino for file in files]
    finish(start(code, PYTHONHASHSEED="3", **environment))
    assert [file.stat().st_ino for file in sorted(files[0].parent.iterdir())] == built
    for file in files:
        os.truncate(file, 1000)
    finish(start(code, PYTHONHASHSEED="4", **environment))
    assert sorted(files[0].parent.iterdir()) == files and all(file.stat().st_size > 1000 for file in files)


NO_COMPILER = """
import runpy, sys, types
def refuse(event, arguments):
    if event == "subprocess.Popen" or (event == "ctypes.dlopen" and "nvrtc" in str(arguments[0])):
        raise SystemExit(f"started {arguments}")
import dace, sdfg_mma
sys.addaudithook(refuse)
model = runpy.run_path("model.py", run_name="__main__")
from sdfg_mma.runtime.gpu_device import Gpu
build = sdfg_mma.compile(model["layer"], "sm_90", "emulator", symbols={"M": 40})._build
gpu = types.SimpleNamespace(_capability=90)
print(*(Gpu.image(gpu, build, build.code(slot))[1:4].decode() for slot in range(len(build.recipe.slots))))
"""


def test_a_cache_that_was_filled_ahead_serves_elsewhere_without_a_compiler(tmp_path, capfd):
    (tmp_path / "model.py").write_text(MODEL)
    fill = ["-m", "sdfg_mma", "cache", "fill", "model.py:layer", "--arch", "H100", "--symbol", "M=40"]
    subprocess.run([sys.executable, *fill], env=os.environ | {"SDFG_MMA_CACHE": "login"}, check=True)
    assert "model.py:layer: 3 kernels" in capfd.readouterr().out
    moved = (tmp_path / "login").rename(tmp_path / "compute node")
    before = sorted(moved.rglob("*"))
    for path in (*before, moved):
        path.chmod(0o555)
    tools = path_without(r"nvcc|ptxas|cmake|.*(cc|\+\+).*", tmp_path / "bin")
    output, _ = finish(start(NO_COMPILER, SDFG_MMA_CACHE=str(moved), PATH=tools))
    assert output.split() == ["right", "ELF", "ELF", "ELF"] and sorted(moved.rglob("*")) == before


def test_daces_own_build_takes_the_wheels_compiler_from_the_path(tmp_path):
    """A graph with global code goes through CMake."""
    (nvcc,) = toolchain._in_wheels("bin/nvcc")
    code = """
import dace, numpy, sdfg_mma
from cases.graphs import product_graph
sdfg = product_graph(shapes=((16, 16),) * 3)[0]
sdfg.append_global_code("// my own")
a, c = numpy.ones((16, 16), "f2"), numpy.zeros((16, 16), "f4")
run = sdfg_mma.compile(sdfg, "sm_80", "emulator")
run(a, a, c)
assert (c == 16).all() and run._build.recipe.host.needs_cmake
"""
    finish(start(code, PATH=f"{nvcc.parent}{os.pathsep}{os.environ['PATH']}"))


def test_an_nvcc_on_the_path_is_preferred(tmp_path, monkeypatch):
    (tmp_path / "nvcc").touch(0o755)
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho release 12.8")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.find_tool("nvcc") == tmp_path / "nvcc"


@pytest.mark.parametrize(("tool", "remedy"), [("nvcc", "cuda13"), ("cuobjdump", "cuda13"), ("g++", "C\\+\\+20")])
def test_a_missing_tool_names_what_to_install(tool, remedy, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    with pytest.raises(MmaError, match=f"was not found: .*{remedy}"):
        toolchain.find_tool(tool)
