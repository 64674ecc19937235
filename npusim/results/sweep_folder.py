"""The folder of a sweep or a search: what it holds, and how it is read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.errors import InputError
from npusim.results.folder import MANIFEST, REPORT, check_writable
from npusim.results.marks import read_marked, write_marked

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
DESCRIPTION, POINTS, RUNS, FRONT = "sweep.json", "points.csv", "runs.csv", "front.csv"
DERIVED = (POINTS, RUNS, FRONT, REPORT)
_FORMAT = "npusim-sweep"


def check_destination(folder: Path) -> None:
    """Refuses a folder in which a sweep would put someone else's files at risk."""
    check_writable(folder)
    if (folder / DESCRIPTION).exists():
        read_description(folder)
        return
    for name in (*DERIVED, MANIFEST):
        if (folder / name).exists():
            raise InputError(f"this folder's {name} is not a sweep's; name another folder", folder)


def write_description(folder: Path, description: dict[str, Any]) -> None:
    write_marked(folder / DESCRIPTION, _FORMAT, FORMAT_VERSION, description)


def read_description(folder: Path) -> dict[str, Any]:
    return read_marked(folder / DESCRIPTION, _FORMAT, FORMAT_VERSION)


def read_points(folder: Path) -> "DataFrame":
    """`points.csv`, with the description in its `attrs`."""
    from npusim.results.csv_files import read_csv

    description = read_description(folder)
    if "types" not in description:
        raise InputError("no point has been written here yet: run the sweep again", folder)
    points = read_csv(folder / POINTS, description["types"])
    points.attrs = description
    return points
