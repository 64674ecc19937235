"""Our own scheduler: it searches many layers ahead, where Layerweaver's looks at one."""

from typing import Annotated, ClassVar

from pydantic import Field

from npusim.schedulers.base import Scheduler
from npusim.schedulers.beam import MOST_TASKS_IN_STEP, Beam, new_beam, search
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.picks import PATIENCE_ROUNDS, longest_waiting, trails
from npusim.schedulers.predictor import is_ready, issue, wants_more
from npusim.schedulers.state import DEFAULT_WINDOW, NONE, Timeline
from npusim.spec import Count

_LEAST_WIDTH = 4


class Lookahead(Scheduler):
    """A beam search for the order that idles least, keeps deadlines and honours weights."""

    kind: str = "lookahead"
    preempts: ClassVar[bool] = True
    width: Annotated[Count, Field(le=256)] = 24
    """Partial plans kept at each step, with two streams. With more streams, fewer are kept."""
    depth: Annotated[Count, Field(ge=4, le=4096)] = 256
    """Layers searched ahead. The last quarter is searched again before it is run."""

    window: Annotated[Count, Field(ge=4, le=65_536)] = DEFAULT_WINDOW
    """Tasks planned at a time. Each partial plan needs room for as many."""

    def plan(self, timeline: Timeline) -> None:
        lanes = len(timeline.lanes)
        width = min(self.width, max(_LEAST_WIDTH, 2 * self.width // lanes))
        _plan(timeline, new_beam(width, self.depth, lanes, len(timeline.rows)))


@entry
def _plan(t: Timeline, beam: Beam) -> None:
    while wants_more(t):
        index, steps = _without_choice(t), 1
        if index == NONE:
            steps = search(t, beam)
            steps -= steps // 4 if steps == len(beam.path) else 0
        for step in range(steps):
            lane = beam.path[step] if index == NONE else index
            for taken in range(MOST_TASKS_IN_STEP):
                if not wants_more(t) or (taken and not trails(t, lane)):
                    break
                issue(t, lane, 0)


@kernel
def _without_choice(t: Timeline) -> int:
    """The only lane with work, or one that is starving. It is patient, for deadlines' sake."""
    oldest, overdue_ps = longest_waiting(t, 4 * PATIENCE_ROUNDS)
    working = 0
    for lane in t.lanes:
        working += lane.task != NONE
    is_forced = working == 1 or t.chip[0].matrix_free_ps > overdue_ps
    return oldest if is_forced and is_ready(t, oldest) else NONE
