"""Numbers as people and spreadsheets spell them: with either decimal mark, and grouped or not."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npusim.errors import InputError

_GROUPING = "'’ \u00a0\u2009\u202f"
# The spelling of a number, for each decimal mark. The other mark may group thousands.
_SPELLINGS = {
    mark: re.compile(
        rf"\s*[+-]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+|\d*)"
        rf"(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?\s*"
    )
    for mark, other in (".,", ",.")
}
_TO_PLAIN = {mark: str.maketrans(mark, ".", other + _GROUPING) for mark, other in (".,", ",.")}

Blame = Callable[[int, str], InputError]
"""Makes the error for the cell at an index, given the cause."""


def is_number(cell: str) -> bool:
    return any(spelling.fullmatch(cell) for spelling in _SPELLINGS.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that these cells prove, if any."""
    fits = ([mark for mark, rule in _SPELLINGS.items() if rule.fullmatch(c)] for c in cells)
    proven = {marks[0] for marks in fits if len(marks) == 1}
    return proven.pop() if len(proven) == 1 else None


def parse_numbers(cells: Sequence[str], blame: Blame, whole: bool, mark: str | None) -> np.ndarray:
    """From cells that share one spelling. `mark` settles those that read two ways."""
    readings = {
        each: np.array([float(cell.translate(_TO_PLAIN[each])) for cell in cells])
        for each, spelling in _SPELLINGS.items()
        if all(map(spelling.fullmatch, cells))
    }
    if not readings:
        raise _misspelt(cells, blame)
    fitting = [each for each in readings.values() if not whole or (each == each.round()).all()]
    if len(fitting) < 2 or (fitting[0] == fitting[1]).all():
        return (fitting or list(readings.values()))[0]
    if mark:
        return readings[mark]
    index = int((fitting[0] != fitting[1]).argmax())
    small, large = sorted(each[index] for each in fitting)
    cause = f"{cells[index]!r} is ambiguous; write {small:.4f} or {large:.0f}"
    raise blame(index, cause)


def _misspelt(cells: Sequence[str], blame: Blame) -> InputError:
    """The error for the first cell that no one spelling of numbers reaches."""
    index = max(
        next(index for index, cell in enumerate(cells) if not spelling.fullmatch(cell))
        for spelling in _SPELLINGS.values()
    )
    cell = cells[index].strip()
    if is_number(cell):
        return blame(index, f"{cell!r:.60} has another decimal mark than the numbers before it")
    return blame(index, f"{cell!r:.60} is not a number" if cell else "the cell is empty")
