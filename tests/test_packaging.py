"""A wheel holds all that the checkout does, and works away from it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXTRAS = ["torch", "transformers", "onnx", "dask", "optuna", "sklearn", "pymoo"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel built from the sdist, and unpacked."""
    folder = tmp_path_factory.mktemp("package")
    junk = shutil.ignore_patterns(".*", "__pycache__", "build", "site", "*.egg-info")
    shutil.copytree(ROOT, folder / "source", ignore=junk)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source"]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def files_under(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_wheel_leaves_nothing_out(installed):
    data = {"workloads" / path for path in files_under(ROOT / "workloads")}
    assert files_under(installed / "npusim") == files_under(ROOT / "npusim") | data


def test_the_first_example_runs_from_the_wheel_without_any_extra(installed, tmp_path):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}));"
        f"import npusim.cli.main as cli; assert cli.__file__.startswith({str(installed)!r});"
        "cli.main()"
    )
    command = [sys.executable, "-c", program, "run", "--json", "--out", "out"]
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert json.loads(printed)["stp"] > 1.3
    assert "<svg" in (tmp_path / "out" / "report.html").read_text("utf-8")
