"""What a campaign asks of a real network, and what it gets back. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npusim.accuracy.inject.faults import LayerTimes
from npusim.accuracy.inject.upsets import Upset
from npusim.accuracy.settings import FaultModel
from npusim.compiler.protection import Protection
from npusim.hardware.die import Flaw
from npusim.networks.model import Group

if TYPE_CHECKING:
    from pandas import DataFrame

Rows = list[dict[str, Any]]
TimeLayers = Callable[[Group], LayerTimes]
NamedProtections = Mapping[str, Sequence[Protection]]


@dataclass
class Assessment:
    summary: dict[str, Any]
    """Becomes the stream's `accuracy` in the run's summary."""
    tables: dict[str, "DataFrame | dict[str, Any]"] = field(default_factory=dict)
    """Frames, or their columns. Each is saved as `NAME.csv`, with a `stream` column added."""


class Experiment(NamedTuple):
    """Single faults of one model, the same ones under each set of protections."""

    protections: NamedProtections
    """Prepared, and in order of precedence. The first set is empty."""
    fault_model: FaultModel | Upset
    time_layers: TimeLayers
    batch: int
    """The stream's, which decides how full the array is."""
    standing: bool | tuple[Flaw, ...] = True
    """On top of the die's own faults, on a healthy chip, or on top of these."""
    counts_hits: bool = False
    """Its rows have a column of `hits`."""


class Scoring(NamedTuple):
    """Each sample without faults, under the die's standing ones, and under these protections."""

    protections: Sequence[Protection]


class Piece(NamedTuple):
    """A piece of a campaign, which gives the same rows wherever and whenever it is run."""

    part: int = 0
    """Which batch of samples."""
    trials: range = range(0)
    most_samples: int | None = None
    ends_round: bool = True
    """All the trials before its last are done by then, so the campaign may stop."""


class Quality(NamedTuple):
    """What a floor applies to: see `metrics.floor_key`."""

    figure: float
    interval: Sequence[float] | None
    is_right: np.ndarray | None = None
    """For each inference, if the figure is the mean of these."""
