"""The tutorial runs as it stands, and DaCe's viewer gets what it needs of an expanded graph."""

import json
import re
from collections import Counter
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from cases.configurations import CONFIGURATIONS
from cases.graphs import nodes_of

TUTORIAL = Path(__file__).parents[1] / "examples" / "tutorial.ipynb"
# Types that the viewer knows how to draw.
DRAWN = {"SDFGState", "LoopRegion", "ConditionalBlock", "ControlFlowRegion", "NestedSDFG"}
DRAWN |= {"AccessNode", "LibraryNode", "MapEntry", "MapExit", "Tasklet"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """DaCe looks for its viewer online first. With a proxy that has no host, it gives up without opening a socket."""
    monkeypatch.setenv("https_proxy", "http://")
    monkeypatch.setenv("no_proxy", "")


def test_the_tutorial_is_committed_without_outputs():
    nbformat.validate(notebook := nbformat.read(TUTORIAL, as_version=4))
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = NotebookClient(nbformat.read(TUTORIAL, as_version=4), startup_timeout=600).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error"]  # a failed display stops no cell
    assert any("equal to NumPy" in output.get("text", "") for output in outputs)
    for cell in cells:
        results = [output.data for output in cell.outputs if output.output_type == "execute_result"]
        wanted = "image/svg+xml" if "draw_" in cell.source else "text/html"
        assert "print(" in cell.source or wanted in results[0]


def elements_of(graph):
    """Checks on the way that every edge has both its ends."""
    children = [*graph.get("nodes", ()), *(branch for _, branch in graph.get("branches", ()))]
    numbers = {str(child["id"]) for child in graph.get("nodes", ())}
    assert all({str(edge["src"]), str(edge["dst"])} <= numbers for edge in graph.get("edges", ()))
    for child in children:
        yield child
        yield from elements_of(child["attributes"]["sdfg"] if child["type"] == "NestedSDFG" else child)


@pytest.mark.parametrize("name", ["direct", "vector_across", "pipelined_k8", "ping_pong"])
def test_a_bare_graph_gives_the_viewer_what_it_needs(name):
    sdfg = CONFIGURATIONS[name].expand()
    (literal,) = re.findall(r"var sdfg_\d+ = (\".*\");\n", sdfg._repr_html_())
    saved = json.loads(json.loads(literal), parse_constant=pytest.fail)  # JavaScript's parser knows no NaN
    elements = list(elements_of(saved))
    kinds = Counter(element["type"] for element in elements)
    assert kinds.keys() <= DRAWN and kinds["LibraryNode"] == len(nodes_of(sdfg))

    regions = [saved, *(element["attributes"].get("sdfg", element) for element in elements)]
    numbers = [region["cfg_list_id"] for region in regions if "cfg_list_id" in region]
    assert len(set(numbers)) == len(numbers) > 2  # the viewer finds regions by these
