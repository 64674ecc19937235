"""First come, first served."""

from typing import ClassVar

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry
from npusim.schedulers.picks import lesser
from npusim.schedulers.predictor import arrival_ps, is_ready, issue, wants_more
from npusim.schedulers.state import NEVER, NONE, Timeline


class Fifo(Scheduler):
    """Whole requests in order of arrival, each fetched while the one before it computes."""

    kind: str = "fifo"
    interleaves: ClassVar[bool] = False

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline)


@entry
def _plan(t: Timeline) -> None:
    while wants_more(t):
        first = (True, NEVER, NONE)
        for index in range(len(t.lanes)):
            if is_ready(t, index):
                first = lesser(first, (not t.lanes[index].open, arrival_ps(t, index), index))
        issue(t, first[-1], 0)
