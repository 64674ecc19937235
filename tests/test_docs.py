"""The manual's examples run, and its reference follows the schema."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import npusim
from npusim.documents import parse_document
from npusim.spec import validate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Those with a title, such as "not run", need long work or a user's file."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    ran = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "yaml")], ids=lambda p: p.stem)
def test_yaml_examples_are_valid(page):
    for block in blocks(page, "yaml"):
        data = parse_document(block).data
        assert data
        if "streams" in data:
            validate(npusim.Study, data)


def test_the_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["reference"](), "run docs/make_reference.py"
