"""The physical PEs that a placement runs on, and the seats of a layer's rows among them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np

Axis = Literal["units", "rows", "cols"]
Line = tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """Some of a die's units, and in each the rows and columns that work, in the order used."""

    units: Line
    rows: tuple[Line, ...]
    """For each of `units`; all equally long."""
    cols: tuple[Line, ...]

    @staticmethod
    @lru_cache(maxsize=64)
    def whole(units: int, rows: int, cols: int) -> "Region":
        return Region(
            tuple(range(units)), (tuple(range(rows)),) * units, (tuple(range(cols)),) * units
        )

    @cached_property
    def _hash(self) -> int:
        return hash((self.units, self.rows, self.cols))

    def __hash__(self) -> int:
        return self._hash

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.units), len(self.rows[0]), len(self.cols[0])

    def part(self, axis: Axis, start: int, stop: int) -> "Region":
        """A slice along one axis, such as a third of the columns."""
        cut = slice(start, stop)
        if axis == "units":
            return Region(self.units[cut], self.rows[cut], self.cols[cut])
        if axis == "rows":
            return Region(self.units, tuple(line[cut] for line in self.rows), self.cols)
        return Region(self.units, self.rows, tuple(line[cut] for line in self.cols))

    def shifted(self, units: int = 0, rows: int = 0, cols: int = 0) -> "Region":
        """The same PEs, with all work moved along each axis and wrapped around."""
        return Region(
            _rotated(self.units, units),
            _rotated(tuple(_rotated(line, rows) for line in self.rows), units),
            _rotated(tuple(_rotated(line, cols) for line in self.cols), units),
        )

    def take(self, per_pe: "np.ndarray") -> "np.ndarray":
        """A die's values for these PEs, as an array of this region's `shape`."""
        import numpy as np

        if len(set(self.rows)) == len(set(self.cols)) == 1:  # several times as fast
            return per_pe.take(self.units, 0).take(self.rows[0], 1).take(self.cols[0], 2)
        units, rows, cols = np.array(self.units), np.array(self.rows), np.array(self.cols)
        return per_pe[units[:, None, None], rows[:, :, None], cols[:, None, :]]


def _rotated(items: tuple, by: int) -> tuple:
    by %= len(items)
    return items[by:] + items[:by]


@dataclass(frozen=True)
class Seating:
    """Where the rows of a weight matrix (the N outputs) and its folds sit. It costs no time."""

    slots: Line
    """For each row, its fold across N times the array's columns, plus its column. Idle columns
    of the last fold may be used."""
    fold_units: Line | None = None
    """For each fold, its unit within the team. No unit gets more folds than the busiest had."""
