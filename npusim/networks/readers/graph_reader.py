"""What the readers of operator graphs share."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npusim.base.errors import InputError, unknown_name
from npusim.base.units import Seconds
from npusim.networks.model import Reader


class GraphReader(Reader):
    times: dict[str, Seconds] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Each run of these operators takes this long for one request, on the vector engine."""

    def __hash__(self) -> int:
        return hash((self.kind, frozenset(self.times.items())))

    def check_times_used(self, operators: Collection[str]) -> None:
        for operator in self.times:
            if operator not in operators:
                cause = unknown_name("operator", operator, sorted(operators))
                raise InputError(cause, key=("reader", "times", operator))


def file_version(source: Any, kind: str) -> Hashable:
    """Changes whenever the file does, so that what was read from it can be kept."""
    if not (isinstance(source, Path) and source.is_file()):
        raise InputError(f"no such {kind} file: {source!s:.200}")
    status = source.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """An error is the file's, unless it is in one of the study's keys."""
    try:
        yield
    except InputError as error:
        error.file = None if error.key else path
        raise
    except UnicodeDecodeError:
        raise InputError("the model is damaged: a name in it isn't text", path) from None
