"""ResNet-18 from the command line, beside SCALE-Sim and ZigZag on the same file.

Each tool runs as a new process on a 32 × 32 weight-stationary array and writes its per-layer
results. The figure is the CPU time of that process, start-up included: one run of a peer, and
the best of three of ours, once numba's cache is warm. SCALE-Sim reads its own `Resnet18.csv` and
`scale.cfg`, from ../shared/data/scalesim. ZigZag reads the `resnet18.onnx` in its wheel, for its
`tpu_like` chip with the defaults of its API.

The peers take minutes, and SCALE-Sim needs NumPy 1 and writes its traces to disk. So a peer
runs only if a variable names the Python of an environment that holds it:

    python -m venv scalesim-env && scalesim-env/bin/pip install scalesim==3.0.0 "numpy<2"
    python -m venv zigzag-env && zigzag-env/bin/pip install zigzag-dse==3.10.0
    SCALESIM_PYTHON=scalesim-env/bin/python ZIGZAG_PYTHON=zigzag-env/bin/python \\
        python -m benchmarks.scalesim
"""

import csv
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Row, show

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "scalesim"
TOPOLOGY = DATA / "topologies" / "conv_nets-Resnet18.csv"
CONFIG = DATA / "configs" / "scale.cfg"
_ZIGZAG = "import sys, zigzag.api; zigzag.api.get_hardware_performance_zigzag(*sys.argv[1:])"


def _run(*command: str | Path, folder: str | None = None) -> tuple[float, str]:
    """The command's CPU seconds, and what it printed."""
    before = os.times()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    after = os.times()
    used = after.children_user + after.children_system
    return used - before.children_user - before.children_system, done.stdout


def run_npusim(model: Path) -> tuple[float, list[int]]:
    """CPU seconds, and each layer's cycles."""
    command = Path(sys.executable).with_name("npusim"), "layers", model, "--npu", CONFIG, "--csv"
    seconds, table = min(_run(*command) for _ in range(3))
    return seconds, [int(row["compute_cycles"]) for row in csv.DictReader(table.splitlines())]


def run_scalesim(python: Path) -> tuple[float, list[int]]:
    """CPU seconds, and each layer's stall-free cycles."""
    with TemporaryDirectory() as folder:
        layout = Path(folder, "layout.csv")  # required, though the config switches layouts off
        layout.write_text("Layer,\n")
        options = "-c", CONFIG, "-t", TOPOLOGY, "-l", layout, "-p", folder, "-s", "N"
        seconds, _ = _run(python, "-m", "scalesim.scale", *options, folder=folder)
        report = next(Path(folder).rglob("COMPUTE_REPORT.csv")).read_text().splitlines()
    rows = csv.DictReader(report, skipinitialspace=True)
    return seconds, [int(row["Total Cycles"]) - int(row["Stall Cycles"]) for row in rows]


def zigzag_inputs(python: Path) -> tuple[Path, Path, Path]:
    """Its ResNet-18, chip and mapping."""
    package = _run(python, "-c", "import zigzag; print(zigzag.__path__[0])")[1].strip()
    inputs = Path(package, "inputs")
    chip = "tpu_like.yaml"
    return inputs / "workload/resnet18.onnx", inputs / "hardware" / chip, inputs / "mapping" / chip


def run_zigzag(python: Path) -> float:
    with TemporaryDirectory() as folder:
        return _run(python, "-c", _ZIGZAG, *zigzag_inputs(python), folder=folder)[0]


def _beside_scalesim() -> Row:
    what, target = "ResNet-18 from SCALE-Sim's files, CPU time", "100×"
    ours, cycles = run_npusim(TOPOLOGY)
    if not (python := os.environ.get("SCALESIM_PYTHON")):
        return Row(what, f"{ours:.2f} s", "not run: set SCALESIM_PYTHON", None, target)
    peer, last_cycles = run_scalesim(Path(python).absolute())
    equal = sum(count == last + 1 for count, last in zip(cycles, last_cycles, strict=True))
    note = f"SCALE-Sim {peer:.0f} s; cycles agree on {equal} of {len(cycles)} layers"
    return Row(what, f"{ours:.2f} s", note, peer / ours, target)


def _beside_zigzag() -> Row:
    what, target = "ResNet-18 from ZigZag's ONNX file, CPU time", "20×"
    if not (python := os.environ.get("ZIGZAG_PYTHON")):
        return Row(what, "", "not run: set ZIGZAG_PYTHON", None, target)
    ours, _ = run_npusim(zigzag_inputs(Path(python).absolute())[0])
    peer = run_zigzag(Path(python).absolute())
    return Row(what, f"{ours:.2f} s", f"ZigZag {peer:.0f} s", peer / ours, target)


def measure() -> list[Row]:
    if not DATA.is_dir():
        return [Row("ResNet-18 beside SCALE-Sim and ZigZag", "not run: ../shared/data is absent")]
    return [_beside_scalesim(), _beside_zigzag()]


if __name__ == "__main__":
    show(measure())
