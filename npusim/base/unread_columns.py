"""Refuses the columns that a table's reader would pass over, but which could change its result."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from npusim.base.errors import InputError
from npusim.base.tables import Columns, Row, Sheet, column_key

Unsaid = Mapping[str, Collection[str] | None]
"""Patterns for the keys of columns that npusim can't act on. Each has the cells that would change
nothing, or None if the column only has to be the same in every row."""

NUMBER_FORMATS: Unsaid = {
    r"(weights?|act\w*|input)?(d(ata)?type|precision|formats?|bit(s|width))": ()
}

_NOTE = re.compile(r"(notes?|comments?|remarks?|description).*|id|index|no|date|unnamed\d*|")
_IN_BRACKETS = re.compile(r"[(\[].*|%|‰|\bin\b.*")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_FILLERS = {"n", "no", "num", "number", "of", "id", "idx", "index", "size", "sz", "len", "length"}
_FILLERS |= {"layer", "type", "kind", "true", "gold", "correct", "expected", "raw", "normalized"}
_FILLERS |= {"k", "thousand", "thousands", "x", "1000"}
_BITS = re.compile(r"(?<![A-Za-z])[KMG]b(?![a-z])")
# Not the 5% of "5% of the PEs".
_SCALE = re.compile(
    r"(?i)(?<![\d\s])\s*([%‰]|(?<![a-z])(per ?cent(age)?|pct|pp[mb]|per ?(mille|million|billion)"
    r"|log10)(?![a-z]))|(?<![\w\s])\s*[x×*]\s*(1e|10\^)[-−]\d|\s[x×*]\s*(1e|10\^)[-−]\d"
)


def refuse_unread(
    table: Columns,
    columns: Iterable[str],
    aliases: Mapping[str, str] | None = None,
    unsaid: Unsaid | None = None,
) -> None:
    """`columns` are all those that are read. Any other is a note, unless it is `unsaid` or looks
    like one that is absent: in the plural, misspelt, or with a unit or a word such as `num`."""
    names = {column_key(x): x for x in columns}
    known = {column_key(x): y for x, y in (aliases or {}).items() if column_key(y) in names} | names
    absent = {key: name for key, name in known.items() if name not in table}
    for at, (title, key) in enumerate(zip(table.header[1], table.keys, strict=True)):
        if key in names and _BITS.search(title):
            raise _refusal(table, title, "is in bits, by its small b; give it in bytes")
        if key in names or _NOTE.fullmatch(key):
            continue
        cells = {each.strip().casefold() for each in table.cells[at :: len(table.keys)]} - {""}
        advice = "remove it, or start its title with 'note'"
        if cells and (meant := _meant(title[:100], absent)):
            cause = (
                f"isn't read; if it is `{meant}`, with no other unit, name it so, or else {advice}"
            )
            raise _refusal(table, title, cause)
        for pattern, neutral in (unsaid or {}).items():
            matters = len(cells) > 1 if neutral is None else cells - set(neutral)
            if matters and re.fullmatch(pattern, key):
                cause = f"could change the result, but npusim can't act on it here; {advice}"
                raise _refusal(table, title, cause)


def _meant(title: str, absent: Mapping[str, str]) -> str | None:
    bare = _IN_BRACKETS.sub("", title)
    core = "".join(x for x in map(str.lower, _WORDS.findall(bare)) if x not in _FILLERS)
    near = get_close_matches(core, absent, 1, 0.86) if len(core) > 4 else []
    spellings = (column_key(bare), core, core.removesuffix("s"), f"{core}s", *near)
    return next((absent[each] for each in spellings if each in absent and len(each) > 1), None)


def _refusal(table: Columns, title: str, cause: str) -> InputError:
    return InputError(
        f"the column {title.strip()!r:.60} {cause}", table.sheet.path, table.header[0]
    )


def refuse_scaled_rates(sheet: Sheet, titles: Iterable[Row]) -> None:
    """For the titles and labels around probabilities, which are otherwise passed over."""
    for line, cells in titles:
        if found := _SCALE.search(" ".join(cells)[:10_000]):
            cause = f"{found[0].strip()!r} gives the rates a unit; write them as plain fractions"
            raise InputError(cause, sheet.path, line)
