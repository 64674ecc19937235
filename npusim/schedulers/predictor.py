"""The timeline predictor, shared by every policy: when a task would run if it were planned next.

DRAM fetches in plan order, each engine computes in plan order, and a spill overtakes fetches. So
a task's times depend only on the tasks before it, and the prediction is exact. `engine/machine.py`
states the same rules as SimPy processes.
"""

from typing import Any

import numpy as np

from npusim.schedulers.kernel import kernel
from npusim.schedulers.state import MATRIX, NEVER, NONE, Timeline

_ONE: Any = np.uint32(1)  # keeps an index unsigned


@kernel
def job_of(t: Timeline, lanes: np.ndarray, index: int) -> Any:
    return t.jobs[index, lanes[index].serial & lanes[index].slot_mask]


@kernel
def next_task(t: Timeline, lane: Any) -> Any:
    return t.tasks[np.uint64(lane.task)]


@kernel
def arrival_ps(t: Timeline, index: int) -> int:
    given_ps = t.lanes[index].arrival_ps
    return t.lanes[index].job_ready_ps if given_ps == NONE else given_ps


@kernel
def is_ready(t: Timeline, index: int) -> bool:
    """The lane has a task, and no bytes that would never leave stand in its way."""
    chip, lane = t.chip[0], t.lanes[index]
    if lane.task <= NONE:
        return False
    missing_ps = next_task(t, lane).fetch_ps - lane.prefetched_ps
    return missing_ps <= max(0, chip.capacity_ps - chip.pinned_ps - lane.withheld_ps)


@kernel
def wants_more(t: Timeline) -> bool:
    """Whether to plan another task. If so, some lane `is_ready`."""
    chip = t.chip[0]
    if chip.rows == len(t.rows) or chip.fetched_ps >= chip.horizon_ps:
        return False
    for index in range(len(t.lanes)):
        lane = t.lanes[index]
        if lane.task <= NONE:
            continue
        if lane.largest_fetch_ps:
            return True
        if max(lane.ready_ps, _free_at_ps(chip, next_task(t, lane).engine)) < chip.horizon_ps:
            return True
    return False


@kernel
def predict(t: Timeline, index: int) -> tuple[int, int, int]:
    """When the lane's next task would have its bytes, start and end. Changes nothing."""
    chip, lane = t.chip[0], t.lanes[index]
    task = next_task(t, lane)
    missing_ps = task.fetch_ps - lane.prefetched_ps
    fetched_ps, landed_ps = chip.fetched_ps, lane.landed_ps
    if missing_ps > 0 and chip.first_spill == chip.spills:
        fetched_ps = landed_ps = _undisturbed_fetch_end_ps(t, missing_ps, lane.withheld_ps)
    elif missing_ps > 0:
        fetched_ps = landed_ps = _fetch(t, index, missing_ps, NEVER, False)[0]
    start_ps = _start_ps(chip, lane, task, fetched_ps, landed_ps)
    return fetched_ps, start_ps, start_ps + max(task.duration_ps, task.spill_ps)


@kernel
def issue(t: Timeline, index: int, gate_ps: int) -> None:
    """Plans the lane's next task, whose fetch may not begin before `gate_ps`."""
    chip, arrives_ps = t.chip[0], t.lanes[index].arrival_ps
    if arrives_ps > chip.fetched_ps:  # only a run's sole lane is given requests ahead of time
        chip.dram_unasked_ps += pass_time(t, min(arrives_ps, chip.horizon_ps))
    if chip.planning_ps and next_task(t, t.lanes[index]).opens_layer:
        chip.host_ps = max(chip.host_ps, arrives_ps) + chip.planning_ps
        gate_ps = max(gate_ps, chip.host_ps)
    reissue(t, index, max(gate_ps, arrives_ps))


