"""Users' CSV files, as people type them and spreadsheets save them.

`read_table` finds columns by name, `read_grid` reads bare numbers, and `Sheet` gives the rows as
they are. Every error names the file and the line.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path

import numpy as np

from npusim.errors import InputError
from npusim.numerals import Blame, decimal_mark, is_number, parse_numbers
from npusim.storage import read_text

MAX_BYTES = 100_000_000
MAX_ROWS = 2_000_000
MAX_CELLS = 20_000_000
MAX_COLUMNS = 65_536
MAX_LINE_CHARACTERS = 4_000_000
MAX_WHOLE = 10**15  # exact as a float

_HEAD_ROWS = 200
_HEAD_CHARACTERS = 100_000
_NOT_IN_NAMES = re.compile(r"[\W_]+")

Row = tuple[int, list[str]]
"""A line number and the cells there."""


def column_key(name: str) -> str:
    """What is left of a header without case, spaces and marks: 'Time (µs)' is `time_us`."""
    return _NOT_IN_NAMES.sub("", name.casefold().replace("μ", "u"))


class Sheet:
    """The rows of a file, split at whichever separator gives the most numbers and `names`."""

    def __init__(
        self,
        path: Path,
        names: Iterable[str] = (),
        separators: str = ";\t,",
        most_rows: int | None = None,
    ) -> None:
        self.path, self._text = path, read_text(path, MAX_BYTES)
        self.line_count = max(map(self._text.count, "\r\n"))
        most_rows = most_rows or MAX_ROWS
        if self.line_count > most_rows + 1:  # and the header
            raise InputError(f"the file is past the limit of {most_rows:,} rows", path)
        if max(map(self._text.count, separators)) > MAX_CELLS:
            raise InputError(f"the file is past the limit of {MAX_CELLS:,} cells", path)
        self._names, self._separators = tuple(names), separators

    def __eq__(self, other: object) -> bool:
        """The same file with the same text, so that a sheet can key a cache."""
        return isinstance(other, Sheet) and (self.path, self._text) == (other.path, other._text)

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def separator(self) -> str:
        keys = set(map(column_key, self._names))
        sample = self._text[:_HEAD_CHARACTERS].splitlines()[:_HEAD_ROWS]

        def merit(separator: str) -> tuple[int, bool]:
            rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
            cells = (cell for row in rows if len(row) > 1 for cell in row)
            known = sum(is_number(cell) or column_key(cell) in keys for cell in cells)
            return known, not known and separator == ","

        return max(self._separators, key=merit)

    def __iter__(self) -> Iterator[Row]:
        """Rows that hold something, without their trailing empty cells."""
        lines = self._lines()
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if len(cells) > MAX_COLUMNS:
                    cause = f"the row is past the limit of {MAX_COLUMNS:,} cells"
                    raise InputError(cause, self.path, line)
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"bad CSV, check the quotes: {error}", self.path, line) from None

    def _lines(self) -> Iterator[str]:
        # StringIO would take four bytes for each character.
        with TextIOWrapper(BytesIO(self._text.encode()), "utf-8", newline="") as file:
            for number, line in enumerate(file, 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    cause = f"the line is past the limit of {MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(cause, self.path, number)
                yield line

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, where a header can be."""
        rows, cells = [], 0
        for row in islice(self, _HEAD_ROWS):
            rows.append(row)
            if (cells := cells + len(row[1])) > _HEAD_CHARACTERS:
                break
        return rows

    def is_comment(self, row: Row) -> bool:
        line, cells = row
        if not cells[0].startswith("#"):
            return False
        if any(map(is_number, cells[1:])):
            cause = "a row with numbers that starts with '#' is ambiguous; remove it or the '#'"
            raise InputError(cause, self.path, line)
        return True

    def numbers(
        self,
        cells: Sequence[str],
        blame: Blame,
        least: float = 0,
        most: float = np.inf,
        whole: bool = False,
    ) -> np.ndarray:
        """Finite numbers from `least` to `most`, from cells that share one way to spell them."""
        values = self._parse(cells, blame, whole)
        most = min(most, MAX_WHOLE) if whole else most
        for wrong, cause in (
            (~np.isfinite(values), "is not finite"),
            (values < least, f"is less than {least:g}" if least else "is negative"),
            (values > most, f"is past the limit of {most:,.0f}" if most > 1 else f"is over {most}"),
            (whole & (values != np.floor(values)), "is not a whole number"),
        ):
            if wrong.any():
                index = int(wrong.argmax())
                raise blame(index, f"{cells[index].strip()!r:.60} {cause}")
        return values.astype(np.int64) if whole else values

    def _parse(self, cells: Sequence[str], blame: Blame, whole: bool) -> np.ndarray:
        # Where semicolons separate, or commas mark decimals, 1.000 can be a thousand.
        may_group = self.separator == ";" or (whole and self._decimal_mark == ",")
        if not (may_group and any("." in cell for cell in cells)):
            with suppress(ValueError):
                return np.fromiter(map(float, cells), float, len(cells))
        return parse_numbers(cells, blame, whole, self._decimal_mark)

    @cached_property
    def _decimal_mark(self) -> str | None:
        return decimal_mark(cell for _, row in self.head for cell in row)


