"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import environ
from typing import TypeVar

ItemT = TypeVar("ItemT")
_QUIET_FOR_S = 2.0
_LOG_EVERY_S = 10.0


def announce(message: str) -> None:
    """For long work whose length can't be known."""
    if not environ.get("NPUSIM_QUIET"):
        print(message, file=sys.stderr)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the amount done so far.

    Short work shows nothing. After that a terminal gets a bar, and a log gets a line now and
    then. `NPUSIM_QUIET=1` silences both.
    """
    due = float("inf") if environ.get("NPUSIM_QUIET") else time.monotonic() + _QUIET_FOR_S
    bar = None

    def report(done: float) -> None:
        nonlocal due, bar
        if time.monotonic() < due:
            return
        if not sys.stderr.isatty():
            print(f"{label}: {done / max(total, 1e-30):.0%}", file=sys.stderr)
            due = time.monotonic() + _LOG_EVERY_S
            return
        if bar is None:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True)
            bar.add_task(escape(label), total=total)
            bar.start()
        bar.update(bar.task_ids[0], completed=done)
        due = time.monotonic() + 0.1

    try:
        yield report
    finally:
        if bar is not None:
            bar.stop()


def with_progress(label: str, items: Sequence[ItemT]) -> Iterator[ItemT]:
    with progress(label, len(items)) as report:
        for done, item in enumerate(items):
            report(done)
            yield item
