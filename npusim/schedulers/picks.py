"""Choices that several policies share. Each returns a lane, or NONE."""

from npusim.schedulers.kernel import kernel
from npusim.schedulers.predictor import is_ready, job_of, next_task
from npusim.schedulers.state import NEVER, NONE, VECTOR, Timeline

# A pass that has waited this many rounds of every running pass goes before all others.
PATIENCE_ROUNDS = 8


@kernel
def lesser(rank: tuple, other: tuple) -> tuple:
    """numba's `min` takes no tuples."""
    return other if other < rank else rank


@kernel
def whole_requests(t: Timeline, by_service: bool) -> int:
    """The request under way. Else the lane that was served least, or that ran longest ago."""
    best, least = NONE, NEVER
    for index in range(len(t.lanes)):
        if is_ready(t, index):
            lane = t.lanes[index]
            rank = (lane.served_ps if by_service else lane.ready_ps) - lane.open * NEVER
            if rank < least:
                best, least = index, rank
    return best


@kernel
def trails(t: Timeline, index: int) -> bool:
    """Vector work follows its producer at once, so that it overlaps whatever is woven next."""
    lane = t.lanes[index]
    is_partway = lane.task > NONE and lane.position > 0
    return is_partway and next_task(t, lane).engine == VECTOR and is_ready(t, index)


@kernel
def trailing_vector_task(t: Timeline) -> int:
    for index in range(len(t.lanes)):
        if trails(t, index):
            return index
    return NONE


@kernel
def longest_waiting(t: Timeline, rounds: int) -> tuple[int, int]:
    """The lane whose pass has waited longest, and when that will be so many rounds of all passes.

    It is the backstop against starvation, for policies whose own rules allow it.
    """
    round_ps, oldest, since_ps = 0, 0, NEVER
    for index in range(len(t.lanes)):
        if t.lanes[index].task != NONE:
            job = job_of(t, t.lanes, index)
            round_ps += job.cost_ps
            waiting_since_ps = max(t.lanes[index].job_ready_ps, job.arrival_ps)
            if waiting_since_ps < since_ps:
                oldest, since_ps = index, waiting_since_ps
    return oldest, since_ps + min(round_ps, NEVER // 2 // rounds) * rounds


@kernel
def overdue(t: Timeline) -> int:
    oldest, due_ps = longest_waiting(t, PATIENCE_ROUNDS)
    return oldest if t.chip[0].matrix_free_ps > due_ps and is_ready(t, oldest) else NONE
