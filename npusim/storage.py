"""Every write goes through here, so that a reader sees a whole file or the old one."""

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from os import environ
from pathlib import Path

from platformdirs import user_cache_path

from npusim.errors import InputError
from npusim.progress import announce


def bundled(folder: str) -> Path:
    """A folder of the data that ships with npusim: npus, networks or studies."""
    return Path(str(files("npusim.workloads"))) / folder


def cache_folder(name: str) -> Path:
    """Where things that can be made again are kept. `NPUSIM_CACHE` moves it."""
    return _writable(Path(environ.get("NPUSIM_CACHE") or user_cache_path("npusim"))) / name


@cache
def _writable(folder: Path) -> Path:
    """The folder or, if it can't be written, a private one that ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        announce(f"{folder} can't be written, so nothing is cached; NPUSIM_CACHE names another.")
        folder = Path(tempfile.mkdtemp(prefix="npusim-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def read_text(path: Path, limit_bytes: int) -> str:
    """A user's UTF-8 text file, refused by name if it is missing, too large or not text."""
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
        if len(content) > limit_bytes:
            raise InputError(f"the file is past the limit of {limit_bytes:,} bytes", path)
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"can't read it: {error.strerror}", path) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError("this is not UTF-8 text; save the file as UTF-8", path, line) from None


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A scratch folder on the target's file system, where a rename is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".npusim-", dir=target.parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise InputError(f"can't write it: {error.strerror or error}", target) from error


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if the block ends well."""
    target = Path(path).resolve()
    with staging(target) as scratch:
        yield scratch / target.name
        (scratch / target.name).replace(target)


def write_text(path: str | Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def atomic_folder(path: str | Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces all of `path` if the block ends well."""
    target = Path(path).resolve()
    with staging(target) as scratch:
        draft, old = scratch / "new", scratch / "old"
        draft.mkdir()
        yield draft
        try:
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                shutil.move(old, target)
