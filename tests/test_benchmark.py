"""The parts of the benchmark that need no GPU. Every time here is made up."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_check import page, timing, triton_product
from benchmarks.gpu_check.targets import VARIANTS
from sdfg_mma import get_arch
from sdfg_mma.planning.ranking import rank
from sdfg_mma.planning.tilings import Constraints

MANUAL = Path(__file__).parents[1] / "docs" / "performance.md"


def result(group, shape, ours, theirs):
    figures = timing.figures(shape, {"ours": [ours, ours, 1.1 * ours], "cublas": [theirs] * 3})
    return {"card": "no card", "commit": "none", "name": "bf16_RR", "group": group} | figures


def test_figures_are_medians_with_their_spread():
    found = timing.figures(
        (1000,) * 3, {"ours": [2e-5, 1e-5, 9e-5], "cublas": [3e-5] * 3, "triton": [1e-5] * 3, "copy": [2e-5]}
    )
    expected = {"ours_us": 20, "ours_tflops": 100, "speed_over_cublas": 1.5, "speed_over_triton": 0.5, "spread": 4}
    assert found.items() >= (expected | {"bandwidth_over_copy": 0.5}).items()


def test_the_page_shows_losses_and_missed_targets(tmp_path):
    results = [
        result("large", (2048,) * 3, 1e-3, 9e-4),
        result("large", (4096,) * 3, 1e-3, 1.6e-3),
        result("odd", (4095,) * 3, 1e-3, 3e-3),
    ]
    page.write_page(results, MANUAL, tmp_path)
    page.write_page(results, tmp_path / "performance.md", tmp_path)
    text = (tmp_path / "performance.md").read_text()
    assert text.count("| large | 2 | 1.200 | 0.900 | 1.03, none under 0.95 | **no** |") == 1
    assert "| odd | 1 | 3.000 | 3.000 | 2.0 | yes |" in text and "| 2048 x 2048 x 2048 | bf16_RR | 1000.0 |" in text
    assert text.endswith(MANUAL.read_text().partition("<!-- end of results -->")[2])
    labels = [element.text for element in ElementTree.parse(tmp_path / "performance.svg").iter()]
    assert {"0.90", "1.60", "3.00"} <= set(labels)


def test_whole_programs_have_a_table_of_their_own_and_may_lack_a_contender(tmp_path):
    figures = timing.ratios({"ours": [1e-3], "cupy": [2e-3]}) | {
        "speed_over_best": 2.0,
        "left_out": "dace: WrongResult",
    }
    own = {"card": "no card", "commit": "none", "name": "program_cg", "group": "whole programs", "sizes": "N=8"}
    page.write_page([own | figures], MANUAL, tmp_path)
    text = (tmp_path / "performance.md").read_text()
    assert "| whole programs | 1 | 2.000 | 2.000 | 1.5 of CuPy | yes |" in text and "1.5 of stock DaCe" not in text
    assert "| program_cg | N=8 | 1000.0 | 2.0 |  |  |  | 0.0 | dace: WrongResult |" in text


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_is_a_product_that_we_can_tile(name):
    variant = VARIANTS[name]
    product = variant.problem(variant.groups[0].shapes[0]).product
    best = rank(get_arch(variant.arch or 90), product, Constraints(precision=variant.precision)).tilings[0]
    assert best.instruction.tensor_cores != bool(variant.constant)


def test_the_triton_product_compiles_to_tensor_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names, (rows, columns, warps, stages) = triton_product.product.arg_names, triton_product.TILES[-1]
    signature = {
        name: "*bf16" if name in "ABY" else "constexpr" if len(name) > 3 and name.isupper() else "i32" for name in names
    }
    source = triton.compiler.ASTSource(triton_product.product, signature, {"ROWS": rows, "COLUMNS": columns})
    assert (
        "wgmma"
        in triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps, "num_stages": stages}).asm["ptx"]
    )
