"""Pareto fronts. Each row is a point, and every column is to be minimised."""

import numpy as np

_MARGIN = 0.1


def on_front(costs: np.ndarray) -> np.ndarray:
    """Whether no other point is as good in every column and better in one."""
    distinct, places = np.unique(costs, axis=0, return_inverse=True)
    kept = np.zeros(len(distinct), bool)
    # They are sorted, so only an earlier point can beat a later one.
    if costs.shape[1] <= 2:
        last = distinct[:, -1]
        kept[:1], kept[1:] = True, last[1:] < np.minimum.accumulate(last)[:-1]
    else:
        left = np.arange(len(distinct))
        while len(left):
            kept[left[0]] = True
            left = left[(distinct[left] < distinct[left[0]]).any(axis=1)]
    return kept[places.ravel()]


def reference_of(front: np.ndarray) -> np.ndarray:
    """A tenth of the front's extent beyond its worst values."""
    worst, extent = front.max(axis=0), np.ptp(front, axis=0)
    return np.asarray(worst + _MARGIN * np.where(extent > 0, extent, np.abs(worst) + (worst == 0)))
