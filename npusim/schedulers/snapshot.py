"""The kernel as a policy in plain Python sees it. All times are in picoseconds."""

from typing import NamedTuple

import numpy as np

from npusim.base.errors import InputError, check_limit
from npusim.base.jit import entry
from npusim.base.units import MAX_TIME_S, PS_PER_S
from npusim.compiler.program import COMPUTE
from npusim.engine.kernel import copy_state, is_ready, issue, predict, wants_more
from npusim.engine.queues import Queues
from npusim.engine.slots import arrival_ps, job_of
from npusim.engine.state import AT_ONCE, NEVER, NONE, RELEASE, SPAN, Timeline
from npusim.hardware.parts import MATRIX
from npusim.schedulers import view
from npusim.schedulers.picks import queued

_TASKS_IN_FORK = 128


class GemmShape(NamedTuple):
    """A layer as `groups` GEMMs of M × K by K × N. The sizes are 0 if it isn't one."""

    m: int
    n: int
    k: int
    groups: int


class Request(NamedTuple):
    """A running request, and the task that it offers."""

    slot: int
    """Tells apart the requests that are on the NPU at once."""
    stream: int
    """Its place in the study's `streams`."""
    arrival_ps: int
    """When it arrived."""
    deadline_ps: int
    """The moment that it is due; far in the future if the stream has no deadline."""
    priority: int
    """Its stream's."""
    queued: int
    """Requests of its stream that wait behind it."""
    started: bool
    """Whether any of its tasks is planned."""
    served_ps: int
    """The standalone time of its slot's earlier requests, over the stream's weight."""
    remaining_ps: int
    """Compute left in this pass."""
    on_matrix: bool
    """Whether the task is for the matrix engine."""
    compute_ps: int
    """The task's time on its engine."""
    fetch_ps: int
    """DRAM time that the task still needs."""
    layer: str
    """The name of the task's layer."""
    shape: GemmShape
    """That whole layer's `m`, `n`, `k` and `groups`."""
    held_ps: int = 0

    def not_before(self, time_ps: float) -> "Request":
        """Choose this to leave the NPU idle until then. An arrival brings a new choice."""
        check_limit("simulated seconds", time_ps / PS_PER_S, MAX_TIME_S)
        return self._replace(held_ps=max(0, round(time_ps)))


class Prediction(NamedTuple):
    fetched_ps: int
    start_ps: int
    end_ps: int


class Snapshot:
    """The machine as it will be after the tasks planned so far.

    Where streams have `units` of their own, it shows one partition: the one that plans next.
    """

    def __init__(self, queues: Queues, fork: Timeline | None = None) -> None:
        self._queues, self._timeline = queues, fork or queues.timeline
        self._ready: list[Request] | None = None
        self._room = _TASKS_IN_FORK if fork else NEVER

    @property
    def fetched_ps(self) -> int:
        """When DRAM ends the last planned fetch."""
        return _state(self._timeline)[0]

    @property
    def computed_ps(self) -> int:
        """When the matrix engine ends its last planned task."""
        return _state(self._timeline)[1]

    @property
    def free_share(self) -> float:
        """The share of the weight buffer that is free at `fetched_ps`."""
        return _state(self._timeline)[2]

    @property
    def ready(self) -> list[Request]:
        """The requests whose next task can be planned now."""
        if self._ready is None:
            self._ready = []
            for slot in range(*_state(self._timeline)[3:]):
                task, *offer = _offer(self._timeline, slot)
                if task != NONE:
                    layer = self._queues.layer_of(offer[0], task)
                    shape = GemmShape(layer.m, layer.n, layer.k, layer.groups)
                    self._ready.append(Request._make((slot, *offer, layer.name, shape, 0)))
        return self._ready

    def predict(self, request: Request) -> Prediction:
        """When this request's next task would have its bytes, start and end."""
        return Prediction._make(_predict(self._timeline, self.slot_of(request)))

    def issue(self, request: Request) -> None:
        """Plans this request's next task. A policy calls it only on a fork."""
        slot = self.slot_of(request)
        if not self._room:
            self._timeline, self._room = self.fork()._timeline, _TASKS_IN_FORK
        _issue(self._timeline, slot, request.held_ps)
        self._ready, self._room = None, self._room - 1

    def fork(self) -> "Snapshot":
        """A copy on which to try tasks out."""
        timeline = self._timeline
        releases, spans = _pending(timeline)
        fork = timeline._replace(
            **{name: getattr(timeline, name).copy() for name in ("plan", "partitions", "tracks")},
            slots=np.empty_like(timeline.slots),
            releases=np.empty(releases + _TASKS_IN_FORK, RELEASE),
            spans=np.empty(
                timeline.tracks.size * 2 * (spans + releases + 3 * _TASKS_IN_FORK), SPAN
            ),
        )
        _copy_state(timeline, fork)
        return Snapshot(self._queues, fork)

    def slot_of(self, request: Request) -> int:
        if not any(getattr(request, "slot", None) == each.slot for each in self.ready):
            raise InputError(f"a scheduler must choose one of snapshot.ready, not {request!r:.80}")
        return request.slot


@entry
def next_turn(t: Timeline) -> bool:
    return wants_more(t)


@entry
def place_of(slots: np.ndarray, index: int) -> tuple[int, int, int]:
    """How far a slot has come. Later tasks have larger places."""
    return slots[index].serial, slots[index].position, slots[index].retry_row


@entry
def _state(t: Timeline) -> tuple[int, int, float, int, int]:
    slots = view.own_slots(t)
    return view.fetched_ps(t), view.free_ps(t, MATRIX), view.free_share(t), slots.start, slots.stop


@entry
def _pending(t: Timeline) -> tuple[int, int]:
    here, spans = t.partitions[view.in_turn(t)], 0
    for part in range(len(t.parts)):
        for track in t.tracks[part]:
            spans += track.stop - track.first
    return here.stop_release - here.first_release, spans


@entry
def _offer(t: Timeline, index: int) -> tuple:
    slot, job = t.slots[index], job_of(t, t.slots, index)
    task = t.tasks[max(0, slot.task)]
    return (
        slot.task if is_ready(t, index) else NONE,
        slot.stream,
        arrival_ps(slot),
        min(NEVER, arrival_ps(slot) + job.deadline_ps),
        job.priority,
        queued(t, index),
        slot.open != 0,
        slot.served_ps,
        max(0, job.compute_ps - slot.spent_ps),
        task.part[COMPUTE] == MATRIX,
        task.duration_ps[COMPUTE],
        view.missing_ps(t, slot) if slot.task != NONE else 0,
    )


@entry
def _predict(t: Timeline, index: int) -> tuple[int, int, int]:
    return predict(t, index)


@entry
def _issue(t: Timeline, index: int, held_ps: int) -> None:
    issue(t, index, AT_ONCE, held_ps)


@entry
def _copy_state(t: Timeline, fork: Timeline) -> None:
    copy_state(t, fork)
