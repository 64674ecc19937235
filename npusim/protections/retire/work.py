"""Retiring rows and columns: the layer folds onto what is left, which costs time."""

from functools import lru_cache
from typing import ClassVar

import numpy as np
from pydantic import PrivateAttr

from npusim.base.errors import InputError
from npusim.base.spec import Fraction, Whole
from npusim.compiler.hooks import Numerics
from npusim.compiler.placement import Placement
from npusim.compiler.plan import LayerPlan, Purpose, Target
from npusim.compiler.protection import Evaluator, Precedence, Protection
from npusim.compiler.region import Region
from npusim.hardware.die import Die
from npusim.networks.layer import Layer
from npusim.networks.model import Model
from npusim.protections.self_test import known_die


class Retire(Protection):
    """Stops using each unit's worst rows or columns. Spares stand in for them while they last.

    With no option, it retires as many lines as there are spares, which costs nothing, or else
    the worst column, if any PE is faulty.
    """

    kind: str = "retire"
    precedence: ClassVar[Precedence] = Precedence.RETIRE
    ignores_timing: ClassVar[bool] = True

    rows: Whole | None = None
    """Rows to retire in each unit."""
    cols: Whole | None = None
    """Columns to retire in each unit."""
    above: Fraction | None = None
    """Instead, retire as many columns as it takes to leave no PE with a higher rate in use."""

    _region: Region | None = PrivateAttr(None)

    def prepare(self, model: Model, target: Target, evaluator: Evaluator | None) -> "Retire":
        array, die = target.npu.array, known_die(target)
        rows = array.spare_rows if self.rows is None else self.rows
        cols = array.spare_cols if self.cols is None else self.cols
        if self.above is not None and self.cols is not None:
            raise InputError("give `cols` or `above`, but not both", key=("above",))
        if (self.rows, self.cols, self.above) == (None, None, None) and not rows + cols:
            cols = int(die.rates.any())
        for key, retired, built in (("rows", rows, die.shape[1]), ("cols", cols, die.shape[2])):
            if retired >= built:
                raise InputError(f"retiring {retired} of {built} would leave none", key=(key,))
        prepared = self.model_copy()
        prepared._region = _best_region(die, (array.rows, array.cols), (rows, cols), self.above)
        return prepared

    def rewrite(self, plan: LayerPlan, target: Target, decoding: bool) -> LayerPlan:
        assert plan.placement and self._region
        placement = plan.placement.within(self._region)
        steps = target.rerun(plan, placement, Purpose.LAYER), *plan.steps[1:]
        return plan._replace(placement=placement, steps=steps)

    def numerics(self) -> Numerics:
        assert self._region
        return _Within(self._region)


class _Within(Numerics):
    def __init__(self, region: Region) -> None:
        self._region = region

    def place(self, layer: Layer, placement: Placement) -> Placement:
        return placement.within(self._region)


@lru_cache(maxsize=1)
def _best_region(
    die: Die, size: tuple[int, int], retired: tuple[int, int], above: float | None
) -> Region:
    """Units run in step, so all keep equally many lines, and spares that aren't needed idle."""
    rows, cols = (
        min(n, built - out) for n, built, out in zip(size, die.shape[1:], retired, strict=True)
    )
    kept = [_best_lines(unit, rows, cols) for unit in die.rates]
    if above is not None:
        is_bad = [
            (unit[list(lines[0])] > above).any(axis=0)
            for unit, lines in zip(die.rates, kept, strict=True)
        ]
        cols = min(cols, *(int(np.count_nonzero(~each)) for each in is_bad))
        if not cols:
            raise InputError(f"every column of a unit has a PE above {above}", key=("above",))
        good = (np.flatnonzero(~each)[:cols].tolist() for each in is_bad)
        kept = [(lines[0], tuple(each)) for lines, each in zip(kept, good, strict=True)]
    return Region(tuple(range(len(kept))), *map(tuple, zip(*kept, strict=True)))


def _best_lines(rates: np.ndarray, rows: int, cols: int) -> tuple[tuple[int, ...], ...]:
    """Takes out the worst line of what is left, again and again; of equals, the last."""
    left, sizes = [np.arange(size) for size in rates.shape], (rows, cols)
    totals = [rates.sum(axis=1), rates.sum(axis=0)]
    while axes := [axis for axis in (0, 1) if len(left[axis]) > sizes[axis]]:
        axis = max(axes, key=lambda each: totals[each][left[each]].max())
        worst = left[axis][::-1][totals[axis][left[axis][::-1]].argmax()]
        left[axis] = left[axis][left[axis] != worst]
        totals[1 - axis] -= rates.take(worst, axis)
    return tuple(tuple(each.tolist()) for each in left)
