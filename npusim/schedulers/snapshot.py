"""The predictor as a policy in plain Python sees it. All times are in picoseconds."""

from typing import NamedTuple

import numpy as np

from npusim.errors import InputError
from npusim.schedulers import predictor
from npusim.schedulers.kernel import entry
from npusim.schedulers.state import MATRIX, NEVER, NONE, RELEASE, SPAN, Timeline

_FORK_ROOM = 256


class Request(NamedTuple):
    """A running request, and the task that it offers."""

    lane: int
    stream: int
    """Its place in the study's `streams`."""
    arrival_ps: int
    deadline_ps: int
    """The moment that it is due; far in the future if the stream has no deadline."""
    priority: int
    queued: int
    """Requests of its stream that wait behind it."""
    started: bool
    served_ps: int
    """The standalone time of its lane's earlier requests, over the stream's weight."""
    remaining_ps: int
    """Compute left in this pass."""
    on_matrix: bool
    compute_ps: int
    fetch_ps: int
    """DRAM time that the task still needs."""


class Prediction(NamedTuple):
    fetched_ps: int
    start_ps: int
    end_ps: int


class Snapshot:
    """The machine as it will be after the tasks planned so far."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._ready: list[Request] | None = None

    @property
    def fetched_ps(self) -> int:
        """When DRAM ends the last planned fetch."""
        return int(self._timeline.chip[0]["fetched_ps"])

    @property
    def computed_ps(self) -> int:
        """When the matrix engine ends its last planned task."""
        return int(self._timeline.chip[0]["matrix_free_ps"])

    @property
    def free_share(self) -> float:
        """The share of the weight buffer that is free at `fetched_ps`."""
        chip = self._timeline.chip[0]
        return int(chip["free_ps"]) / max(1, int(chip["capacity_ps"]))

    @property
    def ready(self) -> list[Request]:
        """The requests whose next task can be planned now."""
        if self._ready is None:
            offers = (_offer(self._timeline, lane) for lane in range(len(self._timeline.lanes)))
            self._ready = [Request._make(offer) for offer in offers if offer[0] != NONE]
        return self._ready

    def predict(self, request: Request) -> Prediction:
        """When this request's next task would have its bytes, start and end."""
        return Prediction._make(_predict(self._timeline, self._lane_of(request)))

    def issue(self, request: Request) -> None:
        """Plans this request's next task. A policy calls it only on a fork."""
        lane, timeline = self._lane_of(request), self._timeline
        if not len(timeline.rows) and _is_full(timeline):
            self._timeline = timeline = self.fork()._timeline
        _issue(timeline, lane)
        self._ready = None

    def fork(self) -> "Snapshot":
        """A copy on which to try tasks out."""
        timeline, chip = self._timeline, self._timeline.chip[0]
        fork = timeline._replace(
            chip=np.empty_like(timeline.chip),
            lanes=np.empty_like(timeline.lanes),
            releases=np.empty(chip["releases"] - chip["first_release"] + _FORK_ROOM, RELEASE),
            spills=np.empty(chip["spills"] - chip["first_spill"] + _FORK_ROOM, SPAN),
            rows=timeline.rows[:0],
        )
        _copy_state(timeline, fork)
        return Snapshot(fork)

    def _lane_of(self, request: Request) -> int:
        if not any(getattr(request, "lane", None) == each.lane for each in self.ready):
            raise InputError(f"a scheduler must choose one of snapshot.ready, not {request!r:.80}")
        return request.lane


def _is_full(fork: Timeline) -> bool:
    chip = fork.chip[0]
    return chip["releases"] == len(fork.releases) or chip["spills"] == len(fork.spills)


@entry
def _offer(t: Timeline, index: int) -> tuple:
    lane, job = t.lanes[index], predictor.job_of(t, t.lanes, index)
    task, arrival_ps = t.tasks[max(0, lane.task)], predictor.arrival_ps(t, index)
    return (
        index if predictor.is_ready(t, index) else NONE,
        lane.stream,
        arrival_ps,
        min(NEVER, arrival_ps + job.deadline_ps),
        job.priority,
        lane.queued + (lane.submitted - lane.serial - 1) * (lane.slot_mask != 0),
        lane.open != 0,
        lane.served_ps,
        max(0, job.compute_ps - lane.spent_ps),
        task.engine == MATRIX,
        task.duration_ps,
        max(0, task.fetch_ps - lane.prefetched_ps),
    )


@entry
def _predict(t: Timeline, index: int) -> tuple[int, int, int]:
    return predictor.predict(t, index)


@entry
def _issue(t: Timeline, index: int) -> None:
    predictor.issue(t, index, 0)


@entry
def _copy_state(t: Timeline, fork: Timeline) -> None:
    predictor.copy_state(t, fork)
