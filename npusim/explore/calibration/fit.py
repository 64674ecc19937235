"""Finds the overheads under which an NPU takes its measured times.

Time is piecewise linear in each overhead's *cost*: a time, a slowdown, or the inverse of a rate
or a share. So a few linear solves, each on slopes from the simulator, find them all.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from npusim.base.documents import merged
from npusim.base.progress import progress
from npusim.explore.calibration.measurements import Measurement
from npusim.hardware.npu import Npu
from npusim.hardware.overheads import OVERHEADS, Measure
from npusim.hardware.presets import with_changes

PARAMETERS: dict[str, Measure] = OVERHEADS | {"array.load_rate": "rate"}
_ROWS_OF_A_FILE = 160
_MOST_SOLVES = 8
_PADDINGS = (1, 8, 16, 32, 64, 128, 256)
# A parameter that gains less than this share of the error stays as the user gave it.
_LEAST_GAIN = 0.01
_NEGLIGIBLE_ERROR = 2e-4
# Errors above this count by their size and not their square, so outliers don't steer the fit.
_SMOOTHING = 0.1
# Between overheads that explain the same, this prefers those nearest to the given ones.
_PULL = 0.05
_MOST_COST = 1000
# A parameter is pinned down if its standard error is below this share of its cost.
_PINNED = 0.5
_LEAST_NOISE = 0.01


class Fit(NamedTuple):
    npu: Npu
    not_pinned: list[str]
    """Parameters that the rows don't show, or can't tell apart from others."""


def settings_of(npu: Npu, keys: Collection[str] = PARAMETERS) -> dict[str, Any]:
    """These dotted keys' values, as a study would write them."""
    settings = npu.model_dump()
    return {key: reduce(dict.__getitem__, key.split("."), settings) for key in keys}


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted keys."""
    branches = (
        reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        for key, value in values.items()
    )
    return reduce(merged, branches, {})


def _cost(key: str, value: float | None) -> float:
    if PARAMETERS[key] in ("share", "rate"):
        return 1 / value if value else 0.0
    return value or 0.0


def _setting(key: str, cost: float) -> Any:
    """Three digits are more than measurements can tell."""
    match PARAMETERS[key]:
        case "time":
            return f"{round(cost, 12):.3g} s"
        case "share":
            return float(f"{1 / cost:.3g}") if cost >= 1 else None
        case "rate":
            return float(f"{1 / cost:.3g}") if cost * _MOST_COST >= 1 else None
    return float(f"{cost:.3g}")


def _softened(errors: np.ndarray) -> np.ndarray:
    return errors / (1 + (errors / _SMOOTHING) ** 2) ** 0.25


class _Problem:
    """Costs are counted in `units`, which are of the size that each is likely to have."""

    def __init__(
        self, npu: Npu, rows: Sequence[Measurement], keys: list[str], least: Mapping[str, float]
    ) -> None:
        self.npu, self.rows, self.keys = npu, rows, keys
        self.times_us = np.array([row.time_us for row in rows])
        sizes = Counter(row.source for row in rows)
        self.weights = np.array([row.weight / sizes[row.source] for row in rows])
        self.weights /= self.weights.sum()
        per_layer_s = min(
            row.time_us / 1e6 / sum(row.model.network(row.passes[0]).counts) / len(row.passes)
            for row in rows
        )
        measures = np.array([PARAMETERS[key] for key in keys])
        self.units = np.where(measures == "time", per_layer_s / 2, 1.0)
        self.given = np.array([_cost(key, attrgetter(key)(npu)) for key in keys]) / self.units
        self.lowest = np.isin(measures, ("share", "slowdown")).astype(float)
        self.highest = np.where(measures == "time", np.inf, _MOST_COST)
        for at, key in enumerate(keys):
            if key in least:
                self.highest[at] = max(1 + 1e-9, 1 / least[key])
            if key == "array.tap_rate":  # a pixel a cycle feeds a plain GEMM
                self.highest[at] = 1

    def at(self, costs: np.ndarray) -> Npu:
        changes = {
            key: _setting(key, cost * unit)
            for key, cost, given, unit in zip(self.keys, costs, self.given, self.units, strict=True)
            if cost != given
        }
        return with_changes(self.npu, nested(changes))

    def errors(self, costs: np.ndarray) -> np.ndarray:
        npu = self.at(costs)
        return np.array([row.simulated_us(npu) for row in self.rows]) / self.times_us - 1

    def mean(self, errors: np.ndarray) -> float:
        """Their root mean square while they are small, and less than that once they aren't."""
        return float(np.sqrt(self.weights @ _softened(errors) ** 2))

    def slopes(self, costs: np.ndarray, errors: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Over steps that are long enough to see past rounding, and past a change of bottleneck."""
        slopes = np.zeros((len(errors), len(costs)))
        for at in np.flatnonzero(free):
            step = 0.15 * max(costs[at], 1) * (-1 if self.keys[at] == "array.tap_rate" else 1)
            moved = costs.copy()
            moved[at] = max(costs[at] + step, self.lowest[at]) if costs[at] + step > 0 else 1
            slopes[:, at] = (self.errors(moved) - errors) / (moved[at] - costs[at])
        return slopes

    def solve(self, costs: np.ndarray, errors: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The best costs if errors were linear in them."""
        seen, solved = slopes.any(axis=0), costs.copy()
        if not seen.any():
            return solved
        pull = _PULL * self.mean(errors) / np.maximum(self.given[seen], 2)

        def residuals(x: np.ndarray) -> np.ndarray:
            linear = errors + slopes[:, seen] @ (x - costs[seen])
            return np.r_[np.sqrt(self.weights) * _softened(linear), pull * (x - self.given[seen])]

        bounds = self.lowest[seen], self.highest[seen]
        solved[seen] = least_squares(residuals, costs[seen].clip(*bounds), bounds=bounds).x
        return solved


class _Point(NamedTuple):
    costs: np.ndarray
    errors: np.ndarray
    mean: float

    def beats(self, other: "_Point") -> bool:
        return self.mean < other.mean * (1 - _LEAST_GAIN) - _NEGLIGIBLE_ERROR


def _point(problem: _Problem, costs: np.ndarray) -> _Point:
    errors = problem.errors(costs)
    return _Point(costs, errors, problem.mean(errors))


def _step(problem: _Problem, point: _Point, slopes: np.ndarray) -> _Point:
    """Towards the linear solution, as far as that lowers the error."""
    goal = problem.solve(point.costs, point.errors, slopes)
    for share in (1, 0.5, 0.2):
        tried = _point(problem, point.costs + share * (goal - point.costs))
        if tried.mean < point.mean:
            return tried
    return point


def _descend(problem: _Problem, start: np.ndarray, free: np.ndarray) -> tuple[_Point, np.ndarray]:
    point = _point(problem, start)
    for _ in range(_MOST_SOLVES):
        slopes = problem.slopes(point.costs, point.errors, free)
        before, point = point, _step(problem, point, slopes)
        if point.mean > before.mean * (1 - _LEAST_GAIN / 5) - _NEGLIGIBLE_ERROR / 5:
            break
    return point, slopes


def _search(problem: _Problem) -> tuple[_Point, np.ndarray]:
    """With and without a step for the operands, since no slope leads from one to the other."""
    # An overhead that is off may have no slope there, so each starts from a little of it.
    start = np.where(problem.given > 0, problem.given, 1).clip(problem.lowest, problem.highest)
    is_step = np.array(problem.keys) == "call.operand_efficiency"
    found = _descend(problem, start, np.ones_like(is_step))
    if not is_step.any():
        return found
    without = _descend(problem, start * ~is_step, ~is_step)
    as_given, other = (found, without) if problem.given[is_step] else (without, found)
    return other if other[0].beats(as_given[0]) else as_given


def _pad(problem: _Problem, point: _Point, slopes: np.ndarray) -> tuple[_Point, bool]:
    """Padding has no slope, so each is tried. Also says whether the rows tell the best apart."""
    npu, given = problem.npu, problem.npu.array.pad_to
    tried = {given: point}
    for pad_to in sorted({*_PADDINGS} - {given}):
        problem.npu = with_changes(npu, {"array": {"pad_to": pad_to}})
        tried[pad_to] = _step(problem, _point(problem, point.costs), slopes)
    best = min(tried, key=lambda each: tried[each].mean)
    best = best if tried[best].beats(point) else given
    problem.npu = with_changes(npu, {"array": {"pad_to": best}})
    return tried[best], all(tried[best].beats(tried[each]) for each in tried if each != best)


def _prune(problem: _Problem, point: _Point, slopes: np.ndarray) -> _Point:
    """Gives back their given values to the parameters that the others can do without."""
    best, slopes = point, slopes.copy()
    effects = problem.weights @ np.abs(slopes * (point.costs - problem.given))
    for at in effects.argsort():
        if problem.given[at] > problem.highest[at] or point.costs[at] == problem.given[at]:
            continue
        costs, others = point.costs.copy(), slopes.copy()
        costs[at], others[:, at] = problem.given[at], 0
        tried = _point(problem, costs)
        if best.beats(tried):
            tried = _step(problem, tried, others)
        if not best.beats(tried):
            point, slopes = tried, others
    return point


def _not_pinned(problem: _Problem, point: _Point, slopes: np.ndarray) -> list[str]:
    """By each cost's standard error, were the remaining errors noise."""
    relative = slopes * np.maximum(point.costs, 1) / max(point.mean, _LEAST_NOISE)
    variances = np.linalg.inv(relative.T @ relative + 1e-6 * np.eye(len(point.costs))).diagonal()
    return [key for key, each in zip(problem.keys, variances, strict=True) if each > _PINNED**2]


def _spread(rows: Sequence[Measurement]) -> list[Measurement]:
    """A sample of each file, evenly from its quickest row to its slowest."""
    sample = []
    for source in dict.fromkeys(row.source for row in rows):
        own = sorted((row for row in rows if row.source == source), key=attrgetter("time_us"))
        ranks = np.linspace(0, len(own) - 1, min(_ROWS_OF_A_FILE, len(own))).round()
        sample += [own[rank] for rank in ranks.astype(int)]
    return sample


def fit(
    npu: Npu,
    rows: Sequence[Measurement],
    least_shares: Mapping[str, float],
    keys: Collection[str] = PARAMETERS,
) -> Fit:
    """Least relative error, file by file. Some efficiencies have `least_shares`."""
    smooth = [key for key in keys if PARAMETERS[key] != "multiple"]
    problem = _Problem(npu, _spread(rows), smooth, least_shares)
    with progress("Calibrating", 3) as report:
        point, slopes = _search(problem)
        report(1)
        not_pinned = []
        if "array.pad_to" in keys:
            padded, is_pinned = _pad(problem, point, slopes)
            not_pinned = [] if is_pinned else ["array.pad_to"]
            if padded is not point:
                point, slopes = _descend(problem, padded.costs, np.abs(slopes).sum(axis=0) > 0)
        report(2)
        not_pinned += _not_pinned(problem, point, slopes)
        return Fit(problem.at(_prune(problem, point, slopes).costs), not_pinned)
