"""The interface of a request source, and what it reports."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.compiler.workload import Workload
from npusim.engine.queues import Queues
from npusim.schedulers.bound import Load
from npusim.schedulers.state import NEVER

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_REQUESTS = 20_000_000
MAX_TASKS = 10**11


@dataclass
class Served:
    """One stream's requests that ended, an array entry each. Constants may be broadcast."""

    request: np.ndarray
    arrival_ps: np.ndarray
    start_ps: np.ndarray
    first_token_ps: np.ndarray
    """The end of its first pass."""
    end_ps: np.ndarray
    passes: np.ndarray
    """For a language model, the tokens that it generated for each sequence."""
    standalone_ps: np.ndarray
    retries: np.ndarray
    failed: np.ndarray
    corrected_odds: np.ndarray
    undetected_odds: np.ndarray
    load: Load
    """The average request, for the bound."""
    in_flight: int
    """Issued, and neither ended nor dropped."""
    dropped: int = 0
    summary: dict[str, Any] = field(default_factory=dict)
    """Laid over the stream's summary."""
    tables: dict[str, "DataFrame"] = field(default_factory=dict)


class Source(ABC):
    """Feeds one stream's requests to its lanes. The host calls it between plans."""

    workload: Workload
    lanes: int = 1
    wakes_at_ps: int = NEVER
    """When it next needs `update`, apart from the end of a job that `wakes` it."""

    @abstractmethod
    def start(self, queues: Queues, first_lane: int, end_ps: int) -> None:
        """Called at time 0. Its lanes are numbered from `first_lane`."""

    @abstractmethod
    def update(self, now_ps: int, ended: np.ndarray) -> None:
        """Called at `wakes_at_ps`, and after jobs of its lanes end (`ledger.COMPLETION` rows).

        The rows are overwritten afterwards. A failed job's later passes must be withdrawn.
        """

    @abstractmethod
    def finish(self, now_ps: int) -> Served: ...

    @abstractmethod
    def natural_duration_ps(self) -> int:
        """How long to run when the study gives neither a duration nor a number of requests."""

    @abstractmethod
    def share_done(self) -> float:
        """For progress, where the run ends with its last request."""
