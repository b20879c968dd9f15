"""How the source hangs together, and what it relies on in DaCe."""

import ast
import re
from pathlib import Path

import dace
import pytest
from dace.codegen.targets import cuda, framecode

import sdfg_mma
from cases.configurations import CONFIGURATIONS
from sdfg_mma.codegen import internals

PACKAGE = Path(sdfg_mma.__file__).parent
LAYERS = [
    "errors",
    "files",
    "cache",
    "tables",
    "toolchain",
    "arch",
    "product",
    "codegen",
    "nodes",
    "planning",
    "expansions",
    "fusion",
    "passes",
    "building",
    "runtime",
    "blas",
    "display",
    "testing",
    "graph_files",
    "program_files",
    "cli",
]
OUTSIDE_THE_LAYERS = {"__init__", "__main__", "emulator"}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (path[1] if len(path) > 1 else "the top" for path in paths if path[0] == "sdfg_mma")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    files = [*(PACKAGE / layer).glob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], *(["emulator"] if layer == "runtime" else [])}
    assert files and {part for file in files for part in imported_parts(file)} <= allowed


def test_every_part_has_its_place():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert parts == {*LAYERS, *OUTSIDE_THE_LAYERS}


def test_every_public_name_resolves():
    assert all(getattr(sdfg_mma, name).__name__.endswith(name) for name in sdfg_mma.__all__)
    assert set(sdfg_mma.__all__) <= set(dir(sdfg_mma)) and not hasattr(sdfg_mma, "absent")


def test_the_private_names_of_dace_that_we_use_still_mean_the_same():
    with dace.config.set_temporary("compiler", "cuda", "backend", value="cuda"):
        codes = {code.title: code.clean_code for code in CONFIGURATIONS["pipelined"].expand().generate_code()}
    kernel, host = codes["kernels0"], codes["Frame"]
    assert internals.DYNAMIC_SHARED_MEMORY == cuda._DYNAMIC_SHARED_MEMORY_SYMBOL
    assert kernel.count(internals.DYNAMIC_SHARED_MEMORY) > 1
    assert f", {CONFIGURATIONS['pipelined'].tiling.shared_bytes}, __stream" in kernel
    assert re.search(r"launch_\w+\(__state->gpu_context->streams\[0\]", host)
    assert callable(cuda.CUDACodeGen.generate_kernel_scope) and callable(cuda.CUDACodeGen.get_kernel_dimensions)
    assert isinstance(framecode.DaCeCodeGenerator(dace.SDFG("empty")).where_allocated, dict)