@kernel
def reissue(t: Timeline, index: int, gate_ps: int) -> None:
    """`issue`, for a task whose planning the host has already paid for."""
    chip, lane = t.chip[0], t.lanes[index]
    task = next_task(t, lane)
    if gate_ps > chip.fetched_ps:
        chip.dram_held_ps += pass_time(t, min(gate_ps, chip.horizon_ps))
    loaded_ps = min(task.fetch_ps, lane.prefetched_ps)
    lane.prefetched_ps -= loaded_ps
    if loaded_ps < task.fetch_ps:
        moved_ps = _fetch(t, index, task.fetch_ps - loaded_ps, chip.horizon_ps, True)[1]
        loaded_ps += moved_ps
        chip.pinned_ps += moved_ps
    start_ps = _start_ps(chip, lane, task, max(gate_ps, chip.fetched_ps), lane.landed_ps)
    if loaded_ps < task.fetch_ps:
        start_ps = max(start_ps, chip.horizon_ps)
    end_ps = start_ps + max(task.duration_ps, task.spill_ps)
    if not chip.speculating:
        row = t.rows[chip.rows]
        chip.rows += 1
        row.lane, row.task, row.start_ps, row.end_ps = index, lane.task, start_ps, end_ps
        row.gate_ps, row.after_ps, row.loaded_ps = gate_ps, lane.ready_ps, loaded_ps
        row.arrival_ps = lane.arrival_ps
        row.alarm = task.alarm_odds > 0 and lane.seed != NONE and _draw(lane) < task.alarm_odds
        if row.alarm:
            disturb(chip, end_ps, not task.retry_offset)
    book(t, index, task, start_ps, end_ps)


@kernel
def book(t: Timeline, index: int, task: Any, start_ps: int, end_ps: int) -> None:
    """Gives the lane's next task, whose bytes are in, its engine. Checks are taken to pass."""
    chip, lane = t.chip[0], t.lanes[index]
    if task.engine == MATRIX:
        chip.matrix_start_ps, chip.matrix_free_ps = start_ps, end_ps
    else:
        chip.vector_free_ps = end_ps
    if task.spill_ps:
        chip.spill_free_ps = start_ps + task.spill_ps
        spill = t.spills[chip.spills]
        spill.start_ps, spill.end_ps = start_ps, chip.spill_free_ps
        chip.spills += 1
    held_ps = lane.holding_ps + task.fetch_ps
    lane.holding_ps = 0 if task.releases else held_ps
    if task.releases and held_ps:
        _plan_release(t, end_ps, held_ps)
        chip.pinned_ps -= held_ps
    has_ended = advance(t, t.lanes, index, task, end_ps) and not chip.speculating
    if has_ended and t.jobs[index, (lane.serial - 1) & lane.slot_mask].wakes:
        disturb(chip, end_ps, True)


@kernel
def disturb(chip: Any, at_ps: int, wakes_source: bool) -> None:
    chip.horizon_ps = min(chip.horizon_ps, at_ps)
    if wakes_source:
        chip.wake_ps = min(chip.wake_ps, at_ps)


@kernel
def advance(t: Timeline, lanes: np.ndarray, index: int, task: Any, end_ps: int) -> bool:
    """Moves a lane past its next task, and says whether that ended a job."""
    lane = lanes[index]
    lane.ready_ps, lane.open = end_ps, True
    if task.attempt and not task.releases:
        lane.retry_row += 1
        lane.task += 1
        return False
    lane.retry_row = NONE
    lane.spent_ps += task.duration_ps
    lane.matrix_spent_ps += task.duration_ps * (task.engine == MATRIX)
    lane.moved_ps += task.fetch_ps + task.spill_ps
    lane.position += 1
    if lane.position < lane.length:
        lane.task = lane.first_task + t.order[lane.first_order + lane.position]
        return False
    end_job(t, lanes, index)
    return True


