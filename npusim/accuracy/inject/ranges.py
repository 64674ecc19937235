"""Range checks on layers' outputs, which Ranger and FT2 share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from npusim.compiler.hooks import LayerRun, Numerics
from npusim.networks.layer import Layer

if TYPE_CHECKING:
    from torch import Tensor


Action = Literal["clip", "zero"]


def site_name(layer: Layer, instance: int) -> str:
    """Tells apart the runs of a repeated layer: `block.v`, `block.v#1` and so on."""
    return f"{layer.name}#{instance}" if instance else layer.name


def restrict(values: "Tensor", low: Any, high: Any, action: Action) -> "Tensor":
    """In place: NaN becomes 0, and a value out of range becomes its bound, or 0."""
    if action == "zero":
        return values.masked_fill_(~((values >= low) & (values <= high)), 0)
    return values.clamp_(low, high).nan_to_num_(0, np.inf, -np.inf)


def count_outside(values: "Tensor", low: Any, high: Any) -> np.ndarray:
    """For each row. Each value is an alarm, so that a wrong one shows beside a false alarm."""
    return (~((values >= low) & (values <= high))).flatten(1).sum(1).cpu().numpy()


def raise_alarms(run: LayerRun, values: "Tensor", low: Any, high: Any) -> None:
    counts = count_outside(values, low, high)
    run.count("detected", np.flatnonzero(counts), counts[counts > 0])


class RangeCheck(Numerics, ABC):
    """Holds outputs between bounds. Language models apply it to many requests at once."""

    needs_first: ClassVar[bool] = False
    """Its bounds come from the prompt pass, which it leaves unchecked."""

    def __init__(self, action: Action) -> None:
        self.action = action

    @abstractmethod
    def bounds(self, sites: Sequence[str], first: np.ndarray) -> np.ndarray:
        """Low and high for each site, given `first`, each request's ranges in its prompt pass."""


class Profile(Numerics):
    """Notes each site's least and greatest finite output. A range always includes 0."""

    def __init__(self) -> None:
        self.ranges: dict[str, tuple[float, float]] = {}

    def widen(self, site: str, low: float, high: float) -> None:
        old_low, old_high = self.ranges.get(site, (0.0, 0.0))
        self.ranges[site] = min(old_low, low), max(old_high, high)

    def output(self, run: LayerRun, output: "Tensor") -> "Tensor":
        low, high = output.nan_to_num(0, 0, 0).aminmax()
        self.widen(site_name(run.layer, run.computed.instance), float(low), float(high))
        return output


class Repair(Numerics):
    """Has an `output` that changes only what a fault corrupted, so sound layers can skip it."""
