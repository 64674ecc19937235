"""Printing, for commands that also write results."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def printed_first(text: str) -> Iterator[None]:
    """The block runs even if standard output is closed or full, so that no result is lost."""
    try:
        typer.echo(text)
    except OSError:
        yield
        raise
    yield
