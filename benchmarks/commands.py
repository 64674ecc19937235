"""The command line, timed as a user meets it: a new process each time, kernels already compiled.

Each figure is the shortest wall time of a few runs, in an empty folder.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, best_seconds, show

_PROGRAM = [sys.executable, "-c", "from npusim.cli.main import main; main()"]
# Each row's arguments, repeats and target. The first run also compiles, if that is still to do.
_COMMANDS = (
    ("--help", 5, "0.3 s"),
    ("run --json", 2, ""),
    ("run --out first --force", 3, "5 s"),
    ("report first", 1, ""),
    ("layers resnet50", 1, ""),
    ("run --set duration=47s --out long", 1, ""),
)


def _seconds(arguments: str, repeats: int, folder: str) -> float:
    command = [*_PROGRAM, *arguments.split()]
    return best_seconds(
        lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True), repeats
    )


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            Row(
                f"`npusim {arguments}`",
                f"{_seconds(arguments, repeats, folder):.2f} s",
                target=goal,
            )
            for arguments, repeats, goal in _COMMANDS
        ]
        page_bytes = Path(folder, "long", "report.html").stat().st_size
    size = f"{page_bytes / 1e6:.2f} MB"
    return [*rows, Row("That run's report, on ten million tasks", size, target="10 MB")]


if __name__ == "__main__":
    show(measure())
