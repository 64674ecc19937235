"""Finished batches of trials, kept until their campaign ends so that a killed one can resume."""

import json
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from npusim import __version__
from npusim.storage import cache_folder, caching, write_text

FORMAT_VERSION = 1
Rows = list[dict[str, Any]]


class Journal:
    """A batch is found by a digest of all that decides it, so a changed study never meets it."""

    def __init__(self, campaign: object, resume: bool) -> None:
        self._campaign, self._resume = (FORMAT_VERSION, __version__, campaign), resume
        self._files: list[Path] = []

    def rows(self, batch: object, run: Callable[[], Rows]) -> Rows:
        if not self._resume:
            return run()
        digest = sha256(repr((self._campaign, batch)).encode()).hexdigest()
        file = cache_folder("trials") / f"{digest}.json"
        self._files.append(file)
        try:
            return json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):
            rows = run()
        with caching():
            write_text(file, json.dumps(rows))
        return rows

    def discard(self) -> None:
        for file in self._files:
            file.unlink(missing_ok=True)
