"""The error that bad input raises, and ways to say where and why."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from importlib import import_module
from os import PathLike
from types import ModuleType

Key = tuple[str | int, ...]
# Unrelated words that end alike, such as "resolution" and "speculation", come to about 0.6.
_LEAST_LIKENESS = 0.75
_MOST_LISTED = 40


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
    """The cause to give for a misspelt name, with the right one if any is near."""
    by_lowercase = {each.lower(): each for each in known}
    given = str(name).lower()[:200]
    for each in get_close_matches(given, by_lowercase, n=_MOST_LISTED, cutoff=0.3):
        if _is_near(given, each):
            return f"unknown {what} {name!r}; did you mean {by_lowercase[each]!r}?"
    names = list(by_lowercase.values())
    more = ", …" if len(names) > _MOST_LISTED else ""
    return f"unknown {what} {name!r}; choose from {', '.join(names[:_MOST_LISTED])}{more}"


def _is_near(given: str, known: str) -> bool:
    """A slip of the fingers, the start of a name, or some of its words."""
    words, known_words = (set(re.findall("[a-z0-9]+", each)) for each in (given, known))
    return (
        SequenceMatcher(None, given, known).ratio() >= _LEAST_LIKENESS
        or sorted(given) == sorted(known)
        or (len(given) > 2 and (known.startswith(given) or (bool(words) and words <= known_words)))
        or (len(known) > 3 and given.startswith(known))
    )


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
