"""The rules by which quantizers match the entries of their lists to modules' names."""

import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import translate

from npusim.base.errors import InputError

Matcher = Callable[[str], bool]
Rule = Callable[[Collection[str]], Matcher]

_MOST_WILDCARDS, _MOST_CHOICES = 4, 12
_LONG_REPEAT = re.compile(r"(?<!\\d)(?<!\[0-9\])[*+{]")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_PLAIN = re.compile(r"[\w.]*")


def _runs_of_parts(name: str) -> Iterator[str]:
    """Of `a.b.c`: `a`, `a.b`, `a.b.c`, `b`, `b.c` and `c`."""
    parts = name.split(".")
    for start in range(len(parts)):
        for stop in range(start + 1, len(parts) + 1):
            yield ".".join(parts[start:stop])


def expression(pattern: str, after: str = "") -> re.Pattern[str]:
    """Refuses those that could backtrack for hours."""
    if (
        _REPEATED_GROUP.search(pattern)
        or len(_LONG_REPEAT.findall(pattern)) > _MOST_WILDCARDS
        or pattern.count("?") + pattern.count("(") + pattern.count("+") > _MOST_CHOICES
    ):
        raise InputError(f"the pattern {pattern!r:.100} repeats too much to be matched safely")
    try:
        return re.compile(f"(?:{pattern}){after}")
    except (re.error, OverflowError) as error:
        raise InputError(f"{pattern!r:.100} is no regular expression: {error}") from None


def _by_parts(entries: Collection[str], compiled: Callable[[str], re.Pattern[str]]) -> Matcher:
    """A plain entry names a module, or one that holds it, by any run of whole parts of its name."""
    plain = {each.strip(".").removesuffix(".weight") for each in entries if _PLAIN.fullmatch(each)}
    others = [compiled(each) for each in entries if not _PLAIN.fullmatch(each)]
    return lambda name: (
        not plain.isdisjoint(_runs_of_parts(name)) or any(each.match(name) for each in others)
    )


def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(f"{translate(pattern)}|{translate(pattern + '.*')}")


def by_transformers(entries: Collection[str]) -> Matcher:
    """An expression for the start of a name, up to a dot, or else the name's last characters."""

    def compiled(pattern: str) -> re.Pattern[str]:
        is_glob = pattern.startswith("*")
        return _glob(pattern) if is_glob else expression(pattern, r"(?:(?<=\.)|(?=\.|$))")

    ends, matches = tuple(filter(None, entries)), _by_parts(entries, compiled)
    return lambda name: name.endswith(ends) or matches(name)


def by_globs(entries: Collection[str]) -> Matcher:
    """ModelOpt's."""
    return _by_parts(entries, _glob)


def by_substrings(entries: Collection[str]) -> Matcher:
    """AutoAWQ's."""
    return lambda name: any(each in name for each in entries if each)


def by_name_or_expression(entries: Collection[str]) -> Matcher:
    """compressed-tensors': a whole name, or `re:` and an expression for the start of one."""
    names, others = set(entries), [expression(x[3:]) for x in entries if x.startswith("re:")]
    return lambda name: name in names or any(each.match(name) for each in others)
