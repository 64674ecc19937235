"""The odds of a vote's outcomes, from the replicas' placements and the die. Needs no weights.

Wrong values are taken never to agree, so an element is unsettled until two of its runs are
clean. The alarms are therefore an upper bound.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from npusim.compiler.odds import element_odds, flaws_on
from npusim.compiler.plan import Target
from npusim.hardware.die import CERTAIN_HAZARD
from npusim.networks.layer import Layer
from npusim.protections.redundancy.base import NEGLIGIBLE
from npusim.protections.redundancy.damage import odds_of_equal_damage
from npusim.protections.redundancy.replicas import Replicas


class Attempt(NamedTuple):
    runs: range
    """By number, which fixes their PEs and their hits."""
    keeps_votes: bool = False
    """The earlier runs vote again, beside these."""
    keeps_winners: bool = True
    """Elements that are settled stay so."""


class Outcomes(NamedTuple):
    hazards: list[float]
    """For each attempt, −ln of the odds that it or an earlier one ends without an alarm."""
    corrected: float
    undetected: float


def hazard_of_any(counts: np.ndarray, odds: np.ndarray) -> float:
    """−ln of the odds that none of the elements suffers, given the odds in each class."""
    return float(counts @ hazards_of(odds))


def hazards_of(odds: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.minimum(-np.log1p(-np.minimum(odds, 1)), CERTAIN_HAZARD)


class _Count(NamedTuple):
    """By class, the odds that none of an element's runs so far was clean, and that one was."""

    none: np.ndarray | float = 1.0
    one: np.ndarray | float = 0.0

    def after(self, wrong: Sequence[np.ndarray]) -> "_Count":
        none, one = self
        for odds in wrong:
            none, one = none * odds, one * odds + none * (1 - odds)
        return _Count(none, one)

    def before(self, attempt: Attempt) -> "_Count":
        if attempt.keeps_votes:
            return self
        return _Count(self.unsettled if attempt.keeps_winners else 1.0)

    @property
    def unsettled(self) -> np.ndarray:
        return np.asarray(self.none + self.one)


class _Runs:
    """For each run of a layer, the odds that it makes an element wrong unlike the others."""

    def __init__(self, layer: Layer, placements: Replicas, target: Target) -> None:
        self._layer, self._placements, self._target = layer, placements, target
        self._shares_pes = placements[0] is placements[1]
        first = element_odds(layer, [placements[0]], target)
        self.counts = first.counts
        self.always_wrong = (first.broken[0] > 0) * float(self._shares_pes)
        self._first = first.transient[0] if self._shares_pes else first.hit[0]

    def __getitem__(self, run: int) -> np.ndarray:
        if self._shares_pes or not run:
            return self._first
        return element_odds(self._layer, [self._placements[run]], self._target).hit[0]


def vote_odds(
    layer: Layer, placements: Replicas, attempts: Sequence[Attempt], target: Target
) -> Outcomes:
    runs = _Runs(layer, placements, target)
    counts, first = runs.counts, [runs[run] for run in attempts[0].runs]
    count = _Count().after(first)
    hazards = [hazard_of_any(counts, count.unsettled)]
    clean = np.prod([1 - odds for odds in first], axis=0)
    outvoted = 1 - clean / np.maximum(1 - count.unsettled, np.maximum(clean, NEGLIGIBLE))
    for attempt in attempts[1:]:
        count, before = (
            count.before(attempt),
            1 if attempt.keeps_winners else -np.expm1(-hazards[-1]),
        )
        guess = count.after(first[-len(attempt.runs) :])  # shifted runs fare much like these
        if before * (counts @ guess.unsettled) < NEGLIGIBLE:
            hazards.append(0.0)
            break
        count = count.after([runs[run] for run in attempt.runs])
        hazard = hazard_of_any(counts, count.unsettled)
        hazards.append(hazard if before == 1 else float(hazards_of(before * -np.expm1(-hazard))))
    voters = first if len(first) > 2 or len(attempts) == 1 else [*first, runs[2]]
    alike = odds_of_equal_damage(flaws_on(layer, target), placements[0], target.formats)
    passes = alike * sum(a * b for a, b in combinations(voters, 2)) + runs.always_wrong
    any_outvoted = -np.expm1(-hazard_of_any(counts, outvoted)) if len(first) > 2 else 0
    return Outcomes(hazards, float(any_outvoted), float(-np.expm1(-hazard_of_any(counts, passes))))
