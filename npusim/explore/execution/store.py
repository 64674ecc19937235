"""Finished points, saved as they come, in a folder that only one sweep at a time can use."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import W_OK, access
from pathlib import Path
from typing import Any
from zlib import crc32

from filelock import FileLock, Timeout

from npusim.base.errors import InputError
from npusim.base.progress import announce
from npusim.explore.execution.evaluation import ERROR, Row
from npusim.fingerprints.inputs import Input
from npusim.results.sweep_folder import STORE_FILES

_LOCK = ".points.sqlite.lock"
# Long enough for a killed sweep's workers to notice, and let go.
_LOCK_WAIT_S = 1.0
_THE_MACHINES_FAULTS = ("IOERR", "FULL", "BUSY", "LOCKED", "CANTOPEN", "PERM")
# 0.1.0 called `points` `results`. Its points are of another simulator, so none would be found.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA temp_store = FILE;
CREATE TABLE IF NOT EXISTS layouts (id INTEGER PRIMARY KEY, columns TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS points (name TEXT PRIMARY KEY, layout INTEGER, figures TEXT, crc);
CREATE TABLE IF NOT EXISTS files_read (path TEXT, digest TEXT, PRIMARY KEY (path, digest));
CREATE TEMP TABLE listed (number INTEGER PRIMARY KEY, name TEXT, cells TEXT);
"""
_DROP_DAMAGED = """DELETE FROM points WHERE crc IS NOT
crc32(CAST(name || (SELECT columns FROM layouts WHERE id = layout) || figures AS BLOB))"""


class Store:
    """Results by their points' names, and the list of points that this sweep asks for."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_SCHEMA)
        if database.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("its tables are damaged")
        database.create_function("crc32", 1, lambda content: crc32(content or b""))
        database.execute(_DROP_DAMAGED)
        layouts = database.execute("SELECT id, columns FROM layouts")
        self._columns = {number: tuple(json.loads(columns)) for number, columns in layouts}
        self._layouts = {columns: number for number, columns in self._columns.items()}
        # A failure may have been the machine's, so it is tried again.
        database.execute("DELETE FROM points WHERE layout = ?", [self._layout((ERROR,))])
        # A user's code may read a file once for many points, so which ones depend on it is unknown.
        read = database.execute("SELECT path, digest FROM files_read").fetchall()
        if any(Input(Path(json.loads(path))).digest != digest for path, digest in read):
            database.executescript("DELETE FROM points; DELETE FROM files_read;")

    def _layout(self, columns: tuple[str, ...]) -> int:
        if columns not in self._layouts:
            number = self._layouts[columns] = max(self._columns, default=0) + 1
            self._columns[number] = columns
            self._database.execute(
                "INSERT INTO layouts VALUES (?, ?)", (number, json.dumps(columns))
            )
        return self._layouts[columns]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Saves inside are written at once."""
        self._database.execute("BEGIN")
        try:
            yield
        finally:
            self._database.commit()

    def list(self, name: str, cells: Sequence[Any]) -> None:
        self._database.execute("INSERT INTO listed VALUES (NULL, ?, ?)", (name, json.dumps(cells)))

    def get(self, name: str) -> Row | None:
        query = "SELECT layout, figures FROM points WHERE name = ?"
        found = self._database.execute(query, [name]).fetchone()
        return self._row(*found) if found else None

    def save(self, name: str, row: Row, files_read: Mapping[str, str]) -> None:
        for path, digest in files_read.items():
            query = "INSERT OR IGNORE INTO files_read VALUES (?, ?)"
            self._database.execute(query, (json.dumps(path), digest))
        figures = json.dumps(list(row.values()))
        crc = crc32(f"{name}{json.dumps(tuple(row))}{figures}".encode())
        values = name, self._layout(tuple(row)), figures, crc
        self._database.execute("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?)", values)

    def _row(self, layout: int, figures: str) -> Row:
        return dict(zip(self._columns[layout], json.loads(figures), strict=True))

    def columns(self) -> Sequence[str]:
        """Of the listed points, in the order that they first appear."""
        layouts = self._database.execute(
            "SELECT layout FROM listed JOIN points USING (name) GROUP BY 1 ORDER BY min(number)"
        )
        return [*dict.fromkeys(name for (layout,) in layouts for name in self._columns[layout])]

    def rows(self, skipped: int = 0) -> Iterator[tuple[Sequence[Any], Row | None]]:
        """Each listed point's cells, and its figures if it has ended."""
        for cells, layout, figures in self._database.execute(
            "SELECT cells, layout, figures FROM listed LEFT JOIN points USING (name) "
            "WHERE number > ? ORDER BY number",
            [skipped],
        ):
            yield json.loads(cells), None if layout is None else self._row(layout, figures)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK, timeout=_LOCK_WAIT_S))
        except Timeout:
            cause = "another sweep or search is using this folder; let it end, or name another"
            raise InputError(cause, folder) from None
        except OSError as error:
            raise InputError(f"can't write there: {error.strerror}", folder) from None
        yield


@contextmanager
def open_store(folder: Path | None) -> Iterator[Store]:
    """Without a folder, the store is a temporary file."""
    try:
        with ExitStack() as stack:
            try:
                store = _connect(folder, stack)
            except (sqlite3.DatabaseError, ValueError, TypeError) as error:
                name = getattr(error, "sqlite_errorname", "")
                is_writable = folder and access(folder / STORE_FILES[0], W_OK)
                if not (folder and is_writable) or any(
                    each in name for each in _THE_MACHINES_FAULTS
                ):
                    raise
                announce(f"The saved points in {folder} are damaged, so they run again.")
                stack.close()
                for name in STORE_FILES:
                    (folder / name).unlink(missing_ok=True)
                store = _connect(folder, stack)
            yield store
    except sqlite3.DatabaseError as error:
        hint = "; is the disk full?" * str(error).endswith("I/O error")
        path = folder and folder / STORE_FILES[0]
        raise InputError(f"can't use the saved points: {error}{hint}", path) from error


def _connect(folder: Path | None, stack: ExitStack) -> Store:
    database = sqlite3.connect(folder / STORE_FILES[0] if folder else "", isolation_level=None)
    return Store(stack.enter_context(closing(database)))
