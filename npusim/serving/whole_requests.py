"""A source whose every request is one and the same job, and whose order is known beforehand."""

from bisect import bisect_right
from collections import deque
from typing import Any

import numpy as np

from npusim.engine.accounting import COMPLETION
from npusim.engine.queues import Job
from npusim.engine.state import JOBS_IN_SLOT, NEVER, NONE
from npusim.serving.source import REFILL, Outcomes, Source


class WholeRequestSource(Source):
    """The engine's list of completions says all. Slot i serves requests i, i + slots and so on."""

    def _begin(self) -> None:
        self._job = self._job_for(self.composer.compose(None, deque([0])), NONE, wakes=False)
        self._completions, self._next = bytearray(), list(range(self.slots))
        self._arrived = self._submitted = 0
        for at in () if self.arrivals else range(self.slots):
            if self.early_fetch:
                job, times = (
                    self._job._replace(request=at, request_step=self.slots),
                    len(range(at, self._offered, self.slots)),
                )
                self._queues.repeat(self._first_slot + at, job, times)
            else:
                self._serve_in_turn(at, 0)

    def update(self, now_ps: int, ended: np.ndarray) -> None:
        self._completions += ended.tobytes()
        self._left += len(ended)
        if self.arrivals:
            self._serve_in_order(now_ps)
        elif not self.early_fetch:
            for _, end_ps, _, slot, _ in ended.tolist():
                self._serve_in_turn(slot - self._first_slot, end_ps)

    def _serve_in_order(self, now_ps: int) -> None:
        times_ps, queues, slot = self._arrival_ps, self._queues, self._first_slot
        arrived = self._arrived = bisect_right(times_ps, now_ps, self._arrived)
        # The only slot of a run leaves no choice, so seeing its future changes nothing.
        known = self._offered if len(queues.slots) == 1 else arrived
        first, stop = self._submitted, min(known, self._left + JOBS_IN_SLOT)
        last = self._offered - 1 if self._last_wake_ps == NEVER else NONE
        (program, cost_ps), promise = self._job[:2], self._job[7:]
        for at in range(first, stop):
            wakes = at % REFILL == REFILL - 1 or at == last
            queues.submit(slot, Job(program, cost_ps, at, 0, True, wakes, times_ps[at], *promise))
        self._submitted = stop
        queues.set_queued(slot, max(0, arrived - stop))
        # Behind a full slot an arrival changes nothing, so a long queue costs no time.
        has_next = stop < min(self._offered, self._left + JOBS_IN_SLOT)
        self.wakes_at_ps = times_ps[stop] if has_next else self._last_wake_ps

    def _serve_in_turn(self, at: int, now_ps: int) -> None:
        if (request := self._next[at]) < self._offered:
            self._next[at] += self.slots
            (program, cost_ps), promise = self._job[:2], self._job[7:]
            job = Job(program, cost_ps, request, 0, True, True, now_ps, *promise)
            self._queues.submit(self._first_slot + at, job)

    def _outcomes(self) -> Outcomes:
        rows, arrival_ps = np.frombuffer(self._completions, COMPLETION), np.array(self._arrival_ps)
        request, end_ps = np.arange(len(rows)), rows["end_ps"]
        for at in range(self.slots) if self.slots > 1 else ():
            own = rows["slot"] == self._first_slot + at
            request[own] = np.arange(at, own.sum() * self.slots, self.slots)
        free_ps = np.full(request.max(initial=-1) + 1 + self.slots, NONE)
        free_ps[: self.slots], free_ps[self.slots :][request] = 0, end_ps
        arrival_ps = arrival_ps if self.arrivals else free_ps[: self._offered]
        ended: dict[str, Any] = {x: rows[x] for x in ("start_ps", "end_ps", "retries", "failed")}
        ended |= {"request": request, "first_ps": end_ps, "batch": None, "blocked_ps": None}
        if self.terms.has_deadline:
            since_ps = np.maximum(arrival_ps[request], free_ps[request])
            ended["blocked_ps"] = end_ps - since_ps - self._job.cost_ps
        for name in ("corrected", "undetected"):
            ended[name] = np.broadcast_to(getattr(self._job.program, name), len(rows))
        return Outcomes(ended, arrival_ps)
