"""The folder of a protection plan."""

from pathlib import Path
from typing import Any

from npusim.base.errors import InputError
from npusim.results import folder as run_folder
from npusim.results.marks import read_marked, write_marked

FORMAT_VERSION = 1
SUMMARY, _FORMAT = "plan.json", "npusim-plan"


def check_destination(folder: Path, force: bool) -> None:
    run_folder.refuse_other_commands(folder, "plan")
    if not (folder / SUMMARY).is_file():
        run_folder.check_destination(folder, force=False)
    elif read_summary(folder) and not force:
        raise InputError("this folder holds a plan; name another, or pass --force", folder)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_marked(folder / SUMMARY, _FORMAT, FORMAT_VERSION, summary)


def read_summary(folder: Path) -> dict[str, Any]:
    return read_marked(folder / SUMMARY, _FORMAT, FORMAT_VERSION)
