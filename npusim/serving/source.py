"""Keeps a stream's requests from their arrival to their end, and feeds its slots their passes."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from npusim.compiler.program import Demand
from npusim.engine.accounting import COMPLETION
from npusim.engine.queues import Job, Queues, Slack
from npusim.engine.state import JOBS_IN_SLOT, NEVER, NONE
from npusim.errors import check_limit
from npusim.serving.arrivals import MAX_REQUESTS, Arrivals
from npusim.serving.batching import Batching, Carried, Composer, Pass
from npusim.serving.served import Served, Terms
from npusim.serving.slack import SlackFinder
from npusim.units import MAX_TIME_S, PS_PER_S, to_ps

MAX_TASKS = 10**11
MAX_PLANNED_S = 2 * MAX_TIME_S
"""A plan may reach this far past the run's end, and its times must still fit in 64 bits."""

_REFILL = JOBS_IN_SLOT // 2
# The running pass, and the next one so that its weights can be fetched meanwhile.
_PASSES_AHEAD = 2
_ENDED = ("request", "start_ps", "first_ps", "end_ps", "retries", "failed", "blocked_ps", "batch")


class Follower(Protocol):
    sources: Sequence["Source"]

    def __call__(self, request: int, began_ps: int, now_ps: int) -> None:
        """Hears of a request that has completed, and of when its chain began."""


@dataclass
class SourceSlot:
    number: int
    queue: deque[int]
    """Of requests that wait. Slots share one, unless each is a client's own."""
    passes: deque[tuple[Pass, Job]] = field(default_factory=deque)
    carried: Carried = None
    """By the last pass that ended."""
    free_ps: int = 0


@dataclass(slots=True)
class _Running:
    start_ps: int
    first_token_ps: int = 0
    retries: int = 0
    corrected: float = 0
    undetected: float = 0
    """Hazards, like a program's."""


