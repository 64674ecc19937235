"""The manual's examples run, and its commands, limits and reference follow the code."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import npusim
from npusim.cli.app import build_app
from npusim.documents import parse_document
from npusim.spec import validate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Those with a title, such as "not run", need long work or a user's file."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def code_in(text):
    shell = re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.M | re.S)
    return "\n".join([*shell, *re.findall(r"`npusim [^`]*`", text)])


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


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_the_commands_and_files_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    commands = typer.main.get_command(build_app()).commands
    for name, arguments in re.findall(r"(?:^|`)npusim ([a-z]+)\b([^`#\n]*)", code_in(text), re.M):
        options = {option for each in commands[name].params for option in each.opts}
        assert set(re.findall(r"--[a-z-]+", arguments)) <= options, name
    modules = re.findall(r"python -m (benchmarks[\w.]*\w)", text)
    files = re.findall(r"\b(?:tests|notebooks|workloads)/[\w/.-]*\w", text)
    files += [module.replace(".", "/") + ".py" for module in modules]
    assert [file for file in files if not (ROOT / file).exists()] == []


def spellings(limit):
    exponent = str(len(str(limit)) - 1).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
    sizes = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "GiB": 2**30}
    yield f"{limit:,}"
    yield from (f"{limit // size} {unit}" for unit, size in sizes.items() if limit % size == 0)
    if str(limit).rstrip("0") == "1":
        yield f"10{exponent}"


def test_the_value_of_every_limit_stands_under_a_heading_of_limits():
    manual = "\n# ".join(page.read_text("utf-8") for page in PAGES)
    sections = " ".join(re.findall(r"^## Limits\n(.*?)(?=^#|\Z)", manual, re.M | re.S))
    stated = set(re.findall(r"\d(?:[\d,]*\d)?(?:[⁰¹²³⁴-⁹]+| [kMG]i?B)?", sections))
    literal = re.compile(r"^(MAX_\w+) = ([\d_* ]+)(?:#|$)", re.M)
    missing = [
        (file.name, name)
        for file in (ROOT / "npusim").rglob("*.py")
        for name, value in literal.findall(file.read_text("utf-8"))
        if stated.isdisjoint(spellings(eval(value)))
    ]
    assert missing == []


def test_the_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["reference"](), "run docs/make_reference.py"
