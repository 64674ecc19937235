"""The baseline that Layerweaver's paper calls Fair."""

from typing import ClassVar

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry
from npusim.schedulers.picks import whole_requests
from npusim.schedulers.predictor import issue, wants_more
from npusim.schedulers.state import Timeline


class Fair(Scheduler):
    """One request at a time, nothing fetched early for the next, and equal time for each stream."""

    kind: str = "fair"
    interleaves: ClassVar[bool] = False

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline)


@entry
def _plan(t: Timeline) -> None:
    chip = t.chip[0]
    while wants_more(t):
        index = whole_requests(t, True)
        drained_ps = max(chip.matrix_free_ps, chip.vector_free_ps)
        issue(t, index, 0 if t.lanes[index].open else drained_ps)