@kernel
def end_job(t: Timeline, lanes: np.ndarray, index: int) -> None:
    lane, job = lanes[index], job_of(t, lanes, index)
    lane.served_ps += job.service_ps
    arrived_ps = lane.job_ready_ps if job.arrival_ps == NONE else job.arrival_ps
    lane.missed += lane.ready_ps - arrived_ps > job.deadline_ps
    lane.open, lane.job_ready_ps = not job.closes, lane.ready_ps
    lane.serial += 1
    lane.position = lane.spent_ps = lane.matrix_spent_ps = lane.moved_ps = 0
    lane.retry_row = NONE
    find_task(t, lanes, index)


@kernel
def find_task(t: Timeline, lanes: np.ndarray, index: int) -> None:
    lane, job = lanes[index], job_of(t, lanes, index)
    lane.first_task, lane.first_order, lane.length = job.first_task, job.first_order, job.length
    lane.compute_bound, lane.largest_fetch_ps = job.compute_bound, job.largest_fetch_ps
    lane.arrival_ps = job.arrival_ps
    lane.draws = _mix(_mix(np.uint64(lane.seed), request_of(job, lane)), job.pass_index)
    if lane.serial >= lane.submitted:
        lane.task = NONE
    elif lane.retry_row == NONE:
        lane.task = job.first_task + t.order[job.first_order + lane.position]
    else:
        lane.task = job.first_task + lane.retry_row


@kernel
def copy_state(t: Timeline, fork: Timeline) -> None:
    """Makes `fork`, which shares the jobs, tasks and order, a copy of `t` to try things on."""
    fork.chip[0] = t.chip[0]
    chip = fork.chip[0]
    for index in range(len(t.lanes)):
        fork.lanes[index] = t.lanes[index]
    for at in range(chip.first_release, chip.releases):
        fork.releases[at - chip.first_release] = t.releases[at]
    for at in range(chip.first_spill, chip.spills):
        fork.spills[at - chip.first_spill] = t.spills[at]
    chip.first_release, chip.releases = 0, chip.releases - chip.first_release
    chip.first_spill, chip.spills = 0, chip.spills - chip.first_spill
    chip.speculating, chip.horizon_ps = True, NEVER


@kernel
def pass_time(t: Timeline, until_ps: int) -> int:
    """Lets DRAM fetch nothing until then, and returns how long no spill used it either."""
    chip = t.chip[0]
    idle_ps, chip.first_spill = _unclaimed_ps(t, chip.first_spill, chip.fetched_ps, until_ps)
    chip.fetched_ps = until_ps
    chip.first_release, chip.free_ps = _release(t, chip.first_release, chip.free_ps, until_ps)
    return idle_ps


@kernel
def _fetch(t: Timeline, index: int, size_ps: int, limit_ps: int, commit: bool) -> tuple[int, int]:
    """Fills free space piece by piece, around spills. Returns its end, and how much it moved."""
    chip, lane = t.chip[0], t.lanes[index]
    at_ps, left_ps, free_ps = chip.fetched_ps, size_ps, chip.free_ps - lane.withheld_ps
    release, spill = chip.first_release, chip.first_spill
    if spill == chip.spills and left_ps <= min(free_ps, limit_ps - at_ps):  # nothing in its way
        if commit:
            _note_transfer(t, index, at_ps, at_ps + left_ps)
        at_ps, left_ps, free_ps = at_ps + left_ps, 0, free_ps - left_ps
    while left_ps and at_ps < limit_ps:
        next_spill_ps = t.spills[spill].start_ps if spill < chip.spills else NEVER
        if next_spill_ps <= at_ps:
            at_ps = min(t.spills[spill].end_ps, limit_ps)
            spill += np.uint32(t.spills[spill].end_ps <= limit_ps)
        elif free_ps < left_ps and release < chip.releases and t.releases[release].at_ps <= at_ps:
            free_ps += t.releases[release].size_ps
            release += _ONE
        elif free_ps > 0:
            piece_ps = min(left_ps, free_ps, min(next_spill_ps, limit_ps) - at_ps)
            if commit:
                _note_transfer(t, index, at_ps, at_ps + piece_ps)
            at_ps, left_ps, free_ps = at_ps + piece_ps, left_ps - piece_ps, free_ps - piece_ps
        else:
            released_ps = t.releases[release].at_ps if release < chip.releases else NEVER
            until_ps = min(released_ps, next_spill_ps, limit_ps)
            if commit:
                chip.dram_blocked_ps += until_ps - at_ps
            at_ps = until_ps
    if commit:
        chip.fetched_ps, chip.first_spill = at_ps, spill
        chip.first_release, chip.free_ps = _release(t, release, free_ps + lane.withheld_ps, at_ps)
    return at_ps, size_ps - left_ps


