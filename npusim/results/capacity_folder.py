"""The files of a search for the highest load."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.base.errors import InputError
from npusim.base.storage import refuse_foreign, write_text
from npusim.results.csv_files import read_csv, write_csv
from npusim.results.folder import (
    commands_of,
    read_json,
    refuse_existing,
    refuse_other_commands,
    to_json,
)
from npusim.results.marks import check_version

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
SUMMARY, POINTS, REPORT = "capacity.json", "capacity.csv", "capacity.html"
_TYPES = {"scheduler": "text", "stream": "text"}
_FIGURES = ("load", "throughput_per_s", "latency_p99_s")


def check_destination(folder: Path, force: bool) -> None:
    refuse_other_commands(folder, "capacity")
    files = [folder / name for name in (SUMMARY, POINTS, REPORT)]
    if "capacity" in commands_of(folder):
        check_version(read_json(folder / SUMMARY), folder / SUMMARY, FORMAT_VERSION)
    else:
        for file in files:
            refuse_foreign(file)
    refuse_existing(files, force)


def write(folder: Path, summary: dict[str, Any], points: "DataFrame") -> None:
    write_text(folder / SUMMARY, to_json(summary))
    write_csv(folder / POINTS, points)


def read(folder: Path) -> tuple[dict[str, Any], "DataFrame"]:
    summary = read_json(folder / SUMMARY)
    check_version(summary, folder / SUMMARY, FORMAT_VERSION)
    if not summary.keys() >= {"npu", "percentile", "schedulers", "notes"}:
        raise InputError("this is not as npusim wrote it", folder / SUMMARY)
    return summary, read_csv(folder / POINTS, _TYPES | dict.fromkeys(_FIGURES, "float64"))
