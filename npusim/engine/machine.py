"""The machine's rules, as SimPy processes: DRAM, the matrix engine and the vector engine.

The predictor must agree with these to the picosecond; that lets the host pass over a stretch.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import simpy

from npusim.compiler.program import Task
from npusim.schedulers.state import MATRIX, NEVER, VECTOR

Process = Generator[simpy.Event, Any, None]


@dataclass(slots=True)
class Order:
    """A planned task, and what became of it."""

    lane: int
    task: Task
    gate_ps: int
    alarm: bool
    loaded_ps: int = 0
    start_ps: int = NEVER
    end_ps: int = NEVER


@dataclass(slots=True)
class _Lane:
    withheld_ps: int
    running: simpy.Event
    prefetched_ps: int = 0
    holding_ps: int = 0
    landed_ps: int = 0


class Machine:
    """Follows one plan after another. Running tasks and fetched bytes survive a new plan."""

    def __init__(
        self, env: simpy.Environment, capacity_ps: int, latency_ps: int, withheld_ps: list[int]
    ) -> None:
        self._env, self._latency_ps = env, latency_ps
        idle = env.timeout(0)
        self._buffer = simpy.Container(env, max(1, capacity_ps), init=capacity_ps)
        self._lanes = [_Lane(each, idle) for each in withheld_ps]
        self._running: list[simpy.Event] = [idle, idle]
        self._spill: simpy.Event = idle
        self._changed = env.event()
        self.transfers: list[tuple[int, int, int]] = []
        """The last plan's fetches, piece by piece: lane, start and end."""

    def follow(self, orders: list[Order], until_ps: int) -> Process:
        """Runs the orders until then. What hasn't started by then is left for the next plan."""
        env, self.transfers = self._env, []
        queues: list[list[Any]] = [[], []]
        loads, previous, last_spill = [], [lane.running for lane in self._lanes], self._spill
        for order in orders:
            order.loaded_ps = min(order.task.fetch_ps, self._lanes[order.lane].prefetched_ps)
            self._lanes[order.lane].prefetched_ps -= order.loaded_ps
            loaded, ended, spilled = env.event(), env.event(), env.event()
            awaited = [loaded, previous[order.lane]]
            if order.task.spill_ps:  # spills go in order too
                awaited, last_spill = [*awaited, last_spill], spilled
            previous[order.lane] = ended
            loads.append((order, loaded))
            queues[order.task.engine].append((order, awaited, ended, spilled))
        env.process(self._dram(loads, until_ps))
        for engine in (MATRIX, VECTOR):
            env.process(self._engine(engine, queues[engine], until_ps))
        yield env.timeout(until_ps - env.now)
        self._signal()
        while env.peek() == until_ps:  # let everything else that is due now happen first
            yield env.timeout(0)
        for order in orders:
            if order.start_ps == NEVER:
                self._lanes[order.lane].prefetched_ps += order.loaded_ps

    def discard_prefetched(self, index: int) -> None:
        """Frees what was fetched for work that will never run."""
        lane = self._lanes[index]
        self._free(lane.prefetched_ps)
        lane.prefetched_ps = 0

    def _dram(self, loads: list[tuple[Order, simpy.Event]], until_ps: int) -> Process:
        env = self._env
        for order, loaded in loads:
            lane, size_ps = self._lanes[order.lane], order.task.fetch_ps
            if order.gate_ps > env.now:
                yield env.timeout(min(order.gate_ps, until_ps) - env.now)
            while order.loaded_ps < size_ps and env.now < until_ps:
                yield from self._fetch_piece(order, lane, until_ps)
            if env.now >= until_ps:
                return
            in_flight_ps = max(0, lane.landed_ps + self._latency_ps - env.now) if size_ps else 0
            env.timeout(in_flight_ps).callbacks.append(loaded.trigger)

    def _fetch_piece(self, order: Order, lane: _Lane, until_ps: int) -> Process:
        """Fills what is free, until the space runs out or a spill overtakes it."""
        env, start_ps = self._env, int(self._env.now)
        room_ps = int(self._buffer.level) - lane.withheld_ps
        if room_ps <= 0 or not self._spill.triggered:
            yield self._changed
            return
        piece_ps = min(order.task.fetch_ps - order.loaded_ps, room_ps, until_ps - start_ps)
        yield env.timeout(piece_ps) | self._changed
        if moved_ps := int(env.now) - start_ps:
            self._buffer.get(moved_ps)
            order.loaded_ps += moved_ps
            lane.landed_ps = int(env.now)
            self.transfers.append((order.lane, start_ps, lane.landed_ps))

    def _engine(self, engine: int, queue: list[Any], until_ps: int) -> Process:
        for order, awaited, ended, spilled in queue:
            yield self._env.all_of([*awaited, self._running[engine]])
            if self._env.now >= until_ps:
                return
            self._running[engine] = self._lanes[order.lane].running = ended
            order.start_ps = int(self._env.now)
            order.end_ps = order.start_ps + max(order.task.duration_ps, order.task.spill_ps)
            if order.task.spill_ps:
                self._spill = spilled
                self._env.process(self._move_activations(order, spilled))
            self._env.process(self._compute(order, ended))

    def _move_activations(self, order: Order, spilled: simpy.Event) -> Process:
        self._signal()
        yield self._env.timeout(order.task.spill_ps)
        spilled.succeed()
        self._signal()

    def _compute(self, order: Order, ended: simpy.Event) -> Process:
        lane, task = self._lanes[order.lane], order.task
        lane.holding_ps += task.fetch_ps
        yield self._env.timeout(order.end_ps - order.start_ps)
        if task.releases and not (order.alarm and task.retry_offset):
            self._free(lane.holding_ps)
            lane.holding_ps = 0
        ended.succeed()

    def _free(self, size_ps: int) -> None:
        if size_ps:
            self._buffer.put(size_ps)
            self._signal()

    def _signal(self) -> None:
        """Wakes DRAM: space was freed, or a spill began or ended."""
        changed, self._changed = self._changed, self._env.event()
        changed.succeed()