@dataclass
class Source:
    """The host calls it between plans. Its `composer` decides what each pass holds.

    Without `arrivals`, each of `clients` sends its next request when its last one ends.
    """

    composer: Composer
    batching: Batching
    arrivals: Arrivals | None
    seed: np.random.SeedSequence
    requests: int | None
    terms: Terms
    numbers: "range | array[int]"
    """Its requests' numbers in their stream: those of its turn, or those that it is handed."""
    slots: int = 1
    clients: int = 1
    queue_limit: int | None = None
    early_fetch: bool = True
    is_foreseen: bool = False
    """Each slot's passes are known beforehand, so many can be submitted at once. Slot i then
    serves requests i, i + slots and so on."""
    is_followed: bool = False
    """Its `followers` must hear at once of each request that it completes."""

    def __post_init__(self) -> None:
        self.workload, self.has_arrivals = self.composer.workload, self.arrivals is not None
        self.wakes_at_ps = NEVER
        """When it next needs `update`, apart from the end of a job that `wakes` it."""
        self._size, self._wait_ps = self.batching.size, to_ps(self.batching.wait)
        self._is_bulk = self.is_foreseen and self.composer.passes == 1 and not self.is_followed
        """A job is then a request, and the engine's own list of completions says all."""
        self.followers: list[Follower] = []
        self.waiting_later: Callable[[], float] = float
        """Its requests that wait for other chips, which count against its `queue_limit`."""
        self.at_once = self.slots
        """The most passes that it has under way."""
        self._began_ps = array("q")
        self._queue: deque[int] = deque()
        self._running: dict[int, _Running] = {}
        self._ended, self._hazards, self._dropped = array("q"), array("d"), array("q")
        self._completions = bytearray()
        self._arrived = self._count = self._passes = self._members = 0

    def share_done(self) -> float:
        """For progress, and where the run ends with its last request."""
        total = len(self._arrival_ps) if self.arrivals else self.requests or NEVER
        return (self._count + len(self._dropped)) / total if total else 1

    @property
    def waiting(self) -> int:
        """Requests that have arrived, and have no place in a batch."""
        present = self._arrived - self._count - len(self._dropped)
        return max(0, present - sum(map(self._places, self._slots)))

    def receive(self, request: int, began_ps: int, now_ps: int) -> None:
        """From another source, which has just ended it."""
        assert isinstance(self.numbers, array)
        self.numbers.append(request)
        self._arrival_ps.append(now_ps)
        self._began_ps.append(began_ps)
        self.wakes_at_ps = now_ps
        self._wake()

    def start(self, queues: Queues, first_slot: int, end_ps: int) -> None:
        """At time 0. Its slots are numbered from `first_slot`."""
        arrival_ps, goes_on = np.zeros(min(self.clients, self.requests or NEVER), np.int64), False
        if self.arrivals and isinstance(turn := self.numbers, range):
            arrival_ps, goes_on = self.arrivals.timetable(self.seed, self.requests, end_ps)
            arrival_ps = arrival_ps[turn.start :: turn.step]
        elif self.arrivals:
            arrival_ps = arrival_ps[:0]
        self._offered = len(arrival_ps) if self.arrivals else self.requests or NEVER
        self._check_length(queues, end_ps)
        self._arrival_ps = array("q", arrival_ps.tobytes())
        if isinstance(self.numbers, range):
            self._began_ps = self._arrival_ps
        self._queues, self._last_wake_ps = queues, end_ps if goes_on else NEVER
        self._slots = [
            SourceSlot(first_slot + at, deque([at][: self._offered > at]))
            if self.is_foreseen
            else SourceSlot(first_slot + at, self._queue)
            for at in range(self.slots)
        ]
        self._now_ps, self._slack = 0, None
        generates = self.workload.model.generates and not self._is_bulk
        if queues.wants_slack and self.terms.has_deadline and generates:
            moments = self._start_ps, self._first_token_ps
            self._slack = SlackFinder(self.terms, self.composer, *moments)
        if self._is_bulk:
            self._job = self._job_for(self.composer.compose(None, deque([0])), NONE, wakes=False)
            for at, slot in enumerate(() if self.arrivals else self._slots):
                if self.early_fetch:
                    job = self._job._replace(request=at, request_step=self.slots)
                    queues.repeat(slot.number, job, len(range(at, self._offered, self.slots)))
                else:
                    self._serve_in_turn(slot, 0)
        self.update(0, np.empty(0, COMPLETION))

    def update(self, now_ps: int, ended: np.ndarray) -> None:
        """At `wakes_at_ps`, and after jobs of its slots end. The rows are then overwritten."""
        self._now_ps = now_ps
        if self._is_bulk:
            self._completions += ended.tobytes()
            self._count += len(ended)
            if self.arrivals:
                self._serve_in_order(now_ps)
            elif not self.early_fetch:
                for _, end_ps, _, number, _ in ended.tolist():
                    self._serve_in_turn(self._slots[number - self._slots[0].number], end_ps)
            return
        for start_ps, end_ps, retries, number, failed in ended.tolist():
            slot = self._slots[number - self._slots[0].number]
            self._retire(slot, start_ps, end_ps, retries, failed)
        if self.is_foreseen:
            self._serve_clients()
        else:
            self._serve_queue(now_ps)

    def _check_length(self, queues: Queues, end_ps: int) -> None:
        """Refuses what would pass a limit even alone."""
        demand, offered, together = self.composer.rough_demand(), self._offered, self._size
        request_ps = max(*demand.busy_ps, demand.serial_ps / self.slots)
        most = min(offered, end_ps / request_ps)
        if end_ps == NEVER:
            check_limit("simulated seconds", offered / together * request_ps / PS_PER_S, MAX_TIME_S)
        check_limit("requests in one stream", most, MAX_REQUESTS)
        check_limit("tasks in one stream", most * demand.tasks / together, MAX_TASKS)
        streams = len(queues.workloads)
        planned = min(offered * streams, len(queues.timeline.rows) / demand.tasks + streams)
        planned_s = planned * (demand.serial_ps + demand.transfer_ps) / PS_PER_S
        check_limit("seconds of work in the scheduler's window", planned_s, MAX_PLANNED_S)

    def _serve_in_order(self, now_ps: int) -> None:
        times_ps, queues, slot = self._arrival_ps, self._queues, self._slots[0].number
        arrived = self._arrived = bisect_right(times_ps, now_ps, self._arrived)
        # The only slot of a run leaves no choice, so seeing its future changes nothing.
        known = self._offered if len(queues.slots) == 1 else arrived
        first, stop = self._passes, min(known, self._count + JOBS_IN_SLOT)
        last = self._offered - 1 if self._last_wake_ps == NEVER else NONE
        (program, cost_ps), promise = self._job[:2], self._job[7:]
        for at in range(first, stop):
            wakes = at % _REFILL == _REFILL - 1 or at == last
            queues.submit(slot, Job(program, cost_ps, at, 0, True, wakes, times_ps[at], *promise))
        self._passes = stop
        queues.set_queued(slot, max(0, arrived - stop))
        # Behind a full slot an arrival changes nothing, so a long queue costs no time.
        has_next = stop < min(self._offered, self._count + JOBS_IN_SLOT)
        self.wakes_at_ps = times_ps[stop] if has_next else self._last_wake_ps

    def _serve_in_turn(self, slot: SourceSlot, now_ps: int) -> None:
        if slot.queue and (request := slot.queue.pop()) < self._offered:
            slot.queue.append(request + self.slots)
            (program, cost_ps), promise = self._job[:2], self._job[7:]
            job = Job(program, cost_ps, request, 0, True, True, now_ps, *promise)
            self._queues.submit(slot.number, job)

    def _serve_clients(self) -> None:
        times_ps, length = self._arrival_ps, self.composer.passes
        refill = 1 if self._slack else _REFILL  # a pass's slack depends on when earlier ones end
        for slot in self._slots:
            while len(slot.passes) < 2 * refill:
                carried = slot.passes[-1][0].carried if slot.passes else slot.carried
                if not (carried or (slot.queue and (self.early_fetch or not slot.passes))):
                    break
                one = self.composer.compose(carried, slot.queue)
                (request,) = one.members
                if not slot.queue and request + self.slots < self._offered:
                    slot.queue.append(request + self.slots)  # it arrives when this one ends
                    times_ps.extend([NONE] * (slot.queue[0] + 1 - len(times_ps)))
                is_low = (request // self.slots * length + one.pass_index + 1) % refill == 0
                is_awaited = self.is_followed or not self.early_fetch
                self._submit(slot, one, is_low or bool(one.finished and is_awaited))

    def _serve_queue(self, now_ps: int) -> None:
        queue = self._queue
        if self._admit(now_ps) and self._size > 1:
            for slot in self._slots:  # batches that haven't begun are formed again, larger
                if slot.passes and len(slot.passes[-1][0].members) < self._size:
                    self._withdraw(slot, keep=self._begun(slot))
        drop_ps = self._drop_late(now_ps) if self.terms.drop_ps < NEVER else NEVER
        self._fill(now_ps)
        self._set_queued(len(queue))
        self.wakes_at_ps = min(self._last_wake_ps, drop_ps)
        # Behind a whole batch an arrival changes nothing, so a long queue costs no time.
        is_watching = len(queue) < self._size or self.queue_limit is not None
        if is_watching and self._arrived < len(self._arrival_ps):
            self.wakes_at_ps = min(self.wakes_at_ps, self._arrival_ps[self._arrived])
        if queue and not self._is_due(now_ps):
            self.wakes_at_ps = min(self.wakes_at_ps, self._arrival_ps[queue[0]] + self._wait_ps)

    def _fill(self, now_ps: int) -> None:
        """A new batch waits for whichever slot is free first, so only one can plan it ahead."""
        for depth in range(_PASSES_AHEAD):
            for slot in self._slots:
                if len(slot.passes) == depth:
                    carried = slot.passes[-1][0].carried if depth else slot.carried
                    if carried or ((not depth or self.slots == 1) and self._is_due(now_ps)):
                        self._submit(slot, self.composer.compose(carried, self._queue), wakes=True)

    def _drop_late(self, now_ps: int) -> int:
        """Those that are overdue and haven't started. Returns when the next one may be."""
        began_ps, queue, oldest_ps = self._began_ps, self._queue, now_ps - self.terms.drop_ps
        planned: list[int] = []
        for slot in self._slots:
            begun = self._begun(slot)
            own = [began_ps[x] for one, _ in [*slot.passes][begun:] for x in one.joined]
            if own and min(own) <= oldest_ps:
                self._withdraw(slot, keep=begun)
            else:
                planned += own
        kept: list[int] = []
        while queue and len(kept) < _PASSES_AHEAD * self._size * self.slots:
            (kept if began_ps[queue[0]] > oldest_ps else self._dropped).append(queue.popleft())
        queue.extendleft(reversed(kept))
        planned += [began_ps[each] for each in kept]
        return min(planned) + self.terms.drop_ps if planned else NEVER

    def _wake(self) -> None:
        self._queues.wake()

    def _put(self, slot: int, job: Job) -> None:
        self._queues.submit(slot, job)

    def _take_back(self, slot: int, keep: int) -> None:
        self._queues.withdraw(slot, keep)

    def _begun(self, slot: SourceSlot) -> int:
        """Its passes that can't be formed again."""
        return self._queues.has_begun(slot.number)

    def _set_slack(self, slot: int, slack: Slack) -> None:
        self._queues.set_slack(slot, slack)

    def _set_queued(self, requests: int) -> None:
        for slot in self._slots:
            self._queues.set_queued(slot.number, requests)

    def _is_due(self, now_ps: int) -> bool:
        queue = self._queue
        if not queue or len(queue) >= self._size:
            return bool(queue)
        return self._arrival_ps[queue[0]] + self._wait_ps <= now_ps

    def _admit(self, now_ps: int) -> bool:
        first, stop = self._arrived, bisect_right(self._arrival_ps, now_ps, self._arrived)
        self._arrived = admitted = stop
        if self.queue_limit is not None and first < stop:
            present = first - self._count - len(self._dropped)
            places = self.queue_limit + sum(map(self._places, self._slots))
            places -= int(self.waiting_later())
            admitted = min(stop, first + max(0, places - present))
            self._dropped.extend(range(admitted, stop))
        self._queue.extend(range(first, admitted))
        return first < admitted

    def _places(self, slot: SourceSlot) -> int:
        """For requests that don't count as waiting: those of the batch that runs or is forming."""
        if not slot.passes or self._size == 1:
            return self._size
        head = slot.passes[0][0]
        is_closed = self._begun(slot) or len(head.joined) < len(head.members)
        return len(head.members) if is_closed else self._size

    def _job_for(self, one: Pass, arrival_ps: int, wakes: bool) -> Job:
        (program, cost_ps), terms = self.composer.priced(one), self.terms
        if (due_ps := terms.due_ps(one.tokens_given)) < NEVER and arrival_ps != NONE:
            due_ps -= arrival_ps - self._began_ps[one.members[0]]
        has_seats = len(one.members) + len(self._queue) < self._size
        return Job(
            program,
            cost_ps,
            one.members[0],
            one.pass_index,
            bool(one.finished),  # closes, since a continuous batch may never empty
            wakes,
            arrival_ps,
            due_ps,
            terms.priority,
            terms.weight / self.slots,
            self._slack_of(one, cost_ps),
            has_seats or not self.arrivals or terms.due_ps(0) == NEVER,
        )

    def _slack_of(self, one: Pass, cost_ps: int) -> Slack:
        oldest, allowed_ps = one.members[0], self.terms.due_ps(0)
        earlier_ps = self._arrival_ps[oldest] - self._began_ps[oldest] if self._began_ps else 0
        if self._slack:
            return self._slack.of(one, cost_ps, self._queue, self._start_ps(oldest) + earlier_ps)
        return Slack(allowed_ps, allowed_ps).after(earlier_ps)

    def _start_ps(self, request: int) -> int:
        """Of its deadlines. A client's next request counts as sent now."""
        return self._now_ps if (at_ps := self._began_ps[request]) == NONE else at_ps

    def _first_token_ps(self, request: int) -> int:
        return self._running[request].first_token_ps if request in self._running else 0

    def _submit(self, slot: SourceSlot, one: Pass, wakes: bool) -> None:
        job = self._job_for(one, self._arrival_ps[one.members[0]], wakes)
        self._put(slot.number, job)
        slot.passes.append((one, job))

    def _withdraw(self, slot: SourceSlot, keep: int) -> None:
        self._take_back(slot.number, keep)
        while len(slot.passes) > keep:
            slot.queue.extendleft(reversed(slot.passes.pop()[0].joined))

    def _retire(
        self, slot: SourceSlot, start_ps: int, end_ps: int, retries: int, failed: bool
    ) -> None:
        """A retry or a failure befalls every request in a pass, and a hit only one of them."""
        (one, job), running, times_ps = slot.passes.popleft(), self._running, self._arrival_ps
        program, members = job.program, one.members
        for request in one.joined:
            running[request] = _Running(start_ps, start_ps * self.composer.arrives_cached)
        for request in one.prompted:
            running[request].first_token_ps = end_ps
        corrected, undetected = self.composer.hazards(program)
        if retries or corrected or undetected:
            sizes = one.tokens or [1] * len(members)
            total = sum(sizes)
            for request, size in zip(members, sizes, strict=True):
                each = running[request]
                each.retries += retries
                each.corrected += corrected * size / total
                each.undetected += undetected * size / total
        if failed:
            self._withdraw(slot, keep=0)
        if self._slack and slot.passes and one.prompted:  # the time for later tokens has begun
            next_pass, next_job = slot.passes[0]
            self._set_slack(slot.number, self._slack_of(next_pass, next_job.cost_ps))
        slot.carried = self.composer.ended(one, program, failed)
        self._passes, self._members = self._passes + 1, self._members + len(members)
        free_ps, slot.free_ps = slot.free_ps, end_ps
        if not (leaving := members if failed else one.finished):
            return
        filled_ps = times_ps[members[-1]] if len(members) == self._size else NEVER
        free_ps = max(free_ps, min(times_ps[members[0]] + self._wait_ps, filled_ps))
        outcome = failed, end_ps - free_ps - job.cost_ps, len(members)
        for request in leaving:
            each = running.pop(request)
            moments_ps = each.start_ps, each.first_token_ps or end_ps, end_ps
            self._ended.extend((request, *moments_ps, each.retries, *outcome))
            self._hazards.extend((each.corrected, each.undetected))
            self._count += 1
            for follower in () if failed else self.followers:
                follower(self.numbers[request], self._began_ps[request], end_ps)
            following = request + self.slots if self.is_foreseen else len(times_ps)
            if not self.arrivals and following < self._offered:
                times_ps[following : following + 1] = array("q", [end_ps])

    def _in_bulk(self) -> tuple[dict[str, Any], np.ndarray]:
        """The columns that `_retire` would have written, and every request's arrival."""
        rows, arrival_ps = np.frombuffer(self._completions, COMPLETION), np.array(self._arrival_ps)
        request, end_ps = np.arange(len(rows)), rows["end_ps"]
        for at, slot in enumerate(self._slots if self.slots > 1 else ()):
            own = rows["slot"] == slot.number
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
        return ended, arrival_ps

    def mean_demand(self, completed: int) -> Demand:
        return self.composer.mean_demand(completed)

    def finish(self, now_ps: int) -> Served:
        if self._is_bulk:
            ended, arrival_ps = self._in_bulk()
        else:
            ended = dict(zip(_ENDED, np.array(self._ended).reshape(-1, 8).T, strict=True))
            ended["corrected"], ended["undetected"] = np.array(self._hazards).reshape(-1, 2).T
            arrival_ps = np.array(self._arrival_ps)
        request, failed = ended["request"], ended["failed"].astype(bool)
        is_in_flight, dropped = (arrival_ps >= 0) & (arrival_ps <= now_ps), np.array(self._dropped)
        # Rounded up, so that a run which serves everything doesn't beat its bound by a last digit.
        rate = is_in_flight.sum() / max(1, now_ps) * (1 + 1e-12) if self.arrivals else np.inf
        is_in_flight[request] = is_in_flight[dropped] = False
        in_flight = np.flatnonzero(is_in_flight)
        token_ps = np.full(len(in_flight), NEVER)
        for number, each in self._running.items():
            token_ps[in_flight.searchsorted(number)] = each.first_token_ps or NEVER
        tokens = np.zeros((2, len(in_flight)), int)
        for slot in (each for each in self._slots if each.carried):
            for number, *counts in self.composer.tokens_so_far(slot.carried):
                tokens[:, in_flight.searchsorted(number)] = counts
        numbers = in_stream(self.numbers, request)
        standalone_ps = self.composer.standalone_ps(numbers)
        first = np.array(self.numbers[:1] or [0])
        typical_ps = self.composer.standalone_ps(first) if failed.all() else standalone_ps[~failed]
        columns, summary = self.composer.columns(numbers, ended["batch"]), self.composer.figures()
        is_blockable = self.terms.has_deadline and not self.workload.model.generates
        if self._size > 1:
            summary["batch_size_mean"] = self._members / self._passes if self._passes else None
        return Served(
            request=numbers,
            arrival_ps=arrival_ps[request],
            start_ps=ended["start_ps"],
            first_token_ps=ended["first_ps"],
            end_ps=ended["end_ps"],
            passes=columns.pop("new_tokens"),
            standalone_ps=standalone_ps,
            retries=ended["retries"],
            failed=failed,
            corrected_hazard=ended["corrected"],
            undetected_hazard=ended["undetected"],
            mean_standalone_ps=float(typical_ps.mean()),
            arrivals_per_ps=float(rate),
            in_flight_request=in_stream(self.numbers, in_flight),
            in_flight_ps=arrival_ps[in_flight],
            in_flight_token_ps=token_ps,
            in_flight_given=tokens[0],
            in_flight_owed=tokens[1],
            dropped_request=in_stream(self.numbers, dropped),
            dropped_ps=arrival_ps[dropped],
            terms=self.terms,
            is_open_loop=self.has_arrivals,
            arrivals_go_on=self._last_wake_ps < NEVER,
            blocked_ps=ended["blocked_ps"] if is_blockable else None,
            columns=columns,
            summary=summary,
        )


def in_stream(numbers: "range | array[int]", own: np.ndarray) -> np.ndarray:
    """A source's own count of its requests, as their numbers in the stream."""
    if isinstance(numbers, range):
        return numbers.start + numbers.step * own
    return np.array(numbers)[own]
