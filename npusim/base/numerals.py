"""Numbers and dates as people spell them. pandas reads them; what reads two ways is refused."""

import re
from collections.abc import Callable, Iterable, Sequence
from io import StringIO
from warnings import catch_warnings

import numpy as np

from npusim.base.errors import InputError

_SPACING = "'’ \u00a0\u2009\u202f"
_OTHER_MARK = {".": ",", ",": "."}
# pandas takes a thousands mark anywhere, so it would read 1,5 as 15.
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other}{_SPACING}]\d{{3}})+|\d*)"
        rf"(?:[{mark}]\d+)?(?:[eE](?:-\d{{1,3}}|\+?0?\d\d?))?",
        re.ASCII,
    )
    for mark, other in _OTHER_MARK.items()
}
_HAS_DATE = re.compile(r"(?i)\d[/.-]\w+[/.-]\d|[a-z]{3}.*\d{4}|\d{4}.*[a-z]{3}|\d{8}[T ]\d")
_YEAR_FIRST = re.compile(r"\d{4}-\d\d-")
_ZONE = re.compile(r"(Z|UTC|GMT|[+-]\d\d:?\d\d)$")
# Only for speed: pandas' "mixed" reads them too, a row at a time.
_CLOCKS = ("%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M:%S.%f %p")
_DAY_OR_MONTH = re.compile(r"(?<![\d/.-])(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)(?!\d)")

Blame = Callable[[int, str], InputError]
"""Makes the error for the cell at an index, given what is wrong with it."""


def _marks(cell: str) -> set[str]:
    """The decimal marks under which it is a number."""
    return {mark for mark, rule in _SPELLINGS.items() if rule.fullmatch(cell.strip())}


def is_number(cell: str) -> bool:
    return bool(_marks(cell))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that these cells prove, if any."""
    proven = {marks.pop() for marks in map(_marks, cells) if len(marks) == 1}
    return proven.pop() if len(proven) == 1 else None


def parse_numbers(cells: Sequence[str], blame: Blame, whole: bool, mark: str | None) -> np.ndarray:
    """From cells that share one spelling. `mark` settles those that read two ways."""
    import pandas as pd

    texts = list(map(str.strip, cells))
    marks = [each for each, rule in _SPELLINGS.items() if all(map(rule.fullmatch, texts))]
    if not marks:
        index = max([*map(rule.fullmatch, texts)].index(None) for rule in _SPELLINGS.values())
        other = "has another decimal mark than the numbers before it"
        raise blame(index, other if is_number(texts[index]) else "is not a number")
    text, readings = re.sub(f"[{_SPACING}]", "", "\n".join(texts)), {}
    for each in marks:
        spelling = {"decimal": each, "thousands": _OTHER_MARK[each], "dtype": float}
        readings[each] = pd.read_table(StringIO(text), header=None, **spelling)[0].to_numpy()
    fitting = [each for each in readings.values() if not whole or (each == each.round()).all()]
    if len(fitting) < 2 or (fitting[0] == fitting[1]).all():
        return (fitting or list(readings.values()))[0]
    if mark:
        return readings[mark]
    index = int((fitting[0] != fitting[1]).argmax())
    small, large = sorted(each[index] for each in fitting)
    raise blame(index, f"is ambiguous; write {small:.4f} or {large:.0f}")


def parse_dates(cells: Sequence[str], blame: Blame, day_first: bool) -> np.ndarray:
    """Nanoseconds since 1970."""
    import pandas as pd

    def year_first(date: re.Match[str]) -> str:  # pandas would swap day and month where it must
        return f"{'20' * (len(date[3]) == 2)}{date[3]}-{date[1 + day_first]}-{date[2 - day_first]}"

    def respelt(text: str) -> str:
        """Empty without a date: pandas would read "now", and take a time of day as today's."""
        text = _DAY_OR_MONTH.sub(year_first, text[:100])
        return re.sub(r"(?<=:\d\d),(?=\d)", ".", text) if _HAS_DATE.search(text) else ""

    texts = [
        each if _YEAR_FIRST.match(each) and "," not in each else respelt(each) for each in cells
    ]
    unread, times = pd.Series(texts, dtype=object), np.full(len(cells), "NaT", "M8[ns]")
    with catch_warnings(action="ignore"):  # of a day before its month, which a name makes plain
        guessed = pd.tseries.api.guess_datetime_format(texts[0]) or ""
    for spelling in ("ISO8601", *([guessed] if "%b" in guessed.lower() else []), *_CLOCKS, "mixed"):
        read = pd.to_datetime(unread, format=spelling, utc=True, errors="coerce")
        read = read[read.dt.year.between(1970, 2200)]
        times[read.index], unread = read.dt.tz_localize(None), unread.drop(read.index)
    for index in np.flatnonzero(np.isnat(times))[:1]:
        order = f", with the {'day' if day_first else 'month'} first"
        cause = f"is not a date and time{order * bool(_DAY_OR_MONTH.search(cells[index]))}"
        raise blame(int(index), f"{cause}; write it like 2023-11-16 18:15:46.68, or all as seconds")
    zoned = np.array([bool(_ZONE.search(text[-7:])) for text in texts])
    if zoned.any() != zoned.all():
        raise blame(int(zoned.argmin()), "is ambiguous: other rows have a time zone")
    return times.view(np.int64)


def day_orders(cells: Sequence[str], blame: Blame) -> list[bool]:
    """Whether the day comes first, in each way to read all of the dates."""
    found = (not _YEAR_FIRST.match(cell) and _DAY_OR_MONTH.search(cell) for cell in cells)
    dates = [(at, date) for at, date in enumerate(found) if date]
    orders = {False, True} if dates else {False}
    for index, date in dates:
        if not (orders := {order for order in orders if int(date[1 + order]) <= 12}):
            raise blame(index, "is ambiguous: no one order of day and month fits all the dates")
    return sorted(orders)
