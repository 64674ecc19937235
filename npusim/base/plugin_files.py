"""Runs the files given with `--plugin`, and notes which files a user's code reads."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from npusim.base.errors import InputError

MODULE_PREFIX = "npusim_plugin_"
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep

loaded: dict[Path, set[Path]] = {}
"""This process's plug-in files, in order, each with the files that it read as it loaded."""
_files_read: ContextVar[set[Path] | None] = ContextVar("files_read", default=None)


def load_plugins(files: Sequence[Path]) -> None:
    """Each runs as a module, which may import those beside it."""
    loaded.clear()
    for path, given in {file.resolve(): file for file in files}.items():
        module = ModuleType(f"{MODULE_PREFIX}{len(loaded)}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        sys.path.append(str(path.parent))
        try:
            source = path.read_bytes()
        except OSError as error:
            raise InputError(f"can't read it: {error.strerror}", given) from None
        # Python takes a module's bytecode as current if an edit keeps its size and its second.
        sys.dont_write_bytecode = True
        try:
            with files_read_by_users() as loaded[path]:
                exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise blamed(error) or InputError(f"this is not Python: {error}", given) from None


def blamed(error: BaseException) -> InputError | None:
    """The error at the last line of a user's code that it passed, if it passed a plug-in file."""
    places = [(x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
    cause = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places, cause = [*places, (error.filename, error.lineno)], error.msg
    if not any(Path(file) in loaded for file, _ in places):
        return blamed(error.__cause__) if error.__cause__ else None  # SimPy raises a copy
    file, line = [place for place in places if _is_a_users(place[0])][-1]
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return InputError(kind + cause, file, line)


def is_in_a_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "site-packages" in Path(file).parts


def _is_a_users(file: str) -> bool:
    is_ours = file.startswith((_OWN_FOLDER, "<frozen", "<string>"))
    return Path(file) in loaded or not (is_ours or is_in_a_library(file))


@contextmanager
def files_read_by_users() -> Iterator[set[Path]]:
    """Gathers the data files that a user's code opens, by itself or through a library."""
    _listen()
    token = _files_read.set(files := set[Path]())
    try:
        yield files
    finally:
        _files_read.reset(token)


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, details: Any) -> None:
    if event != "open" or (files := _files_read.get()) is None or isinstance(details[0], int):
        return
    path = Path(os.fsdecode(details[0])).absolute()
    if details[2] & (os.O_WRONLY | os.O_RDWR) or path.parts[1:2] in (("proc",), ("sys",)):
        return
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (code := frame.f_code.co_filename).startswith((_OWN_FOLDER, "<frozen importlib")):
            return
        if _is_a_users(code) and os.path.isfile(path):  # noqa: PTH113, which never raises
            files.add(path)
