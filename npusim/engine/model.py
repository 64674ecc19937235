"""The machine, defined as SimPy processes. `kernel.py` must write the same trace.

Each partition has a process that fetches, and one for each engine. They follow one plan, from
what the accounts say is running and fetched, until something happens that calls for another.
"""

from collections.abc import Generator, Iterator
from typing import Any

import simpy

from npusim.compiler.program import COMPUTE, FETCH, OPS, SPILL
from npusim.engine.queues import Queues
from npusim.engine.resources import time_for_ps
from npusim.engine.runs import Runs, TaskRun
from npusim.engine.service_times import ServiceTimes
from npusim.engine.state import GOES_ON, NEVER, NONE

Process = Generator[simpy.Event, Any, None]


class _Signal:
    """Wakes whoever waits for a change."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._event: Any = None

    def wait(self) -> simpy.Event:
        self._event = self._event or self._env.event()
        return self._event

    def send(self) -> None:
        if self._event:
            self._event.succeed()
            self._event = None


class _Port:
    """A common part. At each moment it serves the op that comes first in the plan."""

    def __init__(self, env: Any) -> None:
        self._env, self._freed = env, _Signal(env)
        self._user: tuple[int, int, int, Any] | None = None
        self._pieces: list[tuple[int, int, int, int]] = []

    def use(self, run: TaskRun, op: int, need_ps: int) -> Process:
        env = self._env
        while need_ps:
            if self._user and self._user[0] < run.row:
                yield self._freed.wait()
                continue
            if self._user:
                self._pieces.append((self._user[2], env.now, *self._user[:2]))
                self._user[3].interrupt()
            since_ps, self._user = env.now, (run.row, op, env.now, env.active_process)
            try:
                yield env.timeout(need_ps)
                self._pieces.append((since_ps, env.now, run.row, op))
                self._user = None
                self._freed.send()
            except simpy.Interrupt:
                pass
            need_ps -= env.now - since_ps

    def pieces(self) -> list[tuple[int, int, int, int]]:
        """Start, end, row and op, in order of time."""
        under_way = [(self._user[2], self._env.now, *self._user[:2])] if self._user else []
        return [piece for piece in self._pieces + under_way if piece[0] < piece[1]]


class Machine:
    """Follows one plan."""

    def __init__(
        self, queues: Queues, times: ServiceTimes, running: int, limit_ps: int, is_last: bool
    ) -> None:
        self.runs = Runs(queues, running)
        ends_drained = is_last and (queues.timeline.slots["task"] == NONE).all()
        self._is_idle = ends_drained and not queues.timeline.plan["rows"].item()
        self.env: Any = simpy.Environment(int(queues.timeline.plan[0]["now_ps"]))
        self.times, self.parts, self.stopped = times, queues.parts, self.env.event()
        self.ports = {at: _Port(self.env) for at, part in enumerate(self.parts) if part.is_common}
        self.holding_bytes = queues.slots["holding_bytes"].tolist()
        self.withheld_bytes = queues.slots["withheld_bytes"].tolist()
        self.partitions = []
        for here, head in zip(queues.timeline.partitions, self.runs.heads, strict=True):
            first, stop = int(here["first_slot"]), int(here["stop_slot"])
            slots = queues.slots[first:stop]
            held_bytes = (slots["prefetched_bytes"] + slots["holding_bytes"]).sum()
            free_bytes = int(here["capacity_bytes"] - held_bytes - head["running_bytes"])
            self.partitions.append(_Partition(self, head, free_bytes))
            unplanned = queues.timeline.slots[first:stop]
            if len(unplanned := unplanned[unplanned["task"] != NONE]):
                rest = bool(here["is_full"]), unplanned["largest_fetch_ps"].any()
                self.env.process(self.partitions[-1].run_out(*rest))
        stops = [self.stopped]
        if limit_ps < NEVER:
            stops.append(self.env.timeout(limit_ps - self.env.now))
        if ends_drained:
            stops.append(self.env.all_of([x for part in self.partitions for x in part.engines]))
        self._ended = self.env.any_of(stops)

    @property
    def next_ps(self) -> int:
        return int(self.env.peek())

    def run_until(self, until_ps: int) -> bool:
        """Says whether the plan has ended by then. Whatever else is due at its end happens too."""
        env = self.env
        if until_ps == NEVER:
            env.run(self._ended)
        while env.peek() <= (env.now if self._ended.triggered else until_ps):
            env.step()
        return bool(self._ended.triggered)

    def stop_at(self, now_ps: int | None) -> int:
        """Writes the trace, and gives the plan's end: `now_ps`, its own, or NONE without work."""
        if now_ps is None and self._is_idle:
            return NONE
        if now_ps and now_ps > self.env.now:
            self.env.run(now_ps)
        pieces = {part: port.pieces() for part, port in self.ports.items()}
        self.runs.write_trace(pieces)
        return int(self.env.now)

    def stop(self) -> None:
        if not self.stopped.triggered:
            self.stopped.succeed()