@kernel
def _undisturbed_fetch_end_ps(t: Timeline, size_ps: int, withheld_ps: int) -> int:
    """Without spills, what doesn't fit before a release takes its own time after it."""
    chip = t.chip[0]
    end_ps, short_ps = chip.fetched_ps + size_ps, size_ps + withheld_ps - chip.free_ps
    release = chip.first_release
    while short_ps > 0 and release < chip.releases:
        end_ps = max(end_ps, t.releases[release].at_ps + min(short_ps, size_ps))
        short_ps -= t.releases[release].size_ps
        release += _ONE
    return end_ps


@kernel
def _note_transfer(t: Timeline, index: int, start_ps: int, end_ps: int) -> None:
    chip = t.chip[0]
    t.lanes[index].landed_ps = end_ps
    if not chip.speculating:
        piece = t.transfers[chip.transfers]
        piece.lane, piece.start_ps, piece.end_ps = index, start_ps, end_ps
        chip.transfers += 1


@kernel
def _release(t: Timeline, first: int, free_ps: int, until_ps: int) -> tuple[int, int]:
    while first < t.chip[0].releases and t.releases[first].at_ps <= until_ps:
        free_ps += t.releases[first].size_ps
        first += _ONE
    return first, free_ps


@kernel
def _unclaimed_ps(t: Timeline, first: int, start_ps: int, end_ps: int) -> tuple[int, int]:
    """The time in a span that no spill claims, and the first spill that outlasts the span."""
    unclaimed_ps = end_ps - start_ps
    while first < t.chip[0].spills and t.spills[first].start_ps < end_ps:
        spill = t.spills[first]
        unclaimed_ps -= min(spill.end_ps, end_ps) - max(spill.start_ps, start_ps)
        if spill.end_ps > end_ps:
            break
        first += _ONE
    return unclaimed_ps, first


@kernel
def _plan_release(t: Timeline, at_ps: int, size_ps: int) -> None:
    chip = t.chip[0]
    place = chip.releases
    while place > chip.first_release and t.releases[place - _ONE].at_ps > at_ps:
        t.releases[place] = t.releases[place - _ONE]
        place -= _ONE
    t.releases[place].at_ps, t.releases[place].size_ps = at_ps, size_ps
    chip.releases += 1


@kernel
def _free_at_ps(chip: Any, engine: int) -> int:
    return chip.matrix_free_ps if engine == MATRIX else chip.vector_free_ps


@kernel
def _start_ps(chip: Any, lane: Any, task: Any, fetched_ps: int, landed_ps: int) -> int:
    start_ps = max(fetched_ps, lane.ready_ps, _free_at_ps(chip, task.engine))
    if task.fetch_ps:
        start_ps = max(start_ps, landed_ps + chip.latency_ps)
    return max(start_ps, chip.spill_free_ps) if task.spill_ps else start_ps


@kernel
def request_of(job: Any, lane: Any) -> int:
    return job.request + job.request_step * lane.serial


@kernel
def _draw(lane: Any) -> float:
    """One uniform number for a tile of a request, the same under every schedule and attempt."""
    bits = _mix(np.uint64(lane.draws), lane.position)
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@kernel
def _mix(state: Any, counter: int) -> Any:
    """SplitMix64's output at this counter."""
    bits = state + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
