"""Measures what share of a layer's hits a check can see. Imports no torch.

Shapes can't tell: a stuck bit may have had that value already, rounding may wipe out a flipped
one, and a tolerance lets small errors pass.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npusim.compiler.hooks import NO_ERRORS, Errors, LayerRun, Numerics, Requests
from npusim.compiler.odds import Odds, element_odds, flaws_on
from npusim.compiler.placement import Placement
from npusim.hardware.die import hazards_of
from npusim.protections.redundancy.execution import Checker

_HITS = 500
"""In a round. Rounds go on until the share's relative standard error is within `_PRECISION`."""
_PRECISION = 0.02
_MOST_ROUNDS = 8
_MOST_HAZARD = 0.1
"""Of an element, so that few are hit twice."""
_MOST_ROWS = 8192


class Visible(NamedTuple):
    transient: float = 1.0
    """Of single hits."""
    permanent: float = 1.0
    """Of the elements that meet a broken PE."""

    def passing(self, odds: Odds) -> np.ndarray:
        """By class, for the first placement: that a passing fault makes an element wrong."""
        if self.transient == 1:
            return odds.transient[0]
        return -np.expm1(-self.transient * hazards_of(odds.transient[0]))

    def lasting(self, odds: Odds) -> np.ndarray:
        return self.permanent * (odds.broken[0] > 0)

    def wrong(self, odds: Odds) -> np.ndarray:
        passing = self.passing(odds)
        return passing + (1 - passing) * self.lasting(odds)


class Probe(Numerics):
    """Tries the die's faults on each layer by itself, and leaves the values as they were."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self.found: dict[str, Visible] = {}

    def execute(self, run: LayerRun, placement: Placement) -> Errors:
        flaws = flaws_on(run.layer, run.target)
        if flaws and run.layer.name not in self.found:
            odds = element_odds(run.layer, [placement], run.target)
            passing = tuple(flaw for flaw in flaws if flaw.picks is None)
            lasting = tuple(flaw for flaw in flaws if flaw.picks is not None)
            self.found[run.layer.name] = Visible(
                self._transient(replace(run, flaws=passing), placement, odds),
                self._permanent(replace(run, flaws=lasting), placement, odds),
            )
        return NO_ERRORS

    def _transient(self, run: LayerRun, placement: Placement, odds: Odds) -> float:
        """At whatever multiple of the die's rates gives enough hits to count."""
        hazards = hazards_of(odds.transient[0])
        if not (hits_per_row := odds.counts @ hazards):
            return 1.0
        scale = min(_HITS / len(run.requests) / hits_per_row, _MOST_HAZARD / hazards.max())
        rows = min(_MOST_ROWS, round(_HITS / hits_per_row / scale))
        elements_per_hit = odds.counts @ -np.expm1(-scale * hazards) / (scale * hits_per_row)
        seen = elements = 0.0
        for ids in np.arange(_MOST_ROUNDS * rows).reshape(-1, rows):
            sources, requests = run.sources[ids % len(run.sources)], Requests.new(ids)
            tried = replace(run, requests=requests, sources=sources, intensity=scale)
            seen += self._checker.visible_errors(tried, placement)[1]
            elements += requests.tally["hits"].sum() * elements_per_hit
            if elements - seen < _PRECISION**2 * elements * seen:
                break
        return float(min(1, seen / elements)) if elements else 1.0

    def _permanent(self, run: LayerRun, placement: Placement, odds: Odds) -> float:
        if not odds.broken.any():
            return 1.0
        placed, seen = self._checker.visible_errors(run, placement)
        odds = element_odds(run.layer, [placed], run.target)
        elements = len(run.requests) * odds.counts @ (odds.broken[0] > 0)
        return float(seen / elements) if elements else 1.0