@dataclass(frozen=True)
class Table:
    """Named columns. Ask for one as it was named to `read_table`; `name in table` tests for it."""

    sheet: Sheet
    header: Row
    keys: list[str]
    """Each column's `column_key`."""
    lines: list[int]
    """Each row's line in the file."""
    cells: list[str]
    """Row after row."""

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column_key(column) in self.keys

    def error(self, row: int, column: str, cause: str) -> InputError:
        return InputError(cause, self.sheet.path, self.lines[row], (column,) if column else ())

    def texts(self, column: str) -> list[str]:
        return [cell.strip() for cell in self._column(column)]

    def numbers(
        self,
        column: str,
        least: float = 0,
        most: float = np.inf,
        *,
        whole: bool = False,
        default: int | None = None,
    ) -> np.ndarray:
        """Floats, or integers if `whole`. A `default` fills empty cells or an absent column."""
        if default is not None and column not in self:
            return np.full(len(self), default, np.int64 if whole else float)
        cells = self._column(column)
        if default is not None:
            cells = [cell.strip() or str(default) for cell in cells]
        return self.sheet.numbers(
            cells, lambda row, cause: self.error(row, column, cause), least, most, whole
        )

    def _column(self, column: str) -> list[str]:
        key = column_key(column)
        if self.keys.count(key) != 1:
            cause = "two columns have this name" if key in self.keys else "no such column"
            raise InputError(cause, self.sheet.path, self.header[0], (column,))
        return self.cells[self.keys.index(key) :: len(self.keys)]


def find_header(
    sheet: Sheet, layouts: Sequence[Sequence[str]], aliases: Mapping[str, str] | None = None
) -> tuple[Row, list[str]] | None:
    """The first row that names every column of a layout, and the keys of all its cells."""
    renamed = {column_key(other): column_key(name) for other, name in (aliases or {}).items()}
    for row in sheet.head:
        given = [column_key(cell) for cell in row[1]]
        unused = renamed.keys() - {other for other, key in renamed.items() if key in given}
        keys = [renamed[key] if key in unused else key for key in given]
        if any(set(map(column_key, layout)) <= set(keys) for layout in layouts):
            return row, keys
    return None


def read_table(
    source: Path | Sheet, *layouts: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Table:
    """The rows under the header, which has the columns of one of `layouts`, and perhaps more.

    `aliases` maps other names of a column to its own. Titles above the header, empty rows,
    comments and repeats of the header are passed over.
    """
    names = [*(name for layout in layouts for name in layout), *(aliases or ())]
    sheet = source if isinstance(source, Sheet) else Sheet(source, names)
    found = find_header(sheet, layouts, aliases)
    if not found:
        raise _no_header(sheet, layouts)
    header, keys = found
    if len(keys) * sheet.line_count > MAX_CELLS:
        raise InputError(f"the file is past the limit of {MAX_CELLS:,} cells", sheet.path)
    table, (start, titles), width = Table(sheet, header, keys, [], []), header, len(keys)
    for line, cells in sheet:
        if (
            line <= start
            or cells == titles
            or ("#" in cells[0] and sheet.is_comment((line, cells)))
        ):
            continue
        if len(cells) > width:
            raise InputError(
                f"the row has {len(cells)} cells, its header {width}", sheet.path, line
            )
        table.lines.append(line)
        table.cells.extend(cells if len(cells) == width else cells + [""] * (width - len(cells)))
    if not table.lines:
        raise InputError("there are no rows under the header", sheet.path, start)
    return table


def _no_header(sheet: Sheet, layouts: Sequence[Sequence[str]]) -> InputError:
    """Blames the row that comes nearest to a header."""
    wanted = "expected a header with " + " or ".join(",".join(layout) for layout in layouts)
    if not sheet.head:
        return InputError(f"the file is empty; {wanted}", sheet.path)
    nearest, line, cause = 0, sheet.head[0][0], wanted
    for row_line, cells in sheet.head:
        keys = set(map(column_key, cells))
        for layout in layouts:
            missing = [name for name in layout if column_key(name) not in keys]
            if len(layout) - len(missing) > nearest:
                nearest, line = len(layout) - len(missing), row_line
                cause = f"the column {missing[0]!r} is missing; {wanted}"
    return InputError(cause, sheet.path, line)


def read_grid(source: Path | Sheet, least: float = 0, most: float = np.inf) -> np.ndarray:
    """A rectangle of bare numbers, perhaps under a title. Spaces may separate them too."""
    sheet = source if isinstance(source, Sheet) else Sheet(source, separators=";\t, ")
    lines: list[int] = []
    cells: list[str] = []
    width = 0
    for line, row in sheet:
        is_title = not lines and (
            not any(map(is_number, row)) or (sheet.separator == " " and not is_number(row[0]))
        )
        if is_title or sheet.is_comment((line, row)):
            continue
        width = width or len(row)
        if len(row) != width:
            cause = f"the row has {len(row)} cells, and line {lines[0]} has {width}"
            raise InputError(cause, sheet.path, line)
        lines.append(line)
        cells += row
    if not lines:
        raise InputError("expected rows of numbers", sheet.path)

    def blame(index: int, cause: str) -> InputError:
        return InputError(cause, sheet.path, lines[index // width], (f"cell {index % width + 1}",))

    return sheet.numbers(cells, blame, least, most).reshape(len(lines), width)
