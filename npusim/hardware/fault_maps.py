"""Reads a measured rate for each PE from a CSV or `.npy` file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from npusim.errors import InputError
from npusim.hardware.fault_rates import DieShape
from npusim.numerals import is_number
from npusim.tables import Row, Sheet, read_grid

_SPARE_CELLS = 100_000  # so that a map for another die is mostly named with its shape


def read_map(path: Path, shape: DieShape) -> np.ndarray:
    """The file has a line for each row of PEs, one unit below the other, or all three axes."""
    units, rows, cols = shape
    is_npy = path.suffix.lower() == ".npy"
    rates = _npy(path) if is_npy else read_grid(_Unlabelled(path, units * rows, cols), 0, 1)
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


class _Unlabelled(Sheet):
    """Without the names or numbers of rows and columns, which pandas and spreadsheets add."""

    def __init__(self, path: Path, rows: int, cols: int) -> None:
        super().__init__(path, separators=";\t, ")
        self._rows, self._cols = rows, cols

    def __iter__(self) -> Iterator[Row]:
        lines, room = [], 2 * (self._rows + 1) * (self._cols + 1) + _SPARE_CELLS
        for row in (each for each in super().__iter__() if any(map(is_number, each[1]))):
            lines.append(row)
            if (room := room - len(row[1])) < 0:
                cause = f"the map is far larger than this die's {self._rows} × {self._cols} PEs"
                raise InputError(cause, self.path)
        if len(lines) == self._rows + 1 and _are_counted(lines[0][1][-self._cols :]):
            del lines[0]
        labels = [cells[0] for _, cells in lines]
        has_labels = _are_counted(labels) or not any(map(is_number, labels))
        if has_labels and all(len(cells) == self._cols + 1 for _, cells in lines):
            return ((line, cells[1:]) for line, cells in lines)
        return (row for row in super().__iter__() if lines and row[0] >= lines[0][0])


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
