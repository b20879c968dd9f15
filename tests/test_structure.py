"""How the source hangs together, and what it relies on in DaCe."""

import ast
import inspect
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
    "graph",
    "product",
    "codegen",
    "nodes",
    "planning",
    "expansions",
    "fusion",
    "passes",
    "frontend",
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
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], *(["emulator"] if layer == "runtime" else [])}
    assert files and {part for file in files for part in imported_parts(file)} <= allowed


KERNEL_LAYERS = ["builder", "tasklets", "schedulers", "pipelines", "accumulators", "epilogue", "kernels", "host"]


def imported_modules(folder):
    texts = [file.read_text() for file in (PACKAGE / folder).rglob("*.py")]
    return {name for text in texts for name in re.findall(r"^ *from sdfg_mma\.([\w.]+) import", text, re.M)}


@pytest.mark.parametrize("layer", KERNEL_LAYERS)
def test_a_kernels_parts_import_one_way(layer):
    parts = {name.split(".")[1] for name in imported_modules(f"expansions/{layer}") if name.startswith("expansions.")}
    assert parts and parts <= set(KERNEL_LAYERS[: KERNEL_LAYERS.index(layer) + 1])
    assert {path.parent.name for path in (PACKAGE / "expansions").glob("*/__init__.py")} == set(KERNEL_LAYERS)


def test_the_builder_knows_no_product():
    imported = imported_modules("expansions/builder")
    assert {name for name in imported if name.startswith(("product.", "planning."))} == {
        "product.forms",
        "product.matrix",
    }


def test_the_tests_import_the_benchmarks_and_both_the_cases_but_never_the_reverse():
    root = PACKAGE.parent
    tests = {file.stem for file in (root / "tests").rglob("*.py")} | {"tests"}
    for folder, above in (("benchmarks", tests), ("cases", tests | {"benchmarks"})):
        texts = [file.read_text() for file in (root / folder).rglob("*.py")]
        assert not {name for text in texts for name in re.findall(r"^ *(?:from|import) (\w+)", text, re.M)} & above
        assert texts and not any("sys.path" in text for text in texts)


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
    assert list(inspect.signature(cuda.CUDACodeGen.generate_kernel_scope).parameters) == [
        *("self", "sdfg", "cfg", "dfg_scope", "state_id", "kernel_map", "kernel_name", "grid_dims", "block_dims"),
        *("has_tbmap", "has_dtbmap", "kernel_params", "function_stream", "kernel_stream"),
    ]
    assert list(inspect.signature(cuda.CUDACodeGen.get_kernel_dimensions).parameters) == ["self", "dfg_scope"]
    assert "cudaGetDevice(&__dace_device)" in internals.on_current_gpu(codes["CUDA"])
    assert isinstance(framecode.DaCeCodeGenerator(dace.SDFG("empty")).where_allocated, dict)
