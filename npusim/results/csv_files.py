"""Tables as CSV files, whose text no spreadsheet takes for a formula, and which read back alike.

Text that starts like a formula is written after an apostrophe, and so is text that starts with an
apostrophe, so that reading can always take one off.
"""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.base.errors import InputError
from npusim.base.progress import progress
from npusim.base.storage import atomic_file

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_RISKY_START = re.compile(r"\s*[=+\-@]|['\t\r\n]")
_ROWS_AT_A_TIME = 20_000
_TEXT, _GAPPY_TEXT, _ANY = "text", "text or missing", "any"
_MOST_CATEGORIES = 1000

ColumnType = str | list[str]
"""A NumPy type's name, one of the three above, or the values that a category may take."""


def guarded(cell: Any) -> Any:
    """One cell as it is written. Anything but text is left alone."""
    return f"'{cell}" if isinstance(cell, str) and _RISKY_START.match(cell) else cell


def unguarded(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) else cell


def csv_text(frame: "DataFrame", header: bool = True) -> str:
    # With this line ending, the writer quotes a cell that holds either character.
    return str(_with_text(frame, guarded).to_csv(index=False, header=header, lineterminator="\r\n"))


def rows_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """CSV for standard output, from rows that have the same keys. It needs no pandas."""
    writer = csv.writer(text := StringIO(), lineterminator="\n")
    writer.writerows(map(guarded, line) for line in (rows[0], *(row.values() for row in rows)))
    return text.getvalue()


def write_csv(path: str | Path, frame: "DataFrame") -> dict[str, ColumnType]:
    """Writes atomically. Returns the columns' types, for `read_csv`."""
    with (
        atomic_file(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        progress(f"Writing {draft.name}", len(frame)) as report,
    ):
        for start in range(0, max(1, len(frame)), _ROWS_AT_A_TIME):
            report(start)
            file.write(csv_text(frame.iloc[start : start + _ROWS_AT_A_TIME], header=not start))
    return {str(name): _type_of(column) for name, column in frame.items()}


def read_csv(path: str | Path, types: Mapping[str, ColumnType] | None = None) -> "DataFrame":
    """Reads what `write_csv` wrote. Without `types`, text that looks like a number becomes one."""
    import pandas as pd

    if types is not None and not types:
        return pd.DataFrame()
    known = {guarded(name): kind for name, kind in (types or {}).items()}
    dtypes = {
        name: "str" if _is_text(kind) else kind for name, kind in known.items() if kind != _ANY
    }
    never_empty = {name for name, kind in known.items() if _is_text(kind) and kind != _GAPPY_TEXT}
    # Before 3.1, pandas' default parser can miss a number's last digits.
    is_old = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    exact = {"float_precision": "round_trip"} if is_old else {}
    try:
        columns = pd.read_csv(path, nrows=0).columns
        frame = pd.read_csv(
            path,
            dtype=dtypes,
            keep_default_na=False,
            na_values={name: [""] for name in columns if name not in never_empty},
            skip_blank_lines=False,
            low_memory=False,
            **exact,
        )
    except OSError as error:
        raise InputError(f"can't read it: {error.strerror}", path) from None
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"this is not the table that npusim wrote: {error}", path) from None
    if missing := [name for name in known if name not in frame]:
        raise InputError(f"the column {missing[0]!r} is missing", path, 1)
    frame = _with_text(frame, unguarded)
    for name, kind in (types or {}).items():
        if isinstance(kind, list):  # a name that the user has edited stays, as a new category
            categories = list(dict.fromkeys([*kind, *frame[name].unique()]))
            frame[name] = pd.Categorical(frame[name], categories)
    return frame


def _is_text(kind: ColumnType) -> bool:
    return isinstance(kind, list) or kind in (_TEXT, _GAPPY_TEXT)


def _with_text(frame: "DataFrame", change: Callable[[Any], Any]) -> "DataFrame":
    import pandas as pd

    frame = frame.copy(deep=False)
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            frame[name] = column.cat.rename_categories(change)
        elif column.dtype.kind == "O":
            cells = [change(cell) for cell in column.tolist()]
            frame[name] = pd.Series(cells, column.index, column.dtype)
    return frame.rename(columns=change)


def _type_of(column: "Series") -> ColumnType:
    import pandas as pd

    if column.dtype.kind in "biuf":
        return str(column.dtype)
    is_category = isinstance(column.dtype, pd.CategoricalDtype)
    if pd.api.types.infer_dtype(column.cat.categories if is_category else column) != "string":
        return _ANY
    if column.hasnans:
        return _GAPPY_TEXT
    is_listed = is_category and len(column.cat.categories) <= _MOST_CATEGORIES
    return list(column.cat.categories) if is_listed else _TEXT
