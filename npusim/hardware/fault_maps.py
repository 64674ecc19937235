"""Reads a measured rate for each PE from a CSV or `.npy` file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npusim.base.errors import InputError
from npusim.base.numerals import is_number
from npusim.base.tables import Row, Sheet, about
from npusim.base.unread_columns import refuse_scaled_rates

_SPARE_CELLS = 100_000  # so that a map for another die is mostly named with its shape


def read_map(path: Path, shape: tuple[int, int, int]) -> np.ndarray:
    """The file has a line for each row of PEs, one unit below the other, or all three axes."""
    units, rows, cols = shape
    rates = _npy(path) if path.suffix.lower() == ".npy" else _grid(path, units * rows, cols)
    if rates.shape not in (shape, (units * rows, cols)):
        given = " × ".join(map(str, rates.shape)) or "a single number"
        wanted = f"{rows} × {cols}" if units == 1 else f"{units} × {rows} × {cols}"
        stacked = "" if units == 1 else f", or {units * rows} × {cols} with the units stacked"
        raise InputError(
            f"the map's shape is {given}, but this die's is {wanted}{stacked} (spares included)",
            path,
        )
    rates = np.array(rates, dtype=float).reshape(shape)
    for unit, row, col in np.argwhere(~((rates >= 0) & (rates <= 1)))[:1]:
        where = f"unit {unit}, row {row}, column {col}"
        raise InputError(f"the rate {rates[unit, row, col]} at {where} is outside 0 to 1", path)
    return rates


def _grid(path: Path, rows: int, cols: int) -> np.ndarray:
    """Without titles, or the labels of rows and columns that pandas and spreadsheets add."""
    sheet, room = Sheet(path, separators=";\t, "), 2 * (rows + 1) * (cols + 1) + _SPARE_CELLS
    header: Row = (0, [])
    body: list[Row] = []
    for line, cells in sheet:
        if (room := room - len(cells)) < 0:
            raise InputError(f"the map is far larger than this die's {rows} × {cols} PEs", path)
        if not (body and is_number(cells[0])):
            refuse_scaled_rates(sheet, [(line, cells)])
        may_be_label = len(cells) == cols + 1 and not cells[0].startswith("#")
        is_prose = sheet.separator == " " and not (may_be_label or is_number(cells[0]))
        if not body and (is_prose or not any(map(is_number, cells))):
            header = line, cells
        elif not sheet.is_comment((line, cells)):
            body.append((line, cells))
    if len(body) == rows + 1 and _are_counted(body[0][1][-cols:]):
        header = body.pop(0)
    if not body:
        raise InputError("expected rows of numbers", path)
    labels, width = [cells[0] for _, cells in body], len(body[0][1])
    skipped = int(width == cols + 1 and (_are_counted(labels) or not any(map(is_number, labels))))
    for line, names in ((header[0], header[1][-cols:]), (body[0][0], labels * skipped)):
        numbers = [list(map(int, re.findall(r"\d{1,9}", name))) for name in names]
        if len(names) in (rows, cols) and all(numbers) and numbers != sorted(numbers):
            raise InputError("the labels of rows and columns must count upwards", path, line)
    for line, cells in body:
        if len(cells) != width:
            cause = f"the row has {len(cells)} cells, and line {body[0][0]} has {width}"
            raise InputError(cause, path, line)
    flat = [cell for _, cells in body for cell in cells[skipped:]]

    def blame(index: int, cause: str) -> InputError:
        row, col = divmod(index, width - skipped)
        key = (f"cell {skipped + col + 1}",)
        return InputError(about(flat[index], cause), path, body[row][0], key)

    return sheet.numbers(flat, blame, 0, 1).reshape(len(body), -1)


def _are_counted(cells: Sequence[str]) -> bool:
    """From 0 or from 1, and past what could be a rate."""
    counts = (list(map(str, range(first, first + len(cells)))) for first in (0, 1))
    return len(cells) > 2 and [cell.strip() for cell in cells] in counts


def _npy(path: Path) -> np.ndarray:
    try:
        rates = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"this is not a .npy file of numbers: {error}", path) from None
    if rates.dtype.kind not in "biuf":
        raise InputError(f"the map holds {rates.dtype} values, not rates", path)
    return rates
