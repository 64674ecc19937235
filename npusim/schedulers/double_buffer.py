"""Double buffering."""

from typing import ClassVar

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry
from npusim.schedulers.picks import whole_requests
from npusim.schedulers.predictor import issue, wants_more
from npusim.schedulers.state import Timeline


class DoubleBuffer(Scheduler):
    """Whole requests with equal time; the next layer's fetch overlaps only this layer's compute."""

    kind: str = "double-buffer"
    interleaves: ClassVar[bool] = False

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline)


@entry
def _plan(t: Timeline) -> None:
    while wants_more(t):
        issue(t, whole_requests(t, True), t.chip[0].matrix_start_ps)
