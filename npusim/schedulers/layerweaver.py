"""Layerweaver's greedy idle-time scheduler (Oh et al., HPCA 2021)."""

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import kernel
from npusim.schedulers.picks import lesser, overdue, trailing_vector_task, whole_requests
from npusim.schedulers.predictor import is_ready, issue, job_of, predict, wants_more
from npusim.schedulers.state import MATRIX, NEVER, NONE, Timeline


class Layerweaver(Scheduler):
    """Takes the layer that leaves the array and DRAM idle for the least time."""

    kind: str = "layerweaver"

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline)


@kernel
def _plan(t: Timeline) -> None:
    while wants_more(t):
        issue(t, greedy_choice(t), 0)


@kernel
def greedy_choice(t: Timeline) -> int:
    index = trailing_vector_task(t)
    if index != NONE:
        return index
    largest_ps, compute_served_ps, memory_served_ps = _survey(t)
    if compute_served_ps == NEVER or memory_served_ps == NEVER:
        return whole_requests(t, False)
    index = overdue(t)
    if index != NONE:
        return index

    best_compute = best_memory = (NEVER, True, 0, NONE)
    all_idle_compute = all_idle_memory = True
    for index in range(len(t.lanes)):
        if not is_ready(t, index):
            continue
        lane, compute_bound = t.lanes[index], job_of(t, t.lanes, index).compute_bound
        # The paper weaves two networks. Of several in one class, the least served starts next.
        least_served_ps = compute_served_ps if compute_bound else memory_served_ps
        if not lane.open and lane.served_ps > least_served_ps:
            continue
        compute_idle_ps, memory_idle_ps, inherent_ps, distance_ps = idle_terms(t, index)
        potential_idle_ps = max(0, largest_ps - distance_ps)
        idle_ps = compute_idle_ps + memory_idle_ps + potential_idle_ps
        rank = (idle_ps, inherent_ps > 0, -distance_ps, index)
        if compute_bound:
            best_compute = lesser(best_compute, rank)
        else:
            best_memory = lesser(best_memory, rank)
        all_idle_compute &= compute_idle_ps > 0
        all_idle_memory &= memory_idle_ps > 0
    if all_idle_compute or (not all_idle_memory and best_compute < best_memory):
        return best_compute[-1]
    return best_memory[-1]


@kernel
def idle_terms(t: Timeline, index: int) -> tuple[int, int, int, int]:
    """Compute idle, charged and inherent memory idle, and the decoupling distance afterwards."""
    chip, lane = t.chip[0], t.lanes[index]
    task = t.tasks[lane.task]
    fetched_ps, start_ps, end_ps = predict(t, index)
    # The array waits for a vector task's fetch, since fetches go in order, but not for its turn.
    needed_ps = start_ps if task.engine == MATRIX else fetched_ps
    distance_ps = max(end_ps, chip.matrix_free_ps) - fetched_ps
    room_ps = chip.capacity_ps - task.fetch_ps - lane.holding_ps
    inherent_ps = max(0, end_ps - start_ps - room_ps)
    memory_idle_ps = max(0, distance_ps - room_ps) - inherent_ps
    return max(0, needed_ps - chip.matrix_free_ps), memory_idle_ps, inherent_ps, distance_ps


@kernel
def _survey(t: Timeline) -> tuple[int, int, int]:
    """The largest fetch of the running networks, and each class's least service."""
    largest_ps, compute_served_ps, memory_served_ps = 0, NEVER, NEVER
    for index in range(len(t.lanes)):
        if is_ready(t, index):
            job, served_ps = job_of(t, t.lanes, index), t.lanes[index].served_ps
            largest_ps = max(largest_ps, job.largest_fetch_ps)
            if job.compute_bound:
                compute_served_ps = min(compute_served_ps, served_ps)
            else:
                memory_served_ps = min(memory_served_ps, served_ps)
    return largest_ps, compute_served_ps, memory_served_ps