class _Partition:
    def __init__(self, machine: Machine, head: Any, free_bytes: int) -> None:
        self._machine, self._runs, self._free_bytes = machine, machine.runs, free_bytes
        self._middle_row, linked = int(head["middle_row"]), machine.runs.linked
        self._env, self._opened_ps = machine.env, machine.env.now
        self._fetched, self._started, self._ended = (_Signal(self._env) for _ in range(3))
        self._fetcher = self._env.process(
            self._fetch_all(linked(int(head["first_fetch"]), "next_fetch"))
        )
        self.engines = [
            self._env.process(self._engine(linked(row, "next_task")))
            for row in head["first_task"].tolist()
            if row != NONE
        ]

    def run_out(self, is_full: bool, has_fetches: bool) -> Process:
        """There is more work than the plan holds, so the host must plan again in time."""
        env, runs = self._env, self._runs
        yield self._fetcher if is_full or has_fetches else env.all_of(self.engines)
        while is_full and runs[self._middle_row].start_ps == NEVER:  # half a window is still ahead
            yield self._started.wait()
        yield env.timeout(max(0, self._opened_ps + 1 - env.now))
        self._machine.stop()

    def _fetch_all(self, runs: Iterator[TaskRun]) -> Process:
        """Fetches go in the plan's order, and a task waits for those before its own."""
        env = self._env
        for run in runs:
            while (gate_ps := self._runs.gate_ps(run)) > env.now:
                changed = self._started.wait() | self._ended.wait() if gate_ps == NEVER else None
                yield changed or env.timeout(gate_ps - env.now)
            if run.must_fetch:
                yield from self._fetch(run)
            run.fetched_ps = env.now
            self._fetched.send()

    def _fetch(self, run: TaskRun) -> Process:
        """It fills what is free, and goes on as room is released."""
        machine, size_bytes, loaded_bytes = self._machine, run.size_bytes[FETCH], run.loaded_bytes
        withheld_bytes = machine.withheld_bytes[run.slot]
        while not loaded_bytes and self._free_bytes <= withheld_bytes:
            yield self._ended.wait()
        took_ps = run.took_ps[FETCH] = machine.times.begin(run, FETCH, self._env.now)
        done_ps = max(0, time_for_ps(loaded_bytes, size_bytes, took_ps) - run.owed_ps)
        while done_ps < took_ps:
            room_bytes = max(0, self._free_bytes - withheld_bytes)
            allowed_ps = time_for_ps(loaded_bytes + room_bytes, size_bytes, took_ps)
            if allowed_ps > done_ps:
                yield from machine.ports[run.part[FETCH]].use(run, FETCH, allowed_ps - done_ps)
                done_ps = allowed_ps
            else:
                yield self._ended.wait()
        machine.times.end(run, FETCH)
        self._free_bytes -= size_bytes - loaded_bytes
        run.usable_ps = self._env.now + machine.parts[run.part[FETCH]].latency_ps

    def _engine(self, runs: Iterator[TaskRun]) -> Process:
        """Tasks run in the plan's order. Each holds the engine until all of its ops have ended."""
        env, machine = self._env, self._machine
        for run in runs:
            if run.start_ps == NEVER:
                while not self._runs.is_fetched(run):
                    yield self._fetched.wait()
                if run.usable_ps > env.now:
                    yield env.timeout(run.usable_ps - env.now)
                while not self._runs.may_start(run):
                    yield self._ended.wait()
                self._start(run)
            beside = [
                env.process(self._serve(run, op)) for op in range(SPILL, OPS) if run.left_ps[op]
            ]
            if run.left_ps[COMPUTE]:
                yield from self._serve(run, COMPUTE)
            yield from beside
            run.end_ps = env.now
            machine.holding_bytes[run.slot] += run.size_bytes[FETCH]
            if run.releases:
                self._free_bytes += machine.holding_bytes[run.slot]
                machine.holding_bytes[run.slot] = 0
            self._ended.send()
            if run.ending != GOES_ON:
                machine.stop()

    def _start(self, run: TaskRun) -> None:
        run.start_ps = self._env.now
        for op in range(COMPUTE, OPS):
            if run.took_ps[op]:
                run.took_ps[op] = run.left_ps[op] = self._machine.times.begin(run, op, run.start_ps)
        self._started.send()

    def _serve(self, run: TaskRun, op: int) -> Process:
        if port := self._machine.ports.get(run.part[op]):
            yield from port.use(run, op, run.left_ps[op])
        else:
            yield self._env.timeout(run.left_ps[op])
        run.ends_ps[op] = self._env.now
        self._machine.times.end(run, op)
        if op != COMPUTE:
            self._ended.send()
