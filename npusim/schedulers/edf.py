"""Earliest deadline first, within priorities."""

from typing import ClassVar

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry
from npusim.schedulers.picks import lesser, overdue
from npusim.schedulers.predictor import arrival_ps, is_ready, issue, job_of, wants_more
from npusim.schedulers.state import NEVER, NONE, Timeline


class Edf(Scheduler):
    """The highest priority, then the earliest deadline, preempts at the end of any task."""

    kind: str = "edf"
    preempts: ClassVar[bool] = True

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline)


@entry
def _plan(t: Timeline) -> None:
    while wants_more(t):
        first = (1, NEVER, NEVER, NONE)
        for index in range(len(t.lanes)):
            if is_ready(t, index):
                job, arrived_ps = job_of(t, t.lanes, index), arrival_ps(t, index)
                due_ps = min(NEVER, arrived_ps + job.deadline_ps)
                first = lesser(first, (-job.priority, due_ps, arrived_ps, index))
        # Only a stream that never lets its lane go idle can starve others. The rest never yield,
        # which keeps their blocking bounded.
        index = first[-1]
        starving = overdue(t) if first[2] <= t.lanes[index].job_ready_ps else NONE
        issue(t, index if starving == NONE else starving, 0)
