"""The results folder: what it holds, and when it may be replaced."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from os import W_OK, access
from pathlib import Path
from typing import Any

from npusim import __version__
from npusim.base.documents import json_errors, read_document
from npusim.base.drafts import clear_abandoned, is_scratch
from npusim.base.errors import InputError
from npusim.base.storage import atomic_file, atomic_files, read_text, refuse_foreign

FORMAT_VERSION = 1
MANIFEST, STUDY, SUMMARY = "manifest.json", "study.yaml", "summary.json"
REPORT, SAFETY, TRACE = "report.html", "safety.html", "trace.json"
REPORT_SIGNATURE = "· npusim</title>".encode()
DEFAULT_NAME = "npusim-results"
MAX_JSON_BYTES = 50_000_000
_FORMAT = "npusim-results"
_MARKS = {MANIFEST: "run", "sweep.json": "sweep", "plan.json": "plan", "capacity.json": "capacity"}
_OUTLINES: dict[str, dict[str, type]] = {
    STUDY: {"npu": dict, "streams": list, "scheduler": dict, "seed": int},
    SUMMARY: {"npu": str, "streams": list, "scheduler": str, "makespan_s": float, "tasks": int},
}


def to_json(data: Any) -> str:
    """Strict JSON: NumPy's numbers become plain, and NaN and infinity become null."""
    loose = json.dumps(data, default=lambda value: value.tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2)


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_JSON_BYTES)
    with json_errors(path):
        data = json.loads(text)
    if not isinstance(data, dict):
        raise InputError("expected keys and values", path, 1)
    return data


def manifest(files: list[str], tables: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "npusim_version": __version__,
        "files": files,
        "tables": tables,
    }


def is_results_folder(folder: Path) -> bool:
    return "run" in commands_of(folder)


def commands_of(folder: Path) -> list[str]:
    """Those whose results are there. Only 0.1.0 put two in one folder, `capacity` being one."""
    commands = []
    for name, command in _MARKS.items():
        with suppress(InputError):
            mark = read_json(folder / name)
            is_capacity = command == "capacity" and mark.keys() >= {"format_version", "percentile"}
            if is_capacity or str(mark.get("format")).startswith("npusim-"):
                commands.append(
                    "search" if "objectives" in mark and command == "sweep" else command
                )
    return commands


def refuse_other_commands(folder: Path, command: str) -> None:
    clear_killed_runs(folder)
    if (commands := commands_of(folder)) and command not in commands:
        cause = f"this folder holds the results of `npusim {commands[0]}`; name another"
        raise InputError(cause, folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        is_there = folder.exists()
        raise InputError(
            f"this is not a results folder: it has no {MANIFEST}" if is_there else "no such folder",
            folder,
        )
    found = read_json(path)
    version, files, tables = (found.get(key) for key in ("format_version", "files", "tables"))
    if found.get("format") != _FORMAT or not isinstance(version, int):
        raise InputError("this is not the manifest of a run's results", path)
    if version > FORMAT_VERSION:
        raise InputError(
            f"these results are in format {version}, from npusim {found.get('npusim_version')}; "
            f"npusim {__version__} reads formats up to {FORMAT_VERSION}, so upgrade it",
            path,
        )
    if not (
        isinstance(files, list)
        and isinstance(tables, dict)
        and all(isinstance(types, dict) for types in tables.values())
        and all(isinstance(name, str) and Path(name).name == name for name in [*files, *tables])
    ):
        raise InputError("`files` and `tables` must name files of this folder", path)
    return found


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A results folder's resolved study and summary."""
    read_manifest(folder)
    study, summary = read_document(folder / STUDY).data, read_json(folder / SUMMARY)
    for name, data in ((STUDY, study), (SUMMARY, summary)):
        for key, kind in _OUTLINES[name].items():
            if not isinstance(data, dict) or not isinstance(data.get(key), kind):
                raise InputError("this is not as npusim wrote it", folder / name, key=(key,))
    if not all(isinstance(each, dict) and "name" in each for each in summary["streams"]):
        raise InputError("this is not as npusim wrote it", folder / SUMMARY, key=("streams",))
    return study, summary


def clear_killed_runs(folder: Path) -> None:
    """A new folder is drafted beside its place, and new files for an old one inside it."""
    clear_abandoned(folder.absolute().parent)
    clear_abandoned(folder)


def check_writable(folder: Path) -> list[str]:
    """Refuses a folder that can't be made or written, before any long work. Returns its names."""
    clear_killed_runs(folder)
    try:
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        if not nearest.is_dir():
            raise InputError("this is a file, and results go into a folder", nearest)
        if not access(nearest, W_OK):
            raise InputError("can't write there: permission denied", nearest)
        held = [*folder.iterdir()] if nearest == folder else []
    except OSError as error:
        raise InputError(f"can't write there: {error.strerror}", folder) from None
    return [each.name for each in held if not is_scratch(each)]


def refuse_existing(paths: Iterable[Path], force: bool) -> None:
    for path in paths:
        check_writable(path.parent)
        if path.exists() and not force:
            raise InputError("this file exists; name another, or pass --force", path)


def check_destination(folder: Path, force: bool) -> list[str]:
    """Refuses a folder that a run's results can't go to. Returns the old results' files, if any."""
    if not check_writable(folder):
        return []
    refuse_other_commands(folder, "run")
    if not is_results_folder(folder):
        raise InputError("this folder holds files that npusim didn't write; name another", folder)
    if not force:
        raise InputError("this folder holds results; name another, or pass --force", folder)
    return [*read_manifest(folder)["files"], MANIFEST]


@contextmanager
def fresh_folder() -> Iterator[Path]:
    """Claims the first free `npusim-results[-N]` here, and gives it up if nothing is written."""
    for attempt in count(1):
        folder = Path(DEFAULT_NAME if attempt == 1 else f"{DEFAULT_NAME}-{attempt}")
        if clear_abandoned(folder):
            with suppress(OSError):  # unless it holds results
                folder.rmdir()
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"can't write it: {error.strerror}", folder) from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def writing(folder: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder, whose files become `folder`'s results if the block ends well."""
    check_destination(folder, force)
    if not folder.exists():
        with atomic_file(folder) as draft:
            draft.mkdir()
            yield draft
            if folder.exists():
                raise InputError("another program made this folder meanwhile; name another", folder)
        return
    # The folder itself stays: it may be someone's working directory, or hold their notes.
    old: list[str] = []
    with atomic_files(folder, old, mark=MANIFEST) as draft:
        yield draft
        old += check_destination(folder, force)
        for new in draft.iterdir():
            if new.name not in old:
                refuse_foreign(folder / new.name)
