"""Choices that several policies share. Each returns a lane, or NONE."""

from npusim.schedulers.kernel import kernel
from npusim.schedulers.predictor import is_ready, job_of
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
def trailing_vector_task(t: Timeline) -> int:
    """Vector work follows its producer at once, so that it overlaps whatever is woven next."""
    for index in range(len(t.lanes)):
        lane = t.lanes[index]
        is_partway = lane.task != NONE and lane.position
        if is_partway and t.tasks[lane.task].engine == VECTOR and is_ready(t, index):
            return index
    return NONE


@kernel
def overdue(t: Timeline) -> int:
    """The backstop against starvation, for policies whose own rules allow it."""
    round_ps, oldest, since_ps = 0, NONE, NEVER
    for index in range(len(t.lanes)):
        if t.lanes[index].task != NONE:
            job = job_of(t, t.lanes, index)
            round_ps += job.cost_ps
            waiting_since_ps = max(t.lanes[index].job_ready_ps, job.arrival_ps)
            if waiting_since_ps < since_ps:
                oldest, since_ps = index, waiting_since_ps
    is_late = (t.chip[0].matrix_free_ps - since_ps) // PATIENCE_ROUNDS > round_ps
    return oldest if is_late and is_ready(t, oldest) else NONE
