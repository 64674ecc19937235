"""A wheel holds all that the checkout does, and works away from it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from configparser import ConfigParser
from pathlib import Path

import pandas
import pytest

from npusim.base.versions import LIBRARIES

ROOT = Path(__file__).parents[1]
EXTRAS = ["torch", "transformers", "onnx", "ai_edge_litert", "dask", "optuna", "sklearn", "pymoo"]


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


def test_the_first_example_needs_no_extra_no_cache_and_no_write_to_the_install(installed, tmp_path):
    (tmp_path / "file").touch()  # nothing can be made under it, even by root
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}));"
        f"import npusim.cli.main as cli; assert cli.__file__.startswith({str(installed)!r});"
        "cli.main()"
    )
    command = [sys.executable, "-c", program, "run", "--json", "--out", "out"]
    environment = {**os.environ, "PYTHONPATH": str(installed), "NPUSIM_CACHE": "file/cache"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert json.loads(printed)["stp"] > 1.3
    assert "<svg" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert not list(installed.rglob("*.nbi"))


def test_every_library_that_can_change_a_result_is_part_of_its_identity():
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    extras = [each for name, each in setup["options.extras_require"].items() if name != "dev"]
    lines = "\n".join([setup["options"]["install_requires"], *extras])
    needed = set(re.findall(r"^[\w.-]+", lines, re.MULTILINE))
    # These fetch, carry, choose or show results, and compute none.
    plumbing = "cloudpickle dask filelock huggingface_hub loky matplotlib optuna platformdirs pooch"
    assert needed - set(LIBRARIES) == {*plumbing.split(), "rich", "typer"}


def test_python_started_in_a_clone_finds_the_presets():
    """It imports the clone's package, and not the one that pip installed from it."""
    program = (
        "import sys; sys.modules['npusim.workloads'] = None;"
        "from npusim.hardware.presets import preset_names; print(*preset_names())"
    )
    assert b"tpu-v4" in subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)


PLUG_INS = """
import npusim
from npusim.compiler.plan import Purpose

class First(npusim.Scheduler):
    kind: str = "first"

    def choose(self, snapshot):
        return snapshot.ready[0]

class Scan(npusim.Protection):
    kind: str = "scan"
    operations: int = 0

    def rewrite(self, plan, target, decoding):
        check = target.vector_step(self.operations, 0, Purpose.CHECK)
        return plan._replace(steps=(*plan.steps, check))
"""
STUDY = """
npu: {base: memory-centric, clock: 1 GHz, vector: {lanes: 1}}
streams: [{model: layer.csv, protections: [{kind: scan}]}]
scheduler: first
requests: 1
sweep: {streams.0.protections.0.operations: [1000, 3000]}
"""


def test_another_package_brings_a_scheduler_and_a_protection_to_a_sweep(tmp_path):
    metadata = tmp_path / "site" / "mine-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[npusim.schedulers]\nfirst = mine:First\n[npusim.protections]\nscan = mine:Scan\n"
    )
    (tmp_path / "site" / "mine.py").write_text(PLUG_INS)
    (tmp_path / "layer.csv").write_text("name,m,n,k\nonly,8,8,8\n")
    (tmp_path / "study.yaml").write_text(STUDY)
    command = [sys.executable, "-c", "from npusim.cli.main import main; main()", "sweep"]
    command += ["study.yaml", "--out", "out", "--jobs", "2", "--no-report"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    short, long = pandas.read_csv(tmp_path / "out" / "points.csv")["makespan_s"]
    assert long - short == pytest.approx(2e-6)
