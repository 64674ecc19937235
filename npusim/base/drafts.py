"""Hidden folders in which files are made, beside their places, and what a killed run leaves there.

A run holds a lock in its scratch folder, which the system frees however the run ends. So another
run can tell an abandoned folder from one in use, without clocks or process numbers.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_SCRATCH_NAME = re.compile(r"\.npusim-[0-9a-f]{12}")
_LOCK, _DRAFT, _MOVES = "lock", "draft", "moves.json"


def new_scratch(folder: Path) -> Path:
    return folder / f".npusim-{os.urandom(6).hex()}"


def is_scratch(path: Path) -> bool:
    return bool(_SCRATCH_NAME.fullmatch(path.name))


def _lock(scratch: Path, timeout_s: float) -> Any:
    from filelock import FileLock

    return FileLock(scratch / _LOCK, timeout=timeout_s)


@contextmanager
def claimed(scratch: Path) -> Iterator[Path]:
    """Makes the scratch folder, and yields an empty folder in it that no other run will remove."""
    with ExitStack() as held:
        # Until it is locked, another run may take it for abandoned.
        for is_last_try in (False, False, True):
            try:
                scratch.mkdir(parents=True, exist_ok=True)
                with suppress(NotImplementedError):  # where nobody can lock, nobody clears
                    held.enter_context(_lock(scratch, timeout_s=10))
                (scratch / _DRAFT).mkdir()
                break
            except FileNotFoundError:
                if is_last_try:
                    raise
        yield scratch / _DRAFT


def promise_moves(draft: Path, obsolete: Sequence[str], mark: str) -> None:
    """From here on the draft replaces the old files, even if that falls to another run."""
    new = sorted((each.name for each in draft.iterdir()), key=lambda name: name == mark)
    gone = [name for name in (mark, *obsolete) if name and (name == mark or name not in new)]
    (draft.parent / _MOVES).write_text(json.dumps({"new": new, "gone": gone}))


def make_moves(scratch: Path) -> None:
    """Those that were promised. It is safe to start again."""
    moves = json.loads((scratch / _MOVES).read_text())
    draft, folder = scratch / _DRAFT, scratch.parent
    if draft.is_symlink() or any(Path(x).name != x for x in (*moves["new"], *moves["gone"])):
        raise ValueError("these are not files of one folder")
    if left := [name for name in moves["new"] if (draft / name).exists()]:
        for name in moves["gone"]:
            (folder / name).unlink(missing_ok=True)
        for name in left:
            (draft / name).replace(folder / name)


def clear_abandoned(folder: Path) -> bool:
    """Removes the scratch folders of our runs that were killed, and says whether there were any.

    One that was killed while it replaced old files holds the only copy of some, so that is
    finished first.
    """
    found = False
    with suppress(OSError):
        for scratch in filter(is_scratch, list(folder.glob(".npusim-*"))):
            with suppress(OSError, NotImplementedError):  # it is in use, or can't be changed
                if _is_our_folder(scratch):
                    _clear(scratch)
                    found = True
    return found


def _is_our_folder(path: Path) -> bool:
    is_ours = not hasattr(os, "geteuid") or path.lstat().st_uid == os.geteuid()
    return is_ours and path.is_dir() and not path.is_symlink()


def _clear(scratch: Path) -> None:
    with _lock(scratch, timeout_s=0):
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):  # none was promised
            make_moves(scratch)
        shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):  # Windows keeps a folder whose lock is open
        scratch.rmdir()
