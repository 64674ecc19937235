"""PREMA's token policy (Choi and Rhu, HPCA 2020)."""

from typing import ClassVar

from npusim.schedulers.base import Scheduler
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.picks import lesser, overdue
from npusim.schedulers.predictor import arrival_ps, is_ready, issue, job_of, wants_more
from npusim.schedulers.state import NEVER, NONE, Timeline

_LOW, _MEDIUM, _HIGH = 1, 3, 9


class Prema(Scheduler):
    """Of the requests with the most tokens, the one with the least time left runs.

    Priorities 0, 1 and above start with 1, 3 and 9 tokens, and gain as many again for each
    standalone time that they wait.
    """

    kind: str = "prema"
    preempts: ClassVar[bool] = True

    def plan(self, timeline: Timeline) -> None:
        _plan(timeline)


@entry
def _plan(t: Timeline) -> None:
    while wants_more(t):
        index = overdue(t)
        issue(t, _choose(t) if index == NONE else index, 0)


@kernel
def _choose(t: Timeline) -> int:
    chip, first = t.chip[0], (0, NEVER, NONE)
    now_ps = max(chip.now_ps, chip.matrix_free_ps, chip.vector_free_ps)
    for index in range(len(t.lanes)):
        if is_ready(t, index):
            job = job_of(t, t.lanes, index)
            done_ps = int(job.cost_ps * min(1.0, t.lanes[index].spent_ps / max(1, job.compute_ps)))
            waited_ps = max(0, now_ps - arrival_ps(t, index) - done_ps)
            granted = _LOW if job.priority == 0 else _MEDIUM if job.priority == 1 else _HIGH
            tokens = granted * (1 + waited_ps / max(1, job.cost_ps))
            level = _HIGH if tokens >= _HIGH else _MEDIUM if tokens >= _MEDIUM else _LOW
            first = lesser(first, (-level, job.cost_ps - done_ps, index))
    return first[-1]
