"""Keeps several chips on one clock: whichever is due first goes on, until another is due.

A host's plan is only a prediction until it is settled, so another chip's work can cut it short
at any earlier moment. A run on one chip never has to wait for its turn.
"""

from collections.abc import Callable, Generator, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple, Protocol

from npusim.base.progress import progress
from npusim.engine.state import NEVER

_STEPS_BETWEEN_REPORTS = 32


class Wait(NamedTuple):
    until_ps: int
    is_idle: bool = False
    """It has no work and expects none. When that holds for all, the run is over."""


Turns = Generator[Wait, bool, None]
"""It yields before it passes `next_ps`, and is told whether it was woken. It never returns."""


class Party(Protocol):
    """A chip's host, or a route between chips."""

    @property
    def next_work_ps(self) -> int:
        """When its streams next have anything to do, as far as it knows."""

    def turns(self, clock: "Coordinator") -> Turns: ...


class Coordinator:
    def __init__(
        self,
        parties: Sequence[Party],
        share_done: Callable[[], float],
        end_ps: int = NEVER,
        until: Callable[[], bool] | None = None,
    ) -> None:
        """Until `end_ps`, until `until()` after a source has acted, or until no work is left."""
        self.now_ps, self.end_ps, self.next_ps = 0, end_ps, NEVER
        """`next_ps` is when another party is due, and so the earliest that it can wake this one."""
        self.may_end_early = bool(until) and len(parties) > 1
        """At a moment that a party can't foresee."""
        self._parties, self._share_done, self._until = parties, share_done, until
        self._steps = _STEPS_BETWEEN_REPORTS * len(parties)  # all have started by then
        self._numbers = {id(each): at for at, each in enumerate(parties)}
        self._turns = [each.turns(self) for each in parties]
        self._agenda = [(0, at, 0) for at in range(len(parties))]
        """When each is due, its number, and which of its waits that is."""
        self._waits, self._busy = [0] * len(parties), set(range(len(parties)))
        self._is_woken: list[bool | None] = [None] * len(parties)
        self._running = -1

    def run(self) -> int:
        """Returns the run's length."""
        agenda, waits, is_woken = self._agenda, self._waits, self._is_woken
        with progress("Simulating", 1) as self._report:
            while agenda:
                due_ps, at, wait = heappop(agenda)
                if wait != waits[at]:
                    continue
                self.now_ps, self._running = due_ps, at
                self.next_ps = agenda[0][0] if agenda else NEVER
                was_woken, is_woken[at] = is_woken[at], False
                until_ps, is_idle = self._turns[at].send(was_woken)  # type: ignore[arg-type]
                self._running = -1
                self._plan(at, until_ps)
                (self._busy.discard if is_idle else self._busy.add)(at)
                if not self._busy and self.now_ps < self.end_ps:
                    self._end()
        self._turns.clear()
        return self.now_ps

    def wake(self, party: Party) -> None:
        """Cuts its wait short, now."""
        self._wake(self._numbers[id(party)])

    def lull_end_ps(self, own_ps: int) -> int:
        """No stream has work for the running party before then, given when its own next do.

        With nothing more to come, the run ends with what is under way, and there is no lull.
        """
        others_ps = NEVER
        for party in (each for at, each in enumerate(self._parties) if at != self._running):
            if (others_ps := min(others_ps, party.next_work_ps)) <= self.next_ps:
                others_ps = self.next_ps
                break
        return min(own_ps, others_ps, self.end_ps) if min(own_ps, others_ps) < NEVER else 0

    def is_over(self) -> bool:
        """For a party to ask after its sources have acted."""
        self._steps -= 1
        if self._steps < 0:
            self._steps = _STEPS_BETWEEN_REPORTS * len(self._waits)
            self._report(max(self._share_done(), self.now_ps / self.end_ps))
        if self._until and self.now_ps < self.end_ps and self._until():
            self._end()
        return self.now_ps >= self.end_ps

    def _end(self) -> None:
        self.end_ps = self.now_ps
        for at in range(len(self._waits)):
            self._wake(at)

    def _wake(self, at: int) -> None:
        if at != self._running and self._is_woken[at] is False:
            self._is_woken[at], self.next_ps = True, self.now_ps
            self._busy.add(at)
            self._plan(at, self.now_ps)

    def _plan(self, at: int, due_ps: int) -> None:
        agenda, waits = self._agenda, self._waits
        waits[at] += 1
        if due_ps < NEVER:
            heappush(agenda, (due_ps, at, waits[at]))
        if len(agenda) > 4 * len(waits):  # most are waits that were cut short
            agenda[:] = [each for each in agenda if each[2] == waits[each[1]]]
            heapify(agenda)
