"""AI-MT (Baek et al., ISCA 2020), as Layerweaver's authors modelled it."""

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.picks import lesser, overdue, trailing_vector_task
from npusim.schedulers.predictor import is_ready, issue, next_task, wants_more
from npusim.schedulers.state import NEVER, NONE, Timeline
from npusim.spec import Fraction


class AiMt(Scheduler):
    """Two thresholds steer between long and short layers; otherwise the streams alternate."""

    kind: str = "ai-mt"
    backlog: Fraction = 0.3
    """Below this much fetched compute, as a share of the time to fill the buffer, it fetches a
    layer whose compute outlasts its fetch."""
    free: Fraction = 0.7
    """Below this free share of the buffer, it takes the layer with the least compute."""

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline, self.backlog, self.free)


@entry
def _plan(t: Timeline, backlog: float, free: float) -> None:
    capacity_ps = t.chip[0].capacity_ps
    while wants_more(t):
        index = trailing_vector_task(t)
        if index == NONE:
            index = overdue(t)
        if index == NONE:
            index = _choose(t, int(backlog * capacity_ps), int(free * capacity_ps))
        issue(t, index, 0)


@kernel
def _choose(t: Timeline, low_backlog_ps: int, low_free_ps: int) -> int:
    chip = t.chip[0]
    next_in_turn = long_in_turn = shortest = (NEVER, NONE)
    for index in range(len(t.lanes)):
        if is_ready(t, index):
            lane = t.lanes[index]
            task = next_task(t, lane)
            next_in_turn = lesser(next_in_turn, (lane.ready_ps, index))
            shortest = lesser(shortest, (task.duration_ps, index))
            if task.duration_ps > task.fetch_ps:
                long_in_turn = lesser(long_in_turn, (lane.ready_ps, index))
    if chip.matrix_free_ps - chip.fetched_ps < low_backlog_ps and long_in_turn[1] != NONE:
        return long_in_turn[1]
    return shortest[1] if chip.free_ps < low_free_ps else next_in_turn[1]
