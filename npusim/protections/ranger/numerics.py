"""What Ranger does to values."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from npusim.accuracy.inject.ranges import Action, RangeCheck, raise_alarms, restrict, site_name
from npusim.compiler.hooks import LayerRun

if TYPE_CHECKING:
    from torch import Tensor


_UNBOUNDED = -np.inf, np.inf


class ProfiledBounds(RangeCheck):
    def __init__(self, action: Action, bounds: Mapping[str, tuple[float, float]]) -> None:
        super().__init__(action)
        self._bounds = bounds

    def bounds(self, sites: Sequence[str], first: np.ndarray) -> np.ndarray:
        return np.array([self._bounds.get(site, _UNBOUNDED) for site in sites])

    def output(self, run: LayerRun, output: "Tensor") -> "Tensor":
        low, high = self._bounds.get(site_name(run.layer, run.computed.instance), _UNBOUNDED)
        raise_alarms(run, output, low, high)
        return restrict(output, low, high, self.action)
