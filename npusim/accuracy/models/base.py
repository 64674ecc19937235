"""What a campaign needs of a real network. Imports no torch."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from npusim.accuracy.inject.faults import LayerTimes
from npusim.accuracy.inject.upsets import Upset
from npusim.accuracy.settings import FaultModel
from npusim.compiler.protection import Evaluator, Protection
from npusim.errors import InputError
from npusim.networks.layer import Layer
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
    standing: bool = True
    """On top of the die's own faults, or on a healthy chip."""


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


class ModelUnderTest(Evaluator):
    """A network with its data, on one die. Making one checks the input, and does no long work.

    Where a method takes `apart`, it runs on so many of the samples that are never scored.
    """

    sample_column: ClassVar[str]
    """What its tables call a sample."""

    @abstractmethod
    def score_pieces(self, work: Scoring) -> list[Piece]: ...

    @abstractmethod
    def score_rows(self, work: Scoring, pieces: Sequence[Piece]) -> Iterator["DataFrame"]:
        """A frame for each piece."""

    @abstractmethod
    def conclude_scores(self, rows: "DataFrame") -> Assessment:
        """See `metrics.accuracy_summary`."""

    @abstractmethod
    def trial_pieces(self, numbers: range, apart: int = 0) -> list[Piece]: ...

    @abstractmethod
    def trial_rows(
        self, work: Experiment, pieces: Sequence[Piece], apart: int = 0, layer: Layer | None = None
    ) -> Iterator["DataFrame"]:
        """A frame for each piece, with a row for each trial under each set of protections.

        A trial's number alone fixes its fault and its sample. Besides the fault's site, a row has
        `trial`, `protection`, the sample, `live_share`, and what `metrics.outcome_columns` gives.
        With a `layer`, only the trials whose fault is in it are run, and a piece may give no frame.
        """

    @abstractmethod
    def conclude(self, trials: "DataFrame") -> Assessment:
        """Names the table of trials, and adds the figures that only this kind of model has."""

    @abstractmethod
    def quality(
        self,
        protections: Sequence[Protection],
        standing: Any,
        apart: int = 0,
        draws: range = range(1),
    ) -> Quality:
        """`standing` is as for `Datapath`. Each draw runs all the samples, with its own hits."""

    @abstractmethod
    def sample_count(self, apart: int = 0) -> int: ...

    @abstractmethod
    def identity(self) -> object:
        """Differs for any other weights, code or data."""

    def trials(
        self, work: Experiment, numbers: range, apart: int = 0, layer: Layer | None = None
    ) -> Iterator["DataFrame"]:
        return self.trial_rows(work, self.trial_pieces(numbers, apart), apart, layer)

    def distinct_samples(self, work: Experiment, most: int) -> int:
        """How many trials in a row, up to `most`, can each have a sample of their own."""
        return min(most, self.sample_count())

    def clean_score(self) -> dict[str, Any]:
        """Without any fault, if `conclude` doesn't give it."""
        return {}

    def comparisons(self, protections: Sequence[Protection]) -> dict[str, Callable[[], Rows]]:
        """Makers of tables that take further runs, for when a report asks for them."""
        return {}


def refuse_unplaced(layers: Sequence[Layer]) -> None:
    """Of the timing run's layers, for those that the real network has no product for."""
    if names := list(dict.fromkeys(each.name for each in layers)):
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        raise InputError(
            f"faults can't be injected into {', '.join(names[:8])}{more}: only convolutions and "
            "matrix products can be placed on PEs with real values; name the other layers under "
            "`layers` to leave these fault-free",
            key=("model",),
        )
