"""What a study needs from an accuracy campaign. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from npusim.accuracy.settings import Accuracy
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection
from npusim.networks.layer import Layer
from npusim.networks.model import Group, Model

if TYPE_CHECKING:
    from pandas import DataFrame

    from npusim.accuracy.hooks import Evaluator

Exposure = Callable[[Group], list[tuple[Layer, int]]]
"""For one unprotected pass, each layer on the array and the picoseconds that the array spends
computing it or waiting for it. A repeated layer appears once for each time that it runs."""


@dataclass
class Assessment:
    summary: dict[str, Any]
    """Becomes the stream's `accuracy` in the run's summary."""
    tables: dict[str, "DataFrame"] = field(default_factory=dict)
    """Saved as `NAME.csv`, with a `stream` column added."""


class Campaign(ABC):
    """Real inference for one stream on one die."""

    evaluator: "Evaluator | None" = None
    """What protections search and profile with, on other samples than `assess` scores."""

    @abstractmethod
    def assess(self, protections: Sequence[Protection], exposure: Exposure) -> Assessment:
        """Run with and without these prepared protections, which come sorted by stage."""


def open_campaign(
    model: Model, settings: Accuracy | None, protections: Sequence[Protection], target: Target
) -> Campaign | None:
    """Checks the input quickly, and leaves long work for `evaluator` and `assess`."""
    return None
