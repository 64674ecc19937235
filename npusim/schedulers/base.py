"""The interface of a scheduler."""

from typing import Annotated, ClassVar

from pydantic import Field

from npusim.errors import InputError
from npusim.registry import Plugin
from npusim.schedulers.kernel import entry
from npusim.schedulers.predictor import wants_more
from npusim.schedulers.snapshot import Request, Snapshot
from npusim.schedulers.state import DEFAULT_WINDOW, Timeline
from npusim.spec import Count, written
from npusim.units import Seconds


class Scheduler(Plugin):
    """Orders the ready requests' tasks.

    A subclass gives `kind` a default and overrides `choose`. The plan is made again whenever a
    request arrives or retries, so a choice must follow from the snapshot alone.
    """

    family: ClassVar[str] = "schedulers"
    interleaves: ClassVar[bool] = True
    """Whether requests overlap, and so must share the activation space."""
    preempts: ClassVar[bool] = False
    """Whether an arrival may overtake tasks whose bytes are already fetched."""

    planning_time: Annotated[Seconds, Field(le=1)] = written("0 s")
    """The host's time to plan one layer. A layer's fetch waits for it."""
    window: Annotated[Count, Field(ge=4, le=1_000_000)] = DEFAULT_WINDOW
    """Tasks planned at a time, which also bounds how many are fetched ahead."""

    def choose(self, snapshot: Snapshot) -> Request:
        """The one of `snapshot.ready` whose next task comes next."""
        raise InputError(f"scheduler {self.kind!r} must define choose(self, snapshot)")

    def plan(self, timeline: Timeline) -> None:
        """Issues tasks while the predictor `wants_more`. Built-in policies compile this loop."""
        snapshot = Snapshot(timeline)
        while _wants_more(timeline):
            snapshot.issue(self.choose(snapshot))


@entry
def _wants_more(t: Timeline) -> bool:
    return wants_more(t)
