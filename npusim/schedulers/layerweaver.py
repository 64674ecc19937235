"""Layerweaver's greedy idle-time scheduler (Oh et al., HPCA 2021)."""

from typing import NamedTuple

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.picks import (
    PATIENCE_ROUNDS,
    lesser,
    longest_waiting,
    trailing_vector_task,
    trails,
    whole_requests,
)
from npusim.schedulers.predictor import is_ready, issue, job_of, next_task, predict, wants_more
from npusim.schedulers.state import MATRIX, NEVER, NONE, Timeline


class Layerweaver(Scheduler):
    """Takes the layer that leaves the array and DRAM idle for the least time."""

    kind: str = "layerweaver"

    def plan(self, timeline: Timeline) -> None:
        (_plan if len(timeline.lanes) > 1 else _plan_alone)(timeline)


class _Field(NamedTuple):
    """What the greedy step needs to know of the running passes. It holds until one of them ends."""

    largest_fetch_ps: int
    compute_served_ps: int
    """The least service in the compute-intensive class, or NEVER if none is running."""
    memory_served_ps: int
    oldest: int
    overdue_ps: int


@entry
def _plan(t: Timeline) -> None:
    field, index = _survey(t), max(0, trailing_vector_task(t))
    while wants_more(t):
        if not trails(t, index):
            index = max(0, _choose(t, field))
        issue(t, index, 0)
        if t.lanes[index].position == 0:
            field = _survey(t)


@entry
def _plan_alone(t: Timeline) -> None:
    while wants_more(t):
        issue(t, 0, 0)


@kernel
def _choose(t: Timeline, field: _Field) -> int:
    if field.compute_served_ps == NEVER or field.memory_served_ps == NEVER:
        return whole_requests(t, False)
    if t.chip[0].matrix_free_ps > field.overdue_ps and is_ready(t, field.oldest):
        return field.oldest
    best_compute = best_memory = (NEVER, 0, NONE)
    all_idle_compute = all_idle_memory = True
    for index in range(len(t.lanes)):
        lane = t.lanes[index]
        compute_bound = lane.compute_bound
        # The paper weaves two networks. Of several in one class, the least served starts next.
        least_served_ps = field.compute_served_ps if compute_bound else field.memory_served_ps
        if not is_ready(t, index) or (not lane.open and lane.served_ps > least_served_ps):
            continue
        compute_idle_ps, memory_idle_ps, inherent_ps, distance_ps = _idle_terms(t, index)
        potential_idle_ps = max(0, field.largest_fetch_ps - distance_ps)
        idle_ps = compute_idle_ps + memory_idle_ps + potential_idle_ps
        # Ties go to a task without inherent idle, then to the longest decoupling distance.
        rank = (2 * idle_ps + (inherent_ps > 0), -distance_ps, index)
        if compute_bound:
            best_compute = lesser(best_compute, rank)
        else:
            best_memory = lesser(best_memory, rank)
        all_idle_compute &= compute_idle_ps > 0
        all_idle_memory &= memory_idle_ps > 0
    takes_compute = all_idle_compute or (not all_idle_memory and best_compute < best_memory)
    index = best_compute[-1] if takes_compute else best_memory[-1]
    return whole_requests(t, False) if index == NONE else index


@kernel
def _idle_terms(t: Timeline, index: int) -> tuple[int, int, int, int]:
    """Compute idle, charged and inherent memory idle, and the decoupling distance afterwards."""
    chip, lane = t.chip[0], t.lanes[index]
    task = next_task(t, lane)
    fetched_ps, start_ps, end_ps = predict(t, index)
    # The array waits for a vector task's fetch, since fetches go in order, but not for its turn.
    needed_ps = start_ps if task.engine == MATRIX else fetched_ps
    distance_ps = max(end_ps, chip.matrix_free_ps) - fetched_ps
    room_ps = chip.capacity_ps - task.fetch_ps - lane.holding_ps
    inherent_ps = max(0, end_ps - start_ps - room_ps)
    memory_idle_ps = max(0, distance_ps - room_ps) - inherent_ps
    return max(0, needed_ps - chip.matrix_free_ps), memory_idle_ps, inherent_ps, distance_ps


@kernel
def _survey(t: Timeline) -> _Field:
    largest_ps, compute_served_ps, memory_served_ps = 0, NEVER, NEVER
    for index in range(len(t.lanes)):
        if t.lanes[index].task != NONE:
            job, served_ps = job_of(t, t.lanes, index), t.lanes[index].served_ps
            largest_ps = max(largest_ps, job.largest_fetch_ps)
            if job.compute_bound:
                compute_served_ps = min(compute_served_ps, served_ps)
            else:
                memory_served_ps = min(memory_served_ps, served_ps)
    oldest, overdue_ps = longest_waiting(t, PATIENCE_ROUNDS)
    return _Field(largest_ps, compute_served_ps, memory_served_ps, oldest, overdue_ps)
