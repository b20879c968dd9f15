"""The manual's code and the examples run as they stand."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
CODE = {name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, code in sorted(CODE.items()) if code])
def test_the_code_of_a_page_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(CODE[page])
    assert subprocess.run([sys.executable, script], check=False).returncode == 0


def test_the_table_of_types_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "types_table.py")["updated_page"]() == PAGES["numerics.md"]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES[Path(target).name or page.name], re.MULTILINE) if anchor else [""]
        assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
