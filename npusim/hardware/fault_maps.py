"""Reads a measured rate for each PE from a CSV or `.npy` file."""

from pathlib import Path

import numpy as np

from npusim.errors import InputError
from npusim.hardware.fault_rates import DieShape
from npusim.tables import read_grid


def read_map(path: Path, shape: DieShape) -> np.ndarray:
    """The file has a line for each row of PEs, one unit below the other, or all three axes."""
    units, rows, cols = shape
    rates = _npy(path) if path.suffix.lower() == ".npy" else read_grid(path, 0, 1)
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


def _npy(path: Path) -> np.ndarray:
    try:
        rates = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"this is not a .npy file of numbers: {error}", path) from None
    if rates.dtype.kind not in "biuf":
        raise InputError(f"the map holds {rates.dtype} values, not rates", path)
    return rates
