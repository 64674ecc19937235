"""The error that bad input raises, and ways to say where and why."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from os import PathLike
from types import ModuleType

Key = tuple[str | int, ...]


class InputError(ValueError):
    """Something the user gave is wrong. Commands print it and exit with status 2."""

    def __init__(
        self,
        cause: str,
        file: str | PathLike[str] | None = None,
        line: int | None = None,
        key: Key = (),
    ) -> None:
        super().__init__(cause)
        self.cause, self.file, self.line, self.key = cause, file, line, key

    def __str__(self) -> str:
        place = [str(self.file or ""), f"line {self.line}" if self.line else ""]
        parts = [", ".join(filter(None, place)), ".".join(map(str, self.key)), self.cause]
        return ": ".join(filter(None, parts))


@contextmanager
def under_key(*key: str | int) -> Iterator[None]:
    """Blame errors raised inside on this key, unless they already name a file of their own."""
    try:
        yield
    except InputError as error:
        if error.file is None:
            error.key = (*key, *error.key)
        raise


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """The cause to give for a misspelt name, with the nearest right one."""
    by_lowercase = {each.lower(): each for each in known}
    nearest = get_close_matches(str(name).lower()[:200], by_lowercase, n=1, cutoff=0.5)
    if nearest:
        return f"unknown {what} {name!r}; did you mean {by_lowercase[nearest[0]]!r}?"
    names = list(by_lowercase.values())
    more = ", …" if len(names) > 30 else ""
    return f"unknown {what} {name!r}; choose from {', '.join(names[:30])}{more}"


def check_limit(what: str, amount: float, limit: float) -> None:
    if amount > limit:
        shown = f"{amount:,.0f}" if amount < 1e30 else "more than 10³⁰"
        raise InputError(f"{shown} {what} is past the limit of {limit:,.0f}")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module}, from npusim's {extra!r} extra: "
            f'run pip install ".[{extra}]" in the npusim checkout'
        ) from error
