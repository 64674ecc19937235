"""JSON files that say which kind of folder they describe, and in which version of its format."""

from pathlib import Path
from typing import Any

from npusim import __version__
from npusim.base.errors import InputError
from npusim.base.storage import write_text
from npusim.results.folder import read_json, to_json


def write_marked(path: Path, kind: str, version: int, data: dict[str, Any]) -> None:
    mark = {"format": kind, "format_version": version, "npusim_version": __version__}
    write_text(path, to_json(mark | data))


def read_marked(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    found = read_json(path)
    check_version(found if found.get("format") == kind else {}, path, newest_version)
    return found


def check_version(found: dict[str, Any], path: Path, newest_version: int) -> None:
    if not isinstance(found.get("format_version"), int):
        raise InputError("npusim didn't write this; name another folder", path)
    if found["format_version"] > newest_version:
        raise InputError("this is in a newer format, so upgrade npusim", path)
